"""What the rows of a plain table say about people: who and when, their birth and death, and their demographics."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ehrbert.errors import InputError
from ehrbert.events.ids import people_in
from ehrbert.events.parsing import (
    NULL,
    SECONDS_A_YEAR,
    Columns,
    Notation,
    UnknownDateOrder,
    as_text,
    numbers,
    times,
    visit_ids,
)
from ehrbert.events.rows import (
    AT_LATEST,
    Rows,
    Term,
    births,
    category,
    deaths,
    join,
    rows,
)
from ehrbert.events.spelling import YES, spell_category, word
from ehrbert.timeline.records import ACUTE_VISITS, DEMOGRAPHICS

AGE_ZERO = int(np.datetime64("1900-01-01", "s").astype(np.int64))  # everyone's birth where time comes from ages
OLDEST_EXACT_AGE = 89  # from here on, de-identified ages are often capped


def who_and_when(columns: Columns, notation: Notation) -> tuple[np.ndarray, np.ndarray, Rows]:
    """The subject and time of each row of a plain table, and what its columns say of people and of hospital visits."""
    subject, people = people_in(columns["person_id"], "person_id")
    at_baseline = "age" not in columns and "baseline_age" in columns
    lived, capped = seconds_lived(columns, "baseline_age" if at_baseline else "age", notation)
    known = lived != NULL
    if "date" not in columns and 2 * known.sum() < len(lived) - columns["age"].null_count - 1:
        raise InputError("column age: most of its values are not ages in years")
    is_dead, death_date = _read_deaths(columns["death_date"])
    death_age = seconds_lived(columns, "death_age", notation)[0]
    is_dead |= death_age != NULL
    if "date" in columns:
        dates = _dates(Columns(columns, death_date=death_date), notation)
        time, birth, death = dates["date"], dates.get("birth_date", np.full(len(subject), NULL)), dates["death_date"]
        rough = birth == NULL
        if "birth_year" in columns:
            birth = np.where(rough, times(as_text(columns["birth_year"]), "birth_year", notation, birth=True), birth)
        from_age = (birth == NULL) & known & (time != NULL)
        birth = np.where(from_age, time - lived, birth)
        rough = np.where(from_age & (capped | at_baseline), AT_LATEST, rough)
        facts = [births(subject, birth, rough=rough, stated=time)]
    else:
        time, death = (np.where(age != NULL, AGE_ZERO + age, NULL) for age in (lived, death_age))
        is_placeholder = pc.match_substring_regex(death_date.cast(pa.string()), "0001|1899|1900|9999")
        is_dead |= ~is_placeholder.fill_null(True).to_numpy(zero_copy_only=False)  # ages cannot place the date
        facts = [births(subject, np.where(known, AGE_ZERO, NULL))]
    facts.append(deaths(subject, death, is_dead))
    check_sex_codes(columns["sex"].unique().to_pylist())
    facts += [category(kind, subject, columns[kind], stated=time) for kind in DEMOGRAPHICS if kind in columns]
    if "visit_type" in columns:
        facts.append(_hospital_visits(columns, subject, time))
    return subject, time, join(facts, people)


def seconds_lived(columns: Columns, name: str, notation: Notation) -> tuple[np.ndarray, np.ndarray]:
    """A column of ages in seconds, and the marks of those that may be capped. `>89` is 90."""
    if name not in columns:
        return np.full(len(columns[name]), NULL), np.zeros(len(columns[name]), bool)
    found = numbers(columns[name], name, notation)
    age, capped = found.value, found.value >= OLDEST_EXACT_AGE
    if found.is_bound is not None and found.is_bound.any():
        text = as_text(columns[name])
        above, below = (
            pc.match_substring_regex(text, sign).fill_null(False).to_numpy(zero_copy_only=False)
            for sign in ("^>[^=]", "^[<≤]")
        )
        age = np.where(below, np.where(age > 1, np.nan, age / 2), age + above)  # of upper limits, only <1 says enough
        capped |= found.is_bound
    known = (age >= 0) & (age < 200)
    return np.where(known, np.round(np.where(known, age, 0) * SECONDS_A_YEAR).astype(np.int64), NULL), capped


def _read_deaths(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """A column of deaths may hold dates, or yes and no. Returns the marks of yes, and the cells that may be dates."""
    if column.null_count == len(column) or pa.types.is_temporal(column.type):
        return np.zeros(len(column), bool), column
    text = pc.utf8_lower(as_text(column))
    if pc.any(pc.is_in(text, pa.array(["2", "2.0"]))).as_py():
        raise InputError(
            "column death_date: 1 and 2 could each stand for a death; write dates or yes and no, or leave it out with "
            "--column death_date="
        )
    is_dead = pc.is_in(text, pa.array([*YES, "1", "1.0"])).to_numpy(zero_copy_only=False)
    return is_dead.copy(), pc.if_else(pc.match_substring_regex(text, "[1-9].*[0-9].*[0-9]"), as_text(column), None)


def check_sex_codes(cells: list[Any]) -> None:
    answers = {str(word(cell)).removesuffix(".0") for cell in cells}
    if "0" in answers and not any(spell_category("sex", answer) for answer in answers - {"1", "2"}):
        raise InputError(
            "column sex: 0 and 1 could stand for either sex; write F and M, or leave it out with --column sex="
        )


def _hospital_visits(columns: Columns, subject: np.ndarray, time: np.ndarray) -> Rows:
    """Each row whose `visit_type` is inpatient or emergency marks its own day."""
    found = rows(
        subject,
        time,
        lambda cell: Term(None, "visit", spell_category("visit", cell)),
        [columns["visit_type"]],
        value=0,
        visit=visit_ids(columns["visit_id"]),
    )
    return found._replace(records=found.records[found.marked(lambda term: term.code in ACUTE_VISITS)])


def _dates(columns: Columns, notation: Notation) -> dict[str, np.ndarray]:
    names = [name for name in ("date", "birth_date", "death_date") if name in columns]
    try:
        return {name: times(columns[name], name, notation, birth=name == "birth_date") for name in names}
    except UnknownDateOrder:  # a later column may show the order
        return {name: times(columns[name], name, notation, birth=name == "birth_date") for name in reversed(names)}
