"""Apply a design to records, counting who is left out at each step."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.cohort.design import Design, day_of
from ehrbert.cohort.followup import Followup
from ehrbert.cohort.labels import Labels, days
from ehrbert.errors import EHRBertError
from ehrbert.timeline.arrays import first_of_run, run_starts
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import YEAR, Windows


@dataclass
class Entries:
    """The cut-offs that a cohort is chosen from, sorted by person and day.

    Args:
        subject_id: Whose each is.
        person: Their place in the records; -1 for someone who is not there.
        cutoff: The day; NaN for none.
        steps: What each must have before the design's own criteria apply, and which have it.
    """

    subject_id: np.ndarray
    person: np.ndarray
    cutoff: np.ndarray
    steps: dict[str, np.ndarray]


@dataclass
class Cohort:
    design: Design
    records: Records
    targets: list[dict[str, Any]]  # entries of the catalogue
    labeller: Labels
    cutoff: np.ndarray  # [people]: the last day that any of their scored forecasts may see; NaN for none
    has_reading: np.ndarray  # [people]: of any target, at any time
    windows: Windows  # the scored ones, by person and day. Only with an index file can a person have several
    labels: np.ndarray  # [windows, targets], in clinical units
    flow: pd.DataFrame  # step, people, excluded, and with an index file its rows
    eligible: Windows  # all that meet the criteria at their cut-off
    has_label: np.ndarray  # [eligible]: marks the scored ones
    entry: np.ndarray  # [eligible]: each one's place among the `Entries`
    followup: Followup

    @property
    def target_names(self) -> list[str]:
        return [target["name"] for target in self.targets]

    @property
    def size(self) -> int:
        """The people who have a scored window."""
        return int(self.flow["people"].iloc[-1])

    def eligible_labels(self) -> np.ndarray:
        """[eligible, targets]."""
        labels = np.full((len(self.eligible), len(self.targets)), np.nan)
        labels[self.has_label] = self.labels
        return labels

    @cached_property
    def eligible_last_readings(self) -> np.ndarray:
        """[eligible, targets]: each target's last value by the cut-off, NaN without one."""
        return self.labeller.last_readings(self.eligible)

    @property
    def last_readings(self) -> np.ndarray:
        """The same for the scored windows."""
        return self.eligible_last_readings[self.has_label]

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
    records: Records,
    targets: list[dict[str, Any]],
    design: Design,
    *,
    everyone: int,
    dated: bool,
    name: str,
    entries: Entries | None = None,
    held_out: np.ndarray | None = None,
    followup: Followup | None = None,
) -> Cohort:
    """Apply `design`, with a cut-off for each person or with the `entries` of an index file.

    Args:
        records, targets, design: What the cohort is made of.
        everyone: The number of people in the source or the index file, with events or without.
        dated, name: Whether the source has dates, and its name for messages.
        entries: Those of an index file.
        held_out: With a split date, marks the people who are scored after it. The others' records end there.
        followup: By default, what the records alone show.
    """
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
    (first, last), has_reading, followup = records.span(), ~np.isnan(last_reading), followup or Followup.of(records)
    span, split_day = days(design.gap_years + design.window_years), design.split_day
    if entries is None:
        end = np.where(has_reading, last_reading, last)
        cutoff = design_cutoffs(records, design, end, dated)
        if held_out is not None and design.index_date is not None:  # it lies after all that may be fitted
            cutoff = np.where(held_out, cutoff, end - span)
        entries = Entries(records.subject_id, np.arange(len(records)), cutoff, {})
    person, cutoff = entries.person, entries.cutoff
    before = f" ({design.gap_years + design.window_years:g} years before the last target reading)" * design.counts_back
    steps = entries.steps | {"a known age and a dated event": (person >= 0) & ~np.isnan(records.birth + first)[person]}
    if design.counts_back:
        steps["a target reading"] = has_reading[person]
    steps |= {step: passes[person] for step, passes in record_criteria(records, design).items()}
    steps[f"history by the cut-off{before}"] = first[person] <= cutoff
    if not design.counts_back:
        steps["no death before the cut-off"] = ~(followup.death[person] < cutoff)
    steps |= age_criteria((cutoff - records.birth[person]) / YEAR, design)
    if held_out is not None:
        fits = np.where(held_out[person], cutoff >= split_day, cutoff + span <= split_day)
        steps["a label window by the split date or, if held out, a cut-off after it"] = fits

    entry = np.flatnonzero(np.logical_and.reduce(list(steps.values())))
    eligible = Windows(person[entry], cutoff[entry].astype(np.int64), np.full(len(entry), float(design.gap_years)))
    labels = labeller(eligible)
    has_label = ~np.isnan(labels).all(axis=1)
    if not design.counts_back:
        steps["a target reading in the label window"] = np.isin(np.arange(len(person)), entry[has_label])
    flow, windows = _flow(entries, steps, everyone, design, name), eligible[has_label]
    latest = np.full(len(records), np.nan)
    np.fmax.at(latest, person[person >= 0], cutoff[person >= 0])
    latest[windows.person] = np.nan
    np.fmax.at(latest, windows.person, windows.cutoff)
    if held_out is not None:
        latest = np.where(held_out, latest, np.minimum(latest, split_day))
    scored = latest, has_reading, windows, labels[has_label], flow
    return Cohort(design, records, targets, labeller, *scored, eligible, has_label, entry, followup)


def _flow(entries: Entries, steps: dict[str, np.ndarray], everyone: int, design: Design, name: str) -> pd.DataFrame:
    kept = np.ones(len(entries.person), dtype=bool)
    flow = [("in the index file" if design.has_index_file else "in the source", everyone, 0, len(kept))]
    for step, passes in steps.items():
        kept &= passes
        if not kept.any():
            raise EHRBertError(f"{name}: the cohort is empty: none of the remaining {flow[-1][1]:,} people has {step}")
        people = int(run_starts(entries.subject_id[kept]).sum())
        flow.append((f"with {step}", people, flow[-1][1] - people, int(kept.sum())))
    table = pd.DataFrame(flow, columns=["step", "people", "excluded", "rows"])
    return table if design.has_index_file else table.drop(columns="rows")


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
        return np.full(len(records), float(day_of("--index-date", design.index_date, dated=dated)))
    if design.index_visit is not None:
        return np.concatenate([_day_of_visit(part, design.index_visit) for part in records.split()])
    return end - days(design.gap_years + design.window_years)


def _day_of_visit(records: Records, number: int) -> np.ndarray:
    visits = np.flatnonzero(records.starts_visit)
    earlier = np.arange(len(visits)) - first_of_run(run_starts(records.person[visits]))
    return records.last_day(visits[earlier == number - 1])
