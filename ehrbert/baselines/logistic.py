"""The comparator of a probability: a logistic regression on each target's last value, age and sex."""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression

from ehrbert.cohort.selection import Cohort

LOGISTIC = "logistic"
FEWEST_CASES = 5  # and others; with fewer, everyone gets the share of cases
MOST_PEOPLE = 100_000


@dataclass
class Logistic:
    """`inputs` has a row for each of the cohort's. `fold` is theirs where they are scored, and else -1."""

    inputs: np.ndarray
    fold: np.ndarray

    @classmethod
    def of(cls, cohort: Cohort, fold: np.ndarray) -> "Logistic":
        records, windows = cohort.records, cohort.windows
        last = cohort.last_readings[:, ~np.isnan(cohort.last_readings).all(axis=0)]
        is_male = records.demographic("sex", windows) == "male"
        return cls(np.column_stack([last, np.isnan(last), records.age(windows), is_male]).astype(np.float32), fold)

    def __call__(self, among: np.ndarray, case: np.ndarray, more: np.ndarray | None = None) -> np.ndarray:
        """The probability of being a `case`, for the scored rows `among` some; fitted to those of the other folds.

        `more` holds further inputs.
        """
        found = np.full(len(among), np.nan)
        inputs = self.inputs if more is None else np.column_stack([self.inputs, more])
        for number in np.unique(self.fold[among & (self.fold >= 0)]):
            asked, known = among & (self.fold == number), np.flatnonzero(among & (self.fold != number))
            known = known[:: len(known) // MOST_PEOPLE + 1]
            if min(case[known].sum(), (~case[known]).sum()) < FEWEST_CASES:
                found[asked] = (case[known].sum() + 0.5) / (len(known) + 1)
                continue
            table = inputs[known].astype(float)
            varies = np.fmax.reduce(table) > np.fmin.reduce(table)
            centre, scale = (of(table[:, varies], axis=0) for of in (np.nanmean, np.nanstd))
            own, others = (  # the column of zeros stands in where nothing varies
                np.pad(np.nan_to_num((some[:, varies] - centre) / scale), ((0, 0), (0, 1)))
                for some in (table, inputs[asked])
            )
            found[asked] = (
                LogisticRegression(solver="newton-cholesky").fit(own, case[known]).predict_proba(others)[:, 1]
            )
        return found
