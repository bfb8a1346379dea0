"""Training and tuning people's whole records. Attention is causal, so one pass over each serves all its cut-offs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ehrbert.cohort.cutoffs import place_cutoffs
from ehrbert.cohort.selection import Cohort
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.timeline.windows import YEAR
from ehrbert.training.window_data import CutoffData, WindowData

MOST_TUNING_RECORDS = 4_000  # they only follow the loss


@dataclass
class Timelines:
    """`data` has a row for each of `people`, and `is_train` marks the training people among them."""

    data: CutoffData
    people: np.ndarray
    is_train: np.ndarray
    horizons: list[float]

    @classmethod
    def of(
        cls,
        cohort: Cohort,
        processor: EHRBertProcessor,
        train: np.ndarray,
        tuning: np.ndarray,
        horizons: Sequence[float],
        seed: int,
    ) -> "Timelines":
        """`train` and `tuning` mark people. The scored horizon is learnt besides `horizons`."""
        years = sorted(map(float, {*horizons, cohort.design.gap_years}))
        tuning = tuning & np.isin(np.arange(len(tuning)), cohort.windows.person)
        windows = cohort.whole_records(train | (tuning & (np.cumsum(tuning) <= MOST_TUNING_RECORDS)))
        codes = [entry["code"] for entry in processor.target_entries]
        found = place_cutoffs(cohort, windows, codes, processor.scale, years, seed)
        row = np.searchsorted(windows.person, found.person)
        bounds = np.searchsorted(row, np.arange(len(windows) + 1))
        labelled = np.flatnonzero(np.diff(bounds))
        windows.cutoff[labelled] = found.day[bounds[labelled + 1] - 1]  # no cut-off sees what follows the last
        encoded = processor.encode(cohort.records, windows, summarise=False)
        first_day = np.where(encoded.sequences.lengths > 2, encoded.sequences.day[encoded.sequences.start + 1], -np.inf)
        found.labels[found.day < first_day[row]] = np.nan  # before any event that is known, or that fits
        cutoffs = ((windows.cutoff[row] - found.day) / YEAR).astype(np.float32)
        data = CutoffData(encoded, np.arange(len(windows)), labels=found.labels, bounds=bounds, cutoffs=cutoffs)
        return cls(data, windows.person, train[windows.person], years)

    def records(self) -> tuple[WindowData, WindowData]:
        """Each training person's record without labels, and each tuning person's."""
        return self._split(WindowData(self.data.encoded, self.data.rows))

    def labelled(self) -> tuple[WindowData, WindowData]:
        """The same for those that have a label."""
        return self._split(replace(self.data, rows=np.flatnonzero(np.diff(self.data.bounds))))

    def _split(self, data: WindowData) -> tuple[WindowData, WindowData]:
        rows = data.rows[np.argsort(data.lengths, kind="stable")]  # which saves padding in evaluation
        return replace(data, rows=rows[self.is_train[rows]]), replace(data, rows=rows[~self.is_train[rows]])
