"""Rows while they are being cleaned, and the count of what becomes of each."""

from typing import NamedTuple

import numpy as np

from ehrbert.events.parsing import FIRST_TIME, SECONDS_A_DAY
from ehrbert.events.plan import Plan
from ehrbert.events.rows import ABSENT

OUT_OF_RANGE = "outside the plausible range"
MISSING_CODE = "code for a missing value"
UNCLEAR_UNIT = "no unit, and it could be in several"
UNCLEAR_FEET = "feet that could be a decimal, or feet and inches"
HEIGHT_SLIP = "far from the person's other heights"
CONTRADICTS = "contradicts an earlier row"
NOT_ONE_PERSON = "the rows of this id disagree on the birth"
SECOND_SEX = "a second sex for this id"
TWO_PEOPLE = "the rows of this id differ in both sex and birth"
REASONS = (
    "empty row",
    "no person id",
    "person is not in the table of people",
    "no usable date or age",
    "no numeric value",
    "sentinel value",
    MISSING_CODE,
    ABSENT,
    UNCLEAR_UNIT,
    UNCLEAR_FEET,
    OUT_OF_RANGE,
    HEIGHT_SLIP,
    "dated before birth",
    "dated over 125 years after birth",
    "dated far in the future",
    "dated over 60 days after death",
    "its age contradicts the later rows",
    "duplicate",
    CONTRADICTS,
    NOT_ONE_PERSON,
    SECOND_SEX,
    TWO_PEOPLE,
    "repeat reading of one sitting",
)


class Events(NamedTuple):
    """Columns of equal length. `person` numbers the subjects from 0, in the order of their ids."""

    person: np.ndarray
    time: np.ndarray
    term: np.ndarray
    value: np.ndarray
    visit: np.ndarray

    def take(self, index: np.ndarray) -> "Events":
        return Events(*(column.take(index) for column in self))

    def days(self, index: np.ndarray) -> np.ndarray:
        """A key for person and day, which rises along sorted events."""
        return self.person[index] << 20 | (self.time[index] - FIRST_TIME) // SECONDS_A_DAY


def outcomes(plan: Plan) -> list[str]:
    """The names of the columns of the counts that `clean` returns. The first is "kept"."""
    return list(dict.fromkeys([*plan.problems, *REASONS]))


class Tally:
    """Notes the first reason for which each row is dropped, and counts rows as they leave."""

    def __init__(self, plan: Plan, size: int) -> None:
        self.names = outcomes(plan)
        self.counts = np.zeros((len(plan.rules), len(self.names)), np.int64)
        self.outcome = np.zeros(size, np.int8)

    def left(self, chosen: np.ndarray) -> np.ndarray:
        """The places of the rows, given as a mask or as places, that are not dropped yet."""
        index = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return index[self.outcome[index] == 0]

    def drop(self, chosen: np.ndarray, reason: str) -> None:
        self.outcome[self.left(chosen)] = self.names.index(reason)

    def sweep(self, term: np.ndarray) -> np.ndarray:
        """Count the dropped rows, and return the places of the others."""
        gone, kept = np.flatnonzero(self.outcome), np.flatnonzero(self.outcome == 0)
        np.add.at(self.counts, (term[gone], self.outcome[gone]), 1)
        self.outcome = np.zeros(len(kept), np.int8)
        return kept
