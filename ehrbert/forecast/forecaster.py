"""Runs a model over people's records, at the date and the horizons that were asked for."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.errors import EHRBertError
from ehrbert.features.encoded import EncodedWindows
from ehrbert.forecast.calibration import Calibration
from ehrbert.forecast.inference import run_model
from ehrbert.forecast.joint import JointForecast
from ehrbert.model.modeling_ehrbert import EHRBertForMultiTargetRegression
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.timeline.latest import TargetReadings
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import YEAR

REFUSALS = ("", "no birth date or age", "the record holds a death", "nothing in the history that the model knows")
MOST_HORIZONS = 60


@dataclass
class PersonForecasts:
    """All that the tables are made from, in a tenth of their memory. It has a row for each person with a history."""

    subject_id: np.ndarray  # in rising order
    cutoff: np.ndarray
    age: np.ndarray
    refusal: np.ndarray  # a place in REFUSALS
    mean: np.ndarray  # [people, horizons, outputs], like the next; NaN for someone who was refused
    spread: np.ndarray
    last: np.ndarray  # [people, the catalogue's targets], like the next; NaN without a reading
    years_since_last: np.ndarray

    @classmethod
    def join(cls, parts: list["PersonForecasts"]) -> "PersonForecasts":
        order = np.argsort(np.concatenate([part.subject_id for part in parts]))
        return cls(*(np.concatenate([getattr(part, f.name) for part in parts])[order] for f in fields(cls)))


def horizons_of(years: Any, processor: EHRBertProcessor) -> list[float]:
    """From one number, a list of them, or text such as "1,2,3". None is the model's gap."""
    given = processor.windows["gap_years"] if years is None else years.split(",") if isinstance(years, str) else years
    try:
        horizons = sorted(set(map(float, pd.Series(np.atleast_1d(given)))))
    except (TypeError, ValueError):
        horizons = []
    if not 0 < len(horizons) <= MOST_HORIZONS:
        raise EHRBertError(f"--years: give a number, or up to {MOST_HORIZONS} of them, such as 1,2,3")
    return horizons


@dataclass
class Forecaster:
    """A model, and what it is asked. `dated` is whether the source's times are real dates."""

    model: EHRBertForMultiTargetRegression
    processor: EHRBertProcessor
    dated: bool
    as_of: Any = None
    years: Any = None
    device_lock: AbstractContextManager = field(default_factory=nullcontext)  # held while the network runs

    def __post_init__(self) -> None:
        self.horizons, self.calibration = horizons_of(self.years, self.processor), Calibration.of(self.processor)
        self.covered = np.array([self.calibration.covers(years) for years in self.horizons])
        self.joint = JointForecast(self.calibration)

    def __call__(self, records: Records) -> tuple[PersonForecasts, dict[str, int]]:
        """Also the counts of what the model did not know."""
        processor, times = self.processor, len(self.horizons)
        windows = records.windows_as_of(self.as_of, self.horizons[0], dated=self.dated)
        age, death = records.age(windows), records.death[windows.person]
        refusal = np.select([np.isnan(age), death <= (np.inf if self.as_of is None else windows.cutoff)], [1, 2])
        asked = np.flatnonzero(refusal == 0).repeat(times)
        horizon = np.arange(len(asked)) % times
        questions = replace(windows[asked], years=np.take(self.horizons, horizon))

        def encode(rows: np.ndarray, part: Records, own: Any) -> tuple[np.ndarray, EncodedWindows]:
            readings = processor.concepts.read(part)
            refusal[asked[rows[np.equal(*own.slices(readings.keys))]]] = 3
            return rows, processor.encode_readings(part, own, readings)

        encoded = EncodedWindows.join((encode(*part) for part in records.histories(questions)), len(asked))
        with self.device_lock:
            logits = run_model(self.model, encoded, np.arange(len(asked)))
        mean, spread = np.full((2, len(windows), times, len(processor.targets)), np.nan)
        mean[asked, horizon], spread[asked, horizon] = self.calibration.centre_and_spread(encoded.evidence, logits)
        mean[refusal > 0] = np.nan
        last, day = TargetReadings(records, [entry["code"] for entry in processor.catalogue["targets"]]).latest(windows)
        since = (windows.cutoff[:, None] - day) / YEAR
        who = records.subject_id[windows.person], windows.cutoff, age
        return PersonForecasts(*who, refusal, mean, spread, last, since), processor.unknown.count(records, windows)
