"""The form in which every source hands over its rows: numbers for each row, and text once for each distinct term."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ehrbert.events.parsing import NULL, SECONDS_A_DAY, Numbers
from ehrbert.events.spelling import is_blood_pressure, spell_category
from ehrbert.timeline.arrays import run_starts
from ehrbert.timeline.records import ACUTE_VISITS, LONGEST_STAY

# `time` is in seconds. A fact about the person has no visit, so there `visit` holds the time at which the fact was
# stated. The `value` of a birth is ROUGH or AT_LATEST if its date is, and that of a visit is its length in days.
RECORD = np.dtype([("subject", "i8"), ("time", "i8"), ("term", "i8"), ("value", "f8"), ("visit", "i8")])
FACTS = ("sex", "race", "ethnicity", "birth", "death")
BIRTH_CODE, DEATH_CODE = "MEDS_BIRTH", "MEDS_DEATH"
ROUGH, AT_LATEST = 1, 2  # the second comes from an age that may have been capped, as 90 often is
ABSENT = "marked as absent"
CAN_BE_ABSENT = ("condition", "drug", "procedure", "death")
SYSTOLIC, DIASTOLIC = "LOINC/8480-6", "LOINC/8462-4"


class Term(NamedTuple):
    """All that a group of rows says apart from who, when and how much.

    `kind` is an event's kind; or `person`, for a row that registers someone; or `row`, for a dated row that is only
    counted, because its values are handed over apart.
    """

    table: str | None  # where the audit counts it; None if it comes from a row that is counted already
    kind: str
    code: str | None = None
    unit: str | None = None
    problem: str | None = None  # why its rows are dropped
    aliases: tuple[str, ...] = ()  # other codes for the same thing
    description: str | None = None
    only_as_target: bool = False
    is_bound: bool = False  # its values are limits, as in >14
    answer: str | None = None  # a code or words in place of a number; "" where the code itself is the finding


class Rows(NamedTuple):
    records: np.ndarray  # RECORD, whose `term` points into `terms`
    terms: list[Term]
    people: pa.Array | None = None  # ids, as text, of people that these rows make known

    def marked(self, test: Callable[[Term], bool]) -> np.ndarray:
        """True for each row whose term passes `test`, which is called once for each term."""
        return np.array(list(map(test, self.terms)), bool)[self.records["term"]]


def rows(
    subject: np.ndarray,
    time: np.ndarray | int,
    make_term: Callable[..., Term],
    fields: Sequence[pa.Array] = (),
    *,
    value: np.ndarray | float = np.nan,
    visit: np.ndarray | int = NULL,
) -> Rows:
    """`make_term` is called once for each distinct combination of `fields`."""
    key = np.zeros(len(subject), np.int64)
    size = 1
    for field in fields:
        if field.null_count < len(field):
            encoded = field.dictionary_encode(null_encoding="encode")
            if size * len(encoded.dictionary) > 2**62:
                key, size = pd.factorize(key)[0], len(key)
            key *= len(encoded.dictionary)
            key += encoded.indices.to_numpy()
            size *= len(encoded.dictionary)
    index, distinct = pd.factorize(key)
    example = np.empty(len(distinct), np.int64)
    example[index] = np.arange(len(index))
    cells = [field.take(example).to_pylist() for field in fields]
    records = np.empty(len(subject), RECORD)
    for name, column in zip(RECORD.names or (), (subject, time, index, value, visit), strict=True):
        records[name] = column
    return Rows(records, [make_term(*(column[i] for column in cells)) for i in range(len(distinct))])


def join(parts: Sequence[Rows], people: pa.Array | None = None) -> Rows:
    records = np.concatenate([part.records for part in parts], dtype=RECORD)
    starts = np.cumsum([0, *(len(part.terms) for part in parts[:-1])])
    records["term"] += np.repeat(starts, [len(part.records) for part in parts])
    return Rows(records, [term for part in parts for term in part.terms], people)


def readings(
    subject: np.ndarray,
    time: np.ndarray,
    make_term: Callable[..., Term],
    fields: Sequence[pa.Array],
    values: Numbers,
    visit: np.ndarray | int = NULL,
) -> Rows:
    """Rows that may carry a value. A blood pressure written as 111/65 becomes two."""
    paired: list[bool] = []

    def with_remark(remark: str | None, is_bound: bool | None, words: str | None, *cells: Any) -> Term:
        term = make_term(*cells)
        term = term._replace(is_bound=True) if is_bound else term
        paired.append(remark == "pair" and not term.problem and any(map(is_blood_pressure, (term.code, *term.aliases))))
        if paired[-1]:
            return Term(term.table, "measurement", SYSTOLIC, "mm[Hg]")
        if term.answer or (words and not term.unit and term.kind in ("measurement", "observation")):
            return term._replace(answer=term.answer or words)
        if remark == "no" and not term.problem and term.kind in (*CAN_BE_ABSENT, "other"):
            return term._replace(problem=ABSENT)
        if remark is None or term.problem or term.kind in (*FACTS, "visit"):
            return term
        if remark in ("yes", "no", "text", "pair"):
            return term._replace(problem="value is not a number") if term.kind == "measurement" else term
        return term._replace(unit=remark)

    is_bound = pa.nulls(len(subject)) if values.is_bound is None else pa.array(values.is_bound)
    remarks = [values.remark, is_bound, pa.nulls(len(subject)) if values.words is None else values.words]
    first = rows(subject, time, with_remark, [*remarks, *fields], value=values.value, visit=visit)
    if values.second is None or not any(paired):
        return first
    chosen = np.array(paired)[first.records["term"]]
    second = first.records[chosen]
    second["term"], second["value"] = 0, values.second[chosen]
    return join([first, Rows(second, [Term(None, "measurement", DIASTOLIC, "mm[Hg]")])])


def with_stays(found: Rows, ends: Callable[[np.ndarray], np.ndarray]) -> Rows:
    """Give inpatient and emergency visits their length. `ends` gives the times at which some of the rows end."""
    records = found.records
    records["value"][found.marked(lambda term: term.kind == "visit")] = np.nan
    stays = np.flatnonzero(found.marked(lambda term: term.kind == "visit" and term.code in ACUTE_VISITS))
    if len(stays):
        days = ends(stays) // SECONDS_A_DAY - records["time"][stays] // SECONDS_A_DAY
        records["value"][stays] = np.where((days >= 0) & (days <= LONGEST_STAY), days, np.nan)
    return found


def category(kind: str, subject: np.ndarray, *fields: pa.Array, stated: np.ndarray | int = NULL) -> Rows:
    """Sex, race or ethnicity, from the first of `fields` that gives a known answer."""
    found = _answers(kind, subject, fields, stated)
    return _without_repeats(found, found.marked(lambda term: term.code is not None))


def births(
    subject: np.ndarray, time: np.ndarray, *, rough: np.ndarray | bool = False, stated: np.ndarray | int = NULL
) -> Rows:
    """`rough` is true, or AT_LATEST, where the date is not exact."""
    found = rows(subject, time, lambda: Term(None, "birth", BIRTH_CODE), value=np.asarray(rough, float), visit=stated)
    return _without_repeats(found, time != NULL)


def deaths(subject: np.ndarray, time: np.ndarray, is_dead: np.ndarray | bool = False) -> Rows:
    """From a column of a table. A death counts if it has a `time`, or else if `is_dead` marks it."""
    found = rows(subject, time, lambda: Term(None, "death", DEATH_CODE))
    return _without_repeats(found, (time != NULL) | is_dead)


def people_rows(
    table: str, subject: np.ndarray, birth: np.ndarray, rough: np.ndarray | bool, **answers: Sequence[pa.Array]
) -> Rows:
    """A table with a row for each person. `answers` gives the fields of `category` for sex, race and ethnicity.

    The facts of a row share a rank in place of the time at which they were stated, so that of two rows for one id,
    one stands whole. It follows from their content, so the order of the rows does not matter.
    """
    parts = [_answers(kind, subject, fields, NULL) for kind, fields in answers.items()]
    content = birth.copy()
    for part in parts:
        content += np.array([zlib.crc32(str(term.code).encode()) for term in part.terms], int)[part.records["term"]]
    rank = NULL + 1 + (pd.util.hash_array(content) >> 24).astype(np.int64) + (birth == NULL) * (1 << 40)
    for part in parts:
        part.records["visit"] = rank
    born = rows(subject, birth, lambda: Term(None, "birth", BIRTH_CODE), value=np.asarray(rough, float), visit=rank)
    return join(
        [
            rows(subject, NULL, lambda: Term(table, "person"), visit=rank),
            Rows(born.records[birth != NULL], born.terms),
            *(Rows(part.records[part.marked(lambda term: term.code is not None)], part.terms) for part in parts),
        ]
    )


def _answers(kind: str, subject: np.ndarray, fields: Sequence[pa.Array], stated: np.ndarray | int) -> Rows:
    return rows(subject, NULL, lambda *cells: Term(None, kind, spell_category(kind, *cells)), fields, visit=stated)


def _without_repeats(found: Rows, chosen: np.ndarray) -> Rows:
    """A plain table repeats a fact on every row. Of a run of repeats, pass on the earliest and the latest statement,
    so that it still outweighs a single odd row."""
    records = found.records[chosen]
    starts = np.flatnonzero(run_starts(records["subject"], records["term"], records["time"]))
    first, last = records[starts], records[starts]
    first["visit"], last["visit"] = (end.reduceat(records["visit"], starts) for end in (np.minimum, np.maximum))
    return Rows(np.concatenate([first, last[last["visit"] != first["visit"]]], dtype=RECORD), found.terms)
