"""Recognise the targets among a source's terms, and say which unit a value without one can only be in."""

import math
import re
from typing import Any, NamedTuple

from ehrbert.events.spelling import UNIT_SPELLINGS, squeeze

Entry = dict[str, Any]  # one target or part of the catalogue
EVERY_MEASUREMENT = "*"


class Match(NamedTuple):
    target: int  # place in `Targets.entries`
    code: Entry  # the item of the entry's `codes`; empty if it was found by name
    unit: str | None = None  # a unit that is part of the name, as in "Weight (Lbs)"


class Targets:
    """Looks codes and names up in a catalogue."""

    def __init__(self, catalogue: dict[str, Any]) -> None:
        self.entries: list[Entry] = catalogue["targets"] + catalogue["parts"]
        self.places = {entry["name"]: place for place, entry in enumerate(self.entries)}
        self._missing: dict[str, list[float]] = catalogue.get("missing", {})
        self._codes: dict[str, Match] = {}
        self._names: dict[str, int] = {}
        for place, entry in enumerate(self.entries):
            for name in (entry["name"], entry["label"], *entry["names"]):
                self._names.setdefault(squeeze(name), place)
            for code in entry["codes"]:
                match = Match(place, code)
                if "code" in code:
                    bare = code["code"].lower().rpartition("/")[2]
                    self._codes[bare] = Match(place, {}) if bare == entry["name"] else match  # any weight, not PPI's
                    self._codes[code["code"].lower()] = match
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

    def missing_codes(self, target: int, *, in_own_unit: bool) -> list[float]:
        """The user's codes, and for values in a target's own unit or in none, the conventional ones."""
        entry: Entry = self.entries[target] if target >= 0 else {"name": ""}
        conventional = entry.get("missing", []) if in_own_unit else []
        return [*self._missing.get(EVERY_MEASUREMENT, []), *self._missing.get(entry["name"], []), *conventional]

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
        if unit and known.lower() in (unit.lower(), re.sub(r"\{.*\}", "", unit.lower())):
            return factor, offset
    return None


class Span(NamedTuple):
    """Values from `low` to `high` are in `unit`. None means that they could be in several."""

    low: float
    high: float
    unit: str | None


def spans_without_unit(entry: Entry, code_unit: str | None = None) -> list[Span]:
    """How to read a value that states no unit: by the first span that holds it, whatever any other row says.

    `code_unit` is one that the code implies, as LOINC's codes in moles do.
    """

    def band(name: str, unit: str) -> tuple[float, float]:
        factor, offset = entry["units"].get(unit, (1, 0))
        return (entry[name][0] - offset) / factor, (entry[name][1] - offset) / factor

    def passes_in(unit: str, other: str) -> bool:
        """Whether an ordinary value in `unit` is a plausible one in `other`, as with kg and lb."""
        (low, high), (least, most) = band("typical", unit), band("range", other)
        return least <= (math.sqrt(low * high) if low > 0 else (low + high) / 2) <= most

    own, implied = entry["unit"], [Span(*band("range", code_unit), code_unit)] if code_unit else []
    scales = [unit for unit in entry["scales"] if conversion(entry, unit) != (1, 0)]
    if any(passes_in(own, unit) or passes_in(unit, own) for unit in scales):
        return [*implied, Span(-math.inf, math.inf, None)]
    doubtful, clear = [], []
    for unit in scales:
        (low, high), (usual_low, usual_high) = band("range", unit), band("typical", unit)
        rivals = [band("typical", other) for other in entry["units"] if entry["units"][other] != entry["units"][unit]]
        if any(start <= usual_high and usual_low <= end for start, end in rivals):  # as with mmol/L and g/L of HDL
            continue
        low = max([low, *(end for _, end in rivals if end < usual_low)])
        high = min([high, *(start for start, _ in rivals if start > usual_high)])
        clear.append(Span(low, high, unit))
        doubtful.append(Span(max(low, entry["range"][0]), min(high, entry["typical"][0] / 2), None))  # glucose 25
    unclear = [Span(*band("range", unit), None) for unit in scales]
    return [*implied, *doubtful, Span(*band("range", own), own), *clear, *unclear]
