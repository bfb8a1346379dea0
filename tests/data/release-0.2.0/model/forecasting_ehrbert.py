"""A model's outputs as forecasts: clinical units, intervals and threshold probabilities."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from .inference_ehrbert import run_model
from .processing_ehrbert import Encoded

LEVEL = 0.9
ERROR_LEVELS = np.array([0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99])
MIN_PULSE_PRESSURE = 10  # mm[Hg]
LIPID_SLACK = 3  # mg/dL that non-HDL may lie from total minus HDL


@dataclass
class Forecasts:
    """Each array is [windows, targets], in clinical units. A baseline has no interval and no probabilities."""

    mean: np.ndarray
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None
    probabilities: dict[str, np.ndarray] | None = None  # by column name, NaN for targets without that threshold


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


def entries_of(processor: Any) -> list[dict[str, Any]]:
    """The catalogue's entry for each of the model's outputs."""
    entries = {entry["name"]: entry for entry in processor.catalogue["targets"]}
    return [entries[name] for name in processor.target_names]


def point_forecasts(processor: Any, logits: np.ndarray) -> np.ndarray:
    """Clinical units, within the plausible ranges, and in agreement with each other."""
    entries = entries_of(processor)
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


def spread_terms(evidence: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """[windows, targets, terms]. The logarithm of a forecast's typical error is linear in these."""
    return np.concatenate([evidence, np.arcsinh(logits)[..., None], np.ones_like(logits)[..., None]], axis=-1)


def share_below(errors: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """The distribution function of scaled errors: on the logit scale, straight between and beyond the quantiles."""
    logits = np.log(ERROR_LEVELS / (1 - ERROR_LEVELS))
    low, high = ((logits[b] - logits[a]) / max(quantiles[b] - quantiles[a], 1e-6) for a, b in ((0, 2), (-3, -1)))
    beyond = low * np.minimum(errors - quantiles[0], 0) + high * np.maximum(errors - quantiles[-1], 0)
    return 0.5 + np.tanh((np.interp(errors, quantiles, logits) + beyond) / 2) / 2


def centre_and_spread(processor: Any, encoded: Encoded, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each forecast and the size of its typical error, in clinical units. Its distribution follows from the two."""
    calibration = [processor.calibration[name] for name in processor.target_names]
    shift, slope, weights = (
        np.array([fit[key] for fit in calibration]) for key in ("shift", "slope", "spread_weights")
    )
    spread = np.exp(np.einsum("wtk,tk->wt", spread_terms(encoded.evidence, logits), weights))
    return point_forecasts(processor, shift + slope * logits), spread * processor.target_field("scale")


def distributions(processor: Any, mean: np.ndarray, spread: np.ndarray) -> Forecasts:
    lower, upper = np.empty((2, *mean.shape))
    probabilities: dict[str, np.ndarray] = defaultdict(lambda: np.full(mean.shape, np.nan))
    for number, entry in enumerate(entries_of(processor)):
        centre, size = mean[:, number], spread[:, number]
        quantiles = np.array(processor.calibration[entry["name"]]["quantiles"])
        below, above = np.interp([(1 - LEVEL) / 2, (1 + LEVEL) / 2], ERROR_LEVELS, quantiles)
        lower[:, number] = (centre + min(below, 0) * size).clip(*entry["range"])
        upper[:, number] = (centre + max(above, 0) * size).clip(*entry["range"])
        thresholds = thresholds_of(entry)
        shares = share_below((np.array([t.value for t in thresholds])[:, None] - centre) / size, quantiles)
        for threshold, share in zip(thresholds, shares, strict=True):
            probabilities[threshold.column][:, number] = 1 - share if threshold.high else share
    return Forecasts(mean, lower, upper, dict(probabilities))


def forecast_encoded(model: Any, processor: Any, encoded: Encoded) -> Forecasts:
    logits = run_model(model, encoded, np.arange(len(encoded)))
    return distributions(processor, *centre_and_spread(processor, encoded, logits))


def covers(processor: Any, years: float) -> np.ndarray:
    """For each output, whether training covered this horizon."""
    if not processor.calibration:
        raise ValueError("this checkpoint has not been fine-tuned and calibrated, so it cannot forecast")
    low, high = np.array([processor.calibration[name]["years"] for name in processor.target_names]).T
    covered = (low <= years) & (years <= high)
    if not covered.any():
        span = f"{low.min():g} to {high.max():g}" if low.min() < high.max() else f"only {low.min():g}"
        raise ValueError(f"cannot forecast {years:g} years ahead: this model's training covered {span} years")
    return covered
