"""A history as a fixed row of numbers. It covers the whole record, however little of it fits in the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ehrbert.features.columns import BENDS, KNOTS, OF_CODE, PERSON, SERIES, SETTING, YEARS_UNIT, SummaryColumns
from ehrbert.features.gaussian_process import GaussianProcess, ProcessScale
from ehrbert.features.tokens import Concepts, Readings, category_ids
from ehrbert.timeline.arrays import chunks, expand, run_starts
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import YEAR, Windows

CHUNK = 1_000_000  # readings and summary cells worked on at once
STALEST = 3.0  # the `since` of a target with no reading: as stale as one of 19 years ago
EVIDENCE = ("process_sd", "erratic", "since", "count", "years", "at_visit")  # what an interval's width depends on


@dataclass
class Summariser:
    """Makes the summaries that `columns` name.

    Args:
        columns: Which summaries.
        concepts: The model's measurements and codes.
        scale, process: How the Gaussian process sees the targets, and its parameters if it has been fitted.
        ages: The range of ages that training covered; None for a model that does not read age.
        gap_years: The horizon that the model is scored on.
    """

    columns: SummaryColumns
    concepts: Concepts
    scale: ProcessScale
    process: GaussianProcess | None
    ages: Sequence[float] | None
    gap_years: float

    def covariates(self, records: Records, windows: Windows) -> np.ndarray:
        """[windows, 3]: scaled age, its change in a year, and sex. Age stays in the range that training covered."""
        low, high = self.ages or (0, 0)
        rate = 1 / max((high - low) / 4, 5) if self.ages else 0.0
        age = (np.nan_to_num(records.age(windows)).clip(low, high) - (low + high) / 2) * rate
        sign = np.array([0, *({"male": 1, "female": -1}.get(sex, 0) for sex in self.columns.categories["sex"])])
        sex = sign[category_ids(self.columns.categories, records, windows)["sex"]]
        return np.stack([age, np.full(len(age), rate), sex], axis=1, dtype=np.float32)

    def of_targets(self, readings: Readings) -> Readings:
        return readings[self.concepts.is_target[readings.concept]]

    def __call__(self, records: Records, windows: Windows, readings: Readings) -> tuple[np.ndarray, np.ndarray]:
        """The summaries [windows, columns] and the evidence [windows, targets, EVIDENCE], from a part's `readings`."""
        columns, covariates = self.columns, self.covariates(records, windows)
        targets, num_series, num_codes = len(columns.targets), len(columns.measurements), len(columns.codes)
        facts = self._facts(records, windows, readings, covariates)
        measured, of_targets = readings[readings.concept < num_series], self.of_targets(readings)
        code = readings.concept - self.concepts.num_measurements
        coded, score = readings[(code >= 0) & (code < num_codes)], self.concepts.standardise(measured)

        summaries = np.empty((len(windows), len(columns)), dtype=np.float32)
        evidence = np.zeros((len(windows), targets, len(EVIDENCE)), dtype=np.float32)
        evidence[..., EVIDENCE.index("years")] = windows.years[:, None] - self.gap_years
        evidence[..., EVIDENCE.index("at_visit")] = facts["person"][:, PERSON.index("at_visit"), None]
        sizes = np.add(*(stop - start for start, stop in (windows.slices(part.keys) for part in (measured, coded))))
        for rows in chunks(sizes + 10 * targets + num_codes, CHUNK):
            some, blocks = windows[rows], {name: block[rows] for name, block in facts.items()}
            window, row, ago = _histories(coded, some)
            code = coded.concept[row] - self.concepts.num_measurements
            blocks["codes"] = summarise_codes(window, code, ago, (len(some), num_codes))
            window, row, ago = _histories(measured, some)
            blocks["series"] = summarise_series(window, measured.concept[row], ago, score[row], (len(some), num_series))
            if self.concepts.is_target.any():
                own = dict(zip(SERIES, np.moveaxis(blocks["series"][:, :targets], -1, 0), strict=True))
                since = np.where(own["seen"], own["since"].clip(max=STALEST), STALEST)
                evidence[rows, :, EVIDENCE.index("since")] = since
                evidence[rows, :, EVIDENCE.index("count")] = own["count"]
            if self.process is not None:
                mean, log_sd, erratic = self.scale.forecast(self.process, of_targets, some, covariates[rows])
                evidence[rows, :, EVIDENCE.index("process_sd")] = log_sd
                evidence[rows, :, EVIDENCE.index("erratic")] = erratic
                blocks["process"] = np.stack([mean, log_sd, erratic], axis=1)  # in the order of PROCESS
            if columns.blocks["bends"]:
                named = dict(zip((*SETTING, *PERSON), (*blocks["setting"].T, *blocks["person"].T), strict=False))
                factors = {name: column[:, None] for name, column in named.items()}
                factors |= {"mean": np.tanh(mean / 2), "log_sd": log_sd, "erratic": erratic}
                blocks["bends"] = np.stack([mean * factors[name] for name in BENDS], axis=1)
            summaries[rows] = columns.join(blocks)
        return summaries, evidence

    def _facts(
        self, records: Records, windows: Windows, readings: Readings, covariates: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The blocks that need no pass over each window's readings."""
        (age, _, sex), categories = covariates.T, self.columns.categories
        setting = {"sex": sex, "age_by_sex": age * sex, "years_ahead": (windows.years - self.gap_years) / YEARS_UNIT}
        return {
            "setting": np.stack([setting[name] for name in SETTING], axis=1),
            "person": summarise_person(readings, windows, age),
        } | {
            name: ids[:, None] == np.arange(1, len(categories[name]) + 1)
            for name, ids in category_ids(categories, records, windows).items()
        }


def _histories(readings: Readings, windows: Windows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each reading of each window: the window, the reading's row, and its years before the cut-off."""
    window, row = expand(*windows.slices(readings.keys))
    return window, row, (windows.cutoff[window] - readings.day[row]) / YEAR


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
    last, since = np.append(score, np.float64(0))[newest], np.append(ago, np.float64(0))[newest]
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
    """[windows, codes, OF_CODE]: whether a code was ever recorded, how lately, and how lately for the first time."""
    cell = window * shape[1] + code
    recency = np.exp(-ago / 1.5).astype(np.float32)
    last, first = np.zeros(shape[0] * shape[1], np.float32), np.ones(shape[0] * shape[1], np.float32)
    np.maximum.at(last, cell, recency)
    np.minimum.at(first, cell, recency)
    ever = last > 0
    return np.stack([ever, last, first * ever], axis=-1, dtype=np.float32).reshape(*shape, len(OF_CODE))


def summarise_person(readings: Readings, windows: Windows, age: np.ndarray) -> np.ndarray:
    """PERSON and the splines for each window, from a scaled age and the visits that hold something the model knows."""
    keys, days = readings.keys, np.append(readings.day, np.int64(0))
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
