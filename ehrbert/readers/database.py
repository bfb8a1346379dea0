"""OMOP in a database: connecting, finding its tables, and narrowing them to a cohort."""

import importlib
import re
import sqlite3
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import ibis
import pyarrow as pa
import sqlglot

from ehrbert.errors import EHRBertError
from ehrbert.readers import spark, vocabulary
from ehrbert.readers.address import Address
from ehrbert.readers.exports import omop
from ehrbert.readers.extract import Extract
from ehrbert.readers.files import header_key
from ehrbert.readers.options import Options
from ehrbert.readers.queries import MAX_LISTED, DatabaseTable


class DuckDBFile:
    """The three calls needed of an Ibis backend. Ibis 12's own for DuckDB uses methods that DuckDB 2 has dropped."""

    def __init__(self, path: str) -> None:
        config: dict = {"autoinstall_known_extensions": False, "temp_directory": ""}
        self._connection = duckdb.connect(path, read_only=True, config=config)
        self._connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        self._name, self._schema = self._connection.execute("SELECT current_database(), current_schema()").fetchall()[0]

    def list_tables(self, database: str | None) -> list[str]:
        query = "SELECT table_name FROM information_schema.tables WHERE lower(table_schema) = lower(?)"
        return [name for (name,) in self._connection.execute(query, [database or self._schema]).fetchall()]

    def table(self, name: str, database: str | None) -> Any:
        path = sqlglot.table(name, database or self._schema, self._name, quoted=True).sql("duckdb")
        schema = self._connection.sql(f"FROM {path} LIMIT 0").to_arrow_table().schema
        return ibis.table(ibis.Schema.from_pyarrow(schema), name, catalog=self._name, database=database or self._schema)

    def to_pyarrow_batches(self, expression: Any, chunk_size: int) -> Iterable[pa.RecordBatch]:
        return self._connection.sql(str(ibis.to_sql(expression, dialect="duckdb"))).to_arrow_reader(chunk_size)


def connect(address: Address) -> Any:
    """A connection that cannot write, where the engine has such a mode. Its queries are all SELECTs."""
    if address.engine == "duckdb":
        return DuckDBFile(address.url)
    if address.engine == "sqlite":
        uri = f"{Path(address.url).resolve().as_uri()}?mode=ro"
        file = sqlite3.connect(uri, uri=True, check_same_thread=False)
        file.execute("PRAGMA temp_store = MEMORY")  # a view that sorts would spill to the system's folder
        return ibis.sqlite.from_connection(file)
    if address.engine == "postgres":
        connection = importlib.import_module("psycopg").connect(address.url, autocommit=True)
        connection.execute("SET default_transaction_read_only = on")
        return ibis.postgres.from_connection(connection)
    return ibis.connect(address.url)


def _tables(connection: Any, address: Address, schema: str | None, wanted: Collection[str]) -> dict[str, DatabaseTable]:
    names = {header_key(name): name for name in connection.list_tables(database=schema)}
    return {
        key: DatabaseTable(
            f"{address.name}, table {name}", connection.table(name, database=schema), address, connection
        )
        for key, name in names.items()
        if key in wanted
    }


def from_database(
    source: Any, options: Options, workdir: Path | None, people: Collection[str] | None = None
) -> tuple[str, Extract]:
    """`source` is a file, a URL or a SparkSession. The queries may leave out all but the ids in `people`."""
    address = Address.parse(source)
    if options.format not in (None, "omop"):
        raise EHRBertError(f"{address.name}: only OMOP is read from a database")
    if address.engine != "spark":
        with address.explaining():
            return address.name, _extract(connect(address), address, options, people)[0]

    with address.explaining(), ExitStack() as on_failure:
        given = spark.running_session(address.url) if address.url else source
        session = given or on_failure.enter_context(spark.new_session(address.url, workdir))
        connection = ibis.pyspark.from_connection(session)
        (extract, tables), queries = _extract(connection, address, options, people), {}
        for name, columns in omop.columns_to_read(address.name, tables).items():
            tables[name].count_skipped(columns)
            extract.count_skipped(name, tables[name])
            queries[name] = " UNION ALL ".join(map(connection.compile, tables[name].expressions(columns)))
        extract.stage = partial(
            spark.SparkStage, session, queries, options.habits(), partial(address.explaining, rows=True)
        )
        if not given:  # its scratch files go with `workdir`, so it cannot be kept for later
            extract.close = on_failure.pop_all().close
    return address.name, extract


def _extract(
    connection: Any, address: Address, options: Options, people: Collection[str] | None
) -> tuple[Extract, dict[str, Any]]:
    tables, notes = _omop_tables(connection, address, options), []
    person = tables["person"]
    # Each list of ids costs a pass over every table, which a cohort of most people would not repay.
    if (
        people
        and "person_id" in person.columns
        and (len(people) <= MAX_LISTED or 2 * len(people) < person.count(person.table))
    ):
        are_numbers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", one) for one in people)
        wanted = {"person_id": [int(one) for one in people] if are_numbers else list(people)}
        tables |= {name: table.where(wanted) for name, table in tables.items() if "person_id" in table.columns}
        if not any(map(person.count, tables["person"].expressions(["person_id"]))):
            raise EHRBertError(f"{address.name}: holds none of the people of the index file")
        notes.append("Only the people of the index file were read.")
    extract = omop.from_tables(address.name, tables, options)
    extract.notes += notes
    return extract, tables


def _omop_tables(connection: Any, address: Address, options: Options) -> dict[str, Any]:
    tables = _tables(connection, address, options.schema, omop.TABLES)
    if "person" not in tables:
        where = f"the schema {options.schema}" if options.schema else "its default schema"
        raise EHRBertError(f"{address.name}: has no person table in {where}; name the right one with --schema")
    if options.vocabulary is None or Path(options.vocabulary).is_dir():
        return {**tables, **omop.vocabulary_folder(options.vocabulary)}
    concepts = _tables(connection, address, str(options.vocabulary), vocabulary.TABLES)
    if "concept" not in concepts:
        raise EHRBertError(f"--vocabulary {options.vocabulary}: is neither a folder nor a schema with a concept table")
    return tables | concepts
