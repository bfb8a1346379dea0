"""The metrics, in NumPy, once. A label that is NaN is missing and is left out."""

import numpy as np

from ehrbert.timeline.arrays import run_starts

BOOTSTRAP_DRAWS = 2000
Z = 1.96


def regression_scores(forecast: np.ndarray, label: np.ndarray, span: float | None = None) -> dict[str, float]:
    """Scores of one target. `minmax_rmse`, the paper's, divides by `span`: by default the range of these labels."""
    observed = ~np.isnan(label)
    scores = {"n": int(observed.sum()), "missing_rate": float(1 - observed.mean())}
    if not observed.any():
        return scores | dict.fromkeys(("rmse", "mae", "r2", "bias", "minmax_rmse"), np.nan)
    label = label[observed]
    error = forecast[observed] - label
    mse, span = float(np.mean(error**2)), float(np.ptp(label) if span is None else span)
    return scores | {
        "rmse": mse**0.5,
        "mae": float(np.abs(error).mean()),
        "r2": float(1 - mse / label.var()) if np.ptp(label) else np.nan,
        "bias": float(error.mean()),
        "minmax_rmse": mse**0.5 / span if span else np.nan,
    }


def by_person(values: np.ndarray, person: np.ndarray | None) -> np.ndarray:
    """The sums of each person's rows, which lie together. Without `person`, each row is another's."""
    return values if person is None else np.add.reduceat(values, np.flatnonzero(run_starts(person)), dtype=float)


def mean_with_interval(sums: np.ndarray, counts: np.ndarray, person: np.ndarray) -> np.ndarray:
    """The total of `sums` over that of `counts`, and its 95% interval. A person's rows go together."""
    sums, counts = by_person(sums, person), by_person(counts, person)
    mean = sums.sum() / counts.sum()
    error = (sums - mean * counts).std(ddof=1) * np.sqrt(len(sums)) / counts.sum()
    return mean + np.array([0, -Z, Z]) * error


def named(score: str, values: np.ndarray) -> dict[str, float]:
    """A score and the ends of its interval, as columns."""
    return dict(zip((score, f"{score}_low", f"{score}_high"), values.tolist(), strict=True))


def bootstrap_rmse(errors: np.ndarray, seed: int = 0, person: np.ndarray | None = None) -> np.ndarray:
    """[draws, models] from errors [rows, models]. Every model meets the same resampled people, so they pair."""
    sums = _resampled_sums(by_person(np.column_stack([errors**2, np.ones(len(errors))]), person), seed)
    return np.sqrt(sums[:, :-1] / sums[:, -1:])


def _resampled_sums(table: np.ndarray, seed: int) -> np.ndarray:
    """[draws, columns]: the sums of `table` [people, columns] over people drawn with replacement."""
    rng, people = np.random.default_rng(seed), len(table)
    counts = (np.bincount(rng.integers(people, size=people), minlength=people) for _ in range(BOOTSTRAP_DRAWS))
    return np.array([count @ table for count in counts])


def mean_gain(errors: np.ndarray, others: np.ndarray, person: np.ndarray | None = None) -> tuple[float, float, float]:
    """1 less the mean ratio of two models' RMSE, and its paired 95% interval. Both errors are [rows, targets]."""
    squares = by_person(np.nan_to_num(np.hstack([errors, others]) ** 2), person)
    own, other = np.split(np.vstack([squares.sum(axis=0), _resampled_sums(squares, 0)]), 2, axis=1)
    gains = 1 - np.sqrt(np.divide(own, other, out=np.ones_like(own), where=other > 0)).mean(axis=1)
    low, high = np.quantile(gains[1:], [0.025, 0.975])
    return float(gains[0]), float(low), float(high)


def threshold_scores(probability: np.ndarray, beyond: np.ndarray) -> dict[str, float]:
    """Discrimination and calibration of the probability of being beyond a threshold."""
    from sklearn.metrics import roc_auc_score

    order = np.argsort(probability, kind="stable")
    tenths = np.array_split((probability - beyond)[order], 10)
    return {
        "n": len(beyond),
        "events": int(beyond.sum()),
        "observed": float(beyond.mean()),
        "expected": float(probability.mean()),
        "auroc": float(roc_auc_score(beyond, probability)) if 0 < beyond.sum() < len(beyond) else np.nan,
        "brier": float(np.mean((probability - beyond) ** 2)),
        "calibration_error": float(sum(abs(tenth.sum()) for tenth in tenths) / len(beyond)),
    }
