"""Who will cross: each threshold and condition, scored among the adults who do not meet it today."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.baselines.logistic import LOGISTIC, Logistic
from ehrbert.evaluation import metrics
from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.metrics import mean_with_interval, named, with_interval
from ehrbert.events.conditions import ANY, Rules, conditions_of
from ehrbert.forecast.forecasts import Threshold, thresholds_of
from ehrbert.timeline.records import ADULT_AGE

EVERYONE, NORMAL_TODAY = "everyone", "normal today"
CONTACTED = (5, 10, 20)  # percent of people
CUTS = np.array([1, 2, 3, 4, *range(5, 95, 5)]) / 100  # of the decision curves
SCORES = ["n", "events", "observed", "expected", "auroc", "brier", "calibration_error", "auroc_low", "auroc_high"]
SCORES += [f"{score}{end}" for score in ("expected_over_observed", "over_logistic") for end in ("", "_low", "_high")]
SCORES += [f"{score}_in_top_{share}" for score in ("found", "yield") for share in CONTACTED]
INDEPENDENT = ["brier_independent", *(f"brier_less_independent{end}" for end in ("", "_low", "_high"))]


@dataclass
class Crossing:
    """One model's probabilities of one threshold or condition, for the scored rows in which it can be judged."""

    model: str
    name: str  # of the condition, or of the threshold's target
    threshold: Threshold | None
    person: np.ndarray
    case: np.ndarray
    probability: np.ndarray  # as a user gets it
    expected: np.ndarray  # of being a case by the targets that were measured
    rule: str = ""
    independent: np.ndarray | None = None  # like `expected`, were the targets' errors independent
    logistic: "Crossing | None" = None
    among: str = NORMAL_TODAY

    @cached_property
    def scores(self) -> dict[str, Any]:
        """`over_logistic` is the AUROC less that of the logistic regression."""
        case, expected, person = self.case, self.expected.astype(float), self.person
        row = {"n": len(case), "events": int(case.sum()), "observed": case.mean(), "expected": expected.mean()}
        errors = (expected - case) ** 2
        row |= {"brier": errors.mean(), "calibration_error": metrics.calibration_error(expected, case)}
        if not 0 < case.sum() < len(case) or person[0] == person[-1]:
            return row
        auroc, influence = metrics.auroc_influence(self.probability, case)
        row |= named("auroc", with_interval(auroc, influence, person).clip(0, 1))
        ratio, _, high = mean_with_interval(expected, case, person)
        row |= named("expected_over_observed", ratio * np.exp(np.array([0, -1, 1]) * (high - ratio) / (ratio or 1)))
        for share in CONTACTED:
            chosen = metrics.contacted(self.probability, share / 100)
            row[f"found_in_top_{share}"], row[f"yield_in_top_{share}"] = chosen @ case / [case.sum(), chosen.sum()]
        if self.logistic is not None:
            other, its = metrics.auroc_influence(self.logistic.probability, case)
            row |= named("over_logistic", with_interval(auroc - other, influence - its, person))
        if self.independent is not None:
            others = (self.independent.astype(float) - case) ** 2
            difference = mean_with_interval(errors - others, np.ones(len(case)), person)
            row |= {"brier_independent": others.mean()} | named("brier_less_independent", difference)
        return row

    def beside(self, probability: np.ndarray) -> "Crossing":
        """With the logistic regression's `probability` for the same rows."""
        other = replace(self, model=LOGISTIC, probability=probability, expected=probability, independent=None)
        return replace(self, logistic=other)


def crossings_of(experiment: Experiment) -> list[Crossing]:
    """Of each model that gives probabilities: its conditions, and then its thresholds."""
    cohort, rows = experiment.study.cohort, experiment.rows
    fold, labels = np.full(len(cohort.windows), -1), cohort.labels.copy()
    fold[rows], labels[rows] = experiment.fold, experiment.labels
    labels[cohort.records.age(cohort.windows) < ADULT_AGE] = np.nan
    scoring = _Scoring(experiment, labels, Logistic.of(cohort, fold), {})
    found = (one for model in experiment.forecasts for one in (*scoring.conditions(model), *scoring.thresholds(model)))
    return [one for one in found if len(one.case)]


@dataclass
class _Scoring:
    experiment: Experiment
    labels: np.ndarray  # of the whole cohort's adults
    logistic: Logistic
    fitted: dict[tuple, np.ndarray]  # models with the same targets share a regression

    def _comparator(self, key: tuple, among: np.ndarray, case: np.ndarray, more: Any = None) -> np.ndarray:
        if key not in self.fitted:
            self.fitted[key] = self.logistic(among, case, more)[self.experiment.rows].astype(np.float32)
        return self.fitted[key]

    def conditions(self, model: str) -> Iterator[Crossing]:
        experiment, cohort, rows = self.experiment, self.experiment.study.cohort, self.experiment.rows
        if (risks := (found := experiment.forecasts[model]).risks) is None:
            return
        learnt = ~np.isnan(found.mean).all(axis=0)
        names = np.compress(learnt, cohort.target_names).tolist()
        rules = Rules(conditions_of(experiment.study.data.catalogue.to_dict()), names)
        is_forecast = np.ones((len(self.labels), len(names)), bool)  # a fold may lack a target
        is_forecast[rows] = ~np.isnan(found.mean[:, learnt])
        last, labels = (np.where(is_forecast, of[:, learnt], np.nan) for of in (cohort.last_readings, self.labels))
        later = rules.later(today := rules.today(last), labels)
        texts = [condition.rule for condition in rules.conditions]
        texts.append(" or ".join(name for name, rule in zip(rules.names, texts, strict=False) if rule))
        for number, (name, rule) in enumerate(zip(rules.names, texts, strict=True)):
            among, case = (today[:, number] == 0) & ~np.isnan(later[:, number]), later[:, number] == 1
            chosen = among[rows] & ~np.isnan(risks[:, number]).any(axis=1)
            if not chosen.any() or (name == ANY and sum(map(bool, texts[:-1])) < 2):
                continue
            probability, expected, independent = risks[chosen, number].T
            one = Crossing(
                model, name, None, experiment.person[chosen], case[rows][chosen], probability, expected, rule
            )
            if name == ANY or len({part.target for own in rules.conditions[number].clauses for part in own}) > 1:
                one.independent = independent
            open_to = (today == 0).astype(np.float32) if name == ANY else None  # which decides what `ANY` means
            yield one.beside(self._comparator((name, *names, is_forecast.all() or model), among, case, open_to)[chosen])

    def thresholds(self, model: str) -> Iterator[Crossing]:
        experiment, cohort, rows = self.experiment, self.experiment.study.cohort, self.experiment.rows
        probabilities = experiment.forecasts[model].probabilities or {}
        for target, entry in enumerate(cohort.targets):
            label, last, name = self.labels[:, target], cohort.last_readings[:, target], entry["name"]
            for threshold in thresholds_of(entry) if model in experiment.models_of(target) else ():
                if threshold.key(name) not in probabilities:
                    continue
                case, probability = threshold.is_beyond(label), probabilities[threshold.key(name)]
                groups = {
                    EVERYONE: ~np.isnan(label),
                    NORMAL_TODAY: ~np.isnan(label + last) & ~threshold.is_beyond(last),
                }
                for group, among in groups.items():
                    chosen = among[rows]
                    own = experiment.person[chosen], case[rows][chosen], (chances := probability[chosen]), chances
                    one = Crossing(model, name, threshold, *own, among=group)
                    yield (
                        one
                        if group == EVERYONE
                        else one.beside(self._comparator((name, threshold), among, case)[chosen])
                    )


def crossing_tables(crossings: list[Crossing]) -> dict[str, pd.DataFrame]:
    """The scores of thresholds and of conditions, and the decision curves of both. Counts are exact."""
    each = {
        (one.model, one.name, one.threshold, one.among, one.rule): one
        for own in crossings
        for one in (own, own.logistic)
        if one is not None
    }
    thresholds, conditions, curves = [], [], []
    for one in each.values():
        if one.threshold is None:
            conditions.append((key := {"model": one.model, "condition": one.name}) | {"rule": one.rule} | one.scores)
        else:
            key = {"model": one.model, "target": one.name, "threshold": one.threshold.column}
            thresholds.append(key | {"people": one.among} | one.scores)
        if one.among == NORMAL_TODAY:
            marks = one.probability >= CUTS[:, None], np.ones((1, len(one.case)))
            benefits = zip(CUTS, *(metrics.net_benefit(acted_on, one.case, CUTS) for acted_on in marks), strict=True)
            curves += [key | dict(zip(("cut", "net_benefit", "of_everyone"), row, strict=True)) for row in benefits]
    return {
        "thresholds": pd.DataFrame(thresholds, columns=["model", "target", "threshold", "people", *SCORES]),
        "conditions": pd.DataFrame(conditions, columns=["model", "condition", "rule", *SCORES, *INDEPENDENT]),
        "decision_curves": pd.DataFrame(
            curves, columns=["model", "condition", "target", "threshold", "cut", "net_benefit", "of_everyone"]
        ),
    }
