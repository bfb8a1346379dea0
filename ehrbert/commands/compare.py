"""The paper's experiment and the simple baselines, cross-validated by person."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.baselines.tabular import BASELINES
from ehrbert.commands.options import sort_options
from ehrbert.commands.results import log_results, write_results
from ehrbert.commands.resuming import read_once, training_folder
from ehrbert.errors import EHRBertError
from ehrbert.evaluation.crossvalidation import cross_validate
from ehrbert.evaluation.experiment import Experiment
from ehrbert.output import PRIVATE, left_behind, progress_folder, remove_if_empty, scratch_folder, staged_folder
from ehrbert.ownership import RECORD, Result
from ehrbert.readers import Source
from ehrbert.study import fingerprint, open_study
from ehrbert.training.presets import FORECAST, NO_TRANSFORMER, RECIPES, capped, split_list

log = logging.getLogger("ehrbert")
RESULT = Result("folds/study.txt")
FOLD_FILE = re.compile(r"\w+-\d+-[0-9a-f]{12}\.npz")
MODELS = dict.fromkeys(BASELINES, FORECAST) | RECIPES  # a baseline takes its inputs and vocabulary from the recipe


def compare(
    source: Source,
    out: str | os.PathLike[str],
    *,
    folds: int = 5,
    models: str | Iterable[str] | None = None,
    cohort: str = "all",
    seed: int = 0,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Cross-validate models by person, and return the pooled metrics.

    Run again with the same data and settings, it keeps the folds and models that are finished, and goes on.

    Args:
        source: An export's path or database URL, a prepared folder, a DataFrame, or a dict of OMOP tables.
        out, overwrite: The folder to write, and whether to replace a comparison of other data or settings there.
        folds: From 2 to 20.
        models: Their names; by default all.
        cohort: "all" or "paper".
        seed: Of the weights and the batches. Folds follow the ids alone.
        options: Those for reading a source, for cohort and windows, and for training.
    """
    out, chosen = Path(out).expanduser(), sort_options(cohort, options)
    names = list(MODELS) if models is None else [name.lower() for name in split_list(models)]
    names = ["ehrbert" if name == NO_TRANSFORMER else name for name in names]  # the two are scored together
    if not names or not set(names) <= set(MODELS):
        raise EHRBertError(
            f"--models: unknown model {min(set(names) - set(MODELS), default='')!r}; choose from {', '.join(MODELS)}"
        )
    if not 2 <= folds <= 20:
        raise EHRBertError("--folds must be from 2 to 20")
    if options.get("size") is not None and "ehrbert" not in names:
        raise EHRBertError("--size is that of the model ehrbert, which is not among --models")
    # A rate that suits the default would ruin the networks that it is compared with.
    for_others = sort_options(cohort, options | {"learning_rate": None}) if "ehrbert" in names else chosen
    recipes = {
        name: capped(recipe, (chosen if name == "ehrbert" else for_others).adjust(recipe))
        for name, recipe in MODELS.items()
        if name in names
    }
    with (
        staged_folder(out, RESULT, overwrite=overwrite, renew=True) as folder,
        scratch_folder(folder.parent) as workdir,
        progress_folder(out) as progress,
    ):
        study = open_study(read_once(source, workdir, progress, chosen.reading), chosen.design, chosen.subsample)
        store = _claim(out, fingerprint([study.fingerprint, folds, seed]), workdir, overwrite)
        try:
            unfinished = training_folder(progress, study, folds, seed)
            fold, forecasts, curves = cross_validate(study, recipes, folds, seed, store, unfinished)
            settings = {"folds": folds, "models": list(recipes), "cohort": cohort, "seed": seed, **options}
            experiment = Experiment("compare", settings, study, np.arange(len(fold)), fold, forecasts, curves)
            write_results(experiment, folder)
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
