"""The last reading of each target that a window may see."""

from collections.abc import Sequence

import numpy as np

from ehrbert.timeline.arrays import expand
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import Windows, timeline_key


class TargetReadings:
    """Finds the readings of the targets with these `codes` in some `records`."""

    def __init__(self, records: Records, codes: Sequence[str]) -> None:
        place = {code: index for index, code in enumerate(codes)}
        self.records, self.size = records, len(codes)
        self.target_of_item = np.array([place.get(code, -1) for code, _, _ in records.items], dtype=np.int16)

    def readings(self, part: Records) -> tuple[np.ndarray, np.ndarray]:
        """The events of a part of the records that are readings of a target, and their targets."""
        target = self.target_of_item.take(part.item)
        events = np.flatnonzero((target >= 0) & ~np.isnan(part.value))
        return events, target[events]

    def latest(self, windows: Windows) -> tuple[np.ndarray, np.ndarray]:
        """[windows, targets], twice: the mean of the last day with a reading by the cut-off, and that day; or NaN."""
        values, days = np.empty((2, len(windows), self.size))
        for rows, part, own in self.records.parts(windows):
            events, target = self.readings(part)
            window, row = expand(*own.slices(timeline_key(part.person[events], part.day[events])))
            cell, day = window * self.size + target[row], part.day[events[row]]
            last = np.full(len(rows) * self.size, np.iinfo(day.dtype).min, day.dtype)
            np.maximum.at(last, cell, day)
            latest = np.flatnonzero(day == last[cell])
            values[rows] = self.means(cell[latest], part.value[events[row[latest]]], len(rows))
            days[rows] = last.reshape(len(rows), self.size)
        return values, np.where(np.isnan(values), np.nan, days)

    def means(self, cell: np.ndarray, value: np.ndarray, windows: int) -> np.ndarray:
        """[windows, targets], from each value's place in that table."""
        total, count = (np.bincount(cell, weights, windows * self.size) for weights in (value, None))
        means = np.divide(total, count, out=np.full(len(count), np.nan), where=count > 0)
        return means.reshape(windows, self.size).round(5)  # a sum's rounding must not tip a mean of 130 below 130
