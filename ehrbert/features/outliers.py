"""A reading far from a person's steady ones counts for little, until another one bears it out."""

from dataclasses import replace

import numpy as np

from ehrbert.features.tokens import Readings
from ehrbert.timeline.arrays import first_of_run, run_starts
from ehrbert.timeline.windows import YEAR

FEWEST, MOST = 2, 5  # earlier readings that one is compared with


def in_series(readings: Readings, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `chosen` rows by concept, person and day, and how many earlier ones of that person and concept each has."""
    rows = np.flatnonzero(chosen)
    rows = rows[np.argsort(readings.concept[rows].astype(np.int16), kind="stable")]
    return rows, np.arange(len(rows)) - first_of_run(run_starts(readings.concept[rows], readings.person[rows]))


def damp_outliers(readings: Readings, jump: np.ndarray) -> Readings:
    """`jump` [concepts] is a large change between two readings, or infinite. Only earlier readings are looked at.

    A value may lie that far outside the range of the latest ones, and further after a pause or in a wide range. Beyond
    that, the further out it lies, the nearer it is put.
    """
    rows, earlier = in_series(readings, np.isfinite(jump)[readings.concept])
    value = readings.value[rows]
    low = high = np.roll(value, 1)
    for back in range(2, MOST + 1):
        other = np.where(earlier >= back, np.roll(value, back), low)
        low, high = np.minimum(low, other), np.maximum(high, other)
    pause = np.maximum((readings.day[rows] - np.roll(readings.day[rows], 1)) / YEAR, 1)
    edge, allowed = value.clip(low, high), jump[readings.concept[rows]] * np.sqrt(pause) + (high - low) / 2
    wild = np.flatnonzero((earlier >= FEWEST) & (np.abs(value - edge) > allowed))
    excess, damped = (value - edge)[wild], readings.value.copy()
    damped[rows[wild]] = edge[wild] + excess * np.abs(allowed[wild] / excess) ** 3
    return replace(readings, value=damped)
