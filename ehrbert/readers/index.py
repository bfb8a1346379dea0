"""Index files: whose record is cut where, and with what label. ATLAS cohort tables and MEDS label files are ones."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ehrbert.cohort.splits import HELD_OUT, TRAIN, TUNING
from ehrbert.errors import EHRBertError, InputError
from ehrbert.events.parsing import NULL, SECONDS_A_DAY, as_text, numbers, times
from ehrbert.events.people import seconds_lived
from ehrbert.events.spelling import squeeze
from ehrbert.prepared import Prepared
from ehrbert.readers.exports.meds import SPLITS
from ehrbert.readers.extract import naming_file
from ehrbert.readers.options import Options
from ehrbert.readers.person_table import PERSON_ID, PersonTable, TableSource, is_blank

log = logging.getLogger("ehrbert")

# For each role, the headers that stand for it, best first, without case, spaces or punctuation.
ROLES = {
    "person_id": PERSON_ID,
    "index_date": ("indexdate", "predictiontime", "cohortstartdate"),
    "index_age": ("indexage",),
    "split": ("split",),
    "label": ("label", "labels", "booleanvalue", "integervalue", "floatvalue", "categoricalvalue"),
}
MOST_CLASSES = 20  # whole numbers from 0 up to under this are classes, unless the caller says otherwise
LABEL_KINDS = ("classes", "number")


@dataclass
class IndexFile:
    """Each array has a row for each filled row of the file.

    Args:
        name: The file's, for messages.
        subject_id, person_id: As in the event table, and as written.
        time: Seconds since 1970; or since birth, in a file of ages.
        is_age: Whether it is one of ages.
        is_moment: Marks the times that are exact. Any other stands for the end of its day.
        split: "" where the file gives none.
        label: A number, or a place in `classes`; NaN where missing. None where no labels were read.
        classes: The names of the classes; None for numbers.
        groups: The file's other columns.
    """

    name: str
    subject_id: np.ndarray
    person_id: pa.Array
    time: np.ndarray
    is_age: bool
    is_moment: np.ndarray
    split: np.ndarray
    label: np.ndarray | None
    classes: list[str] | None
    groups: dict[str, pa.Array]

    @property
    def has_split(self) -> bool:
        return bool(self.split[0])


def open_index(source: TableSource, options: Options) -> PersonTable:
    """All that can be read and checked before the source is."""
    table = PersonTable.open(source, "index", options)
    if not table.headers(PERSON_ID) or not table.headers(ROLES["index_date"] + ROLES["index_age"]):
        raise EHRBertError(f"{table.name}: an index file needs the columns person_id, and index_date or index_age")
    if not len(table.lines):
        raise EHRBertError(f"{table.name}: has no rows")
    return table


def read_index(table: PersonTable, data: Prepared) -> IndexFile:
    """`data` are the events that it indexes. Its labels are left to `with_labels`."""
    columns, found = table.columns, {role: table.headers(keys) for role, keys in ROLES.items()}
    if not data.dated and not found["index_age"]:
        raise EHRBertError(f"{table.name}: the records give ages and no dates, so this file needs a column index_age")
    subject, is_age = table.subjects(data), not (data.dated and found["index_date"])
    header = found["index_age" if is_age else "index_date"][0]
    time = read_times(table, header, is_age=is_age)
    is_moment = (not is_age) & ((squeeze(header) == "predictiontime") | (time % SECONDS_A_DAY != 0))
    has_split = found["split"] and not is_blank(columns[found["split"][0]]).all()
    split = _splits(table, found["split"][0], subject) if has_split else np.full(len(subject), "", object)
    used = {name for names in found.values() for name in names}
    groups = {name: column for name, column in columns.items() if name not in used}
    if lacking := len(np.setdiff1d(subject, data.people["subject_id"])):
        if lacking == len(np.unique(subject)):
            raise EHRBertError(f"{table.name}: none of its ids is in {data.name}; write them as they stand there")
        log.warning("%s: ids that the source lacks: %s", table.name, f"{lacking:,}")
    return IndexFile(
        table.name, subject, as_text(columns[found["person_id"][0]]), time, is_age, is_moment, split, None, None, groups
    )


def with_labels(index: IndexFile, table: PersonTable, kind: str | None) -> IndexFile:
    """`index`, with any labels of the `table` that it was read from. `kind` settles whether they are classes."""
    if kind not in (None, *LABEL_KINDS):
        raise EHRBertError(f"label_kind must be {' or '.join(LABEL_KINDS)}, not {kind!r}")
    with naming_file(table.name):
        label, classes = _labels(table, table.headers(ROLES["label"]), kind)
    return replace(index, label=label, classes=classes)


def read_times(table: PersonTable, header: str, *, is_age: bool) -> np.ndarray:
    """A column of dates as seconds since 1970, or one of ages as seconds since birth. None may be missing."""
    with naming_file(table.name):
        columns, notation = table.columns, table.notation
        time = seconds_lived(columns, header, notation)[0] if is_age else times(columns[header], header, notation)
    table.refuse(time == NULL, f"has no {'age' if is_age else 'date'} in the column {header}")
    return time


def _splits(table: PersonTable, header: str, subject: np.ndarray) -> np.ndarray:
    cells = as_text(table.columns[header]).fill_null("").to_pandas()
    split = cells.map({cell: SPLITS.get(squeeze(cell), "") for cell in cells.unique()})
    table.refuse((split == "").to_numpy(), f"has a split that is none of {TRAIN}, {TUNING}, {HELD_OUT}")
    table.refuse((split != split.groupby(subject).transform("first")).to_numpy(), "puts a person in a second split")
    return split.to_numpy(object)


def _labels(table: PersonTable, headers: list[str], kind: str | None) -> tuple[np.ndarray | None, list[str] | None]:
    columns = table.columns
    filled = [header for header in headers if not is_blank(columns[header]).all()]  # MEDS has a column for each type
    if len(filled) > 1:
        raise InputError(f"has labels in both {filled[0]} and {filled[1]}; keep one")
    if not filled:
        if "label" in headers:
            raise InputError("column label: is empty")
        return None, None
    header, column = filled[0], columns[filled[0]]
    kind = kind or {"floatvalue": "number", "categoricalvalue": "classes"}.get(squeeze(header))
    found, known = numbers(column, header, table.notation), ~is_blank(column)
    values, text = found.value, as_text(column).to_pandas().where(known)
    answers = text.str.lower().map({"yes": 1, "y": 1, "true": 1, "no": 0, "n": 0, "false": 0}).to_numpy(float)
    values = np.where(np.isnan(answers), values, answers)
    is_text_label = known & ~np.isfinite(values)
    if kind == "number" or (kind is None and (np.isfinite(found.value).any() or {0, 1} <= set(answers))):
        table.refuse(
            is_text_label, 'has a label that is text, unlike others; if that is right, set label_kind to "classes"'
        )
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
