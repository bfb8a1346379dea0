"""Milliseconds for one fp32 product in inference: `kernels.linear`, a 1×1 convolution, beside `F.linear`."""

import timeit
from functools import partial

import torch
from common import print_table
from torch.nn import functional as F

from ehrbert.model.kernels import linear

SHAPES = [(4000, 64, 192), (4000, 128, 64), (2000, 288, 864), (2000, 512, 288)]  # of both presets' layers


def compare_products(tokens: int, inputs: int, outputs: int) -> dict[str, object]:
    tensors = torch.randn(tokens, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    stock, own = (100 * min(timeit.repeat(partial(f, *tensors), number=10, repeat=9)) for f in (F.linear, linear))
    return {"Product": f"{tokens} × {inputs} × {outputs}", "F.linear": stock, "Ours": own, "Ratio": stock / own}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # as in inference, where each core takes batches of its own
    print_table("Milliseconds on one thread", (compare_products(*shape) for shape in SHAPES))
