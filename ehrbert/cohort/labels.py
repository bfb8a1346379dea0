"""A label is the mean of a target's daily means over a window that starts some years after the cut-off."""

import numpy as np

from ehrbert.timeline.arrays import expand, means_by_key, run_starts
from ehrbert.timeline.latest import TargetReadings
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import YEAR, Windows, timeline_key


def days(years: np.ndarray | float) -> np.ndarray:
    return np.rint(np.multiply(years, YEAR)).astype(np.int64)


class Labels(TargetReadings):
    """The targets' readings in any windows of some records."""

    def __init__(self, records: Records, codes: list[str], window_years: float) -> None:
        super().__init__(records, codes)
        self.window_years = window_years

    def last_days(self) -> np.ndarray:
        """Each person's last day with a reading of any target; NaN for someone with none."""
        return np.concatenate([part.last_day(self.readings(part)[0]) for part in self.records.split()])

    def __call__(self, windows: Windows) -> np.ndarray:
        """[windows, targets], NaN where a target has no reading in the window."""
        labels = np.empty((len(windows), self.size))
        for rows, part, own in self.records.parts(windows):
            labels[rows] = self.of_part(part, own)
        return labels

    def of_part(self, part: Records, windows: Windows) -> np.ndarray:
        """The same for `windows` of a `part` of the records."""
        keys, target, value = self.daily(part)
        ends = (windows.cutoff + days(windows.years + past) for past in (0, self.window_years))
        window, row = expand(*(np.searchsorted(keys, timeline_key(windows.person, end), side="right") for end in ends))
        return self.means(window * self.size + target[row], value[row], len(windows))

    def daily(self, part: Records) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The timeline key, target and mean of each day's readings of a target, so that a day counts once."""
        events, target = self.readings(part)
        keys = timeline_key(part.person[events], part.day[events])
        first, means = means_by_key(np.cumsum(run_starts(keys)) * self.size + target, part.value[events])
        return keys[first], target[first], means

    def last_readings(self, windows: Windows) -> np.ndarray:
        """[windows, targets]: the mean of each target's last day with a reading by the cut-off, NaN without one."""
        return self.latest(windows)[0]
