"""Every reader, on a small input and a large one, against only loading the same files with pandas.

`read` also maps codes, converts units, checks, sorts and writes the events. Imports are left out of both.
"""

import json
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
from common import WORK, print_table, simulated
from reader_inputs import Writer

from ehrbert.readers import read

SMALL = 50  # people


def each(pattern: str, load: Callable[[Path], Any]) -> Callable[[Path], Any]:
    return lambda folder: [load(path) for path in folder.glob(pattern)]


def load_duckdb(path: Path) -> list[pd.DataFrame]:
    with duckdb.connect(path, read_only=True) as connection:
        return [connection.table(name).df() for (name,) in connection.sql("SHOW TABLES").fetchall()]


def load_sqlite(path: Path) -> list[pd.DataFrame]:
    with closing(sqlite3.connect(path)) as connection:
        names = connection.execute("SELECT name FROM sqlite_master").fetchall()
        return [pd.read_sql(f"SELECT * FROM {name}", connection) for (name,) in names]


def load_bundles(folder: Path) -> pd.DataFrame:
    bundles = (json.loads(path.read_bytes()) for path in folder.iterdir())
    return pd.DataFrame([entry["resource"] for bundle in bundles for entry in bundle["entry"]])


# Name: the method of `Writer`, the file's suffix, the people in the large input, and how pandas loads it.
FORMATS = {
    "OMOP, CSV": ("omop_csv", "", 10_000, each("*", pd.read_csv)),
    "OMOP, csv.gz": ("omop_gzip", "", 10_000, each("*", pd.read_csv)),
    "OMOP, Parquet": ("omop_parquet", "", 10_000, each("*", pd.read_parquet)),
    "OMOP, DuckDB": ("omop_duckdb", ".duckdb", 10_000, load_duckdb),
    "OMOP, SQLite": ("omop_sqlite", ".sqlite", 10_000, load_sqlite),
    "MEDS": ("meds", "", 10_000, each("data/*", pd.read_parquet)),
    "FHIR, NDJSON": ("fhir_ndjson", "", 2_000, each("*", partial(pd.read_json, lines=True))),
    "FHIR, bundles": ("fhir_bundles", "", 2_000, load_bundles),
    "Synthea CSV": ("synthea", "", 10_000, each("*", pd.read_csv)),
    "Long table, CSV": ("long_csv", ".csv", 10_000, pd.read_csv),
    "Wide table, CSV": ("wide_csv", ".csv", 10_000, pd.read_csv),
    "Long table, xlsx": ("long_xlsx", ".xlsx", 400, partial(pd.read_excel, engine="calamine")),
    "Long table, DataFrame": ("long_parquet", ".parquet", 10_000, None),
}


@cache
def writer(people: int) -> Writer:
    return Writer(simulated(people, seed=2))


def written(method: str, suffix: str, people: int) -> Path:
    path = WORK / "readers" / f"{method}-{people}{suffix}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            getattr(writer(people), method)(Path(folder, path.name))
            Path(folder, path.name).rename(path)
    return path


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def time_reading(source: Path | pd.DataFrame) -> tuple[float, int]:
    """The seconds, and the rows. A wide table's cells, which the audit counts too, are not rows."""
    with tempfile.TemporaryDirectory(dir=WORK) as workdir:
        seconds, found = timed(lambda: read(source, workdir=Path(workdir)))
    return seconds, found.audit.rows[~found.audit.table.str.contains(": ")].sum()


def time_formats() -> Iterator[dict[str, object]]:
    for name, (method, suffix, people, load) in FORMATS.items():
        paths = [written(method, suffix, size) for size in (SMALL, people)]
        small, large = paths if load else map(pd.read_parquet, paths)
        time_reading(small)  # for its imports
        (small_seconds, small_rows), (seconds, rows) = time_reading(small), time_reading(large)
        loading = timed(partial(load, large))[0] if load else None
        yield (
            {
                "Source": name,
                "Small: rows": f"{small_rows:,}",
                "Milliseconds": f"{small_seconds * 1000:,.0f}",
                "Large: rows": f"{rows:,}",
                "Seconds": seconds,
                "Rows a second": f"{round(rows / seconds, -3):,.0f}",
                "Times as fast as loading with pandas": loading / seconds if loading else "",
            }
        )


if __name__ == "__main__":
    print_table("Reading and cleaning each format", time_formats())
