"""Plain tables: long, with a row for each event, or wide, with a row for each visit."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from ehrbert.errors import EHRBertError
from ehrbert.model.events_ehrbert import Columns, distinct_ids, has_birth, long_rows, who_and_when
from ehrbert.model.parsing_ehrbert import NULL, Habits, identify, numbers, visit_ids
from ehrbert.model.records_ehrbert import YEAR
from ehrbert.model.rows_ehrbert import Rows, Term, join, readings, rows
from ehrbert.model.spelling_ehrbert import spell_unit, word
from ehrbert.model.targets_ehrbert import Targets
from ehrbert.readers.extract import Extract, blaming
from ehrbert.readers.files import Table, renamed
from ehrbert.readers.folders import listed, open_table
from ehrbert.readers.headers import Measure, find_roles, is_header
from ehrbert.readers.options import Options


def open_file(path: Path, options: Options) -> Table:
    return open_table(path, lambda names: is_header(names, options.columns))


def from_table(table: Table, label: str, options: Options) -> Extract:
    """`label` is the table's name in the audit."""
    if not table.columns:
        raise EHRBertError(f"{table.name}: is empty")
    habits = options.habits()
    roles = find_roles(table, options, Targets(options.catalogue().to_dict()))
    with blaming(table.name):
        baselines = _settle_time(table, roles.fields, habits)
    extract = Extract("wide table" if roles.measures else "long table", dated="date" in roles.fields, tables=[label])
    extract.tables += [f"{label}: {measure.header}" for measure in roles.measures]
    if unread := [name for name in table.columns if name and name not in roles.headers()]:
        extract.notes.append(f"Columns not read: {listed(unread)}. To read one, name it with --column.")

    def convert(batch: Columns) -> Rows:
        columns = renamed(batch, roles.fields)
        if "days" in columns:
            columns["age"] = _ages(columns, baselines, habits)
        if roles.measures:
            return _wide_rows(columns, batch, roles.measures, label, habits)
        return long_rows(columns, label, habits)

    extract.batches = extract.scan(label, table, roles.headers(), convert)
    return extract


def _settle_time(table: Table, fields: dict[str, str], habits: Habits) -> pd.Series | None:
    """Leave in `fields` the columns of one way to tell the time. For days with an age, return the ages at day 0."""

    def forget(*roles: str) -> None:
        for role in roles:
            fields.pop(role, None)

    vague = fields.pop("time", None)
    if vague and ("date" in fields or "days" in fields):
        vague = None
    elif vague and not _holds_numbers(table, vague):
        fields["date"], vague = vague, None
    if "date" in fields and has_birth(fields):
        forget("days", "baseline_age")
        return None
    forget("date", "birth_date", "birth_year", "death_date")
    if "days" in fields and "baseline_age" in fields:
        forget("age")
        return None
    if "age" not in fields:
        if vague and "baseline_age" in fields:
            raise _unknown_unit(table, vague)
        raise EHRBertError(
            f"{table.name}: needs the columns date and birth_date, or age, or days and baseline_age; "
            "name yours with --column, as in --column birth_date=DOB"
        )
    forget("baseline_age")
    days = vague or fields.get("days")
    if days is None:
        return None

    # Is the age that at baseline or that on each row, and are these days? People with several rows show it.
    people = _spans(table, {"person": fields["person_id"], "day": days, "age": fields["age"]}, habits)
    passed, aged = (people.last_day - people.first_day) / YEAR, people.last_age - people.first_age
    telling = (passed > 1.5).any()
    if (passed > 0).any() and (aged == 0).all() and (vague or telling):
        if vague:
            raise _unknown_unit(table, vague)
        fields["baseline_age"] = fields.pop("age")
        return None
    agree = ((aged - passed).abs() > 2).sum() <= 0.05 * (passed > 0).sum()
    if vague and not (agree and telling):
        return None  # not known to be days, and the ages will do
    if not agree:
        raise EHRBertError(f"{table.name}: columns {fields['age']} and {days} disagree on how much time has passed")
    fields["days"] = days
    return people.first_age - people.first_day / YEAR


def _unknown_unit(table: Table, header: str) -> EHRBertError:
    return EHRBertError(
        f"{table.name}: column {header} holds numbers in an unknown unit; "
        f"if they are days since the baseline age, say --column days={header}"
    )


def _holds_numbers(table: Table, header: str) -> bool:
    """Numbers too small to be dates such as 20240131."""
    for batch in table.batches([header]):
        if pa.types.is_temporal(batch[header].type):
            return False
        sample = batch[header].drop_null()[:1000]
        if len(sample):
            return bool((np.abs(numbers(sample, header, Habits(decimal=".")).value) < 1e6).mean() > 0.5)
    return False


def _spans(table: Table, headers: dict[str, str], habits: Habits) -> pd.DataFrame:
    """The days and the age on each person's first and last row."""

    def ends(frame: pd.DataFrame) -> pd.DataFrame:
        frame = frame.sort_values(["day", "age"])
        return frame[~frame.person.duplicated() | ~frame.person.duplicated(keep="last")]

    found = pd.DataFrame({"person": np.empty(0, np.int64), "day": np.empty(0), "age": np.empty(0)})
    for batch in table.batches(list(headers.values())):
        values = {role: numbers(batch[headers[role]], headers[role], habits).value for role in ("day", "age")}
        part = pd.DataFrame({"person": identify(batch[headers["person"]]), **values}).dropna()
        found = ends(pd.concat([found, part[part.person != NULL]]))
    people = found.groupby("person")
    return people.first().add_prefix("first_").join(people.last().add_prefix("last_"))


def _ages(columns: Columns, baselines: pd.Series | None, habits: Habits) -> pa.Array:
    if baselines is None:
        start = numbers(columns["baseline_age"], "baseline_age", habits).value
    else:
        start = baselines.reindex(identify(columns["person_id"])).to_numpy()
    return pa.array(start + numbers(columns["days"], "days", habits).value / YEAR, from_pandas=True)


def _wide_rows(columns: Columns, batch: Columns, measures: list[Measure], label: str, habits: Habits) -> Rows:
    """The audit counts the rows under the table's name, and each column's filled cells under a name of their own."""
    subject, time, parts = who_and_when(columns, habits)
    visit = visit_ids(columns["visit_id"])
    parts.append(rows(subject, time, lambda: Term(label, "row")))
    for measure in measures:
        values = numbers(batch[measure.header], measure.header, habits)

        def term(unit: object, measure: Measure = measure) -> Term:
            return Term(
                f"{label}: {measure.header}", "measurement", measure.code, spell_unit(word(unit)) or measure.unit
            )

        found = readings(subject, time, term, [batch[measure.unit_header or ""]], values, visit)
        has_problem = np.array([term.problem is not None for term in found.terms], bool)
        filled = ~np.isnan(found.records["value"]) | has_problem[found.records["term"]]
        parts.append(found._replace(records=found.records[filled]))
    return join(parts, distinct_ids(columns["person_id"]))
