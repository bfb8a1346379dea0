"""Encoded windows as a data set: as Arrow rows for any `Trainer`, or cut straight into batches."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ehrbert.features.encoded import EncodedWindows
from ehrbert.features.tokens import TOKEN_INPUTS
from ehrbert.timeline.arrays import expand

if TYPE_CHECKING:
    from datasets import Dataset

ROWS_AT_ONCE, TOKENS_AT_ONCE = 2048, 2 << 20


@dataclass
class WindowData:
    """Some windows, from which `EHRBertTrainer` cuts whole batches. `benchmarks/batches.py` times that beside Arrow.

    Args:
        encoded: All windows.
        rows: Those of this data set, in order. One may repeat.
        labels: [all windows, ...], or None.
    """

    encoded: EncodedWindows
    rows: np.ndarray
    labels: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, places: list[int]) -> dict[str, Tensor]:
        rows = self.rows[places]
        labels = {} if self.labels is None else {"labels": torch.from_numpy(self.labels[rows])}
        return self.encoded.batch(rows) | labels

    @property
    def lengths(self) -> np.ndarray:
        return self.encoded.sequences.lengths[self.rows]

    def arrow_batches(self) -> Iterator[pa.RecordBatch]:
        """A row for each of `rows`: the model's inputs without padding, their `length`, and any `labels`."""
        lengths = self.lengths
        rows_at_once = max(min(ROWS_AT_ONCE, TOKENS_AT_ONCE // int(lengths.max(initial=1))), 1)
        for start in range(0, len(self), rows_at_once):
            places = list(range(start, min(start + rows_at_once, len(self))))
            arrays = {name: tensor.numpy() for name, tensor in self.__getitems__(places).items()}
            filled = arrays.pop("attention_mask") > 0
            offsets = np.append(0, np.cumsum(filled.sum(1))).astype(np.int32)
            columns = self._cutoff_columns(places, arrays)
            for name, array in arrays.items():
                if name in TOKEN_INPUTS:
                    columns[name] = pa.ListArray.from_arrays(offsets, array[filled].astype(f"{array.dtype.kind}4"))
                else:
                    columns[name] = array if array.ndim == 1 else as_lists(array)
            yield pa.record_batch(columns | {"length": lengths[places].astype(np.int32)})

    def _cutoff_columns(self, places: list[int], arrays: dict[str, np.ndarray]) -> dict[str, pa.Array]:
        """Those of `arrays` that are padded in another way than the tokens. They are taken out of it."""
        return {}

    def to_dataset(self) -> "Dataset":
        """A `datasets.Dataset` in memory, which holds a repeated window once."""
        distinct, order = np.unique(self.rows, return_inverse=True)
        return arrow_dataset(replace(self, rows=distinct).arrow_batches()).select(order)


@dataclass(kw_only=True)
class CutoffData(WindowData):
    """Whole records, each with many cut-offs. `labels` are [cut-offs, horizons, targets].

    Args:
        bounds: [all windows + 1]: where each one's cut-offs start, and where the last one's stop.
        cutoffs: In years before their window's own.
    """

    labels: np.ndarray
    bounds: np.ndarray
    cutoffs: np.ndarray

    def __getitems__(self, places: list[int]) -> dict[str, Tensor]:
        rows, filled = self.rows[places], self._filled(places)
        own = expand(self.bounds[rows], self.bounds[rows + 1])[1]
        return self.encoded.batch(rows) | padded_cutoffs(filled, self.cutoffs[own], self.labels[own])

    @property
    def lengths(self) -> np.ndarray:
        return self.encoded.sequences.visit_costs[self.rows]

    def _filled(self, places: list[int]) -> np.ndarray:
        counts = self.bounds[self.rows[places] + 1] - self.bounds[self.rows[places]]
        return np.arange(counts.max()) < counts[:, None]

    def _cutoff_columns(self, places: list[int], arrays: dict[str, np.ndarray]) -> dict[str, pa.Array]:
        filled, columns = self._filled(places), {}
        for name in ("cutoffs", "labels"):
            values = arrays.pop(name)[filled]
            offsets = np.append(0, np.cumsum(filled.sum(1))) * values[0].size
            columns[name] = pa.ListArray.from_arrays(offsets.astype(np.int32), values.ravel())
        return columns


def padded_cutoffs(filled: np.ndarray, cutoffs: np.ndarray, labels: np.ndarray) -> dict[str, Tensor]:
    """A batch's `cutoffs` and `labels`, from those of its rows laid end to end. `filled` is [people, cut-offs]."""
    arrays = {
        "cutoffs": np.zeros(filled.shape, np.float32),
        "labels": np.full(filled.shape + labels.shape[1:], np.nan, np.float32),
    }
    arrays["cutoffs"][filled], arrays["labels"][filled] = cutoffs, labels
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


class NumpyRows:
    """A `datasets.Dataset` whose lists come as views of Arrow's memory. Its own rows make an object of each number."""

    def __init__(self, dataset: "Dataset") -> None:
        self.dataset = dataset.with_format("arrow")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, places: list[int]) -> list[dict[str, Any]]:
        table = self.dataset[places].combine_chunks()
        columns = [column.to_numpy() for column in table.columns]
        names = table.column_names
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def as_lists(table: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(table.ravel(), table.shape[1])


def arrow_dataset(
    batches: Iterator[pa.RecordBatch], classes: list[str] | None = None, path: Path | None = None
) -> "Dataset":
    """In memory, or mapped from a new file at `path`. `classes` name the numbers in the column `labels`."""
    from datasets import ClassLabel, Dataset, Features  # `ehrbert train` does without it

    first = next(batches)
    features = Features.from_arrow_schema(first.schema)
    if classes is not None:
        features["labels"] = ClassLabel(names=classes)
    schema = features.arrow_schema
    batches = (batch.cast(schema) for batch in chain([first], batches))
    if path is None:  # without a fingerprint, it would hash all the data
        return Dataset(pa.Table.from_batches(batches, schema), fingerprint=uuid.uuid4().hex)
    with pa.ipc.new_stream(str(path), schema) as file:
        for batch in batches:
            file.write_batch(batch)
    return Dataset.from_file(str(path))
