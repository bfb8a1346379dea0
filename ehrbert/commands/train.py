"""From an export to a checkpoint and its errors on people who were held out."""

import gc
import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from ehrbert.baselines.tabular import SIMPLE_MODELS, forecast_baselines
from ehrbert.checkpoint import Model, open_checkpoint, save_checkpoint
from ehrbert.clinical.catalogue import Catalogue
from ehrbert.cohort.splits import HELD_OUT
from ehrbert.commands.options import CommandOptions, sort_options
from ehrbert.commands.predictions import predictions_file
from ehrbert.commands.reading import was_prepared
from ehrbert.commands.results import log_results, write_results
from ehrbert.commands.resuming import read_once, training_folder
from ehrbert.errors import EHRBertError
from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.importance import forecast_without_each, sample_rows
from ehrbert.evaluation.overlap import Overlap, find_overlap, with_people
from ehrbert.model.base import EHRBertPreTrainedModel
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.output import progress_folder, scratch_folder, staged_folder
from ehrbert.ownership import Result
from ehrbert.readers import Source
from ehrbert.readers.person_table import TableSource
from ehrbert.storage.files import weights_digest
from ehrbert.study import Study
from ehrbert.training.presets import FORECAST, PRESETS, Recipe
from ehrbert.training.stages import Fitted, fit, forecast_cohort
from ehrbert.training.task import Task, build_task
from ehrbert.training.transfer import StartingModel

log = logging.getLogger("ehrbert")
RESULT = Result("model/config.json")


def train(
    source: Source,
    out: str | os.PathLike[str],
    *,
    preset: str | None = None,
    cohort: TableSource = "all",
    predictions: str | os.PathLike[str] | None = None,
    init: Model | None = None,
    revision: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Train a model, and return its held-out metrics. A run that was cut short goes on from where it was.

    Args:
        source: An export's path or database URL, a prepared folder, a DataFrame, or a dict of OMOP tables.
        out, overwrite: The folder for the checkpoint and the results, and whether to replace earlier ones there.
        preset: "forecast", which is the default, or "paper".
        cohort: "all", "paper", or an index file as a path or a DataFrame.
        predictions: A CSV or Parquet file for each held-out person's labels and forecasts.
        init, revision: A model to fine-tune, and its version on the Hub. It sets the preset, and the defaults of the
            windows and the targets.
        seed: Of the weights and the batches. Splits follow the ids alone.
        options: Those for reading a source, for cohort and windows, and for training, and `min_cell`.
    """
    out, plan = Path(out).expanduser(), plan_training(preset, cohort, init, revision, seed, options)
    if init is not None and options.get("pretraining_epochs") is None:  # it would pull the encoder away from its head
        plan.recipe = replace(plan.recipe, pretrains=False)
    with (
        predictions_file(predictions, out, overwrite=overwrite) as write_predictions,
        staged_folder(out, RESULT, overwrite=overwrite) as folder,
        scratch_folder(folder.parent) as workdir,
        progress_folder(out) as progress,
    ):
        study, task = plan.prepare(source, workdir, progress)
        fitted = fit(task, plan.training_folder(progress, study))
        del task
        gc.collect()  # the baselines need the task's memory, which cycles inside each `Trainer` still hold
        experiment = plan.write(study, fitted, folder)
        write_predictions(experiment)
    log_results(experiment)
    log.info("Wrote %s", out)
    return experiment.metrics


@dataclass
class TrainingPlan:
    """All that is settled before the data is read. The example scripts follow one too."""

    recipe: Recipe
    options: CommandOptions
    start: StartingModel | None
    settings: dict[str, Any]
    script: list[str] | None = None  # the command line of an example script
    people: dict[str, Any] = field(default_factory=dict)  # like the next, known once the data is read
    overlap: Overlap | None = None

    def prepare(self, source: Source, workdir: Path, progress: Path | None = None) -> tuple[Study, Task]:
        reading = self.options.reading
        if self.start is not None and not was_prepared(source):
            reading = {"targets": Catalogue.from_dict(self.start.processor.catalogue)} | reading
        study = self.options.open_study(read_once(source, workdir, progress, reading, self.options.people))
        config = self.start.model.config if self.start else None
        self.overlap, self.people = find_overlap(config, study) if config else None, with_people(config, study)
        return study, build_task(study, study.split, self.recipe, self.settings["seed"], start=self.start)

    def training_folder(self, progress: Path, study: Study, *more: Any) -> Path:
        start = self.start and [weights_digest(self.start.model.all_weights()), self.start.processor.to_json_string()]
        return training_folder(progress, study, self.settings["seed"], start, *more)

    def save(self, model: EHRBertPreTrainedModel, processor: EHRBertProcessor, folder: Path) -> None:
        model.config.update(self.people)
        save_checkpoint(model, processor, folder)

    def write(self, study: Study, fitted: Fitted, folder: Path) -> Experiment:
        experiment = score_held_out(study, fitted, self)
        experiment.overlap, experiment.script = self.overlap, self.script
        self.save(cast(EHRBertPreTrainedModel, fitted.model), fitted.processor, folder / "model")
        write_results(experiment, folder)
        return experiment


def plan_training(
    preset: str | None,
    cohort: TableSource,
    init: Model | None,
    revision: str | None,
    seed: int,
    options: dict[str, Any],
) -> TrainingPlan:
    if preset is not None and preset not in PRESETS:
        raise EHRBertError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
    settings = {"preset": preset or "forecast", "cohort": cohort, "seed": seed, **options}
    if options.get("size") is not None and (init is not None or preset == "paper"):
        raise EHRBertError(
            "--size is for a new model of the preset forecast; the paper's and one of --init have theirs"
        )
    if init is None:
        if revision is not None:
            raise EHRBertError("--revision names a version of the model of --init, and there is none")
        chosen = sort_options(cohort, options)
        return TrainingPlan(chosen.adjust(PRESETS[settings["preset"]]), chosen, None, settings)
    model = open_checkpoint(init, revision)
    processor = model.checked_processor()
    start, chosen = StartingModel(model, processor), sort_options(cohort, processor.windows | options)
    recipe = chosen.adjust(start.recipe(preset))
    if not start.has_weights:
        log.info("The starting model is of an earlier design. It gives its vocabulary and scales, and no weights.")
    return TrainingPlan(recipe, chosen, start, settings | {"preset": start.preset, "init": init, "revision": revision})


def score_held_out(study: Study, fitted: Fitted, plan: TrainingPlan) -> Experiment:
    """Score a model beside the simple baselines, which are fitted to the training and the tuning people."""
    log.info("Fitting the baselines")
    name, settings = "ehrbert" if plan.recipe.summaries else "paper", plan.settings
    left_out = set(plan.recipe.without) - set(PRESETS[plan.recipe.preset].without)  # by the user, and not by the paper
    recipe = plan.options.adjust(replace(FORECAST, without=tuple(left_out)))
    is_held_out, seed = study.split == HELD_OUT, settings["seed"]
    rows = study.rows_of(is_held_out)
    forecasts = forecast_cohort(fitted.model, fitted.processor, study, rows, name)
    for baseline, found in forecast_baselines(study, ~is_held_out, rows, SIMPLE_MODELS, recipe, seed).items():
        forecasts[baseline] = found.only(~np.isnan(forecasts[name].mean))
    without = {name: forecast_without_each(fitted.model, fitted.processor, study, sample_rows(study, is_held_out))}
    curves, config = fitted.curves.assign(model=name, fold=0), fitted.model.config
    return Experiment.of(
        "train", settings, study, study.held_out_fold, forecasts, curves, config=config, without=without
    )
