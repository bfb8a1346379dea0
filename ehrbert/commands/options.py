"""The keywords that several commands share, sorted by the stage that takes them."""

import inspect
from dataclasses import dataclass
from typing import Any

from ehrbert.cohort.design import Design, choose_design, is_named
from ehrbert.evaluation.disclosure import Disclosure
from ehrbert.prepared import Prepared
from ehrbert.readers.index import open_index
from ehrbert.readers.options import Options
from ehrbert.readers.person_table import PersonTable, TableSource
from ehrbert.study import Study, open_study
from ehrbert.training.presets import Recipe, adjust

TRAINING_OPTIONS = set(inspect.signature(adjust).parameters) - {"recipe"}


@dataclass
class CommandOptions:
    design: Design
    subsample: int | None
    training: dict[str, Any]
    reading: dict[str, Any]  # all the rest; `read` refuses any that it does not know
    index: PersonTable | None

    def adjust(self, recipe: Recipe, **changes: Any) -> Recipe:
        return adjust(recipe, **self.training | changes)

    def open_study(self, data: Prepared) -> Study:
        return open_study(data, self.design, self.subsample, self.index)

    @property
    def people(self) -> list[str] | None:
        """The ids that a database is asked about; None for all."""
        return self.index.person_ids if self.index else None


def sort_options(cohort: TableSource, options: dict[str, Any]) -> CommandOptions:
    design, rest = choose_design(cohort, options)
    training, subsample = (
        {name: rest.pop(name) for name in TRAINING_OPTIONS if name in rest},
        rest.pop("subsample", None),
    )
    Disclosure.of(rest.pop("min_cell", None))  # it is refused now, and used once there are results
    index = None if is_named(cohort) else open_index(cohort, Options.checked(rest))
    return CommandOptions(design, subsample, training, rest, index)
