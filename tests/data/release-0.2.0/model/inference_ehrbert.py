"""Run a model over encoded windows, in batches of like length."""

from typing import Any

import numpy as np
import torch

from .kernels_ehrbert import fast_gpu, has_bf16
from .processing_ehrbert import Encoded
from .records_ehrbert import chunks, reuse_freed_memory
from .threads_ehrbert import in_threads

# A batch should stay in a CPU's cache, and keep a GPU busy.
BATCH_CELLS = {"cpu": 3 << 20, "cuda": 256 << 20}


def cells_of(length: Any, config: Any) -> Any:
    """The numbers in one record's widest activations: its queries, keys and values, and its attention weights."""
    return length * (3 * config.hidden_size + config.num_attention_heads * length)


def run_model(model: Any, encoded: Encoded, rows: np.ndarray) -> np.ndarray:
    """Logits for some of the windows."""
    if not len(rows):
        return np.empty((0, encoded.evidence.shape[1]), dtype=np.float32)
    if model.training:
        model.eval()
    config, device = model.config, model.device
    in_bf16 = config.forecasts_in_bf16 and has_bf16(device.type, config.hidden_size)
    in_bf16 &= device.type == "cpu" or fast_gpu()
    order = np.argsort(encoded.sequences.lengths[rows], kind="stable")
    lengths = encoded.sequences.lengths[rows[order]].astype(np.int64)

    @torch.inference_mode()
    def run(part: slice) -> torch.Tensor:
        batch = encoded.batch(rows[order[part]])
        if device.type == "cuda" and fast_gpu():  # the next batch is cut while this one runs
            batch = {name: tensor.pin_memory().to(device, non_blocking=True) for name, tensor in batch.items()}
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
            return model(**{name: tensor.to(device) for name, tensor in batch.items()}).logits

    reuse_freed_memory()
    parts = chunks(cells_of(lengths, config), BATCH_CELLS.get(device.type, BATCH_CELLS["cpu"]))
    # Cores that each take a batch of their own never wait for each other.
    outputs = in_threads(run, parts) if device.type == "cpu" else map(run, parts)
    return torch.cat(list(outputs)).cpu().numpy()[np.argsort(order)]
