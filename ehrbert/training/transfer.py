"""Start from another model: extend its vocabulary, and carry over every weight whose meaning is unchanged."""

import copy
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ehrbert.errors import EHRBertError
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.model.forecasting_ehrbert import entries_of
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.model.records_ehrbert import DEMOGRAPHICS
from ehrbert.model.summaries_ehrbert import CODES, SERIES
from ehrbert.study import Study
from ehrbert.training.linear import FILTER_COLUMNS
from ehrbert.training.presets import PRESETS, Recipe
from ehrbert.training.vocabulary import MIN_PEOPLE, build_tokenizer

CATEGORY_SIZES = {"sex": "num_sexes", "race": "num_races", "ethnicity": "num_ethnicities"}
# The settings of a config that follow from the data, and that `Task.config` fills in.
FROM_DATA = {
    "vocab_size",
    "max_tokens",
    "num_summaries",
    "targets",
    *CATEGORY_SIZES.values(),
    "fitted_on",
    "fitted_people",
}


@dataclass
class Start:
    """A pre-trained or a fine-tuned model, as `load_checkpoint` gives it."""

    model: Any
    processor: EHRBertProcessor

    @property
    def preset(self) -> str:
        return "forecast" if self.model.config.num_summaries else "paper"

    def recipe(self, preset: str | None) -> Recipe:
        """Its preset's training, with its own shape and inputs."""
        if preset not in (None, self.preset):
            raise EHRBertError(f"{self.model.name_or_path}: is of the preset {self.preset}, and cannot become {preset}")
        own = EHRBertConfig.__annotations__.keys() - FROM_DATA - {"format_version"}
        return replace(
            PRESETS[self.preset],
            config={name: getattr(self.model.config, name) for name in own},
            without=tuple(self.processor.without),
            max_tokens=self.processor.max_tokens,
        )

    def extend(self, fresh: EHRBertProcessor, study: Study, train: np.ndarray) -> EHRBertProcessor:
        """The old processor, with the targets of `fresh`, which was fitted to the new site, and all that it adds.

        Whatever both know keeps its old scale and deciles, so that the old weights go on meaning the same.
        """
        old = self.processor
        targets = dict(zip(_target_keys(old), old.targets, strict=True))
        measurements = {(entry["code"], entry["unit"]): entry for entry in old.measurements}
        merged = []
        for entry in fresh.measurements:
            known = measurements.pop((entry["code"], entry["unit"]), None)
            scales = known if known and known["edges"] else entry
            aliases = [] if entry["target"] else sorted({*entry["aliases"], *scales["aliases"]})
            merged.append(scales | {"target": entry["target"], "aliases": aliases})
        if "measurements" not in fresh.without:
            merged += [entry | {"target": False} for entry in measurements.values()]
        codes = {entry["token"]: copy.deepcopy(entry) for entry in old.codes if entry["kind"] not in fresh.without}
        for entry in codes.values():  # format 1 listed rare codes under digests, which can be reversed
            entry["members"] = [code for code in entry["members"] if not re.fullmatch("#[0-9a-f]{12}", code)]
        placed = {code for entry in codes.values() for code in entry["members"]}
        for entry in fresh.codes:
            unplaced = [code for code in entry["members"] if code not in placed]
            codes.setdefault(entry["token"], entry | {"members": []})["members"] += unplaced

        def build(measurements: list[dict], codes: list[dict], summaries: dict[str, int] | None) -> EHRBertProcessor:
            return EHRBertProcessor(
                build_tokenizer(measurements, codes),
                catalogue=fresh.catalogue,
                targets=[targets.get(key, new) for key, new in zip(_target_keys(fresh), fresh.targets, strict=True)],
                measurements=measurements,
                codes=codes,
                categories={
                    name: [] if name in fresh.without else list(dict.fromkeys([*old.categories[name], *known]))
                    for name, known in fresh.categories.items()
                },
                ages=fresh.ages,
                windows=fresh.windows,
                without=fresh.without,
                max_tokens=fresh.max_tokens,
                summaries=summaries,
                readings=fresh.readings,
            )

        # The commonest codes here come first, and only common ones are summarised: a rare one's mean is a count.
        holders = _holders(build(merged, list(codes.values()), None), study, train)[len(merged) :]
        holders[holders < MIN_PEOPLE] = 0
        old_tokens = {entry["token"] for entry in old.codes}
        ranked = sorted(zip(holders, codes.values(), strict=True), key=lambda pair: -pair[0])
        kept = [entry for people, entry in ranked if people or entry["token"] in old_tokens]
        common = {"measurements": len(fresh.measurements), "codes": int(np.count_nonzero(holders))}
        return build(merged, kept, None if old.summaries is None else common)

    def filter_for(self, processor: EHRBertProcessor) -> dict[str, torch.Tensor]:
        """The old filter's parameters for the new targets. They are NaN for a target that it did not have."""
        new, old = _matches(_target_keys(processor), _target_keys(self.processor))
        size, carried = len(processor.targets), {}
        for name, values in (self.processor.filter or {}).items() if len(new) else ():
            values = torch.tensor(values)
            if name == "log_years":
                carried[name] = values
            elif name == "loadings":  # any square root of the shared targets' covariance will do
                spectrum, axes = torch.linalg.eigh(values[:, old] @ values[:, old].mT)
                carried[name] = torch.full((len(values), size, size), torch.nan)
                carried[name][:, new[:, None], new] = axes * spectrum.clamp(min=0).sqrt()[:, None] @ axes.mT
            else:
                carried[name] = torch.full((size, *values.shape[1:]), torch.nan).index_copy(0, new, values[old])
        return carried

    @torch.no_grad()
    def carry_into(self, model: Any, processor: EHRBertProcessor) -> None:
        """Copy the weights that are to be trained, matching tokens, categories, targets and summaries by name."""
        stored = self.model.all_weights()
        old_names, new_names = axis_names(self.processor, self.model.config), axis_names(processor, model.config)
        axes = _axes(model)
        for name, weight in model.named_parameters():
            if name not in stored or not weight.requires_grad:
                continue
            pairs = [
                _matches(new_names[axis], old_names[axis]) if axis else (torch.arange(size), torch.arange(old_size))
                for axis, size, old_size in zip(axes[name], weight.shape, stored[name].shape, strict=True)
            ]
            if all(len(new) == len(old) for new, old in pairs):
                here, there = (torch.meshgrid(*side, indexing="ij") for side in zip(*pairs, strict=True))
                weight[here] = stored[name].cpu()[there].to(weight)
        if "mlm_decoder.bias" in stored and not hasattr(model, "mlm_decoder"):
            bias = stored["mlm_decoder.bias"].cpu()
            new, old = _matches(new_names["vocab_size"], old_names["vocab_size"])
            wider = bias.min().repeat(model.config.vocab_size).index_copy(0, new, bias[old])
            model.keep_mlm_head(stored | {"mlm_decoder.bias": wider})


def axis_names(processor: EHRBertProcessor, config: EHRBertConfig) -> dict[str, list[Any]]:
    """For each size in a config that follows from the data, what the places along it stand for."""
    vocabulary, targets = processor.tokenizer.get_vocab(), _target_keys(processor)
    columns: list[Any] = []
    if processor.summaries is not None:
        measurements = processor.measurements[: processor.summaries["measurements"]]
        codes = processor.codes[: processor.summaries["codes"]]
        columns += [("filter", part, target) for part in range(FILTER_COLUMNS) for target in targets]
        columns += [("series", entry["code"], entry["unit"], part) for entry in measurements for part in SERIES]
        columns += [("code", entry["token"], part) for entry in codes for part in CODES]
        categories = [(name, value) for name in DEMOGRAPHICS for value in processor.categories[name]]
        columns += [("person", number) for number in range(config.num_summaries - len(columns) - len(categories))]
        columns += categories
    return {
        "vocab_size": sorted(vocabulary, key=vocabulary.get),
        "targets": targets,
        "num_summaries": columns,
    } | {size: [None, *processor.categories[name]] for name, size in CATEGORY_SIZES.items()}


def _axes(model: Any) -> dict[str, list[str | None]]:
    """The setting that sizes each axis of each weight, found by growing each one by a different amount."""
    config, by_growth = copy.deepcopy(model.config), {1: "targets"}
    config.targets = [*config.targets, ""]
    # Large amounts, so that an axis that is a multiple of the targets is not taken for one of these.
    for growth, name in enumerate(["vocab_size", "num_summaries", *CATEGORY_SIZES.values()], 100_001):
        setattr(config, name, getattr(config, name) + growth)
        by_growth[growth] = name
    with torch.device("meta"):
        grown = type(model)(config).state_dict()
    return {
        name: [by_growth.get(larger - size) for larger, size in zip(grown[name].shape, weight.shape, strict=True)]
        for name, weight in model.named_parameters()
    }


def _target_keys(processor: EHRBertProcessor) -> list[tuple[str, str]]:
    """A target is the same only in the same unit, whatever a catalogue calls it."""
    return [(entry["code"], entry["unit"]) for entry in entries_of(processor)]


def _matches(new: list[Any], old: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The places, in each list, of the names that both hold."""
    place = {name: number for number, name in enumerate(old)}
    pairs = [(number, place[name]) for number, name in enumerate(new) if name in place]
    places = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2)
    return places[:, 0], places[:, 1]


def _holders(processor: EHRBertProcessor, study: Study, train: np.ndarray) -> np.ndarray:
    """How many training people's histories hold each concept."""
    holders = np.zeros(len(processor.concepts.names), dtype=np.int64)
    for _, part, _ in study.cohort.records.histories(study.cohort.histories(train)):
        readings = processor.concepts.read(part)
        pairs = np.unique(readings.person.astype(np.int64) * len(holders) + readings.concept)
        holders += np.bincount(pairs % len(holders), minlength=len(holders))
    return holders
