"""The model inputs of many windows, held compactly."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import BatchFeature

from ehrbert.features.tokens import Sequences
from ehrbert.timeline.arrays import ColumnBuffer

MOST_EXACT_WINDOWS = 500_000  # the summaries of more are held in half precision


@dataclass
class EncodedWindows:
    """Model inputs for many windows, from which batches are cut by slicing."""

    sequences: Sequences
    columns: dict[str, np.ndarray]  # each with one row a window
    evidence: np.ndarray  # [windows, targets, EVIDENCE]: what the width of an interval depends on

    def __len__(self) -> int:
        return len(self.evidence)

    @classmethod
    def join(cls, parts: Iterable[tuple[np.ndarray, "EncodedWindows"]], size: int) -> "EncodedWindows":
        """`size` windows, from parts that each come with their rows."""
        stream, offset, whole = ColumnBuffer(), 0, {}
        for rows, part in parts:
            own = part.sequences
            stream.add(token=own.token, value=own.value, day=own.day)
            arrays = {"start": own.start + offset, "stop": own.stop + offset, "cutoff": own.cutoff, "birth": own.birth}
            for name, array in (arrays | part.columns | {"evidence": part.evidence}).items():
                if name not in whole:
                    halved = name == "summaries" and size > MOST_EXACT_WINDOWS
                    whole[name] = np.empty((size, *array.shape[1:]), np.float16 if halved else array.dtype)
                whole[name][rows] = array
            offset += len(own.token)
        sequences = Sequences(**stream.columns(), **{name: whole.pop(name) for name in arrays})
        return cls(sequences, evidence=whole.pop("evidence"), columns=whole)

    def summaries(self, rows: Any) -> np.ndarray:
        return self.columns["summaries"][rows].astype(np.float32, copy=False)

    def batch(self, rows: np.ndarray) -> dict[str, torch.Tensor]:
        """The padded keywords of a model's `forward`, for the windows `rows`."""
        arrays = self.sequences.batch(rows)
        for name, column in self.columns.items():
            arrays[name] = self.summaries(rows) if name == "summaries" else column[rows]
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


class EHRBertBatch(BatchFeature):
    """The keywords of a model's `forward`. `person_ids` says whose each row is, and survives pickling."""

    person_ids: list[str]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
