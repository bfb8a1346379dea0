"""A history as a fixed row of numbers. It covers the whole record, however little of it fits in the tokens."""

import numpy as np

from .records_ehrbert import YEAR, Windows, run_starts
from .tokens_ehrbert import Readings

# Values are standard scores, and 0 where there is no reading.
SERIES = ("last", "mean", "recent", "lasting", "shrunk", "fresh", "robust", "slope", "spread", "seen", "since", "count")
CODES = ("ever", "recent", "new")
SETTING = ("sex", "age_by_sex", "years_ahead")
PERSON = ("age", "age_squared", "record_years", "visits", "recent_visits", "since_visit", "at_visit")
# These follow PERSON as linear splines, so that a linear model can bend.
KNOTS = {
    "age": (-2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2),
    "record_years": tuple(np.log1p([0, 1, 2, 4, 6, 8, 10, 12, 14, 16, 18, 21, 25])),
    "since_visit": tuple(np.log1p([0, 0.1, 0.3, 0.6, 1, 2, 4, 8])),
}


def summarise_series(
    window: np.ndarray, series: np.ndarray, ago: np.ndarray, score: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """[windows, series, SERIES] from daily readings, oldest first, `ago` years before their window's cut-off."""
    cell, size = window * shape[1] + series, shape[0] * shape[1]

    def total(weights: np.ndarray) -> np.ndarray:
        return np.bincount(cell, weights, size)

    count = np.bincount(cell, minlength=size)
    seen, divisor = count > 0, np.maximum(count, 1)
    newest = np.full(size, -1)
    np.maximum.at(newest, cell, np.arange(len(cell)))
    last, since = np.append(score, 0)[newest], np.append(ago, 0)[newest]
    behind = ago - since[cell]
    quick, slow = np.exp2(-behind), np.exp2(behind / -4)  # half-lives of one and four years
    weight = total(slow)
    mean, lasting = total(score) / divisor, total(slow * score) / np.maximum(weight, 1)
    centred = (total(behind) / divisor)[cell] - behind
    columns = {
        "last": last,
        "mean": mean,
        "recent": total(quick * score) / np.maximum(total(quick), 1),
        "lasting": lasting,
        "shrunk": lasting * weight / (weight + 1),
        "fresh": lasting * np.exp2(since / -4),
        "robust": total(slow * np.arcsinh(score)) / np.maximum(weight, 1),
        "slope": 3 * total(centred * score) / (total(centred**2) + 4),  # over three years, damped when they are close
        "spread": np.sqrt(total((score - mean[cell]) ** 2) / (count + 1)),
        "seen": seen,
        "since": np.log1p(since),
        "count": np.log1p(count),
    }
    return np.stack([columns[name] for name in SERIES], axis=-1, dtype=np.float32).reshape(*shape, len(SERIES))


def summarise_codes(window: np.ndarray, code: np.ndarray, ago: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """[windows, codes, CODES]: whether a code was ever recorded, how lately, and how lately for the first time."""
    cell = window * shape[1] + code
    recency = np.exp(-ago / 1.5).astype(np.float32)
    last, first = np.zeros(shape[0] * shape[1], np.float32), np.ones(shape[0] * shape[1], np.float32)
    np.maximum.at(last, cell, recency)
    np.minimum.at(first, cell, recency)
    ever = last > 0
    return np.stack([ever, last, first * ever], axis=-1, dtype=np.float32).reshape(*shape, len(CODES))


def summarise_person(readings: Readings, windows: Windows, age: np.ndarray) -> np.ndarray:
    """PERSON and the splines for each window, from a scaled age and the visits that hold something the model knows."""
    keys, days = readings.keys, np.append(readings.day, 0)
    visits = keys[run_starts(readings.visit)]
    first_visit, last_visit = windows.slices(visits)
    year_ago = Windows(windows.person, windows.cutoff - 365, windows.years).slices(visits)[1]
    start, stop = windows.slices(keys)
    since = (stop > start) * (windows.cutoff - days[stop - 1]) / YEAR
    columns = {
        "age": age,
        "age_squared": age**2,
        "record_years": np.log1p((stop > start) * (windows.cutoff - days[start]) / YEAR),
        "visits": np.log1p(last_visit - first_visit),
        "recent_visits": np.log1p(last_visit - year_ago),
        "since_visit": np.log1p(since),
        "at_visit": (stop > start) & (since == 0),
    }
    splines = [np.interp(columns[name], knots, peak) for name, knots in KNOTS.items() for peak in np.eye(len(knots))]
    return np.stack([*(columns[name] for name in PERSON), *splines], axis=-1, dtype=np.float32)
