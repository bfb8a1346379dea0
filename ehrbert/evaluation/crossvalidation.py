"""Cross-validation by person. Everything is fitted inside the fold, and a finished fold is kept on disk."""

import gc
import json
import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ehrbert.baselines.recurrent import RecurrentRegressor
from ehrbert.baselines.tabular import BASELINES, forecast_baselines
from ehrbert.cohort.splits import HELD_OUT, assign_folds, assign_splits
from ehrbert.errors import EHRBertError
from ehrbert.forecast.forecasts import Forecasts
from ehrbert.output import durable_file
from ehrbert.study import Study, fingerprint
from ehrbert.training.presets import NO_TRANSFORMER, Recipe
from ehrbert.training.stages import Fitted, fit, forecast_cohort
from ehrbert.training.task import Task, build_task

log = logging.getLogger("ehrbert")


def cross_validate(
    study: Study, recipes: dict[str, Recipe], folds: int, seed: int, store: Path, progress: Path
) -> tuple[np.ndarray, dict[str, Forecasts], pd.DataFrame]:
    """Each cohort row's fold, each model's out-of-fold forecasts, and the training curves.

    `store` and `progress` must belong to this study, fold count and seed. A file's name holds its recipe's fingerprint.
    """
    person_fold = assign_folds(study.person_ids, folds)
    fold_of = person_fold[study.cohort.windows.person]
    if len(np.unique(fold_of)) < folds:
        raise EHRBertError(f"{study.data.name}: the cohort's {len(fold_of):,} people are too few for {folds} folds")
    scored = recipes | ({NO_TRANSFORMER: recipes["ehrbert"]} if "ehrbert" in recipes else {})
    paths = {
        (name, fold): store / f"{name}-{fold}-{fingerprint(asdict(recipe))}.npz"
        for name, recipe in scored.items()
        for fold in range(folds)
    }
    for fold in range(folds):
        split, rows = assign_splits(study.person_ids, person_fold == fold), np.flatnonzero(fold_of == fold)
        missing = [name for name in recipes if not paths[name, fold].exists()]
        if simple := [name for name in missing if name in BASELINES]:
            log.info("Fold %d of %d: %s", fold + 1, folds, ", ".join(simple))
            for name, mean in forecast_baselines(
                study, split != HELD_OUT, rows, simple, recipes[simple[0]], seed
            ).items():
                _save(paths[name, fold], Forecasts(mean), pd.DataFrame())
        for name in (name for name in missing if name not in BASELINES):
            log.info("Fold %d of %d: %s", fold + 1, folds, name)
            fitted = _fit(build_task(study, split, recipes[name], seed), progress / str(fold))
            # The model's own file comes last, since it marks the fold as finished.
            for row, found in reversed(forecast_cohort(fitted.model, fitted.processor, study, rows, name).items()):
                _save(paths[row, fold], found, fitted.curves if row == name else pd.DataFrame())
            gc.collect()  # cycles inside each `Trainer` hold its encoded windows
        shutil.rmtree(progress / str(fold), ignore_errors=True)

    forecasts, curves = {}, []
    for name in scored:
        pooled: dict[str, np.ndarray] = {}
        for fold in range(folds):
            with np.load(paths[name, fold]) as saved:
                curves.append(pd.DataFrame(json.loads(str(saved["curves"]))).assign(model=name, fold=fold))
                for key in sorted(set(saved) - {"curves"}):
                    pooled.setdefault(key, np.full(study.cohort.labels.shape, np.nan))[fold_of == fold] = saved[key]
        forecasts[name] = Forecasts(pooled.pop("mean"), pooled.pop("lower", None), pooled.pop("upper", None), pooled)
    return fold_of, forecasts, pd.concat(curves, ignore_index=True)


def _fit(task: Task, progress: Path) -> Fitted:
    if task.recipe.architecture == "ehrbert":
        return fit(task, progress)
    torch.manual_seed(task.seed)
    mean, std = (torch.from_numpy(of(task.labels[task.is_train], axis=0)) for of in (np.nanmean, np.nanstd))
    return fit(task, progress, RecurrentRegressor(task.recipe.architecture, task.config(None), mean, std))


def _save(path: Path, found: Forecasts, curves: pd.DataFrame) -> None:
    arrays: dict[str, Any] = {
        "mean": found.mean,
        "lower": found.lower,
        "upper": found.upper,
        **(found.probabilities or {}),
    }
    arrays["curves"] = json.dumps(curves.to_dict("list"))
    with durable_file(path) as file:
        np.savez(file, **{key: values for key, values in arrays.items() if values is not None})
