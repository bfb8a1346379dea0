"""A table in a database. Ibis compiles one expression for each engine, and only needed columns and rows come back."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import ibis
import pyarrow as pa

from ehrbert.events.parsing import BOUND_SIGNS, Columns
from ehrbert.readers.address import Address
from ehrbert.readers.files import coalesced, header_key

MAX_LISTED = 10_000  # values in one IN (...)
MAX_RESULT_ROWS = {"bigquery": 20_000_000}  # it refuses a result of over about 10 GB. The other engines stream theirs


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
