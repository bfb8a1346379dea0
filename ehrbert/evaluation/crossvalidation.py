"""Cross-validation by person. Everything is fitted inside the fold, and a finished fold is kept on disk."""

import gc
import json
import logging
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ehrbert.baselines.recurrent import RecurrentRegressor
from ehrbert.baselines.tabular import forecast_baselines
from ehrbert.cohort.splits import HELD_OUT, TRAIN, assign_folds, assign_splits
from ehrbert.errors import EHRBertError
from ehrbert.evaluation.duration import KINDS, SIMPLE, in_words, kind_of, seconds_to_fit
from ehrbert.evaluation.experiment import Ablation
from ehrbert.evaluation.importance import forecast_without_each, sample_rows
from ehrbert.forecast.forecasts import Forecasts
from ehrbert.output import durable_file
from ehrbert.study import Study, fingerprint
from ehrbert.training.presets import NO_TRANSFORMER, Recipe
from ehrbert.training.stages import Fitted, fit, forecast_cohort
from ehrbert.training.task import Task, build_task

log = logging.getLogger("ehrbert")


def person_folds(study: Study, folds: int) -> np.ndarray:
    """Each person's fold. A study's own split is one fold, and those who are never scored have -1."""
    if study.has_own_split:
        return study.held_out_fold
    fold = assign_folds(study.person_ids, folds)
    if len(np.unique(fold[study.cohort.windows.person])) < folds:
        raise EHRBertError(
            f"{study.data.name}: the cohort's {study.cohort.size:,} people are too few for {folds} folds"
        )
    return fold


@dataclass
class CrossValidation:
    """`store` and `progress` must belong to this study, these folds and this seed.

    Args:
        study, fold: The study, and each person's fold.
        seed: Of the weights and the batches.
        store: Holds a file for each finished model and fold, with its recipe's fingerprint in the name.
        progress: Holds the training that is not finished.
        explained: The models whose inputs are weighed.
    """

    study: Study
    fold: np.ndarray
    seed: int
    store: Path
    progress: Path
    explained: tuple[str, ...] = ("ehrbert", "paper")

    def __post_init__(self) -> None:
        self.folds = range(self.fold.max() + 1)
        self.fold_of_row = self.fold[self.study.asked.person]
        self.sample = sample_rows(self.study, self.fold >= 0)

    def run(self, recipes: dict[str, Recipe]) -> None:
        """Fit and forecast whatever is not in the store: every fold of the quick models, before the slower ones."""
        for kind in KINDS:
            own = {name: recipe for name, recipe in recipes.items() if kind_of(name, recipe) == kind}
            for fold in self.folds:
                missing = {name: recipe for name, recipe in own.items() if not self._is_done(name, fold, recipe)}
                if missing and kind == SIMPLE:
                    self._run_simple(missing, fold)
                    continue
                progress = self.progress / f"{kind}-{fold}"  # models that differ only in their head share a part of it
                for name, recipe in missing.items():
                    self._run_network(name, recipe, fold, progress)
                    gc.collect()  # cycles inside each `Trainer` hold its encoded windows
                if missing:
                    shutil.rmtree(progress, ignore_errors=True)

    def log_duration(self, recipes: dict[str, Recipe]) -> None:
        """Say about how long `run` will take."""
        left = [pair for pair in recipes.items() for fold in self.folds if not self._is_done(pair[0], fold, pair[1])]
        if not left or not log.isEnabledFor(logging.INFO):
            return
        seconds = seconds_to_fit(self.study.cohort, int((self._split(0) == TRAIN).sum()), left)
        log.info("This will take roughly %s on this machine, the quick models first:", in_words(sum(seconds.values())))
        for kind, part in seconds.items():
            names = dict.fromkeys(name for name, recipe in left if kind_of(name, recipe) == kind)
            log.info("%14s  %s", in_words(part), ", ".join(names))
        if len(seconds) > 1:
            log.info(
                "You can stop at any time. With fewer --models, the same folder then reports on those that are done."
            )

    def _is_done(self, name: str, fold: int, recipe: Recipe) -> bool:
        return self._path(name, fold, recipe).exists()

    def _run_simple(self, recipes: dict[str, Recipe], fold: int) -> None:
        log.info("Fold %d of %d: %s", fold + 1, len(self.folds), ", ".join(recipes))
        fitted, rows = self._split(fold) != HELD_OUT, np.flatnonzero(self.fold_of_row == fold)
        found = forecast_baselines(self.study, fitted, rows, list(recipes), next(iter(recipes.values())), self.seed)
        for name, own in found.items():
            _save(self._path(name, fold, recipes[name]), own)

    def _run_network(self, name: str, recipe: Recipe, fold: int, progress: Path) -> None:
        log.info("Fold %d of %d: %s", fold + 1, len(self.folds), name)
        study, rows = self.study, np.flatnonzero(self.fold_of_row == fold)
        fitted = _fit(build_task(study, self._split(fold), recipe, self.seed), progress)
        more: dict[str, Any] = {"curves": json.dumps(fitted.curves.to_dict("list"))}
        if name in self.explained:
            sample = self.sample[self.fold_of_row[self.sample] == fold]
            codes = self._load(name, 0, recipe)["codes"] if fold else None  # the same in each fold
            ablation = forecast_without_each(fitted.model, fitted.processor, study, sample, codes)
            more |= {"codes": ablation.codes, "without": ablation.forecasts}
        # The model's own file comes last, since it marks the fold as finished.
        for row, own in reversed(forecast_cohort(fitted.model, fitted.processor, study, rows, name).items()):
            _save(self._path(row, fold, recipe), own, **more if row == name else {})

    def pooled(self, recipes: dict[str, Recipe]) -> tuple[dict[str, Forecasts], pd.DataFrame, dict[str, Ablation]]:
        """What `Experiment.of` takes as `forecasts`, `curves` and `without`, once `run` has finished."""
        scored = recipes | ({NO_TRANSFORMER: recipes["ehrbert"]} if "ehrbert" in recipes else {})
        forecasts, curves, without = {}, [pd.DataFrame()], {}
        for name, recipe in scored.items():
            saved = [self._load(name, fold, recipe) for fold in self.folds]
            for fold, arrays in enumerate(saved):
                curves.append(pd.DataFrame(json.loads(str(arrays.pop("curves", "{}")))).assign(model=name, fold=fold))
            if "codes" in saved[0]:
                parts = [arrays.pop("without") for arrays in saved]
                without[name] = Ablation(saved[0]["codes"], _joined(parts, self.fold_of_row[self.sample]))
            pooled, sizes = {}, [len(arrays["mean"]) for arrays in saved]
            for key in sorted(set[str]().union(*saved) - {"codes"}):
                # A fold lacks the thresholds of a target that it did not learn.
                parts = [
                    arrays.pop(key) if key in arrays else np.full(size, np.nan, np.float32)
                    for arrays, size in zip(saved, sizes, strict=True)
                ]
                pooled[key] = _joined(parts, self.fold_of_row)
            forecasts[name] = Forecasts.of(pooled)
        return forecasts, pd.concat(curves, ignore_index=True), without

    def of_estimators(self, estimators: dict[str, Any], settings: Recipe) -> dict[str, Forecasts]:
        """A user's regressors are fitted in each run, since nothing tells whether their code has changed."""
        found = []
        for fold in self.folds if estimators else ():
            log.info("Fold %d of %d: %s", fold + 1, len(self.folds), ", ".join(estimators))
            fitted, rows = self.fold != fold, np.flatnonzero(self.fold_of_row == fold)
            found.append(forecast_baselines(self.study, fitted, rows, [], settings, self.seed, estimators))
        return {name: Forecasts(_joined([own[name].mean for own in found], self.fold_of_row)) for name in estimators}

    def _load(self, name: str, fold: int, recipe: Recipe) -> dict[str, np.ndarray]:
        with np.load(self._path(name, fold, recipe)) as saved:
            return dict(saved)

    def _split(self, fold: int) -> np.ndarray:
        return self.study.split if self.study.has_own_split else assign_splits(self.study.person_ids, self.fold == fold)

    def _path(self, name: str, fold: int, recipe: Recipe) -> Path:
        return self.store / f"{name}-{fold}-{fingerprint(asdict(recipe))}.npz"


def _joined(parts: list[np.ndarray], fold: np.ndarray) -> np.ndarray:
    """Each fold's rows, put in the order of `fold`. Rows of no fold are left out."""
    return np.concatenate(parts)[np.argsort(np.argsort(fold[fold >= 0], kind="stable"))]


def _fit(task: Task, progress: Path) -> Fitted:
    if task.recipe.architecture == "ehrbert":
        return fit(task, progress)
    torch.manual_seed(task.seed)
    mean, std = (torch.from_numpy(of(task.labels[task.is_train], axis=0)) for of in (np.nanmean, np.nanstd))
    return fit(task, progress, RecurrentRegressor(task.recipe.architecture, task.config(None), mean, std))


def _save(path: Path, found: Forecasts, **more: Any) -> None:
    with durable_file(path) as file:
        np.savez(file, **dict[str, Any](found.arrays(), **more))
