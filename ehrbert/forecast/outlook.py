"""What may be said of each person at each horizon, with a note wherever there is no honest forecast."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.forecast.calibration import Calibration
from ehrbert.forecast.forecaster import REFUSALS, Forecaster, PersonForecasts
from ehrbert.forecast.forecasts import thresholds_of
from ehrbert.forecast.joint import JointForecast
from ehrbert.timeline.records import ADULT_AGE

AGE_MARGIN, CHILD_AGE_MARGIN = 10, 2  # years beyond a target's ages in which it is still forecast
UNDER_AGE = f"under {ADULT_AGE}, so the adult thresholds do not apply"


@dataclass
class Outlook:
    """A row for each person and horizon. The tables that users get are made from it."""

    joint: JointForecast
    person_id: Any
    as_of: np.ndarray
    age: np.ndarray
    years: np.ndarray
    mean: np.ndarray  # [rows, outputs], like the next; NaN without a forecast
    spread: np.ndarray
    outputs: np.ndarray  # their places among the catalogue's targets
    last: np.ndarray  # [rows, the catalogue's targets], like the next two
    years_since_last: np.ndarray
    note: np.ndarray  # a place in `notes`
    notes: list[str]
    is_child: np.ndarray

    @classmethod
    def of(cls, forecaster: Forecaster, computed: PersonForecasts, people: pd.DataFrame) -> "Outlook":
        """For `people`, in their order. A column `is_unknown` marks those whom the source lacks."""
        processor, times = forecaster.processor, len(forecaster.horizons)
        names, subjects = [e["name"] for e in processor.catalogue["targets"]], people["subject_id"].to_numpy()
        outputs = np.array([names.index(name) for name in processor.target_names])
        start, stop = (np.searchsorted(computed.subject_id, subjects.repeat(times), side) for side in ("left", "right"))
        row, own = np.flatnonzero(stop > start), start[stop > start]
        age, refusal, horizon = computed.age[own], computed.refusal[own], row % times

        def by_row(values: np.ndarray) -> np.ndarray:
            whole = np.full((len(start), *values.shape[1:]), np.nan)
            whole[row] = values
            return whole

        age_note, age_notes, too_far, is_child = _judge_ages(forecaster.calibration, age)
        notes = [
            *REFUSALS,
            "not in the source",
            "no events" + ("" if forecaster.as_of is None else " on or before this date"),
            "too few labels in training for this target",
            "too few labels in training for this horizon",
        ]
        unknown, no_events, no_target, no_horizon, first_age_note = range(len(REFUSALS), len(notes) + 1)
        note, covered = np.full((len(start), len(names)), no_events, np.int16), forecaster.covered[horizon]
        note[row] = no_target
        note[np.ix_(row, outputs)] = np.where(covered, first_age_note + age_note, no_horizon)
        note[row[refusal > 0]] = refusal[refusal > 0, None]
        if "is_unknown" in people:
            note[people["is_unknown"].to_numpy().repeat(times)] = unknown
        days = by_row(computed.cutoff[own]) if forecaster.dated else np.full(len(start), np.nan)
        return cls(
            joint=forecaster.joint,
            person_id=people["person_id"].array.repeat(times),
            as_of=days.astype("datetime64[D]").astype("datetime64[s]"),
            age=by_row(age),
            years=np.tile(forecaster.horizons, len(people)),
            mean=by_row(np.where(covered & ~too_far, computed.mean[own, horizon], np.nan)),
            spread=by_row(computed.spread[own, horizon]),
            outputs=outputs,
            last=by_row(computed.last[own]),
            years_since_last=by_row(computed.years_since_last[own]),
            note=note,
            notes=notes + age_notes,
            is_child=by_row(is_child) == 1,
        )

    def who(self, times: int) -> dict[str, Any]:
        """The first columns of a table that has so many rows for each of these."""
        columns = {"person_id": self.person_id, "as_of": self.as_of, "age": self.age.round(2)}
        return {name: column.repeat(times) for name, column in columns.items()}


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
            UNDER_AGE: is_child & bool(thresholds_of(entry)),
        }
        place[:, number] = np.select(list(cases.values()), len(notes) + np.arange(len(cases)))
        notes += cases
    return place, notes, too_far, is_child
