"""Rows of a data set to a padded batch, with codes masked for pre-training."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ehrbert.features.tokens import FIRST_CODE, MASK, TOKEN_INPUTS
from ehrbert.model.objectives import IGNORED
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.timeline.records import DEMOGRAPHICS
from ehrbert.training.window_data import padded_cutoffs

HIDDEN, REPLACED = 0.8, 0.1  # of the masked codes; the rest stay as they are
FLOAT_INPUTS = ("values", "times", "summaries")
PERSON_INPUTS = (*(f"{name}_ids" for name in DEMOGRAPHICS), "summaries")


@dataclass
class EHRBertCollator:
    """Pads rows of `build_dataset` into the keywords of a model's `forward`. It holds no data.

    Args:
        processor: The one that made the rows.
        mlm: Mask codes, and make those the `labels`, for `EHRBertForMaskedLM`.
        mlm_probability: The share of codes to mask. Of those, 80% are hidden, 10% replaced and 10% kept.
        seed: With one, a batch always gets the same masks, so that evaluations compare and a resumed run repeats.
        only_masked: Add `places`, so that the model computes logits for the masked tokens alone, which is quicker.
        extra_columns: More columns to pass on, for a head of your own.
    """

    processor: EHRBertProcessor
    mlm: bool = False
    mlm_probability: float = 0.15
    seed: int | None = None
    only_masked: bool = False
    extra_columns: Sequence[str] = ()

    def __call__(self, examples: Sequence[Mapping[str, Any]] | Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`examples` are rows, or a batch that is padded already. Inputs come as [people, tokens] or [people, ...]."""
        batch = dict(examples) if isinstance(examples, Mapping) else self._pad(examples)
        return self._mask(batch) if self.mlm else batch

    def _pad(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        lengths = np.array([len(row["input_ids"]) for row in rows])
        filled = np.arange(lengths.max()) < lengths[:, None]
        arrays = {"attention_mask": filled.astype(np.int64)}
        for name in filter(rows[0].__contains__, (*TOKEN_INPUTS, *PERSON_INPUTS)):
            dtype = np.float32 if name in FLOAT_INPUTS else np.int64
            if name in TOKEN_INPUTS:
                arrays[name] = np.zeros(filled.shape, dtype)
                arrays[name][filled] = np.concatenate([np.asarray(row[name]) for row in rows])
            else:
                arrays[name] = np.array([np.asarray(row[name], dtype) for row in rows])
        columns = {name: name for name in self.extra_columns}
        several = {}
        if not self.mlm and "cutoffs" in rows[0]:  # their labels come as one list
            counts = np.array([len(row["cutoffs"]) for row in rows])
            cutoffs, labels = (
                np.concatenate([np.asarray(row[name], np.float32) for row in rows]) for name in ("cutoffs", "labels")
            )
            labels = labels.reshape(len(cutoffs), -1, len(self.processor.targets))
            several = padded_cutoffs(np.arange(counts.max()) < counts[:, None], cutoffs, labels)
        elif not self.mlm and (named := [name for name in ("labels", "label") if name in rows[0]]):
            columns["labels"] = named[0]
        for name, column in columns.items():
            values = np.array([np.asarray(row[column]) for row in rows])
            arrays[name] = values.astype(np.int64 if values.dtype.kind in "biu" else np.float32)  # None becomes NaN
        return {name: torch.from_numpy(array) for name, array in arrays.items()} | several

    def _mask(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        tokens, generator = batch["input_ids"], None
        if self.seed is not None:  # training draws new batches each epoch, and so new masks
            content = tokens.numpy().tobytes() + batch["age_ids"][:, 0].numpy().tobytes()
            generator = torch.Generator().manual_seed(zlib.crc32(content, self.seed))
        chosen, action = torch.rand(2, *tokens.shape, generator=generator)
        masked = (chosen < self.mlm_probability) & (tokens >= FIRST_CODE)
        other = torch.randint(FIRST_CODE, len(self.processor.tokenizer), tokens.shape, generator=generator)
        corrupted = torch.where(action < HIDDEN, MASK, torch.where(action < HIDDEN + REPLACED, other, tokens))
        batch.pop("summaries", None)
        if self.only_masked:
            most = max(int(masked.sum(1).max()), 1)
            batch["places"] = masked.argsort(dim=1, descending=True, stable=True)[:, :most]
        return batch | {
            "input_ids": torch.where(masked, corrupted, tokens),
            "values": batch["values"] * ~masked,  # the number would give its decile away
            "labels": torch.where(masked, tokens, IGNORED),
        }
