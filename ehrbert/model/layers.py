"""The embeddings and the encoder layer. Shapes: B people, L tokens, H hidden units."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_layers import GradientCheckpointingLayer

from ehrbert.errors import EHRBertError
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.model.kernels import attention, attention_weights, dropout, linear

TIME_SCALES = (0.1, 0.5, 1.5, 4.0, 10.0)  # years over which an event's recency fades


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


def sinusoids(count: int, size: int, device: torch.device) -> Tensor:
    """Computed at each call, since a buffer would be left uninitialised or rounded by `from_pretrained`."""
    rates = (torch.arange(0, size, 2, device=device) * (-math.log(1e4) / size)).exp()
    angles = torch.arange(count, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


class EHRBertEmbeddings(nn.Module):
    """The sum of code, age, sex, race, ethnicity, visit and segment; with `config.use_values`, value and time."""

    def __init__(self, config: EHRBertConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.config = config
        self.code_embeddings = nn.Embedding(config.vocab_size, size, padding_idx=config.pad_token_id)
        self.age_embeddings = nn.Embedding(4 * config.max_age + 1, size)
        # An unknown category adds nothing, whether or not training met one.
        self.sex_embeddings = nn.Embedding(config.num_sexes, size, padding_idx=0)
        self.race_embeddings = nn.Embedding(config.num_races, size, padding_idx=0)
        self.ethnicity_embeddings = nn.Embedding(config.num_ethnicities, size, padding_idx=0)
        self.segment_embeddings = nn.Embedding(2, size)
        if config.use_values:
            self.value_embeddings = nn.Embedding(config.vocab_size, size)
            self.time_embeddings = nn.Linear(len(TIME_SCALES), size, bias=False)
        self.norm = nn.LayerNorm(size, eps=config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(
        self,
        input_ids: Tensor | None,
        age_ids: Tensor,
        visit_ids: Tensor,
        sex_ids: Tensor,
        race_ids: Tensor,
        ethnicity_ids: Tensor,
        values: Tensor | None = None,
        times: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        """[B, L, H]. `input_ids`, `age_ids`, `visit_ids`, `sex_ids`, `race_ids`, `ethnicity_ids`, `values`, `times` and
        `inputs_embeds` are as in `EHRBertModel.forward`.
        """
        codes = self.code_embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        hidden = codes + self.age_embeddings(age_ids.clamp(0, 4 * self.config.max_age))
        person = (
            self.sex_embeddings(sex_ids) + self.race_embeddings(race_ids) + self.ethnicity_embeddings(ethnicity_ids)
        )
        length, size = hidden.shape[1:]
        # At full size the sinusoids would drown embeddings that start at a standard deviation of 0.02.
        visits = self.config.initializer_range * sinusoids(length, size, hidden.device).to(hidden.dtype)
        visits = visits + self.segment_embeddings(torch.arange(length, device=hidden.device) % 2)
        hidden = hidden + person[:, None] + F.embedding(visit_ids, visits)
        if self.config.use_values:
            if values is None or times is None:
                raise EHRBertError("this model needs `values` and `times`, which its processor gives")
            if input_ids is None:  # a value has a vector for each code, so the nearest code stands in
                table = self.code_embeddings(torch.arange(self.config.vocab_size, device=codes.device))
                input_ids = torch.cdist(codes.detach().float(), table.detach().float()).argmin(-1)
            recency = torch.stack([times / -scale for scale in TIME_SCALES], dim=-1).exp().to(hidden.dtype)
            hidden = hidden + self.value_embeddings(input_ids) * values[..., None].to(hidden.dtype)
            hidden = hidden + self.time_embeddings(recency)
        return self.dropout(self.norm(hidden))


class EHRBertLayer(GradientCheckpointingLayer):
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
        query, key, value = self.qkv(hidden).chunk(3, dim=2)
        if places is not None:
            hidden, query = take_places(hidden, places), take_places(query, places)
        heads = self.config.num_attention_heads
        query, key, value = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (query, key, value))
        p, shares = self.config.attention_probs_dropout_prob if self.training else 0.0, None
        if output_attentions or self.config._attn_implementation == "eager":
            shares = attention_weights(query, key, mask)
            context = F.dropout(shares, p) @ value
        else:
            context = attention(query, key, value, mask, p)
        hidden = self.attention_norm(hidden + self.dropout(self.attention_output(context.transpose(1, 2).flatten(2))))
        return self.output_norm(hidden + self.dropout(self.output(F.gelu(self.intermediate(hidden))))), shares
