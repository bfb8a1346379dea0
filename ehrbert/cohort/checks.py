"""More windows to score a model on: from cut-offs that do not look ahead, at several horizons."""

from dataclasses import dataclass, replace

import numpy as np

from ehrbert.cohort.labels import days
from ehrbert.cohort.selection import Cohort, age_criteria
from ehrbert.timeline.arrays import run_starts
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import YEAR, Windows

HISTORY_YEARS = 1  # before a forward cut-off
HORIZONS = (1, 2, 3, 4, 5, 7, 10)
MOST_FORWARD, MOST_AT_A_HORIZON = 100_000, 20_000  # windows, of people of any split


@dataclass
class Checks:
    """The cut-offs are the design's own, unless that counts back from the last reading: then they are forward ones.

    Args:
        eligible: The cut-offs at the design's gap, with a label or without.
        windows: Those that have a label, at each horizon.
        labels: [windows, targets], in clinical units.
    """

    eligible: Windows
    windows: Windows
    labels: np.ndarray

    @classmethod
    def of(cls, cohort: Cohort) -> "Checks":
        design = cohort.design
        eligible = _sample(forward_windows(cohort), MOST_FORWARD) if design.counts_back else cohort.eligible
        some = _sample(eligible, MOST_AT_A_HORIZON)
        windows = eligible if design.counts_back else some
        for years in HORIZONS:
            if years != design.gap_years:
                windows += replace(some, years=np.full(len(some), float(years)))
        labels = cohort.labeller(windows)
        known = ~np.isnan(labels).all(axis=1)
        return cls(eligible, windows[known], labels[known])


def _sample(windows: Windows, most: int) -> Windows:
    return windows[np.sort(np.random.default_rng(0).permutation(len(windows))[:most])]


def forward_windows(cohort: Cohort) -> Windows:
    """At each person's first target reading after HISTORY_YEARS of record, and after any split date.

    On that day it is known to be the cut-off. The design's limits on the whole record are not, so they do not apply.
    """
    records, design = cohort.records, cohort.design

    def first_reading(part: Records) -> np.ndarray:
        earliest, found = np.fmax(part.span()[0] + days(HISTORY_YEARS), design.split_day), np.full(len(part), np.nan)
        events = cohort.labeller.readings(part)[0]
        events = events[part.day[events] >= earliest[part.person[events]]]
        events = events[run_starts(part.person[events])]
        found[part.person[events]] = part.day[events]
        return found

    cutoff = np.concatenate(list(map(first_reading, records.split())))
    age = (cutoff - records.birth) / YEAR
    person = np.flatnonzero(np.logical_and.reduce([~np.isnan(age), *age_criteria(age, design).values()]))
    return Windows(person, cutoff[person].astype(np.int64), np.full(len(person), float(design.gap_years)))
