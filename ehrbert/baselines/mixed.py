"""A linear mixed model of each target's readings, with a random level and slope for each person."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from ehrbert.cohort.selection import Cohort
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.timeline.arrays import ColumnBuffer, expand, first_of_run, run_starts
from ehrbert.timeline.windows import YEAR, Windows

MOST_PEOPLE, MOST_READINGS = 20_000, 1_000_000  # beyond these its few parameters no longer change
AGE_KNOTS = (0.01, 0.2, 0.5, 0.8, 0.99)  # quantiles
TIME_UNIT = 10  # years, so that a slope is about as large as a level


@dataclass
class Series:
    """Readings in sets, such as one for each person.

    Args:
        owner: [readings]: the set of each, from 0 to `size`.
        fixed: [readings, terms].
        time, value: [readings].
        size: The number of sets, empty ones included.
    """

    owner: np.ndarray
    fixed: np.ndarray
    time: np.ndarray
    value: np.ndarray
    size: int

    def sums(self, columns: np.ndarray) -> np.ndarray:
        """[size, 2, columns]: each set's sums of `columns` [readings, columns], and of them times the time."""
        totals = [np.bincount(self.owner, by * column, self.size) for by in (1, self.time) for column in columns.T]
        return np.stack(totals, axis=1).reshape(self.size, 2, -1)

    def moments(self) -> np.ndarray:
        """[size, 2, 2]: each set's Z'Z, where Z holds a 1 and the time."""
        return self.sums(np.column_stack([np.ones(len(self.time)), self.time]))


@dataclass
class MixedModel:
    """`root` [2, 2] times its transpose is the covariance of level and slope, over the `noise` variance."""

    effects: np.ndarray
    root: np.ndarray
    noise: float

    @classmethod
    def fit(cls, series: Series) -> "MixedModel":
        """By restricted maximum likelihood, with the fixed effects and the noise profiled out."""
        spectrum, axes = np.linalg.eigh(series.fixed.T @ series.fixed)
        used = spectrum > 1e-9 * spectrum[-1]  # a term may be constant, or follow from others
        basis, scale = axes[:, used] / np.sqrt(spectrum[used]), series.value.std() or 1.0
        columns = np.column_stack([series.fixed @ basis, series.value / scale])
        is_read = np.bincount(series.owner, minlength=series.size) > 0
        gram, moments = columns.T @ columns, series.moments()[is_read]
        sums, by_set = (values.transpose(1, 2, 0).copy() for values in (series.sums(columns)[is_read], moments))
        freedom = max(len(series.value) - basis.shape[1], 1)

        def profile(entries: np.ndarray) -> tuple[float, np.ndarray, MixedModel]:
            """The deviance for each reading, its gradient, and the model."""
            root = np.array([[entries[0], 0], entries[1:]]).clip(-100, 100)  # readings may have no noise
            covariance, determinant = _posterior(root, moments)
            covariance = covariance.transpose(1, 2, 0).copy()
            explained = _times(covariance, sums)
            reduced = gram - (sums @ explained.mT).sum(axis=0)
            inverse = np.linalg.inv(reduced[:-1, :-1])
            effects = inverse @ reduced[:-1, -1]
            noise = max(reduced[-1, -1] - effects @ reduced[:-1, -1], 1e-9) / freedom
            deviance = np.log(determinant).sum() + np.linalg.slogdet(reduced[:-1, :-1])[1] + freedom * np.log(noise)
            left, residual = sums - _times(by_set, explained), np.append(-effects, 1)
            weighted = (np.pad(inverse, (0, 1)) + np.outer(residual, residual) / noise) @ left
            slope = (by_set - _times(by_set, _times(covariance, by_set))).sum(axis=2)
            slope -= left.reshape(2, -1) @ weighted.reshape(2, -1).T
            gradient = (2 * slope @ root)[np.tril_indices(2)] * (np.abs(entries) < 100)
            return deviance / freedom, gradient / freedom, cls(basis @ effects * scale, root, noise * scale**2)

        best = minimize(lambda entries: profile(entries)[:2], [1, 0, 0.5], method="BFGS", jac=True, tol=1e-5)
        return profile(best.x)[2]

    def forecast(self, history: Series, fixed: np.ndarray, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each set of `history`, the mean and the variance of a reading at `time` with the terms `fixed`."""
        covariance = _posterior(self.root, history.moments())[0]
        own = covariance @ history.sums((history.value - history.fixed @ self.effects)[:, None])
        at = np.column_stack([np.ones(len(time)), time])
        variance = self.noise * (1 + np.einsum("si,sij,sj->s", at, covariance, at))
        return fixed @ self.effects + (at * own[..., 0]).sum(axis=1), variance


def _times(square: np.ndarray, other: np.ndarray) -> np.ndarray:
    """[2, 2, sets] times [2, columns, sets]. With the sets first, NumPy would take each by itself."""
    return np.einsum("ijs,jcs->ics", square, other)


def _posterior(root: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The covariance [sets, 2, 2] of each set's level and slope over the noise, and the determinant of I + R'Z'ZR."""
    both = np.kron(root, root)
    a, b, _, d = (moments.reshape(-1, 4) @ both + [1, 0, 0, 1]).T
    determinant = a * d - b * b
    return (np.stack([d, -b, -b, a], axis=1) / determinant[:, None] @ both.T).reshape(-1, 2, 2), determinant


def forecast_mixed(
    cohort: Cohort, processor: EHRBertProcessor, fitted: np.ndarray, windows: Windows, seed: int
) -> np.ndarray:
    """[windows, the cohort's targets] at the middle of each label window, from the whole records of the `fitted`.

    The fixed effects are a linear spline of age for each sex, and the time since the person's first reading.
    """
    records, whole = cohort.records, cohort.whole_records(fitted & cohort.has_reading)
    whole = whole[np.sort(np.random.default_rng(seed).permutation(len(whole))[:MOST_PEOPLE])]
    past, histories = _readings(cohort, whole), _readings(cohort, windows)
    middle = windows.cutoff + (windows.years + cohort.design.window_years / 2) * YEAR
    sex_of_fitted, sex = (processor.summariser.covariates(records, some)[:, 2] for some in (whole, windows))
    forecasts = np.full((len(windows), len(cohort.targets)), np.nan)
    for target in processor.targets:
        column = cohort.target_names.index(target["name"])
        known, seen = (
            {name: values[rows[:most]] for name, values in found.items()}
            for found, most in ((past, MOST_READINGS), (histories, None))
            for rows in [np.flatnonzero(found["target"] == column)]
        )
        terms = _Terms(np.unique(np.quantile(known["age"], [0.5] if "age" in processor.without else AGE_KNOTS)))
        logged = target["log"] and cohort.targets[column]["range"][0] > 0
        model = MixedModel.fit(terms.series(known, sex_of_fitted, logged=logged))
        start = windows.cutoff.copy()  # for someone without a reading
        np.minimum.at(start, seen["window"], seen["day"])
        time, age = (middle - start) / YEAR / TIME_UNIT, (middle - records.birth[windows.person]) / YEAR
        mean, variance = model.forecast(terms.series(seen, sex, logged=logged), terms(age, sex, time), time)
        forecasts[:, column] = np.exp(mean + variance / 2) if logged else mean
    return forecasts


@dataclass
class _Terms:
    """The fixed effects. Age is a straight line between `knots`, and level beyond them."""

    knots: np.ndarray

    def __call__(self, age: np.ndarray, sex: np.ndarray, time: np.ndarray) -> np.ndarray:
        peaks = [np.interp(age, self.knots, peak) for peak in np.eye(len(self.knots))]  # together they are a constant
        return np.column_stack([*peaks, *(sex * peak for peak in peaks), time])

    def series(self, readings: dict[str, np.ndarray], sex: np.ndarray, *, logged: bool) -> Series:
        """One target's `readings`. `sex` has an entry for each of their windows."""
        window, day, value = readings["window"], readings["day"], readings["value"]
        time = (day - day[first_of_run(run_starts(window))]) / YEAR / TIME_UNIT
        return Series(
            window, self(readings["age"], sex[window], time), time, np.log(value) if logged else value, len(sex)
        )


def _readings(cohort: Cohort, windows: Windows) -> dict[str, np.ndarray]:
    """The daily means of the targets that each window sees. Those of a window lie together, oldest first."""
    found = ColumnBuffer()
    for rows, part, own in cohort.records.parts(windows):
        keys, target, value = cohort.labeller.daily(part)
        window, row = expand(*own.slices(keys))
        day = (keys[row] - (own.person[window].astype(np.int64) << 32)).astype(np.int32)
        age = ((day - part.birth[own.person[window]]) / YEAR).astype(np.float32)
        found.add(window=rows[window].astype(np.int32), target=target[row], day=day, age=age, value=value[row])
    return found.columns()
