"""The code that a checkpoint carries, for machines without the package.

Transformers can only load a flat folder of modules, so one is generated: the imports are followed from an entry point,
and `ehrbert/a/b.py` becomes `a__b.py`. A carried module must import the package in the one form that `_IMPORT` matches.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

CONFIG_MODULE, MODEL_MODULE = "configuration_ehrbert", "modeling_ehrbert"
PROCESSOR_MODULE, PIPELINE_MODULE = "processing_ehrbert", "pipeline_ehrbert"
PROCESSOR_CODE = f"{PROCESSOR_MODULE}.EHRBertProcessor"
TASK = "ehr-forecast"
IN_PACKAGE = __name__ == "ehrbert.storage.remote_code"  # and not running from a checkpoint

# Configs name these, so they keep their names.
_ENTRY_POINTS = {name: f"model.{name}" for name in (CONFIG_MODULE, MODEL_MODULE, PROCESSOR_MODULE)}
_ENTRY_POINTS[PIPELINE_MODULE] = f"forecast.{PIPELINE_MODULE}"
_IMPORT = re.compile(r"^from ehrbert\.([\w.]+) import", re.MULTILINE)
_OF_ANY_RELEASE = re.compile(r"([a-z]+_ehrbert|[a-z]+__\w+|errors)\.py")
# Transformers copies only what the model's file imports, and a model that is saved again needs its pipeline too.
_NAMING_THE_PIPELINE = f"\n\nif False:\n    from .{PIPELINE_MODULE} import EHRForecastPipeline\n"


class RegisteredTasks(dict):
    """`pipeline()` demands the trust flag for any task `in` a config, though the installed package provides it."""

    def __contains__(self, task: object) -> bool:
        return False


def custom_pipelines() -> dict[str, Any]:
    """What a config says of the checkpoint's own pipeline. It is new each time, since `pipeline()` edits it."""
    return {TASK: {"impl": f"{PIPELINE_MODULE}.EHRForecastPipeline", "pt": ["AutoModelForSequenceClassification"]}}


def write_code(folder: Path, entry: str) -> None:
    """Write the module `entry`, and all that it imports, into `folder`."""
    for name, text in flat_code(entry).items():
        (folder / name).write_text(text, encoding="utf-8")


@cache
def flat_code(entry: str) -> dict[str, str]:
    """The text of each file that `entry` needs, by its name in a checkpoint."""
    here = Path(__file__)
    if not IN_PACKAGE:
        return {path.name: path.read_text(encoding="utf-8") for path in _reached_from(here.with_name(f"{entry}.py"))}
    files, waiting = {}, [_ENTRY_POINTS[entry], *[_ENTRY_POINTS[PIPELINE_MODULE]] * (entry == MODEL_MODULE)]
    while waiting:
        module = waiting.pop()
        if (name := f"{_flat_name(module)}.py") not in files:
            source = here.parents[1].joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")
            waiting += _IMPORT.findall(source)
            files[name] = f"# Generated from ehrbert.{module}.\n" + _IMPORT.sub(_flat_import, source)
    if entry == MODEL_MODULE:
        files[f"{entry}.py"] += _NAMING_THE_PIPELINE
    return files


def code_in(folder: Path) -> list[Path]:
    """The files of code that an earlier save left in `folder`."""
    try:
        return [path for path in _reached_from(folder / f"{MODEL_MODULE}.py") if _OF_ANY_RELEASE.fullmatch(path.name)]
    except (OSError, UnicodeError):  # there are none, or they are not as they were saved
        return []


def _reached_from(entry: Path) -> set[Path]:
    return {entry, *map(Path, get_relative_import_files(entry))}


def _flat_name(module: str) -> str:
    return module.rpartition(".")[2] if module in _ENTRY_POINTS.values() else module.replace(".", "__")


def _flat_import(found: re.Match[str]) -> str:
    return f"from .{_flat_name(found[1])} import"
