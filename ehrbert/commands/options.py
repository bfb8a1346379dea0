"""The keywords that several commands share, sorted by the stage that takes them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ehrbert.cohort.design import Design, choose_design
from ehrbert.training.presets import Recipe, adjust

TRAINING_OPTIONS = set(inspect.signature(adjust).parameters) - {"recipe"}


@dataclass
class CommandOptions:
    design: Design
    subsample: int | None
    adjust: Callable[[Recipe], Recipe]
    reading: dict[str, Any]  # all the rest; `read` refuses any that it does not know


def sort_options(cohort: str, options: dict[str, Any]) -> CommandOptions:
    design, rest = choose_design(cohort, options)
    training = {name: rest.pop(name) for name in TRAINING_OPTIONS if name in rest}
    return CommandOptions(design, rest.pop("subsample", None), lambda recipe: adjust(recipe, **training), rest)
