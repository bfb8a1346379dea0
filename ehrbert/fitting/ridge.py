"""The linear forecast that the network starts from: the Gaussian process's, plus a ridge regression."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import blas, lapack
from scipy.special import softmax

from ehrbert.features.columns import SummaryColumns

FOLDS = 4
PENALTIES = np.logspace(0.5, 6.5, 19)
FAVOURS = np.array([2.0, 8.0])  # how much larger the weights on a target's own history may be
SCREENING_PENALTY = 0.5  # for each label, in the first fit that tells which inputs matter
MOST_FREEDOM = 4  # of the input that matters most
MIN_SCALE = 0.3  # a rare code is not blown up to unit variance
ROWS_AT_ONCE = 2_000
TOLERANCE = 4  # settings whose error is within about this many labels' worth of the best share in the average


def blocks(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, len(rows) // ROWS_AT_ONCE + 1)


def column_scales(summaries: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the scale of each column, over `rows`."""
    mean, square = np.zeros((2, summaries.shape[1]))
    for some in blocks(rows):
        block = summaries[some].astype(np.float64)
        mean += block.sum(axis=0) / len(rows)
        square += np.einsum("ij,ij->j", block, block) / len(rows)
    return mean.astype(np.float32), np.sqrt(np.maximum(square - mean**2, MIN_SCALE**2)).astype(np.float32)


def fit_linear(
    summaries: np.ndarray, labels: np.ndarray, weights: np.ndarray, person: np.ndarray, columns: SummaryColumns
) -> tuple[np.ndarray, np.ndarray]:
    """Weights [targets, columns] and biases [targets].

    Args:
        summaries, labels: [windows, columns], and [windows, targets] with NaN where missing.
        weights: [windows]. One of weight 0 plays no part.
        person: [windows]. A person's windows share a fold.
        columns: What the summaries are.
    """
    targets, width = labels.shape[1], summaries.shape[1]
    centre, scale = column_scales(summaries, np.flatnonzero(weights > 0)[:: len(weights) // 20_000 + 1])

    def second_moments(chosen: np.ndarray, target: int) -> np.ndarray:
        total = np.zeros((width + 2, width + 2), order="F")
        for rows in filter(len, blocks(chosen)):
            block = np.ones((len(rows), width + 2), np.float32)
            block[:, :width] = (summaries[rows] - centre) / scale
            block[:, -1] = labels[rows, target] - summaries[rows, columns.process_mean(target)]
            block *= np.sqrt(weights[rows, None])
            total = blas.dsyrk(1, block.T, beta=1, c=total, lower=True, overwrite_c=True)
        return total

    weight, bias = np.zeros((targets, width)), np.zeros(targets)
    for target in range(targets):
        labelled = np.flatnonzero(~np.isnan(labels[:, target]) & (weights > 0))
        folds = (labelled[person[labelled] % FOLDS == fold] for fold in range(FOLDS))
        moments = [second_moments(rows, target) for rows in folds]
        solution = _ridge(moments, np.isin(np.arange(width), columns.history_of(target)), columns.sources())
        weight[target] = solution[:-1] / scale
        bias[target] = solution[-1] - weight[target] @ centre
        weight[target, columns.process_mean(target)] += 1
    return weight, bias


def _ridge(moments: list[np.ndarray], own: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Weights for [summaries, 1], from the lower half of each fold's second moments of [summaries, 1, residual].

    Averaging the settings that do about as well as the best is steadier than choosing one of them. In the last
    settings, each of the `sources` is penalised by how little it did in a first fit. One strong input would otherwise
    set a light penalty for all, and the noise of a hundred weak ones would add up.
    """

    def solve(total: np.ndarray) -> np.ndarray:
        def with_freedom(of_summaries: np.ndarray, *shares: float) -> np.ndarray:
            freedom = np.append(of_summaries, 30.0)[:, None]
            gram, wanted = total[:-1, :-1] * freedom * freedom.T, total[-1:, :-1].T * freedom
            return freedom * solve_penalised(gram, wanted, np.append(own, False), shares)

        solutions = [with_freedom(np.where(own, FAVOURS[0], 1.0), *(FAVOURS[0] / FAVOURS[1:]) ** 2)]
        first = solutions[0][:-1, np.searchsorted(PENALTIES[:-1] * 1.5, SCREENING_PENALTY * total[-2, -2])]
        size = np.sqrt(np.bincount(sources, first**2))[sources]
        solutions.append(with_freedom(MOST_FREEDOM * size / (size.max() or 1) + 1e-3))
        return np.hstack(solutions)  # [width + 1, settings]

    total, errors = sum(moments[1:], moments[0]), np.zeros((len(FAVOURS) + 1) * len(PENALTIES))
    for held_out in moments:
        solutions = np.vstack([solve(total - held_out), -np.ones(len(errors))])
        errors += (solutions * blas.dsymm(1, held_out, solutions, lower=True)).sum(axis=0)
    one_label = max(errors.min(), 1e-9) / total[-2, -2]
    return (solve(total) * softmax(-errors / (TOLERANCE * one_label))).sum(axis=1)


def solve_penalised(gram: np.ndarray, wanted: np.ndarray, own: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """[size, settings]: x such that (gram + penalty) x = wanted [size, 1]. It reads the lower half of `gram`.

    The settings are the PENALTIES, and then those again with each of `shares` of them on the few `own` columns.
    One rotation to tridiagonal form serves all, in a quarter of the time of an eigendecomposition.
    """
    work = 64 * len(gram)
    reflectors, diagonal, beside, scales, _ = lapack.dsytrd(gram, lower=True, lwork=work)
    reflectors = np.asfortranarray(reflectors[1:, :-1])

    def rotate(columns: np.ndarray, direction: str) -> np.ndarray:
        return np.vstack([columns[:1], lapack.dormqr("L", direction, reflectors, scales, columns[1:], work)[0]])

    marks = np.arange(len(gram))[:, None] == np.flatnonzero(own & bool(shares))
    rotated = rotate(np.hstack([wanted, marks]), "T")
    solved = np.stack([lapack.dgtsv(beside, diagonal + penalty, beside, rotated)[3] for penalty in PENALTIES])
    solutions, of_own = [solved[..., :1]], rotated[:, 1:].T @ solved
    for share in shares:  # by the Woodbury identity
        inner = np.eye(marks.shape[1]) / ((1 - share) * PENALTIES[:, None, None]) - of_own[..., 1:]
        solutions.append(solutions[0] + solved[..., 1:] @ np.linalg.solve(inner, of_own[..., :1]))
    return rotate(np.concatenate(solutions)[..., 0].T, "N")
