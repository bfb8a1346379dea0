"""Events to tensors. Everything that was fitted to data, apart from the weights, is this processor's JSON."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast, ProcessorMixin

from ehrbert.errors import CheckpointError, EHRBertError
from ehrbert.events.tables import to_events
from ehrbert.features.columns import SummaryColumns
from ehrbert.features.encoded import EHRBertBatch, EncodedWindows
from ehrbert.features.gaussian_process import GaussianProcess, ProcessScale
from ehrbert.features.outliers import damp_outliers
from ehrbert.features.scales import TargetScales
from ehrbert.features.summaries import Summariser
from ehrbert.features.tokens import CLS, END, SEP, STAY_TOKENS, Concepts, Readings, Sequences, category_ids
from ehrbert.features.unknown import UnknownInputs, log_unknown
from ehrbert.storage.files import PROCESSOR
from ehrbert.storage.hub import upload
from ehrbert.storage.remote_code import PROCESSOR_CODE, PROCESSOR_MODULE, write_code
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import Windows


class EHRBertProcessor(ProcessorMixin):
    """Turns an event table into the inputs of an EHRBert model.

    Args:
        tokenizer: The vocabulary: special tokens, deciles of measurements, and groups of codes.
        catalogue: The target catalogue: codes, units, ranges and thresholds.
        targets: For each output its `name` and the fields of `TargetScales`.
        measurements: Each known measurement's code, unit, mean, standard deviation and decile edges; targets first.
            With a `token`, it has that one and none for its deciles. With a `jump`, its outliers are damped.
        codes: Each other token, with the codes grouped under it, and any `icd` code whose narrower ones it takes.
        categories: The known values of sex, race and ethnicity.
        ages: The range of ages at the cut-off that training covered.
        windows: The `gap_years` and `window_years` that the model is scored on.
        without: Inputs that the model does not use.
        max_tokens: The longest input; a longer record keeps its most recent visits.
        stay_tokens: The most tokens of one visit, besides the targets; None for no limit.
        summaries: How many of `measurements` and `codes` are summarised, and whether there are `bends`; None for a
            model without summaries.
        filter: The `GaussianProcess`, as it is stored.
        calibration: Each target's `TargetCalibration`, as it is stored.
        readings: "routine" if the readings of inpatient and emergency visits are left out, else "all".
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        catalogue: dict[str, Any] | None = None,
        targets: list[dict[str, Any]] | None = None,
        measurements: list[dict[str, Any]] | None = None,
        codes: list[dict[str, Any]] | None = None,
        categories: dict[str, list[str]] | None = None,
        ages: list[float] | None = None,
        windows: dict[str, float] | None = None,
        without: list[str] | None = None,
        max_tokens: int = 512,
        summaries: dict[str, int] | None = None,
        filter: dict[str, Any] | None = None,
        calibration: dict[str, Any] | None = None,
        readings: str = "all",
        stay_tokens: int | None = STAY_TOKENS,
    ) -> None:
        if catalogue is None or ages is None or windows is None or categories is None:
            raise CheckpointError(f"the checkpoint's {PROCESSOR} is missing or incomplete")
        super().__init__(tokenizer)
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(  # format 1 stored none
            "[CLS] $A [END]", "[CLS] $A [SEP] $B [END]", [("[CLS]", CLS), ("[SEP]", SEP), ("[END]", END)]
        )
        self.catalogue, self.categories, self.ages, self.windows = catalogue, categories, ages, windows
        self.targets, self.measurements, self.codes = targets or [], measurements or [], codes or []
        self.without, self.max_tokens, self.readings = without or [], max_tokens, readings
        self.summaries, self.filter, self.calibration = summaries, filter, calibration or {}
        self.stay_tokens = stay_tokens

    def __call__(
        self, events: pd.DataFrame, as_of: Any = None, years: float | None = None, return_tensors: str | None = "pt"
    ) -> EHRBertBatch:
        """A padded batch with one row for each person who has any history, in the order of its `person_ids`.

        Args:
            events: A plain long table or MEDS events.
            as_of: The last date that is read; by default each person's last.
            years: How far ahead a forecast looks; by default the model's gap.
            return_tensors: "pt" for PyTorch or "np" for NumPy.
        """
        if return_tensors not in (None, "pt", "np"):
            raise EHRBertError(f"return_tensors must be 'pt' or 'np', not {return_tensors!r}")
        table, people, dated = to_events(events, self.catalogue)
        records = Records.from_events(table, self.readings)
        windows = records.windows_as_of(as_of, self.windows["gap_years"] if years is None else years, dated=dated)
        if not len(windows):
            raise EHRBertError("nobody in these events has a history")
        log_unknown(self.unknown.count(records, windows))
        tensors = self.encode(records, windows).batch(np.arange(len(windows)))
        batch = EHRBertBatch({name: one.numpy() if return_tensors == "np" else one for name, one in tensors.items()})
        # A checkpoint's own code may meet pandas 3.0, whose `set_index` overflows on two hashed ids.
        id_of = dict(zip(people["subject_id"], people["person_id"], strict=True))
        batch.person_ids = [id_of[subject] for subject in records.subject_id[windows.person].tolist()]
        return batch

    def scale(self, values: np.ndarray) -> np.ndarray:
        """`values` [..., targets] in clinical units, as the `labels` of the forecasting model."""
        return self.scales.to_model(values)

    def unscale(self, logits: np.ndarray) -> np.ndarray:
        """The forecasting model's `logits` [..., targets] in clinical units, before calibration."""
        return self.scales.to_clinical(logits)

    def encode(self, records: Records, windows: Windows, *, summarise: bool = True) -> EncodedWindows:
        """The model's inputs for `windows` of `records`, in their order; without `summarise`, the encoder's alone."""
        encoded = (
            (rows, self.encode_readings(part, own, self.concepts.read(part), summarise=summarise))
            for rows, part, own in records.histories(windows)
        )
        return EncodedWindows.join(encoded, len(windows))

    def encode_readings(
        self, records: Records, windows: Windows, readings: Readings, *, summarise: bool = True
    ) -> EncodedWindows:
        """`encode` in one piece, for a few people's `windows`, with its `summarise`.

        `readings` are `concepts.read(records)`, or an edit.
        """
        birth, readings = (
            records.birth + (np.nan if "age" in self.without else 0),
            damp_outliers(readings, self.concepts.jump),
        )
        columns = {f"{name}_ids": ids for name, ids in category_ids(self.categories, records, windows).items()}
        summaries, evidence = (
            self.summariser(records, windows, readings) if summarise else np.empty((2, len(windows), 0))
        )
        if summarise and self.summaries is not None:
            columns["summaries"] = summaries
        limits = self.max_tokens, self.stay_tokens or np.inf
        return EncodedWindows(
            Sequences.from_readings(readings, self.concepts, birth, windows, *limits), columns, evidence
        )

    @property
    def target_names(self) -> list[str]:
        return [target["name"] for target in self.targets]

    @property
    def target_entries(self) -> list[dict[str, Any]]:
        """The catalogue's entry for each of the model's outputs."""
        entries = {entry["name"]: entry for entry in self.catalogue["targets"]}
        return [entries[name] for name in self.target_names]

    @property
    def scales(self) -> TargetScales:
        return TargetScales.of(self.targets)

    @property
    def gaussian_process(self) -> GaussianProcess | None:
        return None if self.filter is None else GaussianProcess.from_dict(self.filter)

    @cached_property
    def concepts(self) -> Concepts:
        return Concepts(self.measurements, self.codes, self.tokenizer.get_vocab())

    @property
    def unknown(self) -> UnknownInputs:
        return UnknownInputs(self.concepts, self.categories, self.without)

    @property
    def summary_columns(self) -> SummaryColumns:
        """A model without summaries still has the targets' own, for its intervals."""
        sizes = self.summaries or {"measurements": int(self.concepts.is_target.sum()), "codes": 0}
        targets, measurements = (
            [(entry["code"], entry["unit"]) for entry in entries]  # a target is the same only in the same unit
            for entries in (self.target_entries, self.measurements[: sizes["measurements"]])
        )
        codes = [entry["token"] for entry in self.codes[: sizes["codes"]]]
        return SummaryColumns(targets, self.filter is not None, measurements, codes, self.categories, "bends" in sizes)

    @property
    def summariser(self) -> Summariser:
        scale = ProcessScale(self.scales, self.windows["window_years"])
        ages, gap = None if "age" in self.without else self.ages, self.windows["gap_years"]
        return Summariser(self.summary_columns, self.concepts, scale, self.gaussian_process, ages, gap)

    def to_dict(self, **kwargs: Any) -> dict[str, Any]:
        """The saved state. `kwargs` are those of `ProcessorMixin.to_dict`."""
        self.__dict__.pop("concepts", None)  # a cache
        return super().to_dict(**kwargs) | {"auto_map": {"AutoProcessor": PROCESSOR_CODE}}

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        """Write the processor and its code to `save_directory`. With `push_to_hub`, `kwargs` are that method's."""
        self._auto_class = None  # or Transformers would copy source files that only work inside the package
        super().save_pretrained(save_directory)
        write_code(Path(save_directory), PROCESSOR_MODULE)
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), **kwargs)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Upload the processor alone to `repo_id`. `options` are those of a model's `push_to_hub`."""
        return upload(self.save_pretrained, repo_id, **options)
