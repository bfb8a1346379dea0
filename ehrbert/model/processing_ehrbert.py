"""Events to tensors. Everything that was fitted to data, apart from the weights, is this processor's JSON."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partialmethod
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import BatchFeature, ProcessorMixin

from .events_ehrbert import to_events
from .filter_ehrbert import Cells, Filter, pool
from .records_ehrbert import DEMOGRAPHICS, YEAR, Pile, Records, Windows, chunks, expand, parse_day
from .summaries_ehrbert import PERSON, SERIES, summarise_codes, summarise_person, summarise_series
from .tokens_ehrbert import Concepts, Readings, Sequences

log = logging.getLogger("ehrbert")

INPUT_OF_KIND = {"condition": "conditions", "drug": "drugs", "measurement": "measurements", "other": "conditions"}
CHUNK = 1_000_000  # readings and summary cells worked on at once
MOST_EXACT_WINDOWS = 500_000  # the summaries of more are held in half precision
NEVER = 3.0  # the `since` of a target with no reading: as stale as one of 19 years ago
FILTER_LIMIT = 4.0  # standard deviations
LABEL_CENTRE = 0.7  # a label's readings lie late in its window, since one of them ends it


@dataclass
class Encoded:
    """Model inputs for many windows, from which batches are cut by slicing."""

    sequences: Sequences
    columns: dict[str, np.ndarray]  # each with one row a window
    evidence: np.ndarray  # [windows, targets, EVIDENCE]: what the width of an interval depends on

    def __len__(self) -> int:
        return len(self.evidence)

    @classmethod
    def join(cls, parts: Iterable[tuple[np.ndarray, "Encoded"]], size: int) -> "Encoded":
        """`size` windows, from parts that each come with their rows."""
        stream, offset, whole = Pile(), 0, {}
        for rows, part in parts:
            own = part.sequences
            stream.add(token=own.token, value=own.value, day=own.day)
            arrays = {"start": own.start + offset, "stop": own.stop + offset, "cutoff": own.cutoff, "birth": own.birth}
            for name, array in (arrays | part.columns | {"evidence": part.evidence}).items():
                if name not in whole:
                    halved = name == "summaries" and size > MOST_EXACT_WINDOWS
                    whole[name] = np.empty((size, *array.shape[1:]), np.float16 if halved else array.dtype)
                whole[name][rows] = array
            offset += len(own.token)
        sequences = Sequences(**stream.columns(), **{name: whole.pop(name) for name in arrays})
        return cls(sequences, evidence=whole.pop("evidence"), columns=whole)

    def summaries(self, rows: Any) -> np.ndarray:
        return self.columns["summaries"][rows].astype(np.float32, copy=False)

    def batch(self, rows: np.ndarray) -> dict[str, torch.Tensor]:
        arrays = self.sequences.batch(rows)
        for name, column in self.columns.items():
            arrays[name] = self.summaries(rows) if name == "summaries" else column[rows]
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


EVIDENCE = ("filter_sd", "erratic", "since", "count", "years", "at_visit")


class EHRBertProcessor(ProcessorMixin):
    """Turns an event table into the inputs of an EHRBert model.

    Args:
        catalogue: The target catalogue: codes, units, ranges and thresholds.
        targets: For each output its `name`, and the `offset` and `scale` that give clinical units.
        measurements: Each known measurement's code, unit, mean, standard deviation and decile edges; targets first.
        codes: Each condition or drug token, with the codes grouped under it.
        categories: The known values of sex, race and ethnicity.
        ages: The range of ages at the cut-off that training covered.
        windows: The `gap_years` and `window_years` that the model is scored on.
        without: Inputs that the model does not use.
        summaries: How many of `measurements` and `codes` are summarised; None for a model without summaries.
        filter: The parameters of the Gaussian process.
        calibration: For each target, the horizons and ages covered, and the distribution of its errors.
        readings: "routine" if the readings of inpatient and emergency visits are left out, else "all".
    """

    _auto_class = "AutoProcessor"  # so that saving it also saves its code
    push_to_hub = partialmethod(ProcessorMixin.push_to_hub, private=True)

    def __init__(
        self,
        tokenizer: Any,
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
    ) -> None:
        if catalogue is None or ages is None or windows is None or categories is None:
            raise ValueError("the checkpoint's processor_config.json is missing or incomplete")
        super().__init__(tokenizer)
        self.catalogue, self.targets, self.measurements, self.codes = (
            catalogue,
            targets or [],
            measurements or [],
            codes or [],
        )
        self.categories, self.ages, self.windows, self.without = categories, ages, windows, without or []
        self.max_tokens, self.summaries, self.filter, self.calibration = (
            max_tokens,
            summaries,
            filter,
            calibration or {},
        )
        self.readings = readings

    def __call__(
        self, events: pd.DataFrame, as_of: Any = None, years: float | None = None, return_tensors: str | None = "pt"
    ) -> BatchFeature:
        """A padded batch with one row for each person who has any history, in the order of `person_ids`.

        `events` is a plain long table or MEDS events. `as_of` is the last date seen, by default each person's last.
        `return_tensors` is "pt" for PyTorch or "np" for NumPy.
        """
        if return_tensors not in (None, "pt", "np"):
            raise ValueError(f"return_tensors must be 'pt' or 'np', not {return_tensors!r}")
        table, people, dated = to_events(events, self.catalogue)
        records = Records.from_events(table, self.readings)
        windows = self.windows_as_of(records, as_of, years, dated=dated)
        if not len(windows):
            raise ValueError("nobody in these events has a history")
        self.log_unknown(self.count_unknown(records, windows))
        tensors = self.encode(records, windows).batch(np.arange(len(windows)))
        batch = BatchFeature({name: one.numpy() if return_tensors == "np" else one for name, one in tensors.items()})
        batch.person_ids = people.set_index("subject_id")["person_id"][records.subject_id[windows.person]].tolist()
        return batch

    def windows_as_of(self, records: Records, as_of: Any, years: float | None, *, dated: bool) -> Windows:
        """A window for each person with an event on or before `as_of`."""
        first, cutoff = records.span()
        if as_of is not None:
            cutoff = np.full(len(records), parse_day(as_of, dated=dated))
        person = np.flatnonzero(first <= cutoff)
        ahead = float(self.windows["gap_years"] if years is None else years)
        return Windows(person, cutoff[person].astype(np.int64), np.full(len(person), ahead))

    @property
    def target_names(self) -> list[str]:
        return [target["name"] for target in self.targets]

    def target_field(self, name: str) -> np.ndarray:
        return np.array([target[name] for target in self.targets])

    def scale(self, values: np.ndarray) -> np.ndarray:
        """Clinical units [..., targets] to the model's scale."""
        return ((values - self.target_field("offset")) / self.target_field("scale")).astype(np.float32)

    def unscale(self, logits: np.ndarray) -> np.ndarray:
        """The model's outputs [..., targets] to clinical units."""
        return logits * self.target_field("scale") + self.target_field("offset")

    @cached_property
    def concepts(self) -> Concepts:
        return Concepts(self.measurements, self.codes, self.tokenizer.get_vocab())

    def to_dict(self, **kwargs: Any) -> dict[str, Any]:
        self.__dict__.pop("concepts", None)  # a cache, and no part of the saved state
        return super().to_dict(**kwargs)

    def count_items(self, records: Records, windows: Windows) -> tuple[np.ndarray, np.ndarray]:
        """Each item's events in these histories (0 for a kind that is no input), and whether the model knows it."""
        counts = sum(np.bincount(part.item, minlength=len(part.items)) for _, part, _ in records.histories(windows))
        used = np.array([INPUT_OF_KIND.get(kind, "") not in ("", *self.without) for *_, kind in records.items], bool)
        return counts * used, np.diff(self.concepts.lookup(records)[1]) > 0

    def count_unknown(self, records: Records, windows: Windows) -> dict[str, int]:
        """How many events of these histories, and how many of these people's categories, the model does not know."""
        counts, known = self.count_items(records, windows)
        found = {"events": int(counts.sum()), "unknown_events": int(counts[~known].sum())}
        for name, ids in self.category_ids(records, windows).items():
            unknown = (ids == 0) & (records.demographic(name, windows) != "") & (name not in self.without)
            found[f"unknown_{name}"] = int(unknown.sum())
        return found | {"set_aside": records.set_aside}

    @staticmethod
    def log_unknown(counts: dict[str, int]) -> None:
        if counts["unknown_events"]:
            message = "%s of %s events have a code or unit that the model does not know, and were left out."
            log.warning(message, f"{counts['unknown_events']:,}", f"{counts['events']:,}")
        if count := counts["set_aside"]:
            log.warning("Readings of inpatient and emergency visits, left out as in training: %s.", f"{count:,}")
        for name in DEMOGRAPHICS:
            if count := counts[f"unknown_{name}"]:
                log.warning("People whose %s the model does not know, treated as not recorded: %s.", name, f"{count:,}")

    def category_ids(self, records: Records, windows: Windows) -> dict[str, np.ndarray]:
        ids = {name: np.zeros(len(windows), dtype=np.int64) for name in DEMOGRAPHICS}
        for name in DEMOGRAPHICS:
            answers = records.demographic(name, windows)
            for number, category in enumerate(self.categories[name], 1):
                ids[name][answers == category] = number
        return ids

    def encode(self, records: Records, windows: Windows) -> Encoded:
        parts = (
            (rows, self.encode_readings(part, own, self.concepts.read(part)))
            for rows, part, own in records.histories(windows)
        )
        return Encoded.join(parts, len(windows))

    def encode_readings(self, records: Records, windows: Windows, readings: Readings) -> Encoded:
        """`encode` in one piece, for a few people. `readings` are `concepts.read(records)`, or an edit of them."""
        birth = records.birth + (np.nan if "age" in self.without else 0)
        columns = {f"{name}_ids": ids for name, ids in self.category_ids(records, windows).items()}
        summaries, evidence = self.summarise(records, windows, readings)
        if self.summaries is not None:
            columns["summaries"] = summaries
        return Encoded(
            Sequences.from_readings(readings, self.concepts, birth, windows, self.max_tokens), columns, evidence
        )

    def summarise(self, records: Records, windows: Windows, readings: Readings) -> tuple[np.ndarray, np.ndarray]:
        """The summaries [windows, width] and the evidence. With a filter, its forecasts are the first columns."""
        concepts, targets = self.concepts, len(self.targets)
        sizes = self.summaries or {"measurements": int(concepts.is_target.sum()), "codes": 0}
        person = self.filter_covariates(records, windows)
        ahead = windows.years - self.windows["gap_years"]
        setting = np.stack([person[:, 2], person[:, 0] * person[:, 2], ahead / 2], axis=1)  # in the order of SETTING
        fixed = [setting, summarise_person(readings, windows, person[:, 0])]
        for name, ids in self.category_ids(records, windows).items():
            fixed.append(ids[:, None] == np.arange(1, len(self.categories[name]) + 1))

        measured = readings[readings.concept < sizes["measurements"]]
        code = readings.concept - concepts.num_measurements
        coded = readings[(code >= 0) & (code < sizes["codes"])]
        score = concepts.standardise(measured)
        (start, stop), (code_start, code_stop) = windows.slices(measured.keys), windows.slices(coded.keys)
        evidence = np.zeros((len(windows), targets, len(EVIDENCE)), dtype=np.float32)
        evidence[..., EVIDENCE.index("years")] = ahead[:, None]
        evidence[..., EVIDENCE.index("at_visit")] = fixed[1][:, PERSON.index("at_visit"), None]
        summaries = np.empty((0, 0), dtype=np.float32)
        for rows in chunks(stop - start + code_stop - code_start + 10 * targets + sizes["codes"], CHUNK):
            cutoff = windows.cutoff[rows]
            window, row = expand(code_start[rows], code_stop[rows])
            ago = (cutoff[window] - coded.day[row]) / YEAR
            codes = summarise_codes(
                window, coded.concept[row] - concepts.num_measurements, ago, (len(cutoff), sizes["codes"])
            )
            window, row = expand(start[rows], stop[rows])
            ago = (cutoff[window] - measured.day[row]) / YEAR
            series = summarise_series(
                window, measured.concept[row], ago, score[row], (len(cutoff), sizes["measurements"])
            )
            parts = [series.reshape(len(cutoff), -1), codes.reshape(len(cutoff), -1), *(part[rows] for part in fixed)]
            if concepts.is_target.any():
                seen, since, count = (series[:, :targets, SERIES.index(name)] for name in ("seen", "since", "count"))
                evidence[rows, :, EVIDENCE.index("since")] = np.where(seen, since.clip(max=NEVER), NEVER)
                evidence[rows, :, EVIDENCE.index("count")] = count
            if self.filter is not None:
                mean, log_sd, erratic = self.run_filter(
                    self.cells(measured, windows[rows], row, window), person[rows], windows.years[rows]
                )
                evidence[rows, :, EVIDENCE.index("filter_sd")] = log_sd
                evidence[rows, :, EVIDENCE.index("erratic")] = erratic
                parts = [mean, log_sd, erratic, *parts]
            block = np.concatenate(parts, axis=1, dtype=np.float32)
            if not len(summaries):
                summaries = np.empty((len(windows), block.shape[1]), dtype=np.float32)
            summaries[rows] = block
        return summaries, evidence

    def filter_covariates(self, records: Records, windows: Windows) -> np.ndarray:
        """[windows, 3]: scaled age, its change in a year, and sex. Age stays in the range that training covered."""
        low, high = self.ages
        rate = 0.0 if "age" in self.without else 1 / max((high - low) / 4, 5)
        age = (np.nan_to_num(records.age(windows)).clip(low, high) - (low + high) / 2) * rate
        sign = np.array([0, *({"male": 1, "female": -1}.get(sex, 0) for sex in self.categories["sex"])])
        sex = sign[self.category_ids(records, windows)["sex"]]
        return np.stack([age, np.full(len(age), rate), sex], axis=1, dtype=np.float32)

    def filter_scores(self, values: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Target values on the filter's scale: standard scores, of the logarithm where a target is skewed."""
        values = np.where(self.target_field("log")[target], np.log(np.maximum(values, 1e-9)), values)
        scores = (values - self.target_field("centre")[target]) / self.target_field("spread")[target]
        return scores.clip(-FILTER_LIMIT, FILTER_LIMIT)

    def cells(self, readings: Readings, windows: Windows, row: np.ndarray, window: np.ndarray) -> Cells:
        """Pool the target readings among `row`, each of which belongs to a `window`."""
        keep = self.concepts.is_target[readings.concept[row]]
        row, window = row[keep], window[keep]
        target, ago = readings.concept[row], (windows.cutoff[window] - readings.day[row]) / YEAR
        return pool(
            window, target, ago, self.filter_scores(readings.value[row], target), (len(windows), len(self.targets))
        )

    def label_time(self, years: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(years + LABEL_CENTRE * self.windows["window_years"]).float()

    def run_filter(self, cells: Cells, person: np.ndarray, years: np.ndarray) -> tuple[np.ndarray, ...]:
        """The filter's forecast and the logarithm of its standard deviation, on the model's scale, and `erratic`."""
        process = Filter(**{name: torch.tensor(value) for name, value in (self.filter or {}).items()})
        mean, variance, erratic = process.forecast(cells, torch.from_numpy(person), self.label_time(years))
        logged, spread = self.target_field("log"), self.target_field("spread")
        mean, variance = mean * spread + self.target_field("centre"), variance * spread**2
        mean = np.where(logged, np.exp((mean + variance / 2) * logged), mean)
        deviation = np.sqrt(variance) * np.where(logged, mean, 1)
        return self.scale(mean), np.log(deviation / self.target_field("scale")), erratic
