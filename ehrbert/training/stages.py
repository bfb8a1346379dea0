"""Pre-train, fine-tune and calibrate one recipe on one split."""

import copy
import logging
import shutil
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import nn
from transformers import PrinterCallback, TrainingArguments

from ehrbert.errors import EHRBertError
from ehrbert.fitting.blend import linear_logits
from ehrbert.forecast.calibration import Calibration
from ehrbert.forecast.forecasts import Forecasts, Threshold, point_forecasts
from ehrbert.forecast.inference import Regressor, run_model
from ehrbert.forecast.risks import risks_to_score
from ehrbert.model.heads import EHRBertBlendHead
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.output import durable_file
from ehrbert.study import Study, fingerprint
from ehrbert.training.arguments import stage_arguments
from ehrbert.training.callbacks import ProgressBar
from ehrbert.training.collator import EHRBertCollator
from ehrbert.training.presets import NO_TRANSFORMER, Stage
from ehrbert.training.task import Task
from ehrbert.training.trainer import EHRBertTrainer
from ehrbert.training.window_data import WindowData

log = logging.getLogger("ehrbert")
ROWS_AT_ONCE = 20_000  # that are encoded and forecast


@dataclass
class Fitted:
    model: Regressor
    processor: EHRBertProcessor
    curves: pd.DataFrame  # stage, epoch, step, training_loss, tuning_loss


def fit(task: Task, progress: Path, model: Regressor | None = None) -> Fitted:
    """Train the recipe's transformer, or else `model`, and calibrate it.

    `progress` must belong to this study, split, seed and starting model. Each stage goes on from what it holds.
    Recipes that differ only in their head share one pre-training there.
    """
    recipe, curves, pretrained = task.recipe, [], None
    if recipe.pretraining is not None and recipe.pretrains and task.can_pretrain:
        folder = progress / fingerprint(asdict(replace(recipe, config=recipe.config | {"head": None})))
        pretrained = task.pretraining_model()
        collator = EHRBertCollator(task.processor, mlm=True, seed=task.seed, only_masked=True)
        data = _trainer_keywords(collator, *task.pretraining_data())
        curves.append(run_stage("pre-training", pretrained, recipe.pretraining, data, task, folder))
    model = task.finetuning_model(pretrained) if model is None else model
    data = _trainer_keywords(EHRBertCollator(task.processor), *task.finetuning_data())
    curves.append(
        run_stage(
            "fine-tuning", cast(nn.Module, model), recipe.finetuning, data, task, progress / fingerprint(asdict(recipe))
        )
    )
    task.calibrate(model)
    return Fitted(model, task.processor, pd.concat(curves, ignore_index=True))


def _trainer_keywords(collator: EHRBertCollator, train: WindowData, tuning: WindowData) -> dict[str, Any]:
    return {"data_collator": collator, "train_dataset": train, "eval_dataset": tuning}


def run_stage(
    name: str, model: nn.Module, stage: Stage, data: dict[str, Any], task: Task, folder: Path
) -> pd.DataFrame:
    """Train `model`, or give it the weights of this stage if they are in `folder`. Returns the loss curves."""
    finished, examples = folder / f"{name}.pt", len(data["train_dataset"])
    if finished.exists():
        log.info("%s is done already", name.capitalize())
        weights, history = torch.load(finished, "cpu", weights_only=True)
        model.to("cuda" if torch.cuda.is_available() else "cpu").load_state_dict(weights)
        return loss_curves(history, name)
    log.info("%s on %s records", name.capitalize(), f"{examples:,}")
    keywords = stage_arguments(stage, examples=examples, width=task.config(stage).hidden_size, seed=task.seed)
    first_weights = copy.deepcopy(model.state_dict())
    while (history := _train(name, model, stage, data, keywords, folder / name)) is None:
        batch_size = keywords["per_device_train_batch_size"]
        if batch_size % 2:
            raise EHRBertError(f"the GPU ran out of memory in {name}; free it, or hide it with CUDA_VISIBLE_DEVICES=")
        log.warning("The GPU ran out of memory, so each batch is now taken in parts of %d", batch_size // 2)
        keywords |= dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), batch_size // 2)
        keywords["gradient_accumulation_steps"] = stage.batch_size // (batch_size // 2)
        model.load_state_dict(first_weights)
    with durable_file(finished) as file:
        torch.save((model.state_dict(), history), file)
    shutil.rmtree(folder / name, ignore_errors=True)
    return loss_curves(history, name)


def _train(
    name: str, model: nn.Module, stage: Stage, data: dict[str, Any], keywords: dict, folder: Path
) -> list | None:
    """The trainer's log, or None if the GPU ran out of memory."""
    arguments = TrainingArguments(output_dir=str(folder), disable_tqdm=True, **keywords)
    settings: dict[str, Any] = data | {"patience": stage.patience, "code_decay": stage.code_decay}
    if stage.l2_penalty:
        adam: dict[str, Any] = {"lr": stage.learning_rate, "weight_decay": stage.l2_penalty, "fused": True}
        settings["optimizers"] = torch.optim.Adam(model.to(arguments.device).parameters(), **adam), None
    trainer = None
    try:
        trainer = EHRBertTrainer(model, arguments, snapshots=folder, callbacks=[ProgressBar(name)], **settings)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        return trainer.state.log_history
    except torch.OutOfMemoryError:
        return None
    finally:
        if trainer is not None:
            trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # or it would stay in bf16


def loss_curves(history: list[dict[str, float]], name: str) -> pd.DataFrame:
    table = pd.DataFrame(history).reindex(columns=["epoch", "step", "loss", "eval_loss"])
    table = table.groupby("step", as_index=False).first()
    return table.rename(columns={"loss": "training_loss", "eval_loss": "tuning_loss"}).assign(stage=name)


def forecast_cohort(
    model: Regressor, processor: EHRBertProcessor, study: Study, rows: np.ndarray, name: str
) -> dict[str, Forecasts]:
    """Forecasts for `rows` of `study.asked` under `name`, and for a blend also those without its transformer.

    They have a column for each of the cohort's targets: NaN for one that was not learnt at that horizon.
    """
    whole: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for start in range(0, max(len(rows), 1), ROWS_AT_ONCE):
        some = slice(start, start + ROWS_AT_ONCE)
        for row, found in _forecast_rows(model, processor, study, rows[some], name).items():
            for key, values in found.compact().arrays().items():
                if not start:
                    whole[row][key] = np.empty((len(rows), *values.shape[1:]), values.dtype)
                whole[row][key][some] = values
    return {row: Forecasts.of(arrays) for row, arrays in whole.items()}


def _forecast_rows(
    model: Regressor, processor: EHRBertProcessor, study: Study, rows: np.ndarray, name: str
) -> dict[str, Forecasts]:
    cohort, windows, calibration = study.cohort, study.asked[rows], Calibration.of(processor)
    low, high = np.array([target.years for target in calibration.targets]).T
    covered = (low <= windows.years[:, None]) & (windows.years[:, None] <= high)
    asked = np.flatnonzero(covered.any(axis=1))
    encoded, columns = (
        processor.encode(cohort.records, windows[asked]),
        list(map(cohort.target_names.index, processor.target_names)),
    )
    logits = run_model(model, encoded, np.arange(len(encoded)))
    mean, spread = calibration.centre_and_spread(encoded.evidence, logits)
    found, labels = calibration.distributions(mean, spread), study.asked_labels[rows[asked]][:, columns]
    found.crps = calibration.crps(mean, spread, labels)

    def widen(values: Any) -> np.ndarray:
        wide = np.full((len(rows), len(cohort.targets)), np.nan)
        wide[asked[:, None], columns] = np.where(covered[asked], values, np.nan)
        return wide

    forecasts = {name: Forecasts.of({key: widen(a) for key, a in replace(found, probabilities=None).arrays().items()})}
    forecasts[name].probabilities = probabilities = {}
    for key, chances in (found.probabilities or {}).items():
        number = processor.target_names.index(Threshold.column_and_target(key)[1])
        probabilities[key] = np.full(len(rows), np.nan)
        probabilities[key][asked] = np.where(covered[asked, number], chances, np.nan)
    scored = rows[asked] < len(cohort.windows)
    last, mean = cohort.last_readings[rows[asked[scored]]][:, columns], np.where(covered[asked], mean, np.nan)
    chances = risks_to_score(calibration, mean[scored], spread[scored], last, labels[scored])
    forecasts[name].risks = risks = np.full((len(rows), *chances.shape[1:]), np.nan)
    risks[asked[scored]] = chances
    if isinstance(head := getattr(model, "head", None), EHRBertBlendHead):
        linear = linear_logits(head, encoded, np.arange(len(encoded)))
        forecasts[NO_TRANSFORMER] = Forecasts(widen(point_forecasts(processor, linear)))
    return forecasts
