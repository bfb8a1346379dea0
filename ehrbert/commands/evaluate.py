"""Score a model on another site's data, and correct its forecasts for that site."""

import logging
import os
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.baselines.tabular import SIMPLE_MODELS, forecast_baselines
from ehrbert.baselines.threads import side_by_side
from ehrbert.checkpoint import Model, load_checkpoint, save_checkpoint
from ehrbert.clinical.catalogue import Catalogue
from ehrbert.cohort.splits import HELD_OUT, TUNING, assign_folds
from ehrbert.commands.options import TRAINING_OPTIONS, sort_options
from ehrbert.commands.predictions import predictions_file
from ehrbert.commands.reading import read_and_report
from ehrbert.commands.results import log_results, write_results
from ehrbert.errors import EHRBertError
from ehrbert.evaluation import site
from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.importance import forecast_without_each, sample_rows
from ehrbert.evaluation.overlap import find_overlap, with_people
from ehrbert.fitting.vocabulary import MIN_LABELS
from ehrbert.forecast.calibration import Calibration
from ehrbert.forecast.forecasts import Forecasts, precision
from ehrbert.model.modeling_ehrbert import EHRBertForMultiTargetRegression
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.output import scratch_folder, staged_folder
from ehrbert.ownership import Result
from ehrbert.readers import Source
from ehrbert.readers.person_table import TableSource
from ehrbert.spreadsheet import write_csv
from ehrbert.study import Study
from ehrbert.training.presets import FORECAST
from ehrbert.training.stages import forecast_cohort

log = logging.getLogger("ehrbert")
RESULT = Result("shifts.csv")
FOLDS = 5
CURVES = ["model", "fold", "stage", "epoch", "step", "training_loss", "tuning_loss"]
RECALIBRATION = ["target", "n", "shift", "slope", "rmse_before", "rmse_after", "coverage_before", "coverage_after"]
RECALIBRATION += ["people"]


def evaluate(
    model: Model,
    source: Source,
    out: str | os.PathLike[str],
    *,
    recalibrate: bool = False,
    cohort: TableSource = "all",
    predictions: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Score a model on another source beside the simple baselines, and return the metrics.

    Everyone in the cohort is scored, unless the model was fitted to people of this source or, with `recalibrate`, is
    about to be, or the study has a split of its own: then the held-out people are. A source that holds many of the
    model's people under other ids is refused.

    Args:
        model, revision: A checkpoint's folder or Hub id, and its branch, tag or commit there.
        source: An export's path or database URL, a prepared folder, a DataFrame, or a dict of OMOP tables.
        out, overwrite: The folder to write, and whether to replace an earlier result there.
        recalibrate: Also correct the forecasts for this source, and save that copy as `out/model`.
        cohort: "all", "paper", or an index file as a path or a DataFrame.
        predictions: A CSV or Parquet file for each scored person's labels and forecasts.
        seed: Of the baselines.
        options: Those for reading a source, and for cohort and windows, and `min_cell`.
    """
    if refused := options.keys() & {"targets", *TRAINING_OPTIONS}:
        raise EHRBertError(f"--{min(refused).replace('_', '-')}: is settled in training, and evaluate trains nothing")
    out, (network, processor) = Path(out).expanduser(), load_checkpoint(model, revision=revision)
    readings = {} if isinstance(cohort, str) and cohort == "paper" else {"readings": processor.readings}
    chosen = sort_options(cohort, processor.windows | readings | options)
    try:
        covered = Calibration.of(processor).covers(chosen.design.gap_years)
    except EHRBertError as error:
        raise EHRBertError(f"{model}: {error}") from None
    if recalibrate and chosen.design.window_years != processor.windows["window_years"]:
        raise EHRBertError("--window-years: recalibration keeps the model's label window; `train --init` changes it")
    if recalibrate and chosen.design.readings != processor.readings:
        raise EHRBertError(f"--readings: recalibration keeps the model's rule, so say --readings {processor.readings}")
    if not recalibrate and overwrite and (out / RESULT.marker).exists() and (out / "model").exists():
        raise EHRBertError(
            f"{out}: holds a recalibrated model that new results would not describe; name another folder"
        )
    settings = {"model": model, "revision": revision, "recalibrate": recalibrate, "cohort": cohort, "seed": seed}
    with (
        predictions_file(predictions, out, overwrite=overwrite) as write_predictions,
        staged_folder(out, RESULT, overwrite=overwrite) as folder,
        scratch_folder(folder.parent) as workdir,
    ):
        reading = chosen.reading | {"targets": Catalogue.from_dict(processor.catalogue)}
        study = chosen.open_study(read_and_report(source, workdir, reading, chosen.people))
        targets = [name for name, known in zip(processor.target_names, covered, strict=True) if known]
        experiment = score_site(network, processor, study, targets, settings | options)
        if recalibrate:
            save_checkpoint(network, processor, folder / "model")
        write_results(experiment, folder)
        for name, table in experiment.site.items():
            write_csv(table, folder / f"{name}.csv")
        write_predictions(experiment)
    for row in experiment.site["unknown"].itertuples():
        log.info("%s: the model does not know %s of the events", row.kind.capitalize(), f"{row.share:.1%}")
    log_results(experiment)
    log.info("Wrote %s", out)
    return experiment.metrics


def score_site(
    model: EHRBertForMultiTargetRegression,
    processor: EHRBertProcessor,
    study: Study,
    targets: list[str],
    settings: dict[str, Any],
) -> Experiment:
    """With `recalibrate` among the settings, the model and the processor are left recalibrated."""
    cohort, overlap = study.cohort, find_overlap(model.config, study)
    if (is_own := overlap.is_own) and overlap.is_checked:
        log.info("The model was fitted to people of this source, so only those who were held out are scored.")
    elif is_own:
        log.info("The model was fitted to this source, so only the fifth that `train` sets aside is scored.")
    if not overlap.is_checked:
        log.warning("The model does not record all whom it was fitted to. If some are scored here, it looks too good.")
    has_others = (study.split[cohort.windows.person] != HELD_OUT).any()  # or the baselines must be cross-validated
    held_out_only = is_own or settings["recalibrate"] or (study.has_own_split and has_others)
    fold = study.held_out_fold if held_out_only else assign_folds(study.person_ids, FOLDS)
    rows, wanted = study.rows_of(fold >= 0), np.isin(cohort.target_names, targets)
    if np.isnan(cohort.labels[fold[cohort.windows.person] >= 0][:, wanted]).all():
        who = "held-out person" if held_out_only else "person"
        raise EHRBertError(f"{study.data.name}: no {who} has a label for the model's targets ({', '.join(targets)})")

    def forecast() -> Forecasts:
        return forecast_cohort(model, processor, study, rows, "ehrbert")["ehrbert"].only(wanted)

    baselines = site_baselines(study, fold, rows, settings["seed"])  # first, while the most memory is free
    forecasts, changed = {"ehrbert": forecast()}, {}
    if settings["recalibrate"]:
        split = study.split[cohort.windows.person]
        others = np.flatnonzero(split == TUNING if is_own else split != HELD_OUT)  # none whom it has learnt from
        changed = site.recalibrate(model, processor, study, others) if len(others) else {}
        if not (changed := {name: fit for name, fit in changed.items() if name in targets}):
            raise EHRBertError(
                f"{study.data.name}: too small to recalibrate on: a target needs labels from {MIN_LABELS} people "
                "besides those who are scored"
            )
        processor.calibration |= changed
        model.config.update(with_people(model.config, study))
        forecasts["recalibrated"] = forecast()
    for name in list(baselines):
        forecasts[name] = baselines.pop(name).only(wanted)

    without = {
        "recalibrated" if changed else "ehrbert": forecast_without_each(
            model, processor, study, sample_rows(study, fold >= 0)
        )
    }
    more = {"overlap": overlap, "config": model.config, "without": without}
    experiment = Experiment.of("evaluate", settings, study, fold, forecasts, pd.DataFrame(columns=CURVES), **more)
    experiment.site["unknown"] = site.unknown_codes(processor, study, cohort.windows)
    experiment.site["shifts"] = site.measurement_shifts(processor, study, cohort.windows)
    if changed:
        experiment.site["recalibration"] = _before_and_after(experiment, changed)
    return experiment


def site_baselines(study: Study, fold: np.ndarray, rows: np.ndarray, seed: int) -> dict[str, Forecasts]:
    """Forecasts for `rows` of `study.asked`, each from baselines that were fitted to the people of the other folds.

    A target with too few labels for that in any fold gets only the mean and the last value, without intervals.
    """
    log.info("Fitting the baselines")
    cohort, windows = study.cohort, study.asked[rows]
    labels, parts = study.asked_labels[rows], ("mean", "lower", "upper", "crps")
    arrays = {name: {part: np.full(labels.shape, np.nan, precision(part)) for part in parts} for name in SIMPLE_MODELS}

    def fit_without(number: int) -> None:
        here, is_other = fold[windows.person] == number, fold[cohort.windows.person] != number
        others = pd.DataFrame(cohort.labels[is_other])
        by_person = others.groupby(cohort.windows.person[is_other]).last()
        if ((by_person.count() >= MIN_LABELS) & (by_person.nunique() > 1)).any():
            fits = forecast_baselines(study, fold != number, rows[here], SIMPLE_MODELS, FORECAST, seed)
            for name, part in product(SIMPLE_MODELS, parts):
                arrays[name][part][here] = getattr(fits[name], part)
        arrays["mean"]["mean"][here] = others.mean().to_numpy()

    side_by_side(fit_without, list(np.unique(fold[windows.person])), rows=len(fold) + len(cohort.windows))
    last = cohort.labeller.last_readings(windows)
    arrays["last_value"]["mean"] = np.where(np.isnan(last), arrays["mean"]["mean"], last)
    is_scored = (rows < len(cohort.windows))[:, None] & ~np.isnan(labels)
    for own, part in product(arrays.values(), parts):  # a gap would take those people out of every model's score
        own[part][:, (np.isnan(own[part]) & is_scored).any(axis=0)] = np.nan
    return {name: Forecasts.of(own) for name, own in arrays.items() if not np.isnan(own["mean"]).all()}


def _before_and_after(experiment: Experiment, changed: dict[str, dict[str, Any]]) -> pd.DataFrame:
    rows = []
    for name, fit in changed.items():
        target = experiment.study.cohort.target_names.index(name)
        before, after = (experiment.scores(model, target) for model in ("ehrbert", "recalibrated"))
        shift = after["bias"] - before["bias"]  # the mean change of a forecast, in clinical units
        scores = (found[score] for score in ("rmse", "coverage") for found in (before, after))
        rows.append((name, after["n"], shift, fit["slope"], *scores, after["people"]))
    return pd.DataFrame(rows, columns=RECALIBRATION)
