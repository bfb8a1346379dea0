"""The encoder layer and the regression head. Shapes: B people, L tokens, H hidden units, T targets."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration_ehrbert import EHRBertConfig
from .kernels_ehrbert import attention, attention_weights, dropout, linear

OWN_COLUMNS, CURVE_SIZE, CURVE_MEMBERS = 25, 32, 2


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


def take_places(hidden: Tensor, places: Tensor) -> Tensor:
    """[B, P, H] from `hidden` [B, L, H], for `places` [B, P]."""
    starts = hidden.shape[1] * torch.arange(len(places), device=places.device)
    return F.embedding(starts[:, None] + places, hidden.flatten(0, 1))


class EHRBertLayer(nn.Module):
    """BERT's post-norm layer, with queries, keys and values from one product."""

    def __init__(self, config: EHRBertConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.config = config
        self.qkv = Linear(size, 3 * size)
        self.attention_output = Linear(size, size)
        self.attention_norm = nn.LayerNorm(size, eps=config.layer_norm_eps)
        self.intermediate = Linear(size, config.intermediate_size)
        self.output = Linear(config.intermediate_size, size)
        self.output_norm = nn.LayerNorm(size, eps=config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(
        self, hidden: Tensor, mask: Tensor | None, places: Tensor | None = None, output_attentions: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """With `places` [B, P], only those tokens are computed, though each still attends to all."""
        if places is None:
            query, key, value = self.split_heads(self.qkv(hidden))
        else:
            weights, biases = (x.split([hidden.shape[2], 2 * hidden.shape[2]]) for x in self.qkv.parameters())
            key, value = self.split_heads(linear(hidden, weights[1], biases[1]))
            hidden = take_places(hidden, places)
            (query,) = self.split_heads(linear(hidden, weights[0], biases[0]))
        p, shares = self.config.attention_probs_dropout_prob if self.training else 0.0, None
        if output_attentions or self.config._attn_implementation == "eager":
            shares = attention_weights(query, key, mask)
            context = F.dropout(shares, p) @ value
        else:
            context = attention(query, key, value, mask, p)
        hidden = self.attention_norm(hidden + self.dropout(self.attention_output(context.transpose(1, 2).flatten(2))))
        return self.output_norm(hidden + self.dropout(self.output(F.gelu(self.intermediate(hidden))))), shares

    def split_heads(self, product: Tensor) -> list[Tensor]:
        """Each H columns of `product` as [B, heads, L, H / heads]."""
        parts = product.split(self.config.hidden_size, dim=2)
        return [part.unflatten(2, (self.config.num_attention_heads, -1)).transpose(1, 2) for part in parts]


class Maxout(nn.Linear):
    def __init__(self, in_features: int, out_features: int, pieces: int) -> None:
        super().__init__(in_features, out_features * pieces)
        self.pieces = pieces

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).unflatten(-1, (self.pieces, -1)).max(-2).values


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
        size = config.head_size
        self.shared = nn.ModuleList(Maxout(n, size, config.maxout_pieces) for n in (config.hidden_size, size, size))
        self.specific = nn.ModuleList(ParallelLinear(num_targets, size, size) for _ in range(2))
        self.output = ParallelLinear(num_targets, size, 1)
        self.dropout = Dropout(config.head_dropout_prob)

    def forward(self, hidden: Tensor) -> Tensor:
        for layer in (*self.shared, *self.specific):
            hidden = self.dropout(F.leaky_relu(layer(hidden)))
        return self.output(hidden).squeeze(-1).T  # [B, T]


class EHRBertCurves(nn.Module):
    """Small networks that each read one target's own summaries, where a bend is not lost among hundreds of columns."""

    def __init__(self, num_targets: int) -> None:
        super().__init__()
        self.columns = nn.Buffer(torch.zeros(num_targets, OWN_COLUMNS, dtype=torch.long))
        shapes = ((OWN_COLUMNS, CURVE_SIZE), (CURVE_SIZE, CURVE_SIZE), (CURVE_SIZE, 1))
        self.layers: Any = nn.ModuleList(ParallelLinear(CURVE_MEMBERS * num_targets, *shape) for shape in shapes)

    def forward(self, scores: Tensor) -> Tensor:
        """[members, B, T]"""
        hidden = scores[:, self.columns.repeat(CURVE_MEMBERS, 1)].transpose(0, 1).to(self.layers[0].weight.dtype)
        for layer in self.layers[:-1]:
            hidden = layer(hidden).relu()
        return self.layers[-1](hidden).view(CURVE_MEMBERS, len(self.columns), -1).mT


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

    def forward(self, pooled: Tensor, summaries: Tensor) -> Tensor:
        """Each member's forecast: [members, B, T]."""
        scores = self.dropout(self.standardise(summaries)).to(pooled.dtype)
        hidden = F.silu(self.from_summaries(scores) + self.from_tokens(pooled))
        hidden = F.silu(self.hidden(hidden.unflatten(1, self.hidden.weight.shape[:2]).transpose(0, 1)))
        return self.start(summaries) + self.output(hidden).float()

    def start(self, summaries: Tensor) -> Tensor:
        line = F.linear(summaries.float(), self.linear.weight.float(), self.linear.bias.float())
        return line + self.curves(self.standardise(summaries)).float().mean(0)

    def standardise(self, summaries: Tensor) -> Tensor:
        return (summaries - self.centre) / self.scale


def masked_mse(predictions: Tensor, labels: Tensor, counts: Tensor | None = None) -> Tensor:
    """Equation 2: each target's mean squared error over its labels that are not NaN, averaged over targets.

    `counts` [T] are the labels of the whole batch, when this is one part of it (accumulation, several ranks).
    `predictions` may have a first dimension of ensemble members, whose losses are averaged.
    """
    observed = ~labels.isnan()
    errors = (predictions.float() - labels.nan_to_num()).square() * observed
    return (errors.sum(-2) / (observed.sum(0) if counts is None else counts).clamp(min=1)).mean()
