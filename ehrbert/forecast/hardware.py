"""Which fast paths the hardware at hand should take, in forecasts and in training."""

import os

import torch

MIN_WIDTH_FOR_CPU_BF16 = 128  # a narrower model spends more on casts than it saves on products


def fast_gpu() -> bool:
    """CUDA graphs in training and bf16 in forecasts, unless the user has turned them off."""
    return os.environ.get("EHRBERT_FAST_GPU") != "0"


def has_bf16(device: str, width: int) -> bool:
    """Whether bf16 is the quicker precision on this kind of device, for a model of this width."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    flags = torch.cpu.get_capabilities() if device == "cpu" else {}
    return width >= MIN_WIDTH_FOR_CPU_BF16 and flags.get("avx512_bf16", False)
