"""Gather rows that arrive in any order into groups of whole people, in memory or in one spill file."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ehrbert.errors import InputError
from ehrbert.events.rows import RECORD, Rows, Term
from ehrbert.timeline.arrays import reuse_freed_memory

BUCKETS = 4096
SHARD_ROWS = 1_000_000
MAX_PERSON_ROWS = 20_000_000
MAX_TERMS = 2_000_000
MAX_WORKERS = 4  # each holds about 200 bytes for every row of a shard


def by_bucket(records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The records in the order of a hash of their subject, and where each bucket starts."""
    bucket = (records["subject"].view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(52)).astype(np.uint16)
    starts = np.concatenate([[0], np.cumsum(np.bincount(bucket, minlength=BUCKETS))])
    return records.take(np.argsort(bucket, kind="stable")), starts


def read_ahead[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Make the next item in another thread while this one is used."""
    source = iter(items)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, source, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, source, None)
            yield item


class LocalStage:
    """Batches, each in the order of its buckets. With a `workdir`, they go to a file there."""

    def __init__(self, batches: Iterable[Rows], workdir: Path | None) -> None:
        reuse_freed_memory()
        self._spill = workdir / "rows.bin" if workdir else None
        self._held: list[np.ndarray] = []
        self._sizes = np.zeros(BUCKETS, np.int64)
        numbers: dict[Term, int] = {}
        added, people = list[Future[np.ndarray]](), [pa.array([], pa.string())]
        with ThreadPoolExecutor(1) as pool:  # a batch is put away while the next is made
            for batch in batches:
                renumbered = np.array([numbers.setdefault(term, len(numbers)) for term in batch.terms], np.int64)
                if len(numbers) > MAX_TERMS:
                    raise InputError(f"has over {MAX_TERMS:,} distinct codes; is the column of codes free text?")
                if added:
                    added[-1].result()
                added.append(pool.submit(self._add, batch.records, renumbered))
                if batch.people is not None:
                    people.append(batch.people)
                    if sum(map(len, people)) > 4 * len(people[0]) + SHARD_ROWS:
                        people = [pa.concat_arrays(people).unique()]
        self.terms = list(numbers)
        self.people = pa.concat_arrays(people).unique()
        self._starts = np.array([one.result() for one in added], np.int64).reshape(-1, BUCKETS + 1)

    def _add(self, records: np.ndarray, renumbered: np.ndarray) -> np.ndarray:
        """Keep a batch, and return where its buckets start: in the batch if it is held, else in the file."""
        records["term"] = renumbered.take(records["term"])
        records, starts = by_bucket(records)
        self._sizes += np.diff(starts)
        if self._sizes.max() > MAX_PERSON_ROWS + 2 * self._sizes.mean():
            raise InputError(f"has over {MAX_PERSON_ROWS:,} rows of one person, or without a person id")
        if self._spill is None:
            self._held.append(records)
            return starts
        with self._spill.open("ab") as file:
            written = file.tell() // RECORD.itemsize
            file.write(records.view(np.uint8).data)
        return starts + written

    def map(self, work: Callable[[int, np.ndarray], Any]) -> list[Any]:
        before = np.concatenate([[0], np.cumsum(self._sizes)])
        shards = max(1, -(-before[-1] // SHARD_ROWS))
        edges = np.unique([0, *np.searchsorted(before, np.arange(1, shards) * before[-1] / shards), BUCKETS])
        with ThreadPoolExecutor(min(pa.cpu_count(), MAX_WORKERS)) as pool:
            return list(pool.map(lambda i: work(i, self._records(edges[i], edges[i + 1])), range(len(edges) - 1)))

    def _records(self, first: int, last: int) -> np.ndarray:
        spans = self._starts[:, [first, last]] * RECORD.itemsize
        content = np.empty(np.diff(spans).sum(), np.uint8)  # NumPy copies bytes faster than records
        pieces = np.split(content, np.cumsum(np.diff(spans))[:-1])
        for piece, (start, end), records in zip(pieces, spans, self._held, strict=False):
            piece[:] = records.view(np.uint8)[start:end]
        if self._spill and len(content):
            with self._spill.open("rb") as file:
                for piece, (start, _) in zip(pieces, spans, strict=True):
                    file.seek(start)
                    file.readinto(piece.data)
        return content.view(RECORD)

    def close(self) -> None:
        self._held.clear()
        if self._spill:
            self._spill.unlink(missing_ok=True)
