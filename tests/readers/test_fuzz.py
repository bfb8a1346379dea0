"""Whatever a file holds, a reader gives events and a full account of the rows, or one clear line."""

import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from random import Random

import duckdb
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ehrbert.errors import EHRBertError
from ehrbert.readers import read
from tests.readers import test_fhir, test_meds, test_synthea, test_table
from tests.readers.samples import frame, omop_tables, write_tables

ODD = ["", " ", "0", "-1", "1e999", "inf", "1e+05", "9" * 30, "1,234", "<5", "120/80", "2020", "0000-00-00"]
ODD += ["9999-12-31", "01/02/2020", "2020-01-01T25:61", "2020-01-01T10:00:00+01:00", "0x10", "OMOP/x", '"', "\n"]
ODD += ["=1+1", "<script>", "'; drop table", "٣", "²"]
CELLS = st.sampled_from(ODD) | st.text(max_size=8)
EDITS = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99), CELLS), min_size=1, max_size=6)
JSON = st.recursive(
    CELLS | st.none() | st.booleans() | st.integers(),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["coding", "code", "reference", "value", "url"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def edited(tables, edits):
    tables = {name: table.astype("string") for name, table in tables.items()}
    for which, row, column, cell in edits:
        table = list(tables.values())[which % len(tables)]
        table.iloc[row % len(table), column % table.shape[1]] = cell
    return tables


def check(source, sizes=()):
    try:
        found = read(source)
        assert list(found.hierarchy.columns) == ["code", "concept_id", "parent", "kind"]
    except EHRBertError as error:
        assert "\n" not in str(error)
        return
    events = found.events()
    assert (events.numeric_value.notna() == (events.kind == "measurement")).all()
    assert (events.time.notna() | events.kind.isin(["sex", "race", "ethnicity", "death"])).all()
    assert events.code.notna().all() and events.subject_id.isin(found.people.subject_id).all()
    totals = found.audit.groupby("table").rows.sum()
    assert {name: totals[name] for name in sizes} == dict(sizes) and found.summary()


@settings(max_examples=40)
@given(st.sampled_from(["omop", "synthea"]), EDITS)
def test_folders(kind, edits):
    tables = omop_tables() if kind == "omop" else {name: frame(text) for name, text in test_synthea.NEW.items()}
    sizes = {name: len(table) for name, table in tables.items() if not name.startswith("concept")}
    with tempfile.TemporaryDirectory() as folder:
        check(write_tables(Path(folder), edited(tables, edits), lineterminator="\r\n"), sizes)


@settings(max_examples=60)
@given(st.sampled_from([test_table.LONG, test_table.WIDE, test_meds.EVENTS]), EDITS)
def test_single_tables(text, edits):
    (table,) = edited({"table": frame(text)}, edits).values()
    check(table, {"DataFrame": len(table)})


def write_database(path, tables):
    if path.suffix == ".duckdb":
        with duckdb.connect(path) as connection:
            for name, table in tables.items():
                connection.from_df(table).create(name)
    else:
        with closing(sqlite3.connect(path)) as connection:
            for name, table in tables.items():
                table.to_sql(name, connection, index=False)
    return path


@settings(max_examples=12)
@given(st.sampled_from([".duckdb", ".sqlite"]), EDITS)
def test_databases(suffix, edits):
    sizes = {name: len(table) for name, table in omop_tables().items() if not name.startswith("concept")}
    with tempfile.TemporaryDirectory() as folder:
        check(write_database(Path(folder, f"cdm{suffix}"), edited(omop_tables(), edits)), sizes)


@given(st.sampled_from([test_table.LONG, test_table.WIDE]), EDITS)
def test_workbooks(text, edits):
    (table,) = edited({"table": frame(text)}, edits).values()
    with tempfile.TemporaryDirectory() as folder:
        table.replace(r"[\x00-\x1f]", "", regex=True).to_excel(Path(folder, "table.xlsx"), index=False)
        check(Path(folder, "table.xlsx"))


@given(EDITS)
def test_meds_folders(edits):
    texts = {
        "data/0": test_meds.EVENTS,
        "metadata/codes": "code,description,parent_codes\nLAB//7//UNK,Seven,LOINC/2085-9",
        "metadata/subject_splits": "subject_id,split\n1,train\n2,test",
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, table in edited({name: frame(text) for name, text in texts.items()}, edits).items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            table.to_parquet(Path(folder, f"{name}.parquet"))
        check(folder, {"data": len(frame(test_meds.EVENTS))})


@pytest.fixture(scope="module")
def sound_files(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("sound"), frame(test_table.LONG)
    for suffix in (".csv", ".csv.gz", ".csv.bz2"):
        table.to_csv(folder / f"table{suffix}", index=False)
    table.to_parquet(folder / "table.parquet")
    table.to_excel(folder / "table.xlsx", index=False)
    for name in ("all.ndjson", "all.ndjson.gz"):
        test_fhir.ndjson(folder, test_fhir.resources(), name)
    (folder / "bundle.json").write_text(json.dumps(test_fhir.bundle(test_fhir.resources())))
    for suffix in (".duckdb", ".sqlite"):
        write_database(folder / f"cdm{suffix}", omop_tables())
    return sorted(folder.iterdir())


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@settings(max_examples=150)
@given(st.integers(0, 9), st.integers(0, 2**32), st.sampled_from(["cut", "insert", "overwrite"]), st.binary(max_size=6))
def test_damaged_bytes(sound_files, which, seed, damage, new):
    content = sound_files[which].read_bytes()
    start = Random(seed).randrange(len(content))
    end = {"cut": len(content), "insert": start, "overwrite": start + len(new)}[damage]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, sound_files[which].name).write_bytes(content[:start] + new + content[end:])
        check(Path(folder, sound_files[which].name))


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), JSON), min_size=3, max_size=10))
def test_fhir_resources(edits):
    items = test_fhir.resources()
    for which, key, value in edits:
        item = items[which % len(items)]
        item[list(item)[key % len(item)]] = value
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bundle.json").write_text(json.dumps(test_fhir.bundle(items)))
        check(folder)


def test_columns_of_unexpected_types():
    for column in ("person_id", "date", "code", "value", "sex", "unit"):
        for cell in (True, 1.5, b"\xff", [1], {"a": 1}, pd.Timestamp("2020-01-01"), pd.Timedelta(1), None):
            check(frame(test_table.LONG).assign(**{column: [cell] * 6}), {"DataFrame": 6})
