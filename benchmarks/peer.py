"""The peer: a stock `BertModel` between the product's own embeddings and heads, under the stock `Trainer`."""

from typing import Any

import torch
from transformers import BertConfig, BertModel, Trainer
from transformers.trainer_pt_utils import get_length_grouped_indices

from ehrbert.model.layers import take_places

SHAPE = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "layer_norm_eps"),
)
MEGA_BATCH = 50  # batches that the stock sampler sorts together, in any data set of 200 batches or more


class Given(torch.nn.Module):
    def forward(self, inputs_embeds: torch.Tensor, **_: Any) -> torch.Tensor:
        return inputs_embeds


class StockEncoder(torch.nn.Module):
    """Takes the place of an `EHRBertModel`, with its weights."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.embeddings = own.embeddings
        self.bert = BertModel(BertConfig(**{name: getattr(own.config, name) for name in SHAPE}))
        self.bert.embeddings, self.bert.pooler.dense = Given(), own.pooler
        for stock, layer in zip(self.bert.encoder.layer, own.layers, strict=True):
            attention, parts = stock.attention, ("query", "key", "value")
            for name, weight, bias in zip(parts, layer.qkv.weight.chunk(3), layer.qkv.bias.chunk(3), strict=True):
                getattr(attention.self, name).load_state_dict({"weight": weight, "bias": bias})
            attention.output.dense.load_state_dict(layer.attention_output.state_dict())
            attention.output.LayerNorm.load_state_dict(layer.attention_norm.state_dict())
            stock.intermediate.dense.load_state_dict(layer.intermediate.state_dict())
            stock.output.dense.load_state_dict(layer.output.state_dict())
            stock.output.LayerNorm.load_state_dict(layer.output_norm.state_dict())

    def forward(self, *inputs: torch.Tensor, places: torch.Tensor, **_: Any) -> Any:
        *ids, attention_mask, values, times = inputs
        output = self.bert(inputs_embeds=self.embeddings(*ids, values, times), attention_mask=attention_mask)
        output.last_hidden_state = take_places(output.last_hidden_state, places)  # so that its heads do no more work
        output.pooler_output = output.pooler_output.to(self.embeddings.norm.weight.dtype)
        return output


class StockTrainer(Trainer):
    """Groups a short run by length as well as it would a long one, so that the peer is not slowed by padding."""

    def _get_train_sampler(self, train_dataset: Any = None) -> list[int]:
        return get_length_grouped_indices(self.train_dataset.lengths.tolist(), self.args.train_batch_size, MEGA_BATCH)
