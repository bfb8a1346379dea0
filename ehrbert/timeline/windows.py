"""Cut-offs and horizons."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.errors import EHRBertError

YEAR = 365.25


def parse_day(date: Any, *, dated: bool) -> int:
    """A date, as days since 1970."""
    if not dated:
        raise EHRBertError("these records give ages and no dates, so a date cannot be placed in them")
    try:
        return (pd.to_datetime(str(date), format="ISO8601").tz_localize(None) - pd.Timestamp(0)).days
    except ValueError:
        raise EHRBertError(f"{date!r} is not a date; write it as YYYY-MM-DD") from None


def timeline_key(person: np.ndarray, day: np.ndarray) -> np.ndarray:
    """One integer that sorts by person and then by day."""
    return (person.astype(np.int64) << 32) + day


@dataclass
class Windows:
    """Questions put to a model: a person, the last day that may be seen, and how many years ahead to look."""

    person: np.ndarray
    cutoff: np.ndarray
    years: np.ndarray

    def __len__(self) -> int:
        return len(self.person)

    def __getitem__(self, rows: Any) -> "Windows":
        return Windows(self.person[rows], self.cutoff[rows], self.years[rows])

    def __add__(self, other: "Windows") -> "Windows":
        return Windows(*(np.concatenate([getattr(self, f.name), getattr(other, f.name)]) for f in fields(self)))

    def slices(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each history starts and stops among sorted timeline keys. No other code reads the cut-off's edge."""
        start = np.searchsorted(keys, timeline_key(self.person, np.array(-(2**31))))
        return start, np.searchsorted(keys, timeline_key(self.person, self.cutoff), side="right")
