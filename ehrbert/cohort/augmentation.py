"""More windows from the same people: earlier cut-offs and other horizons."""

import numpy as np

from ehrbert.cohort.labels import Labels, days
from ehrbert.cohort.selection import Cohort
from ehrbert.timeline.arrays import first_of_run, run_starts
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import Windows, timeline_key

DRAWS_PER_WINDOW = 3  # most draws fail in a short record


def draw_windows(cohort: Cohort, people: np.ndarray, horizons: list[float], per_person: int, seed: int) -> Windows:
    """Up to `per_person` labelled windows for each marked person, none with a cut-off later than the scored one.

    Each label window is laid over one of the person's target readings. Half end on it, as scored windows do; the
    others have their cut-off at a visit, as forecasts in use do.
    """
    records, rng, first = cohort.records, np.random.default_rng(seed), cohort.records.span()[0]
    person = cohort.histories(people & cohort.has_reading).person.repeat(DRAWS_PER_WINDOW * per_person)
    # The square root leans toward late readings, whose histories are most like the scored ones.
    lateness = np.sqrt(rng.random(len(person)))
    years = rng.choice(np.array([*horizons, cohort.design.gap_years], dtype=float), len(person))
    at_visit, cutoff = rng.random(len(person)) < 0.5, np.empty(len(person), dtype=np.int64)
    for rows, part, limits in records.parts(Windows(person, cohort.cutoff[person].astype(np.int64), years)):
        cutoff[rows] = _place_cutoffs(cohort.labeller, part, limits, lateness[rows], at_visit[rows])

    scored = (
        (cutoff == cohort.cutoff[person]) & (years == cohort.design.gap_years) & np.isin(person, cohort.windows.person)
    )
    windows = Windows(person, cutoff, years)[(first[person] <= cutoff) & (cutoff <= cohort.cutoff[person]) & ~scored]
    order = np.lexsort((windows.years, windows.cutoff, windows.person))
    windows = windows[np.sort(order[run_starts(windows.person[order], windows.cutoff[order], windows.years[order])])]
    return windows[np.arange(len(windows)) - first_of_run(run_starts(windows.person)) < per_person]


def _place_cutoffs(
    labeller: Labels, records: Records, limits: Windows, lateness: np.ndarray, at_visit: np.ndarray
) -> np.ndarray:
    """`lateness`, from 0 to 1, picks a day with a reading. No cut-off is moved to a visit beyond that of `limits`."""
    person, readings = limits.person, labeller.readings(records)[0]
    readings = readings[run_starts(records.keys[readings])]
    start, stop = (np.searchsorted(records.person[readings], person, side=side) for side in ("left", "right"))
    day = records.day[readings[start + (lateness * (stop - start)).astype(int)]]
    cutoff = day - days(limits.years + labeller.window_years)
    latest = np.minimum(day - days(limits.years) - 1, limits.cutoff)
    visit = np.searchsorted(records.keys, timeline_key(person, latest), side="right") - 1
    moved = (
        at_visit & (records.person[visit] == person) & (cutoff <= records.day[visit]) & (records.day[visit] <= latest)
    )
    return np.where(moved, records.day[visit], cutoff)
