"""Fit what the correction head holds besides its correction: the linear forecast, and the curves that bend it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ehrbert.features.columns import SummaryColumns
from ehrbert.features.encoded import EncodedWindows
from ehrbert.fitting.ridge import blocks, column_scales, fit_linear
from ehrbert.model.heads import EHRBertCorrectionHead, EHRBertCurves
from ehrbert.model.objectives import masked_mse

STEPS, BATCH, LEARNING_RATE, WEIGHT_DECAY = 600, 128, 4e-3, 0.7


@dataclass
class CorrectionFit:
    """The windows that a head is fitted to.

    Args:
        encoded, columns: Their inputs, and what the summaries among those are.
        labels: [windows, targets], on the model's scale.
        weights: [windows], like the next two; 0 for a window without a label.
        person: Whose each window is.
        is_train: Marks those of training people. The others are the tuning people's.
    """

    encoded: EncodedWindows
    columns: SummaryColumns
    labels: np.ndarray
    weights: np.ndarray
    person: np.ndarray
    is_train: np.ndarray

    @torch.no_grad()
    def start(self, head: EHRBertCorrectionHead) -> None:
        """Before training: fit and freeze all that the correction is added to, and start the correction at 0."""
        train = self.is_train & (self.weights > 0)
        centre, scale = map(torch.from_numpy, column_scales(self.encoded.columns["summaries"], np.flatnonzero(train)))
        head.prepare(centre, scale, torch.tensor([self.columns.own(target) for target in range(self.labels.shape[1])]))
        self._fit_linear(head, self.weights * train)

        def scores_and_residual(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
            summaries = torch.from_numpy(self.encoded.summaries(rows))
            return head.standardise(summaries), torch.from_numpy(self.labels[rows]) - head.linear(summaries)

        fit_curves(head.curves, scores_and_residual, torch.from_numpy(self.weights * train))
        rows = np.flatnonzero(~self.is_train)
        found = [(head.curves(scores).mean(0), rest) for scores, rest in map(scores_and_residual, blocks(rows))]
        offered, residual = (torch.cat(parts).numpy() for parts in zip(*found, strict=True))
        share = trust_in_correction(offered, residual, self.weights[rows], self.person[rows])
        head.curves.shrink(torch.from_numpy(share))

    @torch.no_grad()
    def finish(self, head: EHRBertCorrectionHead, rows: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """After training: shrink the correction where it does not pay, and return what the `logits` of `rows` become.

        Only then do tuning people join the linear fit, which would otherwise see fewer people than the baselines do.
        """
        summaries = (torch.from_numpy(self.encoded.summaries(some)).to(head.scale.device) for some in blocks(rows))
        start = torch.cat([head.start(block) for block in summaries]).cpu().numpy()
        weights = self.weights[rows] * ~self.is_train[rows]
        share = trust_in_correction(logits - start, self.labels[rows] - start, weights, self.person[rows])
        head.shrink(torch.from_numpy(share))
        self._fit_linear(head, self.weights)
        return start + share * (logits - start)

    def _fit_linear(self, head: EHRBertCorrectionHead, weights: np.ndarray) -> None:
        weight, bias = fit_linear(self.encoded.columns["summaries"], self.labels, weights, self.person, self.columns)
        head.linear.load_state_dict(
            {"weight": torch.from_numpy(weight).float(), "bias": torch.from_numpy(bias).float()}
        )


@torch.enable_grad()
def fit_curves(
    curves: EHRBertCurves, examples: Callable[[np.ndarray], tuple[torch.Tensor, torch.Tensor]], weights: torch.Tensor
) -> None:
    """`examples` gives rows' standardised summaries and residuals. A step is too short to be worth a `Trainer`."""
    groups = [{"params": [layer.weight for layer in curves.layers]}]
    groups.append({"params": [layer.bias for layer in curves.layers], "weight_decay": 0})  # type: ignore[dict-item]
    optimiser = torch.optim.AdamW(groups, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, STEPS)
    for rows in torch.multinomial(weights, STEPS * BATCH, replacement=True).view(STEPS, BATCH):
        with torch.no_grad():
            scores, residual = examples(rows.numpy())
        masked_mse(curves(scores), residual).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    curves.requires_grad_(False)


def trust_in_correction(
    correction: np.ndarray, residual: np.ndarray, weights: np.ndarray, person: np.ndarray
) -> np.ndarray:
    """For each target, the share from 0 to 1 of the network's correction to keep, judged on people it never saw.

    It is the slope of the linear forecast's residual on the correction, drawn toward a prior by its standard error.
    """
    prior, prior_sd = 0.4, 0.3
    shares = np.full(residual.shape[1], prior)
    for target, (offered, needed) in enumerate(zip(correction.T, residual.T, strict=True)):
        known = ~np.isnan(needed)
        offered, needed, weight = offered[known], needed[known], weights[known]
        if (size := weight @ offered**2) > 0:
            variance = (np.bincount(person[known], weight * offered * needed) ** 2).sum() / size**2
            shares[target] += prior_sd**2 / (prior_sd**2 + variance) * (weight @ (offered * needed) / size - prior)
    return shares.clip(0, 1)
