"""The paper's experiment and the simple baselines, cross-validated by person."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.baselines.tabular import SIMPLE_MODELS
from ehrbert.commands.options import sort_options
from ehrbert.commands.predictions import predictions_file
from ehrbert.commands.results import log_results, write_results
from ehrbert.commands.resuming import read_once, training_folder
from ehrbert.errors import EHRBertError
from ehrbert.evaluation.crossvalidation import CrossValidation, person_folds
from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.outside import LONGEST_NAME, MADE_ELSEWHERE, is_fit_name, open_forecasts, read_forecasts
from ehrbert.forecast.forecasts import Forecasts
from ehrbert.output import PRIVATE, left_behind, progress_folder, remove_if_empty, scratch_folder, staged_folder
from ehrbert.ownership import RECORD, Result
from ehrbert.readers import Source
from ehrbert.readers.options import Options
from ehrbert.readers.person_table import TableSource
from ehrbert.report.models import MODELS as TITLES
from ehrbert.study import fingerprint
from ehrbert.training.presets import FORECAST, NO_TRANSFORMER, RECIPES, capped, split_list

log = logging.getLogger("ehrbert")
RESULT = Result("folds/study.txt")
FOLD_FILE = re.compile(r"\w+-\d+-[0-9a-f]{12}\.npz")
MODELS = dict.fromkeys(SIMPLE_MODELS, FORECAST) | RECIPES  # a baseline takes its inputs and vocabulary from the recipe


def compare(
    source: Source,
    out: str | os.PathLike[str],
    *,
    folds: int = 5,
    models: Any = None,
    add: TableSource | list[TableSource] | None = None,
    cohort: TableSource = "all",
    predictions: str | os.PathLike[str] | None = None,
    seed: int = 0,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Cross-validate models by person, and return the pooled metrics.

    Run again with the same data and settings, it keeps the folds and models that are finished, and goes on.

    Args:
        source: An export's path or database URL, a prepared folder, a DataFrame, or a dict of OMOP tables.
        out, overwrite: The folder to write, and whether to replace a comparison of other data or settings there.
        folds: From 2 to 20. With a split date, or an index file that holds people out, there is that one split.
        models: Their names; by default all. The list may also hold scikit-learn regressors, and dicts of them by name.
        add: Forecasts that were made elsewhere, as a file, a DataFrame or a list of those.
        cohort: "all", "paper", or an index file as a path or a DataFrame.
        predictions: A CSV or Parquet file for each scored person's labels and forecasts.
        seed: Of the weights and the batches. Folds follow the ids alone.
        options: Those for reading a source, for cohort and windows, and for training, and `min_cell`.
    """
    out, chosen = Path(out).expanduser(), sort_options(cohort, options)
    names, estimators = _sort_models(models)
    if not 2 <= folds <= 20:
        raise EHRBertError("--folds must be from 2 to 20")
    if options.get("size") is not None and "ehrbert" not in names:
        raise EHRBertError("--size is that of the model ehrbert, which is not among --models")
    # A rate that suits the default would ruin the networks that it is compared with.
    for_others = {"learning_rate": None} if "ehrbert" in names else {}
    recipes = {
        name: capped(recipe, chosen.adjust(recipe, **{} if name == "ehrbert" else for_others))
        for name, recipe in MODELS.items()
        if name in names
    }
    files = [] if add is None else list(add) if isinstance(add, list | tuple) else [add]
    tables = [open_forecasts(file, Options.checked(chosen.reading)) for file in files]
    with (
        predictions_file(predictions, out, overwrite=overwrite) as write_predictions,
        staged_folder(out, RESULT, overwrite=overwrite, renew=True) as folder,
        scratch_folder(folder.parent) as workdir,
        progress_folder(out) as progress,
    ):
        study = chosen.open_study(read_once(source, workdir, progress, chosen.reading, chosen.people))
        fold, added = person_folds(study, folds), dict[str, Forecasts]()
        for table in tables:
            taken = {*TITLES, *estimators, *added}
            added |= read_forecasts(table, study, np.flatnonzero(fold[study.cohort.windows.person] >= 0), taken)
        if study.has_own_split:
            log.info("The study has a split of its own, so that is the one fold.")
        count = None if study.has_own_split else folds
        store = _claim(out, fingerprint([study.fingerprint, count, seed]), workdir, overwrite)
        try:
            validation = CrossValidation(study, fold, seed, store, training_folder(progress, study, count, seed))
            validation.log_duration(recipes)
            fitted = validation.of_estimators(estimators, chosen.adjust(FORECAST))  # first, since they may fail
            validation.run(recipes)
            forecasts, curves, without = validation.pooled(recipes)
            settings = {
                "folds": count,
                "models": list(recipes) or None,
                "add": files,
                "cohort": cohort,
                "seed": seed,
                **options,
            }
            experiment = Experiment.of("compare", settings, study, fold, forecasts | fitted, curves, without=without)
            experiment.forecasts |= added
            experiment.own_models = {
                name: f"a {type(one).__name__} in Python, fitted to the same summaries as the simple baselines"
                for name, one in estimators.items()
            } | dict.fromkeys(added, MADE_ELSEWHERE)
            write_results(experiment, folder)
            write_predictions(experiment)
        except BaseException as error:
            if _finished_folds(store):
                error.add_note(left_behind(store))
            elif isinstance(error, EHRBertError) and RESULT.files(out) == {RECORD: None}:
                (out / RESULT.marker).unlink()
                remove_if_empty(store)
                (out / RECORD).unlink()
            raise
    log_results(experiment)
    log.info("Wrote %s. %s holds each person's forecasts, so that more models can be added later.", out, store)
    return experiment.metrics


def _sort_models(models: Any) -> tuple[list[str], dict[str, Any]]:
    """The names of the package's own models, and the user's regressors by name."""
    if models is None:
        return list(MODELS), {}
    is_list = (
        isinstance(models, Iterable) and not isinstance(models, str | Mapping) and not hasattr(type(models), "fit")
    )
    names, estimators = [], dict[str, Any]()
    for model in models if is_list else [models]:
        if isinstance(model, str):  # the default and its linear part are scored together
            names += ["ehrbert" if name == NO_TRANSFORMER else name for name in split_list(model.lower())]
            continue
        for name, one in model.items() if isinstance(model, Mapping) else [(type(model).__name__, model)]:
            if isinstance(one, type) or not all(hasattr(one, method) for method in ("fit", "predict", "get_params")):
                raise EHRBertError(f"models: a {type(one).__name__} is neither a name nor a scikit-learn regressor")
            if not is_fit_name(name) or name in estimators or name in TITLES:
                raise EHRBertError(
                    f"models: name each regressor apart, in up to {LONGEST_NAME} letters, as in {{'mine': regressor}}"
                )
            estimators[name] = one
    if not (names or estimators) or not set(names) <= set(MODELS):
        unknown = min(set(names) - set(MODELS), default="")
        raise EHRBertError(f"--models: unknown model {unknown!r}; choose from {', '.join(MODELS)}")
    return names, estimators


def _claim(out: Path, study: str, workdir: Path, overwrite: bool) -> Path:
    """The folder of finished folds, once it is certain that they belong to this study."""
    marker, fresh, own = out / RESULT.marker, workdir / "claim", RESULT.files(out)
    fresh.mkdir()
    if own is None:  # from here on the folder is a comparison's, though it holds no result yet
        RESULT.seal(fresh)
        (fresh / RECORD).rename(out / RECORD)
    marker.parent.mkdir(PRIVATE, exist_ok=True)
    if marker.exists() and marker.read_text() == study:
        return marker.parent
    if marker.exists() and not overwrite:
        cause = "holds a comparison of other data or settings"
        raise EHRBertError(f"{out}: {cause}; name another folder or pass --overwrite")
    for stale in (*(out / name for name in own or () if name == "metrics.csv"), *_finished_folds(marker.parent)):
        stale.unlink()
    (fresh / marker.name).touch(0o600)
    (fresh / marker.name).write_text(study)
    (fresh / marker.name).replace(marker)
    return marker.parent


def _finished_folds(store: Path) -> list[Path]:
    return [path for path in store.iterdir() if FOLD_FILE.fullmatch(path.name)]
