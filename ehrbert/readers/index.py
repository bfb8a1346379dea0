"""Index files: whose record is cut where, and with what label. ATLAS cohort tables and MEDS label files are ones."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ehrbert.cohort.splits import HELD_OUT, TRAIN, TUNING
from ehrbert.errors import EHRBertError, InputError
from ehrbert.events.ids import people_in
from ehrbert.events.parsing import NULL, SECONDS_A_DAY, Columns, Notation, as_text, is_text, numbers, times
from ehrbert.events.people import seconds_lived
from ehrbert.events.spelling import BLANK, squeeze
from ehrbert.prepared import Prepared
from ehrbert.readers.extract import naming_file
from ehrbert.readers.files import TABLE_FILE, FrameTable, Table, as_columns, visible_files
from ehrbert.readers.folders import open_shards
from ehrbert.readers.options import Options

IndexSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame

# For each role, the headers that stand for it, best first, without case, spaces or punctuation.
ROLES = {
    "person_id": ("personid", "subjectid", "patientid"),
    "index_date": ("indexdate", "predictiontime", "cohortstartdate"),
    "index_age": ("indexage",),
    "split": ("split",),
    "label": ("label", "labels", "booleanvalue", "integervalue", "floatvalue", "categoricalvalue"),
}
SPLITS = {TRAIN: ("train", "training"), TUNING: ("tuning", "validation", "valid", "val"), HELD_OUT: ("heldout", "test")}
MOST_CLASSES = 20  # whole numbers from 0 up to under this are classes, unless the caller says otherwise
LABEL_KINDS = ("classes", "number")


@dataclass
class IndexFile:
    """Each array has a row for each filled row of the file.

    Args:
        name: The file's, for messages.
        subject_id: As in the event table.
        time: Seconds since 1970; or since birth, in a file of ages.
        is_age: Whether it is one of ages.
        is_moment: Marks the times that are exact. Any other stands for the end of its day.
        split: "" where the file gives none.
        label: A number, or a place in `classes`; NaN where missing. None for a file without labels.
        classes: The names of the classes; None for numbers.
        groups: The file's other columns.
    """

    name: str
    subject_id: np.ndarray
    time: np.ndarray
    is_age: bool
    is_moment: np.ndarray
    split: np.ndarray
    label: np.ndarray | None
    classes: list[str] | None
    groups: dict[str, pa.Array]


def read_index(source: IndexSource, data: Prepared, options: Options, label_kind: str | None = None) -> IndexFile:
    """`data` are the events that it indexes. `label_kind` settles whether labels are classes or a number."""
    if label_kind not in (None, *LABEL_KINDS):
        raise EHRBertError(f"label_kind must be {' or '.join(LABEL_KINDS)}, not {label_kind!r}")
    table, notation, dated = _open(source, options), options.habits(), data.dated
    columns, lines = _filled_rows(table)
    by_key = {squeeze(name): name for name in reversed(table.columns)}
    found = {role: [by_key[key] for key in keys if key in by_key] for role, keys in ROLES.items()}
    if not found["person_id"] or not (found["index_date"] or found["index_age"]):
        raise EHRBertError(f"{table.name}: an index file needs the columns person_id, and index_date or index_age")
    if not dated and not found["index_age"]:
        raise EHRBertError(f"{table.name}: the records give ages and no dates, so this file needs a column index_age")
    if not len(lines):
        raise EHRBertError(f"{table.name}: has no rows")

    def refuse(rows: np.ndarray, cause: str) -> None:
        if rows.any():
            raise EHRBertError(f"{table.name}: row {lines[rows.argmax()]} below the header {cause}")

    with naming_file(table.name):
        subject = _subjects(columns[found["person_id"][0]], found["person_id"][0], data)
        is_age = not (dated and found["index_date"])
        header = found["index_age" if is_age else "index_date"][0]
        time = seconds_lived(columns, header, notation)[0] if is_age else times(columns[header], header, notation)
        refuse(subject == NULL, "has no id")
        refuse(time == NULL, f"has no {'age' if is_age else 'date'} in the column {header}")
        label, classes = _labels(columns, found["label"], label_kind, notation, refuse)
    is_moment = (not is_age) & ((squeeze(header) == "predictiontime") | (time % SECONDS_A_DAY != 0))
    has_split = found["split"] and not _is_blank(columns[found["split"][0]]).all()
    split = _splits(columns[found["split"][0]], subject, refuse) if has_split else np.full(len(lines), "", object)
    used = {name for names in found.values() for name in names}
    groups = {name: column for name, column in columns.items() if name not in used}
    return IndexFile(table.name, subject, time, is_age, is_moment, split, label, classes, groups)


def _open(source: IndexSource, options: Options) -> Table:
    def is_header(names: list[str]) -> bool:
        return any(squeeze(name) in ROLES["person_id"] for name in names)

    if isinstance(source, pd.DataFrame):
        return FrameTable("the index table", source)
    path = Path(source).expanduser()
    files = [file for file in visible_files(path) if TABLE_FILE.search(file.name)] if path.is_dir() else [path]
    if not files or not path.exists():
        raise EHRBertError(f"{path}: no such index file")
    return open_shards(files, is_header, encoding=options.encoding)


def _filled_rows(table: Table) -> tuple[Columns, np.ndarray]:
    """The rows that are not empty, and the number of each."""
    names = list(filter(None, table.columns))
    if not (batches := [pa.table(dict(batch)) for batch in table.batches(names)]):
        return Columns(), np.empty(0, int)
    try:
        whole = as_columns(pa.concat_tables(batches, promote_options="permissive"))
    except pa.ArrowException:
        raise EHRBertError(
            f"{table.name}: a column holds one kind of value in one part, and another elsewhere"
        ) from None
    rows = np.flatnonzero(np.logical_or.reduce([~_is_blank(column) for column in whole.values()]))
    return Columns({name: column.take(rows) for name, column in whole.items()}), rows + 1


def _is_blank(column: pa.Array) -> np.ndarray:
    blank = column.is_null(nan_is_null=True)
    if is_text(column):
        blank = pc.or_kleene(blank, pc.is_in(pc.utf8_lower(as_text(column)), pa.array(sorted(BLANK - {"none"}))))
    return blank.to_numpy(zero_copy_only=False)


def _subjects(column: pa.Array, name: str, data: Prepared) -> np.ndarray:
    """An id such as 101.0, as a column of floats is saved, is 101 unless the source spells it so too."""
    subject = people_in(column, name)[0]
    if not is_text(column):
        return subject
    whole = people_in(pc.replace_substring_regex(as_text(column), r"^([0-9]+)\.0+$", r"\1"), name)[0]
    return np.where(np.isin(subject, data.people["subject_id"]), subject, whole)


def _splits(column: pa.Array, subject: np.ndarray, refuse: Callable[[np.ndarray, str], None]) -> np.ndarray:
    spellings = {spelling: name for name, known in SPLITS.items() for spelling in known}
    split = as_text(column).fill_null("").to_pandas().map(lambda cell: spellings.get(squeeze(cell), ""))
    refuse((split == "").to_numpy(), f"has a split that is none of {', '.join(SPLITS)}")
    refuse((split != split.groupby(subject).transform("first")).to_numpy(), "puts a person in a second split")
    return split.to_numpy(object)


def _labels(
    columns: Columns,
    headers: list[str],
    kind: str | None,
    notation: Notation,
    refuse: Callable[[np.ndarray, str], None],
) -> tuple[np.ndarray | None, list[str] | None]:
    filled = [header for header in headers if not _is_blank(columns[header]).all()]  # MEDS has a column for each type
    if len(filled) > 1:
        raise InputError(f"has labels in both {filled[0]} and {filled[1]}; keep one")
    if not filled:
        if "label" in headers:
            raise InputError("column label: is empty")
        return None, None
    header, column = filled[0], columns[filled[0]]
    kind = kind or {"floatvalue": "number", "categoricalvalue": "classes"}.get(squeeze(header))
    found, known = numbers(column, header, notation), ~_is_blank(column)
    values, text = found.value, as_text(column).to_pandas().where(known)
    answers = text.str.lower().map({"yes": 1, "y": 1, "true": 1, "no": 0, "n": 0, "false": 0}).to_numpy(float)
    values = np.where(np.isnan(answers), values, answers)
    is_text_label = known & ~np.isfinite(values)
    if kind == "number" or (kind is None and (np.isfinite(found.value).any() or {0, 1} <= set(answers))):
        refuse(is_text_label, 'has a label that is text, unlike others; if that is right, set label_kind to "classes"')
    if is_text_label.any():
        key = text.str.lower()
        names = text.groupby(key).first()  # one spelling for all letter cases
        return key.map(dict(zip(names.index, range(len(names)), strict=True))).to_numpy(float), names.tolist()
    distinct = np.unique(values[known])
    are_ids = (distinct % 1 == 0).all() and 0 <= distinct[0] and distinct[-1] < MOST_CLASSES  # noqa: SIM300
    if kind == "number" or (kind is None and not are_ids and len(distinct) != 2):
        return values, None
    if are_ids:  # a class keeps its number, whichever others this file holds
        return values, [str(number) for number in range(max(int(distinct[-1]) + 1, 2))]
    return np.where(known, np.searchsorted(distinct, values), np.nan), [f"{value:g}" for value in distinct]
