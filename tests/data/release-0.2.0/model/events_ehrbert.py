"""From a table of events to clean events, with NumPy, pandas and Arrow alone, so that it works inside a checkpoint.

The package's readers hand their rows to the same parsing and cleaning.
"""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .cleaning_ehrbert import SCHEMA, clean, outcomes
from .parsing_ehrbert import (
    NULL,
    SECONDS_A_YEAR,
    Habits,
    InputError,
    Numbers,
    UnknownDateOrder,
    arrow_column,
    as_text,
    identify,
    numbers,
    times,
    visit_ids,
)
from .plan_ehrbert import KINDS, WRONG_UNIT, Plan
from .rows_ehrbert import BIRTH_CODE, DEATH_CODE, Rows, Term, category, join, life_event, readings
from .spelling_ehrbert import BLANK, kind_named, spell_category, spell_omop_race, spell_unit, word
from .targets_ehrbert import Targets

log = logging.getLogger("ehrbert")

AGE_ZERO = int(np.datetime64("1900-01-01", "s").astype(np.int64))  # everyone's birth where time comes from ages
LONG_COLUMNS = (
    *("person_id", "code", "value", "unit", "kind", "vocabulary", "visit_id", "sex", "race", "ethnicity"),
    *("date", "age", "birth_date", "birth_year", "death_date"),
)
MEDS_COLUMNS = ("subject_id", "time", "code", "numeric_value", "text_value", "unit", "kind", "table", "visit_id")


class Columns(dict[str, pa.Array]):
    """A batch of rows by column. A column that the table lacks reads as empty."""

    def __missing__(self, name: str) -> pa.Array:
        return pa.nulls(len(next(iter(self.values()))), pa.string())


def to_events(frame: pd.DataFrame, catalogue: dict[str, Any]) -> tuple[pa.Table, pd.DataFrame, bool]:
    """Clean MEDS events or a plain long table. Returns the events, the people, and whether times are real dates."""
    names = {str(name).strip().lower(): name for name in frame.columns}
    is_meds = holds_meds_events(names)
    if not is_meds:
        check_long_columns(names)
    wanted = MEDS_COLUMNS if is_meds else LONG_COLUMNS
    columns = Columns({name: arrow_column(frame[names[name]]) for name in wanted if name in names})
    found = meds_rows(columns, "events", Habits()) if is_meds else long_rows(columns, "table", Habits())

    plan = Plan(found.terms, Targets(catalogue))
    plan.settle([plan.survey(found.records)] if plan.unsettled else [])
    table, counts = clean(found.records, plan)
    for rule in plan.rules:
        if rule.problem == WRONG_UNIT and rule.term.problem is None:
            entry = plan.targets.entries[rule.target]
            units = ", ".join([entry["unit"], *entry["units"]])
            raise InputError(f"column unit: {entry['name']} in {rule.unit} cannot be converted; use one of {units}")
    dropped = counts[[rule.term.table is not None for rule in plan.rules]].sum(axis=0)
    if reasons := [
        f"{count} ({reason})" for reason, count in zip(outcomes(plan)[1:], dropped[1:], strict=True) if count
    ]:
        log.warning("Rows left out: %s", ", ".join(reasons))

    dated = not born_at_age_zero(found) if is_meds else "date" in columns
    return table.cast(SCHEMA), people_frame(found.people), dated


def holds_meds_events(names: Collection[str]) -> bool:
    return {"subject_id", "time", "code"} <= set(names) and not {"value", "birth_date", "age"} & set(names)


def people_frame(ids: pa.Array) -> pd.DataFrame:
    subject = identify(ids)
    order = np.argsort(subject)
    return pd.DataFrame({"subject_id": subject[order], "person_id": ids.take(order).to_pandas()}, copy=False)


def distinct_ids(column: pa.Array) -> pa.Array:
    return as_text(column.unique()).drop_null().unique()


def born_at_age_zero(found: Rows) -> bool:
    """Whether these events were made from ages."""
    is_birth = np.array([term.kind == "birth" for term in found.terms], bool)
    births = found.records["time"][is_birth[found.records["term"]]]
    return bool(len(births) and (births == AGE_ZERO).all())


def has_birth(names: Mapping[str, Any]) -> bool:
    return bool({"birth_date", "birth_year", "age"} & names.keys())


def check_long_columns(names: Mapping[str, Any]) -> None:
    if missing := [name for name in ("person_id", "code", "value") if name not in names]:
        raise InputError(f"has no column {missing[0]}; a table needs person_id, code, value, and date or age")
    if "age" not in names and not ("date" in names and has_birth(names)):
        raise InputError("needs a column age, or the columns date and birth_date")


def who_and_when(columns: Columns, habits: Habits) -> tuple[np.ndarray, np.ndarray, list[Rows]]:
    """The subject and time of each row of a plain table, and the facts about people that its columns hold."""
    subject = identify(columns["person_id"])
    age = numbers(columns["age"], "age", habits).value if "age" in columns else np.full(len(subject), np.nan)
    known = (age >= 0) & (age < 200)
    if "date" not in columns and 2 * known.sum() < len(age) - columns["age"].null_count - 1:
        raise InputError("column age: most of its values are not ages in years")
    lived = np.round(np.where(known, age, 0) * SECONDS_A_YEAR).astype(np.int64)
    if "date" in columns:
        dates = _dates(columns, habits)
        time, birth = dates["date"], dates.get("birth_date", np.full(len(subject), NULL))
        rough = birth == NULL
        if "birth_year" in columns:
            birth = np.where(rough, times(as_text(columns["birth_year"]), "birth_year", habits, birth=True), birth)
        birth = np.where((birth == NULL) & known & (time != NULL), time - lived, birth)
        facts = [life_event("birth", subject, birth, rough=rough, stated=time)]
        if "death_date" in dates:
            facts.append(life_event("death", subject, dates["death_date"]))
    else:
        time = np.where(known, AGE_ZERO + lived, NULL)
        facts = [life_event("birth", subject, np.where(known, AGE_ZERO, NULL))]
    if "sex" in columns:
        answers = {str(word(cell)).removesuffix(".0") for cell in columns["sex"].unique().to_pylist()}
        if "0" in answers and "2" not in answers and not answers & {"8507", "8532"}:
            raise InputError("column sex: 0 and 1 could stand for either sex; write F and M")
    facts += [
        category(kind, subject, columns[kind], stated=time) for kind in ("sex", "race", "ethnicity") if kind in columns
    ]
    return subject, time, facts


def _dates(columns: Columns, habits: Habits) -> dict[str, np.ndarray]:
    names = [name for name in ("date", "birth_date", "death_date") if name in columns]
    try:
        return {name: times(columns[name], name, habits, birth=name == "birth_date") for name in names}
    except UnknownDateOrder:  # a later column may show the order
        return {name: times(columns[name], name, habits, birth=name == "birth_date") for name in reversed(names)}


def long_rows(columns: Columns, table: str, habits: Habits) -> Rows:
    """A plain table with one row for each event. A row with a value is a measurement."""
    subject, time, facts = who_and_when(columns, habits)
    values = numbers(columns["value"], "value", habits)

    def term(code: Any, unit: Any, stated_kind: Any, vocabulary: Any, has_value: bool) -> Term:
        code, vocabulary = word(code), word(vocabulary)
        aliases = (code,) if code and vocabulary else ()
        if code and vocabulary and "/" not in code and vocabulary.lower() not in BLANK:
            code = f"{vocabulary}/{code}"
        kind = kind_named(word(stated_kind))
        if kind == "visit":
            return Term(table, kind, spell_category(kind, code))
        if kind not in ("drug", "condition"):
            is_drug = code and "/" in code and kind_named(code) == "drug"
            kind = "drug" if is_drug else "measurement" if has_value else kind or "condition"
        return Term(table, kind, code, word(unit), aliases=aliases)

    has_value = pc.or_(pa.array(~np.isnan(values.value)), values.remark.is_valid())
    fields = [columns["code"], columns["unit"], columns["kind"], columns["vocabulary"], has_value]
    events = readings(subject, time, term, fields, values, visit_ids(columns["visit_id"]))
    return join([events, *facts], distinct_ids(columns["person_id"]))


def meds_rows(
    columns: Columns, table: str, habits: Habits, parents: Mapping[str, tuple[str, ...]] | None = None
) -> Rows:
    """MEDS events. `parents` gives the standard codes behind the data set's own."""
    values = numbers(columns["numeric_value"], "numeric_value", habits)
    if columns["text_value"].null_count < len(values.value):
        unread = pc.if_else(np.isnan(values.value), columns["text_value"], None)
        written = numbers(unread, "text_value", Habits(decimal=habits.decimal or "."))
        values = Numbers(np.where(np.isnan(values.value), written.value, values.value), *written[1:])

    def term(code: Any, unit: Any, stated_kind: Any, origin: Any, has_value: bool) -> Term:
        code = word(code)
        if code is None:
            return Term(table, "other")
        head, _, tail = code.replace("//", "/").partition("/")
        if head in (BIRTH_CODE, DEATH_CODE):
            return Term(table, "birth" if head == BIRTH_CODE else "death", head)
        if (kind := {"gender": "sex"}.get(head.lower(), head.lower())) in ("sex", "race", "ethnicity"):
            known = spell_omop_race(tail) if head == "Race" else spell_category(kind, tail)
            return Term(table, kind, known, problem=None if known else f"{kind} is not known")
        aliases = (parents or {}).get(code, ())
        if stated_kind in KINDS[KINDS.index("visit") : -1]:
            kind = stated_kind
        else:
            named = (kind_named(name) for name in (word(origin), code, *aliases))
            kind = next(filter(None, named), "other")
            if kind in ("measurement", "other") or (has_value and head == "SNOMED" and not origin):
                kind = "measurement" if has_value else "other"
        if kind == "visit":
            return Term(table, kind, spell_category(kind, tail, head))
        pieces = code.split("//")
        unit = spell_unit(word(unit)) or (pieces[2] if head == "LAB" and len(pieces) == 3 else None)
        return Term(table, kind, code, unit, aliases=aliases)

    fields = [columns["code"], columns["unit"], columns["kind"], columns["table"], pa.array(~np.isnan(values.value))]
    subject, time = identify(columns["subject_id"]), times(columns["time"], "time", habits)
    found = readings(subject, time, term, fields, values, visit_ids(columns["visit_id"]))
    is_category = np.array([term.kind in ("sex", "race", "ethnicity") for term in found.terms], bool)
    np.copyto(found.records["visit"], found.records["time"], where=is_category[found.records["term"]])
    return found._replace(people=distinct_ids(columns["subject_id"]))
