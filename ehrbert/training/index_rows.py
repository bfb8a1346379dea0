"""The rows of a data set: a person and a cut-off each, from an index file or from a study design."""

import logging
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ehrbert.cohort.design import Design
from ehrbert.cohort.labels import Labels
from ehrbert.cohort.selection import age_criteria, design_cutoffs, record_criteria
from ehrbert.errors import EHRBertError
from ehrbert.events.parsing import SECONDS_A_DAY
from ehrbert.prepared import Prepared
from ehrbert.readers.index import IndexFile
from ehrbert.timeline.records import PERSONAL, Records
from ehrbert.timeline.windows import YEAR, Windows

log = logging.getLogger("ehrbert")


@dataclass
class IndexRows:
    """Rows, with their places in the records.

    Args:
        windows: Each row's person, last day and horizon.
        time: Its cut-off as the data set shows it, in seconds since 1970.
        later: How many events of that last day lie after an exact cut-off, and must not be read.
        source_row: Its place in the index file.
    """

    windows: Windows
    time: np.ndarray
    later: np.ndarray
    source_row: np.ndarray


def rows_of_design(data: Prepared, records: Records, labeller: Labels, design: Design) -> IndexRows:
    """A row for each person. Where the default cut-off leaves no history, it lies at their last event."""
    first, last = records.span()
    cutoff = design_cutoffs(records, design, labeller.last_days(), data.dated)
    if design.counts_back:
        cutoff = np.where(first <= cutoff, cutoff, last)
    person = np.arange(len(records))
    kept, windows = _kept(data.name, records, person, cutoff, design, {"history by the cut-off": first <= cutoff})
    return IndexRows(windows, windows.cutoff * SECONDS_A_DAY, np.zeros(len(kept), int), kept)


def rows_of_index(data: Prepared, records: Records, index: IndexFile, design: Design) -> IndexRows:
    """The file's rows in its order, less those that cannot be placed or have no label. Those are counted."""
    if not design.counts_back:
        raise EHRBertError(f"{index.name}: gives each cut-off, so there is no use for an index date or an index visit")
    person = pd.Index(records.subject_id).get_indexer(index.subject_id)
    time = index.time + records.birth[person] * SECONDS_A_DAY if index.is_age else index.time
    cutoff = time // SECONDS_A_DAY
    steps = {"a person who is in the source": person >= 0}
    steps["a cut-off within that person's life"] = ~(cutoff < records.birth[person]) & ~(records.death[person] < cutoff)
    if index.label is not None:
        steps["a label"] = ~np.isnan(index.label)
    kept, windows = _kept(index.name, records, person, cutoff, design, steps)
    later, exact = np.zeros(len(kept), int), index.is_moment[kept]
    if exact.any():
        later[exact] = _later_that_day(data, index.subject_id[kept[exact]], index.time[kept[exact]])
    return IndexRows(windows, time[kept].astype(np.int64), later, kept)


def _kept(
    name: str, records: Records, person: np.ndarray, cutoff: np.ndarray, design: Design, steps: dict[str, np.ndarray]
) -> tuple[np.ndarray, Windows]:
    """The rows that pass `steps`, have a known age and meet the design's limits, and their windows."""
    steps = steps | {"a known age": ~np.isnan(records.birth[person])}
    steps |= {step: passes[person] for step, passes in record_criteria(records, design).items()}
    kept = np.ones(len(person), bool)
    for step, passes in (steps | age_criteria((cutoff - records.birth[person]) / YEAR, design)).items():
        if not (kept & passes).any():
            raise EHRBertError(f"{name}: no row is left: none of the remaining {kept.sum():,} has {step}")
        if lost := (kept & ~passes).sum():
            log.warning("%s: rows left out for want of %s: %s", name, step, f"{lost:,}")
        kept &= passes
    rows = np.flatnonzero(kept)
    return rows, Windows(person[rows], cutoff[rows].astype(np.int64), np.full(len(rows), float(design.gap_years)))


def _later_that_day(data: Prepared, subject: np.ndarray, time: np.ndarray) -> np.ndarray:
    """For each moment, how many of that person's events follow it on its day. `Records` keep only their order."""
    later = np.zeros(len(subject), int)
    for shard in data.shards(columns=["subject_id", "time", "kind"]):
        is_fact = pc.is_in(shard["kind"].cast(pa.string()), pa.array(PERSONAL))
        events = shard.filter(pc.and_not(shard["time"].is_valid(), is_fact))
        people, person = np.unique(events["subject_id"].to_numpy(), return_inverse=True)
        own = np.flatnonzero(np.isin(subject, people))
        keys = (person.astype(np.int64) << 36) + events["time"].to_numpy().astype("datetime64[s]").view(np.int64)
        asked = np.searchsorted(people, subject[own]).astype(np.int64) << 36
        last_second = (time[own] // SECONDS_A_DAY + 1) * SECONDS_A_DAY - 1
        start, stop = (np.searchsorted(keys, asked + edge, side="right") for edge in (time[own], last_second))
        later[own] = stop - start
    return later
