"""The baseline `ridge`: a ridge regression that is tuned by its leave-one-out error."""

from collections.abc import Callable

import numpy as np

from ehrbert.fitting.ridge import blocks, column_scales
from ehrbert.timeline.arrays import run_starts

RIDGE_PENALTIES = np.logspace(0, 6, 19)
FAVOURS = np.array([1, 3, 10])  # the penalty of the target's own history is divided by the square of one of these


def fit_ridge(
    known: np.ndarray, labels: np.ndarray, own: np.ndarray, person: np.ndarray | None
) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
    """The function that forecasts, and each row's forecast by a fit without it. The arguments are a `Problem`'s.

    One decomposition serves every setting. A penalty only shifts the eigenvalues, and a lighter one for the few `own`
    columns is a change of low rank, which the Woodbury identity undoes.
    """
    everyone, usual = np.arange(len(labels)), labels.mean()
    centre, scale = column_scales(known, everyone)
    parts = [(rows, (known[rows] - centre) / scale) for rows in blocks(everyone)]
    gram, cross = np.zeros((len(centre), len(centre))), np.zeros(len(centre))
    for rows, block in parts:
        exact = block.astype(np.float64)
        gram += exact.T @ exact
        cross += (labels[rows] - usual) @ exact
    values, vectors = np.linalg.eigh(gram)
    # On those axes, a setting's inverse is diag(shrink) + more' diag(gain) more.
    shrink = 1 / (values + RIDGE_PENALTIES[:, None])  # [penalties, columns]
    more = shrink[:, None] * vectors[own]  # [penalties, own, columns]
    sizes, turn = np.linalg.eigh(more @ vectors[own].T)
    more, relief = turn.mT @ more, (1 - 1 / FAVOURS**2)[:, None, None] * RIDGE_PENALTIES[:, None]
    gain = relief / (1 - relief * sizes)  # [favours, penalties, own]
    wanted = cross @ vectors
    weights = (shrink * wanted + np.einsum("fpo,poc->fpc", gain * (more @ wanted), more)).reshape(-1, len(centre))

    def through_inverse(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """[rows, settings]: each row of `first`, times each setting's inverse, times that of `second`."""
        left = np.tensordot(first, more, (1, 2))
        both = left * (left if second is first else np.tensordot(second, more, (1, 2)))
        return ((first * second @ shrink.T)[:, None] + np.einsum("rpo,fpo->rfp", both, gain)).reshape(len(first), -1)

    errors, axes = np.empty((len(labels), len(weights))), vectors.astype(np.float32)  # enough to choose by
    for rows, block in parts:
        scores = (block @ axes).astype(np.float64)
        residuals = labels[rows, None] - usual - scores @ weights.T
        if person is None:
            errors[rows] = residuals / (1 - through_inverse(scores, scores) - 1 / len(labels))
            continue
        starts = run_starts(person[rows])  # a person's rows are taken to be alike, and are left out together
        count, their_scores, their_residuals = (
            np.add.reduceat(values, np.flatnonzero(starts))[np.cumsum(starts) - 1]
            for values in (np.ones((len(rows), 1)), scores, residuals)
        )
        leverage = np.minimum(through_inverse(scores, their_scores) + count / len(labels), 0.99)
        errors[rows] = residuals + their_residuals / count * leverage / (1 - leverage)
    chosen = (errors**2).sum(axis=0).argmin()
    best = vectors @ weights[chosen]
    return (lambda asked: usual + (asked - centre) / scale @ best), labels - errors[:, chosen]
