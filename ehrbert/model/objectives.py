"""What a head learns from: the shape of its labels, its loss and its metric. Shapes: B people, L tokens, T targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ehrbert.errors import EHRBertError
from ehrbert.model.configuration_ehrbert import EHRBertConfig

IGNORED = -100  # in place of a class


class Objective:
    """A head's `objective`, which is all that `EHRBertTrainer` knows of it. A new kind of label needs only `loss`."""

    per_token = False  # whether labels are [B, L], and are padded and cut with the tokens

    def count(self, labels: Tensor) -> Tensor:
        """What the loss on `labels` is a mean over. The trainer adds these up over all parts of a step."""
        return labels.new_full((), len(labels), dtype=torch.long)

    def loss(self, logits: Tensor, labels: Tensor, count: Tensor | None = None) -> Tensor:
        """The sum of the losses of `logits` on `labels`, over `count`, which by default is that of these labels."""
        raise NotImplementedError

    def metrics(self, logits: Tensor, labels: Tensor) -> dict[str, float]:
        """Of the `logits` and `labels` of a whole data set. Its loss replaces a mean over uneven batches."""
        return {"loss": float(self.loss(logits, labels))}


class MaskedCodes(Objective):
    """Labels are [B, L]: the token that was masked, and -100 elsewhere."""

    per_token = True

    def count(self, labels: Tensor) -> Tensor:
        return (labels != IGNORED).sum()

    def loss(self, logits: Tensor, labels: Tensor, count: Tensor | None = None) -> Tensor:
        total = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
        return total / torch.as_tensor(self.count(labels) if count is None else count).clamp(min=1)


class TargetValues(Objective):
    """Labels are [B, T], or [B, cut-offs, horizons, T]: on the model's scale, and NaN where missing.

    `count` is for each target.
    """

    def count(self, labels: Tensor) -> Tensor:
        return (~labels.isnan()).flatten(0, -2).sum(0)

    def loss(self, logits: Tensor, labels: Tensor, count: Tensor | None = None) -> Tensor:
        check_shape(labels, "one number for each person and target", logits.shape)
        if count is not None and torch.as_tensor(count).shape != labels.shape[-1:]:
            raise EHRBertError("num_items_in_batch must count the labels of each target; one total gives a wrong loss")
        if labels.ndim > 2:  # a batch's few labels of a rare target, at full weight, would shake the whole encoder
            count = (self.count(labels) if count is None else torch.as_tensor(count)).float()
            count = (count * count.mean()).sqrt()
        return masked_mse(logits.flatten(0, -2), labels.flatten(0, -2), count)

    def metrics(self, logits: Tensor, labels: Tensor) -> dict[str, float]:
        """`Trainer` joins batches with unlike numbers of cut-offs by padding them with -100."""
        return super().metrics(logits, labels.masked_fill(labels == IGNORED, torch.nan))


@dataclass
class PersonLabels(Objective):
    """A class [B], a number [B], or several numbers or yes-or-no answers [B, num_labels], by `config.problem_type`."""

    config: EHRBertConfig

    def loss(self, logits: Tensor, labels: Tensor, count: Tensor | None = None) -> Tensor:
        (people, size), kind = logits.shape, self._problem_type(labels)
        if kind == "single_label_classification":
            check_shape(labels, "one class for each person", (people,), (people, 1))
            if labels.is_floating_point():
                raise EHRBertError("labels must be integers for classes; for a numeric label, say num_labels=1")
            losses = F.cross_entropy(logits, labels.long().flatten(), reduction="none")
        else:
            check_shape(labels, "one for each person and output", (people, size), *[(people,)] * (size == 1))
            labels = labels.float().view_as(logits)
            if kind == "regression":
                losses = ((logits - labels) / self.config.label_std).square().mean(1)
            else:
                losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)
        self.config.problem_type = kind
        return losses.sum() / (people if count is None else count)

    def metrics(self, logits: Tensor, labels: Tensor) -> dict[str, float]:
        found = super().metrics(logits, labels)
        if self.config.problem_type == "regression":
            return found | {"rmse": found["loss"] ** 0.5 * self.config.label_std}
        answers = logits > 0 if labels.shape == logits.shape else logits.argmax(1).view_as(labels)
        return found | {"accuracy": float((answers == labels).float().mean())}

    def _problem_type(self, labels: Tensor) -> str:
        """Where it is not set, as Transformers would guess it, but only a table of labels is taken for several."""
        if self.config.problem_type or self.config.num_labels == 1:
            return self.config.problem_type or "regression"
        is_table = labels.is_floating_point() and labels.ndim == 2
        return "multi_label_classification" if is_table else "single_label_classification"


def check_shape(labels: Tensor, meaning: str, *shapes: Sequence[int]) -> None:
    """Refuse labels that would only broadcast."""
    if labels.shape not in shapes:
        raise EHRBertError(f"labels must have the shape {list(shapes[0])}, {meaning}, and not {list(labels.shape)}")


def masked_mse(predictions: Tensor, labels: Tensor, counts: Tensor | None = None) -> Tensor:
    """Equation 2: each target's mean squared error over its labels that are not NaN, averaged over targets.

    `counts` [T] are the labels of the whole batch, when this is one part of it (accumulation, several ranks).
    """
    observed = ~labels.isnan()
    errors = (predictions.float() - labels.nan_to_num()).square() * observed
    return (errors.sum(0) / (observed.sum(0) if counts is None else counts).clamp(min=1)).mean()
