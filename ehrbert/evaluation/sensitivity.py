"""The scores again: weighted for who was measured, by later treatment, and from other cut-offs and horizons."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.clinical.treatments import treatments_among
from ehrbert.cohort.codes import new_after_cutoff
from ehrbert.cohort.labels import days
from ehrbert.evaluation.attrition import measurement_weights
from ehrbert.evaluation.experiment import Experiment, paired_labels
from ehrbert.evaluation.metrics import mean_with_interval, named
from ehrbert.forecast.forecasts import Forecasts

WEIGHTED, TREATMENT, HORIZON, FORWARD = "weighted", "treatment", "horizon", "forward cut-off"
COLUMNS = ["analysis", "group", "years", "model", "target", "people", "n", "rmse", "rmse_low", "rmse_high", "mae"]
COLUMNS += ["bias", "bias_low", "bias_high", "coverage"]


def sensitivity_scores(experiment: Experiment) -> pd.DataFrame:
    """A row for each analysis, group, model and target that has enough people. Counts are exact."""
    study, design, rows = experiment.study, experiment.study.cohort.design, []

    def score(key: dict[str, Any], target: int, weights: np.ndarray) -> list[dict[str, Any]]:
        scores = _scores(experiment, experiment.forecasts, experiment.labels, experiment.person, target, weights)
        return [key | {"years": design.gap_years} | row for row in scores]

    for target, weights in enumerate(measurement_weights(experiment).T):
        rows += score({"analysis": WEIGHTED}, target, np.nan_to_num(weights))
    for target, drugs, started in _treatments(experiment):
        sides = [
            score({"analysis": TREATMENT, "group": f"{verb} {drugs}"}, target, marks)
            for verb, marks in (("started", started), ("did not start", ~started))
        ]
        rows += [row for side in sides for row in side] if all(sides) else []  # or the small side would follow
    windows = study.checks.windows[experiment.check_rows]
    for years in np.unique(windows.years):
        here = np.flatnonzero(windows.years == years)
        forecasts = {name: found[here] for name, found in experiment.checked.items()}
        labels = paired_labels(study.checks.labels[experiment.check_rows[here]], forecasts)
        key = {"analysis": FORWARD if design.counts_back else HORIZON, "years": years}
        for target in range(labels.shape[1]):
            scores = _scores(experiment, forecasts, labels, windows.person[here], target, np.ones(len(here)))
            rows += [key | row for row in scores]
    return pd.DataFrame(rows, columns=COLUMNS)


def _scores(
    experiment: Experiment,
    forecasts: dict[str, Forecasts],
    labels: np.ndarray,
    person: np.ndarray,
    target: int,
    weights: np.ndarray,
) -> list[dict[str, Any]]:
    """Each model's scores on the rows that have a label and a weight."""
    chosen = np.flatnonzero(~np.isnan(labels[:, target]) & (weights > 0))
    label, person, weights = labels[chosen, target], person[chosen], weights[chosen].astype(float)
    if (people := len(np.unique(person))) < experiment.disclosure.fewest:
        return []
    rows, name = [], experiment.study.cohort.target_names[target]
    for model, found in forecasts.items():
        if np.isnan(error := found.mean[chosen, target] - label).any():
            continue
        row = {"model": model, "target": name, "people": people, "n": len(label)}
        row |= named("rmse", np.sqrt(mean_with_interval(weights * error**2, weights, person).clip(0)))
        row |= named("bias", mean_with_interval(weights * error, weights, person))
        row["mae"] = np.average(np.abs(error), weights=weights)
        if found.lower is not None and found.upper is not None:
            covered = (found.lower[chosen, target] <= label) & (label <= found.upper[chosen, target])
            if not np.isnan(found.lower[chosen, target]).any():  # a baseline has intervals at one horizon
                row["coverage"] = np.average(covered, weights=weights)
        rows.append(row)
    return rows


def _treatments(experiment: Experiment) -> Iterator[tuple[int, str, np.ndarray]]:
    """For each target: what its treatment is called, and the scored rows in which one was started."""
    study, cohort = experiment.study, experiment.study.cohort
    if not (drugs := [item for item, (*_, kind) in enumerate(cohort.records.items) if kind == "drug"]):
        return
    names = [f"{code} {study.code_names[code]}" for code, _, _ in map(cohort.records.items.__getitem__, drugs)]
    found = [treatments_among(names, target) for target in cohort.target_names]
    kinds, windows = np.zeros((len(cohort.records.items), len(found)), bool), cohort.windows[experiment.rows]
    kinds[drugs] = np.transpose([marks for _, marks in found])
    started = new_after_cutoff(
        cohort.records, windows, windows.cutoff + days(windows.years + cohort.design.window_years), kinds
    )
    for target, (called, _) in enumerate(found):
        yield target, called, started[:, target]
