"""The baselines that a reviewer asks for, on each person's summaries. Each is tuned on the people it is fitted to."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold, KFold

from ehrbert.baselines.codes import CodeRidge
from ehrbert.baselines.intervals import own_intervals
from ehrbert.baselines.mixed import forecast_mixed
from ehrbert.baselines.ridge import fit_ridge
from ehrbert.baselines.threads import side_by_side
from ehrbert.cohort.selection import Cohort
from ehrbert.fitting.ridge import blocks
from ehrbert.fitting.vocabulary import InputSettings, fit_processor
from ehrbert.forecast.forecasts import Forecasts
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.study import Study
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import Windows

log = logging.getLogger("ehrbert")

SUMMARIES = {"measurements": 60, "codes": 300}
MAX_PEOPLE = 100_000  # beyond this the fits no longer change, and only their cost grows
PEOPLE_AT_ONCE = 20_000  # who are forecast
MOST_ERRORS = 20_000  # that the mixed model's intervals are made from
TREE_DEPTHS, TREE_FOLDS, TREE_COLUMNS = (2, 4), 3, 80


@dataclass
class Problem:
    """One target's `labels`, and the summaries of the people who have them."""

    known: np.ndarray
    labels: np.ndarray
    own: np.ndarray  # marks the columns that summarise this target
    seed: int
    person: np.ndarray | None = None  # whose each row is, if some have several: tuning leaves those out together


@dataclass
class Fit:
    """A fitted baseline.

    Args:
        forecast: From some people's summaries and last readings (NaN without one) to their forecasts.
        left_out: The forecasts of the problem's own people, by fits without them. None if they would be the same.
    """

    forecast: Callable[[np.ndarray, np.ndarray], np.ndarray]
    left_out: np.ndarray | None = None


def mean(problem: Problem) -> Fit:
    usual = problem.labels.mean()
    return Fit(lambda asked, last: np.full(len(asked), usual))


def last_value(problem: Problem) -> Fit:
    usual = problem.labels.mean()
    return Fit(lambda asked, last: np.where(np.isnan(last), usual, last))


def ridge(problem: Problem) -> Fit:
    """Leave-one-out error chooses the penalty, and how much more lightly the target's own history is penalised."""
    forecast, left_out = fit_ridge(problem.known, problem.labels, problem.own, problem.person)
    return Fit(lambda asked, last: forecast(asked), left_out)


def trees(problem: Problem) -> Fit:
    """Boosting from a line through the target's own history. Folds choose depth and rounds, and are averaged."""
    known, labels, own, usual = problem.known, problem.labels, problem.own, problem.labels.mean()
    line = RidgeCV(alphas=np.logspace(0, 4, 9)).fit(known[:, own].astype(np.float64), labels) if own.any() else None

    def start(table: np.ndarray) -> np.ndarray:
        return np.full(len(table), usual) if line is None else line.predict(table[:, own])

    residual, centre = labels - start(known), known.mean(axis=0)
    products = sum(residual[rows] @ (known[rows] - centre) for rows in blocks(np.arange(len(known))))
    relevance = np.abs(products) / (known.std(axis=0) + 1e-6)
    columns = np.argsort(-np.where(own, np.inf, relevance), kind="stable")[:TREE_COLUMNS]
    known, fits, folds = known[:, columns], [], KFold if problem.person is None else GroupKFold
    splits = list(folds(TREE_FOLDS, shuffle=True, random_state=problem.seed).split(known, groups=problem.person))
    for depth in TREE_DEPTHS:
        models = []
        for fit_rows, check_rows in splits:
            model = HistGradientBoostingRegressor(
                learning_rate=0.06, max_iter=600, max_depth=depth, max_features=0.3, max_bins=63, l2_regularization=10,
                early_stopping=True, n_iter_no_change=15, random_state=problem.seed,
            )  # fmt: skip
            model.fit(known[fit_rows], residual[fit_rows], X_val=known[check_rows], y_val=residual[check_rows])
            models.append(model)
        fits.append(models)
    best = max(fits, key=lambda models: sum(model.validation_score_[-1] for model in models))
    left_out = labels - residual
    for model, (_, check_rows) in zip(best, splits, strict=True):
        left_out[check_rows] += model.predict(known[check_rows])
    return Fit(
        lambda asked, last: start(asked) + np.mean([one.predict(asked[:, columns]) for one in best], axis=0), left_out
    )


def regressor(estimator: Any, problem: Problem) -> Fit:
    """A user's scikit-learn regressor. It is cloned, and gets the seed if it has none."""
    model = clone(estimator)
    unseeded = [name for name, value in model.get_params().items() if name.endswith("random_state") and value is None]
    model.set_params(**dict.fromkeys(unseeded, problem.seed)).fit(problem.known, problem.labels)
    return Fit(lambda asked, last: np.ravel(model.predict(asked)))


BASELINES: dict[str, Callable[[Problem], Fit]] = {
    "mean": mean,
    "last_value": last_value,
    "ridge": ridge,
    "trees": trees,
}
MIXED = "mixed"  # it reads the readings themselves, and no summaries
SIMPLE_MODELS = (*BASELINES, MIXED)


def forecast_baselines(
    study: Study,
    fitted: np.ndarray,
    rows: np.ndarray,
    names: Sequence[str],
    settings: InputSettings,
    seed: int,
    estimators: Mapping[str, Any] | None = None,
) -> dict[str, Forecasts]:
    """Fit on the people marked in `fitted`, and forecast `rows` of `study.asked`.

    Each of `names` among SIMPLE_MODELS gets intervals too. The scikit-learn `estimators` get none.
    """
    cohort, windows = study.cohort, study.asked[rows]
    processor = fit_processor(study, fitted, replace(settings, scaling="standard"))
    methods = {name: BASELINES[name] for name in names if name != MIXED}
    methods |= {name: partial(regressor, estimator) for name, estimator in (estimators or {}).items()}
    known = np.flatnonzero(fitted[cohort.windows.person])
    if len(known) > MAX_PEOPLE:
        log.info("The baselines are fitted to %s of %s windows, drawn at random", f"{MAX_PEOPLE:,}", f"{len(known):,}")
    shuffled = np.random.default_rng(seed).permutation(len(known))[:MAX_PEOPLE]
    known, sample = np.sort(known[shuffled]), np.sort(np.argsort(np.argsort(shuffled))[:MOST_ERRORS])
    means, own = _from_summaries(cohort, processor, fitted, known, windows, methods, seed) if methods else ({}, {})
    if MIXED in names:  # it has so few parameters that its errors on its own people will do
        both = forecast_mixed(cohort, processor, fitted, windows + cohort.windows[known[sample]], seed)
        means[MIXED], own[MIXED] = both[: len(windows)], np.full((len(known), len(cohort.targets)), np.nan)
        own[MIXED][sample] = both[len(windows) :]
    ranges = np.array([entry["range"] for entry in cohort.targets]).T
    forecasts = {name: Forecasts(mean.clip(*ranges)) for name, mean in means.items()}
    has_reading, labels = ~np.isnan(cohort.labeller.last_readings(windows)), study.asked_labels[rows]
    for name in names:
        found, made = forecasts[name], np.full((3, *labels.shape), np.nan)
        for target, errors in enumerate((cohort.labels[known] - own[name]).T):
            if (some := ~np.isnan(errors)).any():
                had_reading = ~np.isnan(cohort.last_readings[known[some], target])
                asked = found.mean[:, target], has_reading[:, target], labels[:, target]
                made[..., target] = own_intervals(errors[some], own[name][some, target], had_reading, asked)
        made[:, windows.years != cohort.design.gap_years] = np.nan  # the errors are of that horizon
        found.lower, found.upper, found.crps = made[0].clip(*ranges), made[1].clip(*ranges), made[2]
        forecasts[name] = found.compact()
    return forecasts


def _from_summaries(
    cohort: Cohort,
    processor: EHRBertProcessor,
    fitted: np.ndarray,
    known: np.ndarray,
    windows: Windows,
    methods: Mapping[str, Callable[[Problem], Fit]],
    seed: int,
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each method's forecasts of `windows`, and those of the cohort's `known` rows, which it is fitted to."""
    processor.summaries = {name: min(most, len(getattr(processor, name))) for name, most in SUMMARIES.items()}
    left_out = {name: np.full((len(known), len(cohort.targets)), np.nan) for name in methods}
    reads_codes = processor.codes and methods.keys() - {"mean", "last_value"}
    from_codes = CodeRidge.fit(processor, cohort, fitted, seed) if reads_codes else None

    def table_of(windows: Windows, *, were_fitted: bool) -> np.ndarray:
        """The summaries, and after them what the codes say of each target."""
        shape = len(windows), len(processor.targets)
        said = from_codes(cohort.records, windows, were_fitted=were_fitted) if from_codes else np.zeros(shape)
        return np.concatenate([_summaries(processor, cohort.records, windows), said], axis=1, dtype=np.float32)

    table, width = table_of(cohort.windows[known], were_fitted=True), len(processor.summary_columns)

    def fit_target(number: int) -> tuple[int, np.ndarray, dict[str, Callable]]:
        column = cohort.target_names.index(processor.target_names[number])
        labelled = np.flatnonzero(~np.isnan(cohort.labels[known, column]))
        varies = np.any([(table[some] != table[labelled[0]]).any(axis=0) for some in blocks(labelled)], axis=0)
        varies[-1] = True  # an estimator needs a column
        own = np.isin(np.arange(table.shape[1]), [*processor.summary_columns.history_of(number), width + number])
        problem = Problem(table[np.ix_(labelled, varies)], cohort.labels[known[labelled], column], own[varies], seed)
        if len(person := cohort.windows.person[known[labelled]]) > len(np.unique(person)):
            problem.person = person
        made, last = {name: method(problem) for name, method in methods.items()}, cohort.last_readings[known[labelled]]
        for name in made.keys() & BASELINES.keys():
            fit = made[name]
            left_out[name][labelled, column] = (
                fit.forecast(problem.known, last[:, column]) if fit.left_out is None else fit.left_out
            )
        return column, varies, {name: fit.forecast for name, fit in made.items()}

    numbers = range(len(processor.targets))
    has_only_ours = methods.keys() <= BASELINES.keys()  # a user's regressor may not be safe in threads
    fits = side_by_side(fit_target, numbers, rows=len(known)) if has_only_ours else list(map(fit_target, numbers))
    forecasts = {name: np.full((len(windows), len(cohort.targets)), np.nan) for name in methods}
    last, order = cohort.labeller.last_readings(windows), np.argsort(windows.person, kind="stable")
    at_gap = order[windows.years[order] == cohort.design.gap_years]
    for start in range(0, len(at_gap), PEOPLE_AT_ONCE):
        some = at_gap[start : start + PEOPLE_AT_ONCE]
        table = table_of(windows[some], were_fitted=False)
        for column, varies, models in fits:
            for name, forecast in models.items():
                forecasts[name][some, column] = forecast(table[:, varies], last[some, column])
    for column, _, models in fits if "last_value" in methods else ():  # it holds at any horizon
        forecasts["last_value"][:, column] = models["last_value"](last, last[:, column])
    return forecasts, left_out


def _summaries(processor: EHRBertProcessor, records: Records, windows: Windows) -> np.ndarray:
    """`windows` are in the order of their people, as the parts are."""
    parts = records.histories(windows)
    return np.concatenate([processor.summariser(part, own, processor.concepts.read(part))[0] for _, part, own in parts])
