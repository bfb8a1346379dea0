"""Operations on sorted columns of numbers."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np


def run_starts(*columns: np.ndarray) -> np.ndarray:
    """True for each row that differs from the one before it in any column."""
    starts = np.ones(len(columns[0]), dtype=bool)
    starts[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return starts


def runs(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value and the length of each run. A person's rows mostly lie together, so a run is looked up only once."""
    starts = np.flatnonzero(run_starts(column))
    return column[starts], np.diff(starts, append=len(column))


def first_of_run(starts: np.ndarray) -> np.ndarray:
    """For each row, the index of the row that began its run."""
    return np.maximum.accumulate(np.where(starts, np.arange(len(starts)), 0))


def means_by_key(key: np.ndarray, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each distinct key, in rising order: its first row, and the mean of its values."""
    order = np.argsort(key, kind="stable")
    starts = np.flatnonzero(run_starts(key[order]))
    return order[starts], np.add.reduceat(value[order], starts, dtype=np.float64) / np.diff(starts, append=len(order))


def expand(start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lay the slices `start[i]:stop[i]` end to end. Returns each element's slice number and its index."""
    sizes = stop - start
    owner = np.repeat(np.arange(len(sizes)), sizes)
    return owner, np.arange(len(owner)) + np.repeat(start - np.cumsum(sizes) + sizes, sizes)


def chunks(costs: np.ndarray, budget: int) -> Iterator[slice]:
    """Consecutive slices whose costs add up to about `budget`."""
    edges = [*np.flatnonzero(run_starts(np.cumsum(costs) // budget)), len(costs)]
    return map(slice, edges[:-1], edges[1:])


def reuse_freed_memory() -> None:
    """Once glibc has freed a block this large, it keeps smaller ones for reuse, and the system need not zero them."""
    np.empty(31 << 20, dtype=np.uint8)


class ColumnBuffer:
    """Named columns of numbers that grow at their ends. Joining a list of arrays would hold everything twice."""

    def __init__(self) -> None:
        self.buffers: dict[tuple[str, np.dtype], bytearray] = defaultdict(bytearray)

    def add(self, **columns: np.ndarray) -> None:
        for name, column in columns.items():
            self.buffers[name, column.dtype] += np.ascontiguousarray(column).data

    def columns(self) -> dict[str, Any]:
        return {name: np.frombuffer(buffer, dtype) for (name, dtype), buffer in self.buffers.items()}
