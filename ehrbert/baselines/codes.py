"""A ridge regression on every code. Its forecast is one more column for the baselines `ridge` and `trees`."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy import sparse

from ehrbert.baselines.threads import side_by_side
from ehrbert.cohort.cutoffs import place_cutoffs
from ehrbert.cohort.selection import Cohort
from ehrbert.fitting.related import related_codes
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.timeline.arrays import expand, run_starts
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import YEAR, Windows

FOLDS, PENALTIES, ITERATIONS = 4, (15.0, 100.0, 600.0), 25
MOST_WINDOWS, MOST_ENTRIES = 150_000, 20_000_000
WINDOWS_A_PERSON, NUM_TIMINGS, SUMMARY_PENALTY = 6, 4, 30.0
BY_COMPANY, BY_SEX = 2.0, 0.4  # beside a code's own weight: the size of what it shares, and of a difference by sex


@dataclass
class CodeTable:
    """Windows as the regression sees them.

    Args:
        codes: [windows, codes * NUM_TIMINGS]: whether each was recorded, just now, lately, and first lately.
        sex: [windows], as -1, 0 or 1.
        summaries: [windows, columns], of the targets and the person. The codes explain what these leave.
    """

    codes: sparse.csr_array
    sex: np.ndarray
    summaries: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "CodeTable":
        return CodeTable(self.codes[rows], self.sex[rows], self.summaries[rows])

    def times(self, weights: np.ndarray) -> np.ndarray:
        """[windows, fits], from `weights` [codes * NUM_TIMINGS, 2 * fits]: those for everyone, then those by sex."""
        common, by_sex = np.split(self.codes @ weights, 2, axis=1)
        return common + self.sex[:, None] * by_sex


def code_table(processor: EHRBertProcessor, records: Records, windows: Windows) -> CodeTable:
    """`windows` are in the order of their people. The processor's summaries are not used."""
    concepts, size, codes, summaries = processor.concepts, len(processor.codes), [], []
    summariser = processor.summariser
    summariser.columns = replace(
        summariser.columns, measurements=summariser.columns.measurements[: len(processor.targets)], codes=[]
    )
    for _, part, own in records.histories(windows):
        readings = concepts.read(part)
        summaries.append(summariser(part, own, readings)[0])
        coded = readings[readings.concept >= concepts.num_measurements]
        window, row = expand(*own.slices(coded.keys))
        cell = window * size + coded.concept[row] - concepts.num_measurements
        order = np.argsort(cell, kind="stable")
        cell, ago = cell[order], (own.cutoff[window] - coded.day[row])[order] / YEAR
        starts = run_starts(cell)
        first, last = ago[starts], ago[np.roll(starts, -1)]
        timings = np.stack([np.ones(len(first)), np.exp(-last * 3), np.exp(-last / 2), np.exp(-first / 3)], axis=1)
        window, code = np.divmod(cell[starts], size)
        bounds = NUM_TIMINGS * np.searchsorted(window, np.arange(len(own) + 1))
        columns = (NUM_TIMINGS * code[:, None] + np.arange(NUM_TIMINGS)).astype(np.int32)
        entries = timings.astype(np.float32).ravel(), columns.ravel(), bounds.astype(np.int32)
        codes.append(sparse.csr_array(entries, (len(own), size * NUM_TIMINGS)))
    sex = summariser.covariates(records, windows)[:, 2]
    return CodeTable(sparse.vstack(codes, format="csr"), sex, np.concatenate(summaries))


@dataclass
class CodeRidge:
    """For each target, `weights` [codes * NUM_TIMINGS, 2 * FOLDS]: a fit without each fold of people."""

    processor: EHRBertProcessor
    weights: list[np.ndarray]

    @classmethod
    def fit(cls, processor: EHRBertProcessor, cohort: Cohort, people: np.ndarray, seed: int) -> "CodeRidge":
        """To many cut-offs along the whole records of the marked `people`, as the default model is."""
        records, whole, gap = cohort.records, cohort.whole_records(people), cohort.design.gap_years
        events = np.diff(records.bounds)[whole.person].mean()
        most = int(min(MOST_WINDOWS, MOST_ENTRIES / min(events, len(processor.codes))))
        rng = np.random.default_rng(seed)
        whole = whole[np.sort(rng.permutation(len(whole))[:most])]
        found = place_cutoffs(
            cohort, whole, [entry["code"] for entry in processor.target_entries], processor.scale, [gap], seed
        )
        rows = np.sort(rng.permutation(len(found.day))[: min(most, WINDOWS_A_PERSON * len(whole))])
        windows = Windows(found.person[rows], found.day[rows], np.full(len(rows), float(gap)))
        table, labels = code_table(processor, records, windows), found.labels[rows, 0].astype(np.float32)
        related = related_codes(processor.concepts, records, whole)[processor.concepts.num_measurements :]
        by_fold = np.argsort(windows.person % FOLDS, kind="stable")

        def fit_target(column: np.ndarray) -> np.ndarray:
            known = by_fold[~np.isnan(column[by_fold])]
            return _fit_target(table[known], column[known], windows.person[known] % FOLDS, related)

        return cls(processor, side_by_side(fit_target, list(labels.T), rows=len(labels)))

    def __call__(self, records: Records, windows: Windows, *, were_fitted: bool) -> np.ndarray:
        """[windows, targets]. People who `were_fitted` get the fit that left them out; others, the mean."""
        table, own = code_table(self.processor, records, windows), (np.arange(len(windows)), windows.person % FOLDS)
        by_fold = map(table.times, self.weights)
        return np.stack([found[own] if were_fitted else found.mean(axis=1) for found in by_fold], axis=1)


class _Summaries:
    """Takes out of some values what a ridge regression on `summaries` explains. The rows are in the order of `fold`."""

    def __init__(self, summaries: np.ndarray, fold: np.ndarray) -> None:
        self.rows = [slice(*ends) for ends in pairwise(np.searchsorted(fold, np.arange(FOLDS + 1)))]
        self.table = np.column_stack([summaries, np.ones(len(fold), np.float32)])
        grams = np.stack([(own := self.table[rows].astype(np.float64)).T @ own for rows in self.rows])
        spectrum, axes = np.linalg.eigh(grams.sum(axis=0))
        axes /= np.sqrt(spectrum + SUMMARY_PENALTY)
        self.table = self.table @ axes.astype(np.float32)
        self.gram_without = (axes.T @ (grams.sum(axis=0) - grams) @ axes).astype(np.float32)

    def unexplained(self, values: np.ndarray) -> np.ndarray:
        return values - self.table @ (self.table.T @ values)

    def left_by_fits(self, values: np.ndarray, without: np.ndarray) -> np.ndarray:
        """`unexplained`, then 0 in the fold that each column is `without`, then `unexplained` again.

        The sums of each fold give both in one step, which reads the table half as often.
        """
        sums, columns = np.stack([values[rows].T @ self.table[rows] for rows in self.rows]), np.arange(len(without))
        first = sums.sum(axis=0)
        second = first - sums[without, columns] - (first @ self.gram_without)[without, columns]
        left = np.empty_like(values)
        for fold, rows in enumerate(self.rows):
            used = without != fold
            left[rows] = values[rows] * used - self.table[rows] @ (first * used[:, None] + second).T
        return left


def _fit_target(table: CodeTable, labels: np.ndarray, fold: np.ndarray, related: np.ndarray) -> np.ndarray:
    """All folds and penalties at once, by conjugate gradients. Each fold's people choose the penalty together.

    The rows are in the order of their folds.
    """
    penalty, without = np.repeat(PENALTIES, FOLDS).astype(np.float32), np.tile(np.arange(FOLDS), len(PENALTIES))
    fits, size = len(penalty), len(related)
    if not len(labels):
        return np.zeros((size * NUM_TIMINGS, 2 * FOLDS), np.float32)
    summaries, scale = _Summaries(table.summaries, fold), np.repeat(np.array([1, BY_SEX**2], np.float32), fits)

    def prior(gradient: np.ndarray) -> np.ndarray:
        """The weights' covariance times `gradient`: related codes have like weights."""
        by_code = gradient.reshape(size, -1)
        return (by_code + BY_COMPANY**2 * related @ (related.T @ by_code)).reshape(gradient.shape) * scale

    def gradient_of(values: np.ndarray) -> np.ndarray:
        errors = summaries.left_by_fits(values, without)
        return table.codes.T @ np.hstack([errors, errors * table.sex[:, None]])

    def dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.tile(np.einsum("ij,ij->j", first, second).reshape(2, fits).sum(axis=0), 2)

    residual = gradient_of(labels[:, None].repeat(fits, axis=1))
    step, direction, weights = residual, prior(residual), np.zeros_like(residual)
    size_now = first_size = dot(residual, direction)
    for _ in range(ITERATIONS):  # `direction` stays the prior's covariance times `step`, so that is never inverted
        change = gradient_of(table.times(direction)) + np.tile(penalty, 2) * step
        unsolved = size_now > 1e-7 * first_size + 1e-12  # beyond that, rounding would steer
        length = np.divide(size_now, dot(direction, change), out=np.zeros_like(size_now), where=unsolved)
        weights, residual = weights + length * direction, residual - length * change
        size_before, size_now = size_now, dot(residual, smoothed := prior(residual))
        kept = np.divide(size_now, size_before, out=np.zeros_like(size_now), where=unsolved)
        step, direction = residual + kept * step, smoothed + kept * direction
    left = summaries.unexplained(labels[:, None] - table.times(weights)) * (fold[:, None] == without)
    errors = np.square(left).sum(axis=0).reshape(-1, FOLDS).sum(axis=1)
    return weights.reshape(len(weights), 2, -1, FOLDS)[:, :, errors.argmin()].reshape(len(weights), -1)
