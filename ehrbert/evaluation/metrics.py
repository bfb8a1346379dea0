"""The metrics, in NumPy, once. A label that is NaN is missing and is left out."""

import numpy as np

from ehrbert.timeline.arrays import run_starts

BOOTSTRAP_DRAWS, MOST_RESAMPLED = 2000, 20_000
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
    rng = np.random.default_rng(seed)
    if len(table) > MOST_RESAMPLED:  # so many random groups of people give sums with the same spread, sooner
        group = rng.permutation(len(table)) % MOST_RESAMPLED
        table = np.column_stack([np.bincount(group, column) for column in table.T])
    people = len(table)
    counts = (np.bincount(rng.integers(people, size=people), minlength=people) for _ in range(BOOTSTRAP_DRAWS))
    return np.array([count @ table for count in counts])


def mean_gain(errors: np.ndarray, others: np.ndarray, person: np.ndarray | None = None) -> tuple[float, float, float]:
    """1 less the mean ratio of two models' RMSE, and its paired 95% interval. Both errors are [rows, targets]."""
    squares = by_person(np.nan_to_num(np.hstack([errors, others]) ** 2), person)
    own, other = np.split(np.vstack([squares.sum(axis=0), _resampled_sums(squares, 0)]), 2, axis=1)
    gains = 1 - np.sqrt(np.divide(own, other, out=np.ones_like(own), where=other > 0)).mean(axis=1)
    low, high = np.quantile(gains[1:], [0.025, 0.975])
    return float(gains[0]), float(low), float(high)


def auroc_influence(probability: np.ndarray, case: np.ndarray) -> tuple[float, np.ndarray]:
    """The area under the ROC curve, and each row's part in its error, as in DeLong's method. Ties count half."""
    influence = np.empty(len(case))
    for side, sign in ((~case, -1), (case, 1)):
        others = np.sort(probability[~side])
        above = sum(np.searchsorted(others, probability[side], end) for end in ("left", "right")) / 2 / len(others)
        influence[side] = sign * (above - np.mean(above)) / side.sum()
    return float(np.mean(above)), influence


def with_interval(value: float, influence: np.ndarray, person: np.ndarray) -> np.ndarray:
    """A score and the ends of its 95% interval, from each row's `influence` on it. A person's rows go together."""
    return value + np.array([0, -Z, Z]) * np.linalg.norm(by_person(influence, person))


def calibration_error(probability: np.ndarray, case: np.ndarray) -> float:
    """The mean distance of the share of cases from the mean probability, over tenths by probability."""
    tenths = np.array_split((probability - case)[np.argsort(probability, kind="stable")], 10)
    return float(sum(abs(tenth.sum()) for tenth in tenths) / len(case))


def contacted(probability: np.ndarray, share: float) -> np.ndarray:
    """How far each row is among the `share` with the highest probability. Those who tie at the edge count in part."""
    size = max(round(share * len(probability)), 1)
    edge = np.partition(probability, -size)[-size]
    return (probability > edge) + (probability == edge) * (size - (probability > edge).sum()) / (
        probability == edge
    ).sum()


def net_benefit(acted_on: np.ndarray, case: np.ndarray, cut: np.ndarray) -> np.ndarray:
    """Vickers and Elkin's, at each `cut`, from who is `acted_on` there [cuts, rows]."""
    return (acted_on @ case.astype(float) - acted_on @ (1.0 - case) * cut / (1 - cut)) / len(case)
