"""From a model's outputs to forecasts with intervals and threshold probabilities. Shapes: W windows, T targets."""

from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ehrbert.errors import EHRBertError
from ehrbert.forecast.forecasts import CRPS_LEVELS, Forecasts, crps, point_forecasts, thresholds_of
from ehrbert.model.processing_ehrbert import EHRBertProcessor

LEVEL = 0.9
ERROR_LEVELS = np.array([0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99])


@dataclass(frozen=True, kw_only=True)
class TargetCalibration:
    """What was learnt about one target's errors, on the model's scale.

    Args:
        years: The lowest and the highest horizon that training covered.
        ages: The same for ages at the cut-off. A checkpoint of format 1 does not know them.
        shift, slope: The line that a second site puts the model's output through.
        spread_weights: The logarithm of a forecast's typical error is linear in `spread_terms`, with these weights.
        quantiles: Of errors divided by that typical size, at `ERROR_LEVELS`.
        correlations: Of the errors' normal scores with those of each target, by name. Format 1 does not know them.
        bends: Pairs of a value and what the errors are to reach for it, in clinical units and rising. Readings heap on
            round numbers, so the chance of crossing a threshold is not quite what the errors alone would give.
    """

    years: list[float]
    ages: list[float] | None = None
    shift: float = 0.0
    slope: float = 1.0
    spread_weights: list[float]
    quantiles: list[float] = field(default_factory=list)
    correlations: dict[str, float] | None = None
    bends: list[list[float]] | None = None

    def share_below(self, value: Any, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """The distribution function: on the logit scale, straight between and beyond the quantiles."""
        errors = (self._bent(value, 0) - mean) / spread
        return 0.5 + np.tanh(_through(errors, np.array(self.quantiles), logit(ERROR_LEVELS)) / 2) / 2

    def values_at(self, logits: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """Its inverse, at the `logits` of some shares."""
        return self._bent(mean + spread * _through(logits, logit(ERROR_LEVELS), np.array(self.quantiles)), 1)

    def _bent(self, values: Any, side: int) -> Any:
        """From one side of the `bends` to the other."""
        if not self.bends:
            return values
        given, other = np.array(self.bends).T[[side, 1 - side]]
        return values + np.interp(values, given, other - given)


def logit(share: np.ndarray) -> np.ndarray:
    return np.log(share / (1 - share))


def _through(values: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Beyond the points, the line goes on as it does through the outermost three."""
    low, high = ((y[b] - y[a]) / max(x[b] - x[a], 1e-6) for a, b in ((0, 2), (-3, -1)))
    return np.interp(values, x, y) + low * np.minimum(values - x[0], 0) + high * np.maximum(values - x[-1], 0)


@dataclass
class Calibration:
    """The calibration of all of a model's outputs. `fitting/intervals.py` fits it.

    Args:
        processor: The model's.
        targets: One for each output, in order.
    """

    processor: EHRBertProcessor
    targets: list[TargetCalibration]

    @classmethod
    def of(cls, processor: EHRBertProcessor) -> "Calibration":
        """The one that `processor` stores."""
        if not processor.calibration:
            raise EHRBertError("this checkpoint has not been fine-tuned and calibrated, so it cannot forecast")
        return cls(processor, [TargetCalibration(**processor.calibration[name]) for name in processor.target_names])

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """As a processor stores it."""
        return {
            name: {key: value for key, value in asdict(target).items() if value is not None}
            for name, target in zip(self.processor.target_names, self.targets, strict=True)
        }

    def covers(self, years: float) -> np.ndarray:
        """[T]: whether training covered this horizon. It is refused if it did for no target."""
        low, high = np.array([target.years for target in self.targets]).T
        covered = (low <= years) & (years <= high)
        if not covered.any():
            span = f"{low.min():g} to {high.max():g}" if low.min() < high.max() else f"only {low.min():g}"
            raise EHRBertError(f"cannot forecast {years:g} years ahead: this model's training covered {span} years")
        return covered

    def centre_and_spread(self, evidence: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each forecast and the size of its typical error, [W, T] in clinical units. Its distribution follows."""
        shift, slope = np.array([(target.shift, target.slope) for target in self.targets]).T
        weights = np.array([target.spread_weights for target in self.targets])
        spread = np.exp(np.einsum("wtk,tk->wt", spread_terms(evidence, logits), weights))
        return point_forecasts(self.processor, shift + slope * logits), spread * self.processor.scales.scale

    def distributions(self, mean: np.ndarray, spread: np.ndarray) -> Forecasts:
        """From what `centre_and_spread` gives."""
        lower, upper = np.empty((2, *mean.shape))
        probabilities: dict[str, np.ndarray] = {}
        for number, (entry, target) in enumerate(zip(self.processor.target_entries, self.targets, strict=True)):
            centre, size = mean[:, number], spread[:, number]
            below, above = target.values_at(logit(np.array([[1 - LEVEL], [1 + LEVEL]]) / 2), centre, size)
            lower[:, number] = np.minimum(below, centre).clip(*entry["range"])
            upper[:, number] = np.maximum(above, centre).clip(*entry["range"])
            thresholds = thresholds_of(entry)
            shares = target.share_below(np.array([t.value for t in thresholds])[:, None], centre, size)
            for threshold, share in zip(thresholds, shares, strict=True):
                probabilities[threshold.key(entry["name"])] = 1 - share if threshold.high else share
        return Forecasts(mean, lower, upper, probabilities)

    def crps(self, mean: np.ndarray, spread: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The continuous ranked probability score of each of the `labels`; all are [W, T] in clinical units."""

        def quantiles(target: int, rows: np.ndarray) -> np.ndarray:
            return self.targets[target].values_at(
                logit(CRPS_LEVELS), mean[rows, target, None], spread[rows, target, None]
            )

        return np.column_stack([crps(partial(quantiles, target), column) for target, column in enumerate(labels.T)])


def spread_terms(evidence: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """[W, T, terms]: the `evidence` [W, T, EVIDENCE], the size of the `logits` [W, T], and a constant."""
    return np.concatenate([evidence, np.arcsinh(logits)[..., None], np.ones_like(logits)[..., None]], axis=-1)
