"""Many cut-offs along each person's whole record, with the labels of each at every horizon."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ehrbert.cohort.labels import Labels, days
from ehrbert.cohort.selection import Cohort
from ehrbert.timeline.arrays import ColumnBuffer, expand, first_of_run, run_starts
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import YEAR, Windows

DAYS_APART = 91  # one visit in this time is a cut-off, so that a spell of illness does not outweigh years of health
MOST_A_PERSON = 64
MOST_LABELS = 300_000_000  # in all, missing ones included


@dataclass
class Cutoffs:
    """Sorted by person and day.

    Args:
        person, day: [cut-offs].
        labels: [cut-offs, horizons, targets], on the model's scale and NaN where missing. Each cut-off has some.
    """

    person: np.ndarray
    day: np.ndarray
    labels: np.ndarray


def place_cutoffs(
    cohort: Cohort,
    people: Windows,
    codes: list[str],
    scale: Callable[[np.ndarray], np.ndarray],
    horizons: list[float],
    seed: int,
) -> Cutoffs:
    """At visits, as forecasts in use are, and at whole years from the design's cut-off, as scored ones are.

    `people` have one window each. `codes` are the targets', and `scale` takes their labels from clinical units.
    """
    most = int(np.clip(MOST_LABELS // (len(people) * len(horizons) * len(codes)), 2, MOST_A_PERSON))
    found, chance = ColumnBuffer(), np.random.default_rng(seed)
    labeller = Labels(cohort.records, codes, cohort.design.window_years)
    for rows, part, _ in cohort.records.parts(people):
        own = people.person[rows]
        latest = part.last_day(labeller.readings(part)[0]) - days(min(horizons)) - 1
        person, day = _candidates(part, cohort.cutoff[own], latest)
        order = np.lexsort((chance.random(len(day)), person))
        kept = np.sort(order[np.arange(len(order)) - first_of_run(run_starts(person[order])) < most])
        person, day, size = person[kept], day[kept], len(horizons)
        windows = Windows(person.repeat(size), day.repeat(size), np.tile(horizons, len(day)))
        labels = labeller.of_part(part, windows).reshape(len(day), size, len(codes))
        known = ~np.isnan(labels).all(axis=(1, 2))
        found.add(person=own[person[known]], day=day[known], labels=scale(labels[known]).astype(np.float16).ravel())
    columns = found.columns()
    return Cutoffs(columns["person"], columns["day"], columns["labels"].reshape(-1, len(horizons), len(codes)))


def _candidates(part: Records, anchor: np.ndarray, latest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """People and days, in order. `anchor` and `latest` [people] are the design's cut-off and the last day of use."""
    visits = np.flatnonzero(part.starts_visit)
    visits = visits[run_starts(part.person[visits], part.day[visits] // DAYS_APART)]
    first = part.span()[0]
    start, stop = (np.nan_to_num((edge - anchor) / YEAR).astype(int) + more for edge, more in ((first, 0), (latest, 1)))
    owner, years = expand(start, np.maximum(start, stop))
    person = np.append(part.person[visits], owner)
    day = np.append(part.day[visits], anchor[owner] + days(years)).astype(np.int64)
    usable = np.flatnonzero((first[person] <= day) & (day <= latest[person]))
    usable = usable[np.lexsort((day[usable], person[usable]))]
    usable = usable[run_starts(person[usable], day[usable])]
    return person[usable], day[usable]
