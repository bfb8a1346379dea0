"""The rows of a data set: a person and a cut-off each, from an index file or from a study design."""

import logging
from dataclasses import dataclass

import numpy as np

from ehrbert.cohort.design import Design
from ehrbert.cohort.labels import Labels
from ehrbert.cohort.selection import age_criteria, design_cutoffs, record_criteria
from ehrbert.errors import EHRBertError
from ehrbert.events.parsing import SECONDS_A_DAY
from ehrbert.prepared import Prepared
from ehrbert.readers.index import IndexFile
from ehrbert.readers.index_times import TIME_COLUMNS, IndexTimes
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import YEAR, Windows

log = logging.getLogger("ehrbert")


@dataclass
class IndexRows:
    """Rows, with their places in the records.

    Args:
        windows: Each row's person, last day and horizon.
        times: Its exact cut-off.
        source_row: Its place in the index file.
    """

    windows: Windows
    times: IndexTimes
    source_row: np.ndarray


def rows_of_design(data: Prepared, records: Records, labeller: Labels, design: Design) -> IndexRows:
    """A row for each person. Where the default cut-off leaves no history, it lies at their last event."""
    first, last = records.span()
    cutoff = design_cutoffs(records, design, labeller.last_days(), data.dated)
    if design.counts_back:
        cutoff = np.where(first <= cutoff, cutoff, last)
    person = np.arange(len(records))
    kept, windows = _kept(data.name, records, person, cutoff, design, {"history by the cut-off": first <= cutoff})
    return IndexRows(windows, IndexTimes(kept, windows.cutoff * SECONDS_A_DAY, np.zeros(len(kept), int)), kept)


def rows_of_index(
    data: Prepared, records: Records, index: IndexFile, design: Design, cohort: IndexFile | None = None
) -> IndexRows:
    """The file's rows in its order, less those that cannot be placed or have no label. Those are counted.

    Another index file, as the `cohort`, keeps only its own people.
    """
    times = IndexTimes.of(index, records, data.shards(columns=TIME_COLUMNS))
    person, cutoff = times.person, times.cutoff
    steps = {"a person who is in the cohort": np.isin(index.subject_id, cohort.subject_id)} if cohort else {}
    steps["a person who is in the source"] = person >= 0
    steps["a cut-off within that person's life"] = ~(cutoff < records.birth[person]) & ~(records.death[person] < cutoff)
    if index.label is not None:
        steps["a label"] = ~np.isnan(index.label)
    kept, windows = _kept(index.name, records, person, cutoff, design, steps)
    return IndexRows(windows, times[kept], kept)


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
