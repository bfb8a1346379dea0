"""What a shared page may say about numbers of people: by default nothing that is, or gives back, a count from 1 to 20.

Every count is rounded to a multiple of the smallest cell, 25, so any sum or difference of counts, within a table or
across tables, is one too. A descriptive percentage is made from rounded counts, and adds nothing to them. A score that
is a share, such as coverage, needs more precision than that: it is true to a whole percent, and is given only where
`Ledger` finds that it leaves no small group behind.
"""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from ehrbert.errors import EHRBertError

MIN_CELL = 25
FEWEST_PEOPLE = 5  # behind a mean or a score, whatever the smallest cell


@dataclass(frozen=True)
class Disclosure:
    """`step` is the smallest count above 0 that is shown, and what counts are rounded to. With 1 they are exact."""

    step: int = MIN_CELL

    @classmethod
    def of(cls, min_cell: Any) -> "Disclosure":
        """From the option; None is its default."""
        if min_cell is not None and not (isinstance(min_cell, Integral) and 0 <= int(min_cell) <= 10_000):
            raise EHRBertError("--min-cell must be a whole number from 0 to 10,000")
        return cls(MIN_CELL if min_cell is None else max(int(min_cell), 1))

    @property
    def fewest(self) -> int:
        """The people that a mean or a score must rest on."""
        return max(self.step, FEWEST_PEOPLE)

    def count(self, count: Any, whole: int | None = None) -> Any:
        """To the nearest step. `-step` stands for "under a step".

        None is 0, unless the `whole` that it is a part of is small: then it would tell of each of those few.

        >>> Disclosure().count([0, 20, 24, 25, 37, 38]).tolist()
        [0, -25, -25, 25, 25, 50]
        """
        count, step = np.asarray(count, dtype=np.int64), self.step
        is_small = (count < step) & ((count > 0) | (whole is not None and 0 < whole < step))
        return np.where(is_small, -step, (count + step // 2) // step * step)[()]

    def rounded_share(self, part: int, whole: int) -> float:
        """A share made from the rounded counts; NaN where the part or the rest is small, and not nobody."""
        shown, total = self.count(part), self.count(whole)
        if total > 0 and part in (0, whole):
            return part / whole
        return shown / total if 0 < shown < total and whole - part >= self.step else np.nan

    def true_share(self, part: int, whole: int) -> float:
        """To a whole percent; NaN where the part or the rest is small, or would seem so from the rounded total."""
        if self.step == 1:
            return round(part / whole, 2) if whole else np.nan
        if min(part, whole - part) < self.step:
            return np.nan
        share = round(part / whole, 2)
        return np.nan if 0 < min(share, 1 - share) * self.count(whole) < 0.84 * self.step else share

    def share_floor(self, part: int, whole: int) -> float:
        """What a share is above when the rest is small, from the rounded total alone. Otherwise NaN."""
        if whole - part >= self.step or part < self.step:
            return np.nan
        return np.floor(100 - 100 * self.step / max(self.count(whole) - self.step // 2, self.step)) / 100

    def mean_and_sd(self, values: np.ndarray) -> tuple[float, float]:
        """Of the values that are not NaN, one a person; NaN if they are few."""
        values = values[~np.isnan(values)]
        return (float(values.mean()), float(values.std(ddof=1))) if len(values) >= self.fewest else (np.nan, np.nan)

    def are_enough(self, person: np.ndarray) -> bool:
        """Whether the rows of these people, who may have several each, can stand behind a score."""
        return len(np.unique(person)) >= self.fewest


class Ledger:
    """The cells into which the published sets cut a population.

    Sums and differences of those sets can only count whole cells, so it is enough that no cell is small.
    """

    def __init__(self, size: int, rules: Disclosure) -> None:
        self.cell: np.ndarray = np.zeros(size, dtype=np.int64)
        self.rules = rules

    def admit(self, *sets: np.ndarray) -> bool:
        """Record the marked sets as published, unless that would make a small cell."""
        cell = self.cell
        for members in sets:
            cell = 2 * cell + members
        sizes = np.bincount(cell)
        if ((sizes > 0) & (sizes < self.rules.step)).any():
            return False
        self.cell = np.cumsum(sizes > 0)[cell]
        return True

    def share(self, part: np.ndarray, whole: np.ndarray) -> float:
        """The share of `whole` that is also in `part`; NaN if it may not be published beside that of everyone."""
        share = self.rules.true_share(int((part & whole).sum()), int(whole.sum()))
        return share if not np.isnan(share) and self.admit(part, whole) else np.nan
