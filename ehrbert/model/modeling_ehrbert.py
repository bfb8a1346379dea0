"""A BERT over visits, and its heads.

Shapes: B people, L tokens, V visits, C cut-offs, K horizons, H hidden units, S summaries, T targets.
"""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling, MaskedLMOutput, SequenceClassifierOutput
from transformers.utils import add_start_docstrings, can_return_tuple

from ehrbert.errors import EHRBertError
from ehrbert.model.base import EHRBertPreTrainedModel, register_head
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.model.heads import EHRBertBlendHead, EHRBertCorrectionHead, EHRBertMultiTargetHead
from ehrbert.model.kernels import without_autocast
from ehrbert.model.layers import Dropout, EHRBertCutoffPooler, EHRBertEmbeddings, EHRBertLayer, Linear, take_places
from ehrbert.model.objectives import MaskedCodes, PersonLabels, TargetValues, check_shape
from ehrbert.model.visits import Visits

INPUTS = """The inputs are what the processor or `EHRBertCollator` gives. With `return_dict=False`, outputs are a tuple.

    Args:
        input_ids: [B, L], the tokens `[CLS] visit [SEP] visit [END]`.
        age_ids: [B, L], each token's age in quarter years. `[CLS]` and `[END]` have the age at the cut-off.
        visit_ids: [B, L], the number of each token's visit, from 0.
        sex_ids, race_ids, ethnicity_ids: [B] each, 0 where not known.
        attention_mask: [B, L], 0 for padding.
        values: [B, L], each measurement as a standard score. Read with `config.use_values`, like the next.
        times: [B, L], each token's years before the cut-off.
        summaries: [B, S], of the whole history. Only the forecaster's "blend" and "correction" heads read them.
        inputs_embeds: [B, L, H], in place of the vectors of `input_ids`. Without those ids, a value is embedded as
            one of the code whose vector is nearest.
        output_attentions, output_hidden_states: Also return those of every layer, for each of `config.positions`."""


@dataclass
class Encoded:
    """What the layers make of a batch. `hidden` is [B, V, H] if there are `visits`, and else of tokens."""

    hidden: Tensor
    visits: Visits | None
    hidden_states: tuple[Tensor, ...] | None
    attentions: tuple[Tensor, ...] | None


def _first_token(visit_ids: Tensor | None) -> Tensor | None:
    """`places` for a head that reads `[CLS]` alone."""
    return None if visit_ids is None else torch.zeros_like(visit_ids[:, :1])


@register_head("AutoModel")
class EHRBertModel(EHRBertPreTrainedModel):
    """The encoder. `pooler_output` [B, H] is an embedding of each person at the cut-off.

    Where positions are visits, `last_hidden_state` gives each event the state of its visit, and any other token, such
    as `[CLS]`, that of the person.

    Args:
        config: Its shape.
    """

    _input_embed_layer = "code_embeddings"

    def __init__(self, config: EHRBertConfig) -> None:
        super().__init__(config)
        self.embeddings = EHRBertEmbeddings(config)
        self.layers = nn.ModuleList(EHRBertLayer(config) for _ in range(config.num_hidden_layers))
        size = config.hidden_size
        self.pooler = EHRBertCutoffPooler(config) if config.positions == "visits" else nn.Linear(size, size)
        self.post_init()

    @can_return_tuple
    @add_start_docstrings(INPUTS)
    def forward(
        self,
        input_ids: Tensor | None = None,
        age_ids: Tensor | None = None,
        visit_ids: Tensor | None = None,
        sex_ids: Tensor | None = None,
        race_ids: Tensor | None = None,
        ethnicity_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        values: Tensor | None = None,
        times: Tensor | None = None,
        places: Tensor | None = None,
        summaries: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> BaseModelOutputWithPooling:
        """
        places: [B, P], the only tokens that the last layer computes, and that `last_hidden_state` then holds. The
            pooler reads the first of them, which should be 0.
        """
        encoded = self.encode(
            *(input_ids, age_ids, visit_ids, sex_ids, race_ids, ethnicity_ids, attention_mask, values, times),
            *(places, inputs_embeds, output_attentions, output_hidden_states),
        )
        hidden, pooled = encoded.hidden, self.pool(encoded)
        if (visits := encoded.visits) is not None:
            rows = (visits.visit_ids + 1) * visits.is_event
            hidden = take_places(
                torch.cat([pooled[:, None], hidden], 1), rows if places is None else rows.gather(1, places)
            )
        return BaseModelOutputWithPooling(hidden, pooled, encoded.hidden_states, encoded.attentions)

    def encode(
        self,
        input_ids: Tensor | None,
        age_ids: Any,
        visit_ids: Any,
        sex_ids: Tensor | None,
        race_ids: Tensor | None,
        ethnicity_ids: Tensor | None,
        attention_mask: Tensor | None,
        values: Any,
        times: Any,
        places: Tensor | None,
        inputs_embeds: Any,
        output_attentions: bool | None,
        output_hidden_states: bool | None,
    ) -> Encoded:
        """`forward` up to the last layer, with its `input_ids`, `age_ids`, `visit_ids`, `sex_ids`, `race_ids`,
        `ethnicity_ids`, `attention_mask`, `values`, `times`, `places`, `inputs_embeds`, `output_attentions` and
        `output_hidden_states`.
        """
        config, visits = self.config, None
        inputs = {"age_ids": age_ids, "visit_ids": visit_ids, "sex_ids": sex_ids, "race_ids": race_ids}
        inputs |= {"ethnicity_ids": ethnicity_ids} | ({"values": values, "times": times} if config.use_values else {})
        for name, given in {"input_ids": input_ids if inputs_embeds is None else inputs_embeds, **inputs}.items():
            if given is None:
                raise EHRBertError(f"this model needs `{name}`, which its processor gives")
        if input_ids is None and config.use_values:
            input_ids = self.embeddings.nearest_ids(inputs_embeds)
        if config.positions == "visits" and input_ids is not None:
            visits, places = Visits.of(input_ids, age_ids, visit_ids, attention_mask, values, times), None
        keep_attentions = config.output_attentions if output_attentions is None else output_attentions
        keep_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        skips = places is not None and not keep_attentions and not keep_states
        mask = None if attention_mask is None else attention_mask.bool()[:, None, None]
        hidden = self.embeddings(input_ids, **inputs, inputs_embeds=inputs_embeds, visits=visits)
        states, attentions = [hidden], []
        for number, layer in enumerate(self.layers, 1):
            only = places if skips and number == len(self.layers) else None
            hidden, weights = layer(hidden, mask, only, keep_attentions)
            if keep_states:
                states.append(hidden)
            if keep_attentions:
                attentions.append(weights)
        if places is not None and not skips:
            hidden = take_places(hidden, places)
        return Encoded(hidden, visits, tuple(states) if keep_states else None, tuple(attentions) or None)

    def pool(self, encoded: Encoded) -> Tensor:
        """[B, H]: each person of `encoded` at their cut-off."""
        with without_autocast(encoded.hidden):
            if (visits := encoded.visits) is None:
                return self.pooler(encoded.hidden[:, 0]).tanh()
            return self.pooler(encoded.hidden, visits, torch.zeros_like(visits.ago[:, :1]))[:, 0]


@register_head("AutoModelForMaskedLM")
class EHRBertForMaskedLM(EHRBertPreTrainedModel):
    """Pre-training: name the codes that were masked. `logits` are [B, L, vocabulary].

    Args:
        config: Its shape.
    """

    objective = MaskedCodes()
    _tied_weights_keys: ClassVar = {"mlm_decoder.weight": "ehrbert.embeddings.code_embeddings.weight"}

    def __init__(self, config: EHRBertConfig) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.ehrbert = EHRBertModel(config)
        self.mlm_transform = nn.Sequential(Linear(size, size), nn.GELU(), nn.LayerNorm(size, config.layer_norm_eps))
        self.mlm_decoder: nn.Linear = Linear(size, config.vocab_size)
        self.post_init()

    def get_output_embeddings(self) -> nn.Linear:
        """The last layer, whose weights are the table of tokens."""
        return self.mlm_decoder

    def set_output_embeddings(self, value: nn.Linear) -> None:
        """Make `value` the last layer."""
        self.mlm_decoder = value

    @can_return_tuple
    @add_start_docstrings(INPUTS)
    def forward(
        self,
        input_ids: Tensor | None = None,
        age_ids: Tensor | None = None,
        visit_ids: Tensor | None = None,
        sex_ids: Tensor | None = None,
        race_ids: Tensor | None = None,
        ethnicity_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        values: Tensor | None = None,
        times: Tensor | None = None,
        places: Tensor | None = None,
        summaries: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> MaskedLMOutput:
        """
        places: [B, P], which must hold all masked tokens. Only their logits are computed: [B, P, vocabulary].
        labels: [B, L], the token that was masked, and -100 elsewhere.
        num_items_in_batch: The masked tokens of the whole optimiser step, where this batch is one part of it.
        """
        encoded = self.ehrbert(
            *(input_ids, age_ids, visit_ids, sex_ids, race_ids, ethnicity_ids, attention_mask, values, times),
            places=places,
            inputs_embeds=inputs_embeds,
            output_attentions=output_attentions,
            output_hidden_states=output_hidden_states,
            return_dict=True,
        )
        logits, loss = self.mlm_decoder(self.mlm_transform(encoded.last_hidden_state)), None
        if labels is not None and visit_ids is not None:
            check_shape(labels, "one for each token", visit_ids.shape)
            loss = self.objective.loss(
                logits, labels if places is None else labels.gather(1, places), num_items_in_batch
            )
            loss = loss + 0 * encoded.pooler_output.sum()  # several ranks need a gradient for every weight
        return MaskedLMOutput(loss, logits, encoded.hidden_states, encoded.attentions)


@register_head("AutoModelForSequenceClassification")
class EHRBertForMultiTargetRegression(EHRBertPreTrainedModel):
    """The forecaster. `logits` are [B, T], on the scale that the processor turns into clinical units.

    Args:
        config: Its shape, its `targets` and its `head`.
    """

    objective = TargetValues()

    def __init__(self, config: EHRBertConfig) -> None:
        if not config.targets:
            raise EHRBertError("config.targets must name at least one target; for labels of your own, give num_labels")
        if config.has_labels:  # another head's, which a save would name
            config = copy.deepcopy(config)
            config.id2label = config.label2id = config.problem_type = None
        super().__init__(config)
        size, targets = config.hidden_size, len(config.targets or ())
        self.ehrbert = EHRBertModel(config)
        self.dropout = Dropout(config.hidden_dropout_prob)
        heads = {"blend": EHRBertBlendHead, "mtr": EHRBertMultiTargetHead, "correction": EHRBertCorrectionHead}
        self.head: Any = heads[config.head](config, targets) if config.head in heads else nn.Linear(size, targets)
        self.post_init()

    @classmethod
    def suits(cls, config: EHRBertConfig) -> bool:
        """Unless `config` names labels."""
        return not config.has_labels

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Open the folder or Hub id `pretrained_model_name_or_path`. `args` and `kwargs` are those of Transformers."""
        if asked := sorted(kwargs.keys() & {"num_labels", "id2label", "problem_type"}):
            raise TypeError(f"{asked[0]} is for EHRBertForSequenceClassification; this class forecasts config.targets")
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    @torch.no_grad()
    def start_at(self, means: Tensor) -> None:
        """Make an untrained "mtr" or "linear" head forecast about `means` [T], which a small rate would reach late."""
        output = self.head if self.config.head == "linear" else self.head.output
        output.weight.mul_(0.1)
        output.bias.copy_(means.view_as(output.bias))

    @can_return_tuple
    @add_start_docstrings(INPUTS)
    def forward(
        self,
        input_ids: Tensor | None = None,
        age_ids: Tensor | None = None,
        visit_ids: Tensor | None = None,
        sex_ids: Tensor | None = None,
        race_ids: Tensor | None = None,
        ethnicity_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        values: Tensor | None = None,
        times: Tensor | None = None,
        summaries: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        cutoffs: Tensor | None = None,
    ) -> SequenceClassifierOutput:
        """
        labels: [B, T], as `processor.scale` gives them, and NaN where missing.
        num_items_in_batch: [T], each target's labels in the whole optimiser step, where this batch is one part of it.
        cutoffs: [B, C], in years before the record's own. The "blend" head then gives the encoder's forecasts alone,
            from each of them and for each of `config.horizons`. `logits` and `labels` are [B, C, K, T].
        """
        config = self.config
        if cutoffs is not None and config.head != "blend":
            raise EHRBertError("only the head 'blend' forecasts from several `cutoffs`")
        inputs = (input_ids, age_ids, visit_ids, sex_ids, race_ids, ethnicity_ids, attention_mask, values, times)
        options: dict[str, Any] = {"places": _first_token(visit_ids), "inputs_embeds": inputs_embeds}
        options |= {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        if config.head == "blend":
            encoded: Any = self.ehrbert.encode(*inputs, **options)
            logits = self._blend(encoded, summaries, cutoffs)
        else:
            encoded = self.ehrbert(*inputs, **options, return_dict=True)
            pooled = self.dropout(encoded.pooler_output)
            with without_autocast(pooled):  # bf16 would leave a forecast with three digits
                logits = (self.head(pooled, summaries) if config.head == "correction" else self.head(pooled)).float()
        loss = None if labels is None else self.objective.loss(logits, labels, num_items_in_batch)
        return SequenceClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)

    def _blend(self, encoded: Encoded, summaries: Tensor | None, cutoffs: Tensor | None) -> Tensor:
        hidden, visits = encoded.hidden, encoded.visits
        with without_autocast(hidden):
            if cutoffs is None:
                return self.head(self.ehrbert.pool(encoded), hidden, visits, summaries)
            years = cutoffs.new_tensor([self.config.horizons or [self.config.gap_years]])
            return self.head.trajectories(self.ehrbert.pooler(hidden, visits, cutoffs), hidden, visits, cutoffs, years)


@register_head("AutoModelForSequenceClassification")
class EHRBertForSequenceClassification(EHRBertPreTrainedModel):
    """For labels of your own: classes, yes or no, or numbers. `logits` are [B, num_labels].

    Args:
        config: Its shape, and `num_labels`: 2 or more for classes, which is the default, or 1 for a number.
    """

    def __init__(self, config: EHRBertConfig) -> None:
        super().__init__(config)
        config.num_labels = config.num_labels or (1 if config.problem_type == "regression" else 2)
        self.objective = PersonLabels(config)
        self.ehrbert = EHRBertModel(config)
        self.dropout = Dropout(config.hidden_dropout_prob)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    @classmethod
    def suits(cls, config: EHRBertConfig) -> bool:
        """If `config` names labels."""
        return config.has_labels

    @can_return_tuple
    @add_start_docstrings(INPUTS)
    def forward(
        self,
        input_ids: Tensor | None = None,
        age_ids: Tensor | None = None,
        visit_ids: Tensor | None = None,
        sex_ids: Tensor | None = None,
        race_ids: Tensor | None = None,
        ethnicity_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        values: Tensor | None = None,
        times: Tensor | None = None,
        summaries: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> SequenceClassifierOutput:
        """
        labels: [B] integers for classes; [B] numbers; or [B, num_labels] for several numbers or answers of 0 or 1.
        num_items_in_batch: The people of the whole optimiser step, where this batch is one part of it.
        """
        encoded = self.ehrbert(
            *(input_ids, age_ids, visit_ids, sex_ids, race_ids, ethnicity_ids, attention_mask, values, times),
            places=_first_token(visit_ids),
            inputs_embeds=inputs_embeds,
            output_attentions=output_attentions,
            output_hidden_states=output_hidden_states,
            return_dict=True,
        )
        with without_autocast(encoded.pooler_output):
            logits = self.classifier(self.dropout(encoded.pooler_output)).float()
        logits = self.config.label_mean + self.config.label_std * logits
        loss = None if labels is None else self.objective.loss(logits, labels, num_items_in_batch)
        return SequenceClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)
