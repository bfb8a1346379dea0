"""OMOP in a database. Ibis compiles one expression for each engine, and only needed columns and rows come back."""

import dataclasses
import importlib
import itertools
import re
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import duckdb
import ibis
import pyarrow as pa
import sqlglot

from ehrbert.errors import EHRBertError
from ehrbert.events.parsing import BOUND_SIGNS, Columns
from ehrbert.readers import spark, vocabulary
from ehrbert.readers.exports import omop
from ehrbert.readers.extract import Extract
from ehrbert.readers.files import coalesced, header_key, without_values
from ehrbert.readers.options import Options

ENGINES = {
    "duckdb": "duckdb",
    "sqlite": "sqlite",
    "postgres": "postgres",
    "postgresql": "postgres",
    "bigquery": "bigquery",
    "spark": "spark",
    "pyspark": "spark",
    "sc": "spark",
}
MAX_LISTED = 10_000  # values in one IN (...)
MAX_RESULT_ROWS = {"bigquery": 20_000_000}  # it refuses a result of over about 10 GB. The other engines stream theirs


@dataclasses.dataclass(frozen=True)
class Address:
    """A database's file or URL. `name` is the part that is safe to print."""

    engine: str
    name: str
    url: str = dataclasses.field(default="", repr=False)
    secrets: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    @classmethod
    def parse(cls, source: Any) -> "Address":
        if isinstance(source, Path):
            if not source.is_file():
                raise EHRBertError(f"{source}: no such file")
            with source.open("rb") as file:
                return cls("sqlite" if file.read(6) == b"SQLite" else "duckdb", str(source), str(source))
        if not isinstance(source, str):
            return cls("spark", "the Spark session")
        scheme, _, rest = source.partition("://")
        scheme = scheme.lower().removeprefix("jdbc:").partition("+")[0]
        if scheme not in ENGINES:
            raise EHRBertError(f"{scheme}:// is not supported; a URL starts with one of {', '.join(ENGINES)}")
        if ENGINES[scheme] in ("duckdb", "sqlite"):
            # sqlite:///a.db is /a.db to Ibis, and a.db to SQLAlchemy.
            return cls.parse(Path(rest) if Path(rest).exists() else Path(rest.removeprefix("/")))
        login, _, place = rest.rpartition("@")
        if re.search(r"[@/?#\s]", login):
            raise EHRBertError(
                f"{scheme}:// URL: write @ / ? # and spaces in a name or password as %40 %2F %3F %23 %20"
            )
        settings = re.findall(r"(?i)(?:password|pwd|token|secret|key)[\w.]*=([^&;]+)", place)
        secrets = [
            spelt for secret in (login.partition(":")[2], *settings) for spelt in (secret, unquote(secret)) if spelt
        ]
        return cls(ENGINES[scheme], f"{scheme}://{re.split('[?;&#]', place)[0]}", f"{scheme}://{rest}", tuple(secrets))

    @contextmanager
    def explaining(self, *, rows: bool = False) -> Iterator[None]:
        """Each driver has its own errors. Some quote the URL, and while `rows` are read, some quote a value."""
        try:
            yield
        except (EHRBertError, MemoryError):
            raise
        except ImportError:
            raise EHRBertError(
                f"{self.name}: its driver is missing; run pip install 'ehrbert[{self.engine}]'"
            ) from None
        except Exception as error:
            cause = str(error).strip() or type(error).__name__
            for secret in sorted(self.secrets, key=len, reverse=True):
                cause = cause.replace(secret, "***")
            cause = cause.splitlines()[0]
            raise EHRBertError(f"{self.name}: {(without_values(cause) if rows else cause)[:300]}") from None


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


@dataclasses.dataclass
class DatabaseTable:
    name: str
    table: Any  # an Ibis table
    address: Address
    connection: Any
    allowed: Mapping[str, Collection[Any]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._headers = {header_key(column): column for column in self.table.columns}
        self.columns = list(self._headers)
        self.skipped: Counter[str] = Counter()

    def where(self, allowed: Mapping[str, Collection[Any]]) -> "DatabaseTable":
        """The same table, with only the rows whose columns hold allowed values."""
        return dataclasses.replace(self, allowed=allowed)

    def _column(self, name: str) -> Any:
        return self.table[self._headers[name]]

    def expressions(self, columns: Collection[str]) -> Iterator[Any]:
        """The queries whose rows, together, are the ones needed."""
        picked = {}
        for name in (name for name in self.columns if name in columns):
            # SQLite's declared types promise nothing, and not every decimal type fits Arrow's.
            as_text = self.address.engine == "sqlite" or self._column(name).type().is_decimal()
            picked[name] = self._column(name).cast("string") if as_text else self._column(name)
        for table in self._allowed_rows():
            table = table.filter(self._has_value()) if self._needs_value(picked) else table
            yield from (part.select(**picked) for part in self._in_parts(table))

    def _allowed_rows(self) -> Iterator[Any]:
        """The table under `allowed`, in as many pieces as the longest list of values needs."""
        if not self.allowed:
            yield self.table
            return
        longest = max(self.allowed, key=lambda name: len(self.allowed[name]))
        conditions = [self._among(name, list(values)) for name, values in self.allowed.items() if name != longest]
        values = list(self.allowed[longest])
        for start in range(0, len(values), MAX_LISTED):
            yield self.table.filter(*conditions, self._among(longest, values[start : start + MAX_LISTED]))

    def _in_parts(self, table: Any) -> list[Any]:
        """People's rows, in results that the engine will give. The remainder of a person's id names their part."""
        most = MAX_RESULT_ROWS.get(self.address.engine)
        if most is None or "person_id" not in self.columns or (parts := -(-self.count(table) // most)) < 2:
            return [table]
        parts = next(odd for odd in itertools.count(parts) if odd % 2 and odd % 5)  # ids often go up in tens
        remainder = self._column("person_id").try_cast("int64").fill_null(0).abs() % parts
        return [table.filter(remainder == part) for part in range(parts)]

    def count(self, table: Any) -> int:
        """The rows of an expression over this table."""
        (counted,) = self._fetch(table.aggregate(total=ibis._.count()))
        return int(counted["total"][0].as_py())

    def _among(self, name: str, values: list[Any]) -> Any:
        column = self._column(name)
        if isinstance(values[0], str):
            return column.cast("string").isin(values)
        if column.type().is_string():
            return column.isin([f"{value}{tail}" for value in values for tail in ("", ".0")])
        return column.isin([int(value) for value in values])

    @staticmethod
    def _needs_value(columns: Collection[str]) -> bool:
        """A measurement says nothing without one. An observation's concept may be the finding itself."""
        return "measurement_concept_id" in columns

    def _has_value(self) -> Any:
        """A number, a coded answer, or a bound such as >14, which may stand in the source value alone."""
        found = self._column("value_as_number").notnull()
        if "value_as_concept_id" in self.columns:
            found |= ~self._column("value_as_concept_id").cast("string").fill_null("").isin(["", "0", "0.0"])
        if "value_source_value" not in self.columns:
            return found
        sign = self._column("value_source_value").cast("string").fill_null("").substr(0, 1)
        return found | sign.isin(list(BOUND_SIGNS)).fill_null(False)

    def count_skipped(self, columns: Collection[str]) -> None:
        """Rows without a value are counted in the engine and stay there."""
        if self._needs_value(columns):
            empty = sum(self.count(table.filter(~self._has_value())) for table in self._allowed_rows())
            self.skipped = Counter({"no numeric value": empty})

    def batches(self, columns: Collection[str]) -> Iterator[Columns]:
        self.count_skipped(columns)
        for expression in self.expressions(columns):
            yield from self._fetch(expression)

    def _fetch(self, expression: Any) -> Iterator[Columns]:
        with self.address.explaining(rows=True):
            if self.address.engine == "spark":  # Ibis would take the rows through pandas, and ids through floats
                yield from coalesced(
                    self.connection._session.sql(self.connection.compile(expression)).toArrow().to_batches()
                )
            elif self.address.engine == "sqlite":  # and here pandas would take most of the time
                yield from coalesced(_sqlite_batches(self.connection, expression))
            else:
                yield from coalesced(self.connection.to_pyarrow_batches(expression, chunk_size=50_000))


def _sqlite_batches(connection: Any, expression: Any) -> Iterator[pa.RecordBatch]:
    cursor, row = connection.raw_sql(connection.compile(expression)), pa.struct(expression.schema().to_pyarrow())
    while rows := cursor.fetchmany(20_000):
        yield pa.RecordBatch.from_struct_array(pa.array(rows, row))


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
