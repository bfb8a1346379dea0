"""Forecasts for people who were held out, and the tables of scores that are made from them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.baselines.tabular import SIMPLE_MODELS
from ehrbert.evaluation.description import Description
from ehrbert.evaluation.disclosure import Disclosure
from ehrbert.evaluation.metrics import bootstrap_rmse, mean_gain, mean_with_interval, named, regression_scores
from ehrbert.evaluation.overlap import Overlap
from ehrbert.forecast.forecasts import Forecasts
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.study import Study
from ehrbert.timeline.arrays import run_starts
from ehrbert.timeline.records import ADULT_AGE
from ehrbert.training.presets import NO_TRANSFORMER

LEADING_COLUMNS = ["model", "target", "unit", "n", "rmse", "mae", "r2", "coverage"]


@dataclass
class Ablation:
    """Forecasts of some scored people with one input at a time taken away, as `evaluation/importance.py` makes them."""

    codes: np.ndarray  # the items that are inputs by themselves
    forecasts: np.ndarray  # [people, inputs, targets]; NaN where taking it away changes no input


@dataclass
class Experiment:
    command: str  # train, compare or evaluate
    settings: dict[str, Any]  # the command's options that reproduce it
    study: Study
    rows: np.ndarray  # the cohort's rows that were scored
    fold: np.ndarray  # of each of them
    forecasts: dict[str, Forecasts]  # by model; [rows, the cohort's targets], NaN for a target that it did not learn
    curves: pd.DataFrame  # model, fold, stage, epoch, step, training_loss, tuning_loss
    site: dict[str, pd.DataFrame] = field(default_factory=dict)  # from `evaluate`: unknown, shifts, recalibration
    overlap: Overlap | None = None  # with the people of a saved model, where one was scored or started from
    script: list[str] | None = None  # the command line of the example script that made it
    config: EHRBertConfig | None = None  # of the one model that was trained or scored
    people: np.ndarray | None = None  # marks those who were forecast, with a label or without; by default everyone
    checked: dict[str, Forecasts] = field(default_factory=dict)  # like `forecasts`, for the `check_rows`
    without: dict[str, Ablation] = field(default_factory=dict)  # by model
    own_models: dict[str, str] = field(default_factory=dict)  # the user's, and what each is

    @classmethod
    def of(
        cls,
        command: str,
        settings: dict[str, Any],
        study: Study,
        fold: np.ndarray,
        forecasts: dict[str, Forecasts],
        curves: pd.DataFrame,
        **more: Any,
    ) -> "Experiment":
        """From each person's `fold`, -1 if they are not scored, and the forecasts of `study.rows_of` the others."""
        person = study.cohort.windows.person
        rows = np.flatnonzero(fold[person] >= 0)
        scored, checked = (
            {name: found[part] for name, found in forecasts.items()}
            for part in (slice(len(rows)), slice(len(rows), None))
        )
        return cls(
            command,
            settings,
            study,
            rows,
            fold[person[rows]],
            scored,
            curves,
            people=fold >= 0,
            checked=checked,
            **more,
        )

    @cached_property
    def is_scored(self) -> np.ndarray:
        """[people], like `people`."""
        return np.ones(len(self.study.split), bool) if self.people is None else self.people

    @cached_property
    def person(self) -> np.ndarray:
        """Of each scored row."""
        return self.study.cohort.windows.person[self.rows]

    @cached_property
    def check_rows(self) -> np.ndarray:
        """The scored people's, among the windows of the study's checks."""
        return np.flatnonzero(self.is_scored[self.study.checks.windows.person])

    @cached_property
    def disclosure(self) -> Disclosure:
        return Disclosure.of(self.settings.get("min_cell"))

    @cached_property
    def description(self) -> Description:
        return Description.of(self.study, self.disclosure)

    @property
    def is_held_out(self) -> bool:
        """Whether the scored people are known to have been held out from all fitting."""
        if self.overlap is None:
            return True
        return self.overlap.is_checked and (self.overlap.is_own or self.command == "train")

    @cached_property
    def labels(self) -> np.ndarray:
        """[rows, targets], as `paired_labels`."""
        return paired_labels(self.study.cohort.labels[self.rows], self.forecasts)

    def models_of(self, target: int) -> list[str]:
        observed = ~np.isnan(self.labels[:, target])
        return [name for name, found in self.forecasts.items() if (~np.isnan(found.mean[observed, target])).any()]

    def scores(self, model: str, target: int, chosen: Any = slice(None)) -> dict[str, Any]:
        """One row of scores, over the `chosen` among the scored people."""
        found, label, entry = self.forecasts[model], self.labels[chosen, target], self.study.cohort.targets[target]
        everyone = self.study.cohort.labels[:, target]
        scores = regression_scores(found.mean[chosen, target], label, np.nanmax(everyone) - np.nanmin(everyone))
        scores["people"] = int(run_starts(self.person[chosen][~np.isnan(label)]).sum())
        scores |= dict.fromkeys(("coverage", "interval_width", "crps"), np.nan)
        if found.lower is not None and found.upper is not None and scores["n"]:
            observed = ~np.isnan(label)
            lower, upper, label = (
                values[observed] for values in (found.lower[chosen, target], found.upper[chosen, target], label)
            )
            if not np.isnan(width := (upper - lower).mean(dtype=float)):
                scores |= {"coverage": ((lower <= label) & (label <= upper)).mean(), "interval_width": width}
            if found.crps is not None:
                scores["crps"] = found.crps[chosen, target][observed].mean(dtype=float)
        return {"model": model, "target": entry["name"], "unit": entry["unit"]} | scores

    @cached_property
    def folds(self) -> pd.DataFrame:
        rows = [
            {"fold": fold} | self.scores(model, target, self.fold == fold)
            for target in range(self.labels.shape[1])
            for model in self.models_of(target)
            for fold in np.unique(self.fold)
        ]
        return _in_order(rows)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """Pooled over folds. `difference` is a model's RMSE less the best baseline's, with a paired 95% interval.

        `over_ehrbert` is the same against the default model. `crps_difference` is against the best CRPS of a baseline.
        """
        rows = []
        for target, label in enumerate(self.labels.T):
            if not (models := self.models_of(target)):
                continue
            errors = np.stack([self.forecasts[model].mean[:, target] - label for model in models], axis=1)
            known = ~np.isnan(label)
            draws = dict(zip(models, bootstrap_rmse(errors[known], person=self.person[known]).T, strict=True))
            scores = {model: self.scores(model, target) for model in models}
            best = min((m for m in models if m in SIMPLE_MODELS), key=lambda m: scores[m]["rmse"], default=None)
            self._compare_crps(scores, target)
            for model, row in scores.items():
                row |= dict(zip(("rmse_low", "rmse_high"), np.quantile(draws[model], [0.025, 0.975]), strict=True))
                if best is not None:
                    row |= {"best_baseline": best, "ratio": row["rmse"] / (scores[best]["rmse"] or np.nan)}
                for column, other in (("difference", best), ("over_ehrbert", "ehrbert")):
                    if other in scores:
                        ends = np.quantile(draws[model] - draws[other], [0.025, 0.975])
                        row |= named(column, np.append(row["rmse"] - scores[other]["rmse"], ends))
                rows.append(row)
        spread = self.folds.groupby(["model", "target"])[["rmse", "mae", "r2", "minmax_rmse"]].std().add_suffix("_sd")
        return _in_order(rows).join(spread, on=["model", "target"])

    def _compare_crps(self, scores: dict[str, dict[str, Any]], target: int) -> None:
        known = ~np.isnan(self.labels[:, target])
        each = {m: self.forecasts[m].arrays()["crps"][known, target] for m, row in scores.items() if row["crps"] >= 0}
        best = min(each.keys() & SIMPLE_MODELS, key=lambda model: (scores[model]["crps"], model), default=None)
        for model in each if best and len(np.unique(self.person[known])) > 1 else ():
            difference = mean_with_interval(each[model] - each[str(best)], np.ones(known.sum()), self.person[known])
            scores[model] |= {"crps_baseline": best} | named("crps_difference", difference)

    def transformer_gain(self, targets: list[str]) -> tuple[float, float, float] | None:
        """The share of RMSE that the transformer takes away, as a mean over `targets`, and its paired 95% interval."""
        if NO_TRANSFORMER not in self.forecasts:
            return None
        columns = [self.study.cohort.target_names.index(name) for name in targets]
        if not (columns := [column for column in columns if NO_TRANSFORMER in self.models_of(column)]):
            return None
        errors = [(self.forecasts[name].mean - self.labels)[:, columns] for name in ("ehrbert", NO_TRANSFORMER)]
        return mean_gain(errors[0], errors[1], self.person)

    @cached_property
    def adults(self) -> np.ndarray:
        """Marks the scored people to whom the thresholds apply."""
        cohort = self.study.cohort
        return cohort.records.age(cohort.windows[self.rows]) >= ADULT_AGE


def paired_labels(labels: np.ndarray, forecasts: dict[str, Forecasts]) -> np.ndarray:
    """A label counts only where every model that has the target forecast it, so that scores pair."""
    unpaired = np.zeros(labels.shape, bool)
    for found in forecasts.values():
        missing = np.isnan(found.mean)
        unpaired |= missing & ~missing.all(axis=0)
    return np.where(unpaired, np.nan, labels)


def _in_order(rows: list[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=None if rows else [*LEADING_COLUMNS, "minmax_rmse", "people"])
    return table[[*LEADING_COLUMNS, *(column for column in table if column not in LEADING_COLUMNS)]]
