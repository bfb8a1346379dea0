"""Batches, cut by slicing from windows that were encoded once. A data set row is only a window's number and length."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from ehrbert.model.processing_ehrbert import Encoded
from ehrbert.model.tokens_ehrbert import FIRST_CODE, MASK

BATCHES_SORTED_TOGETHER = 300
MASKED_SHARE = 0.15
HIDDEN, REPLACED = 0.8, 0.1  # of the masked codes; the rest stay as they are


def window_dataset(encoded: Encoded, rows: np.ndarray, *, training: bool) -> Dataset:
    """Rows for evaluation are put in order of length, which saves padding."""
    if not training:
        rows = rows[np.argsort(encoded.sequences.lengths[rows], kind="stable")]
    return Dataset.from_dict({"row": rows, "length": encoded.sequences.lengths[rows]})


@dataclass
class LengthSampler:
    """Batches of windows of like length, in random order. The order depends on the seed and the epoch alone."""

    lengths: np.ndarray
    batch_size: int
    seed: int
    epoch: Callable[[], int]  # since `set_epoch` does not reach the sampler of a resumed run on several ranks

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch()])
        order, rest = np.split(rng.permutation(len(self)), [len(self) - len(self) % self.batch_size])
        pool = np.arange(len(order)) // (BATCHES_SORTED_TOGETHER * self.batch_size)
        batches = order[np.lexsort((self.lengths[order], pool))].reshape(-1, self.batch_size)
        return iter(np.append(rng.permutation(batches), rest).tolist())


@dataclass
class RegressionCollator:
    encoded: Encoded
    labels: np.ndarray

    def __call__(self, examples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        rows = np.array([example["row"] for example in examples])
        return self.encoded.batch(rows) | {"labels": torch.from_numpy(self.labels[rows])}


@dataclass
class MaskingCollator:
    encoded: Encoded
    vocab_size: int

    def __call__(self, examples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        rows = np.array([example["row"] for example in examples])
        batch = self.encoded.batch(rows)
        batch.pop("summaries", None)
        # Training draws new batches each epoch, and so new masks. Evaluation and a resumed run repeat theirs.
        generator = torch.Generator().manual_seed(zlib.crc32(rows.tobytes()))
        tokens = batch["input_ids"]
        chosen, action = torch.rand(2, *tokens.shape, generator=generator)
        masked = (chosen < MASKED_SHARE) & (tokens >= FIRST_CODE)
        other = torch.randint(FIRST_CODE, self.vocab_size, tokens.shape, generator=generator)
        corrupted = torch.where(action < HIDDEN, MASK, torch.where(action < HIDDEN + REPLACED, other, tokens))
        most = max(int(masked.sum(1).max()), 1)
        places = masked.argsort(dim=1, descending=True, stable=True)[:, :most]
        return batch | {
            "places": places,
            "input_ids": torch.where(masked, corrupted, tokens),
            "values": batch["values"] * ~masked,  # the number would give its decile away
            "labels": torch.where(masked, tokens, -100),
        }
