"""Settle how a plain table tells the time: by dates, by ages, or by days since a baseline age."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ehrbert.errors import EHRBertError
from ehrbert.events.ids import people_in
from ehrbert.events.parsing import NULL, Columns, Notation, as_text, numbers
from ehrbert.events.tables import has_birth
from ehrbert.readers.files import Table
from ehrbert.timeline.windows import YEAR

MOST_AT_ODDS = 0.05  # of the people whose rows can show whether two columns agree
_DATE = r"^(\w{1,9}[-/., ]+\w{1,9}[-/., ]+|[0-9]{1,2}[A-Za-z]{3})[12][0-9]{3}\b"  # the year last, or else first
_DATE += r"|^[12][0-9]{3}([-/.][0-9]{1,2}[-/.]|[01][0-9][0-3][0-9]$)"
_YEAR = r"(?P<year>(?:19|2[012])[0-9]{2})"


def settle_time(table: Table, fields: dict[str, str], named: set[str], notation: Notation) -> pd.Series | None:
    """Leave in `fields` the columns of one way to tell the time. For days with an age, return the ages at day 0.

    `named` are the roles that the user gave. Only then is a baseline age taken for that at the first date.
    """

    def forget(*roles: str) -> None:
        for role in roles:
            fields.pop(role, None)

    vague = fields.pop("time", None)
    if vague and ("date" in fields or "days" in fields):
        vague = None
    elif vague and not holds_numbers(table, vague):
        fields["date"], vague = vague, None
    if "date" in fields and has_birth(fields):
        forget("days", "baseline_age")
        return None
    if {"date", "baseline_age"} <= fields.keys() and "baseline_age" in named and "days" not in fields:
        return None
    forget("date", "birth_date", "birth_year")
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
    people = _spans(table, fields, days, lambda column: numbers(column, days, notation).value, notation)
    passed, aged = (people.last_day - people.first_day) / YEAR, people.last_age - people.first_age
    telling = (passed > 1.5).any()
    if (passed > 0).any() and (aged == 0).all() and (vague or telling):
        if vague:
            raise _unknown_unit(table, vague)
        fields["baseline_age"] = fields.pop("age")
        return None
    agree = ((aged - passed).abs() > 2).sum() <= MOST_AT_ODDS * (passed > 0).sum()
    if vague and not (agree and telling):
        return None  # not known to be days, and the ages will do
    if not agree:
        raise EHRBertError(f"{table.name}: columns {fields['age']} and {days} disagree on how much time has passed")
    fields["days"] = days
    return people.first_age - people.first_day / YEAR


def check_unread_dates(table: Table, fields: dict[str, str], unread: list[str], notation: Notation) -> None:
    """An age that stands still while another column's dates run on would put years of visits on one day."""
    first = next(table.batches([name for name in unread if table.columns.count(name) == 1]), Columns())
    for header, column in first.items():
        pattern = f"{_DATE}|^{_YEAR}$" if "year" in header else _DATE
        if (pc.mean(pc.match_substring_regex(as_text(column.drop_null()[:1000]), pattern)).as_py() or 0) <= 0.5:
            continue
        people = _spans(table, fields, header, _years_in, notation)
        people = people[people.last_day - people.first_day >= 2]
        if (people.last_age == people.first_age).sum() > MOST_AT_ODDS * len(people):
            raise EHRBertError(
                f"{table.name}: column {fields['age']} stays the same while the dates of column {header} run on; if "
                f"they date the rows, say --column 'date={header}' --column 'baseline_age={fields['age']}', and if "
                "not, --column date="
            )


def _years_in(dates: pa.Array) -> np.ndarray:
    years = pc.struct_field(pc.extract_regex(as_text(dates), _YEAR), "year")
    return years.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _unknown_unit(table: Table, header: str) -> EHRBertError:
    return EHRBertError(
        f"{table.name}: column {header} holds numbers in an unknown unit; "
        f"if they are days since the baseline age, say --column days={header}"
    )


def holds_numbers(table: Table, header: str) -> bool:
    """Numbers too small to be dates such as 20240131."""
    for batch in table.batches([header]):
        if pa.types.is_temporal(batch[header].type):
            return False
        sample = batch[header].drop_null()[:1000]
        if len(sample):
            return bool((np.abs(numbers(sample, header, Notation(decimal=".")).value) < 1e6).mean() > 0.5)
    return False


def _spans(
    table: Table, fields: dict[str, str], clock: str, read: Callable[[pa.Array], np.ndarray], notation: Notation
) -> pd.DataFrame:
    """The age on each person's first and last row, and as their `day`, what `read` makes of the column `clock`."""

    def ends(frame: pd.DataFrame) -> pd.DataFrame:
        frame = frame.sort_values(["day", "age"])
        return frame[~frame.person.duplicated() | ~frame.person.duplicated(keep="last")]

    found = pd.DataFrame({"person": np.empty(0, np.int64), "day": np.empty(0), "age": np.empty(0)})
    for batch in table.batches([fields["person_id"], clock, fields["age"]]):
        values = {"day": read(batch[clock]), "age": numbers(batch[fields["age"]], fields["age"], notation).value}
        part = pd.DataFrame({"person": people_in(batch[fields["person_id"]], "person_id")[0], **values}).dropna()
        found = ends(pd.concat([found, part[part.person != NULL]]))
    people = found.groupby("person")
    return people.first().add_prefix("first_").join(people.last().add_prefix("last_"))


def ages_from_days(columns: Columns, baselines: pd.Series | None, notation: Notation) -> pa.Array:
    if baselines is None:
        start = numbers(columns["baseline_age"], "baseline_age", notation).value
    else:
        start = baselines.reindex(people_in(columns["person_id"], "person_id")[0]).to_numpy()
    return pa.array(start + numbers(columns["days"], "days", notation).value / YEAR, from_pandas=True)
