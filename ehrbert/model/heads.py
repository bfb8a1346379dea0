"""The networks from a person's embedding to forecasts. Shapes: B people, H hidden units, S summaries, T targets."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ehrbert.errors import EHRBertError
from ehrbert.features.columns import NUM_OWN_COLUMNS
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.model.layers import Dropout, Linear

CURVE_SIZE, CURVE_MEMBERS = 32, 2


class ParallelLinear(nn.Module):
    """Independent linear layers as one batched product: [copies, B, in] to [copies, B, out]."""

    def __init__(self, copies: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(copies, in_features, out_features))
        self.bias = nn.Parameter(torch.empty(copies, 1, out_features))

    def forward(self, input: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, input.expand(len(self.weight), -1, -1), self.weight)


class EHRBertMultiTargetHead(nn.Module):
    """DeepMTR: three maxout layers that all targets share, then three layers for each target."""

    def __init__(self, config: EHRBertConfig, num_targets: int) -> None:
        super().__init__()
        size, self.pieces = config.head_size, config.maxout_pieces
        self.shared = nn.ModuleList(nn.Linear(n, size * self.pieces) for n in (config.hidden_size, size, size))
        self.specific = nn.ModuleList(ParallelLinear(num_targets, size, size) for _ in range(2))
        self.output = ParallelLinear(num_targets, size, 1)
        self.dropout = Dropout(config.head_dropout_prob)

    def forward(self, hidden: Tensor) -> Tensor:
        """[B, H] to [B, T]."""
        for layer in self.shared:
            hidden = self.dropout(F.leaky_relu(layer(hidden).unflatten(-1, (self.pieces, -1)).max(-2).values))
        for layer in self.specific:
            hidden = self.dropout(F.leaky_relu(layer(hidden)))
        return self.output(hidden).squeeze(-1).T


class EHRBertCurves(nn.Module):
    """Small networks that each read one target's own summaries, where a bend is not lost among hundreds of columns."""

    def __init__(self, num_targets: int) -> None:
        super().__init__()
        self.columns = nn.Buffer(torch.zeros(num_targets, NUM_OWN_COLUMNS, dtype=torch.long))
        shapes = ((NUM_OWN_COLUMNS, CURVE_SIZE), (CURVE_SIZE, CURVE_SIZE), (CURVE_SIZE, 1))
        self.layers: Any = nn.ModuleList(ParallelLinear(CURVE_MEMBERS * num_targets, *shape) for shape in shapes)

    def forward(self, scores: Tensor) -> Tensor:
        """[members, B, T], from standardised summaries [B, S]."""
        hidden = scores[:, self.columns.repeat(CURVE_MEMBERS, 1)].transpose(0, 1).to(self.layers[0].weight.dtype)
        for layer in self.layers[:-1]:
            hidden = layer(hidden).relu()
        return self.layers[-1](hidden).view(CURVE_MEMBERS, len(self.columns), -1).mT

    @torch.no_grad()
    def shrink(self, share: Tensor) -> None:
        """Keep `share` [T] of each target's curve."""
        for tensor in self.layers[-1].parameters():
            tensor.mul_(share.repeat(CURVE_MEMBERS)[:, None, None])


class EHRBertCorrectionHead(nn.Module):
    """A start from the summaries (a linear forecast and its curves), which several small networks each correct."""

    def __init__(self, config: EHRBertConfig, num_targets: int) -> None:
        super().__init__()
        members, size = config.head_members, config.head_size
        self.linear = nn.Linear(config.num_summaries, num_targets)
        self.curves = EHRBertCurves(num_targets)
        self.centre = nn.Buffer(torch.zeros(config.num_summaries))
        self.scale = nn.Buffer(torch.ones(config.num_summaries))
        self.from_summaries = Linear(config.num_summaries, members * size)
        self.from_tokens = nn.Linear(config.hidden_size, members * size, bias=False)
        self.hidden = ParallelLinear(members, size, size)
        self.output = ParallelLinear(members, size, num_targets)
        self.dropout = Dropout(config.head_dropout_prob)

    def forward(self, pooled: Tensor, summaries: Tensor | None) -> Tensor:
        """Each member's forecast: [members, B, T]."""
        if summaries is None:
            raise EHRBertError("this model needs `summaries`, which its processor gives")
        scores = self.dropout(self.standardise(summaries)).to(pooled.dtype)
        hidden = F.silu(self.from_summaries(scores) + self.from_tokens(pooled))
        hidden = F.silu(self.hidden(hidden.unflatten(1, self.hidden.weight.shape[:2]).transpose(0, 1)))
        return self.start(summaries) + self.output(hidden).float()

    def start(self, summaries: Tensor) -> Tensor:
        """[B, T]: the forecast before its correction."""
        line = self.linear(summaries.to(self.centre.dtype))
        return line.float() + self.curves(self.standardise(summaries)).float().mean(0)

    def standardise(self, summaries: Tensor) -> Tensor:
        return (summaries - self.centre) / self.scale

    @torch.no_grad()
    def prepare(self, centre: Tensor, scale: Tensor, own_columns: Tensor) -> None:
        """Take the summaries' `centre` and `scale` [S] and each target's columns; start curves and correction at 0."""
        self.centre[:], self.scale[:], self.curves.columns[:] = centre, scale, own_columns
        self.output.weight.zero_()
        self.curves.layers[-1].weight.zero_()
        self.linear.requires_grad_(False)  # it is solved for

    @torch.no_grad()
    def shrink(self, share: Tensor) -> None:
        """Keep `share` [T] of each target's correction."""
        for tensor in self.output.parameters():
            tensor.mul_(share.to(tensor))
