"""Reshape a padded batch for the hardware: to few shapes, and on a CPU into parts that fit its cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ehrbert.features.tokens import TOKEN_INPUTS
from ehrbert.forecast.inference import cells_of
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.model.objectives import IGNORED, Objective

Batch = dict[str, Tensor]
PART_CELLS = 6 << 20


def token_columns(batch: Batch, objective: Objective) -> list[str]:
    return [name for name in batch if name in TOKEN_INPUTS or (name == "labels" and objective.per_token)]


def split_by_length(batch: Batch, config: EHRBertConfig, objective: Objective) -> Iterator[Batch]:
    """Parts of like length, each without the padding that it does not need. This bounds a step's memory."""
    people, width = batch["input_ids"].shape
    if "attention_mask" not in batch or people * cells_of(width, config) <= PART_CELLS:
        yield batch
        return
    lengths, order = (batch["attention_mask"] * torch.arange(1, width + 1)).amax(1).sort(descending=True, stable=True)
    start = 0
    while start < people:
        length = max(int(lengths[start]), 1)
        parts_left = -(-(people - start) * cells_of(length, config) // PART_CELLS)
        rows = order[start : start + max((people - start) // parts_left, 1)]
        part = {name: column[rows] for name, column in batch.items()}
        part |= {name: part[name][:, :length] for name in token_columns(batch, objective)}
        if "places" in part:  # those in the padding only fill the row, and now point at [CLS]
            part["places"] = part["places"] * (part["places"] < length)
        yield part
        start += len(rows)


def bucket(length: int) -> int:
    """Even sizes up to 32, and then eight sizes to each doubling: 48 sizes up to 512."""
    step = max(2, 2 ** ((length - 1).bit_length() - 4))
    return -(-length // step) * step


@dataclass
class FixedShapes:
    """A collator whose batches are padded to few shapes, since each needs its own CUDA graph or oneDNN kernels."""

    collator: Callable[[Any], Batch]
    objective: Objective

    def __call__(self, examples: Any) -> Batch:
        batch = dict(self.collator(examples))
        batch.setdefault("attention_mask", torch.ones_like(batch["input_ids"]))
        length = bucket(batch["input_ids"].shape[1])
        spare = length - batch["input_ids"].shape[1]
        for name in token_columns(batch, self.objective):
            batch[name] = F.pad(batch[name], (0, spare), value=IGNORED if name == "labels" else 0)
        if "places" in batch:  # the added ones point at [CLS], which has no label
            places = batch["places"].shape[1]
            batch["places"] = F.pad(batch["places"], (0, bucket(places) - places))
        return batch
