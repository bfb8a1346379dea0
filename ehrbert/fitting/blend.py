"""Fit what the blend head holds besides the transformer: the linear forecast, and the share of each."""

from dataclasses import dataclass

import numpy as np
import torch

from ehrbert.features.columns import SummaryColumns
from ehrbert.features.encoded import EncodedWindows
from ehrbert.fitting.ridge import blocks, fit_linear
from ehrbert.forecast.inference import run_model
from ehrbert.model.heads import EHRBertBlendHead
from ehrbert.model.modeling_ehrbert import EHRBertForMultiTargetRegression

PRIOR_SD = 0.25
PEOPLE_FOR_HALF_TRUST = 1000  # with a label. Before tuning people speak, the share is 0 for none and 1/2 for many


@dataclass
class BlendFit:
    """The windows that a head is fitted to.

    Args:
        encoded, columns: Their inputs, and what the summaries among those are.
        labels: [windows, targets], on the model's scale.
        weights: [windows], like the next two; 0 for a window without a label.
        person: Whose each window is.
        is_train: Marks those of training people. The others are the tuning people's.
        was_trained: Whether the transformer had learnt to forecast from other people before.
    """

    encoded: EncodedWindows
    columns: SummaryColumns
    labels: np.ndarray
    weights: np.ndarray
    person: np.ndarray
    is_train: np.ndarray
    was_trained: bool

    def start(self, head: EHRBertBlendHead) -> None:
        """Before training: solve for the linear forecast, and freeze it."""
        self._fit_linear(head, self.weights * self.is_train)
        head.linear.requires_grad_(False)

    @torch.no_grad()
    def finish(self, model: EHRBertForMultiTargetRegression, rows: np.ndarray) -> np.ndarray:
        """After training: let tuning people set the transformer's share, and return the logits of `rows`.

        Only then do they join the linear fit, which would otherwise see fewer people than the baselines do.
        """
        head = model.head
        head.share.fill_(1)
        own, linear = run_model(model, self.encoded, rows), linear_logits(head, self.encoded, rows)
        weights = self.weights[rows] * ~self.is_train[rows]
        people = np.array([len(np.unique(self.person[self.is_train & ~np.isnan(column)])) for column in self.labels.T])
        prior = 0.5 * np.maximum(people / (people + PEOPLE_FOR_HALF_TRUST), self.was_trained)
        share = best_share(own - linear, self.labels[rows] - linear, weights, self.person[rows], prior)
        head.share.copy_(torch.from_numpy(share))
        self._fit_linear(head, self.weights)
        return linear + share * (own - linear)

    def _fit_linear(self, head: EHRBertBlendHead, weights: np.ndarray) -> None:
        weight, bias = fit_linear(self.encoded.columns["summaries"], self.labels, weights, self.person, self.columns)
        head.linear.load_state_dict(
            {"weight": torch.from_numpy(weight).float(), "bias": torch.from_numpy(bias).float()}
        )


@torch.no_grad()
def linear_logits(head: EHRBertBlendHead, encoded: EncodedWindows, rows: np.ndarray) -> np.ndarray:
    """[rows, targets]: the model without its transformer."""
    summaries = (torch.from_numpy(encoded.summaries(some)).to(head.share) for some in blocks(rows))
    return torch.cat([head.linear(block) for block in summaries]).float().cpu().numpy()


def best_share(
    difference: np.ndarray, residual: np.ndarray, weights: np.ndarray, person: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """For each target, the share from 0 to 1 of the transformer's `difference` from the linear forecast to keep.

    It is the slope of the linear forecast's `residual` on that difference, drawn toward `prior` by its standard error.
    """
    shares = prior.copy()
    for target, (offered, needed) in enumerate(zip(difference.T, residual.T, strict=True)):
        known = ~np.isnan(needed)
        offered, needed, weight = offered[known], needed[known], weights[known]
        if (size := weight @ offered**2) > 0:
            variance = (np.bincount(person[known], weight * offered * needed) ** 2).sum() / size**2
            slope = weight @ (offered * needed) / size
            shares[target] += PRIOR_SD**2 / (PRIOR_SD**2 + variance) * (slope - prior[target])
    return shares.clip(0, 1)
