"""Recognise the targets among a source's terms, and settle the scale of values that come without a unit."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from .parsing_ehrbert import InputError
from .rows_ehrbert import Term
from .spelling_ehrbert import UNIT_SPELLINGS, squeeze

Entry = dict[str, Any]  # one target or part of the catalogue
COHORT = 20  # people; fewer could all be unusual
CLUSTER = 10  # values; fewer could all be slips


class Match(NamedTuple):
    target: int  # place in `Targets.entries`
    code: Entry  # the item of the entry's `codes`; empty if it was found by name
    unit: str | None = None  # a unit that is part of the name, as in "Weight (Lbs)"


class Targets:
    """Looks codes and names up in a catalogue."""

    def __init__(self, catalogue: dict[str, Any]) -> None:
        self.entries: list[Entry] = catalogue["targets"] + catalogue["parts"]
        self.places = {entry["name"]: place for place, entry in enumerate(self.entries)}
        self._codes: dict[str, Match] = {}
        self._names: dict[str, int] = {}
        for place, entry in enumerate(self.entries):
            for name in (entry["name"], entry["label"], *entry["names"]):
                self._names.setdefault(squeeze(name), place)
            for code in entry["codes"]:
                match = Match(place, code)
                if "code" in code:
                    self._codes[code["code"].lower()] = self._codes[code["code"].lower().rpartition("/")[2]] = match
                if "concept_id" in code:
                    self._codes[f"omop/{code['concept_id']}"] = match
        self._starts = tuple(self._names)

    def match(self, code: str | None, aliases: tuple[str, ...] = ()) -> Match | None:
        keys = [re.sub(r"//|[:|]", "/", other.lower(), count=1) for other in (code, *aliases) if other]
        found = [self._codes[key] for key in keys if key in self._codes]
        if found:  # All of Us files each reading of a sitting under the plain code too
            return max(found, key=lambda match: "sitting" in match.code)
        if not code:
            return None
        return self._codes.get(f"omop/{code}") or self._by_name(code)

    def _by_name(self, text: str) -> Match | None:
        key = squeeze(text)
        if key in self._names:
            return Match(self._names[key], {}, "%" if text.rstrip(") ]").endswith("%") else None)
        if key.startswith(self._starts):
            for name, place in self._names.items():
                if key.startswith(name) and (unit := _unit_spelt(key[len(name) :], self.entries[place])):
                    return Match(place, {}, unit)
        return None


def _unit_spelt(key: str, entry: Entry) -> str | None:
    spellings = {unit: unit for unit in (entry["unit"], *entry["units"])}
    spellings |= {other: unit for other, unit in UNIT_SPELLINGS.items() if unit in spellings}
    return next((unit for other, unit in spellings.items() if squeeze(other) == key), None)


def conversion(entry: Entry, unit: str | None) -> tuple[float, float] | None:
    """The factor and offset that take `unit` to the target's own."""
    for known, (factor, offset) in {**entry["units"], entry["unit"]: (1, 0)}.items():
        if unit and known.lower() == unit.lower():
            return factor, offset
    return None


class Spread(NamedTuple):
    """The values of one code that have no unit: distinct values, rising, and how often each occurs."""

    values: np.ndarray
    counts: np.ndarray
    people: int

    def median(self, chosen: np.ndarray | slice = slice(None)) -> float:
        total = np.cumsum(self.counts[chosen])
        return float(self.values[chosen][np.searchsorted(total, total[-1] / 2)])


class Scale(NamedTuple):
    """Values are in `unit`, except that those below `cut` are in `unit_below`."""

    unit: str
    cut: float = -math.inf
    unit_below: str | None = None


def settle_scale(entry: Entry, term: Term, usual: str, spread: Spread) -> Scale:
    """The unit of values that state none. It leaves the code's `usual` unit only where that cannot be right."""
    total = spread.counts.sum()
    if not total:
        return Scale(usual)
    others = [unit for unit in (entry["unit"], *entry["scales"]) if unit != usual]

    def within(band: str, unit: str, values: Any) -> Any:
        factor, offset = entry["units"].get(unit, (1, 0))
        return (entry[band][0] <= values * factor + offset) & (values * factor + offset <= entry[band][1])

    def centre(unit: str) -> float:
        factor, offset = entry["units"].get(unit, (1, 0))
        return (sum(entry["typical"]) / 2 - offset) / factor

    def overlap(unit: str, other: str) -> bool:
        """Whether an ordinary value in one would pass in the other, as with kg and lb."""
        return within("range", unit, centre(other)) or within("range", other, centre(unit))

    def near_typical(margin: float) -> bool:
        factor, offset = entry["units"].get(usual, (1, 0))
        return entry["typical"][0] / margin < median * factor + offset < entry["typical"][1] * margin

    def refuse(cause: str) -> InputError:
        return InputError(
            f"{term.table or 'the data'}: the {entry['name']} values of code {term.code} have no unit, and {cause}; "
            f"add a unit column, or state one with --unit {entry['name']}=UNIT"
        )

    median = spread.median()
    possible = [unit for unit in (usual, *others) if within("range", unit, median)]
    typical = [unit for unit in possible if within("typical", unit, median)]
    unrivalled = not typical and near_typical(1.75) and not any(overlap(usual, other) for other in others)
    if usual in typical or possible == [usual] or (usual in possible and unrivalled):
        main = usual
    elif not possible:
        if total < CLUSTER:
            return Scale(usual)  # a few slips, which the range check counts
        raise refuse(f"most are implausible in {' and in '.join((usual, *others))}")
    elif len(typical) == 1 and (usual not in possible or (spread.people >= COHORT and not near_typical(1.35))):
        main = typical[0]
    else:
        raise refuse(f"could be in {' or '.join(dict.fromkeys((usual, *possible)))}")

    scale = Scale(main)
    for other in (unit for unit in (usual, *others) if unit != main):
        if overlap(main, other):  # a mixture can be seen, but not taken apart
            beyond = (spread.values - centre(other)) * (centre(other) - centre(main)) > 0
            count = spread.counts[beyond & within("range", other, spread.values)].sum()
            if count > 0.05 * total and (count >= 2 or spread.people == 1):
                raise refuse(f"seem to be partly in {main} and partly in {other}")
            continue
        foreign = within("range", other, spread.values) & ~within("range", main, spread.values)
        count = spread.counts[foreign].sum()
        if count < 2 or count < 0.02 * total or not within("typical", other, spread.median(foreign)):
            continue
        if count >= CLUSTER and scale.unit_below is None and centre(main) * centre(other) > 0:
            below, above = sorted((main, other), key=centre)
            scale = Scale(above, math.sqrt(centre(main) * centre(other)), below)
        elif count >= 0.2 * total or count >= CLUSTER:
            raise refuse(f"seem to be partly in {main} and partly in {other}")
    return scale
