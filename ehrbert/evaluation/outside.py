"""Forecasts that were made elsewhere, put in the order of a study's scored windows."""

import logging

import numpy as np
import pandas as pd

from ehrbert.errors import EHRBertError
from ehrbert.events.parsing import SECONDS_A_DAY, as_text, numbers
from ehrbert.events.spelling import squeeze
from ehrbert.forecast.forecasts import Forecasts
from ehrbert.readers.extract import naming_file
from ehrbert.readers.index import ROLES, read_times
from ehrbert.readers.options import Options
from ehrbert.readers.person_table import PERSON_ID, PersonTable, TableSource, is_blank, one_spelling
from ehrbert.study import Study
from ehrbert.timeline.arrays import run_starts

log = logging.getLogger("ehrbert")
MOST_MODELS, LONGEST_NAME = 30, 40
AGE_TOLERANCE = 3  # days, which covers an age with two decimals
LARGEST = 1e15
MADE_ELSEWHERE = "forecasts that were made elsewhere"  # what a report says that they are


def open_forecasts(source: TableSource, options: Options) -> PersonTable:
    """All that can be read and checked before the source is."""
    table = PersonTable.open(source, "forecasts", options)
    if not all(table.headers(keys) for keys in (PERSON_ID, ("model",), ("target",), ("forecast",))):
        raise EHRBertError(f"{table.name}: forecasts to add need the columns person_id, model, target and forecast")
    if not len(table.lines):
        raise EHRBertError(f"{table.name}: has no rows")
    return table


def is_fit_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= LONGEST_NAME and name.isprintable()


def read_forecasts(table: PersonTable, study: Study, rows: np.ndarray, taken: set[str]) -> dict[str, Forecasts]:
    """Each model's forecasts for the cohort's `rows`. For any target that it has, it must have all that have a label.

    `taken` are the names that other models have.
    """
    cohort, labelled = study.cohort, ~np.isnan(study.cohort.labels[rows])
    model, names = pd.factorize(one_spelling(pd.Series(_text(table, "model"))))
    table.refuse(
        ~np.array(list(map(is_fit_name, names)))[model], f"needs a model's name of up to {LONGEST_NAME} letters"
    )
    table.refuse(np.array([name in taken for name in names])[model], "has the name of another model; rename it")
    table.refuse(model >= MOST_MODELS, f"names a model beyond the first {MOST_MODELS}")
    places = {squeeze(entry[key]): n for key in ("label", "short", "name") for n, entry in enumerate(cohort.targets)}
    cell, spellings = pd.factorize(_text(table, "target"))
    target = np.array([places.get(squeeze(spelling), -1) for spelling in spellings])[cell]
    table.refuse(target < 0, f"has a target that is none of {', '.join(cohort.target_names)}")
    row, values = _match(table, study, rows), {name: _numbers(table, name) for name in ("forecast", "lower", "upper")}

    is_needed = (row >= 0) & labelled[row, target]
    table.refuse(is_needed & np.isnan(values["forecast"]), "has no forecast for someone who is scored")
    keys = pd.DataFrame({"model": model, "row": row, "target": target, "forecast": values["forecast"]})
    repeats = keys.duplicated(["model", "row", "target"]) & ~keys.duplicated()
    table.refuse(is_needed & repeats.to_numpy(), "gives a second forecast for one person, model and target")
    found = {}
    for number, name in enumerate(names):
        own, (mean, lower, upper) = is_needed & (model == number), np.full((3, *labelled.shape), np.nan)
        for array, column in zip((mean, lower, upper), values.values(), strict=True):
            array[row[own], target[own]] = column[own]
        for column in np.unique(target[model == number]):
            if lacking := (labelled[:, column] & np.isnan(mean[:, column])).sum():
                cause = (
                    f"no forecast of {cohort.target_names[column]} for {lacking:,} of the {labelled[:, column].sum():,}"
                )
                table.refuse(
                    (model == number) & (target == column),
                    f"starts a model with {cause} people and cut-offs that are scored; --predictions lists them",
                )
        table.refuse((model == number) & ~own.any(), "starts a model with no forecast of anything that is scored")
        has_intervals = not np.isnan((lower + upper)[~np.isnan(mean)]).any()
        found[name] = Forecasts(mean, lower, upper) if has_intervals else Forecasts(mean)
    if unused := (~is_needed).sum():
        log.info(
            "%s: rows that are not scored, for want of a label or a place in the scored split: %s",
            table.name,
            f"{unused:,}",
        )
    return found


def _text(table: PersonTable, key: str) -> np.ndarray:
    return as_text(table.columns[table.headers((key,))[0]]).fill_null("").to_numpy(zero_copy_only=False)


def _numbers(table: PersonTable, key: str) -> np.ndarray:
    """NaN for an empty cell, or without such a column."""
    if not (headers := table.headers((key,))):
        return np.full(len(table.lines), np.nan)
    column = table.columns[headers[0]]
    with naming_file(table.name):
        found = numbers(column, headers[0], table.notation)
    is_plain = (np.abs(found.value) < LARGEST) & found.remark.is_null().to_numpy(zero_copy_only=False)
    table.refuse(~is_plain & ~is_blank(column), f"has no plain number in the column {headers[0]}")
    return found.value


def _match(table: PersonTable, study: Study, rows: np.ndarray) -> np.ndarray:
    """For each row of the table, its place among the cohort's `rows`; -1 for one that is not scored."""
    cohort, records, subject = study.cohort, study.cohort.records, table.subjects(study.data)
    studied = study.index.subject_id if study.index else records.subject_id[cohort.eligible.person]
    table.refuse(
        ~np.isin(subject, studied), "is of someone who is not in the cohort, so these forecasts cover other people"
    )
    person, windows = pd.Index(records.subject_id).get_indexer(pd.Index(subject)), cohort.windows[rows]
    has_several = not run_starts(cohort.eligible.person).all()
    keys = {False: ("asof", *ROLES["index_date"]) * study.data.dated, True: ROLES["index_age"] + ("age",) * has_several}
    clocks = [
        (header, is_age)
        for is_age in keys
        for header in table.headers(keys[is_age])
        if not is_blank(table.columns[header]).all()
    ]
    if not clocks:
        if has_several:
            raise EHRBertError(
                f"{table.name}: some people have several cut-offs, so it needs a column index_date or index_age"
            )
        return pd.Index(windows.person).get_indexer(pd.Index(person))
    header, is_age = clocks[0]
    day = read_times(table, header, is_age=is_age) // SECONDS_A_DAY + (
        np.nan_to_num(records.birth[person]) if is_age else 0
    )
    given = pd.DataFrame({"person": person, "day": day}, dtype=np.int64).sort_values("day")
    place = np.full(len(cohort.eligible), -1)
    place[np.flatnonzero(cohort.has_label)[rows]] = np.arange(len(rows))
    own = pd.DataFrame(
        {"person": cohort.eligible.person, "day": cohort.eligible.cutoff, "row": place}, dtype=np.int64
    ).sort_values("day")
    matched = pd.merge_asof(given, own, on="day", by="person", direction="nearest", tolerance=AGE_TOLERANCE * is_age)
    return matched["row"].set_axis(given.index).sort_index().fillna(-1).to_numpy(int)
