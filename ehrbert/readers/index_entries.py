"""An index file as the start of a cohort: its cut-offs, and its groups."""

import logging

import numpy as np
import pandas as pd
import pyarrow as pa

from ehrbert.cohort.selection import Entries
from ehrbert.events.parsing import as_text
from ehrbert.prepared import Prepared
from ehrbert.readers.index import IndexFile
from ehrbert.readers.index_times import TIME_COLUMNS, IndexTimes
from ehrbert.readers.person_table import is_blank
from ehrbert.timeline.arrays import run_starts
from ehrbert.timeline.records import Records

log = logging.getLogger("ehrbert")


def index_entries(
    index: IndexFile, data: Prepared, people: pd.DataFrame, records: Records
) -> tuple[Entries, np.ndarray]:
    """The file's rows as entries, and the row that each came from. `people` are those that were loaded."""
    times = IndexTimes.of(index, records, data.shards(columns=TIME_COLUMNS))
    times.postpone_later_events(records)
    order = np.lexsort((times.time, index.subject_id, times.person))
    subject, times = index.subject_id[order], times[order]
    if len(index.groups.get("cohort_definition_id", pa.array([])).unique()) > 1:
        log.warning("%s: has several values of cohort_definition_id, and all are taken as one cohort.", index.name)
    steps = {"an id that the source has": np.isin(subject, data.people["subject_id"])}
    if ((drawn := np.isin(subject, people["subject_id"])) != steps["an id that the source has"]).any():
        steps["a place in the subsample"] = drawn
    if not (is_first := run_starts(subject, times.cutoff)).all():
        steps["one row for each of their index days"] = is_first
    return Entries(subject, times.person, times.cutoff, steps), order


def index_groups(index: IndexFile, rows: np.ndarray) -> pd.DataFrame:
    """Its other columns at these `rows`, as text. The end of an ATLAS cohort, like any other date, is no group."""
    columns = {
        name: as_text(column).to_pandas().astype(object).mask(is_blank(column)).to_numpy()[rows]
        for name, column in index.groups.items()
        if not pa.types.is_temporal(column.type) and name != "cohort_end_date"
    }
    return pd.DataFrame(columns, dtype=object)
