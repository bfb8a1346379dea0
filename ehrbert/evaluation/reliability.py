"""Whether forecasts, intervals and threshold probabilities came true, in groups that are large enough to publish."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import linregress

from ehrbert.evaluation.disclosure import SMALLEST, Ledger, round_count, share_floor, true_share
from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.subgroups import Z
from ehrbert.forecast.forecasts import thresholds_of

MOST_GROUPS = 10


def calibration_scores(experiment: Experiment, model: str, target: int) -> dict[str, Any]:
    """Bias and the slope of the label on the forecast, each with half its 95% interval; and coverage."""
    forecast, label = _pairs(experiment, model, target)
    error, scores = forecast - label, experiment.scores(model, target)
    row = {"bias": error.mean(), "bias_margin": Z * error.std(ddof=1) / np.sqrt(len(error))}
    row |= dict.fromkeys(("slope", "slope_margin", "coverage", "coverage_floor"), np.nan)
    if model != "mean" and np.ptp(forecast):  # the mean differs only between folds
        line = linregress(forecast, label)
        row |= {"slope": line.slope, "slope_margin": Z * line.stderr}
    if not np.isnan(scores["coverage"]):
        hits = round(scores["coverage"] * len(label))
        row |= {"coverage": true_share(hits, len(label)), "coverage_floor": share_floor(hits, len(label))}
    return row


def calibration_points(experiment: Experiment, models: list[str], targets: list[int]) -> pd.DataFrame:
    """The mean forecast and mean label of groups of people with like forecasts."""
    rows = []
    for target in targets:
        for model in (model for model in models if model in experiment.models_of(target)):
            forecast, label = _pairs(experiment, model, target)
            groups = np.clip(round_count(len(label)) // SMALLEST - 1, 1, MOST_GROUPS)  # no hint of the exact count
            for group in np.array_split(np.argsort(forecast, kind="stable"), groups):
                margin = Z * label[group].std(ddof=1) / np.sqrt(len(group))
                name = experiment.study.cohort.target_names[target]
                rows.append((model, name, forecast[group].mean(), label[group].mean(), margin))
    return pd.DataFrame(rows, columns=["model", "target", "forecast", "observed", "margin"])


def _pairs(experiment: Experiment, model: str, target: int) -> tuple[np.ndarray, np.ndarray]:
    forecast, label = experiment.forecasts[model].mean[:, target], experiment.labels[:, target]
    observed = ~np.isnan(label)
    return forecast[observed].astype(float), label[observed]


def threshold_tables(experiment: Experiment, model: str, targets: list[int]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The scores of each threshold that may be published, and the points of its calibration curve.

    A target's thresholds share a ledger, since two of them give the number of people between. People who are normal
    today are scored only on thresholds that everyone is scored on, so their cells lie within everyone's.
    """
    probabilities = experiment.forecasts[model].probabilities or {}
    scores = experiment.thresholds.set_index(["model", "target", "threshold", "people"]).to_dict("index")
    rows, points = [], []
    for target in targets:
        entry = experiment.study.cohort.targets[target]
        observed = ~np.isnan(experiment.labels[:, target]) & experiment.adults
        label, candidates = experiment.labels[observed, target], thresholds_of(entry)
        groups = {"everyone": np.ones(len(label), bool), "normal today": experiment.normal_today(target)[observed]}
        for people, chosen in groups.items():
            ledger = Ledger(len(label))
            for threshold in list(candidates):
                found, beyond = scores.get((model, entry["name"], threshold.column, people)), threshold.is_beyond(label)
                if found is None or np.isnan(share := ledger.share(beyond, chosen)):
                    candidates.remove(threshold)
                    continue
                key = {"target": entry["name"], "high": threshold.high, "value": threshold.value}
                row = key | {"people": people, "n": round_count(found["n"]), "observed": share}
                rows.append(row | {name: round(found[name], 2) for name in ("expected", "auroc", "brier")})
                if people == "everyone":
                    points += [
                        key | point for point in _curve(probabilities[threshold.column][observed, target], beyond)
                    ]
    keys = ["target", "high", "value"]
    return (
        pd.DataFrame(rows, columns=[*keys, "people", "n", "observed", "expected", "auroc", "brier"]),
        pd.DataFrame(points, columns=[*keys, "expected", "observed"]),
    )


def _curve(probability: np.ndarray, beyond: np.ndarray) -> list[dict[str, float]]:
    """Twentieths by probability, joined until each group, and what is left, has enough people on both sides."""
    order = np.argsort(probability, kind="stable")
    probability, beyond = probability[order], beyond[order]
    points, start = [], 0
    for stop in np.linspace(0, len(beyond), 2 * MOST_GROUPS + 1).astype(int)[1:]:
        share = true_share(beyond[start:stop].sum(), stop - start)
        rest = 0 if stop == len(beyond) else true_share(beyond[stop:].sum(), len(beyond) - stop)
        if not np.isnan(share + rest):
            points.append({"expected": round(probability[start:stop].mean(), 2), "observed": share})
            start = stop
    return points
