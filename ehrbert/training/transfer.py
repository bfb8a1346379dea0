"""Start from another model: extend its vocabulary, and carry over every weight whose meaning is unchanged."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch

from ehrbert.errors import EHRBertError
from ehrbert.features.gaussian_process import GaussianProcess
from ehrbert.fitting.related import holdings
from ehrbert.fitting.vocabulary import MIN_PEOPLE, RANK_WEIGHTS, build_tokenizer, with_one_token
from ehrbert.model.base import EHRBertPreTrainedModel
from ehrbert.model.configuration_ehrbert import EHRBertConfig
from ehrbert.model.heads import NUM_POWERS
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.study import Study
from ehrbert.timeline.records import DEMOGRAPHICS
from ehrbert.training.presets import PRESETS, Recipe, preset_of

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
    "spare_tokens",
    *("horizons", "gap_years", "years_column", "target_token_ids"),
}
# What the places along each axis of a weight stand for, where that follows from the data. None: they stay in place.
AXES: dict[str, tuple[str | None, ...]] = {
    "ehrbert.embeddings.code_embeddings.weight": ("tokens", None),
    "ehrbert.embeddings.value_embeddings.weight": ("tokens", None),
    **{f"ehrbert.embeddings.{name}_embeddings.weight": (name, None) for name in DEMOGRAPHICS},
    "ehrbert.embeddings.related": ("tokens", None),
    "mlm_decoder.bias": ("tokens",),
}
HEAD_AXES: dict[str, dict[str, tuple[str | None, ...]]] = {
    "linear": {"head.weight": ("targets", None), "head.bias": ("targets",)},
    "mtr": {
        f"head.{layer}.{part}": ("targets", None, None)
        for layer in ("specific.0", "specific.1", "output")
        for part in ("weight", "bias")
    },
    "blend": {  # its linear forecast and its share are always fitted anew
        "head.future.weight": ("powers", None),
        "head.future.bias": ("powers",),
        "head.present.weight": ("targets", None),
        "head.present.bias": ("targets",),
        "head.level_gain": ("targets", None, None),
        "head.level_prior": ("targets", None),
    },
}


@dataclass
class StartingModel:
    """A pre-trained or a fine-tuned model, as `open_checkpoint` gives it."""

    model: EHRBertPreTrainedModel
    processor: EHRBertProcessor

    @property
    def preset(self) -> str:
        return preset_of(self.model.config.head)

    def recipe(self, preset: str | None) -> Recipe:
        """Its preset's training, with its own shape and inputs."""
        if preset not in (None, self.preset):
            raise EHRBertError(f"{self.model.name_or_path}: is of the preset {self.preset}, and cannot become {preset}")
        recipe = PRESETS[self.preset]
        recipe = replace(recipe, without=(*recipe.without, *self.processor.without))
        if not self.has_weights:
            return recipe
        own = EHRBertConfig.__annotations__.keys() - FROM_DATA - {"format_version", "label_mean", "label_std"}
        if recipe.summaries:  # dropout follows from the new cohort
            own -= {"hidden_dropout_prob"}
        config = {name: getattr(self.model.config, name) for name in own}
        return replace(recipe, config=config, max_tokens=self.processor.max_tokens)

    @property
    def has_weights(self) -> bool:
        """Whether any carry over. The default of format 1 gives only its vocabulary, scales and Gaussian process."""
        return self.model.config.head != "correction"

    def knows_most_codes(self, processor: EHRBertProcessor) -> bool:
        """Whether it has tokens for at least half of the codes that are common at the new site."""
        common = processor.codes[: (processor.summaries or {}).get("codes")]
        known = {entry["token"] for entry in self.processor.codes}
        return 2 * sum(entry["token"] in known for entry in common) >= len(common)

    def is_trained_for(self, processor: EHRBertProcessor) -> bool:
        """Whether its transformer already forecasts from most of what the new site records."""
        return "head.future.weight" in self.model.all_weights() and self.knows_most_codes(processor)

    def extend(self, fresh: EHRBertProcessor, study: Study, train: np.ndarray) -> EHRBertProcessor:
        """The old processor, with the targets of `fresh`, which was fitted to the new site, and all that it adds.

        Whatever both know keeps its old scale and deciles, so that the old weights go on meaning the same.
        """
        old = self.processor
        targets = dict(zip(old.summary_columns.targets, old.targets, strict=True))
        measurements = {(entry["code"], entry["unit"]): entry for entry in old.measurements}
        merged = []
        for entry in fresh.measurements:
            known = measurements.pop((entry["code"], entry["unit"]), None)
            scales = known if known and known["edges"] else entry
            aliases = [] if entry["target"] else sorted({*entry["aliases"], *scales["aliases"]})
            merged.append(scales | {"target": entry["target"], "aliases": aliases})
        if "measurements" not in fresh.without:
            merged += [entry | {"target": False} for entry in measurements.values()]
        if not self.has_weights:
            merged = list(map(with_one_token, merged))
        codes = {entry["token"]: copy.deepcopy(entry) for entry in old.codes if entry["kind"] not in fresh.without}
        for entry in codes.values():  # format 1 listed rare codes under digests, which can be reversed
            entry["members"] = [code for code in entry["members"] if not re.fullmatch("#[0-9a-f]{12}", code)]
        placed = {code for entry in codes.values() for code in entry["members"]}
        by_icd = {entry["icd"]: entry["token"] for entry in codes.values() if "icd" in entry}
        for entry in fresh.codes:
            unplaced = [code for code in entry["members"] if code not in placed]
            token = by_icd.get(entry.get("icd"), entry["token"])  # this site may spell it otherwise
            codes[token] = entry | codes.get(token, {"members": []})
            codes[token]["members"] += unplaced

        def build(measurements: list[dict], codes: list[dict], summaries: dict[str, int] | None) -> EHRBertProcessor:
            return EHRBertProcessor(
                build_tokenizer(measurements, codes),
                catalogue=fresh.catalogue,
                targets=[
                    targets.get(key, new) for key, new in zip(fresh.summary_columns.targets, fresh.targets, strict=True)
                ],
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
                stay_tokens=fresh.stay_tokens,
            )

        # The commonest codes here come first, and only common ones are summarised: a rare one's mean is a count.
        cohort, concepts = study.cohort, build(merged, list(codes.values()), None).concepts
        windows = cohort.whole_records(train) if self.preset == "forecast" else cohort.histories(train)
        holders = np.sum([part.sum(axis=0) for part in holdings(concepts, cohort.records, windows)], axis=0)[
            len(merged) :
        ]
        holders[holders < MIN_PEOPLE] = 0
        old_tokens = {entry["token"] for entry in old.codes}
        ranked = sorted(
            zip(holders, codes.values(), strict=True), key=lambda pair: -pair[0] * RANK_WEIGHTS.get(pair[1]["kind"], 1)
        )
        kept = [entry for people, entry in ranked if people or entry["token"] in old_tokens]
        common = {"measurements": len(fresh.measurements), "codes": int(np.count_nonzero(holders))}
        return build(merged, kept, None if old.summaries is None else common)

    def process_for(self, processor: EHRBertProcessor) -> GaussianProcess | None:
        """The old Gaussian process, for the new targets; None if they share none."""
        new, old = _matches(processor.summary_columns.targets, self.processor.summary_columns.targets)
        process = self.processor.gaussian_process
        return process.for_targets(len(processor.targets), new, old) if process and len(new) else None

    @torch.no_grad()
    def carry_into(self, model: EHRBertPreTrainedModel, processor: EHRBertProcessor) -> None:
        """Copy the weights that are to be trained, matching tokens, categories and targets by name."""
        if not self.has_weights:
            return
        stored = self.model.all_weights()
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if not self.knows_most_codes(processor):  # two sites' vectors of related codes do not mix
            weights.pop("ehrbert.embeddings.related_embeddings.weight", None)
        elif model.config.related_size:
            weights["ehrbert.embeddings.related"] = model.base_model.embeddings.related.zero_()
        old_names, new_names = axis_names(self.processor), axis_names(processor)
        axes = AXES | HEAD_AXES[model.config.head]
        for name, weight in weights.items():
            if name not in stored:
                continue
            meanings = axes.get(name, (None,) * weight.ndim)
            pairs = [
                _matches(new_names[axis], old_names[axis]) if axis else (torch.arange(size), torch.arange(old_size))
                for axis, size, old_size in zip(meanings, weight.shape, stored[name].shape, strict=True)
            ]
            if any(len(new) != len(old) for new, old in pairs):
                raise EHRBertError(
                    f"{self.model.name_or_path}: its weight {name} has another shape than these settings"
                )
            here, there = (torch.meshgrid(*side, indexing="ij") for side in zip(*pairs, strict=True))
            weight[here] = stored[name].cpu()[there].to(weight)
        if (bias := stored.get("mlm_decoder.bias")) is not None and "mlm_decoder.bias" not in weights:
            new, old = _matches(new_names["tokens"], old_names["tokens"])
            wider = bias.cpu().min().repeat(model.config.vocab_size).index_copy(0, new, bias.cpu()[old])
            model.keep_mlm_head(stored | {"mlm_decoder.bias": wider})


def axis_names(processor: EHRBertProcessor) -> dict[str, Sequence[Any]]:
    """For each kind of axis in `AXES`, what the places along it stand for."""
    vocabulary, columns = processor.tokenizer.get_vocab(), processor.summary_columns
    categories: dict[str, Sequence[Any]] = {name: [None, *processor.categories[name]] for name in DEMOGRAPHICS}
    return categories | {
        "tokens": sorted(vocabulary, key=vocabulary.get),
        "targets": columns.targets,
        "powers": list(product(columns.targets, range(NUM_POWERS))),
    }


def _matches(new: Sequence[Any], old: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The places, in each list, of the names that both hold."""
    place = {name: number for number, name in enumerate(old)}
    pairs = [(number, place[name]) for number, name in enumerate(new) if name in place]
    places = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2)
    return places[:, 0], places[:, 1]
