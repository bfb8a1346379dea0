"""The networks from a person's embedding to forecasts.

Shapes: B people, V visits, C cut-offs, K horizons, H hidden units, S summaries, T targets.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ehrbert.errors import EHRBertError
from ehrbert.features.columns import NUM_OWN_COLUMNS, YEARS_UNIT
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.model.layers import Dropout, Linear
from ehrbert.model.visits import Visits

CURVE_SIZE, CURVE_MEMBERS = 32, 2
MEMORIES = (0.5, 3.0, 30.0)  # years over which a reading's weight in a person's level fades
NUM_POWERS = 3  # a forecast is quadratic in its horizon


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


class EHRBertBlendHead(nn.Module):
    """The encoder's forecast, and a linear one from the summaries. `share` [T] is the weight of the first.

    The encoder's is built like a mixed model: what the record leads one to expect, plus the person's own level, which
    is how far their readings have lain from what the record led one to expect at the time.
    """

    def __init__(self, config: EHRBertConfig, num_targets: int) -> None:
        super().__init__()
        self.config, size = config, config.hidden_size
        self.linear = nn.Linear(config.num_summaries, num_targets)
        self.share = nn.Buffer(torch.ones(num_targets))
        self.future = nn.Linear(size, num_targets * NUM_POWERS)
        self.present = nn.Linear(size, num_targets)
        self.level_gain = nn.Parameter(torch.empty(num_targets, len(MEMORIES), NUM_POWERS))
        self.level_prior = nn.Parameter(torch.empty(num_targets, len(MEMORIES)))  # log of its weight, in readings

    def forward(self, pooled: Tensor, hidden: Tensor, visits: Visits, summaries: Tensor | None) -> Tensor:
        """[B, T] at the record's own cut-off, from `pooled` [B, H] and the visits' `hidden` [B, V, H]."""
        if summaries is None:
            raise EHRBertError("this model needs `summaries`, which its processor gives")
        years = self.config.gap_years + YEARS_UNIT * summaries[:, self.config.years_column, None].float()
        own = self.trajectories(pooled[:, None], hidden, visits, torch.zeros_like(years), years)[:, 0, 0]
        return torch.lerp(self.linear(summaries.to(self.share.dtype)).float(), own, self.share.float())

    def trajectories(self, pooled: Tensor, hidden: Tensor, visits: Visits, cutoffs: Tensor, years: Tensor) -> Tensor:
        """[B, C, K, T]: the encoder's forecasts from `cutoffs` [B, C], for the horizons `years` [B, K] or [1, K]."""
        terms = self.future(pooled).float().unflatten(-1, (-1, NUM_POWERS))
        terms = terms + torch.einsum("bctm,tmp->bctp", self._levels(hidden, visits, cutoffs), self.level_gain.float())
        horizons = self.config.horizons or [self.config.gap_years]
        low, high = min(horizons), max(horizons)
        ahead = (2 * years - low - high) / max(high - low, 1)
        powers = torch.stack([torch.ones_like(ahead), 0.5 * ahead, 0.3 * (ahead**2 - 0.5)], dim=-1)
        return powers[:, None] @ terms.mT

    def _levels(self, hidden: Tensor, visits: Visits, cutoffs: Tensor) -> Tensor:
        """[B, C, T, MEMORIES]: fading means of each target's readings less the expected ones, drawn toward 0."""
        tokens = visits.input_ids.new_tensor(self.config.target_token_ids or [-1] * len(self.share))
        count, values = visits.readings(tokens, self.config.vocab_size)
        surprise = values - count * self.present(F.layer_norm(hidden, hidden.shape[-1:])).float()
        years, is_over = visits.before(cutoffs)
        weights = torch.stack([(years / -memory).clamp(min=-30).exp() * is_over for memory in MEMORIES], dim=1)
        total, weight = (weights @ torch.cat([surprise, count], -1)[:, None]).permute(0, 2, 3, 1).chunk(2, dim=2)
        return total / (weight + self.level_prior.float().exp())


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


class EHRBertCorrectionHead(nn.Module):
    """That of format 1: a linear forecast and its curves, which several small networks each correct."""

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
        """[B, T]."""
        if summaries is None:
            raise EHRBertError("this model needs `summaries`, which its processor gives")
        scores = (summaries - self.centre) / self.scale
        hidden = F.silu(self.from_summaries(self.dropout(scores).to(pooled.dtype)) + self.from_tokens(pooled))
        hidden = F.silu(self.hidden(hidden.unflatten(1, self.hidden.weight.shape[:2]).transpose(0, 1)))
        start = self.linear(summaries.to(self.centre.dtype)).float() + self.curves(scores).float().mean(0)
        return start + self.output(hidden).float().mean(0)
