"""Apply a design to records, counting who is left out at each step."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.cohort.design import Design
from ehrbert.cohort.labels import Labels, days
from ehrbert.errors import EHRBertError
from ehrbert.timeline.arrays import first_of_run, run_starts
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import YEAR, Windows, parse_day


@dataclass
class Cohort:
    design: Design
    records: Records
    targets: list[dict[str, Any]]  # entries of the catalogue
    labeller: Labels
    cutoff: np.ndarray  # [people]: the last day that a scored forecast may see; NaN for someone with none
    has_reading: np.ndarray  # [people]: of any target, at any time
    windows: Windows  # the scored window of each person in the cohort
    labels: np.ndarray  # [windows, targets], in clinical units
    flow: pd.DataFrame  # step, people, excluded

    @property
    def target_names(self) -> list[str]:
        return [target["name"] for target in self.targets]

    @cached_property
    def last_readings(self) -> np.ndarray:
        """[windows, targets]: each target's last value by the cut-off, NaN without one."""
        return self.labeller.last_readings(self.windows)

    def histories(self, people: np.ndarray) -> Windows:
        """The window up to the cut-off of each marked person who has a history, in the cohort or outside it."""
        person = np.flatnonzero(people & (self.records.span()[0] <= self.cutoff) & ~np.isnan(self.records.birth))
        return Windows(person, self.cutoff[person].astype(np.int64), np.full(len(person), float(self.design.gap_years)))

    def whole_records(self, people: np.ndarray) -> Windows:
        """The same up to each one's last event. It is for training people: their later years may be learnt from."""
        last = self.records.span()[1]
        person = np.flatnonzero(people & ~np.isnan(last + self.cutoff + self.records.birth))
        return Windows(person, last[person].astype(np.int64), np.full(len(person), float(self.design.gap_years)))


def select_cohort(
    records: Records, targets: list[dict[str, Any]], design: Design, *, everyone: int, dated: bool, name: str
) -> Cohort:
    """`everyone` counts the people of the source, with events or without; `name` is the source's, for messages."""
    labeller = Labels(records, [target["code"] for target in targets], design.window_years)
    last_reading = labeller.last_days()
    if np.isnan(last_reading).all() and records.set_aside:
        raise EHRBertError(
            f"{name}: no target has a reading outside inpatient and emergency visits; to use those, say --readings all"
        )
    if np.isnan(last_reading).all():
        names = ", ".join(target["name"] for target in targets)
        raise EHRBertError(
            f"{name}: no measurement holds a usable value of any target ({names}); `ehrbert prepare` shows why"
        )
    first, last = records.span()
    cutoff = design_cutoffs(records, design, np.where(np.isnan(last_reading), last, last_reading), dated)
    windows = Windows(
        np.arange(len(records)), np.nan_to_num(cutoff).astype(np.int64), np.full(len(records), float(design.gap_years))
    )
    labels = labeller(windows)
    before = (
        f" ({design.gap_years + design.window_years:g} years before the last target reading)"
        if design.counts_back
        else ""
    )
    steps = {
        "a known age and a dated event": ~np.isnan(records.birth + first),
        "a target reading": ~np.isnan(last_reading),
        **record_criteria(records, design),
        f"history by the cut-off{before}": first <= cutoff,
        **age_criteria((cutoff - records.birth) / YEAR, design),
    }
    if not design.counts_back:
        steps["a target reading in the label window"] = ~np.isnan(labels).all(axis=1)

    kept, flow = np.ones(len(records), dtype=bool), [("in the source", everyone, 0)]
    for step, passes in steps.items():
        kept &= passes
        if not kept.any():
            raise EHRBertError(f"{name}: the cohort is empty: none of the remaining {flow[-1][1]:,} people has {step}")
        flow.append((f"with {step}", int(kept.sum()), flow[-1][1] - int(kept.sum())))
    table = pd.DataFrame(flow, columns=["step", "people", "excluded"])
    return Cohort(
        design, records, targets, labeller, cutoff, ~np.isnan(last_reading), windows[kept], labels[kept], table
    )


def record_criteria(records: Records, design: Design) -> dict[str, np.ndarray]:
    """Who meets each of the design's limits on the whole record: [people] for each."""
    (first, last), steps = records.span(), {}
    if design.min_visits is not None or design.max_visits is not None:  # counting them is a pass over all events
        parts = records.split()
        visits = np.concatenate([np.bincount(part.person[part.starts_visit], minlength=len(part)) for part in parts])
    if design.min_visits is not None:
        steps[f"at least {design.min_visits} visits"] = visits >= design.min_visits
    if design.max_visits is not None:
        steps[f"at most {design.max_visits} visits"] = visits <= design.max_visits
    if design.min_years is not None:
        steps[f"more than {design.min_years:g} years of record"] = last - first > days(design.min_years)
    return steps


def age_criteria(age: np.ndarray, design: Design) -> dict[str, np.ndarray]:
    """Which of these ages at a cut-off meet each of the design's limits."""
    steps = {}
    if design.min_age is not None:
        steps[f"an age of at least {design.min_age:g} at the cut-off"] = age >= design.min_age
    if design.max_age is not None:
        steps[f"an age under {design.max_age:g} at the cut-off"] = age < design.max_age
    return steps


def design_cutoffs(records: Records, design: Design, end: np.ndarray, dated: bool) -> np.ndarray:
    """Each person's cut-off. `end` is the day from which the default one is counted back."""
    if design.index_date is not None:
        try:
            return np.full(len(records), float(parse_day(design.index_date, dated=dated)))
        except EHRBertError as error:
            raise EHRBertError(f"--index-date: {error}") from None
    if design.index_visit is not None:
        return np.concatenate([_day_of_visit(part, design.index_visit) for part in records.split()])
    return end - days(design.gap_years + design.window_years)


def _day_of_visit(records: Records, number: int) -> np.ndarray:
    visits = np.flatnonzero(records.starts_visit)
    earlier = np.arange(len(visits)) - first_of_run(run_starts(records.person[visits]))
    return records.last_day(visits[earlier == number - 1])
