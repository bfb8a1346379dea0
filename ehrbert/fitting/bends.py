"""Bends each target's distribution at its thresholds, so that as many people cross them as are expected to."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize_scalar

from ehrbert.forecast.calibration import Calibration, TargetCalibration
from ehrbert.forecast.forecasts import Threshold, thresholds_of

FEWEST_CASES, CASES_FOR_HALF_TRUST = 20, 50
REACH = 4  # typical errors beyond the outermost thresholds, over which a bend fades
MOST_OVERFIT = 0.9  # training people count unless their errors are smaller than this share of the others'


def with_bends(
    calibration: Calibration,
    evidence: np.ndarray,
    logits: np.ndarray,
    labels: np.ndarray,
    last: np.ndarray,
    weights: np.ndarray,
    is_train: np.ndarray,
) -> Calibration:
    """`calibration`, with bends fitted among the windows whose `last` reading was short of each threshold.

    `logits` and `labels` are on the model's scale. They, `last` and `weights` are [windows, outputs].
    """
    processor, fitted = calibration.processor, []
    mean, spread = calibration.centre_and_spread(evidence, logits)
    values = processor.unscale(labels + 1e-5)  # rounding must not have tipped a label of 130 below 130
    for target, (entry, fit) in enumerate(zip(processor.target_entries, calibration.targets, strict=True)):
        known = np.flatnonzero(~np.isnan(values[:, target] + last[:, target]) & (weights[:, target] > 0))
        columns = np.array([table[known, target] for table in (values, last, mean, spread, weights)])
        thresholds = sorted({one.value: one for one in thresholds_of(entry)}.values(), key=lambda one: one.value)
        fitted.append(replace(fit, bends=_bends(replace(fit, bends=None), thresholds, columns, is_train[known])))
    return replace(calibration, targets=fitted)


def _bends(
    fit: TargetCalibration, thresholds: list[Threshold], columns: np.ndarray, is_train: np.ndarray
) -> list[list[float]] | None:
    if not thresholds or is_train.all():
        return None
    errors = np.abs(columns[0] - columns[2]) / columns[3]
    if is_train.any() and errors[is_train].mean() < MOST_OVERFIT * errors[~is_train].mean():
        columns = columns[:, ~is_train]
    size = float(f"{columns[3].mean():.2g}")
    knots = np.array(
        [thresholds[0].value - REACH * size, *(one.value for one in thresholds), thresholds[-1].value + REACH * size]
    )
    room = np.minimum(0.4 * np.minimum(np.diff(knots)[:-1], np.diff(knots)[1:]), size)  # the values keep their order
    shifts = [
        _shift(fit, one, columns[:, ~one.is_beyond(columns[1])], most)
        for one, most in zip(thresholds, room, strict=True)
    ]
    return np.column_stack([knots, knots + np.pad(shifts, 1)]).round(5).tolist() if any(shifts) else None


def _shift(fit: TargetCalibration, threshold: Threshold, columns: np.ndarray, most: float) -> float:
    values, _, mean, spread, weights = columns
    observed = weights @ (values < threshold.value)
    if (cases := min(observed, weights.sum() - observed)) < FEWEST_CASES:
        return 0.0

    def misfit(shift: float) -> float:
        return (weights @ fit.share_below(threshold.value + shift, mean, spread) - observed) ** 2

    best = minimize_scalar(misfit, bounds=(-most, most), options={"xatol": most / 200}).x
    return float(best * cases / (cases + CASES_FOR_HALF_TRUST))
