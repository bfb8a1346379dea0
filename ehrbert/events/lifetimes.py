"""Settle each person's birth, death and demographics, and drop the events that lie outside their life.

Each choice rests on the person's own rows, and on their earliest ones, so that no later row changes a forecast.
"""

import numpy as np

from ehrbert.events.parsing import FIRST_TIME, NULL, SECONDS_A_DAY, SECONDS_A_YEAR
from ehrbert.events.plan import KINDS, Plan
from ehrbert.events.rows import AT_LATEST, FACTS, ROUGH
from ehrbert.events.tally import CONTRADICTS, NOT_ONE_PERSON, SECOND_SEX, TWO_PEOPLE, Events, Tally
from ehrbert.timeline.arrays import run_starts
from ehrbert.timeline.records import DEMOGRAPHICS, NEVER

PERSON, SEX, BIRTH, DEATH = map(KINDS.index, ("person", "sex", "birth", "death"))
IS_PERSONAL, IS_DEMOGRAPHIC = np.isin(KINDS, ("person", *FACTS)), np.isin(KINDS, DEMOGRAPHICS)
SAME_BIRTH = 1.5 * SECONDS_A_YEAR  # an age in whole years gives a birth only to within one
AFTER_DEATH = 60  # days in which results and bills still arrive
LONGEST_PAUSE = int(10 * SECONDS_A_YEAR)  # between a record and a date in the future that belongs to it


def check_lifetimes(events: Events, people: int, plan: Plan, tally: Tally) -> np.ndarray:
    """Returns each person's birth. `events` are changed in place."""
    person, time, term, value, stated = events
    kind = plan.kind[term]
    facts = _keep_one_row_whole(events, tally.left(IS_PERSONAL[kind]), people, tally)
    stated[facts[(stated[facts] < FIRST_TIME) | (kind[facts] == DEATH)]] = NULL
    facts = facts[kind[facts] != PERSON]
    dated_first = np.where(time[facts] == NULL, NEVER, time[facts])
    facts = facts[np.lexsort((plan.label[term[facts]], dated_first, stated[facts], kind[facts], person[facts]))]

    two_sexes = _compare_sexes(events, facts[kind[facts] == SEX], people, plan, tally)
    trusted_from = _compare_births(events, facts[kind[facts] == BIRTH], two_sexes, tally)
    facts = tally.left(facts)
    first = run_starts(person[facts], kind[facts])
    winner = facts[first][np.cumsum(first) - 1]
    same = (plan.label[term[facts]] == plan.label[term[winner]]) & (time[facts] == time[winner])
    tally.drop(facts[~first & (same | (value[facts] >= ROUGH))], "duplicate")
    tally.drop(facts[~first], CONTRADICTS)
    facts = facts[first]

    born, died = facts[kind[facts] == BIRTH], facts[kind[facts] == DEATH]
    birth, earliest, latest = np.full(people, NULL), np.full(people, NULL), np.full(people, NEVER)
    birth[person[born]] = time[born]
    earliest[person[born]] = (time[born] // SECONDS_A_DAY - (value[born] >= ROUGH) * 366) * SECONDS_A_DAY
    latest[person[born]] = time[born] + int(125 * SECONDS_A_YEAR)
    value[facts] = np.nan
    is_event = (time != NULL) & (kind != BIRTH)
    tally.drop(is_event & (time < earliest[person]), "dated before birth")
    tally.drop(time > latest[person], "dated over 125 years after birth")
    if (trusted_from != NULL).any():
        tally.drop(is_event & (time < trusted_from[person]), "its age contradicts the later rows")
    _drop_stray_dates(events, is_event, people, tally)
    _drop_after_death(events, died, people, plan, tally)

    begins = np.full(people, NEVER)
    np.minimum.at(begins, person, np.where(is_event & (tally.outcome == 0), time, NEVER))
    birth = np.minimum(birth, begins)  # an assumed birthday, or the hour of birth, must not make an age negative
    time[born] = birth[person[born]]
    later = facts[IS_DEMOGRAPHIC[kind[facts]]]
    later = later[stated[later] // SECONDS_A_DAY > begins[person[later]] // SECONDS_A_DAY]
    time[later] = stated[later]
    stated[facts] = NULL
    return birth


def _keep_one_row_whole(events: Events, facts: np.ndarray, people: int, tally: Tally) -> np.ndarray:
    """Of several rows for one id in a table of people, all facts come from one. `people_rows` ranks them."""
    ranked = facts[(events.visit[facts] != NULL) & (events.visit[facts] < FIRST_TIME)]
    best = np.full(people, NEVER)
    np.minimum.at(best, events.person[ranked], events.visit[ranked])
    tally.drop(ranked[events.visit[ranked] != best[events.person[ranked]]], CONTRADICTS)
    return tally.left(facts)


def _compare_sexes(events: Events, rows: np.ndarray, people: int, plan: Plan, tally: Tally) -> np.ndarray:
    """Marks the people with two sexes, and counts each of them once."""
    changes = rows[run_starts(plan.label[events.term[rows]]) & ~run_starts(events.person[rows])]
    tally.drop(changes[run_starts(events.person[changes])], SECOND_SEX)
    return np.bincount(events.person[changes], minlength=people) > 0


def _compare_births(events: Events, rows: np.ndarray, two_sexes: np.ndarray, tally: Tally) -> np.ndarray:
    """Drop odd statements of a birth, and all of a person's if they cannot be settled. `rows` are in stated order.

    The first stands if the second or the third bears it out, and else the second, if the third does. Returns for each
    person the day before which no row is to be trusted.
    """
    person, time, _, value, stated = events
    people = len(two_sexes)

    def agree(reference: np.ndarray, other: np.ndarray) -> np.ndarray:
        later = time[other] - time[reference]
        return (later >= -SAME_BIRTH) & ((later <= SAME_BIRTH) | (value[other] == AT_LATEST))

    starts = run_starts(person[rows])
    doubtful = np.bincount(person[rows], ~agree(rows[starts][np.cumsum(starts) - 1], rows), people) > 0
    rows = rows[doubtful[person[rows]]]
    votes = rows[run_starts(person[rows], stated[rows] // SECONDS_A_DAY, time[rows] // SECONDS_A_YEAR)]
    start = np.flatnonzero(run_starts(person[votes]))
    count = np.diff(start, append=len(votes))
    first, second, third = (votes[start + np.minimum(place, count - 1)] for place in range(3))
    first_stands, who = agree(first, second) | agree(first, third), person[first]
    reference = np.zeros(people, np.int64)
    reference[who] = np.where(first_stands, first, second)
    odd = np.bincount(person[votes], ~agree(reference[person[votes]], votes), people)[who]
    torn = (~first_stands & ~(agree(second, third) & (count > 2))) | ((odd > 1) & (4 * odd > count))

    tally.drop(first[two_sexes[who]], TWO_PEOPLE)
    tally.drop(first[torn], NOT_ONE_PERSON)
    outvoted = ~agree(reference[person[rows]], rows) | (stated[rows] < stated[reference[person[rows]]])
    tally.drop(rows[outvoted | np.isin(person[rows], who[torn])], CONTRADICTS)
    # A forecast from the odd first day would have had another age, had the later rows not been there.
    trusted_from, moved = np.full(people, NULL), second[~first_stands & ~torn & (stated[second] != NULL)]
    trusted_from[person[moved]] = stated[moved] // SECONDS_A_DAY * SECONDS_A_DAY
    return trusted_from


def _drop_stray_dates(events: Events, is_event: np.ndarray, people: int, tally: Tally) -> None:
    """A few days in the future, long after the rest, are placeholders. A record that is shifted as a whole is not."""
    person, time = events.person, events.time
    is_future = time > np.datetime64("now", "s").astype(np.int64) + SECONDS_A_DAY
    if not is_future.any() or is_future[is_event].all():
        return
    future = tally.left(is_event & is_future)
    past = tally.left(is_event & ~is_future & (np.bincount(person[future], minlength=people) > 0)[person])
    ends, resumes = np.full(people, FIRST_TIME), np.full(people, NEVER)
    np.maximum.at(ends, person[past], time[past])
    np.minimum.at(resumes, person[future], time[future])
    before, after = (np.bincount(np.unique(events.days(rows)) >> 20, minlength=people) for rows in (past, future))
    stray = (resumes >= ends + LONGEST_PAUSE) & (after <= before)
    tally.drop(future[stray[person[future]]], "dated far in the future")


def _drop_after_death(events: Events, died: np.ndarray, people: int, plan: Plan, tally: Tally) -> None:
    # A row of its own records a death even if its date is impossible. In a column, such a date stands for "alive".
    misdated = died[(tally.outcome[died] != 0) & plan.is_counted[events.term[died]]]
    events.time[misdated], tally.outcome[misdated] = NULL, 0
    died = tally.left(died[events.time[died] != NULL])
    if len(died):
        ends = np.full(people, NEVER)
        ends[events.person[died]] = (events.time[died] // SECONDS_A_DAY + AFTER_DEATH + 1) * SECONDS_A_DAY
        tally.drop(events.time >= ends[events.person], "dated over 60 days after death")
