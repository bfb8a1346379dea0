"""The command line of an example script."""

import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers import HfArgumentParser, TrainingArguments

from ehrbert.checkpoint import open_checkpoint
from ehrbert.cli.options import DESIGN, REPORT
from ehrbert.errors import EHRBertError
from ehrbert.evaluation.provenance import base_name, model_name
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.training.arguments import stage_arguments
from ehrbert.training.presets import PRESETS, Stage, split_list
from ehrbert.training.task import Task
from ehrbert.training.transfer import FROM_DATA

# Secrets, places on this machine or the Hub, and what has no bearing on the result.
NOT_SHOWN = (
    "--hub_token",
    "--hub_model_id",
    "--push_to_hub",
    "--output_dir",
    "--logging_dir",
    "--overwrite",
    "--local_rank",
)
FIXED_SETTINGS = FROM_DATA - {"max_tokens"} | {
    "format_version",
    "pad_token_id",
    "eos_token_id",
    "tie_word_embeddings",
    "positions",
}
ENCODER_SHAPE = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "max_age", "use_values"),
    "related_size",
)
_READERS: dict[Any, Callable[[str], Any]] = {
    int: int,
    str: str,
    bool: lambda text: {"true": True, "false": False}[text.lower()],
}


def _option(default: Any, text: str, **more: Any) -> Any:
    return field(default=default, metadata={"help": text, **more})


def _cohort_option(name: str) -> Any:
    return _option(None, DESIGN[name][2])


@dataclass
class ModelArguments:
    """Which model a script trains.

    Args:
        model_name_or_path, model_revision: A checkpoint to go on from, and its branch, tag or commit on the Hub.
        preset: "forecast" or "paper".
        config_overrides: Settings of `EHRBertConfig`, as in "hidden_size=128,num_hidden_layers=4".
    """

    model_name_or_path: str | None = _option(None, "A checkpoint to go on from: a folder or a Hub id.")
    model_revision: str | None = _option(None, "Its branch, tag or commit on the Hub.")
    preset: str | None = _option(None, "By default forecast, or the checkpoint's.", choices=list(PRESETS))
    config_overrides: str | None = _option(None, "Settings of the config, as in hidden_size=128,num_hidden_layers=4.")

    def checkpoint(self) -> str:
        """`model_name_or_path` for `from_pretrained`, once it is known to be a whole checkpoint."""
        return open_checkpoint(self.model_name_or_path or "", self.model_revision).name_or_path

    def overrides(self) -> dict[str, Any]:
        """`config_overrides` as keywords of the config, once each is known to be a setting that may be chosen."""
        settings: dict[str, Any] = {}
        types = {name: hint for name, hint in EHRBertConfig.__annotations__.items() if name not in FIXED_SETTINGS}
        for item in split_list(self.config_overrides or ""):
            name, _, text = map(str.strip, item.partition("="))
            if name not in types:
                raise EHRBertError(f"--config_overrides: cannot set {name!r}; choose from {', '.join(types)}")
            if self.model_name_or_path and name in ENCODER_SHAPE:
                raise EHRBertError(f"--config_overrides: {name} is settled by the weights of --model_name_or_path")
            try:
                settings[name] = _READERS.get(types[name], float)(text)
            except (ValueError, KeyError):
                raise EHRBertError(f"--config_overrides: {name} cannot be {text!r}") from None
        return settings


@dataclass
class DataArguments:
    """Whom a script trains on.

    Args:
        data: An export, or a folder that `ehrbert prepare` wrote.
        cohort, min_age, max_age, min_visits, max_visits, min_years: Who is kept, as in `ehrbert train`.
        gap_years, window_years, index_date, index_visit, split_date, readings, subsample: Its other cohort options.
        min_cell: What the report's counts are rounded to.
        overwrite: Replace an earlier checkpoint in the output folder.
    """

    data: str | None = _option(
        None, "An export, or a folder that `ehrbert prepare` wrote. By default, simulated people."
    )
    cohort: str = _option("all", "Who is kept: all, paper, or an index file.")
    min_age: float | None = _cohort_option("min_age")
    max_age: float | None = _cohort_option("max_age")
    min_visits: int | None = _cohort_option("min_visits")
    max_visits: int | None = _cohort_option("max_visits")
    min_years: float | None = _cohort_option("min_years")
    gap_years: float | None = _cohort_option("gap_years")
    window_years: float | None = _cohort_option("window_years")
    index_date: str | None = _cohort_option("index_date")
    index_visit: int | None = _cohort_option("index_visit")
    split_date: str | None = _cohort_option("split_date")
    readings: str | None = _cohort_option("readings")
    subsample: int | None = _cohort_option("subsample")
    min_cell: int | None = _option(None, REPORT["min_cell"][2])
    overwrite: bool = _option(False, "Replace an earlier checkpoint in the output folder.")

    def cohort_options(self) -> dict[str, Any]:
        """Those that were given, as keywords of `build_dataset`, which also takes `cohort`."""
        return {name: value for name, value in asdict(self).items() if name in DESIGN and value is not None}


class ScriptParser(HfArgumentParser):
    """An `HfArgumentParser` that knows which options were typed, so that a preset can fill in the others.

    Args:
        dataclass_types: The script's dataclasses, with `TrainingArguments` last.
        kwargs: Those of `HfArgumentParser`.
    """

    def __init__(self, dataclass_types: Iterable[type], **kwargs: Any) -> None:
        super().__init__(list(dataclass_types), **kwargs)
        self.set_defaults(seed=0, use_cpu=not torch.cuda.is_available())

    def given(self) -> dict[str, Any]:
        """The options that were typed, and their values."""
        unset = object()
        found = self.parse_args(_words(), Namespace(**dict.fromkeys(vars(self.parse_args(_words())), unset)))
        return {name: value for name, value in vars(found).items() if value is not unset}

    def with_preset(self, task: Task, stage: Stage, examples: int) -> TrainingArguments:
        """The command line's `TrainingArguments`, over the defaults of a `stage` of `task` with `examples` rows."""
        given = self.given()
        stage = replace(stage, batch_size=given.get("per_device_train_batch_size", stage.batch_size))
        if "num_train_epochs" in given:
            stage = replace(stage, epochs=given["num_train_epochs"], max_steps=None)
        batches = self.parse_args_into_dataclasses()[-1].world_size * given.get("gradient_accumulation_steps", 1)
        if given.get("max_steps", 0) > 0:  # it overrides the epochs, and the evaluations are spread over it
            stage = replace(stage, epochs=given["max_steps"], max_steps=given["max_steps"])
        width = task.config(stage).hidden_size
        defaults = stage_arguments(stage, examples=examples, width=width, seed=task.seed, batches_a_step=batches)
        self.set_defaults(**defaults | ({"bf16": False} if given.get("fp16") else {}))
        return self.parse_args_into_dataclasses()[-1]

    def shown(self) -> list[str]:
        """The command line's options by their full names, with no secret or local path."""
        flags = re.findall(r"--\w+", self.format_usage())
        shown, flag = [], ""
        for word in _words():
            if word.startswith("--"):
                name, _, word = word.partition("=")
                name = name.replace("-", "_").replace("__", "--", 1)
                flag = name if name in flags else next((full for full in flags if full.startswith(name)), name)
                shown += [flag] * (flag not in NOT_SHOWN)
            if word and flag not in NOT_SHOWN:
                shown.append(_without_place(flag, word))
        return [*shown, "--output_dir", "DIR"]


def _words() -> list[str]:
    """The command line, after the file of arguments that `HfArgumentParser` reads too."""
    file = Path(sys.argv[0]).with_suffix(".args")
    return (file.read_text().split() if file.exists() else []) + sys.argv[1:]


def _without_place(flag: str, value: str) -> str:
    if flag == "--model_name_or_path":
        return model_name(value)
    return base_name(value) if flag in ("--data", "--cohort") or re.search(r"^(~|\.\.?)?/|://", value) else value
