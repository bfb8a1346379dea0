"""Hashes by which a person can be recognised in another export. They are never stored."""

import zlib

import numpy as np
import pandas as pd

from ehrbert.cohort.selection import Cohort
from ehrbert.timeline.arrays import first_of_run, run_starts
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import YEAR

READINGS_IN_A_KEY, ENOUGH_READINGS = 5, 3  # with fewer, age and sex help to tell people apart


def person_keys(cohort: Cohort, *, dated: bool) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each kind of key, the people who have one, and their keys.

    An id comes with sex and birth, since many sites number people from 1. The first and the last readings come with
    the months between them, which new ids and shifted dates leave as they are.
    """
    records = cohort.records
    first_day, sex = records.span()[0], pd.util.hash_array(records.sex.astype(object))
    year = np.nan_to_num(records.birth if dated else first_day) // YEAR
    keys = {"id": (np.flatnonzero(~np.isnan(first_day)), mixed(records.subject_id, sex, year)[~np.isnan(first_day)])}
    parts = [_reading_keys(cohort, part) for part in records.split()]
    for number, name in enumerate(("first", "last")):
        found = np.concatenate([part[number] for part in parts])
        _, index, holders = np.unique(found, return_index=True, return_counts=True)
        people = index[(holders <= 2) & (found[index] != 0)]  # a key that several have would match strangers too
        keys[name] = people, found[people]
    return keys


def _reading_keys(cohort: Cohort, part: Records) -> list[np.ndarray]:
    """The keys of each person's first and last target readings; 0 for someone with none."""
    events, target = cohort.labeller.readings(part)
    codes = np.array([zlib.crc32(entry["code"].encode()) for entry in cohort.targets])[target]
    few, found = np.bincount(part.person[events], minlength=len(part)) < ENOUGH_READINGS, []
    for order in (slice(None), slice(None, None, -1)):
        rows = events[order]
        person, day = part.person[rows], part.day[rows]
        start = first_of_run(run_starts(person))
        about = mixed(
            pd.util.hash_array(part.sex.astype(object))[person], np.nan_to_num(day - part.birth[person]) // YEAR
        )
        months, value = np.round((day - day[start]) / (YEAR / 12)), np.round(part.value[rows].astype(float), 1) * 10
        pieces = mixed(codes[order], months, np.round(value), about * few[person])
        near, keys = np.arange(len(rows)) - start < READINGS_IN_A_KEY, np.zeros(len(part), np.uint64)
        np.add.at(keys, person[near], pieces[near])
        found.append(keys)
    return found


def mixed(*columns: np.ndarray) -> np.ndarray:
    """One hash of several columns of whole numbers."""
    key = np.ones(len(columns[0]), np.uint64)
    for column in columns:
        key = pd.util.hash_array(pd.util.hash_array(key) + column.astype(np.int64).view(np.uint64))
    return key
