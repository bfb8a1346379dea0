"""RETAIN, Dipole and StageNet behind the interface of the regression model, so that one loop trains them all."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_outputs import SequenceClassifierOutput

from ehrbert.baselines.dipole import Dipole
from ehrbert.baselines.retain import Retain
from ehrbert.baselines.stagenet import StageNet
from ehrbert.features.tokens import FIRST_CODE
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.model.objectives import TargetValues

NETWORKS = {"retain": Retain, "dipole": Dipole, "stagenet": StageNet}


class RecurrentRegressor(nn.Module):
    """The network forecasts standard scores; `mean` and `std` [targets] put them on the labels' min-max scale."""

    mean: Tensor
    std: Tensor
    objective = TargetValues()
    is_transformer = False

    def __init__(self, architecture: str, config: EHRBertConfig, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.config = config
        self.categories = (config.num_sexes, config.num_races, config.num_ethnicities)
        self.network = NETWORKS[architecture](config.vocab_size, len(mean), sum(self.categories) + 1)
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Copies on the CPU, for `Trainer` to save. On a GPU, a GRU's weights are views of one buffer."""
        return {name: value.to("cpu", copy=True) for name, value in super().state_dict(*args, **kwargs).items()}

    def forward(
        self, input_ids: Tensor, labels: Tensor | None = None, num_items_in_batch: Tensor | None = None, **inputs: Any
    ) -> SequenceClassifierOutput:
        ids = (inputs["sex_ids"], inputs["race_ids"], inputs["ethnicity_ids"])
        age = (inputs["age_ids"][:, :1] / 4 - 45) / 15  # [CLS] carries the age at the cut-off
        static = torch.cat([*map(F.one_hot, ids, self.categories), age], dim=1)
        scores = self.network(input_ids, inputs["visit_ids"], input_ids >= FIRST_CODE, inputs["times"], static)
        logits = self.mean + self.std * scores.float()
        loss = None if labels is None else self.objective.loss(logits, labels, num_items_in_batch)
        return SequenceClassifierOutput(loss=loss, logits=logits)
