"""A Gaussian process over all targets at once: the best linear guess from noisy, irregular, correlated readings.

A target is its population mean for the age and sex, plus parts that are correlated across targets and fade at
different speeds, plus noise. Readings are pooled in bins that widen with time, which bounds the cost of any history.
Shapes: W windows, N cells (a target in a bin), T targets, C parts.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ehrbert.features.scales import TargetScales
from ehrbert.features.tokens import Readings
from ehrbert.timeline.arrays import expand, first_of_run, run_starts
from ehrbert.timeline.windows import YEAR, Windows

BIN_EDGES = np.array([0.2, 0.5, 1, 1.5, 2, 3, 4, 5.5, 7.5, 10, 14])  # years before the cut-off
NUM_BINS = len(BIN_EDGES) + 1
NUM_MEAN_TERMS = 7
JITTER = 1e-3  # added to each cell's variance
FADED = -30  # an exponent below this would give subnormal numbers, which are slow
WINDOWS_AT_ONCE = 384
SCORE_LIMIT = 4.0  # standard deviations
LABEL_CENTRE = 0.7  # a label's readings lie late in its window, since one of them ends it


@dataclass
class Cells:
    """Each [W, N], with a window's cells first and `count` 0 after them."""

    target: Tensor
    time: Tensor  # years after the cut-off
    value: Tensor
    count: Tensor

    def take(self, rows: Tensor) -> "Cells":
        width = int((self.count[rows] > 0).sum(1).max().clamp(min=1))
        return Cells(*(column[rows, :width] for column in (self.target, self.time, self.value, self.count)))


def pool(window: np.ndarray, target: np.ndarray, ago: np.ndarray, value: np.ndarray, shape: tuple[int, int]) -> Cells:
    cell = (window * shape[1] + target) * NUM_BINS + sum((ago > edge).view(np.int8) for edge in BIN_EDGES)
    count = np.bincount(cell)
    used = np.flatnonzero(count)
    count, row = count[used], used // (shape[1] * NUM_BINS)
    place = np.arange(len(used)) - first_of_run(run_starts(row))

    def padded(column: np.ndarray, dtype: type) -> Tensor:
        table = np.zeros((shape[0], place.max(initial=0) + 1), dtype)
        table[row, place] = column
        return torch.from_numpy(table)

    time, mean = (padded(np.bincount(cell, column)[used] / count, np.float32) for column in (-ago, value))
    return Cells(padded(used // NUM_BINS % shape[1], np.int64), time, mean, padded(count, np.float32))


@dataclass
class GaussianProcess:
    """Its parameters, which a processor stores under `filter`. `fitting/gaussian_process.py` fits them."""

    loadings: Tensor  # [C, T, T]; a part's covariance across targets is its loadings times their transpose
    log_years: Tensor  # [C], how long each part lasts
    log_noise: Tensor  # [T], the variance of one reading
    log_label_noise: Tensor  # [T]
    mean_weights: Tensor  # [T, NUM_MEAN_TERMS]

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "GaussianProcess":
        return cls(**{name: torch.tensor(values) for name, values in stored.items()})

    def to_dict(self) -> dict[str, Any]:
        return {name: tensor.detach().double().round(decimals=5).tolist() for name, tensor in vars(self).items()}

    def for_targets(self, size: int, new: Tensor, old: Tensor) -> "GaussianProcess":
        """A process of `size` targets, of which those at `new` are this one's at `old`. The others' are NaN."""

        def moved(values: Tensor) -> Tensor:
            return torch.full((size, *values.shape[1:]), torch.nan).index_copy(0, new, values[old])

        # Any square root of the shared targets' covariance will do.
        spectrum, axes = torch.linalg.eigh(self.loadings[:, old] @ self.loadings[:, old].mT)
        loadings = torch.full((len(self.loadings), size, size), torch.nan)
        loadings[:, new[:, None], new] = axes * spectrum.clamp(min=0).sqrt()[:, None] @ axes.mT
        others = map(moved, (self.log_noise, self.log_label_noise, self.mean_weights))
        return GaussianProcess(loadings, self.log_years, *others)

    def mean(self, target: Tensor, time: Tensor, person: Tensor) -> Tensor:
        """`person` [W, 3] holds scaled age, its change in a year, and sex as -1, 0 or 1."""
        age, sex = person[:, :1] + person[:, 1:2] * time, person[:, 2:].expand_as(time)
        curve = (age / 2).tanh()
        terms = torch.stack([torch.ones_like(age), curve, curve**2, curve**3, sex, sex * curve, (time / 10).tanh()], -1)
        return (terms * torch.nn.functional.embedding(target, self.mean_weights)).sum(-1)

    def correlation(self, years: float) -> np.ndarray:
        """[T, T], of what is new in labels `years` after a time at which all was known."""
        new = -(-2 * years / self.log_years.exp()).expm1()[:, None, None]
        covariance = ((new * self.loadings @ self.loadings.mT).sum(0) + self.log_label_noise.exp().diag()).numpy()
        return covariance / np.sqrt(np.outer(covariance.diagonal(), covariance.diagonal()))

    def noise(self, cells: Cells) -> Tensor:
        return self.log_noise.exp()[cells.target] / cells.count.clamp(min=1) + JITTER

    @torch.no_grad()
    def forecast(self, cells: Cells, person: Tensor, ahead: Tensor) -> tuple[np.ndarray, ...]:
        """Mean and variance [W, T] of a label `ahead` [W] years after the cut-off, and how erratic its history was."""
        targets = len(self.log_noise)
        mean, variance, erratic = np.empty((3, len(ahead), targets), np.float32)
        prior = self.loadings.square().sum((0, 2)) + self.log_label_noise.exp()
        for rows in (cells.count > 0).sum(1).argsort().split(WINDOWS_AT_ONCE):
            some = cells.take(rows)
            target = torch.cat([some.target, torch.arange(targets).expand(len(rows), -1)], 1)
            time = torch.cat([some.time, ahead[rows, None].expand(-1, targets)], 1)
            usual, labels = self.mean(target, time, person[rows]).split([some.count.shape[1], targets], 1)
            columns = (target, time, some.value - usual, self.noise(some), some.count > 0)
            gain, scores = self._whiten(*(np.ascontiguousarray(column.numpy().T) for column in columns))
            where = rows.numpy()
            mean[where] = labels.numpy() + np.einsum("ntw,nw->wt", gain, scores)
            variance[where] = prior.numpy() - np.einsum("ntw,ntw->wt", gain, gain)
            sums = torch.full((2, len(rows), targets), 4.0)  # as if four ordinary cells came first
            sums[0].scatter_add_(1, some.target, torch.from_numpy(scores.T**2))
            sums[1].scatter_add_(1, some.target, (some.count > 0).float())
            erratic[where] = np.log((sums[0] / sums[1]).numpy()) / 2
        return mean, variance.clip(min=1e-4), erratic

    def _whiten(self, target: Any, time: Any, residual: Any, noise: Any, real: Any) -> tuple[np.ndarray, np.ndarray]:
        """The cells as independent standard scores [N, W], and the labels' covariance with those [N, T, W].

        `target` and `time` [N + T, W] list the cells and then the labels. This is Cholesky's method a column at a time,
        for all windows at once, which takes half the time of one library call for each small matrix.
        """
        cells, targets = len(real), len(self.log_noise)
        parts = (self.loadings @ self.loadings.mT).flatten(1).numpy()
        rates, offset = -((-self.log_years).exp() / np.log(2)).numpy()[:, None, None], target * targets
        factor = np.empty((cells, len(target) + 1, real.shape[1]), np.float32)  # its last row becomes the scores
        for cell in range(cells):
            column, before = factor[cell, cell:], factor[:cell, cell:]
            fading = np.abs(time[cell:] - time[cell]) * rates
            torch.from_numpy(fading).clamp_(min=FADED / np.log(2)).exp2_()  # half the time of NumPy's `exp`
            np.einsum("cnw,cnw->nw", parts.take(offset[cell:] + target[cell], axis=1), fading, out=column[:-1])
            column[0] += noise[cell]
            column[-1] = residual[cell]
            column -= np.einsum("knw,kw->nw", before, before[:, 0])
            column *= real[cell] / np.sqrt(np.maximum(column[0], JITTER))
        return factor[:, cells:-1], factor[:, -1]


@dataclass(frozen=True)
class ProcessScale:
    """Readings and labels as the process sees them: standard scores, of the logarithm where a target is skewed.

    Args:
        targets: The scales of the targets, whose concepts come first in `Readings`.
        window_years: The length of a label's window.
    """

    targets: TargetScales
    window_years: float

    def scores(self, values: np.ndarray, target: np.ndarray) -> np.ndarray:
        """`values` in clinical units, each of the `target` at its place."""
        values = np.where(self.targets.log[target], np.log(np.maximum(values, 1e-9)), values)
        return ((values - self.targets.centre[target]) / self.targets.spread[target]).clip(-SCORE_LIMIT, SCORE_LIMIT)

    def history(self, readings: Readings, windows: Windows) -> Cells:
        """Pool each window's part of `readings`, which are all of targets."""
        window, row = expand(*windows.slices(readings.keys))
        target, ago = readings.concept[row], (windows.cutoff[window] - readings.day[row]) / YEAR
        shape = len(windows), len(self.targets.log)
        return pool(window, target, ago, self.scores(readings.value[row], target), shape)

    def labels(self, labels: np.ndarray, windows: Windows) -> Cells:
        """`labels` [W, T] in clinical units, NaN where missing."""
        target = np.arange(labels.shape[1])
        scores = torch.from_numpy(self.scores(labels, target)).float()
        time = self._label_time(windows)[:, None].expand_as(scores)
        return Cells(torch.from_numpy(target).expand_as(scores), time, scores.nan_to_num(), (~scores.isnan()).float())

    def forecast(
        self, process: GaussianProcess, readings: Readings, windows: Windows, person: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """[W, T] each: the forecast and its log standard deviation, on the model's scale, and `erratic`."""
        cells, scales = self.history(readings, windows), self.targets
        mean, variance, erratic = process.forecast(cells, torch.from_numpy(person), self._label_time(windows))
        mean, variance = mean * scales.spread + scales.centre, variance * scales.spread**2
        mean = np.where(scales.log, np.exp((mean + variance / 2) * scales.log), mean)
        deviation = np.sqrt(variance) * np.where(scales.log, mean, 1)
        return scales.to_model(mean), np.log(deviation / scales.scale), erratic

    def _label_time(self, windows: Windows) -> Tensor:
        return torch.from_numpy(windows.years + LABEL_CENTRE * self.window_years).float()
