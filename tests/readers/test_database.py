import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import duckdb
import ibis
import pandas as pd
import pyarrow as pa
import pytest
import sqlglot

from ehrbert.errors import EHRBertError
from ehrbert.readers import read
from ehrbert.readers.address import Address
from ehrbert.readers.database import connect
from ehrbert.readers.exports.omop import TABLES
from ehrbert.readers.folders import find_tables
from ehrbert.readers.omop_rows import LAYOUTS
from ehrbert.readers.queries import DatabaseTable
from tests.readers.samples import BIG_ID, assert_same, omop_tables

PASSWORD = "hunter2-secret"


def typed_tables():
    tables = omop_tables()
    for table in tables.values():
        for name in table.columns[table.columns.str.endswith("_date")]:
            table[name] = pd.to_datetime(table[name]).dt.date
    return tables


def assert_as_from_files(found):
    expected = read(omop_tables())
    assert_same(found, expected)
    for name in ("audit", "codes", "hierarchy"):
        pd.testing.assert_frame_equal(getattr(found, name), getattr(expected, name))


def test_duckdb_file_with_a_vocabulary_schema(tmp_path):
    path = tmp_path / "site.duckdb"
    with duckdb.connect(path) as connection:
        connection.execute("CREATE SCHEMA cdm; CREATE SCHEMA vocab")
        for name, table in typed_tables().items():
            connection.from_df(table).create(f"{'vocab' if name.startswith('concept') else 'cdm'}.{name.upper()}")
    before = path.read_bytes()
    assert_as_from_files(read(f"duckdb://{path}", schema="cdm", vocabulary="vocab"))
    with pytest.raises(EHRBertError, match=r"no person table .* --schema"):
        read(path)
    with pytest.raises(EHRBertError, match="no person table"):
        read(path, schema="cdm'; drop table cdm.person; --")
    assert path.read_bytes() == before


@pytest.mark.parametrize("dates", ["text", "seconds"])
def test_sqlite_file(tmp_path, dates):
    with closing(sqlite3.connect(tmp_path / "cdm.db")) as connection:
        for name, table in omop_tables().items():
            for column in table.columns[table.columns.str.endswith("_date") & (dates == "seconds")]:
                table[column] = (pd.to_datetime(table[column]) - pd.Timestamp(0)).dt.total_seconds()
            table.to_sql(name, connection, index=False)
    assert_as_from_files(read(tmp_path / "cdm.db"))


@pytest.fixture(scope="module")
def postgres():
    """The address of a new server on loopback, with the sample in the schema cdm."""
    psycopg = pytest.importorskip("psycopg")
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        pytest.skip("PostgreSQL is not installed")
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL, timeout=120)

        run("initdb", "-U", "reader", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--no-sync")
        run("pg_ctl", "start", "-w", "-l", "log", "-o", f"-p {port} -h 127.0.0.1 -k '' -F")
        try:
            url = f"postgresql://reader:{PASSWORD}@127.0.0.1:{port}/postgres"
            with psycopg.connect(url) as connection:
                connection.execute("CREATE SCHEMA cdm")
                for name, table in omop_tables().items():
                    types = {"Int64": "bigint", "Float64": "numeric"}
                    columns = [
                        f"{column} {'date' if column.endswith('_date') else types.get(str(kind), 'varchar(50)')}"
                        for column, kind in table.dtypes.items()
                    ]
                    connection.execute(f"CREATE TABLE cdm.{name} ({', '.join(columns)})")
                    with connection.cursor().copy(f"COPY cdm.{name} FROM STDIN CSV") as copy:
                        copy.write(table.to_csv(index=False, header=False))
            yield url
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


def test_postgres_gives_the_same_events_and_never_shows_the_password(postgres, caplog):
    caplog.set_level("INFO", "ehrbert")
    found = read(postgres, schema="cdm")
    assert_as_from_files(found)
    assert "127.0.0.1" in caplog.text and PASSWORD not in caplog.text + found.summary() + found.name


@pytest.mark.parametrize("name", ["omop_synthea27nj", "omop_all_of_us"])
def test_postgres_with_the_column_types_of_the_cdm(postgres, public_data, name):
    import psycopg

    types = dict.fromkeys(("domain_id", "vocabulary_id", "concept_class_id", "relationship_id"), "text")
    types |= {"_datetime": "timestamp", "_date": "date", "_id": "bigint", "_number": "numeric", "_of_birth": "integer"}
    with psycopg.connect(postgres) as connection:
        connection.execute(f"CREATE SCHEMA {name}")
        for table, (path,) in find_tables(public_data / name, TABLES).items():
            if text := path.read_text(encoding="utf-8").strip():
                columns = [
                    f"{column} {next((types[end] for end in types if column.endswith(end)), 'text')}"
                    for column in text.splitlines()[0].split(",")
                ]
                connection.execute(f"CREATE TABLE {name}.{table} ({', '.join(columns)})")
                with connection.cursor().copy(f"COPY {name}.{table} FROM STDIN CSV HEADER") as copy:
                    copy.write(text)
    found, expected = read(postgres, schema=name), read(public_data / name)
    assert_same(found, expected)
    pd.testing.assert_frame_equal(found.hierarchy, expected.hierarchy)


def test_postgres_connection_cannot_write(postgres):
    with closing(connect(Address.parse(postgres)).con) as connection, pytest.raises(Exception, match="read-only"):
        connection.execute("DELETE FROM cdm.person")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda url: url.replace(PASSWORD, PASSWORD + "x"),
        lambda url: url.replace(PASSWORD, PASSWORD + "%zz"),
        lambda url: url.replace(PASSWORD, f"a@{PASSWORD}/b"),
        lambda url: url.replace(f":{PASSWORD}", "") + f"?password={PASSWORD}&nonsense=1",
        lambda url: url.replace("postgresql", "oracle"),
        lambda url: url.replace("://", ":/"),
    ],
)
def test_errors_never_show_the_password(postgres, spoil):
    with pytest.raises(EHRBertError) as caught:
        read(spoil(postgres))
    assert "hunter2" not in str(caught.value) and "\n" not in str(caught.value) and caught.value.__cause__ is None


def test_bigquery_sql_compiles_and_parses(monkeypatch):
    """BigQuery itself is out of the tests' reach. It is said to hold 50 million rows in each table."""
    address, queries = Address.parse("bigquery://project/dataset"), []

    def fetch(table, expression):
        queries.append(sqlglot.parse_one(ibis.to_sql(expression, dialect="bigquery"), dialect="bigquery"))
        return [{"total": pa.array([50_000_000])}]

    monkeypatch.setattr(DatabaseTable, "_fetch", fetch)
    for name, frame in typed_tables().items():
        schema = ibis.Schema.from_pyarrow(pa.Schema.from_pandas(frame))
        table = DatabaseTable(name, ibis.table(schema, name=name), address, None)
        if name == "concept":
            table = table.where({"concept_id": range(3), "vocabulary_id": ["it's"]})
        queries.clear()
        list(table.batches(LAYOUTS[name].columns if name in LAYOUTS else table.columns))
        assert all(query.key == "select" and query.find(sqlglot.exp.Table).name == name for query in queries)
        results = [query for query in queries if not query.find(sqlglot.exp.Count)]
        assert len(results) == (3 if name in LAYOUTS else 1)
        assert bool(results[0].find(sqlglot.exp.Where)) == (name in (*LAYOUTS, "concept"))


def assert_only_the_cohort_is_read(source, monkeypatch, **options):
    monkeypatch.setattr("ehrbert.readers.queries.MAX_LISTED", 1)
    found, expected = read(source, people=["-2", str(BIG_ID), "404"], **options), read(omop_tables()).events()
    assert found.people["subject_id"].tolist() == [-2, BIG_ID]
    pd.testing.assert_frame_equal(found.events(), expected[expected["subject_id"] != 6].reset_index(drop=True))
    assert found.audit.query("table == 'condition_occurrence'")["rows"].sum() == 1


def test_a_cohort_narrows_the_queries_and_a_large_result_comes_in_parts(tmp_path, monkeypatch):
    with duckdb.connect(path := tmp_path / "site.duckdb") as connection:
        for name, table in typed_tables().items():
            connection.from_df(table).create(name)
    with monkeypatch.context() as patch:
        patch.setattr("ehrbert.readers.queries.MAX_RESULT_ROWS", {"duckdb": 2})
        assert_as_from_files(read(path))
    with pytest.raises(EHRBertError, match="holds none of the people"):
        read(path, people=["x'); drop table person; --"])
    assert_only_the_cohort_is_read(path, monkeypatch)


def test_postgres_reads_a_cohort(postgres, monkeypatch):
    assert_only_the_cohort_is_read(postgres, monkeypatch, schema="cdm")


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    sql = pytest.importorskip("pyspark.sql")
    if not shutil.which("java"):
        pytest.skip("Java is not installed")
    folder = tmp_path_factory.mktemp("spark")
    settings = {"spark.master": "local[1]", "spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "2"}
    settings |= {"spark.local.dir": str(folder), "spark.sql.warehouse.dir": str(folder / "warehouse")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        with sql.SparkSession.builder.config(map=settings).getOrCreate() as session:
            session.sql("CREATE DATABASE cdm")
            for name, table in typed_tables().items():
                table.to_parquet(folder / f"{name}.parquet")
                session.catalog.createTable(f"cdm.{name}", str(folder / f"{name}.parquet"), "parquet")
            yield session


@pytest.mark.filterwarnings("ignore")  # PySpark's own, about pandas
def test_spark_cleans_and_writes_on_its_executors(spark, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # only this process is patched, and the executors are others
        patch.setattr("ehrbert.readers.assembly.clean", None)
        patch.setattr("ehrbert.readers.spark.SHARD_ROWS", 5)
        found = read("pyspark://", schema="cdm", workdir=tmp_path)
    assert len(found.parts) > 1 and all(part.is_relative_to(tmp_path) for part in found.parts)
    found.parts = sorted(found.shards(), key=lambda shard: shard["subject_id"][0].as_py())
    assert_as_from_files(found)


@pytest.mark.filterwarnings("ignore")
def test_spark_reads_a_cohort(spark, monkeypatch):
    assert_only_the_cohort_is_read(spark, monkeypatch, schema="cdm")


@pytest.mark.filterwarnings("ignore")
def test_spark_session_with_views_and_a_bad_column(spark):
    spark.sql("SELECT * FROM cdm.person").createOrReplaceTempView("person")
    spark.sql("SELECT 6 person_id, 1 drug_concept_id, 'soon' drug_exposure_start_date").createOrReplaceTempView(
        "drug_exposure"
    )
    with pytest.raises(EHRBertError, match="table drug_exposure: column drug_exposure_start_date: most of its values"):
        read(spark)
