"""From a table of events to clean events, with NumPy, pandas and Arrow alone, so that it works inside a checkpoint.

The package's readers hand their rows to the same parsing and cleaning.
"""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ehrbert.errors import InputError
from ehrbert.events.cleaning import clean
from ehrbert.events.ids import people_in
from ehrbert.events.parsing import (
    NULL,
    Columns,
    Notation,
    arrow_column,
    identify,
    numbers,
    or_written,
    times,
    visit_ids,
)
from ehrbert.events.people import AGE_ZERO, check_sex_codes, who_and_when
from ehrbert.events.plan import KINDS, WRONG_UNIT, Plan
from ehrbert.events.rows import (
    BIRTH_CODE,
    DEATH_CODE,
    Rows,
    Term,
    join,
    readings,
    with_stays,
)
from ehrbert.events.schema import SCHEMA
from ehrbert.events.source_checks import check_counts
from ehrbert.events.spelling import BLANK, is_death, kind_named, spell_category, spell_omop_race, spell_unit, word
from ehrbert.events.tally import outcomes
from ehrbert.events.targets import Targets
from ehrbert.timeline.records import DEMOGRAPHICS

log = logging.getLogger("ehrbert")

LONG_COLUMNS = (
    *("person_id", "code", "value", "unit", "kind", "vocabulary", "visit_id", "sex", "race", "ethnicity"),
    *("date", "age", "birth_date", "birth_year", "death_date", "death_age", "visit_type", "visit_end"),
)
MEDS_COLUMNS = (
    *("subject_id", "time", "code", "numeric_value", "text_value", "unit", "kind", "table", "visit_id", "end"),
)
_LOINC = re.compile(r"[0-9]{3,6}-[0-9]")
_MEDS_BIRTH = re.compile(rf"{BIRTH_CODE}(/|$)|SNOMED/+184099003$")
_MEDS_END = re.compile(r"(?i)\w+_(end|stop)/|\w+//(end|stop)//")


def to_events(frame: pd.DataFrame, catalogue: dict[str, Any]) -> tuple[pa.Table, pd.DataFrame, bool]:
    """Clean MEDS events or a plain long table. Returns the events, the people, and whether times are real dates."""
    names = {str(name).strip().lower(): name for name in frame.columns}
    is_meds = holds_meds_events(names)
    if not is_meds:
        check_long_columns(names)
    wanted = MEDS_COLUMNS if is_meds else LONG_COLUMNS
    columns = Columns({name: arrow_column(frame[names[name]]) for name in wanted if name in names})
    found = meds_rows(columns, "events", Notation()) if is_meds else long_rows(columns, "table", Notation())

    plan = Plan(found.terms, Targets(catalogue))
    table, counts = clean(found.records, plan)
    for rule in plan.rules:
        if rule.problem == WRONG_UNIT and rule.term.problem is None:
            entry = plan.targets.entries[rule.target]
            units = ", ".join([entry["unit"], *entry["units"]])
            raise InputError(f"column unit: {entry['name']} in {rule.unit} cannot be converted; use one of {units}")
    people = people_frame(found.people)
    for note in check_counts(plan, counts, len(people)):
        log.warning("%s", note)
    dropped = counts[plan.is_counted].sum(axis=0)
    if reasons := [
        f"{count} ({reason})" for reason, count in zip(outcomes(plan)[1:], dropped[1:], strict=True) if count
    ]:
        log.warning("Rows left out: %s", ", ".join(reasons))

    dated = not born_at_age_zero(found) if is_meds else "date" in columns
    return table.cast(SCHEMA), people, dated


def holds_meds_events(names: Collection[str]) -> bool:
    return {"subject_id", "time", "code"} <= set(names) and not {"value", "birth_date", "age"} & set(names)


def people_frame(ids: pa.Array) -> pd.DataFrame:
    subject = identify(ids)
    order = np.argsort(subject)
    return pd.DataFrame({"subject_id": subject[order], "person_id": ids.take(order).to_pandas()}, copy=False)


def born_at_age_zero(found: Rows) -> bool:
    """Whether these events were made from ages."""
    births = found.records["time"][found.marked(lambda term: term.kind == "birth")]
    return bool(len(births) and (births == AGE_ZERO).all())


def has_birth(names: Mapping[str, Any]) -> bool:
    return bool({"birth_date", "birth_year", "age"} & names.keys())


def check_long_columns(names: Mapping[str, Any]) -> None:
    if missing := [name for name in ("person_id", "code", "value") if name not in names]:
        raise InputError(f"has no column {missing[0]}; a table needs person_id, code, value, and date or age")
    if "age" not in names and not ("date" in names and has_birth(names)):
        raise InputError("needs a column age, or the columns date and birth_date")


def long_rows(columns: Columns, table: str, notation: Notation) -> Rows:
    """A plain table with one row for each event. A row with a value or a unit is a measurement."""
    subject, time, facts = who_and_when(columns, notation)
    values = numbers(columns["value"], "value", notation)

    def term(code: Any, unit: Any, stated_kind: Any, vocabulary: Any, has_value: bool) -> Term:
        code, vocabulary = word(code), word(vocabulary)
        aliases = (code,) if code and vocabulary else ()
        if code and vocabulary and "/" not in code and vocabulary.lower() not in BLANK:
            code = f"{vocabulary}/{code}"
        kind = kind_named(word(stated_kind))
        if kind == "visit":
            return Term(table, kind, spell_category(kind, code))
        if is_death(code) or is_death(word(stated_kind)):
            return Term(table, "death", DEATH_CODE)
        if kind not in ("drug", "condition", "procedure"):
            system = kind_named(code) if code and re.search("[/:|]", code) else None
            is_result = has_value or spell_unit(word(unit)) or system == "measurement" or _LOINC.fullmatch(code or "")
            kind = system if system in ("drug", "procedure") else "measurement" if is_result else kind or "condition"
        return Term(table, kind, code, word(unit), aliases=aliases)

    has_value = pc.or_(pa.array(~np.isnan(values.value)), pc.and_not(values.remark.is_valid(), values.is_yes_or_no))
    fields = [columns["code"], columns["unit"], columns["kind"], columns["vocabulary"], has_value]
    events = readings(subject, time, term, fields, values, visit_ids(columns["visit_id"]))
    ends = columns["visit_end"] if "date" in columns else pa.nulls(len(time))
    return join([with_stays(events, lambda some: times(ends.take(some), "visit_end", notation)), facts], facts.people)


def meds_rows(
    columns: Columns, table: str, notation: Notation, parents: Mapping[str, tuple[str, ...]] | None = None
) -> Rows:
    """MEDS events. `parents` gives the standard codes behind the data set's own."""
    values = numbers(columns["numeric_value"], "numeric_value", notation)
    values = or_written(values, columns["text_value"], "text_value", notation)
    sexes = []

    def term(code: Any, unit: Any, stated_kind: Any, origin: Any, has_value: bool, has_words: bool) -> Term:
        code = word(code)
        if code is None:
            return Term(table, "other")
        head, _, tail = code.replace("//", "/").partition("/")
        aliases = (parents or {}).get(code, ())
        if any(map(_MEDS_BIRTH.match, (code, *aliases))):
            return Term(table, "birth", BIRTH_CODE)
        if head == DEATH_CODE or is_death(code):
            return Term(table, "death", DEATH_CODE)
        if (kind := {"gender": "sex"}.get(head.lower(), head.lower())) in ("sex", "race", "ethnicity"):
            sexes.extend([tail] if kind == "sex" else [])
            known = spell_omop_race(tail) if head == "Race" else spell_category(kind, tail)
            return Term(table, kind, known, problem=None if known else f"{kind} is not known")
        if stated_kind in KINDS[KINDS.index("visit") : -1]:
            kind = stated_kind
        elif _MEDS_END.match(code):
            return Term(table, "other", code, problem="marks the end of an event")
        else:
            named = (kind_named(name) for name in (word(origin), code, *aliases))
            kind = next(filter(None, named), "other")
            if kind in ("measurement", "observation", "other") or (has_value and head == "SNOMED" and not origin):
                kind = "measurement" if has_value else "observation" if has_words or kind == "observation" else "other"
            elif kind == "procedure" and has_value:
                kind = "measurement"
        if kind == "visit":
            return Term(table, kind, spell_category(kind, head, tail, tail.rpartition("/")[2]))
        pieces = code.split("//")
        unit = spell_unit(word(unit)) or (pieces[2] if head == "LAB" and len(pieces) == 3 else None)
        return Term(table, kind, code, None if kind == "observation" and has_words else unit, aliases=aliases)

    has_words = pa.nulls(len(values.value)) if values.words is None else values.words.is_valid()
    fields = [
        *(columns[name] for name in ("code", "unit", "kind", "table")),
        pa.array(~np.isnan(values.value)),
        has_words,
    ]
    (subject, people), time = people_in(columns["subject_id"], "subject_id"), times(columns["time"], "time", notation)
    found = readings(subject, time, term, fields, values, visit_ids(columns["visit_id"]))
    check_sex_codes(sexes)
    records, is_birth = found.records, found.marked(lambda term: term.kind == "birth")
    np.copyto(records["visit"], records["time"], where=found.marked(lambda term: term.kind in DEMOGRAPHICS))
    records["visit"][is_birth], records["value"][is_birth] = NULL, np.nan
    return with_stays(found, lambda some: times(columns["end"].take(some), "end", notation))._replace(people=people)
