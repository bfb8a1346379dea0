"""Whether forecasts, intervals and threshold probabilities came true, in groups that are large enough to publish."""

from typing import Any

import numpy as np
import pandas as pd

from ehrbert.evaluation.crossing import EVERYONE, Crossing
from ehrbert.evaluation.disclosure import MIN_CELL, Disclosure, Ledger
from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.metrics import mean_with_interval

MOST_GROUPS = 10


def calibration_scores(experiment: Experiment, model: str, target: int) -> dict[str, Any]:
    """Bias and the slope of the label on the forecast, each with half its 95% interval; and coverage."""
    (forecast, label, person), rules = _pairs(experiment, model, target), experiment.disclosure
    row = dict.fromkeys(("slope", "slope_margin", "coverage", "coverage_floor"), np.nan)
    row["bias"], row["bias_margin"] = _with_margin(forecast - label, np.ones(len(label)), person)
    if model != "mean" and np.ptp(forecast):  # the mean differs only between folds
        centred = forecast - forecast.mean()
        row["slope"], row["slope_margin"] = _with_margin(centred * (label - label.mean()), centred**2, person)
    if not np.isnan(coverage := experiment.scores(model, target)["coverage"]):
        hits = round(coverage * len(label))
        row |= {"coverage": rules.true_share(hits, len(label)), "coverage_floor": rules.share_floor(hits, len(label))}
    return row


def _with_margin(sums: np.ndarray, counts: np.ndarray, person: np.ndarray) -> tuple[float, float]:
    mean, _, high = mean_with_interval(sums, counts, person)
    return mean, high - mean


def calibration_points(experiment: Experiment, models: list[str], targets: list[int]) -> pd.DataFrame:
    """The mean forecast and mean label of groups of people with like forecasts."""
    rows, rules = [], Disclosure(max(experiment.disclosure.step, MIN_CELL))  # smaller groups would only be noise
    for target in targets:
        for model in (model for model in models if model in experiment.models_of(target)):
            (forecast, label, person), name = (
                _pairs(experiment, model, target),
                experiment.study.cohort.target_names[target],
            )
            groups = np.clip(
                rules.count(len(np.unique(person))) // rules.step - 1, 1, MOST_GROUPS
            )  # no hint of the exact count
            for group in map(np.sort, np.array_split(np.argsort(forecast, kind="stable"), groups)):
                if experiment.disclosure.are_enough(person[group]):
                    observed = _with_margin(label[group], np.ones(len(group)), person[group])
                    rows.append((model, name, forecast[group].mean(), *observed))
    return pd.DataFrame(rows, columns=["model", "target", "forecast", "observed", "margin"])


def _pairs(experiment: Experiment, model: str, target: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The forecasts that have a label, those labels, and whose they are."""
    forecast, label = experiment.forecasts[model].mean[:, target], experiment.labels[:, target]
    observed = ~np.isnan(label)
    return forecast[observed].astype(float), label[observed], experiment.person[observed]


def threshold_tables(crossings: list[Crossing], model: str, rules: Disclosure) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The scores among all adults of each threshold that may be published, and the points of its calibration curve.

    A target's thresholds share a ledger, since two of them give the number of people between.
    """
    rows, points, ledgers = [], [], dict[str, Ledger]()
    for one in crossings:
        if one.model != model or one.among != EVERYONE or one.threshold is None or not rules.are_enough(one.person):
            continue
        ledger = ledgers.setdefault(one.name, Ledger(len(one.case), rules))
        if not np.isnan(share := ledger.share(one.case, np.ones(len(one.case), bool))):
            key = {"target": one.name, "high": one.threshold.high, "value": one.threshold.value}
            scores = {name: round(one.scores.get(name, np.nan), 2) for name in ("expected", "auroc", "brier")}
            rows.append(key | {"n": rules.count(len(np.unique(one.person))), "observed": share} | scores)
            points += [key | point for point in probability_curve(one.probability, one.case, one.person, rules)]
    keys = ["target", "high", "value"]
    return (
        pd.DataFrame(rows, columns=[*keys, "n", "observed", "expected", "auroc", "brier"]),
        pd.DataFrame(points, columns=[*keys, "expected", "observed"]),
    )


def probability_curve(
    probability: np.ndarray, beyond: np.ndarray, person: np.ndarray, rules: Disclosure
) -> list[dict[str, float]]:
    """Twentieths by probability, joined until each group, and what is left, has enough people on both sides."""
    order = np.argsort(probability, kind="stable")
    probability, beyond, person = probability[order], beyond[order], person[order]
    points, start, rules = [], 0, Disclosure(rules.fewest)
    for stop in np.linspace(0, len(beyond), 2 * MOST_GROUPS + 1).astype(int)[1:]:
        share = rules.true_share(beyond[start:stop].sum(), stop - start)
        rest = 0 if stop == len(beyond) else rules.true_share(beyond[stop:].sum(), len(beyond) - stop)
        if not np.isnan(share + rest) and rules.are_enough(person[start:stop]):
            points.append({"expected": round(probability[start:stop].mean(), 2), "observed": share})
            start = stop
    return points
