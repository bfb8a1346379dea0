"""Small records, written as rows, for tests of windows and tokens."""

import numpy as np
import pandas as pd
import pyarrow as pa

from ehrbert.timeline.records import Records

SBP = {"name": "sbp", "code": "LOINC/8480-6"}


def records_of(rows, birth=-10_000):
    """Rows are (person, day, code, value) and optionally a visit id. A code with a value is a measurement."""
    table = pd.DataFrame([(*row, None)[:5] for row in rows], columns=["subject_id", "day", "code", "value", "visit_id"])
    table["kind"] = np.where(table["value"].isna(), "condition", "measurement")
    births = pd.DataFrame(
        {"subject_id": table["subject_id"].unique(), "day": birth, "code": "MEDS_BIRTH", "kind": "birth"}
    )
    table = pd.concat([table, births], ignore_index=True)
    table = table.assign(
        time=pd.to_datetime(table["day"], unit="D"),
        numeric_value=table["value"].astype(float),
        visit_id=table["visit_id"].astype("Int64"),
        unit="",
    )
    return Records.from_events(pa.Table.from_pandas(table))


def cohort_table(people, seed=0, years=10):
    """A plain table in which blood pressure follows a personal level, and a diagnosis says that it will rise."""
    rng = np.random.default_rng(seed)
    person = np.arange(people).repeat(years)
    year = np.tile(np.arange(years), people)
    level, rises = rng.normal(125, 14, people), rng.random(people) < 0.4
    common = pd.DataFrame(
        {
            "person_id": [f"p{number}" for number in person],
            "birth_date": (pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.integers(9000, size=people), "D"))[person],
            "date": pd.Timestamp("2005-01-01") + pd.to_timedelta(year * 365 + rng.integers(200, size=len(year)), "D"),
            "sex": rng.choice(["F", "M"], people)[person],
            "race": rng.choice(["white", "black"], people)[person],
        }
    )
    sbp = level[person] + 15 * rises[person] * (year > 6) + rng.normal(0, 6, len(year))
    parts = [
        common.assign(code="sbp", value=sbp.round()),
        common.assign(code="dbp", value=(0.6 * sbp + rng.normal(0, 4, len(year))).round()),
        common[rises[person] & (year == 2)].assign(code="early sign"),
        common[rng.random(len(year)) < 0.2].assign(code="RxNorm/161"),
    ]
    return pd.concat(parts, ignore_index=True)
