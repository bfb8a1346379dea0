"""Numbers, units and names as a reader expects them."""

import math
import re
from typing import Any

import pandas as pd

from ehrbert.report.models import MODELS

WITHHELD = "–"
USEFUL_FLOOR = 0.5
WELL_KNOWN = ("sbp", "dbp", "hdl", "ldl", "bmi")  # by their abbreviations
UNITS = {"mm[Hg]": "mmHg", "kg/m2": "kg/m²", "{ratio}": "", "1": ""}


def printable(text: Any) -> str:
    """One line, without the control characters that would break an SVG file or reorder a page."""
    return " ".join("".join(letter if letter.isprintable() else " " for letter in str(text)).split())


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def lower_first(text: str) -> str:
    """For the middle of a sentence. An abbreviation keeps its capitals."""
    return text if text[1:2].isupper() else text[:1].lower() + text[1:]


def rule_text(rule: str, targets: dict[str, dict[str, Any]]) -> str:
    """A condition's rule with labels and units, from the catalogue's entries by name."""

    def comparison(found: re.Match[str]) -> str:
        entry, sign = targets[found[1]], {">=": "≥", "<=": "≤"}.get(found[2], found[2])
        name = entry["short" if found[1] in WELL_KNOWN else "label"]
        return f"{name} {sign} {found[3]} {unit_name(entry['unit'])}".strip()

    return re.sub(r"(\w+) ([<>]=?) (\S+)", comparison, rule)


def model_name(model: str) -> str:
    if model in MODELS:
        return MODELS[model][0]
    return f"{model} (added)" if any(model.lower() == title.lower() for title, _ in MODELS.values()) else model


def unit_name(unit: str) -> str:
    """UCUM's braces hold a remark, as in `{score}`."""
    return UNITS.get(unit, re.sub(r"^\{([^{}]*)\}$", r"\1", unit))


def with_unit(entry: dict[str, Any]) -> str:
    return ", ".join(filter(None, (entry["label"], unit_name(entry["unit"]))))


def count(rounded: float) -> str:
    """From `Disclosure.count`, like the next two."""
    return f"{rounded:,.0f}" if rounded >= 0 else f"<{-rounded:,.0f}"


def about(rounded: float, step: int) -> str:
    return f"fewer than {step:,}" if rounded < 0 else f"{'about ' if step > 1 and rounded else ''}{rounded:,.0f}"


def count_and_share(rounded: float, share: float) -> str:
    return count(rounded) + ("" if pd.isna(share) or not rounded else f" ({exact_percent(share)})")


def percent(share: float, floor: float = math.nan) -> str:
    """`floor` stands in for a share that is withheld because it is nearly the whole."""
    if pd.isna(share):
        return f">{floor:.0%}" if floor >= USEFUL_FLOOR else WITHHELD
    return "<1%" if share < 0.005 else ">99%" if share >= 0.995 else f"{share:.0%}"


def exact_percent(share: float, floor: float = math.nan) -> str:
    """For a `rounded_share`, which is 0 or 1 only if it truly is."""
    return f"{share:.0%}" if share in (0, 1) else percent(share, floor)


def decimals(size: float, digits: int = 3) -> int:
    """The decimal places that give a number of this size so many digits."""
    return min(max(digits - 1 - math.floor(math.log10(abs(size))), 0), 8) if size and math.isfinite(size) else 2


def number(value: float, places: int, *, signed: bool = False) -> str:
    if pd.isna(value):
        return WITHHELD
    value = round(float(value), places) + 0.0
    return format(value, f"{'+' if signed and value else ''},.{places}f").replace("-", "−")


def interval(value: float, low: float, high: float, places: int, *, signed: bool = False) -> str:
    texts = [number(each, places, signed=signed) for each in (value, low, high)]
    return texts[0] if WITHHELD in texts else "{} ({} to {})".format(*texts)


def margin(value: float, half: float, places: int, *, signed: bool = False) -> str:
    return interval(value, value - half, value + half, places, signed=signed)


def mean_sd(mean: float, sd: float) -> str:
    places = decimals(sd, 2) if sd < 1 else 1
    return WITHHELD if pd.isna(mean) else f"{number(mean, places)} ({number(sd, places)})"


def years(value: float) -> str:
    return f"{value:g} year{'' if value == 1 else 's'}"


def listing(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def threshold_name(high: bool, value: float) -> str:
    return f"{'≥' if high else '<'} {value:g}"
