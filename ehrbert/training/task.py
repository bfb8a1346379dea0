"""One split of a study, encoded for one recipe: all that a `Trainer` needs, and the calibration that follows it."""

import logging
from dataclasses import dataclass

import numpy as np
import torch

from ehrbert.cohort.augmentation import draw_windows
from ehrbert.cohort.selection import Cohort
from ehrbert.cohort.splits import HELD_OUT, TRAIN, TUNING
from ehrbert.errors import EHRBertError
from ehrbert.features.encoded import EncodedWindows
from ehrbert.features.summaries import EVIDENCE
from ehrbert.features.tokens import FIRST_CODE
from ehrbert.fitting.bends import with_bends
from ehrbert.fitting.blend import BlendFit
from ehrbert.fitting.gaussian_process import fit_gaussian_process
from ehrbert.fitting.intervals import balance, fit_spread, with_correlations, with_quantiles
from ehrbert.fitting.jumps import add_jumps
from ehrbert.fitting.related import related_codes
from ehrbert.fitting.vocabulary import MIN_LABELS, age_range, fit_processor
from ehrbert.forecast.calibration import Calibration, TargetCalibration, spread_terms
from ehrbert.forecast.forecasts import point_forecasts
from ehrbert.forecast.inference import Regressor, run_model
from ehrbert.model.base import EHRBertPreTrainedModel
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.model.modeling_ehrbert import EHRBertForMaskedLM, EHRBertForMultiTargetRegression
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.study import Study
from ehrbert.timeline.windows import Windows
from ehrbert.training.presets import Recipe, Stage, scaled_to
from ehrbert.training.timelines import Timelines
from ehrbert.training.transfer import StartingModel
from ehrbert.training.window_data import WindowData

log = logging.getLogger("ehrbert")

SUMMARIES = {"measurements": 24, "codes": 96}
WINDOWS_PER_PERSON, EXTRA_WINDOWS = 12, 150_000
SCORED_REPEATS = 4  # a scored window counts as much as this many of the others
MIN_TUNING_PEOPLE, MAX_TUNING_PEOPLE = 10, 20_000
SPREAD_WINDOWS = 10_000
MAX_LINEAR_PEOPLE = 100_000  # beyond this the linear forecast no longer changes. The transformer learns from everyone


@dataclass
class Task:
    """A study's training and tuning people, encoded for one recipe. `build_task` makes it."""

    recipe: Recipe
    processor: EHRBertProcessor
    windows: Windows
    encoded: EncodedWindows
    labels: np.ndarray  # [windows, targets], on the model's scale
    last: np.ndarray  # [windows, targets]: the last readings, in clinical units
    repeats: np.ndarray  # each window's weight in fitting; 0 for a history that only pre-training reads
    is_history: np.ndarray  # marks the one window of each person that pre-training reads
    is_scored: np.ndarray  # marks those, and any other windows of the cohort
    is_train: np.ndarray  # the others are the tuning people's
    label_ages: list[list[float]]  # for each target, the ages at the cut-off of its training windows
    seed: int
    start: StartingModel | None = None
    timelines: Timelines | None = None  # what a model of visits is trained on, in place of the windows
    related: np.ndarray | None = None  # [concepts, size], for such a model

    def config(self, stage: Stage | None) -> EHRBertConfig:
        """The recipe's settings for a `stage` of it, with the sizes that follow from the data."""
        processor, blend = self.processor, {}
        if self.timelines is not None:
            concepts = processor.concepts
            blend = {
                "horizons": self.timelines.horizons,
                "gap_years": processor.windows["gap_years"],
                "years_column": processor.summary_columns.names.index(("setting", "years_ahead")),
                "target_token_ids": concepts.tokens[concepts.is_target, 0].tolist(),
            }
        return EHRBertConfig(
            vocab_size=len(processor.tokenizer),
            max_tokens=processor.max_tokens,
            num_sexes=len(processor.categories["sex"]) + 1,
            num_races=len(processor.categories["race"]) + 1,
            num_ethnicities=len(processor.categories["ethnicity"]) + 1,
            num_summaries=0 if processor.summaries is None else len(processor.summary_columns),
            targets=processor.target_names,
            **blend,
            **(self.recipe.config | (stage.config if stage else {})),
        )

    @property
    def can_pretrain(self) -> bool:
        return len(self.processor.tokenizer) > FIRST_CODE

    def initialize(self, model: EHRBertPreTrainedModel) -> None:
        """Fit the start of a new `model`'s forecasting head, and give it the weights of any starting model."""
        if self.related is not None and (size := model.config.related_size):
            tokens, related = self.processor.concepts.tokens[:, 0], torch.from_numpy(self.related[:, :size])
            model.base_model.embeddings.related[tokens, : related.shape[1]] = related
        if isinstance(model, EHRBertForMultiTargetRegression):
            if self.recipe.summaries:
                self._blend_fit().start(model.head)
            else:
                model.start_at(torch.from_numpy(np.nanmean(self.labels[self.is_train & (self.repeats > 0)], axis=0)))
        if self.start is not None:
            self.start.carry_into(model, self.processor)

    def pretraining_model(self) -> EHRBertForMaskedLM:
        torch.manual_seed(self.seed)
        self.initialize(model := EHRBertForMaskedLM(self.config(self.recipe.pretraining)))
        return model

    def finetuning_model(self, pretrained: EHRBertForMaskedLM | None = None) -> EHRBertForMultiTargetRegression:
        torch.manual_seed(self.seed)
        self.initialize(model := EHRBertForMultiTargetRegression(self.config(self.recipe.finetuning)))
        if pretrained is not None:
            model.ehrbert.load_state_dict(pretrained.ehrbert.state_dict())
            model.keep_mlm_head(pretrained.state_dict())
        return model

    def pretraining_data(self) -> tuple[WindowData, WindowData]:
        """Each training person's history, and each tuning person's."""
        return self.timelines.records() if self.timelines else self._split(self.is_history, None)

    def finetuning_data(self) -> tuple[WindowData, WindowData]:
        """The training people's labelled windows or records, and the tuning people's."""
        return self.timelines.labelled() if self.timelines else self._split(self.repeats, self.labels)

    def _split(self, repeats: np.ndarray, labels: np.ndarray | None) -> tuple[WindowData, WindowData]:
        rows = np.arange(len(self.windows)).repeat(repeats.astype(int))
        train, tuning = rows[self.is_train[rows]], rows[~self.is_train[rows]]
        tuning = tuning[np.argsort(self.encoded.sequences.lengths[tuning], kind="stable")]  # which saves padding
        return WindowData(self.encoded, train, labels), WindowData(self.encoded, tuning, labels)

    def _blend_fit(self) -> BlendFit:
        weights, columns = (self.repeats / self.repeats.max()).astype(np.float32), self.processor.summary_columns
        was_trained = self.start is not None and self.start.is_trained_for(self.processor)
        return BlendFit(self.encoded, columns, self.labels, weights, self.windows.person, self.is_train, was_trained)

    def calibrate(self, model: Regressor) -> None:
        """Complete `model` and the processor once fine-tuning is over.

        Tuning people decide the transformer's share of a forecast, and how wide the intervals are.
        """
        labelled = self.repeats > 0
        shuffled = np.random.default_rng(self.seed).permutation(np.flatnonzero(labelled & self.is_train))
        samples = [shuffled[self.is_scored[shuffled] == scored][:SPREAD_WINDOWS] for scored in (True, False)]
        rows = np.concatenate([*samples, np.flatnonzero(labelled & ~self.is_train)])
        if isinstance(model, EHRBertForMultiTargetRegression) and self.recipe.summaries:
            logits = self._blend_fit().finish(model, rows)
        else:
            logits = run_model(model, self.encoded, rows)
        self.processor.calibration = self._fit_intervals(rows, logits).to_dict()

    def _fit_intervals(self, rows: np.ndarray, logits: np.ndarray) -> Calibration:
        """Training people shape the intervals, and tuning people alone set their size."""
        processor, labels, evidence = self.processor, self.labels[rows], self.encoded.evidence[rows]
        errors = labels - processor.scale(point_forecasts(processor, logits))
        terms, train, targets = spread_terms(evidence, logits), self.is_train[rows], []
        kinds = self.is_scored[rows], evidence[:, 0, EVIDENCE.index("at_visit")] > 0
        weights = np.add(*(balance(~np.isnan(errors) & part[:, None], *kinds) for part in (train, ~train)))
        for target, column in enumerate(errors.T):
            known = train & ~np.isnan(column)
            known = known if known.any() else ~np.isnan(column)
            spread = fit_spread(terms[known, target], column[known], weights[known, target]).round(5).tolist()
            years, ages = self._horizons_covered(target), self.label_ages[target]
            targets.append(TargetCalibration(years=years, ages=ages, spread_weights=spread))
        tuning = evidence[~train], logits[~train], labels[~train], weights[~train], self.windows.person[rows[~train]]
        fitted = with_quantiles(Calibration(processor, targets), *tuning, np.arange(len(targets)))
        fitted = with_bends(fitted, evidence, logits, labels, self.last[rows], weights, train)
        return with_correlations(fitted, evidence, logits, labels, self.windows.person[rows])

    def _horizons_covered(self, target: int) -> list[float]:
        """The unbroken range of horizons, around the scored one, that enough training people had a label for."""
        seen = self.windows[self.is_train & ~np.isnan(self.labels[:, target])]
        gap = self.processor.windows["gap_years"]
        horizons = sorted({gap, *self.recipe.horizons})
        lacking = [h for h in horizons if h != gap and len(np.unique(seen.person[seen.years == h])) < MIN_LABELS]
        covered = [h for h in horizons if not any(min(h, gap) <= other <= max(h, gap) for other in lacking)]
        return [float(covered[0]), float(covered[-1])]


def _for_linear_fit(cohort: Cohort, train: np.ndarray, seed: int) -> np.ndarray:
    """Marks up to MAX_LINEAR_PEOPLE of the training people, those of the cohort first."""
    rank = np.random.default_rng(seed).random(len(train))
    rank[cohort.windows.person] -= 1
    people = np.flatnonzero(train)
    return np.isin(np.arange(len(train)), people[np.argsort(rank[people])[:MAX_LINEAR_PEOPLE]])


def build_task(study: Study, split: np.ndarray, recipe: Recipe, seed: int, start: StartingModel | None = None) -> Task:
    """Held-out people play no part. `start` is a model to go on from."""
    cohort, records = study.cohort, study.cohort.records
    train, tuning = split == TRAIN, (split == TUNING) & (np.cumsum(split == TUNING) <= MAX_TUNING_PEOPLE)
    if (offered := (split == TUNING).sum()) > MAX_TUNING_PEOPLE:
        log.info("Tuning uses %s of its %s people", f"{MAX_TUNING_PEOPLE:,}", f"{offered:,}")
    processor = fit_processor(study, train, recipe)
    if start is not None:
        processor = start.extend(processor, study, train)
    for name, people, least in (("tuning", tuning, MIN_TUNING_PEOPLE), ("held-out", split == HELD_OUT, 1)):
        if (count := people[np.unique(cohort.windows.person)].sum()) < least:
            raise EHRBertError(
                f"{study.data.name}: too small to train on: the cohort has {count} {name} people, and needs {least}"
            )

    chosen, timelines, related = train | tuning, None, None
    if recipe.summaries:
        whole = cohort.whole_records(train)
        add_jumps(processor, records, whole)
        related = related_codes(processor.concepts, records, whole)
        timelines = Timelines.of(cohort, processor, train, tuning, recipe.horizons, seed)
        is_trained = start is not None and start.is_trained_for(processor)
        recipe = scaled_to(recipe, len(timelines.labelled()[0]), is_trained=is_trained)
        chosen = tuning | _for_linear_fit(cohort, train, seed)
    windows = cohort.histories(chosen)
    histories, person = len(windows), cohort.windows.person
    windows += cohort.windows[chosen[person] & (cohort.windows.cutoff < cohort.cutoff[person])]
    scored = len(windows)
    repeats = np.isin(windows.person, cohort.windows.person).astype(np.int64)
    if recipe.summaries:
        per_person = int(np.clip(EXTRA_WINDOWS // histories, 1, WINDOWS_PER_PERSON))
        extra = draw_windows(cohort, chosen, list(recipe.horizons), per_person, seed)
        windows, repeats = (
            windows + extra,
            np.append(repeats * min(SCORED_REPEATS, per_person), np.ones(len(extra), int)),
        )
    columns = [cohort.target_names.index(name) for name in processor.target_names]
    labels, last = cohort.labeller(windows)[:, columns], cohort.labeller.last_readings(windows)[:, columns]
    labels[repeats == 0] = np.nan
    repeats[np.isnan(labels).all(axis=1)] = 0
    is_train = train[windows.person]
    if not repeats[~is_train].any():
        raise EHRBertError(f"{study.data.name}: too small to train on: no tuning person has a label to calibrate with")

    if recipe.summaries:
        common = processor.summaries or {"measurements": len(processor.measurements), "codes": len(processor.codes)}
        processor.summaries = {name: min(most, common[name]) for name, most in SUMMARIES.items()} | {"bends": True}
        processor.summaries["measurements"] = max(
            processor.summaries["measurements"], int(processor.concepts.is_target.sum())
        )
        rows = np.arange(len(windows)).repeat(repeats * is_train)
        old = None if start is None else start.process_for(processor)
        process = fit_gaussian_process(processor.summariser, records, windows[rows], labels[rows], seed, old)
        processor.filter = process.to_dict()
    encoded = processor.encode(records, windows)
    is_history, is_scored = (np.arange(len(windows)) < count for count in (histories, scored))
    ages = [age_range(records, windows[is_train & ~np.isnan(column)]) for column in labels.T]
    labels = processor.scale(labels)
    return Task(
        recipe,
        processor,
        windows,
        encoded,
        labels,
        last,
        repeats,
        is_history,
        is_scored,
        is_train,
        ages,
        seed,
        start,
        timelines,
        related,
    )
