"""The baselines that a reviewer asks for, on each person's summaries. Each is tuned on the people it is fitted to."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold

from ehrbert.baselines.codes import CodeRidge
from ehrbert.fitting.ridge import blocks, column_scales
from ehrbert.fitting.vocabulary import InputSettings, fit_processor
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.study import Study
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import Windows

log = logging.getLogger("ehrbert")

SUMMARIES = {"measurements": 60, "codes": 300}
MAX_PEOPLE = 100_000  # beyond this the fits no longer change, and only their cost grows
RIDGE_PENALTIES = np.logspace(0, 6, 19)
PEOPLE_AT_ONCE = 20_000  # who are forecast
TREE_DEPTHS, TREE_FOLDS, TREE_COLUMNS = (2, 4), 3, 80


@dataclass
class Problem:
    """One target's `labels`, and the summaries of the people who have them."""

    known: np.ndarray
    labels: np.ndarray
    own: np.ndarray  # marks the columns that summarise this target
    seed: int


# A fitted baseline: from some people's summaries and last readings (NaN without one) to their forecasts.
Forecast = Callable[[np.ndarray, np.ndarray], np.ndarray]


def mean(problem: Problem) -> Forecast:
    usual = problem.labels.mean()
    return lambda asked, last: np.full(len(asked), usual)


def last_value(problem: Problem) -> Forecast:
    usual = problem.labels.mean()
    return lambda asked, last: np.where(np.isnan(last), usual, last)


def ridge(problem: Problem) -> Forecast:
    """Leave-one-out error chooses the penalty, and how much more lightly the target's own history is penalised."""
    everyone, usual = np.arange(len(problem.labels)), problem.labels.mean()
    centre, scale = column_scales(problem.known, everyone)
    known = [((problem.known[rows] - centre) / scale, problem.labels[rows] - usual) for rows in blocks(everyone)]
    gram, cross = np.zeros((len(centre), len(centre))), np.zeros(len(centre))
    for block, labels in known:
        exact = block.astype(np.float64)
        gram += exact.T @ exact
        cross += labels @ exact
    fits = []
    # One decomposition gives every penalty's leave-one-out error, several times sooner than `RidgeCV`.
    for favour in (1, 3, 10):
        weight = np.where(problem.own, favour, 1.0)
        values, vectors = np.linalg.eigh(gram * weight * weight[:, None])
        vectors, shrink = weight[:, None] * vectors, 1 / (values[:, None] + RIDGE_PENALTIES)
        coefficients, errors = (cross @ vectors)[:, None] * shrink, np.zeros(len(RIDGE_PENALTIES))
        axes = vectors.astype(np.float32)  # enough to choose by
        for block, labels in known:
            scores = (block @ axes).astype(np.float64)
            leverage = scores**2 @ shrink + 1 / len(everyone)
            errors += (((labels[:, None] - scores @ coefficients) / (1 - leverage)) ** 2).sum(axis=0)
        fits.append((errors.min(), vectors @ coefficients[:, errors.argmin()]))
    best = min(fits, key=lambda fit: fit[0])[1]
    return lambda asked, last: usual + (asked - centre) / scale @ best


def trees(problem: Problem) -> Forecast:
    """Boosting from a line through the target's own history. Folds choose depth and rounds, and are averaged."""
    known, labels, own, usual = problem.known, problem.labels, problem.own, problem.labels.mean()
    line = RidgeCV(alphas=np.logspace(0, 4, 9)).fit(known[:, own].astype(np.float64), labels) if own.any() else None

    def start(table: np.ndarray) -> np.ndarray:
        return np.full(len(table), usual) if line is None else line.predict(table[:, own])

    residual, centre = labels - start(known), known.mean(axis=0)
    products = sum(residual[rows] @ (known[rows] - centre) for rows in blocks(np.arange(len(known))))
    relevance = np.abs(products) / (known.std(axis=0) + 1e-6)
    columns = np.argsort(-np.where(own, np.inf, relevance), kind="stable")[:TREE_COLUMNS]
    known, fits = known[:, columns], []
    for depth in TREE_DEPTHS:
        models = []
        for fit_rows, check_rows in KFold(TREE_FOLDS, shuffle=True, random_state=problem.seed).split(known):
            model = HistGradientBoostingRegressor(
                learning_rate=0.06, max_iter=600, max_depth=depth, max_features=0.3, max_bins=63, l2_regularization=10,
                early_stopping=True, n_iter_no_change=15, random_state=problem.seed,
            )  # fmt: skip
            model.fit(known[fit_rows], residual[fit_rows], X_val=known[check_rows], y_val=residual[check_rows])
            models.append(model)
        fits.append(models)
    best = max(fits, key=lambda models: sum(model.validation_score_[-1] for model in models))
    return lambda asked, last: start(asked) + np.mean([model.predict(asked[:, columns]) for model in best], axis=0)


BASELINES: dict[str, Callable[[Problem], Forecast]] = {
    "mean": mean,
    "last_value": last_value,
    "ridge": ridge,
    "trees": trees,
}


def forecast_baselines(
    study: Study, fitted: np.ndarray, rows: np.ndarray, names: list[str], settings: InputSettings, seed: int
) -> dict[str, np.ndarray]:
    """Fit on the people marked in `fitted`, and forecast the cohort's `rows`: [rows, targets] for each name."""
    cohort = study.cohort
    processor = fit_processor(study, fitted, replace(settings, scaling="standard"))
    processor.summaries = {name: min(most, len(getattr(processor, name))) for name, most in SUMMARIES.items()}
    known = np.flatnonzero(fitted[cohort.windows.person])
    if len(known) > MAX_PEOPLE:
        log.info("The baselines are fitted to %s of %s people, drawn at random", f"{MAX_PEOPLE:,}", f"{len(known):,}")
    known = np.sort(np.random.default_rng(seed).permutation(known)[:MAX_PEOPLE])
    reads_codes = processor.codes and {"ridge", "trees"} & set(names)
    from_codes = CodeRidge.fit(processor, cohort, fitted, seed) if reads_codes else None

    def table_of(windows: Windows, *, were_fitted: bool) -> np.ndarray:
        """The summaries, and after them what the codes say of each target."""
        shape = len(windows), len(processor.targets)
        said = from_codes(cohort.records, windows, were_fitted=were_fitted) if from_codes else np.zeros(shape)
        return np.concatenate([_summaries(processor, cohort.records, windows), said], axis=1, dtype=np.float32)

    table, fits, width = table_of(cohort.windows[known], were_fitted=True), [], len(processor.summary_columns)
    for number, target in enumerate(processor.target_names):
        column = cohort.target_names.index(target)
        labelled = np.flatnonzero(~np.isnan(cohort.labels[known, column]))
        varies = np.any([(table[some] != table[labelled[0]]).any(axis=0) for some in blocks(labelled)], axis=0)
        varies[-1] = True  # an estimator needs a column
        own = np.isin(np.arange(table.shape[1]), [*processor.summary_columns.history_of(number), width + number])
        problem = Problem(table[np.ix_(labelled, varies)], cohort.labels[known[labelled], column], own[varies], seed)
        fits.append((column, varies, {name: BASELINES[name](problem) for name in names}))
        del problem  # before the next one is made

    forecasts = {name: np.full((len(rows), len(cohort.targets)), np.nan) for name in names}
    for start in range(0, len(rows), PEOPLE_AT_ONCE):
        some = slice(start, start + PEOPLE_AT_ONCE)
        table = table_of(cohort.windows[rows[some]], were_fitted=False)
        for column, varies, models in fits:
            asked, last = table[:, varies], cohort.last_readings[rows[some], column]
            for name, forecast in models.items():
                forecasts[name][some, column] = forecast(asked, last).clip(*cohort.targets[column]["range"])
    return forecasts


def _summaries(processor: EHRBertProcessor, records: Records, windows: Windows) -> np.ndarray:
    """`windows` are in the order of their people, as the parts are."""
    parts = records.histories(windows)
    return np.concatenate([processor.summariser(part, own, processor.concepts.read(part))[0] for _, part, own in parts])
