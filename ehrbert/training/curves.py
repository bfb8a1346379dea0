"""Fit the small networks that bend each target's linear forecast, from that target's own history alone."""

from collections.abc import Callable

import numpy as np
import torch

from ehrbert.model.layers_ehrbert import EHRBertCurves, masked_mse
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.model.summaries_ehrbert import CODES, PERSON, SERIES, SETTING
from ehrbert.training.linear import FILTER_COLUMNS

STEPS, BATCH, LEARNING_RATE, WEIGHT_DECAY = 600, 128, 4e-3, 0.7


def own_columns(processor: EHRBertProcessor) -> np.ndarray:
    """[targets, columns]: where the summaries hold each target's filter and series, and the person's basic facts."""
    targets, sizes = len(processor.targets), processor.summaries or {}
    target, first_series = np.arange(targets)[:, None], FILTER_COLUMNS * targets
    series = first_series + len(SERIES) * target + np.arange(len(SERIES))
    first_fact = first_series + len(SERIES) * sizes["measurements"] + len(CODES) * sizes["codes"]
    facts = np.tile(first_fact + np.arange(len(SETTING) + len(PERSON)), (targets, 1))
    # Without measurements there are no series, and the filter's forecast fills their places.
    series = series if sizes["measurements"] else target.repeat(len(SERIES), axis=1)
    return np.hstack([target + targets * np.arange(FILTER_COLUMNS), series, facts])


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
