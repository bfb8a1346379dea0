"""Forecasts in clinical units, and the rules that keep them plausible."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ehrbert.model.processing_ehrbert import EHRBertProcessor

MIN_PULSE_PRESSURE = 10  # mm[Hg]
LIPID_SLACK = 3  # mg/dL that non-HDL may lie from total minus HDL
CRPS_LEVELS = (np.arange(100) + 0.5) / 100


@dataclass
class Forecasts:
    """Each array is [windows, targets], in clinical units, unless it says otherwise. A baseline has no chances."""

    mean: np.ndarray
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None
    probabilities: dict[str, np.ndarray] | None = None  # [windows] each, by `Threshold.key`
    crps: np.ndarray | None = None  # like the next, only where there are labels to score with
    risks: np.ndarray | None = None  # [windows, conditions, 3], as `forecast/risks.py` scores them

    def __getitem__(self, rows: Any) -> "Forecasts":
        return Forecasts.of({name: values[rows] for name, values in self.arrays().items()})

    def arrays(self) -> dict[str, np.ndarray]:
        """All that it holds, by name."""
        own = {name: getattr(self, name) for name in _ARRAYS} | (self.probabilities or {})
        return {name: values for name, values in own.items() if values is not None}

    @classmethod
    def of(cls, arrays: dict[str, np.ndarray]) -> "Forecasts":
        """From what `arrays` gives."""
        probabilities = {name: values for name, values in arrays.items() if name not in _ARRAYS}
        return cls(**{name: arrays[name] for name in _ARRAYS if name in arrays}, probabilities=probabilities or None)

    def compact(self) -> "Forecasts":
        """With each array in the `precision` in which it is kept."""
        return Forecasts.of({name: a.astype(precision(name), copy=False) for name, a in self.arrays().items()})

    def only(self, wanted: np.ndarray) -> "Forecasts":
        """Without the forecasts that are not marked."""
        return replace(self, mean=np.where(wanted, self.mean, np.nan))


_ARRAYS = ("mean", "lower", "upper", "crps", "risks")


def precision(array: str) -> type[np.floating]:
    """Single for all but the means, since a million people's forecasts take 0.1 GB an array."""
    return np.float64 if array == "mean" else np.float32


@dataclass(frozen=True)
class Threshold:
    value: float
    high: bool  # whether it is bad to be at or above it, or below it

    @property
    def column(self) -> str:
        return f"p_{'ge' if self.high else 'lt'}_{self.value:g}"

    def key(self, target: str) -> str:
        return f"{self.column} {target}"

    @staticmethod
    def column_and_target(key: str) -> list[str]:
        return key.split(" ", 1)

    def is_beyond(self, values: np.ndarray) -> np.ndarray:
        return values >= self.value if self.high else values < self.value


def thresholds_of(entry: dict[str, Any]) -> list[Threshold]:
    return [Threshold(v, False) for v in entry["low_thresholds"]] + [
        Threshold(v, True) for v in entry["high_thresholds"]
    ]


def point_forecasts(processor: EHRBertProcessor, logits: np.ndarray) -> np.ndarray:
    """`logits` [windows, targets] in clinical units, within the plausible ranges, and in agreement with each other."""
    return in_agreement(processor.target_entries, processor.unscale(logits))


def in_agreement(entries: list[dict[str, Any]], values: np.ndarray) -> np.ndarray:
    """`values` [..., targets] within the ranges of their `entries`, and such that one person could have them all."""
    low, high = np.array([entry["range"] for entry in entries]).T
    mean = values.clip(low, high)
    column = {entry["name"]: mean[..., number] for number, entry in enumerate(entries)}
    if {"sbp", "dbp"} <= column.keys():
        column["dbp"][:] = np.fmin(column["dbp"], column["sbp"] - MIN_PULSE_PRESSURE)
    if {"total_cholesterol", "hdl", "non_hdl"} <= column.keys():
        difference = column["total_cholesterol"] - column["hdl"]
        column["non_hdl"][:] = np.fmin(np.fmax(column["non_hdl"], difference - LIPID_SLACK), difference + LIPID_SLACK)
    for part, whole in (("hdl", "total_cholesterol"), ("ldl", "total_cholesterol"), ("ldl", "non_hdl")):
        if {part, whole} <= column.keys():
            column[part][:] = np.fmin(column[part], column[whole])
    return np.where(np.isnan(values), np.nan, mean.clip(low, high))


def rounded(processor: EHRBertProcessor, values: np.ndarray) -> np.ndarray:
    """`values` [..., targets] to two decimals, or more for a target that varies by less than 1."""
    factor = 10 ** np.maximum(2 - np.floor(np.log10(processor.scales.scale)), 2)
    return np.rint(values * factor) / factor


def rounded_in_agreement(processor: EHRBertProcessor, values: np.ndarray) -> np.ndarray:
    """Both at once: rounding last could undo the agreement."""
    return rounded(processor, in_agreement(processor.target_entries, rounded(processor, values)))


def crps(quantiles: Callable[[np.ndarray], np.ndarray], labels: np.ndarray) -> np.ndarray:
    """The continuous ranked probability score of each label. `quantiles` gives some rows' at `CRPS_LEVELS`."""
    scores, known = np.full(len(labels), np.nan), np.flatnonzero(~np.isnan(labels))
    for rows in np.array_split(known, len(known) // 1000 + 1):
        errors = labels[rows, None] - quantiles(rows)
        scores[rows] = 2 * (errors * (CRPS_LEVELS - (errors < 0))).mean(axis=1)
    return scores
