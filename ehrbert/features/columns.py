"""The names and the order of the summary columns. They are part of the checkpoint format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from ehrbert.timeline.records import DEMOGRAPHICS

PROCESS = ("mean", "log_sd", "erratic")  # the Gaussian process's, for each target
# Of a measurement. Values are standard scores, and 0 where there is no reading.
SERIES = ("last", "mean", "recent", "lasting", "shrunk", "fresh", "robust", "slope", "spread", "seen", "since", "count")
OF_CODE = ("ever", "recent", "new")
SETTING = ("sex", "age_by_sex", "years_ahead")
# The Gaussian process's forecast times each of these, so that a linear model can trust it more for some people.
BENDS = ("mean", "log_sd", "erratic", "age", "sex", "years_ahead", "at_visit")
YEARS_UNIT = 2  # `years_ahead` is the horizon less the scored one, over this
PERSON = ("age", "age_squared", "record_years", "visits", "recent_visits", "since_visit", "at_visit")
# These follow PERSON as linear splines, so that a linear model can bend.
KNOTS = {
    "age": (-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2),
    "record_years": tuple(np.log1p([0, 1, 2, 4, 6, 8, 10, 12, 14, 16, 18, 21, 25])),
    "since_visit": tuple(np.log1p([0, 0.1, 0.3, 0.6, 1, 2, 4, 8])),
}
NUM_OWN_COLUMNS = len(PROCESS) + len(SERIES) + len(SETTING) + len(PERSON)

Column = tuple[Any, ...]  # its block, then what it is of


@dataclass(frozen=True)
class SummaryColumns:
    """Which summaries a model reads. Two models' columns of one name mean the same.

    Args:
        targets: A key for each target.
        has_process: Whether there is a Gaussian process.
        measurements: A key for each summarised measurement. The targets come first, unless there are none.
        codes: The tokens of the summarised conditions and drugs.
        categories: The known values of sex, race and ethnicity.
        has_bends: Whether there are the products of `BENDS`, which format 1 lacks.
    """

    targets: Sequence[Any]
    has_process: bool
    measurements: Sequence[Any]
    codes: Sequence[str]
    categories: Mapping[str, Sequence[str]]
    has_bends: bool = False

    @cached_property
    def blocks(self) -> dict[str, list[Column]]:
        splines = [(name, knot) for name, knots in KNOTS.items() for knot in range(len(knots))]
        blocks: dict[str, list[Column]] = {
            "process": list(product(PROCESS, self.targets if self.has_process else ())),
            "series": list(product(self.measurements, SERIES)),
            "codes": list(product(self.codes, OF_CODE)),
            "setting": list(product(SETTING)),
            "person": [*product(PERSON), *splines],
        }
        blocks |= {name: list(product(self.categories[name])) for name in DEMOGRAPHICS}
        return blocks | {"bends": list(product(BENDS, self.targets if self.has_bends and self.has_process else ()))}

    @cached_property
    def names(self) -> list[Column]:
        return [(block, *column) for block, columns in self.blocks.items() for column in columns]

    def __len__(self) -> int:
        return len(self.names)

    def join(self, blocks: Mapping[str, np.ndarray]) -> np.ndarray:
        """[windows, columns], from an array [windows, ...] for each block that has columns."""
        used = [blocks[name].reshape(-1, len(columns)) for name, columns in self.blocks.items() if columns]
        return np.concatenate(used, axis=1, dtype=np.float32)

    def sources(self) -> np.ndarray:
        """A number for each column, which the columns of one measurement, one code or one fact share."""
        keys = [("series", name[2]) if name[0] == "process" else name[:2] for name in self.names]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return np.array([numbers[key] for key in keys])

    def process_mean(self, target: int) -> int:
        """The place of the Gaussian process's forecast of a target."""
        return self.names.index(("process", "mean", self.targets[target]))

    def history_of(self, target: int) -> list[int]:
        """The places of a target's own history: its process and its series, as far as there are any."""
        names: list[Column] = [("process", part, self.targets[target]) for part in PROCESS if self.has_process]
        names += [("series", key, part) for key in self.measurements[target : target + 1] for part in SERIES]
        return list(map(self.names.index, names))
