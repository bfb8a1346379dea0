"""A step's forward and backward passes as one CUDA graph, since launching kernels is most of a small model's step."""

from typing import Any

import torch
from torch import Tensor

from ehrbert.training.shapes import Batch

MIN_EXAMPLES_TO_COMPILE = 2_000_000  # compiling takes up to a minute, and saves about 40 µs an example
WARM_UP_PASSES = 2


class GraphedSteps:
    """Adds each batch's gradient to one flat buffer, which the weights' `grad` view and one all-reduce sums.

    Without a GPU the same steps run with no graph, which is how they are tested there.
    """

    def __init__(self, model: torch.nn.Module, *, compiled: bool) -> None:
        self.model = model
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.total = torch.cat([torch.zeros_like(weight).flatten() for weight in self.weights.values()])
        parts = self.total.split([weight.numel() for weight in self.weights.values()])
        self.views = [(weight, part.view_as(weight)) for weight, part in zip(self.weights.values(), parts, strict=True)]
        self.loss = torch.compile(self._loss, dynamic=True) if compiled else self._loss
        self.graphs: dict[tuple, tuple[Any, Batch, Tensor]] = {}
        self.pool = torch.cuda.graph_pool_handle() if self.total.is_cuda else None

    def __call__(self, batch: Batch) -> Tensor:
        """The batch's loss, which the next call may overwrite."""
        if self.views[0][0].grad is None:  # the optimiser has stepped
            self.total.zero_()
            for weight, view in self.views:
                weight.grad = view
        if not self.total.is_cuda:
            return self._accumulate(batch, self.total)
        shape = tuple((name, *tensor.shape) for name, tensor in batch.items())
        if shape not in self.graphs:
            self.graphs[shape] = self._capture({name: tensor.clone() for name, tensor in batch.items()})
        graph, inputs, loss = self.graphs[shape]
        for name, tensor in batch.items():
            inputs[name].copy_(tensor, non_blocking=True)
        graph.replay()
        return loss

    def _loss(self, weights: dict[str, Tensor], batch: Batch) -> Tensor:
        return torch.func.functional_call(self.model, weights, (), batch).loss

    def _accumulate(self, batch: Batch, total: Tensor) -> Tensor:
        # New leaves: the weights' own are tied to the default stream and to the hooks of DistributedDataParallel.
        leaves = {name: weight.detach().requires_grad_() for name, weight in self.weights.items()}
        loss = self.loss(leaves, batch)
        total += torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(leaves.values()))])
        return loss.detach()

    def _capture(self, inputs: Batch) -> tuple[Any, Batch, Tensor]:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # libraries choose their kernels at the first call, which no graph may hold
            for _ in range(WARM_UP_PASSES):
                self._accumulate(inputs, torch.zeros_like(self.total))
        torch.cuda.current_stream().wait_stream(side)
        # The loader's thread goes on pinning memory meanwhile.
        with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
            loss = self._accumulate(inputs, self.total)
        return graph, inputs, loss
