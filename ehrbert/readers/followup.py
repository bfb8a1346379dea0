"""When people were under observation, and deaths that a study records as an outcome.

These say why someone has no label. They are kept apart from the events, so no model reads them.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ehrbert.events.ids import people_in
from ehrbert.events.parsing import NULL, SECONDS_A_DAY, Columns, Notation, numbers, times
from ehrbert.events.people import AGE_ZERO, seconds_lived
from ehrbert.readers.extract import Extract, naming_file
from ehrbert.readers.files import Table
from ehrbert.readers.omop_rows import omop_subjects
from ehrbert.readers.time_columns import ages_from_days

PERIODS = "observation_period"
PERIOD_COLUMNS = ("person_id", f"{PERIODS}_start_date", f"{PERIODS}_end_date")


def observation_periods(table: Table, extract: Extract, notation: Notation) -> Iterator[pd.DataFrame]:
    """OMOP's table, as rows of `FOLLOWUP`. The audit of `extract` counts them."""
    with naming_file(table.name):
        for batch in table.batches(PERIOD_COLUMNS):
            subject = omop_subjects(batch)
            start, end = (times(batch[name], name, notation) for name in PERIOD_COLUMNS[1:])
            usable = (subject != NULL) & (start != NULL) & (start <= end)
            extract.skipped[PERIODS, "no person id or no usable dates"] += int((~usable).sum())
            extract.kept[PERIODS] += int(usable.sum())
            yield _periods(subject[usable], start[usable], end[usable], died=False)
    extract.count_skipped(PERIODS, table)


def survival_times(columns: Columns, baselines: pd.Series | None, notation: Notation) -> pd.DataFrame:
    """From a cohort study's `death_status`, 1 or 0, and `death_days` from baseline to the death or the last contact."""
    age = ages_from_days(Columns(columns, days=columns["death_days"]), baselines, notation)
    lived = seconds_lived(Columns(age=age), "age", notation)[0]
    subject = people_in(columns["person_id"], "person_id")[0]
    status = numbers(columns["death_status"], "death_status", notation).value
    known = (subject != NULL) & (lived != NULL) & np.isin(status, (0, 1))
    end = AGE_ZERO + lived[known]
    return _periods(subject[known], np.full(len(end), AGE_ZERO), end, died=status[known] == 1).drop_duplicates()


def _periods(subject: np.ndarray, start: np.ndarray, end: np.ndarray, *, died: np.ndarray | bool) -> pd.DataFrame:
    days = {"start": start // SECONDS_A_DAY, "end": end // SECONDS_A_DAY}
    return pd.DataFrame({"subject_id": subject, **days, "died": died})
