"""Everyone who was eligible: who was measured, who was not and why, and weights that stand in for the unmeasured."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from ehrbert.cohort.followup import DIED, MEASURED, OUTCOMES
from ehrbert.cohort.selection import Cohort
from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.people import characteristics
from ehrbert.timeline.arrays import run_starts
from ehrbert.timeline.windows import Windows

ANY_TARGET = "any target"  # no target's name has a space
MOST_FITTED = 50_000  # windows that the chance of being measured is estimated from
MOST_WEIGHT = 10  # times that of someone with the average chance


def outcomes_of(cohort: Cohort, windows: Windows, labels: np.ndarray) -> np.ndarray:
    """[windows, targets + 1]: the place in `OUTCOMES` for each target of `labels`, and last for any of them."""
    known = np.column_stack([~np.isnan(labels), ~np.isnan(labels).all(axis=1)])
    return np.where(known, MEASURED, cohort.followup.without_a_label(windows, cohort.design.window_years)[:, None])


def followup_table(experiment: Experiment) -> pd.DataFrame:
    """Exact counts for each target and outcome, and the means at the cut-off of any group that is large enough.

    `people` counts each at their first cut-off. With an index file, `rows` counts all cut-offs.
    """
    cohort, table, rows = experiment.study.cohort, experiment.description.table, []
    outcomes, is_first = (
        outcomes_of(cohort, cohort.eligible, cohort.eligible_labels()),
        run_starts(cohort.eligible.person),
    )
    baseline = {name: table[name].to_numpy()[: len(is_first)] for name in ("age", "history_years", "history_visits")}
    for target, name in enumerate(cohort.target_names):
        for number, outcome in enumerate(OUTCOMES):
            chosen = outcomes[:, target] == number
            row = {"target": name, "outcome": outcome, "people": (chosen & is_first).sum(), "rows": chosen.sum()}
            for key, values in (baseline | {"last_value": cohort.eligible_last_readings[:, target]}).items():
                row[f"mean_{key}"] = experiment.disclosure.mean_and_sd(values[chosen & is_first])[0]
            rows.append(row)
    return pd.DataFrame(rows).drop(columns=[] if cohort.design.has_index_file else ["rows"])


def rounded_outcomes(experiment: Experiment, windows: Windows) -> pd.DataFrame:
    """For a page: the people of `windows` with each outcome, for any target and for each that someone has."""
    cohort, rules, windows = experiment.study.cohort, experiment.disclosure, windows[run_starts(windows.person)]
    outcomes, whole, rows = outcomes_of(cohort, windows, cohort.labeller(windows)), len(windows), []
    for name, column in zip([ANY_TARGET, *cohort.target_names], np.roll(outcomes, 1, axis=1).T, strict=True):
        if (counts := np.bincount(column, minlength=len(OUTCOMES)))[MEASURED] or name == ANY_TARGET:
            rows += [
                (name, outcome, rules.count(whole), rules.count(count, whole), rules.rounded_share(count, whole))
                for outcome, count in zip(OUTCOMES, counts, strict=True)
            ]
    return pd.DataFrame(rows, columns=["target", "outcome", "eligible", "people", "share"])


def by_outcome(experiment: Experiment) -> pd.DataFrame:
    """`characteristics` of the eligible people, by whether any target was measured. Empty if nearly all were."""
    cohort = experiment.study.cohort
    firsts = np.flatnonzero(run_starts(cohort.eligible.person))
    outcome = outcomes_of(cohort, cohort.eligible[firsts], cohort.eligible_labels()[firsts])[:, -1]
    columns = {name.capitalize(): firsts[outcome == number] for number, name in enumerate(OUTCOMES)}
    columns = {name: rows for name, rows in columns.items() if len(rows) >= experiment.disclosure.fewest}
    return characteristics(experiment, columns if len(columns) > 1 else {})


def _standardised(columns: list) -> Iterator[np.ndarray]:
    """Those that vary. One at a time, since a million people's table in float64 would take a gigabyte."""
    for column in columns:
        values = pd.Series(column, dtype=float)
        if (spread := values.std()) > 0:
            yield ((values - values.mean()) / spread).fillna(0).clip(-5, 5).to_numpy(np.float32)


def measurement_weights(experiment: Experiment) -> np.ndarray:
    """[scored rows, targets]: one over the chance of having a label; NaN for a target that too few lack, or have.

    The chance is from a logistic regression on what was known at the cut-off, among the eligible people who were not
    fitted and did not die first. It weights scores, and no forecast depends on it.
    """
    cohort, described, fewest = experiment.study.cohort, experiment.description, experiment.disclosure.fewest
    side = np.flatnonzero(experiment.is_scored[cohort.eligible.person])
    outcomes = outcomes_of(cohort, cohort.eligible[side], cohort.eligible_labels()[side])
    table, last = described.table.iloc[side], cohort.eligible_last_readings[side]
    quantities = [table["age"], *(np.log1p(table[name]) for name in ("history_years", "history_visits", "since_visit"))]
    columns = [*quantities, *last.T, *np.isnan(last).T, *pd.get_dummies(table[list(described.groupings)]).to_numpy().T]
    known = np.array(list(_standardised(columns))).reshape(-1, len(side)).T
    known *= 0.1**0.5  # ten times the usual penalty, whose own option is being renamed in scikit-learn
    scored = np.searchsorted(side, np.flatnonzero(cohort.has_label)[experiment.rows])
    weights = np.full(experiment.labels.shape, np.nan)
    for target, outcome in enumerate(outcomes.T[:-1]):
        alive = np.flatnonzero(outcome != DIED)
        alive = alive[:: len(alive) // MOST_FITTED + 1]
        is_measured = outcome[alive] == MEASURED
        if min(is_measured.sum(), (~is_measured).sum()) >= fewest and known.shape[1]:
            chance = LogisticRegression(max_iter=500).fit(known[alive], is_measured).predict_proba(known[scored])
            weights[:, target] = 1 / np.maximum(chance[:, 1], is_measured.mean() / MOST_WEIGHT)
    return weights
