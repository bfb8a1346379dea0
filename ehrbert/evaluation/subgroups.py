"""One model's error, bias and coverage in each group of people, by target and over all targets."""

import numpy as np
import pandas as pd

from ehrbert.evaluation.disclosure import Ledger
from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.metrics import mean_with_interval, named
from ehrbert.timeline.arrays import run_starts

ALL_TARGETS = "all targets"  # no target's name has a space
EVERYONE = "Everyone"
COLUMNS = ["target", "heading", "group", "n", "coverage_floor"]
COLUMNS += [f"{score}{end}" for score in ("rmse", "bias", "coverage") for end in ("", "_low", "_high")]


def subgroup_scores(experiment: Experiment, model: str, targets: list[int]) -> pd.DataFrame:
    """Over `ALL_TARGETS`, each error is first divided by its target's RMSE among everyone."""
    cohort, found, labels = experiment.study.cohort, experiment.forecasts[model], experiment.labels[:, targets]
    described, rules, person = experiment.description, experiment.disclosure, experiment.person
    people, errors = (
        described.table.iloc[np.flatnonzero(cohort.has_label)[experiment.rows]],
        found.mean[:, targets] - labels,
    )
    covered = None
    if found.lower is not None and found.upper is not None:
        covered = (found.lower[:, targets] <= labels) & (labels <= found.upper[:, targets])
    groupings = {"": {EVERYONE: np.ones(len(people), dtype=bool)}}
    for name, heading in described.groupings.items():
        if len(groups := people[name].cat.categories) > 1:
            groupings[heading] = {group: (people[name] == group).to_numpy() for group in groups}
    scales = np.maximum(np.sqrt(np.nanmean(errors**2, axis=0)), 1e-12) if targets else 1
    columns: dict[str, tuple] = {cohort.target_names[target]: (place, 1) for place, target in enumerate(targets)}
    columns[ALL_TARGETS] = (np.arange(len(targets)), scales)

    rows = []
    for heading, groups in groupings.items():
        published = np.zeros(errors.shape, dtype=bool)  # the labels behind the coverages given so far
        for name, (place, scale) in columns.items():
            own = ~np.isnan(errors) & np.isin(np.arange(len(targets)), place)
            ledger = Ledger(own.sum(), rules)
            for group, members in groups.items():
                chosen = own & members[:, None]
                if (size := run_starts(person[chosen.any(axis=1)]).sum()) < rules.fewest:
                    continue
                row = {"target": name, "heading": heading, "group": group, "n": rules.count(size)}
                row |= named("rmse", np.sqrt(_mean((errors / scale) ** 2, chosen, person).clip(0)))
                row |= named("bias", _mean(errors / scale, chosen, person))
                if covered is not None:
                    row["coverage_floor"] = rules.share_floor(covered[chosen].sum(), chosen.sum())
                    # Over all targets, less the targets that are given, must leave no small count either.
                    rest = covered[chosen & ~published]
                    hidden = min(rest.sum(), (~rest).sum()) >= rules.step or not len(rest) or rules.step == 1
                    if hidden and not np.isnan(share := ledger.share(covered[own], chosen[own])):
                        row |= named("coverage", _mean(covered, chosen, person).clip(0, 1).round(2)) | {
                            "coverage": share
                        }
                        published |= chosen
                rows.append(row)
    return pd.DataFrame(rows, columns=COLUMNS)


def _mean(values: np.ndarray, chosen: np.ndarray, person: np.ndarray) -> np.ndarray:
    """The mean of the chosen among `values` [rows, targets], and its 95% interval."""
    rows = chosen.any(axis=1)
    return mean_with_interval(values[rows].sum(axis=1, where=chosen[rows]), chosen[rows].sum(axis=1), person[rows])
