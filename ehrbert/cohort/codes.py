"""The diagnoses and drugs of a cohort: the commonest, and those that are new after the cut-off."""

from dataclasses import dataclass

import numpy as np

from ehrbert.timeline.arrays import expand, run_starts
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import Windows, timeline_key

KINDS = {"condition": "diagnoses", "other": "diagnoses", "drug": "drugs"}
MOST_OF_A_KIND, FEWEST_HOLDERS = 8, 21
PEOPLE_COUNTED = 20_000  # to find the commonest


@dataclass
class CommonCodes:
    """`items` are places among the records' items, and `held` [windows, items] marks those recorded by each cut-off."""

    items: np.ndarray
    held: np.ndarray

    @classmethod
    def of(cls, records: Records, windows: Windows) -> "CommonCodes":
        kinds = np.array([KINDS.get(kind, "") for *_, kind in records.items])
        people = windows[run_starts(windows.person)]
        holders = np.zeros(len(kinds), int)
        for _, part, _ in records.histories(people[:: len(people) // PEOPLE_COUNTED + 1]):
            holders += np.bincount(part.item[first_records(part, kinds != "")], minlength=len(kinds))
        ranked = sorted(np.flatnonzero(holders >= FEWEST_HOLDERS), key=lambda i: (-holders[i], records.items[i]))
        of_kind = ([item for item in ranked if kinds[item] == kind] for kind in dict.fromkeys(KINDS.values()))
        items = np.array([item for found in of_kind for item in found[:MOST_OF_A_KIND]], int)
        place, held = np.full(len(kinds), -1), np.zeros((len(windows), len(items)), bool)
        place[items] = np.arange(len(items))
        for rows, part, own in records.parts(windows) if len(items) else ():
            events = first_records(part, place >= 0)
            window, row = expand(*own.slices(timeline_key(part.person[events], part.day[events])))
            held[rows[window], place[part.item[events[row]]]] = True
        return cls(items, held)


def first_records(part: Records, items: np.ndarray) -> np.ndarray:
    """The events, in order, at which a person first has one of the marked `items`."""
    events = np.flatnonzero(items[part.item])
    pairs = part.person[events].astype(np.int64) * len(items) + part.item[events]
    return events[np.sort(np.unique(pairs, return_index=True)[1])]


def new_after_cutoff(records: Records, windows: Windows, ends: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """[windows, kinds]: whether one of `kinds` [items, kinds] is first recorded after the cut-off and by `ends`."""
    found = np.zeros((len(windows), kinds.shape[1]), bool)
    for rows, part, own in records.parts(windows):
        events = first_records(part, kinds.sum(axis=1) > 0)
        keys = timeline_key(part.person[events], part.day[events])
        start, stop = (some.slices(keys)[1] for some in (own, Windows(own.person, ends[rows], own.years)))
        so_far = np.cumsum(np.vstack([np.zeros(kinds.shape[1], int), kinds[part.item[events]]]), axis=0)
        found[rows] = so_far[stop] > so_far[start]
    return found
