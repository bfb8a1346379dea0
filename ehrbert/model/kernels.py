"""Products, dropout and attention, arranged for a CPU. Each gives what torch's own gives, and on a GPU is torch's own.

Shapes: B people, A attention heads, Q queries, L keys, D units of a head.
"""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
MIN_ROWS_FOR_ONEDNN = 512
# On Hopper and later, SDPA tries cuDNN first, which builds a plan for each new shape. Our batches have hundreds.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The softmax of a row that does not fill whole vectors takes up to twice as long.
VECTOR_BYTES = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 32


def without_autocast(tensor: Tensor) -> Any:
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


def runs_eagerly_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling()


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In fp32 `F.linear` calls MKL, which uses half of an AMD core. A 1×1 convolution is the same product in oneDNN.

    `benchmarks/linear.py` times both. Training does without it: its backward pass is slow to set up for a shape.
    """
    is_plain = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and not torch.is_grad_enabled()
    if runs_eagerly_on_cpu(input) and is_plain and HAS_ONEDNN and input.shape[:-1].numel() >= MIN_ROWS_FOR_ONEDNN:
        row = input.reshape(1, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)
        # A stride across the single row changes nothing, and makes torch choose oneDNN on one thread too.
        output = F.conv2d(row, weight[..., None, None], bias, stride=(2, 1))
        return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)
    return F.linear(input, weight, bias)


def drop(input: Tensor, p: float) -> Tensor:
    """Zero a share `p`, and leave the scaling to the caller. Torch's random numbers would take a fifth of a step."""
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(input.numel() // 4 + 1).view(np.uint16)
    kept = torch.from_numpy((bits[: input.numel()] >= round(p * 2**16)).view(np.uint8))
    return input * kept.view(input.shape).to(input.dtype)


def dropout(input: Tensor, p: float) -> Tensor:
    if 0 < p < 1 and runs_eagerly_on_cpu(input):
        return drop(input, p) * (1 / (1 - p))
    return F.dropout(input, p)


def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
    """[B, A, Q, L]. `mask` [B, 1, 1, L] or [Q, L] marks the keys that may be seen."""
    scores = query * query.shape[-1] ** -0.5 @ key.mT
    if mask is not None:
        scores += torch.where(mask, 0, -torch.inf).to(scores.dtype)
    return scores.softmax(-1)


def fused_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """SDPA with its `options`, and without cuDNN."""
    with sdpa_kernel(WITHOUT_CUDNN) if query.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(query, key, value, **options)


def in_whole_vectors(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """With zeros after the last key, which the caller must hide."""
    spare = -key.shape[2] % (VECTOR_BYTES // key.element_size())
    return F.pad(key, (0, 0, 0, spare)), F.pad(value, (0, 0, 0, spare))


def causal_attention(query: Tensor, key: Tensor, value: Tensor, p: float) -> Tensor:
    """[B, A, L, D]. Padding comes last, where nothing sees it, so no mask is needed."""
    if runs_eagerly_on_cpu(query) and not p and not torch.is_grad_enabled() and not torch.jit.is_tracing():
        key, value = in_whole_vectors(key, value)
    return fused_attention(query, key, value, dropout_p=p, is_causal=True)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float) -> Tensor:
    """[B, A, Q, D]. On a CPU, SDPA has no fused kernel with dropout, and in bf16 its products are the slower ones."""
    if not runs_eagerly_on_cpu(query) or (not p and query.dtype != torch.bfloat16):
        return fused_attention(query, key, value, attn_mask=mask, dropout_p=p)
    mask = key.new_ones(1, 1, 1, key.shape[2], dtype=torch.bool) if mask is None else mask
    key, value = in_whole_vectors(key, value)
    weights = attention_weights(query, key, F.pad(mask, (0, key.shape[2] - mask.shape[-1])))
    return drop(weights, p) @ value * (1 / (1 - p)) if p else weights @ value
