"""OMOP tables as rows. Concepts stay numbers here, and `vocabulary` names the distinct ones afterwards."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ehrbert.errors import InputError
from ehrbert.events.ids import people_in
from ehrbert.events.parsing import (
    BOUND_SIGNS,
    NULL,
    SECONDS_A_DAY,
    Columns,
    Notation,
    as_answer,
    as_plain_integers,
    as_text,
    identify,
    numbers,
    or_written,
    times,
)
from ehrbert.events.rows import DEATH_CODE, Rows, Term, people_rows, readings, rows, with_stays
from ehrbert.events.spelling import BLANK, spell_category, spell_unit, word

BOUNDS = (4171756, 4171754, 4172704, 4171755)  # <, <=, >, >=
UNIT_OR = "\x1f"  # parts a unit's concept from the source's text for it, until the vocabulary has been asked


@dataclass(frozen=True)
class Layout:
    """What is read from one table, and how."""

    convert: Callable[..., Rows]  # of `columns` and `notation`
    needs: tuple[str | tuple[str, ...], ...]
    optional: tuple[str, ...] = ()

    @property
    def columns(self) -> list[str]:
        needed = [name for choice in self.needs for name in ((choice,) if isinstance(choice, str) else choice)]
        return [*needed, *self.optional]


def omop_ids(column: pa.Array, name: str | None = None) -> pa.Array:
    """Ids without the `.0` or exponent that floats leave. With a `name`, lost digits are an error."""
    if pa.types.is_integer(column.type) or column.null_count == len(column):
        return column
    if column.type == pa.string() and (whole := as_plain_integers(column)):
        return whole
    text = pc.replace_substring_regex(as_text(column), r"^(-?[0-9]+)[.,]0*$", r"\1")
    text = pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(BLANK)), None, text)
    short = pc.match_substring_regex(text, r"^-?[0-9](\.[0-9]+)?[eE]\+[0-9]{1,2}$").fill_null(False)
    if pc.any(short).as_py():
        value = pc.if_else(short, text, None).cast(pa.float64())
        exact = pc.less(pc.abs(value), 1e11)  # from there on, spreadsheets round what they show
        if name and not pc.all(exact).as_py():
            raise InputError(f"column {name}: ids such as 1.23457E+17 have lost digits; export them as integers")
        text = pc.coalesce(pc.if_else(exact, value, None).cast(pa.int64(), safe=False).cast(pa.string()), text)
    return text


def omop_subjects(columns: Columns) -> np.ndarray:
    ids = omop_ids(columns["person_id"], "person_id")
    return identify(ids) if pa.types.is_integer(ids.type) else people_in(ids, "person_id")[0]


def _concept(cell: Any) -> str | None:
    text = word(cell) or ""
    if re.fullmatch(r"[0-9]{1,18}([.,][0-9]*)?([eE]\+0?[0-9])?", text) and (
        number := int(float(text.replace(",", ".")))
    ):
        return f"OMOP/{number}"
    return None


def _when(columns: Columns, prefix: str, notation: Notation) -> np.ndarray:
    """The date is the required field, so the time of day counts only where it falls on that date."""
    day = times(columns[f"{prefix}_date"], f"{prefix}_date", notation)
    if f"{prefix}_datetime" not in columns:
        return day
    try:
        moment = times(columns[f"{prefix}_datetime"], f"{prefix}_datetime", notation)
    except InputError:  # such as the "00:00.0" that Excel makes of it
        if (day == NULL).all():
            raise
        return day
    return np.where((day == NULL) | (moment // SECONDS_A_DAY == day // SECONDS_A_DAY), moment, day)


def _person(columns: Columns, notation: Notation) -> Rows:
    subject, ids = people_in(omop_ids(columns["person_id"], "person_id"), "person_id")
    year, month, day = (numbers(columns[name], name, Notation(decimal=".")).value for name in _BIRTH_PARTS)
    year = np.where(year < 3, np.round(year * 1000), year)  # 1.970, from a spreadsheet that groups thousands
    has_year, has_month = (year > 1800) & (year < 2262), (month >= 1) & (month <= 12)
    has_day = has_month & (day >= 1) & (day <= 31)
    months = (np.where(has_year, year, 1970) - 1970) * 12 + np.where(has_month, month, 7) - 1
    days = np.where(has_day, day, np.where(has_month, 15, 1)) - 1
    days += months.astype("datetime64[M]").astype("datetime64[D]").view(np.int64)
    birth = np.where(has_year, np.floor(days).astype(np.int64) * SECONDS_A_DAY, NULL)
    rough = ~(has_year & has_day)
    if rough.any():
        stated = times(columns["birth_datetime"], "birth_datetime", notation, birth=True)
        same_year = stated.astype("datetime64[s]").astype("datetime64[Y]").view(np.int64) == year - 1970
        better = rough & (stated != NULL) & (same_year | ~has_year)
        birth = np.where(better, stated // SECONDS_A_DAY * SECONDS_A_DAY, birth)
    # In All of Us, gender is gender identity.
    sex = ["sex_at_birth_concept_id"] if "sex_at_birth_concept_id" in columns else _SEX
    answers = {
        "sex": [_worded(columns, name) for name in sex],
        "race": [columns["race_concept_id"], _worded(columns, "race_source_value")],
        "ethnicity": [columns["ethnicity_concept_id"], columns["ethnicity_source_value"]],
    }
    return people_rows("person", subject, birth, rough, **answers)._replace(people=ids)


def _worded(columns: Columns, name: str) -> pa.Array:
    """A source value, unless it is a number from the site's own coding."""
    if not name.endswith("source_value"):
        return columns[name]
    text = as_text(columns[name])
    return pc.if_else(pc.match_substring_regex(text, r"^[0-9.]+$"), None, text)


def _person_ext(columns: Columns, notation: Notation) -> Rows:
    def term(cell: Any) -> Term:
        code = spell_category("sex", cell)
        return Term("person_ext", "sex", code, problem=None if code else "sex is not known")

    return rows(omop_subjects(columns), NULL, term, [columns["sex_at_birth_concept_id"]])


def _death(columns: Columns, notation: Notation) -> Rows:
    return rows(omop_subjects(columns), _when(columns, "death", notation), lambda: Term("death", "death", DEATH_CODE))


def _visit(columns: Columns, notation: Notation) -> Rows:
    found = rows(
        omop_subjects(columns),
        _when(columns, "visit_start", notation),
        lambda concept: Term("visit_occurrence", "visit", spell_category("visit", concept)),
        [columns["visit_concept_id"]],
        visit=_visits(columns),
    )
    return with_stays(found, lambda some: times(columns["visit_end_date"].take(some), "visit_end_date", notation))


def _visits(columns: Columns) -> np.ndarray:
    return identify(omop_ids(columns["visit_occurrence_id"]))


def _code_fields(columns: Columns, prefix: str) -> list[pa.Array]:
    """The concept, the source concept and, since it can be free text, the source value only where it is needed."""
    concept, text = columns[f"{prefix}_concept_id"], columns[f"{prefix}_source_value"]
    if text.null_count < len(text):
        unmapped = pa.array([cell for cell in concept.unique().to_pylist() if not _concept(cell)], concept.type)
        text = pc.if_else(pc.is_in(concept, unmapped), text, None) if len(unmapped) else pa.nulls(len(text))
    return [concept, columns[f"{prefix}_source_concept_id"], text]


def _coded(table: str, kind: str, concept: Any, source_concept: Any, source_value: Any) -> Term:
    standard, source, text = _concept(concept), _concept(source_concept), word(source_value)
    text = text if text and text.lower() not in BLANK else None
    code = standard or source or (f"SOURCE/{text}" if text else None)
    aliases = tuple(filter(None, (standard and source, text))) if kind == "measurement" else ()
    return Term(table, kind, code, aliases=aliases)


def _occurrences(table: str, kind: str, start: str) -> Layout:
    def convert(columns: Columns, notation: Notation) -> Rows:
        time, fields = _when(columns, start, notation), _code_fields(columns, kind)
        return rows(
            omop_subjects(columns), time, lambda *cells: _coded(table, kind, *cells), fields, visit=_visits(columns)
        )

    needs = ("person_id", f"{kind}_concept_id", (f"{start}_date", f"{start}_datetime"))
    return Layout(convert, needs, ("visit_occurrence_id", f"{kind}_source_concept_id", f"{kind}_source_value"))


def _results(table: str) -> Layout:
    def term(
        concept: Any, source: Any, text: Any, unit: Any, unit_text: Any, operator: Any, marked: bool | None, *said: Any
    ) -> Term:
        unit, unit_text = _concept(unit), spell_unit(word(unit_text))
        is_bound = marked or _concept(operator) in [f"OMOP/{bound}" for bound in BOUNDS]
        return _coded(table, "measurement", concept, source, text)._replace(
            unit=f"{unit}{UNIT_OR}{unit_text or ''}" if unit else unit_text,
            is_bound=is_bound,
            only_as_target=table == "observation",
            answer=answer(*said),
        )

    def answer(has_no_number: bool, concept: Any, text: Any) -> str | None:
        if not has_no_number:
            return None
        return _concept(concept) or (as_answer(word(text) or "") or "" if table == "observation" else None)

    def convert(columns: Columns, notation: Notation) -> Rows:
        written = columns["value_source_value"].cast(pa.string())
        marked = reduce(pc.or_, (pc.starts_with(written, sign) for sign in BOUND_SIGNS))
        details = [columns["unit_concept_id"], columns["unit_source_value"], columns["operator_concept_id"], marked]
        values = numbers(columns["value_as_number"], "value_as_number", notation)
        if pc.any(marked).as_py():
            values = or_written(values, pc.if_else(marked, written, None), "value_source_value", notation)
        no_number = pa.array(np.isnan(values.value))
        said = [
            pc.if_else(no_number, as_text(columns[name]), None) for name in ("value_as_concept_id", "value_as_string")
        ]
        fields = [*_code_fields(columns, table), *details, no_number, *said]
        return readings(omop_subjects(columns), _when(columns, table, notation), term, fields, values, _visits(columns))

    needs = ("person_id", f"{table}_concept_id", (f"{table}_date", f"{table}_datetime"))
    optional = ("visit_occurrence_id", f"{table}_source_concept_id", f"{table}_source_value", "value_source_value")
    optional_more = ("unit_concept_id", "unit_source_value", "operator_concept_id", "value_as_concept_id")
    if table == "observation":
        return Layout(convert, needs, ("value_as_number", "value_as_string", *optional, *optional_more))
    return Layout(convert, (*needs, "value_as_number"), optional + optional_more)


_BIRTH_PARTS = ("year_of_birth", "month_of_birth", "day_of_birth")
_SEX = ["gender_concept_id", "gender_source_value"]
_ORIGINS = ("race_concept_id", "race_source_value", "ethnicity_concept_id", "ethnicity_source_value")
LAYOUTS = {
    "person": Layout(
        _person,
        ("person_id", ("year_of_birth", "birth_datetime")),
        (*_BIRTH_PARTS[1:], "sex_at_birth_concept_id", *_SEX, *_ORIGINS),
    ),
    "person_ext": Layout(_person_ext, ("person_id", "sex_at_birth_concept_id")),
    "death": Layout(_death, ("person_id",), ("death_date", "death_datetime")),
    "visit_occurrence": Layout(
        _visit,
        ("person_id", ("visit_start_date", "visit_start_datetime")),
        ("visit_occurrence_id", "visit_concept_id", "visit_end_date"),
    ),
    "condition_occurrence": _occurrences("condition_occurrence", "condition", "condition_start"),
    "drug_exposure": _occurrences("drug_exposure", "drug", "drug_exposure_start"),
    "procedure_occurrence": _occurrences("procedure_occurrence", "procedure", "procedure"),
    "measurement": _results("measurement"),
    "observation": _results("observation"),
}
