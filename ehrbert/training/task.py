"""One split of a study, encoded for one recipe: all that a `Trainer` needs, and the calibration that follows it."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ehrbert.cohort.augmentation import draw_windows
from ehrbert.cohort.splits import HELD_OUT, TRAIN, TUNING
from ehrbert.errors import EHRBertError
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.model.forecasting_ehrbert import point_forecasts, run_model, spread_terms
from ehrbert.model.modeling_ehrbert import EHRBertForMaskedLM, EHRBertForMultiTargetRegression
from ehrbert.model.processing_ehrbert import EVIDENCE, EHRBertProcessor, Encoded
from ehrbert.model.records_ehrbert import Windows
from ehrbert.model.summaries_ehrbert import SERIES
from ehrbert.model.tokens_ehrbert import FIRST_CODE
from ehrbert.study import Study
from ehrbert.training.calibration import balance, conformal_quantiles, fit_spread
from ehrbert.training.collators import MaskingCollator, RegressionCollator, window_dataset
from ehrbert.training.curves import fit_curves, own_columns
from ehrbert.training.filtering import fit_filter
from ehrbert.training.linear import FILTER_COLUMNS, blocks, column_scales, fit_linear, trust_in_correction
from ehrbert.training.presets import Recipe, Stage
from ehrbert.training.transfer import Start
from ehrbert.training.vocabulary import MIN_LABELS, age_range, fit_processor

log = logging.getLogger("ehrbert")

SUMMARIES = {"measurements": 24, "codes": 96}
WINDOWS_PER_PERSON, EXTRA_WINDOWS = 12, 150_000
SCORED_REPEATS = 4  # a scored window counts as much as this many of the others
MIN_TUNING_PEOPLE, MAX_TUNING_PEOPLE = 10, 20_000
SPREAD_WINDOWS = 10_000


@dataclass
class Task:
    recipe: Recipe
    processor: EHRBertProcessor
    windows: Windows
    encoded: Encoded
    labels: np.ndarray  # [windows, targets], on the model's scale
    repeats: np.ndarray  # each window's weight in fine-tuning; 0 for a history that only pre-training reads
    is_history: np.ndarray  # marks the one window of each person that pre-training reads
    is_train: np.ndarray  # the others are the tuning people's
    label_ages: list[list[float]]  # for each target, the ages at the cut-off of its training windows
    seed: int
    start: Start | None = None

    def config(self, stage: Stage | None) -> EHRBertConfig:
        processor, summaries = self.processor, self.encoded.columns.get("summaries")
        return EHRBertConfig(
            vocab_size=len(processor.tokenizer),
            max_tokens=processor.max_tokens,
            num_sexes=len(processor.categories["sex"]) + 1,
            num_races=len(processor.categories["race"]) + 1,
            num_ethnicities=len(processor.categories["ethnicity"]) + 1,
            num_summaries=0 if summaries is None else summaries.shape[1],
            targets=processor.target_names,
            **(self.recipe.config | (stage.config if stage else {})),
        )

    @property
    def can_pretrain(self) -> bool:
        return len(self.processor.tokenizer) > FIRST_CODE

    def pretraining_model(self) -> EHRBertForMaskedLM:
        torch.manual_seed(self.seed)
        model = EHRBertForMaskedLM(self.config(self.recipe.pretraining))
        if self.start is not None:
            self.start.carry_into(model, self.processor)
        return model

    def pretraining_data(self) -> dict[str, Any]:
        """Keywords of `Trainer`."""
        return self._datasets(self.is_history) | {
            "data_collator": MaskingCollator(self.encoded, len(self.processor.tokenizer))
        }

    def finetuning_model(self, pretrained: EHRBertForMaskedLM | None = None) -> EHRBertForMultiTargetRegression:
        torch.manual_seed(self.seed)
        model = EHRBertForMultiTargetRegression(self.config(self.recipe.finetuning))
        head, rows = model.head, self.is_train & (self.repeats > 0)
        with torch.no_grad():
            if self.recipe.summaries:
                self._fit_start(head, rows)
            else:  # starting at the mean saves the epochs that a small learning rate would spend on reaching it
                output = getattr(head, "output", head)
                output.weight.mul_(0.1)
                output.bias.copy_(torch.from_numpy(np.nanmean(self.labels[rows], axis=0)).view_as(output.bias))
        if self.start is not None:
            self.start.carry_into(model, self.processor)
        if pretrained is not None:
            model.ehrbert.load_state_dict(pretrained.ehrbert.state_dict())
            model.keep_mlm_head(pretrained.state_dict())
        return model

    def _fit_start(self, head: Any, train: np.ndarray) -> None:
        """Fit and freeze all that the correction is added to, and start the correction at 0."""
        curves, scales = head.curves, column_scales(self.encoded.columns["summaries"], np.flatnonzero(train))
        head.centre[:], head.scale[:] = map(torch.from_numpy, scales)
        head.output.weight.zero_()
        head.linear.requires_grad_(False)
        self._fit_linear(head.linear, train)

        curves.columns[:] = torch.from_numpy(own_columns(self.processor))
        curves.layers[-1].weight.zero_()

        def scores_and_residual(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
            summaries = torch.from_numpy(self.encoded.summaries(rows))
            return head.standardise(summaries), torch.from_numpy(self.labels[rows]) - head.linear(summaries)

        fit_curves(curves, scores_and_residual, torch.from_numpy(self.weights * train))
        rows = np.flatnonzero(~self.is_train)
        found = [(curves(scores).mean(0), residual) for scores, residual in map(scores_and_residual, blocks(rows))]
        offered, residual = (torch.cat(parts).numpy() for parts in zip(*found, strict=True))
        share = trust_in_correction(offered, residual, self.weights[rows], self.windows.person[rows])
        for tensor in curves.layers[-1].parameters():
            tensor.view(-1, len(share), tensor[0].numel()).mul_(torch.from_numpy(share)[:, None])

    @torch.no_grad()
    def _fit_linear(self, layer: torch.nn.Linear, rows: Any) -> None:
        own = own_columns(self.processor)[:, : FILTER_COLUMNS + len(SERIES)]
        fitted = fit_linear(
            self.encoded.columns["summaries"], self.labels, self.weights * rows, self.windows.person, own
        )
        layer.weight[:], layer.bias[:] = map(torch.from_numpy, fitted)

    def finetuning_data(self) -> dict[str, Any]:
        """Keywords of `Trainer`."""
        return self._datasets(self.repeats) | {"data_collator": RegressionCollator(self.encoded, self.labels)}

    @property
    def weights(self) -> np.ndarray:
        return (self.repeats / self.repeats.max()).astype(np.float32)

    def _datasets(self, repeats: np.ndarray) -> dict[str, Any]:
        rows = np.arange(len(self.windows)).repeat(repeats.astype(int))
        return {
            "train_dataset": window_dataset(self.encoded, rows[self.is_train[rows]], training=True),
            "eval_dataset": window_dataset(self.encoded, rows[~self.is_train[rows]], training=False),
        }

    def calibrate(self, model: Any) -> None:
        """Complete the model and the processor once fine-tuning is over.

        Tuning people decide how much of the correction to keep and how wide the intervals are. Only after that do they
        join the linear fit, which would otherwise see fewer people than the baselines do.
        """
        labelled = self.repeats > 0
        shuffled = np.random.default_rng(self.seed).permutation(np.flatnonzero(labelled & self.is_train))
        samples = [shuffled[self.is_history[shuffled] == scored][:SPREAD_WINDOWS] for scored in (True, False)]
        rows = np.concatenate([*samples, np.flatnonzero(labelled & ~self.is_train)])
        logits = run_model(model, self.encoded, rows)
        if self.recipe.summaries:
            logits = self._temper(model.head, rows, logits)
            self._fit_linear(model.head.linear, True)
        self._fit_intervals(rows, logits)

    @torch.no_grad()
    def _temper(self, head: Any, rows: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Scale down the head's correction where it does not pay, and return the logits that it then gives."""
        summaries = (torch.from_numpy(self.encoded.summaries(some)).to(head.scale.device) for some in blocks(rows))
        start = torch.cat([head.start(block) for block in summaries]).cpu().numpy()
        weights = self.weights[rows] * ~self.is_train[rows]
        share = trust_in_correction(logits - start, self.labels[rows] - start, weights, self.windows.person[rows])
        for tensor in head.output.parameters():
            tensor.mul_(torch.from_numpy(share).to(tensor))
        return start + share * (logits - start)

    def _fit_intervals(self, rows: np.ndarray, logits: np.ndarray) -> None:
        """Training people shape the intervals, and tuning people alone set their size."""
        processor = self.processor
        errors = self.labels[rows] - processor.scale(point_forecasts(processor, logits))
        terms, train = spread_terms(self.encoded.evidence[rows], logits), self.is_train[rows]
        kinds = self.is_history[rows], terms[:, 0, EVIDENCE.index("at_visit")] > 0
        weights = np.add(*(balance(~np.isnan(errors) & part[:, None], *kinds) for part in (train, ~train)))
        spread_weights = []
        for target, column in enumerate(errors.T):
            known = train & ~np.isnan(column)
            known = known if known.any() else ~np.isnan(column)
            spread_weights.append(fit_spread(terms[known, target], column[known], weights[known, target]))
        scaled = errors / np.exp((terms * np.array(spread_weights)).sum(axis=-1))
        quantiles = conformal_quantiles(scaled[~train], weights[~train], self.windows.person[rows][~train])
        processor.calibration = {
            name: {
                "years": self._horizons_covered(target),
                "ages": self.label_ages[target],
                "shift": 0.0,
                "slope": 1.0,
                "spread_weights": spread_weights[target].round(5).tolist(),
                "quantiles": quantiles[target].round(5).tolist(),
            }
            for target, name in enumerate(processor.target_names)
        }

    def _horizons_covered(self, target: int) -> list[float]:
        """The unbroken range of horizons, around the scored one, that enough training people had a label for."""
        seen = self.windows[self.is_train & ~np.isnan(self.labels[:, target])]
        gap = self.processor.windows["gap_years"]
        horizons = sorted({gap, *self.recipe.horizons})
        lacking = [h for h in horizons if h != gap and len(np.unique(seen.person[seen.years == h])) < MIN_LABELS]
        covered = [h for h in horizons if not any(min(h, gap) <= other <= max(h, gap) for other in lacking)]
        return [float(covered[0]), float(covered[-1])]


def build_task(study: Study, split: np.ndarray, recipe: Recipe, seed: int, start: Start | None = None) -> Task:
    """Held-out people play no part. `start` is a model to go on from."""
    cohort, records = study.cohort, study.cohort.records
    train, tuning = split == TRAIN, (split == TUNING) & (np.cumsum(split == TUNING) <= MAX_TUNING_PEOPLE)
    if (offered := (split == TUNING).sum()) > MAX_TUNING_PEOPLE:
        log.info("Tuning uses %s of its %s people", f"{MAX_TUNING_PEOPLE:,}", f"{offered:,}")
    processor = fit_processor(study, train, recipe)
    if start is not None:
        processor = start.extend(processor, study, train)
    for name, people, least in (("tuning", tuning, MIN_TUNING_PEOPLE), ("held-out", split == HELD_OUT, 1)):
        if (count := people[cohort.windows.person].sum()) < least:
            raise EHRBertError(
                f"{study.data.name}: too small to train on: the cohort has {count} {name} people, and needs {least}"
            )

    windows = cohort.histories(train | tuning)
    histories = len(windows)
    repeats = np.isin(windows.person, cohort.windows.person).astype(np.int64)
    if recipe.summaries:
        per_person = int(np.clip(EXTRA_WINDOWS // histories, 1, WINDOWS_PER_PERSON))
        extra = draw_windows(cohort, train | tuning, list(recipe.horizons), per_person, seed)[: 2 * EXTRA_WINDOWS]
        windows, repeats = (
            windows + extra,
            np.append(repeats * min(SCORED_REPEATS, per_person), np.ones(len(extra), int)),
        )
    labels = cohort.labeller(windows)[:, [cohort.target_names.index(name) for name in processor.target_names]]
    labels[repeats == 0] = np.nan
    repeats[np.isnan(labels).all(axis=1)] = 0
    is_train = train[windows.person]
    if not repeats[~is_train].any():
        raise EHRBertError(f"{study.data.name}: too small to train on: no tuning person has a label to calibrate with")

    if recipe.summaries:
        common = processor.summaries or {name: len(getattr(processor, name)) for name in SUMMARIES}
        processor.summaries = {name: min(most, common[name]) for name, most in SUMMARIES.items()}
        processor.summaries["measurements"] = max(
            processor.summaries["measurements"], int(processor.concepts.is_target.sum())
        )
        rows = np.arange(len(windows)).repeat(repeats * is_train)
        old = {} if start is None else start.filter_for(processor)
        processor.filter = fit_filter(processor, records, windows[rows], labels[rows], seed, old)
    encoded = processor.encode(records, windows)
    is_history = np.arange(len(windows)) < histories
    ages = [age_range(records, windows[is_train & ~np.isnan(column)]) for column in labels.T]
    return Task(
        recipe, processor, windows, encoded, processor.scale(labels), repeats, is_history, is_train, ages, seed, start
    )
