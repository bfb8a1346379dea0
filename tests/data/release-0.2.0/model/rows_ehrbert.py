"""The form in which every source hands over its rows: numbers for each row, and text once for each distinct term."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from .parsing_ehrbert import NEVER, NULL, Numbers
from .records_ehrbert import run_starts
from .spelling_ehrbert import is_blood_pressure, spell_category, spell_unit

# `time` is in seconds. A fact about the person has no visit, so there `visit` holds the time at which the fact was
# stated, and the `value` of a birth is 1 if the date is only roughly known.
RECORD = np.dtype([("subject", "i8"), ("time", "i8"), ("term", "i8"), ("value", "f8"), ("visit", "i8")])
FACTS = ("sex", "race", "ethnicity", "birth", "death")
BIRTH_CODE, DEATH_CODE = "MEDS_BIRTH", "MEDS_DEATH"
IS_BOUND = "result is a bound (< or >)"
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


class Rows(NamedTuple):
    records: np.ndarray  # RECORD, whose `term` points into `terms`
    terms: list[Term]
    people: pa.Array | None = None  # ids, as text, of people that these rows make known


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

    def with_remark(remark: str | None, *cells: Any) -> Term:
        term = make_term(*cells)
        paired.append(remark == "pair" and not term.problem and any(map(is_blood_pressure, (term.code, *term.aliases))))
        if paired[-1]:
            return Term(term.table, "measurement", SYSTOLIC, "mm[Hg]")
        if remark is None or term.problem or term.kind in (*FACTS, "visit"):
            return term
        if remark == "bound":
            return term._replace(problem=IS_BOUND)
        if remark in ("text", "pair"):
            return term._replace(problem="value is not a number") if term.kind == "measurement" else term
        return term._replace(unit=spell_unit(term.unit) or remark)

    first = rows(subject, time, with_remark, [values.remark, *fields], value=values.value, visit=visit)
    if values.second is None or not any(paired):
        return first
    chosen = np.array(paired)[first.records["term"]]
    second = first.records[chosen]
    second["term"], second["value"] = 0, values.second[chosen]
    return join([first, Rows(second, [Term(None, "measurement", DIASTOLIC, "mm[Hg]")])])


def category(kind: str, subject: np.ndarray, *fields: pa.Array, stated: np.ndarray | int = NULL) -> Rows:
    """Sex, race or ethnicity, from the first of `fields` that gives a known answer."""
    found = rows(subject, NULL, lambda *cells: Term(None, kind, spell_category(kind, *cells)), fields, visit=stated)
    known = np.array([term.code is not None for term in found.terms], bool)
    return _without_repeats(found, known[found.records["term"]])


def life_event(
    kind: str,
    subject: np.ndarray,
    time: np.ndarray,
    *,
    rough: np.ndarray | bool = False,
    stated: np.ndarray | int = NULL,
) -> Rows:
    """Birth or death."""
    term = Term(None, kind, BIRTH_CODE if kind == "birth" else DEATH_CODE)
    return _without_repeats(
        rows(subject, time, lambda: term, value=np.asarray(rough, float), visit=stated), time != NULL
    )


def _without_repeats(found: Rows, chosen: np.ndarray) -> Rows:
    """A plain table repeats a fact on every row: of a run of repeats, pass on one, with the earliest statement."""
    records = found.records[chosen]
    starts = np.flatnonzero(run_starts(records["subject"], records["term"], records["time"]))
    stated = np.where(records["visit"] == NULL, NEVER, records["visit"])
    records = records[starts]
    records["visit"] = np.minimum.reduceat(stated, starts)
    return Rows(records, found.terms)
