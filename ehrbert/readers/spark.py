"""Parse, gather and clean OMOP rows on Spark's executors, which write the shards themselves.

The driver sees only the distinct terms, the people's ids and the counts.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import numpy as np
import pandas as pd
import pyarrow as pa

from ehrbert.errors import InputError
from ehrbert.events.parsing import Notation
from ehrbert.events.rows import RECORD, Term
from ehrbert.output import scratch_folder
from ehrbert.readers.files import coalesced
from ehrbert.readers.omop_rows import LAYOUTS
from ehrbert.readers.staging import BUCKETS, SHARD_ROWS, by_bucket

# A piece is the packed records of one shard, or a pickled message from an executor to the driver.
_PIECES = "shard long, content binary"
_MESSAGE = -1


def running_session(url: str) -> Any:
    from pyspark.sql import SparkSession

    return None if url.startswith("sc://") else SparkSession.getActiveSession()


@contextmanager
def new_session(url: str, workdir: Path | None) -> Iterator[Any]:
    """A session for spark://host:port, sc://host or pyspark://?setting=value."""
    from pyspark.sql import SparkSession

    if url.startswith("sc://"):
        with SparkSession.builder.remote(url).create() as session:
            yield session
        return
    master, _, query = url.partition("?")
    settings = {"spark.app.name": "ehrbert", "spark.ui.enabled": "false", "spark.log.level": "ERROR"}
    if master.startswith("spark://"):
        settings["spark.master"] = master
    # Shuffle files hold patient data, and Spark would put them in the system's temporary folder.
    with scratch_folder(workdir or Path.cwd()) as scratch:
        settings |= {"spark.local.dir": str(scratch.resolve()), **dict(parse_qsl(query))}
        if settings.get("spark.master", "").startswith("local"):
            os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        with SparkSession.builder.config(map=settings).getOrCreate() as session:
            yield session


class SparkStage:
    def __init__(
        self,
        session: Any,
        queries: dict[str, str],
        notation: Notation,
        explaining: Callable[[], AbstractContextManager],
    ) -> None:
        self._explaining = explaining
        with explaining():
            frames = {table: session.sql(query) for table, query in queries.items()}
            shards = min(BUCKETS, 1 + sum(frame.count() for frame in frames.values()) // SHARD_ROWS)
            pieces = [frame.mapInArrow(_converter(table, notation, shards), _PIECES) for table, frame in frames.items()]
            self._pieces = reduce(lambda first, second: first.union(second), pieces).persist()
            messages = _unpickled(self._pieces.where(f"shard = {_MESSAGE}"))
        for message in messages:
            if isinstance(message, InputError):
                self.close()
                raise message
        terms = {key: term for found, _ in messages for key, term in found.items()}
        self.terms: list[Term] = list(terms.values())
        self.people = pa.chunked_array([ids for _, ids in messages if ids is not None], pa.string()).unique()
        self._keys = np.array(list(terms), np.int64)

    def map(self, work: Callable[[int, np.ndarray], Any]) -> list[Any]:
        keys = self._keys

        def run(pieces: pa.Table) -> pa.Table:
            records = np.frombuffer(bytearray().join(pieces["content"].to_pylist()), RECORD)
            records["term"] = pd.Index(keys).get_indexer(records["term"])
            shard = pieces["shard"][0].as_py()
            return pa.Table.from_batches([_piece(shard, pickle.dumps(work(shard, records)))])

        with self._explaining():
            return _unpickled(self._pieces.where(f"shard != {_MESSAGE}").groupBy("shard").applyInArrow(run, _PIECES))

    def close(self) -> None:
        self._pieces.unpersist()


def _unpickled(pieces: Any) -> list[Any]:
    return [pickle.loads(row.content) for row in sorted(pieces.collect(), key=lambda row: row.shard)]


def _piece(shard: int, content: bytes) -> pa.RecordBatch:
    return pa.record_batch({"shard": [shard], "content": [content]})


def _converter(
    table: str, notation: Notation, shards: int
) -> Callable[[Iterator[pa.RecordBatch]], Iterator[pa.RecordBatch]]:
    def convert(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for columns in coalesced(batches):
            try:
                found = LAYOUTS[table].convert(columns, notation)
            except InputError as error:
                yield _piece(_MESSAGE, pickle.dumps(InputError(f"table {table}: {error}")))
                continue
            # Executors cannot agree on numbers for the terms, but they all get the same hash.
            keys = [int.from_bytes(hashlib.sha256(repr(term).encode()).digest()[:7]) for term in found.terms]
            yield _piece(_MESSAGE, pickle.dumps((dict(zip(keys, found.terms, strict=True)), found.people)))
            found.records["term"] = np.array(keys, np.int64)[found.records["term"]]
            records, starts = by_bucket(found.records)
            for shard, part in enumerate(np.split(records, starts[np.arange(1, shards) * BUCKETS // shards])):
                if len(part):
                    yield _piece(shard, part.tobytes())

    return convert
