"""The paper's experiment and the simple baselines, cross-validated by person."""

import logging
import os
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
from ehrbert.output import progress_folder, scratch_folder, staged_folder
from ehrbert.readers import Source
from ehrbert.study import fingerprint, open_study
from ehrbert.training.presets import FORECAST, RECIPES, capped, split_list

log = logging.getLogger("ehrbert")
MARKER = "folds/study.txt"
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
    """Cross-validate `models` (by default all), write the results to the folder `out`, and return the pooled metrics.

    Run again with the same data and settings, it keeps the folds and models that are finished, and goes on.
    """
    out, chosen = Path(out).expanduser(), sort_options(cohort, options)
    names = list(MODELS) if models is None else [name.lower() for name in split_list(models)]
    if not names or not set(names) <= set(MODELS):
        raise EHRBertError(
            f"--models: unknown model {min(set(names) - set(MODELS), default='')!r}; choose from {', '.join(MODELS)}"
        )
    if not 2 <= folds <= 20:
        raise EHRBertError("--folds must be from 2 to 20")
    recipes = {name: capped(recipe, chosen.adjust(recipe)) for name, recipe in MODELS.items() if name in names}
    with (
        staged_folder(out, marker=MARKER, overwrite=True) as folder,
        scratch_folder(folder.parent) as workdir,
        progress_folder(out) as progress,
    ):
        study = open_study(read_once(source, workdir, progress, chosen.reading), chosen.design, chosen.subsample)
        store = _claim(out, fingerprint([study.fingerprint, folds, seed]), workdir, overwrite)
        try:
            unfinished = training_folder(progress, study, folds, seed)
            fold, forecasts, curves = cross_validate(study, recipes, folds, seed, store, unfinished)
        except EHRBertError:
            if not any(store.glob("*.npz")) and not (out / "report.html").exists():
                store.rename(workdir / "empty")
            raise
        settings = {"folds": folds, "models": list(recipes), "cohort": cohort, "seed": seed, **options}
        experiment = Experiment("compare", settings, study, np.arange(len(fold)), fold, forecasts, curves)
        write_results(experiment, folder)
    log_results(experiment)
    log.info("Wrote %s", out)
    return experiment.metrics


def _claim(out: Path, study: str, workdir: Path, overwrite: bool) -> Path:
    """The folder of finished folds, once it is certain that they belong to this study."""
    marker, fresh = out / MARKER, workdir / MARKER
    fresh.parent.mkdir()
    fresh.write_text(study)
    if not marker.exists():
        fresh.parent.rename(marker.parent)
    elif marker.read_text() != study:
        if not overwrite:
            cause = "holds a comparison of other data or settings"
            raise EHRBertError(f"{out}: {cause}; name another folder or pass --overwrite")
        for stale in (out / "metrics.csv", *marker.parent.glob("*.npz")):
            stale.unlink(missing_ok=True)
        fresh.replace(marker)
    return marker.parent
