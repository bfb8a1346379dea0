"""The study design: who qualifies, and where the input ends and the label lies."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ehrbert.errors import EHRBertError
from ehrbert.timeline.records import READINGS
from ehrbert.timeline.windows import parse_day


@dataclass(frozen=True, kw_only=True)
class Design:
    """None means no limit. Visits and years are counted over the whole record; age is taken at the cut-off.

    The cut-off lies `gap_years + window_years` before a person's last target reading, unless `index_date` fixes it
    for everyone, `index_visit` puts it at each person's visit of that number, or the design `has_index_file`. With
    `readings="routine"`, the readings of inpatient and emergency visits are neither labels nor inputs. Nothing after
    a `split_date` is fitted, and only cut-offs from that date on are scored.
    """

    min_age: float | None = None
    max_age: float | None = None
    min_visits: int | None = None
    max_visits: int | None = None
    min_years: float | None = None
    gap_years: float = 3
    window_years: float = 1
    index_date: str | None = None
    index_visit: int | None = None
    readings: str = "routine"
    split_date: str | None = None
    has_index_file: bool = False

    @property
    def counts_back(self) -> bool:
        """Whether the cut-off is counted back from the last target reading, and not fixed in another way."""
        return self.index_date is None and self.index_visit is None and not self.has_index_file

    @property
    def split_day(self) -> float:
        """`split_date` in days since 1970; NaN without one."""
        return math.nan if self.split_date is None else day_of("--split-date", self.split_date, dated=True)

    def __post_init__(self) -> None:
        if not (0 <= self.gap_years <= 100 and 0 < self.window_years <= 100):
            raise EHRBertError("the gap must be from 0 to 100 years, and the label window above 0 and at most 100")
        if self.index_date is not None and self.index_visit is not None:
            raise EHRBertError("give an index date or an index visit, not both")
        if self.has_index_file and (self.index_date, self.index_visit) != (None, None):
            raise EHRBertError("an index file gives each cut-off, so there is no use for an index date or visit")
        if (
            not math.isnan(self.split_day)
            and self.index_date is not None
            and day_of("--index-date", self.index_date, dated=True) < self.split_day
        ):
            raise EHRBertError("--index-date lies before --split-date, and only later forecasts are scored")
        if self.index_visit is not None and self.index_visit < 1:
            raise EHRBertError("the index visit counts from 1")
        if self.readings not in READINGS:
            raise EHRBertError(f"--readings {self.readings}: must be {' or '.join(READINGS)}")


def day_of(option: str, date: Any, *, dated: bool) -> int:
    try:
        return parse_day(date, dated=dated)
    except EHRBertError as error:
        raise EHRBertError(f"{option}: {error}") from None


COHORTS = {"all": Design(), "paper": Design(max_age=40, min_visits=4, max_visits=50, min_years=7, readings="all")}


OPTIONS = Design.__dataclass_fields__.keys() - {"has_index_file"}


def is_named(cohort: Any) -> bool:
    """Whether `cohort` is one of COHORTS, and not an index file."""
    return isinstance(cohort, str) and cohort in COHORTS


def choose_design(cohort: Any, options: dict[str, Any]) -> tuple[Design, dict[str, Any]]:
    """The design of a named cohort or an index file, with its fields in `options` changed, and the other options."""
    if not is_named(cohort) and isinstance(cohort, str | os.PathLike) and not Path(cohort).expanduser().exists():
        raise EHRBertError(
            f"unknown cohort {str(cohort)!r}; choose from {', '.join(COHORTS)}, or name an index file that exists"
        )
    design = COHORTS[cohort] if is_named(cohort) else Design(has_index_file=True)
    changes = {name: value for name, value in options.items() if name in OPTIONS}
    return replace(design, **changes), {name: value for name, value in options.items() if name not in changes}
