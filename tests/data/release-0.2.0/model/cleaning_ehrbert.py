"""Turn the rows of whole people into clean, sorted events, and count what became of each row."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from .parsing_ehrbert import FIRST_TIME, NEVER, NULL, SECONDS_A_DAY, SECONDS_A_YEAR
from .plan_ehrbert import KINDS, SENTINELS, Plan
from .records_ehrbert import run_starts
from .rows_ehrbert import FACTS

SCHEMA = pa.schema(
    {
        "subject_id": pa.int64(),
        "time": pa.timestamp("us"),
        "code": pa.string(),
        "numeric_value": pa.float32(),
        "unit": pa.string(),
        "kind": pa.string(),
        "visit_id": pa.int64(),
    }
)
OUT_OF_RANGE = "outside the plausible range"
CONTRADICTS = "contradicts an earlier row"
REASONS = (
    "empty row",
    "no person id",
    "person is not in the table of people",
    "no usable date or age",
    "no numeric value",
    "sentinel value",
    OUT_OF_RANGE,
    "dated before birth",
    "dated over 125 years after birth",
    "duplicate",
    CONTRADICTS,
    "repeat reading of one sitting",
)
PERSON, ROW, BIRTH, VISIT, MEASUREMENT = map(KINDS.index, ("person", "row", "birth", "visit", "measurement"))
IS_FACT = np.isin(KINDS, FACTS)
IS_TIMELESS = np.isin(KINDS, ("person", "sex", "race", "ethnicity"))
ADULT = 18 * SECONDS_A_YEAR


class Events(NamedTuple):
    """Columns of equal length. `person` numbers the subjects from 0, in the order of their ids."""

    person: np.ndarray
    time: np.ndarray
    term: np.ndarray
    value: np.ndarray
    visit: np.ndarray

    def take(self, index: np.ndarray) -> "Events":
        return Events(*(column.take(index) for column in self))

    def days(self, index: np.ndarray) -> np.ndarray:
        """A key for person and day, which rises along sorted events."""
        return self.person[index] << 20 | (self.time[index] - FIRST_TIME) // SECONDS_A_DAY


def outcomes(plan: Plan) -> list[str]:
    """The names of the columns of the counts that `clean` returns. The first is "kept"."""
    return [*plan.problems, *REASONS]


class _Tally:
    """Notes the first reason for which each row is dropped, and counts rows as they leave."""

    def __init__(self, plan: Plan, size: int) -> None:
        self.names = outcomes(plan)
        self.counts = np.zeros((len(plan.rules), len(self.names)), np.int64)
        self.outcome = np.zeros(size, np.int8)

    def drop(self, chosen: np.ndarray, reason: str) -> None:
        index = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        self.outcome[index[self.outcome[index] == 0]] = self.names.index(reason)

    def sweep(self, term: np.ndarray) -> np.ndarray:
        """Count the dropped rows, and return the places of the others."""
        gone, kept = np.flatnonzero(self.outcome), np.flatnonzero(self.outcome == 0)
        np.add.at(self.counts, (term[gone], self.outcome[gone]), 1)
        self.outcome = np.zeros(len(kept), np.int8)
        return kept


def clean(records: np.ndarray, plan: Plan) -> tuple[pa.Table, np.ndarray]:
    """The events, with their text as dictionaries, and the number of rows of each term (row) by outcome (column)."""
    tally = _Tally(plan, len(records))
    person, subjects = pd.factorize(np.ascontiguousarray(records["subject"]), sort=True)
    events = Events(person, *(records[name].copy() for name in Events._fields[1:]))
    events = _check_values(events, subjects, plan, tally)
    birth = _check_facts(events, len(subjects), plan, tally)
    if plan.linked:
        _unlink_lost_visits(events, (plan.kind[events.term] == VISIT) & (tally.outcome == 0))

    kept = tally.sweep(events.term)
    events = events.take(_order(events, plan, kept))
    kind = plan.kind[events.term]
    repeats = ~run_starts(
        events.person, events.time, plan.label[events.term], events.value.view(np.int32), events.visit
    )
    _count_sittings_once(events, plan, tally)
    tally.drop(repeats & (kind != ROW) & (plan.sitting[events.term] == 0), "duplicate")

    kept = tally.sweep(events.term)
    tally.counts[:, 0] = np.bincount(events.term[kept], minlength=len(plan.rules))
    events = events.take(kept[kind[kept] > ROW])
    return _table(_with_derived(events, birth, plan, tally), subjects, plan), tally.counts


def _check_values(events: Events, subjects: np.ndarray, plan: Plan, tally: _Tally) -> Events:
    person, time, term, value, _ = events
    for number, (cut, other) in plan.cuts.items():
        term[(term == number) & (value < cut)] = other
    kind = plan.kind[term]
    if len(subjects) and subjects[0] == NULL:
        tally.drop((person == 0) & (time == NULL) & np.isnan(value) & (plan.target[term] < 0), "empty row")
        tally.drop((person == 0) & (plan.problem[term] == 0), "no person id")
    np.copyto(tally.outcome, plan.problem[term], where=tally.outcome == 0)
    if plan.linked:
        known = np.zeros(len(subjects), bool)
        known[person[(kind == PERSON) & (tally.outcome == 0)]] = True
        tally.drop(~known[person], "person is not in the table of people")
    timeless = IS_TIMELESS[kind]
    tally.drop((time == NULL) & ~timeless, "no usable date or age")
    time[timeless] = NULL

    measured = kind == MEASUREMENT
    tally.drop(measured & np.isnan(value), "no numeric value")
    tally.drop(measured & ((value == SENTINELS[0]) | (value == SENTINELS[1])), "sentinel value")
    with np.errstate(over="ignore"):
        value = (value * plan.factor[term] + plan.offset[term]).astype(np.float32)
    tally.drop(measured & ((value < plan.low[term]) | (value > plan.high[term])), OUT_OF_RANGE)
    value[~measured & (kind != BIRTH)] = np.nan
    return events._replace(value=value)


def _check_facts(events: Events, people: int, plan: Plan, tally: _Tally) -> np.ndarray:
    """Keep the first statement of each fact, drop events outside the lifetime, and return each person's birth."""
    person, time, term, value, visit = events
    kind = plan.kind[term]
    facts = np.flatnonzero(IS_FACT[kind] & (tally.outcome == 0))
    facts = facts[np.lexsort((plan.label[term[facts]], time[facts], visit[facts], kind[facts], person[facts]))]
    first = run_starts(person[facts], kind[facts])
    winner = facts[first][np.cumsum(first) - 1]
    same = (plan.label[term[facts]] == plan.label[term[winner]]) & (time[facts] == time[winner])
    tally.drop(facts[~first & (same | (value[facts] == 1))], "duplicate")
    tally.drop(facts[~first], CONTRADICTS)
    visit[facts] = NULL

    born = facts[first & (kind[facts] == BIRTH)]
    birth, earliest, latest = np.full(people, NULL), np.full(people, NULL), np.full(people, NEVER)
    birth[person[born]] = time[born]
    earliest[person[born]] = time[born] // SECONDS_A_DAY * SECONDS_A_DAY - (value[born] == 1) * 366 * SECONDS_A_DAY
    latest[person[born]] = time[born] + int(125 * SECONDS_A_YEAR)
    value[born] = np.nan
    dated = time != NULL
    tally.drop(dated & (time < earliest[person]), "dated before birth")
    tally.drop(time > latest[person], "dated over 125 years after birth")
    # An assumed birthday, or the hour of birth, must not make anyone's age negative.
    early = np.flatnonzero(dated & (time < birth[person]) & (tally.outcome == 0))
    np.minimum.at(birth, person[early], time[early])
    time[born] = birth[person[born]]
    return birth


def _order(events: Events, plan: Plan, chosen: np.ndarray | None = None) -> np.ndarray:
    """The places of the chosen rows, by person, time and label. Without a choice, they are nearly in order already.

    The three are sorted as one integer, which is several times quicker, and then the few ties.
    """
    key = np.maximum(events.time, FIRST_TIME - 1)
    key += (events.person << 34) - (FIRST_TIME - 1)
    if (int(key.max(initial=0)) + 1) * len(plan.labels) >= 2**64:
        key = np.unique(key, return_inverse=True)[1]
    key = key.view(np.uint64)
    key *= np.uint64(len(plan.labels))
    key += plan.label.astype(np.uint64).take(events.term)
    order = np.argsort(key, kind="stable") if chosen is None else chosen.take(np.argsort(key.take(chosen)))
    new = run_starts(key.take(order))
    tied = np.flatnonzero(~(new & np.append(new[1:], True)))
    among = order[tied]
    order[tied] = among[np.lexsort((events.term[among], events.visit[among], events.value[among], key[among]))]
    return order


def _unlink_lost_visits(events: Events, is_visit: np.ndarray) -> None:
    """A visit id holds only if this person has that visit, and it has begun by the event's day."""
    key = events.visit * 0x3779B97F4A7C15 + events.person
    visits = np.flatnonzero(is_visit & (events.visit != NULL))
    index, known = pd.factorize(key[visits])
    begun = np.full(len(known) + 1, NEVER)
    np.minimum.at(begun, index, events.time[visits] // SECONDS_A_DAY * SECONDS_A_DAY)
    events.visit[events.time < begun[pd.Index(known).get_indexer(key)]] = NULL


def _count_sittings_once(events: Events, plan: Plan, tally: _Tally) -> None:
    """A sitting has up to three readings and their mean. Keep the mean, or else make it from the readings."""
    sitting = np.flatnonzero(plan.sitting[events.term])
    if not len(sitting):
        return
    key = events.days(sitting) * len(plan.targets.entries) + plan.target[events.term[sitting]]
    role = plan.sitting[events.term[sitting]]
    order = np.lexsort((role, key))
    sitting, role, first = sitting[order], role[order], run_starts(key[order])
    group = np.cumsum(first) - 1
    used = role == role[first][group]
    events.value[sitting[first]] = np.bincount(group, events.value[sitting] * used) / np.bincount(group, used)
    tally.drop(sitting[~first], "repeat reading of one sitting")


def _daily(events: Events, index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each person's day among these readings: its key, their mean, and the place of the last one."""
    days = events.days(index)
    starts = np.flatnonzero(run_starts(days))
    ends = np.append(starts[1:], len(index))
    return days[starts], np.add.reduceat(events.value[index].astype(float), starts) / (ends - starts), index[ends - 1]


def _with_derived(events: Events, birth: np.ndarray, plan: Plan, tally: _Tally) -> Events:
    """Add a target on each day that has its parts but not the target itself. No part is taken from a later day."""
    target = plan.target[events.term]
    added = []
    for place, term in plan.derived.items():
        recipe = plan.targets.entries[place]["derive"]
        parts = [np.flatnonzero(target == plan.targets.places[name]) for name in recipe["parts"]]
        if not all(map(len, parts)):
            continue
        (day, first, last), (other_day, second, other_last) = (_daily(events, part) for part in parts)
        before = np.searchsorted(other_day, day, side="right") - 1
        other_day, second, other_last = other_day[before], second[before], other_last[before]
        usable = other_day == day
        if recipe["formula"] == "bmi":  # an adult's height stays good
            born = birth[events.person[last]]
            same_person = (before >= 0) & (events.person[other_last] == events.person[last])
            usable |= same_person & (born != NULL) & (events.time[other_last] >= born + ADULT)
        value = (first / (second / 100) ** 2 if recipe["formula"] == "bmi" else first - second).astype(np.float32)
        usable &= ~pd.Index(day).isin(events.days(np.flatnonzero(target == place)))
        plausible = (plan.low[term] <= value) & (value <= plan.high[term])
        tally.counts[term, tally.names.index(OUT_OF_RANGE)] = (usable & ~plausible).sum()
        tally.counts[term, 0] = (usable := usable & plausible).sum()
        anchor = events.take(np.maximum(last, other_last)[usable])
        added.append(anchor._replace(term=np.full(len(anchor.term), term), value=value[usable]))
    if not added:
        return events
    events = Events(*map(np.concatenate, zip(events, *added, strict=True)))
    return events.take(_order(events, plan))


def _table(events: Events, subjects: np.ndarray, plan: Plan) -> pa.Table:
    label = plan.label[events.term]

    def text(cells: list[str]) -> pa.Array:
        encoded = pa.array([cell or None for cell in cells], pa.string()).dictionary_encode()
        return pa.DictionaryArray.from_arrays(encoded.indices.take(label), encoded.dictionary, safe=False)

    columns = [
        pa.array(subjects[events.person]),
        pa.array(events.time * 1_000_000, pa.timestamp("us"), mask=events.time == NULL),
        text([code for _, code, _ in plan.labels]),
        pa.array(events.value, from_pandas=True),
        text([unit for _, _, unit in plan.labels]),
        text([KINDS[kind] for kind, _, _ in plan.labels]),
        pa.array(events.visit, mask=events.visit == NULL),
    ]
    return pa.table(columns, names=SCHEMA.names)
