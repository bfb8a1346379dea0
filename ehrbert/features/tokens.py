"""Records to token sequences: `[CLS] visit [SEP] visit [END]`."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ehrbert.events.spelling import ANSWERED, NO, spell_unit
from ehrbert.features.icd import icd_prefixes
from ehrbert.timeline.arrays import expand, first_of_run, means_by_key, run_starts
from ehrbert.timeline.records import DEMOGRAPHICS, Records
from ehrbert.timeline.windows import YEAR, Windows, timeline_key

SPECIAL_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "eos_token": "[END]",
    "mask_token": "[MASK]",
}
PAD, UNK, CLS, SEP, END, MASK = range(len(SPECIAL_TOKENS))
FIRST_CODE = len(SPECIAL_TOKENS)
CODED_INPUTS = ("conditions", "drugs", "procedures", "observations")
INPUT_OF_KIND = {name.removesuffix("s"): name for name in (*CODED_INPUTS, "measurements")} | {"other": "conditions"}
TOKEN_INPUTS = ("input_ids", "attention_mask", "age_ids", "visit_ids", "values", "times")  # each [people, tokens]
STAY_DAYS = 30  # a stay, or a run of consecutive days, gives each code once in this many days
STAY_TOKENS = 64  # and, targets aside, at most this many tokens, where each token is a position
VISIT_COST = 20  # tokens that take as long to embed as a visit takes to pass through the layers
VALUE_LIMIT = 6.0  # standard deviations


def measurement_name(code: str, unit: str) -> str:
    """Units never share a token."""
    return f"{code} ({unit})" if unit else code


def code_digest(code: str) -> str:
    """How a checkpoint of format 1 lists a rare member of a group. It can be reversed, so none is written now."""
    return "#" + hashlib.blake2b(code.encode(), digest_size=6).hexdigest()


def decile_tokens(name: str, edges: list[float]) -> list[str]:
    """`name 30` is a value between the third and the fourth decile. Deciles that tie share the token of the highest."""
    return [f"{name} {10 * decile}" for decile in range(len(edges) + 1)]


def tokens_of(measurement: dict[str, Any]) -> list[str]:
    """One for each decile, or one in all for a model that reads the value as a number alone."""
    name = measurement_name(measurement["code"], measurement["unit"])
    return [measurement["token"]] if "token" in measurement else decile_tokens(name, measurement["edges"])


@dataclass
class Readings:
    """One row for each person, day and concept. Concepts number the measurements first, then the codes."""

    person: np.ndarray
    day: np.ndarray
    concept: np.ndarray
    value: np.ndarray  # the day's mean, in the recorded unit; 0 for a code
    visit: np.ndarray

    def __getitem__(self, rows: Any) -> "Readings":
        if getattr(rows, "dtype", None) == np.bool_:
            rows = np.flatnonzero(rows)  # once, and not for each column
        return Readings(self.person[rows], self.day[rows], self.concept[rows], self.value[rows], self.visit[rows])

    @cached_property
    def keys(self) -> np.ndarray:
        return timeline_key(self.person, self.day)


class Concepts:
    """Lookup tables over a processor's `measurements` and `codes`."""

    def __init__(self, measurements: list[dict[str, Any]], codes: list[dict[str, Any]], vocab: dict[str, int]) -> None:
        self.names = [measurement_name(m["code"], m["unit"]) for m in measurements] + [c["token"] for c in codes]
        self.num_measurements = len(measurements)
        self.index: dict[tuple[str, str | None], list[int]] = {}
        self.mean, self.std = np.zeros(len(self.names)), np.ones(len(self.names))
        self.is_target = np.zeros(len(self.names), dtype=bool)
        self.jump = np.full(len(self.names), np.inf)
        self.edges = np.full((len(self.names), 9), np.inf, dtype=np.float32)
        self.tokens = np.zeros((len(self.names), 10), dtype=np.int32)
        self._lookup: tuple[Any, np.ndarray, np.ndarray] = (None, np.empty(0), np.empty(0))
        for number, entry in enumerate(measurements):
            for code in (entry["code"], *entry["aliases"]):
                self.index[code, entry["unit"]] = [number]
                self.index.setdefault((code, spell_unit(entry["unit"]) or ""), [number])  # if it is spelt otherwise now
            self.mean[number], self.std[number], self.is_target[number] = entry["mean"], entry["std"], entry["target"]
            self.jump[number] = entry.get("jump", np.inf)
            tokens = [vocab[token] for token in tokens_of(entry)]
            self.edges[number, : len(tokens) - 1] = entry["edges"][: len(tokens) - 1]
            self.tokens[number, : len(tokens)] = tokens
        self.icd = {entry["icd"]: [number] for number, entry in enumerate(codes, len(measurements)) if "icd" in entry}
        for number, entry in enumerate(codes, len(measurements)):
            self.tokens[number] = vocab[entry["token"]]
            for code in entry["members"]:
                self.index.setdefault((code, None), []).append(number)

    def of_items(self, records: Records) -> list[list[int]]:
        """The concepts of each item: none if it is unknown, several for a combination drug."""
        return [self._of_item(*item) for item in records.items]

    def _of_item(self, code: str, unit: str, kind: str) -> list[int]:
        if kind == "measurement":
            return self.index.get((code, unit), [])
        if found := self.index.get((code, None)) or self.index.get((code_digest(code), None)):
            return found
        question, _, answer = code.partition(ANSWERED)
        if kind == "observation" and answer and answer not in NO:  # a model of format 1 knows only the question
            return self.index.get((question, None), [])
        prefixes = icd_prefixes(code, INPUT_OF_KIND.get(kind, "")) if self.icd else []
        return next((self.icd[prefix] for prefix in prefixes if prefix in self.icd), [])

    def lookup(self, records: Records) -> tuple[np.ndarray, np.ndarray]:
        """`of_items` end to end, and each item's bounds there. It is kept, since the parts of a source share items."""
        items, concepts, bounds = self._lookup
        if items is not records.items:
            found = self.of_items(records)
            concepts = np.array([number for numbers in found for number in numbers], dtype=np.int32)
            bounds = np.cumsum([0, *map(len, found)])
            self._lookup = records.items, concepts, bounds
        return concepts, bounds

    def read(self, records: Records) -> Readings:
        concepts, bounds = self.lookup(records)
        event, index = expand(bounds[:-1].take(records.item), bounds[1:].take(records.item))
        concept = concepts[index]
        value = np.where(concept < self.num_measurements, records.value[event], 0)
        key = np.cumsum(run_starts(records.person, records.day))[event] * len(self.names) + concept
        known = np.flatnonzero(~np.isnan(value))
        first, means = means_by_key(key[known], value[known])
        first = known[first]
        event, visit = event[first], np.cumsum(records.starts_visit, dtype=np.int32)
        return Readings(
            records.person[event],
            records.day[event],
            concept[first].astype(np.int64),
            means.astype(np.float32),
            visit[event],
        )

    def standardise(self, readings: Readings) -> np.ndarray:
        scores = (readings.value - self.mean[readings.concept]) / self.std[readings.concept]
        return scores.clip(-VALUE_LIMIT, VALUE_LIMIT)


def thin_stays(readings: Readings, is_target: np.ndarray, most: float) -> np.ndarray:
    """The readings that become tokens. Each choice looks only backwards, so later events never change it."""
    apart = np.diff(readings.day, prepend=readings.day[:1]) > 1
    starts = run_starts(readings.person) | (run_starts(readings.visit) & apart)
    block = np.cumsum(starts | run_starts((readings.day - readings.day[first_of_run(starts)]) // STAY_DAYS))
    key = block * len(is_target) + readings.concept
    order = np.argsort(key, kind="stable")
    is_first = np.empty(len(key), dtype=bool)
    is_first[order] = run_starts(key[order])
    rows = np.flatnonzero(is_first)
    place = np.arange(len(rows)) - first_of_run(run_starts(block[rows]))
    return rows[(place < most) | is_target[readings.concept[rows]]]


@dataclass
class Sequences:
    """The tokens of many people in one stream, each visit led by [SEP]. A window is a slice of it."""

    token: np.ndarray  # [stream], like the next two. It ends in padding, so that any row of a batch lies inside it
    value: np.ndarray
    day: np.ndarray  # a [SEP] closes the visit before it, and takes that visit's day
    start: np.ndarray  # [windows], like the rest
    stop: np.ndarray
    cutoff: np.ndarray
    birth: np.ndarray

    @classmethod
    def from_readings(
        cls,
        readings: Readings,
        concepts: Concepts,
        birth: np.ndarray,
        windows: Windows,
        max_tokens: int,
        stay_tokens: float = STAY_TOKENS,
    ) -> "Sequences":
        readings = readings[thin_stays(readings, concepts.is_target, stay_tokens)]
        measured = np.flatnonzero(readings.concept < concepts.num_measurements)
        values, concept = readings.value[measured], readings.concept[measured]
        decile = np.zeros(len(readings.day), dtype=np.int8)
        decile[measured] = sum((values >= edges.take(concept)).view(np.int8) for edges in concepts.edges.T)
        starts = run_starts(readings.visit)
        place = np.arange(len(starts)) + np.cumsum(starts)
        separators = place[starts] - 1
        size = len(place) + len(separators)

        def stream(column: np.ndarray, dtype: type) -> np.ndarray:
            filled: np.ndarray = np.zeros(size + max_tokens + 1, dtype)
            filled[place] = column
            return filled

        token = stream(concepts.tokens.take(readings.concept * concepts.tokens.shape[1] + decile), np.int32)
        value, day = stream(concepts.standardise(readings), np.float32), stream(readings.day, np.int32)
        token[separators], day[separators] = SEP, day[separators - 1]

        first, stop = (np.append(0, place + 1)[edge] for edge in windows.slices(readings.keys))
        earliest = np.maximum(first, stop - (max_tokens - 1))
        start = np.minimum(np.append(separators, size)[np.searchsorted(separators, earliest)], stop)
        return cls(token, value, day, start, stop, windows.cutoff, birth[windows.person])

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.maximum(self.stop - self.start, 1) + 1

    @cached_property
    def visit_costs(self) -> np.ndarray:
        """What each window costs a model of visits, in tokens. Batches of like cost hold little padding."""
        separators = np.flatnonzero(self.token == SEP)
        return self.lengths + VISIT_COST * np.diff(np.searchsorted(separators, [self.start, self.stop]), axis=0)[0]

    def batch(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        start, lengths, cutoff = self.start[rows], self.lengths[rows], self.cutoff[rows, None].astype(np.int32)
        places = np.arange(lengths.max())
        token, value, day = (sliding_window_view(s, len(places))[start] for s in (self.token, self.value, self.day))
        outside = places >= lengths[:, None] - 1
        outside[:, 0] = True  # [CLS] stands in for the first [SEP]
        for column, filler in ((token, PAD), (value, 0), (day, cutoff)):
            np.copyto(column, filler, where=outside)
        token[:, 0], token[np.arange(len(rows)), lengths - 1] = CLS, END
        closes = token == SEP
        quarters = np.fmax((day - self.birth[rows, None]) * 4 / YEAR, 0)  # 0 for an unknown age too
        return {
            "input_ids": token.astype(np.int64),
            "attention_mask": (token != PAD).astype(np.int64),
            "age_ids": np.rint(quarters).astype(np.int64),
            "visit_ids": np.cumsum(closes, axis=1) - closes,
            "values": value,
            "times": (cutoff - day).astype(np.float32) / np.float32(YEAR),
        }


def category_ids(categories: Mapping[str, Sequence[str]], records: Records, windows: Windows) -> dict[str, np.ndarray]:
    """Each window's sex, race and ethnicity, numbered from 1 among the known `categories`; 0 for any other."""
    ids = {name: np.zeros(len(windows), dtype=np.int64) for name in DEMOGRAPHICS}
    for name in DEMOGRAPHICS:
        answers = records.demographic(name, windows)
        for number, category in enumerate(categories[name], 1):
            ids[name][answers == category] = number
    return ids
