"""What reproduces a result, with no local path, host or password in it."""

import os
import platform
import re
import shlex
from collections.abc import Iterable, Mapping
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from typing import Any

from ehrbert.cohort.design import is_named
from ehrbert.evaluation.experiment import Experiment
from ehrbert.events.targets import EVERY_MEASUREMENT
from ehrbert.prepared import Prepared
from ehrbert.readers.options import missing_codes
from ehrbert.simulation.catalogue import LOCAL_VOCABULARY
from ehrbert.version import VERSION

LIBRARIES = ("torch", "transformers", "accelerate", "numpy", "pandas", "scikit-learn", "duckdb")
TABLES = {
    "cohort": "INDEX_FILE",
    "add": "FORECASTS_FILE",
}  # the options that take a DataFrame too, and what it reads as
PAIR_FLAGS = {"columns": "--column", "units": "--unit"}


def base_name(place: Any) -> str:
    """The last part of a path, or the database that a URL names.

    >>> base_name("postgres://ann:secret@db.example.org/cdm?password=secret")
    'cdm'
    """
    _, is_url, rest = str(place).partition("://")
    if is_url:
        return re.split(r"[?;#]", rest.rpartition("@")[2])[0].partition("/")[2].rpartition("/")[2] or "database"
    return Path(os.path.abspath(place)).name or "source"  # noqa: PTH100 (a link keeps its own name)


def command_line(experiment: Experiment) -> str:
    settings = dict(experiment.settings)
    words = ["ehrbert", experiment.command]
    if experiment.command == "evaluate":
        words.append(model_name(settings.pop("model", "MODEL")))
    words += [base_name(experiment.study.data.name), "--out", "DIR"]
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        if value is None or value is False:
            continue
        if value is True:
            words.append(flag)
        elif name == "init":
            words += [flag, model_name(value)]
        elif name in TABLES and not is_named(value):
            files = value if isinstance(value, list) else [value]
            words += [
                word
                for one in files
                for word in (flag, base_name(one) if isinstance(one, str | os.PathLike) else TABLES[name])
            ]
        elif name in ("targets", "vocabulary") or isinstance(value, os.PathLike):
            words += [flag, base_name(value) if isinstance(value, str | os.PathLike) else "CATALOGUE.toml"]
        elif name == "missing":
            for target, codes in missing_codes(value).items():
                words.append(f"{flag}={f'{target}=' * (target != EVERY_MEASUREMENT)}{','.join(map(str, codes))}")
        elif isinstance(value, Mapping):
            words += [word for key, item in value.items() for word in (PAIR_FLAGS.get(name, flag), f"{key}={item}")]
        else:
            listed = isinstance(value, Iterable) and not isinstance(value, str)
            words += [flag, ",".join(map(str, value)) if listed else str(value)]
    return shlex.join(words)


def model_name(model: Any) -> str:
    on_hub = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and not Path(model).exists()
    return model if on_hub else base_name(model)


def versions() -> dict[str, str]:
    installed = {name: found.version for name in LIBRARIES for found in islice(distributions(name=name), 1)}
    return {"ehrbert": VERSION} | installed | {"Python": platform.python_version()}


def holds_simulated_codes(codes: Iterable[str]) -> bool:
    """The simulator's own vocabulary marks its data, and a model of it, in whatever format they were saved."""
    return any(code.startswith(f"{LOCAL_VOCABULARY}/") for code in codes)


def is_simulated(data: Prepared) -> bool:
    return data.format == "synthea" or holds_simulated_codes(data.codes["code"])
