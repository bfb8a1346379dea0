"""The embeddings and the encoder's layers. Shapes: B people, L tokens, V visits, C cut-offs, H hidden units."""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_layers import GradientCheckpointingLayer

from ehrbert.errors import EHRBertError
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.model.kernels import attention, attention_weights, causal_attention, dropout, linear, runs_eagerly_on_cpu
from ehrbert.model.visits import Visits

TIME_SCALES = (0.1, 0.5, 1.5, 4.0, 10.0)  # years over which an event's recency fades
STAGES_OF_LIFE = ((10, 8), (25, 12), (50, 15), (75, 15))  # the middle and the reach, in years, of smooth steps in age
EVENT_DROPOUT = 1.7  # times that of hidden units
NUM_VISIT_FACTS = 3 + len(STAGES_OF_LIFE)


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


def recency(years: Tensor) -> Tensor:
    """[..., TIME_SCALES]."""
    return torch.stack([years / -scale for scale in TIME_SCALES], dim=-1).exp()


class EHRBertEmbeddings(nn.Module):
    """A vector for each of `config.positions`.

    A token is the sum of code, age, sex, race, ethnicity, visit and segment; with `config.use_values`, value and time.
    A visit is the sum of its events' codes and values, and of age, sex, race, ethnicity and the time since the last.
    """

    def __init__(self, config: EHRBertConfig) -> None:
        super().__init__()
        size, by_visit = config.hidden_size, config.positions == "visits"
        self.config = config
        self.code_embeddings = nn.Embedding(config.vocab_size, size, padding_idx=config.pad_token_id)
        if not by_visit:
            self.age_embeddings = nn.Embedding(4 * config.max_age + 1, size)
        # An unknown category adds nothing, whether or not training met one.
        self.sex_embeddings = nn.Embedding(config.num_sexes, size, padding_idx=0)
        self.race_embeddings = nn.Embedding(config.num_races, size, padding_idx=0)
        self.ethnicity_embeddings = nn.Embedding(config.num_ethnicities, size, padding_idx=0)
        if not by_visit:
            self.segment_embeddings = nn.Embedding(2, size)
        if config.use_values:
            self.value_embeddings = nn.Embedding(config.vocab_size, size)
            self.time_embeddings = nn.Linear(NUM_VISIT_FACTS if by_visit else len(TIME_SCALES), size, bias=False)
        if config.related_size:  # a rare code learns from those that the same people have
            self.related = nn.Buffer(torch.zeros(config.vocab_size, config.related_size))
            self.related_embeddings = nn.Linear(config.related_size, size, bias=False)
        if not by_visit:
            self.norm = nn.LayerNorm(size, eps=config.layer_norm_eps)
        self.dropout = Dropout(min(config.hidden_dropout_prob * (EVENT_DROPOUT if by_visit else 1), 1))

    def nearest_ids(self, inputs_embeds: Tensor) -> Tensor:
        """[B, L]. A value has a vector for each code, so for `inputs_embeds` alone, the nearest code stands in."""
        table = self.code_embeddings(torch.arange(self.config.vocab_size, device=inputs_embeds.device))
        exactly = "donot_use_mm_for_euclid_dist"  # weight decay leaves some vectors very close
        return torch.cdist(inputs_embeds.detach().float(), table.detach().float(), compute_mode=exactly).argmin(-1)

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
        visits: Visits | None = None,
    ) -> Tensor:
        """[B, L, H], or [B, V, H] for `visits`, which by default follow from the rest. `input_ids`, `age_ids`,
        `visit_ids`, `sex_ids`, `race_ids`, `ethnicity_ids`, `values`, `times` and `inputs_embeds` are as in
        `EHRBertModel.forward`.
        """
        person = (
            self.sex_embeddings(sex_ids) + self.race_embeddings(race_ids) + self.ethnicity_embeddings(ethnicity_ids)
        )
        if self.config.use_values:
            if values is None or times is None:
                raise EHRBertError("this model needs `values` and `times`, which its processor gives")
            input_ids = self.nearest_ids(cast(Tensor, inputs_embeds)) if input_ids is None else input_ids
            if self.config.positions == "visits":
                visits = visits or Visits.of(input_ids, age_ids, visit_ids, None, values, times)
                return self._of_visits(inputs_embeds, visits) + person[:, None]
        codes = self.code_embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        hidden = codes + self.age_embeddings(age_ids.clamp(0, 4 * self.config.max_age))
        length, size = hidden.shape[1:]
        # At full size the sinusoids would drown embeddings that start at a standard deviation of 0.02.
        places = self.config.initializer_range * sinusoids(length, size, hidden.device).to(hidden.dtype)
        places = places + self.segment_embeddings(torch.arange(length, device=hidden.device) % 2)
        hidden = hidden + person[:, None] + F.embedding(visit_ids, places)
        if self.config.use_values and values is not None and times is not None:
            hidden = hidden + self.value_embeddings(input_ids) * values[..., None].to(hidden.dtype)
            hidden = hidden + self.time_embeddings(recency(times).to(hidden.dtype))
        return self.dropout(self.norm(hidden))

    def _events(self, inputs_embeds: Tensor | None, visits: Visits) -> Tensor:
        """[B, V, H]: the sum of each visit's codes and values."""
        is_forecast = runs_eagerly_on_cpu(visits.ago) and torch.is_inference_mode_enabled() and not self.training
        if is_forecast and inputs_embeds is None:
            (ids, total), ones = visits.bags(), torch.ones_like(visits.values)
            hidden = total(self.code_embeddings(ids), ones) + total(self.value_embeddings(ids), visits.values)
            return (
                hidden + self.related_embeddings(total(self.related[ids], ones)) if self.config.related_size else hidden
            )
        codes = self.code_embeddings(visits.input_ids) if inputs_embeds is None else inputs_embeds
        # Codes are dropped, or a person would be known by them and learnt by heart. Readings are too few to spare.
        kept = visits.is_event & ((self.dropout(torch.ones_like(visits.values)) > 0) | (visits.values != 0))
        values = visits.values[..., None].to(codes.dtype)
        hidden = visits.total(torch.addcmul(codes, self.value_embeddings(visits.input_ids), values) * kept[..., None])
        if self.config.related_size:  # padding, whose id is 0, keeps no company
            hidden = hidden + self.related_embeddings(visits.total(F.embedding(visits.input_ids * kept, self.related)))
        return hidden

    def _of_visits(self, inputs_embeds: Tensor | None, visits: Visits) -> Tensor:
        """Nothing here depends on a later visit, or on where the record ends."""
        hidden, ago, known = self._events(inputs_embeds, visits), visits.ago, visits.age[:, None] > 0
        age = (visits.age[:, None] - ago).clamp(0, self.config.max_age)
        facts = [
            (age - 45) / 15 * known,
            *(((age - middle) / reach).tanh() * known for middle, reach in STAGES_OF_LIFE),
        ]
        facts += [(torch.cat([ago[:, :1], ago[:, :-1]], 1) - ago).clamp(min=0).log1p(), (ago[:, :1] - ago) / 5]
        return hidden + self.time_embeddings(torch.stack(facts, dim=-1).to(hidden.dtype))


class EHRBertLayer(GradientCheckpointingLayer):
    """BERT's post-norm layer, with queries, keys and values from one product. Over visits, pre-norm and causal."""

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
        by_visit = self.config.positions == "visits"
        query, key, value = self.qkv(self.attention_norm(hidden) if by_visit else hidden).chunk(3, dim=2)
        if places is not None:
            hidden, query = take_places(hidden, places), take_places(query, places)
        heads = self.config.num_attention_heads
        query, key, value = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (query, key, value))
        p, shares = self.config.attention_probs_dropout_prob if self.training else 0.0, None
        if output_attentions or self.config._attn_implementation == "eager":
            mask = key.new_ones(2 * key.shape[2:3], dtype=torch.bool).tril() if by_visit else mask
            shares = attention_weights(query, key, mask)
            context = F.dropout(shares, p) @ value
        elif by_visit:
            context = causal_attention(query, key, value, p)
        else:
            context = attention(query, key, value, mask, p)
        hidden = hidden + self.dropout(self.attention_output(context.transpose(1, 2).flatten(2)))
        if by_visit:
            return hidden + self._feed_forward(self.output_norm(hidden)), shares
        hidden = self.attention_norm(hidden)
        return self.output_norm(hidden + self._feed_forward(hidden)), shares

    def _feed_forward(self, hidden: Tensor) -> Tensor:
        return self.dropout(self.output(F.gelu(self.intermediate(hidden))))


class EHRBertCutoffPooler(nn.Module):
    """A person at any cut-off: the state after their last visit by then, and how long ago that was."""

    def __init__(self, config: EHRBertConfig) -> None:
        super().__init__()
        size = config.hidden_size
        self.wait = nn.Linear(len(TIME_SCALES), size, bias=False)
        self.norm = nn.LayerNorm(size, eps=config.layer_norm_eps)
        self.intermediate = Linear(size, config.intermediate_size)
        self.output = Linear(config.intermediate_size, size)

    def forward(self, hidden: Tensor, visits: Visits, cutoffs: Tensor) -> Tensor:
        """[B, C, H] from `hidden` [B, V, H]. `cutoffs` [B, C] are in years before the record's own."""
        years, is_over = visits.before(cutoffs)
        last = (is_over.sum(-1) - 1).clamp(min=0)
        wait = recency(years.gather(2, last[..., None])[..., 0]).to(hidden.dtype)
        state = self.norm(take_places(hidden, last) + self.wait(wait))
        return state + self.output(F.gelu(self.intermediate(state)))
