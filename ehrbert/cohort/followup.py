"""What became of each person by the end of a label window. It accounts for missing labels, and no model reads it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ehrbert.cohort.labels import days
from ehrbert.events.schema import no_followup
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import Windows, timeline_key

OUTCOMES = ("measured", "died", "not measured", "record ends")
MEASURED, DIED, NOT_MEASURED, RECORD_ENDS = range(len(OUTCOMES))


@dataclass
class Followup:
    """Days count from 1970.

    Args:
        death, last_event: [people]; NaN without one.
        has_periods: [people]: whether the source says when each was under observation.
        starts: [periods]: the timeline key of each one's first day, in rising order.
        reach: [periods]: that of the last day of it or any earlier one.
    """

    death: np.ndarray
    last_event: np.ndarray
    has_periods: np.ndarray
    starts: np.ndarray
    reach: np.ndarray

    @classmethod
    def of(cls, records: Records, periods: pd.DataFrame | None = None) -> "Followup":
        """`periods` is the source's table of `FOLLOWUP`."""
        periods = no_followup() if periods is None else periods
        person = pd.Index(records.subject_id).get_indexer(pd.Index(periods["subject_id"]))
        start, end, died = (periods[name].to_numpy()[person >= 0] for name in ("start", "end", "died"))
        person, death = person[person >= 0], records.death.copy()
        np.fmin.at(death, person[died], end[died])
        starts, ends = timeline_key(person, start), timeline_key(person, end)
        order, has_periods = np.argsort(starts), np.bincount(person, minlength=len(records)) > 0
        return cls(death, records.span()[1], has_periods, starts[order], np.maximum.accumulate(ends[order]))

    def without_a_label(self, windows: Windows, window_years: float) -> np.ndarray:
        """For each window, the place in `OUTCOMES` that explains any target without a reading there."""
        person = windows.person
        opens, closes = (windows.cutoff + days(windows.years + past) for past in (0, window_years))
        last_day = timeline_key(person, closes)
        reach = np.append(np.iinfo(np.int64).min, self.reach)[np.searchsorted(self.starts, last_day, side="right")]
        is_followed = np.where(self.has_periods[person], reach >= last_day, self.last_event[person] > opens)
        return np.select([self.death[person] <= closes, is_followed], [DIED, NOT_MEASURED], RECORD_ENDS)
