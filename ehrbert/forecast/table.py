"""The table that users get: a row for each person and target, with a note wherever there is no honest forecast."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.features.encoded import EncodedWindows
from ehrbert.forecast.calibration import Calibration
from ehrbert.forecast.forecasts import thresholds_of
from ehrbert.forecast.inference import run_model
from ehrbert.model.modeling_ehrbert import EHRBertForMultiTargetRegression
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.timeline.records import ADULT_AGE, Records

REFUSALS = ("", "no birth date or age", "the record holds a death", "nothing in the history that the model knows")
AGE_MARGIN, CHILD_AGE_MARGIN = 10, 2  # years beyond a target's ages in which it is still forecast


@dataclass
class PersonForecasts:
    """All that the table is made from, in a twentieth of its memory. It has a row for each person with a history."""

    subject_id: np.ndarray  # in rising order
    cutoff: np.ndarray
    age: np.ndarray
    refusal: np.ndarray  # a place in REFUSALS
    mean: np.ndarray  # [people, outputs], like the next; NaN for someone who was refused
    spread: np.ndarray

    @classmethod
    def join(cls, parts: list["PersonForecasts"]) -> "PersonForecasts":
        order = np.argsort(np.concatenate([part.subject_id for part in parts]))
        return cls(*(np.concatenate([getattr(part, f.name) for part in parts])[order] for f in fields(cls)))


@dataclass
class Forecaster:
    """A model, and what it is asked. `dated` is whether the source's times are real dates."""

    model: EHRBertForMultiTargetRegression
    processor: EHRBertProcessor
    dated: bool
    as_of: Any = None
    years: float | None = None
    device_lock: AbstractContextManager = field(default_factory=nullcontext)  # held while the network runs

    @cached_property
    def ahead(self) -> float:
        return float(self.processor.windows["gap_years"] if self.years is None else self.years)

    def __post_init__(self) -> None:
        self.calibration = Calibration.of(self.processor)
        self.covered = self.calibration.covers(self.ahead)

    def __call__(self, records: Records, people: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, int]]:
        computed, unknown = self.forecast_people(records)
        return self.table(computed, people), unknown

    def forecast_people(self, records: Records) -> tuple[PersonForecasts, dict[str, int]]:
        """Also the counts of what the model did not know."""
        processor = self.processor
        windows = records.windows_as_of(self.as_of, self.ahead, dated=self.dated)
        age, death = records.age(windows), records.death[windows.person]
        refusal = np.select([np.isnan(age), death <= (np.inf if self.as_of is None else windows.cutoff)], [1, 2])
        asked = np.flatnonzero(refusal == 0)
        mean, spread = np.full((2, len(windows), len(processor.targets)), np.nan)

        def encode(rows: np.ndarray, part: Records, own: Any) -> tuple[np.ndarray, EncodedWindows]:
            readings = processor.concepts.read(part)
            refusal[asked[rows[np.equal(*own.slices(readings.keys))]]] = 3
            return rows, processor.encode_readings(part, own, readings)

        encoded = EncodedWindows.join((encode(*part) for part in records.histories(windows[asked])), len(asked))
        with self.device_lock:
            logits = run_model(self.model, encoded, np.arange(len(asked)))
        mean[asked], spread[asked] = self.calibration.centre_and_spread(encoded.evidence, logits)
        mean[refusal > 0] = np.nan
        found = PersonForecasts(records.subject_id[windows.person], windows.cutoff, age, refusal, mean, spread)
        return found, processor.unknown.count(records, windows)

    def table(self, computed: PersonForecasts, people: pd.DataFrame) -> pd.DataFrame:
        """One row for each of `people` and each target of the catalogue."""
        processor, covered, entries = self.processor, self.covered, self.processor.catalogue["targets"]
        names, subjects = [entry["name"] for entry in entries], people["subject_id"].to_numpy()
        outputs = np.array([names.index(name) for name in processor.target_names])
        start, stop = (np.searchsorted(computed.subject_id, subjects, side) for side in ("left", "right"))
        row, own = np.flatnonzero(stop > start), start[stop > start]
        age, refusal = computed.age[own], computed.refusal[own]

        def by_person(values: Any) -> np.ndarray:
            column = np.full(len(people), np.nan)
            column[row] = values
            return column

        # Laid out before the distributions are, so that each large column is made once.
        age_note, age_notes, too_far, is_child = _judge_ages(self.calibration, age)
        mean, spread = np.full((2, len(people), len(outputs)), np.nan)
        mean[row], spread[row] = np.where(covered & ~too_far, computed.mean[own], np.nan), computed.spread[own]
        found = self.calibration.distributions(mean, spread)
        for chances in (found.probabilities or {}).values():
            chances[row[is_child]] = np.nan

        def by_target(values: Any) -> np.ndarray:
            if np.array_equal(outputs, np.arange(len(names))):
                return values.ravel()
            column = np.full((len(people), len(names)), np.nan)
            column[:, outputs] = values
            return column.ravel()

        notes = [
            *REFUSALS,
            "no events" + ("" if self.as_of is None else " on or before this date"),
            "too few labels in training for this target",
            "too few labels in training for this horizon",
        ]
        no_events, no_target, no_horizon, first_age_note = range(len(REFUSALS), len(notes) + 1)
        notes += age_notes
        note = np.full((len(people), len(names)), no_events, np.int16)
        note[row] = no_target
        note[np.ix_(row, outputs)] = np.where(covered, first_age_note + age_note, no_horizon)
        note[row[refusal > 0]] = refusal[refusal > 0, None]
        target, days = (
            np.tile(np.arange(len(names)), len(people)),
            by_person(computed.cutoff[own] if self.dated else np.nan),
        )
        columns = {
            "person_id": people["person_id"].array.repeat(len(names)),
            "as_of": days.astype("datetime64[D]").astype("datetime64[s]").repeat(len(names)),
            "age": by_person(age.round(2)).repeat(len(names)),
            "target": pd.Index(names).array.take(target),
            "years": np.full(len(target), self.ahead),
            "forecast": by_target(found.mean),
            "lower": by_target(found.lower),
            "upper": by_target(found.upper),
            "unit": pd.Index([entry["unit"] for entry in entries]).array.take(target),
            "note": pd.Index(notes).array.take(note.ravel()),
        }
        probabilities = found.probabilities or {}
        return pd.DataFrame(
            columns | {name: by_target(probabilities.pop(name)) for name in list(probabilities)}, copy=False
        )


def _judge_ages(calibration: Calibration, age: np.ndarray) -> tuple[np.ndarray, list[str], np.ndarray, np.ndarray]:
    """For each person and output, a place among some notes; those notes; who is too far from an output's ages for
    a forecast, [people, outputs]; and who is too young for thresholds.

    A checkpoint of format 1 does not know each target's ages. It refuses nobody, and only adds a note.
    """
    processor = calibration.processor
    place, notes = np.zeros((len(age), len(processor.targets)), np.int16), [""]
    too_far, is_child = np.zeros(place.shape, bool), np.zeros(len(age), bool)
    for number, entry in enumerate(processor.target_entries):
        own = calibration.targets[number].ages
        low, high = own or processor.ages
        if own:
            youngest = max(low - AGE_MARGIN, min(low - CHILD_AGE_MARGIN, ADULT_AGE))
            too_far[:, number], is_child = (age < youngest) | (age > high + AGE_MARGIN), age < ADULT_AGE
        cases = {
            f"too far outside the ages of training for this target ({low:g} to {high:g})": too_far[:, number],
            f"outside the ages of training ({low:g} to {high:g})": (age < low) | (age > high),
            f"under {ADULT_AGE}, so the adult thresholds do not apply": is_child & bool(thresholds_of(entry)),
        }
        place[:, number] = np.select(list(cases.values()), len(notes) + np.arange(len(cases)))
        notes += cases
    return place, notes, too_far, is_child
