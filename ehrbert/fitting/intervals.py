"""Intervals: how an error's size depends on the history, and then its quantiles among people not trained on."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import ndtri

from ehrbert.features.summaries import EVIDENCE
from ehrbert.forecast.calibration import ERROR_LEVELS, Calibration

# (first guess, lowest, highest). The limits make a sparser, staler or more distant forecast never the narrower one.
SPREAD_WEIGHTS = {
    "process_sd": (1.0, 0.3, None),
    "erratic": (0.5, 0, None),
    "since": (0.0, 0.01, None),
    "count": (0.0, None, -0.01),
    "years": (0.0, 0, None),
    "at_visit": (0.0, None, 0),
}
PRIOR_LABELS = 30
FEWEST_PAIRS = 20  # people with a label of both targets, for a correlation
POOLED_LABELS = 60  # a target with this many labels gives equal weight to its own errors and to those of all targets


def balance(observed: np.ndarray, scored: np.ndarray, at_visit: np.ndarray) -> np.ndarray:
    """Weights [windows, targets] under which intervals hold both on scored windows and for cut-offs at a visit.

    The two can differ much, since a record often ends in illness. The other windows only steady the estimate.
    """
    weights = (observed & scored[:, None]).astype(float)
    total = weights.sum(axis=0)
    for kind, share in ((~scored & at_visit, 1), (~scored & ~at_visit, 0.1)):
        chosen = observed & kind[:, None]
        weights += chosen * np.minimum((share * total + 5) / np.maximum(chosen.sum(axis=0), 1), 1)
    return weights


def with_quantiles(
    calibration: Calibration,
    evidence: np.ndarray,
    logits: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    person: np.ndarray,
    targets: np.ndarray,
) -> Calibration:
    """`calibration`, with new quantiles for the outputs `targets`, from windows of people who were not trained on.

    `logits` and `labels` [windows, outputs] are on the model's scale. The rest is as in `conformal_quantiles`.
    """
    errors, fitted = _scaled_errors(calibration, evidence, logits, labels), list(calibration.targets)
    for target, quantiles in zip(targets, conformal_quantiles(errors[:, targets], weights, person), strict=True):
        fitted[target] = replace(fitted[target], quantiles=quantiles.round(5).tolist(), bends=None)
    return replace(calibration, targets=fitted)


def with_correlations(
    calibration: Calibration, evidence: np.ndarray, logits: np.ndarray, labels: np.ndarray, person: np.ndarray
) -> Calibration:
    """`calibration`, with the correlation of each two targets' errors where enough people have both."""
    errors = pd.DataFrame(_scaled_errors(calibration, evidence, logits, labels))
    scores, known = ndtri(errors.rank() / (errors.count() + 1)), errors.notna().to_numpy()
    people = np.array([[len(np.unique(person[one & other])) for one in known.T] for other in known.T])
    found = np.where(people >= FEWEST_PAIRS, scores.corr(), np.nan) * people / (people + 3)  # nearer 0 where few
    names, fitted = calibration.processor.target_names, []
    for fit, row in zip(calibration.targets, found.round(4).tolist(), strict=True):
        own = {name: value for name, value in zip(names, row, strict=True) if not np.isnan(value)}
        fitted.append(replace(fit, correlations=(fit.correlations or {}) | own))
    return replace(calibration, targets=fitted)


def _scaled_errors(
    calibration: Calibration, evidence: np.ndarray, logits: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    mean, spread = calibration.centre_and_spread(evidence, logits)
    return (calibration.processor.unscale(labels) - mean) / spread


def fit_spread(terms: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weights for `spread_terms` [labels, terms] that maximise the errors' Laplace likelihood."""
    guess, low, high = zip(
        *(SPREAD_WEIGHTS[name] for name in EVIDENCE), (0.0, None, None), (0.0, None, None), strict=True
    )
    prior = PRIOR_LABELS * np.append(np.ones(len(guess) - 1), 0)

    def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_spread, away = terms @ coefficients, coefficients - guess
        scaled = (np.abs(errors) + 1e-4) * np.exp(-log_spread)
        value = weights @ (log_spread + scaled) + prior @ away**2 / 2
        return value / weights.sum(), ((weights * (1 - scaled)) @ terms + prior * away) / weights.sum()

    return minimize(loss, guess, jac=True, bounds=list(zip(low, high, strict=True))).x


def conformal_quantiles(errors: np.ndarray, weights: np.ndarray, person: np.ndarray) -> np.ndarray:
    """[targets, ERROR_LEVELS] of scaled errors [windows, targets], which are NaN without a label.

    The quantiles are those of split conformal prediction, with each person counted as one draw. `weights` are
    for each window, or for each window and target. A target with few
    labels leans on the errors of all targets together, which their spreads have put on one scale.
    """

    def quantiles(values: np.ndarray, shares: np.ndarray, draws: int) -> np.ndarray:
        order = np.argsort(values)
        ranks = (np.cumsum(shares[order]) - shares[order] / 2) / shares.sum()
        levels = (ERROR_LEVELS * (draws + 1) - 0.5) / draws
        # Staying inside the outermost errors keeps any one person's out of the checkpoint.
        edge = min(1 / len(values), 0.25)
        return np.interp(levels.clip(ranks[0] + edge, ranks[-1] - edge), ranks, values[order])

    observed = ~np.isnan(errors)
    shares = np.broadcast_to(weights.reshape(len(errors), -1), errors.shape)
    people = [len(np.unique(person[column])) for column in observed.T]
    pooled = quantiles(errors[observed], shares[observed], sum(people))
    table = np.tile(pooled, (errors.shape[1], 1))
    for target, (column, count) in enumerate(zip(observed.T, people, strict=True)):
        if count:
            own = quantiles(errors[column, target], shares[column, target], count)
            table[target] += count / (count + POOLED_LABELS) * (own - pooled)
    return table + 1e-4 * np.arange(len(ERROR_LEVELS))  # strictly rising, even where errors tie
