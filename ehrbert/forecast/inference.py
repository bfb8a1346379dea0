"""Run a model over encoded windows, in batches of like length."""

from typing import Any, Protocol

import numpy as np
import torch

from ehrbert.errors import CheckpointError
from ehrbert.features.encoded import EncodedWindows
from ehrbert.forecast.hardware import fast_gpu, has_bf16
from ehrbert.model.base import EHRBertPreTrainedModel
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.storage.files import WEIGHTS
from ehrbert.timeline.arrays import chunks, reuse_freed_memory
from ehrbert.timeline.threads import in_threads

# A batch should stay in a CPU's cache, and keep a GPU busy.
BATCH_CELLS = {"cpu": 3 << 20, "cuda": 256 << 20}


class Regressor(Protocol):
    """A network whose `logits` are [people, targets]: the forecasting model, or a recurrent baseline."""

    config: EHRBertConfig
    training: bool

    @property
    def device(self) -> torch.device: ...

    def eval(self) -> Any: ...

    def __call__(self, **inputs: torch.Tensor) -> Any: ...


def cells_of(length: Any, config: EHRBertConfig) -> Any:
    """The numbers in one record's widest activations: its queries, keys and values, and its attention weights."""
    if config.positions == "visits":  # only the embeddings are of tokens, and no attention weights are kept
        return length * config.hidden_size // 2
    return length * (3 * config.hidden_size + config.num_attention_heads * length)


def run_model(model: Regressor, encoded: EncodedWindows, rows: np.ndarray) -> np.ndarray:
    """Logits [rows, targets] for some of the windows."""
    if not len(rows):
        return np.empty((0, encoded.evidence.shape[1]), dtype=np.float32)
    if model.training:
        model.eval()
    config, device = model.config, model.device
    in_bf16 = config.forecasts_in_bf16 and has_bf16(device.type, config.hidden_size)
    in_bf16 &= device.type == "cpu" or fast_gpu()
    sequences = encoded.sequences
    lengths = (sequences.visit_costs if config.positions == "visits" else sequences.lengths)[rows].astype(np.int64)
    order = np.argsort(lengths, kind="stable")

    @torch.inference_mode()
    def run(part: slice) -> torch.Tensor:
        batch = encoded.batch(rows[order[part]])
        if device.type == "cuda" and fast_gpu():  # the next batch is cut while this one runs
            batch = {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in batch.items()}
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
            return model(**{name: tensor.to(device) for name, tensor in batch.items()})[0]

    reuse_freed_memory()
    parts = chunks(cells_of(lengths[order], config), BATCH_CELLS.get(device.type, BATCH_CELLS["cpu"]))
    # Cores that each take a batch of their own never wait for each other.
    outputs = in_threads(run, parts) if device.type == "cpu" else map(run, parts)
    return torch.cat(list(outputs)).cpu().numpy()[np.argsort(order)]


def check_can_forecast(model: EHRBertPreTrainedModel) -> None:
    """The forecasting head must be there, trained, and with this processor."""
    model.checked_processor()
    # By name, since a checkpoint's own pipeline and model are loaded as separate packages.
    is_forecaster = any(base.__name__ == "EHRBertForMultiTargetRegression" for base in type(model).__mro__)
    if not is_forecaster or (model.missing_weights and model.is_as_loaded):
        raise CheckpointError(
            f"{model.name_or_path}/{WEIGHTS}: holds no forecasting head; fine-tune it with `ehrbert train --init`"
        )
