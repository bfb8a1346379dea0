"""Turn the rows of whole people into clean, sorted events, and count what became of each row."""

import numpy as np
import pandas as pd
import pyarrow as pa

from ehrbert.events.lifetimes import BIRTH, DEATH, PERSON, check_lifetimes
from ehrbert.events.parsing import FIRST_TIME, NULL, SECONDS_A_DAY, SECONDS_A_YEAR
from ehrbert.events.plan import KINDS, SENTINELS, UNCLEAR, Plan
from ehrbert.events.rows import ABSENT, CAN_BE_ABSENT
from ehrbert.events.schema import SCHEMA
from ehrbert.events.tally import HEIGHT_SLIP, MISSING_CODE, OUT_OF_RANGE, UNCLEAR_FEET, UNCLEAR_UNIT, Events, Tally
from ehrbert.timeline.arrays import run_starts, runs
from ehrbert.timeline.records import ADULT_AGE, DEMOGRAPHICS, visit_begins

ROW, VISIT, MEASUREMENT = map(KINDS.index, ("row", "visit", "measurement"))
IS_TIMELESS = np.isin(KINDS, ("person", *DEMOGRAPHICS))
ZERO_IS_ABSENT = np.isin(KINDS, CAN_BE_ABSENT)
ADULT = ADULT_AGE * SECONDS_A_YEAR
HEIGHT_TOLERANCE = 10  # cm
HEIGHTS_COMPARED = 7  # the latest ones


def clean(records: np.ndarray, plan: Plan) -> tuple[pa.Table, np.ndarray]:
    """The events, with their text as dictionaries, and the number of rows of each term (row) by outcome (column)."""
    tally = Tally(plan, len(records))
    subject, lengths = runs(records["subject"])
    person, subjects = pd.factorize(subject, sort=True)
    events = Events(person.repeat(lengths), *(records[name].copy() for name in Events._fields[1:]))
    events = _check_values(events, subjects, plan, tally)
    birth = check_lifetimes(events, len(subjects), plan, tally)
    if plan.adults_only.any():
        guessed = tally.left(plan.adults_only[events.term])
        tally.drop(guessed[events.time[guessed] < birth[events.person[guessed]] + ADULT], UNCLEAR_UNIT)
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
    _drop_height_slips(events, birth, plan, tally)

    kept = tally.sweep(events.term)
    tally.counts[:, 0] = np.bincount(events.term[kept], minlength=len(plan.rules))
    events = events.take(kept[kind[kept] > ROW])
    return _table(_with_derived(events, birth, plan, tally), subjects, plan), tally.counts


def _check_values(events: Events, subjects: np.ndarray, plan: Plan, tally: Tally) -> Events:
    person, time, term, value, _ = events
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
    tally.drop((time == NULL) & ~timeless & (kind != DEATH), "no usable date or age")
    time[timeless] = NULL

    measured = kind == MEASUREMENT
    tally.drop(measured & np.isnan(value), "no numeric value")
    tally.drop(measured & ((value == SENTINELS[0]) | (value == SENTINELS[1])), "sentinel value")
    zeros = np.flatnonzero(value == 0)
    tally.drop(zeros[ZERO_IS_ABSENT[kind[zeros]]], ABSENT)
    _read_without_units(events, plan, tally)
    _drop_missing_codes(events, plan, tally)
    if plan.in_feet.any():  # 5.11 and 5.5 may be feet and inches, and 5.92 cannot be
        feet = np.flatnonzero(plan.in_feet[term])
        hundredths = np.round(value[feet] % 1 * 100, 2)
        tally.drop(feet[np.isin(hundredths, [*range(1, 12), *range(20, 100, 10)])], UNCLEAR_FEET)
    with np.errstate(over="ignore"):
        value = (value * plan.factor[term] + plan.offset[term]).astype(np.float32)
    tally.drop(measured & ((value < plan.low[term]) | (value > plan.high[term])), OUT_OF_RANGE)
    value[~measured & (kind != BIRTH) & (kind != VISIT)] = np.nan
    return events._replace(value=value)


def _drop_missing_codes(events: Events, plan: Plan, tally: Tally) -> None:
    if plan.missing:
        value = events.value.clip(-3e38, 3e38).astype(np.float32)  # in which many sources hold their 99.9
        suspects = np.flatnonzero(np.isin(value, np.array(list(plan.missing), np.float32)))
        for code, terms in plan.missing.items():
            tally.drop(suspects[(value[suspects] == np.float32(code)) & terms[events.term[suspects]]], MISSING_CODE)


def _read_without_units(events: Events, plan: Plan, tally: Tally) -> None:
    """Hand each value that states no unit to the rule for the one unit that it can be in."""
    for number, spans in plan.spans.items():
        rows = np.flatnonzero(events.term == number)
        value = events.value[rows]
        within = [(low <= value) & (value <= high) for low, high, _ in spans]
        reader = np.select(within, [rule for *_, rule in spans], number)
        tally.drop(rows[reader == UNCLEAR], UNCLEAR_UNIT)
        events.term[rows] = np.where(reader == UNCLEAR, number, reader)


def _drop_height_slips(events: Events, birth: np.ndarray, plan: Plan, tally: Tally) -> None:
    """An adult's height must lie near the median of their heights so far. Of two middle ones, the more usual counts."""
    recipes = (plan.targets.entries[place]["derive"] for place in plan.derived)
    for target in {plan.targets.places[recipe["parts"][1]] for recipe in recipes if recipe["formula"] == "bmi"}:
        rows = tally.left(plan.target[events.term] == target)
        born = birth[events.person[rows]]
        rows = rows[(born != NULL) & (events.time[rows] >= born + ADULT)]
        person, value = events.person[rows], events.value[rows]
        jumps = ~run_starts(person) & (np.abs(np.diff(value, prepend=value[:1])) > HEIGHT_TOLERANCE)
        rows = rows[np.isin(person, person[jumps])]
        person, value, place = events.person[rows], events.value[rows], np.arange(len(rows))
        earlier = place[:, None] - np.arange(HEIGHTS_COMPARED)
        own = (earlier >= 0) & (person[earlier.clip(0)] == person[:, None])
        known, count = np.sort(np.where(own, value[earlier.clip(0)], np.inf)), own.sum(axis=1)
        low, high = known[place, (count - 1) // 2], known[place, count // 2]
        median = np.where(low + high < sum(plan.targets.entries[target]["typical"]), high, low)
        tally.drop(rows[np.abs(value - median) > HEIGHT_TOLERANCE], HEIGHT_SLIP)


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
    visits = np.flatnonzero(is_visit & (events.visit != NULL))
    first_days = events.time[visits] // SECONDS_A_DAY * SECONDS_A_DAY
    events.visit[events.time < visit_begins(events.person, events.visit, visits, first_days)] = NULL


def _count_sittings_once(events: Events, plan: Plan, tally: Tally) -> None:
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


def _with_derived(events: Events, birth: np.ndarray, plan: Plan, tally: Tally) -> Events:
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
    label, value = plan.label[events.term], events.value
    stays = np.flatnonzero((plan.kind[events.term] == VISIT) & ~np.isnan(value))
    end, is_open = np.zeros(len(value), np.int64), np.ones(len(value), bool)
    end[stays] = (events.time[stays] + value[stays].astype(np.int64) * SECONDS_A_DAY) * 1_000_000
    value[stays], is_open[stays] = np.nan, False

    def text(cells: list[str]) -> pa.Array:
        encoded = pa.array([cell or None for cell in cells], pa.string()).dictionary_encode()
        return pa.DictionaryArray.from_arrays(encoded.indices.take(label), encoded.dictionary, safe=False)

    columns = [
        pa.array(subjects[events.person]),
        pa.array(events.time * 1_000_000, pa.timestamp("us"), mask=events.time == NULL),
        text([code for _, code, _ in plan.labels]),
        pa.array(value, from_pandas=True),
        text([unit for _, _, unit in plan.labels]),
        text([KINDS[kind] for kind, _, _ in plan.labels]),
        pa.array(events.visit, mask=events.visit == NULL),
        pa.array(end, pa.timestamp("us"), mask=is_open),
    ]
    return pa.table(columns, names=SCHEMA.names)
