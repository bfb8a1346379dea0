"""Where the rows of an index file lie in people's records."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ehrbert.events.parsing import SECONDS_A_DAY
from ehrbert.readers.index import IndexFile
from ehrbert.timeline.arrays import expand
from ehrbert.timeline.records import PERSONAL, Records
from ehrbert.timeline.windows import Windows

TIME_COLUMNS = ["subject_id", "time", "kind"]


@dataclass
class IndexTimes:
    """Each array has a row for each row of an index file.

    Args:
        person: Its place in the records; -1 for someone who is not there.
        time: Its cut-off in seconds since 1970; NaN for an age of someone whose birth is not known.
        later: How many events of that day lie after an exact cut-off, and must not be read.
    """

    person: np.ndarray
    time: np.ndarray
    later: np.ndarray

    @classmethod
    def of(cls, index: IndexFile, records: Records, shards: Iterable[pa.Table]) -> "IndexTimes":
        """`shards` hold the `TIME_COLUMNS` of the events that `records` were made from, and are read if need be."""
        person = pd.Index(records.subject_id).get_indexer(pd.Index(index.subject_id))
        time = index.time + (np.append(records.birth, np.nan)[person] * SECONDS_A_DAY if index.is_age else 0.0)
        later, exact = np.zeros(len(person), int), np.flatnonzero(index.is_moment & (person >= 0))
        for shard in shards if len(exact) else ():
            later[exact] += _later_that_day(shard, index.subject_id[exact], index.time[exact])
        return cls(person, time, later)

    def __getitem__(self, rows: np.ndarray | slice) -> "IndexTimes":
        return IndexTimes(self.person[rows], self.time[rows], self.later[rows])

    @property
    def cutoff(self) -> np.ndarray:
        """The day of `time`."""
        return np.floor(self.time / SECONDS_A_DAY)

    def windows(self, years: float) -> Windows:
        """For rows that all have a person and a time."""
        return Windows(self.person, self.cutoff.astype(np.int64), np.full(len(self.person), float(years)))

    def copies(self, records: Records, years: float) -> tuple[Records, Windows]:
        """For each of such rows, a copy of its person's record that ends at its cut-off, and its window there."""
        copies, windows = records.take(self.person), replace(self.windows(years), person=np.arange(len(self.person)))
        return copies.take(windows.person, windows.slices(copies.keys)[1] - self.later), windows

    def postpone_later_events(self, records: Records) -> None:
        """Move the events that follow an exact cut-off on its day to the next day, where no window of it looks."""
        exact, moved = self[np.flatnonzero(self.later)], []
        for rows, part, own in records.parts(exact.windows(0)):
            start, stop = own.slices(part.keys)
            ends = records.bounds[exact.person[rows]] + stop - start
            moved.append(expand(ends - exact.later[rows], ends)[1])
        records.day[np.unique(np.concatenate(moved))] += 1


def _later_that_day(shard: pa.Table, subject: np.ndarray, time: np.ndarray) -> np.ndarray:
    """For each moment, how many of that person's events in `shard` follow it on its day."""
    is_fact = pc.is_in(shard["kind"].cast(pa.string()), pa.array(PERSONAL))
    events, later = shard.filter(pc.and_not(shard["time"].is_valid(), is_fact)), np.zeros(len(subject), int)
    people, person = np.unique(events["subject_id"].to_numpy(), return_inverse=True)
    own = np.flatnonzero(np.isin(subject, people))
    keys = (person.astype(np.int64) << 36) + events["time"].to_numpy().astype("datetime64[s]").view(np.int64)
    asked = np.searchsorted(people, subject[own]).astype(np.int64) << 36
    last_second = (time[own] // SECONDS_A_DAY + 1) * SECONDS_A_DAY - 1
    start, stop = (np.searchsorted(keys, asked + edge, side="right") for edge in (time[own], last_second))
    later[own] = stop - start
    return later
