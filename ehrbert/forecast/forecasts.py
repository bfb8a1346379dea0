"""Forecasts in clinical units, and the rules that keep them plausible."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ehrbert.model.processing_ehrbert import EHRBertProcessor

MIN_PULSE_PRESSURE = 10  # mm[Hg]
LIPID_SLACK = 3  # mg/dL that non-HDL may lie from total minus HDL


@dataclass
class Forecasts:
    """Each array is [windows, targets], in clinical units. A baseline has no interval and no probabilities."""

    mean: np.ndarray
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None
    probabilities: dict[str, np.ndarray] | None = None  # by column name, NaN for targets without that threshold

    def __getitem__(self, rows: Any) -> "Forecasts":
        lower, upper = (None if end is None else end[rows] for end in (self.lower, self.upper))
        chances = self.probabilities and {column: values[rows] for column, values in self.probabilities.items()}
        return Forecasts(self.mean[rows], lower, upper, chances)


@dataclass(frozen=True)
class Threshold:
    value: float
    high: bool  # whether it is bad to be at or above it, or below it

    @property
    def column(self) -> str:
        return f"p_{'ge' if self.high else 'lt'}_{self.value:g}"

    def is_beyond(self, values: np.ndarray) -> np.ndarray:
        return values >= self.value if self.high else values < self.value


def thresholds_of(entry: dict[str, Any]) -> list[Threshold]:
    return [Threshold(v, False) for v in entry["low_thresholds"]] + [
        Threshold(v, True) for v in entry["high_thresholds"]
    ]


def point_forecasts(processor: EHRBertProcessor, logits: np.ndarray) -> np.ndarray:
    """`logits` [windows, targets] in clinical units, within the plausible ranges, and in agreement with each other."""
    entries = processor.target_entries
    low, high = np.array([entry["range"] for entry in entries]).T
    mean = processor.unscale(logits).clip(low, high)
    column = {entry["name"]: mean[:, number] for number, entry in enumerate(entries)}
    if {"sbp", "dbp"} <= column.keys():
        column["dbp"][:] = np.minimum(column["dbp"], column["sbp"] - MIN_PULSE_PRESSURE)
    if {"total_cholesterol", "hdl", "non_hdl"} <= column.keys():
        difference = column["total_cholesterol"] - column["hdl"]
        column["non_hdl"][:] = column["non_hdl"].clip(difference - LIPID_SLACK, difference + LIPID_SLACK)
    for part, whole in (("hdl", "total_cholesterol"), ("ldl", "total_cholesterol"), ("ldl", "non_hdl")):
        if {part, whole} <= column.keys():
            column[part][:] = np.minimum(column[part], column[whole])
    return mean.clip(low, high)
