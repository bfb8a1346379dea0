"""The event table as flat arrays, person by person and day by day, so that a history is a slice.

An event takes 11 bytes. Whatever needs more for each event works through `Records.parts`, a few people at a time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ehrbert.timeline.arrays import ColumnBuffer, chunks, expand, run_starts, runs
from ehrbert.timeline.windows import YEAR, Windows, parse_day, timeline_key

NEVER = np.iinfo(np.int64).max
DEMOGRAPHICS = ("sex", "race", "ethnicity")
ADULT_AGE = 18
ACUTE_VISITS = ("VISIT//inpatient", "VISIT//emergency")
READINGS = ("routine", "all")  # whether those of acute visits are left out
LONGEST_STAY, LONGEST_OPEN_STAY = 365, 30  # days, with an end and without
LONGEST_PAUSE_IN_A_STAY = 30  # days; a visit id that comes back later than this starts a new visit
MICROSECONDS_A_DAY = 86_400_000_000
PERSONAL = ("birth", "death", *DEMOGRAPHICS)
PER_PERSON = ("subject_id", *PERSONAL, "stated")
PER_EVENT = ("day", "item", "value", "starts_visit")
PART_SIZE = 250_000  # events worked on at once
WINDOW_SIZE = 40  # what a window adds to that


def visit_begins(person: np.ndarray, visit: np.ndarray, visits: np.ndarray, begins: np.ndarray) -> np.ndarray:
    """For each row, when its person's visit of that id began; NEVER without one. The rows `visits` have `begins`."""
    key = visit * 0x3779B97F4A7C15 + person
    index, known = pd.factorize(key[visits])
    begun = np.full(len(known) + 1, NEVER)
    np.minimum.at(begun, index, begins.astype(np.int64))
    key, lengths = runs(key)
    return begun[pd.Index(known).get_indexer(key)].repeat(lengths)


@dataclass
class Records:
    """Days count from 1970. Birth, death and demographics belong to the person and are not events."""

    items: list[tuple[str, str, str]]  # the distinct (code, unit, kind)
    subject_id: np.ndarray  # [people], like the next five
    birth: np.ndarray  # NaN where unknown
    death: np.ndarray  # one without a date is put on the day after the last event
    sex: np.ndarray  # "" where unknown
    race: np.ndarray
    ethnicity: np.ndarray
    stated: np.ndarray  # [people, DEMOGRAPHICS]: the day from which each is known
    bounds: np.ndarray  # [people + 1]: where each person's events start, and where the last one's stop
    day: np.ndarray  # [events], like the rest
    item: np.ndarray
    value: np.ndarray  # NaN for a code, and for a reading that is set aside
    starts_visit: np.ndarray
    set_aside: int = 0  # readings of acute visits, in the whole source

    @classmethod
    def from_events(cls, table: pa.Table, readings: str = "all") -> "Records":
        """With `readings="routine"`, the measurements of inpatient and emergency visits lose their values."""
        subject, lengths = runs(table["subject_id"].to_numpy())
        subject_id, person = np.unique(subject, return_inverse=True)
        person = person.repeat(lengths)
        item, items = _distinct_items(table)
        time = table["time"].cast(pa.timestamp("us")).cast(pa.int64())
        timed = time.is_valid().to_numpy()
        day = (time.fill_null(0).to_numpy() // MICROSECONDS_A_DAY).astype(np.int32)

        kind = np.array([PERSONAL.index(k) if k in PERSONAL else -1 for _, _, k in items], dtype=np.int8)[item]
        facts: dict[str, np.ndarray] = {}
        for name in ("birth", "death"):
            rows = np.flatnonzero((kind == PERSONAL.index(name)) & timed)
            facts[name] = np.full(len(subject_id), np.nan)
            np.fmin.at(facts[name], person[rows], day[rows])
        answers = np.array([code.partition("//")[2] for code, _, _ in items], dtype=object)
        stated = np.full((len(subject_id), len(DEMOGRAPHICS)), np.iinfo(np.int32).min, np.int32)
        for number, name in enumerate(DEMOGRAPHICS):
            rows = np.flatnonzero(kind == PERSONAL.index(name))
            facts[name] = np.full(len(subject_id), "", dtype=object)
            np.maximum.at(facts[name], person[rows], answers[item[rows]])  # of two answers, one that ignores row order
            stated[person[rows[timed[rows]]], number] = day[rows[timed[rows]]]
        undated = person[(kind == PERSONAL.index("death")) & ~timed]

        rows = np.flatnonzero((kind < 0) & timed)
        rows = rows[np.argsort(timeline_key(person, day)[rows], kind="stable")]
        person, day, item, ids = person[rows], day[rows], item[rows], table["visit_id"].cast(pa.int64())
        visit, known = ids.fill_null(0).to_numpy()[rows], ids.is_valid().to_numpy()[rows]
        value, set_aside = table["numeric_value"].cast(pa.float32()).to_numpy()[rows], 0
        is_stay = np.array([kind == "visit" and code in ACUTE_VISITS for code, _, kind in items], bool)
        if readings == "routine" and is_stay.any():
            stays = np.flatnonzero(is_stay[item])
            acute = _of_stays(person, day, visit, known, stays, _end_days(table, rows[stays]))
            acute = acute[~np.isnan(value[acute])]
            value[acute], set_aside = np.nan, len(acute)
        records = cls(
            items=items,
            subject_id=subject_id,
            stated=stated,
            bounds=np.searchsorted(person, np.arange(len(subject_id) + 1)),
            day=day,
            item=item.astype(np.int32),
            value=value,
            starts_visit=_visit_starts(person, day, visit, known),
            set_aside=set_aside,
            **facts,
        )
        undated = undated[np.isnan(records.death[undated])]
        records.death[undated] = records.span()[1][undated] + 1
        return records

    @classmethod
    def from_shards(cls, shards: Iterable[pa.Table], readings: str = "all") -> "Records":
        """Join shards that each hold whole people, with one shard's strings in memory at a time."""
        items: dict[tuple[str, str, str], int] = {}
        people, events, set_aside = defaultdict(list), ColumnBuffer(), 0
        for part in (cls.from_events(shard, readings) for shard in shards):
            set_aside += part.set_aside
            part.item = np.array([items.setdefault(i, len(items)) for i in part.items], dtype=np.int32)[part.item]
            events.add(sizes=np.diff(part.bounds), **{name: getattr(part, name) for name in PER_EVENT})
            for name in PER_PERSON:
                people[name].append(getattr(part, name))
        arrays = events.columns() | {name: np.concatenate(parts) for name, parts in people.items()}
        if len(items) <= np.iinfo(np.uint16).max:
            arrays["item"] = arrays["item"].astype(np.uint16)
        bounds = np.append(0, np.cumsum(arrays.pop("sizes")))
        return cls(items=list(items), bounds=bounds, set_aside=set_aside, **arrays)

    def __len__(self) -> int:
        return len(self.subject_id)

    @cached_property
    def person(self) -> np.ndarray:
        """[events]. Like `keys`, it is meant for a part, and would double the memory of a whole source."""
        return np.arange(len(self), dtype=np.int32).repeat(np.diff(self.bounds))

    @cached_property
    def keys(self) -> np.ndarray:
        return timeline_key(self.person, self.day)

    def take(self, people: np.ndarray, stop: np.ndarray | None = None) -> "Records":
        """These people alone. With `stop`, each one's events end before that index."""
        start, stop = self.bounds[people], self.bounds[people + 1] if stop is None else stop
        together = len(people) and (start[1:] == stop[:-1]).all()
        rows = slice(start[0], stop[-1]) if together else expand(start, stop)[1]
        columns = {name: getattr(self, name)[people] for name in PER_PERSON}
        columns |= {name: getattr(self, name)[rows] for name in PER_EVENT}
        return Records(items=self.items, bounds=np.append(0, np.cumsum(stop - start)), **columns)

    def until(self, day: int, people: np.ndarray) -> "Records":
        """Without the events that the marked people have after `day`."""
        kept = np.repeat(~people, np.diff(self.bounds)) | (self.day <= day)
        sizes = [np.bincount(part.person[part.day <= day], minlength=len(part)) for part in self.split()]
        bounds = np.append(0, np.cumsum(np.where(people, np.concatenate(sizes), np.diff(self.bounds))))
        return replace(self, bounds=bounds, **{name: getattr(self, name)[kept] for name in PER_EVENT})

    def split(self) -> Iterator["Records"]:
        """Everyone, in order, a few people at a time."""
        return (self.take(np.arange(some.start, some.stop)) for some in chunks(np.diff(self.bounds), PART_SIZE))

    def parts(self, windows: Windows) -> Iterator[tuple[np.ndarray, "Records", Windows]]:
        """A few people at a time: their rows of `windows`, their records, and those windows as they are numbered there.

        There is one part even for no windows, so that what is made of the parts has its shape.
        """
        order = np.argsort(windows.person, kind="stable")
        people, counts = np.unique(windows.person, return_counts=True)
        edges = np.append(0, np.cumsum(counts))
        costs = self.bounds[people + 1] - self.bounds[people] + WINDOW_SIZE * counts
        for some in chunks(costs, PART_SIZE) if len(windows) else [slice(0, 0)]:
            rows = order[edges[some.start] : edges[some.stop]]
            person = np.arange(len(people[some])).repeat(counts[some])
            yield rows, self.take(people[some]), replace(windows[rows], person=person)

    def histories(self, windows: Windows) -> Iterator[tuple[np.ndarray, "Records", Windows]]:
        """`parts`, without the events that none of the windows sees."""
        for rows, part, own in self.parts(windows):
            stop = part.bounds[:-1].copy()
            np.maximum.at(stop, own.person, own.slices(part.keys)[1])
            yield rows, part.take(np.arange(len(part)), stop), own

    def windows_as_of(self, as_of: Any, years: float, *, dated: bool) -> Windows:
        """A window for each person with an event by the date `as_of`, which by default is that person's last.

        An array holds each person's own day.
        """
        first, cutoff = self.span()
        if isinstance(as_of, np.ndarray):
            cutoff = as_of
        elif as_of is not None:
            cutoff = np.full(len(self), parse_day(as_of, dated=dated))
        person = np.flatnonzero(first <= cutoff)
        return Windows(person, cutoff[person].astype(np.int64), np.full(len(person), float(years)))

    def span(self) -> tuple[np.ndarray, np.ndarray]:
        """Each person's first and last day; NaN for someone with no event."""
        first, last = np.full((2, len(self)), np.nan)
        people = np.flatnonzero(np.diff(self.bounds))
        first[people], last[people] = self.day[self.bounds[people]], self.day[self.bounds[people + 1] - 1]
        return first, last

    def last_day(self, events: np.ndarray) -> np.ndarray:
        """Each person's last day among the chosen events; NaN for someone with none."""
        person, last = self.person[events], np.full(len(self), np.nan)
        ends = np.roll(run_starts(person), -1)
        last[person[ends]] = self.day[events][ends]
        return last

    def age(self, windows: Windows) -> np.ndarray:
        return (windows.cutoff - self.birth[windows.person]) / YEAR

    def demographic(self, name: str, windows: Windows) -> np.ndarray:
        """Each window's sex, race or ethnicity; "" unless it was stated by the cut-off."""
        is_known = self.stated[windows.person, DEMOGRAPHICS.index(name)] <= windows.cutoff
        return np.where(is_known, getattr(self, name)[windows.person], "")


def _end_days(table: pa.Table, rows: np.ndarray) -> np.ndarray:
    """NaN for a row without an end."""
    if "end" not in table.column_names:
        return np.full(len(rows), np.nan)
    ends = table["end"].take(rows).cast(pa.timestamp("us")).cast(pa.int64())
    return np.floor(ends.cast(pa.float64(), safe=False).to_numpy() / MICROSECONDS_A_DAY)


def _of_stays(
    person: np.ndarray, day: np.ndarray, visit: np.ndarray, known: np.ndarray, stays: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """The events that have the id of one of `stays`, or have no visit id and lie within one.

    A stay without an end lasts while each next day has an event.
    """
    rows = np.flatnonzero((np.bincount(person[stays], minlength=person.max(initial=0) + 1) > 0)[person])
    keys, begins = timeline_key(person[rows], day[rows]), timeline_key(person[stays], day[stays])
    unbroken = np.flatnonzero(np.append(np.diff(keys) > 1, True))
    run_ends = keys[unbroken[np.searchsorted(keys[unbroken], begins)]]
    length = np.where(np.isnan(ends), np.minimum(run_ends - begins, LONGEST_OPEN_STAY), ends - day[stays])
    reach = np.append(np.maximum.accumulate(begins + length.astype(np.int64)), np.iinfo(np.int64).min)
    within = keys <= reach[np.searchsorted(begins, keys, side="right") - 1]

    named = stays[known[stays]]
    linked = day[rows] >= visit_begins(person[rows], visit[rows], np.searchsorted(rows, named), day[named])
    return rows[np.where(known[rows], linked, within)]


def _distinct_items(table: pa.Table) -> tuple[np.ndarray, list[tuple[str, str, str]]]:
    combined, names = np.zeros(len(table), dtype=np.int64), []
    for name in ("code", "unit", "kind"):
        column = table[name] if pa.types.is_dictionary(table[name].type) else table[name].cast(pa.large_string())
        encoded = column.combine_chunks().dictionary_encode()
        words = [word or "" for word in encoded.dictionary.to_pylist()]
        names.append(words if "" in words else [*words, ""])
        combined *= len(names[-1])
        combined += encoded.indices.fill_null(names[-1].index("")).to_numpy()
    item, distinct = pd.factorize(combined)
    parts = np.unravel_index(distinct, [len(words) for words in names])
    return item, [(names[0][c], names[1][u], names[2][k]) for c, u, k in zip(*parts, strict=True)]


def _visit_starts(person: np.ndarray, day: np.ndarray, visit: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A day is a visit, unless it shares a visit id with the person's previous day: then the stay goes on."""
    starts = run_starts(person, day)
    day_number = np.cumsum(starts) - 1
    rows = np.flatnonzero(known & (starts | run_starts(visit, known)))
    rows = rows[np.argsort(visit[rows], kind="stable")]
    before, after = rows[:-1], rows[1:]
    goes_on = (visit[before] == visit[after]) & (person[before] == person[after])
    goes_on &= (day_number[after] - day_number[before] == 1) & (day[after] - day[before] <= LONGEST_PAUSE_IN_A_STAY)
    starts[np.flatnonzero(starts)[day_number[after[goes_on]]]] = False
    return starts
