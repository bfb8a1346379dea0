"""A BERT over visits, from embeddings to heads. Shapes: B people, L tokens, H hidden units, T targets."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPooling, MaskedLMOutput, SequenceClassifierOutput

from .configuration_ehrbert import EHRBertConfig
from .kernels_ehrbert import without_autocast
from .layers_ehrbert import (
    Dropout,
    EHRBertCorrectionHead,
    EHRBertCurves,
    EHRBertLayer,
    EHRBertMultiTargetHead,
    Linear,
    ParallelLinear,
    masked_mse,
    take_places,
)
from .saving_ehrbert import WholeCheckpoint

TIME_SCALES = (0.1, 0.5, 1.5, 4.0, 10.0)  # years over which an event's recency fades


def sinusoids(count: int, size: int, device: torch.device) -> Tensor:
    """Computed at each call, since a buffer would be left uninitialised or rounded by `from_pretrained`."""
    rates = (torch.arange(0, size, 2, device=device) * (-math.log(1e4) / size)).exp()
    angles = torch.arange(count, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


class EHRBertEmbeddings(nn.Module):
    """The sum of code, age, sex, race, ethnicity, visit position and segment; with `use_values`, value and time."""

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
        input_ids: Tensor,
        age_ids: Tensor,
        visit_ids: Tensor,
        sex_ids: Tensor,
        race_ids: Tensor,
        ethnicity_ids: Tensor,
        values: Tensor | None = None,
        times: Tensor | None = None,
    ) -> Tensor:
        hidden = self.code_embeddings(input_ids) + self.age_embeddings(age_ids.clamp(0, 4 * self.config.max_age))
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
                raise ValueError("this model needs `values` and `times`, which its processor gives")
            recency = torch.stack([times / -scale for scale in TIME_SCALES], dim=-1).exp().to(hidden.dtype)
            hidden = hidden + self.value_embeddings(input_ids) * values[..., None].to(hidden.dtype)
            hidden = hidden + self.time_embeddings(recency)
        return self.dropout(self.norm(hidden))


class EHRBertPreTrainedModel(WholeCheckpoint):
    config: EHRBertConfig
    config_class = EHRBertConfig
    base_model_prefix = "ehrbert"
    _supports_sdpa = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ParallelLinear):
            init.normal_(module.weight, std=module.weight.shape[1] ** -0.5)
            init.zeros_(module.bias)
        elif isinstance(module, EHRBertCorrectionHead):
            init.zeros_(module.centre)
            init.ones_(module.scale)
        elif isinstance(module, EHRBertCurves):
            init.zeros_(module.columns)
        else:
            super()._init_weights(module)


class EHRBertModel(EHRBertPreTrainedModel):
    """The encoder. `pooler_output` is a patient embedding."""

    # A forecasting checkpoint also holds its head.
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"^head\.", r"^mlm_"]

    def __init__(self, config: EHRBertConfig) -> None:
        super().__init__(config)
        self.embeddings = EHRBertEmbeddings(config)
        self.layers = nn.ModuleList(EHRBertLayer(config) for _ in range(config.num_hidden_layers))
        self.pooler = nn.Linear(config.hidden_size, config.hidden_size)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings.code_embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embeddings.code_embeddings = value

    def forward(
        self,
        input_ids: Tensor,
        age_ids: Tensor,
        visit_ids: Tensor,
        sex_ids: Tensor,
        race_ids: Tensor,
        ethnicity_ids: Tensor,
        attention_mask: Tensor | None = None,
        values: Tensor | None = None,
        times: Tensor | None = None,
        places: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """Takes the processor's output. With `places` [B, P], the last hidden state holds only those tokens.

        The first of each person's places should be 0, since the pooler reads it as [CLS].
        """
        keep_attentions = self.config.output_attentions if output_attentions is None else output_attentions
        keep_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        skips = places is not None and not keep_attentions and not keep_states
        mask = None if attention_mask is None else attention_mask.bool()[:, None, None]
        hidden = self.embeddings(input_ids, age_ids, visit_ids, sex_ids, race_ids, ethnicity_ids, values, times)
        states, attentions = [hidden], []
        for layer in self.layers:
            hidden, weights = layer(
                hidden, mask, places if skips and layer is self.layers[-1] else None, keep_attentions
            )
            if keep_states:
                states.append(hidden)
            if keep_attentions:
                attentions.append(weights)
        if places is not None and not skips:
            hidden = take_places(hidden, places)
        with without_autocast(hidden):
            pooled = self.pooler(hidden[:, 0]).tanh()
        return BaseModelOutputWithPooling(
            last_hidden_state=hidden,
            pooler_output=pooled,
            hidden_states=tuple(states) if keep_states else None,
            attentions=tuple(attentions) if keep_attentions else None,
        )


class EHRBertForMaskedLM(EHRBertPreTrainedModel):
    """Pre-training: name the codes that were masked."""

    _tied_weights_keys: ClassVar = {"mlm_decoder.weight": "ehrbert.embeddings.code_embeddings.weight"}
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"^head\."]

    def __init__(self, config: EHRBertConfig) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.ehrbert = EHRBertModel(config)
        self.mlm_transform = nn.Sequential(Linear(size, size), nn.GELU(), nn.LayerNorm(size, config.layer_norm_eps))
        self.mlm_decoder: nn.Linear = Linear(size, config.vocab_size)
        self.post_init()

    def get_output_embeddings(self) -> nn.Linear:
        return self.mlm_decoder

    def set_output_embeddings(self, value: nn.Linear) -> None:
        self.mlm_decoder = value

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        places: Tensor | None = None,
        num_items_in_batch: Tensor | None = None,
        **inputs: Any,
    ) -> MaskedLMOutput:
        """`labels` [B, L] are -100 except where masked. `places` [B, P] that hold all those save the other logits."""
        encoded, loss = self.ehrbert(input_ids, places=places, **inputs), None
        logits = self.mlm_decoder(self.mlm_transform(encoded.last_hidden_state))
        if labels is not None:
            labels = labels if places is None else labels.gather(1, places)
            count = (labels != -100).sum() if num_items_in_batch is None else num_items_in_batch
            total = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
            # Several ranks need a gradient for every weight.
            loss = total / count.clamp(min=1) + 0 * encoded.pooler_output.sum()
        return MaskedLMOutput(
            loss=loss, logits=logits, hidden_states=encoded.hidden_states, attentions=encoded.attentions
        )


class EHRBertForMultiTargetRegression(EHRBertPreTrainedModel):
    """One forecast for each of `config.targets`, on the scale that the processor turns into clinical units."""

    _keys_to_ignore_on_load_unexpected: ClassVar = [r"^mlm_"]

    def __init__(self, config: EHRBertConfig) -> None:
        super().__init__(config)
        if not config.targets:
            raise ValueError("config.targets must name at least one target")
        size, targets = config.hidden_size, len(config.targets)
        self.ehrbert = EHRBertModel(config)
        self.dropout = Dropout(config.hidden_dropout_prob)
        heads = {"mtr": EHRBertMultiTargetHead, "correction": EHRBertCorrectionHead}
        self.head: Any = heads[config.head](config, targets) if config.head in heads else nn.Linear(size, targets)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        summaries: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | None = None,
        **inputs: Any,
    ) -> SequenceClassifierOutput:
        """`labels` [B, T] are NaN where missing; `num_items_in_batch` [T] counts them over a whole optimiser step."""
        encoded = self.ehrbert(input_ids, places=torch.zeros_like(input_ids[:, :1]), **inputs)
        pooled = self.dropout(encoded.pooler_output)
        if self.config.head == "correction" and summaries is None:
            raise ValueError("this model needs `summaries`, which its processor gives")
        with without_autocast(pooled):  # bf16 would leave a forecast with three digits
            members = self.head(pooled, summaries) if self.config.head == "correction" else self.head(pooled)[None]
        members = members.float()
        return SequenceClassifierOutput(
            loss=None if labels is None else masked_mse(members, labels, num_items_in_batch),
            logits=members.mean(0),
            hidden_states=encoded.hidden_states,
            attentions=encoded.attentions,
        )
