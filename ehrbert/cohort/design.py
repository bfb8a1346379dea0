"""The study design: who qualifies, and where the input ends and the label lies."""

from dataclasses import dataclass, replace
from typing import Any

from ehrbert.errors import EHRBertError
from ehrbert.timeline.records import READINGS


@dataclass(frozen=True, kw_only=True)
class Design:
    """None means no limit. Visits and years are counted over the whole record; age is taken at the cut-off.

    The cut-off lies `gap_years + window_years` before a person's last target reading, unless `index_date` fixes it
    for everyone or `index_visit` puts it at each person's visit of that number. With `readings="routine"`, the
    readings of inpatient and emergency visits are neither labels nor inputs.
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

    @property
    def counts_back(self) -> bool:
        """Whether the cut-off is counted back from the last target reading, and not fixed by a date or a visit."""
        return self.index_date is None and self.index_visit is None

    def __post_init__(self) -> None:
        if not (0 <= self.gap_years <= 100 and 0 < self.window_years <= 100):
            raise EHRBertError("the gap must be from 0 to 100 years, and the label window above 0 and at most 100")
        if self.index_date is not None and self.index_visit is not None:
            raise EHRBertError("give an index date or an index visit, not both")
        if self.index_visit is not None and self.index_visit < 1:
            raise EHRBertError("the index visit counts from 1")
        if self.readings not in READINGS:
            raise EHRBertError(f"--readings {self.readings}: must be {' or '.join(READINGS)}")


COHORTS = {"all": Design(), "paper": Design(max_age=40, min_visits=4, max_visits=50, min_years=7, readings="all")}


def choose_design(cohort: str, options: dict[str, Any]) -> tuple[Design, dict[str, Any]]:
    """The named cohort's design with any of its fields in `options` changed, and the options that remain."""
    if cohort not in COHORTS:
        raise EHRBertError(f"unknown cohort {cohort!r}; choose from {', '.join(COHORTS)}")
    changes = {name: value for name, value in options.items() if name in Design.__dataclass_fields__}
    return replace(COHORTS[cohort], **changes), {name: value for name, value in options.items() if name not in changes}
