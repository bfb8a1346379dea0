"""Ids and codes that look like formulas, markup or SQL stay text, from a database to every file that is written."""

import sqlite3
from contextlib import closing

import pandas as pd

import ehrbert
from ehrbert.readers import read

TEXTS = ["=1+1", "<script>alert(1)</script>", "'; drop table person; --"]


def test_from_a_database_to_the_audit_the_forecasts_and_the_page(run, tmp_path):
    tables = {
        "person": pd.DataFrame({"person_id": TEXTS, "year_of_birth": 1990, "gender_concept_id": 8532}),
        "measurement": pd.DataFrame(
            [
                (person, f"{year}-01-05", concept, 120)
                for person in TEXTS
                for year in range(2014, 2020)
                for concept in (3004249, 1, 2, 3)
            ],
            columns=["person_id", "measurement_date", "measurement_concept_id", "value_as_number"],
        ),
        "condition_occurrence": pd.DataFrame(
            {"person_id": TEXTS[1], "condition_concept_id": [4, 5, 6], "condition_start_date": "2018-01-05"}
        ),
        "concept": pd.DataFrame(
            {"concept_id": range(1, 7), "domain_id": ["Measurement"] * 3 + ["Condition"] * 3, "concept_class_id": ""}
            | {"vocabulary_id": TEXTS * 2, "concept_code": [*"abcdef"], "concept_name": [f"{x} sbp" for x in TEXTS] * 2}
        ),
        "concept_relationship": pd.DataFrame({"concept_id_1": [4, 5], "concept_id_2": 6, "relationship_id": "Is a"}),
    }
    with closing(sqlite3.connect(tmp_path / "site.db")) as connection:
        for name, table in tables.items():
            table.to_sql(name, connection, index=False)
    ehrbert.prepare(tmp_path / "site.db", tmp_path / "prepared")
    prepared = read(tmp_path / "prepared")
    assert sorted(prepared.people.person_id) == sorted(TEXTS)
    assert set(prepared.hierarchy.parent) == {f"{TEXTS[2]}/f"} and len(prepared.hierarchy) == 2  # found by SQL

    audit = pd.read_csv(tmp_path / "prepared" / "target_audit.csv")
    assert {"'=1+1/a", f"{TEXTS[1]}/b", f"{TEXTS[2]}/c"} < set(audit.code) and "'=1+1 sbp" in set(audit.description)

    ehrbert.predict(run / "model", tmp_path / "prepared", out=tmp_path / "forecasts.csv")
    assert set(pd.read_csv(tmp_path / "forecasts.csv").person_id) == {"'=1+1", *TEXTS[1:]}

    ehrbert.explain(run / "model", tmp_path / "prepared", person=TEXTS[1], out=tmp_path / "person.html")
    page = (tmp_path / "person.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;alert(1)" in page and "<script>alert" not in page
