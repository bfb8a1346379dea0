"""The catalogue of targets: their codes, units, plausible ranges and guideline bands, and the conditions."""

import json
import math
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ehrbert.errors import EHRBertError
from ehrbert.events.conditions import conditions_of
from ehrbert.events.spelling import spell_unit
from ehrbert.events.targets import EVERY_MEASUREMENT

DEFAULT_FILE = Path(__file__).with_name("targets.toml")


@dataclass(frozen=True)
class Catalogue:
    """`targets` are forecast. `parts` (height, weight) are cleaned the same way, but only serve to derive a target.

    `missing` holds the user's codes for a missing value: by an entry's name, and under "*" for every measurement.
    `conditions` are rules over the targets. They play no part in cleaning, nor in whether two catalogues are equal.
    """

    targets: list[dict[str, Any]]
    parts: list[dict[str, Any]]
    missing: dict[str, list[float]] = field(default_factory=dict)
    conditions: list[dict[str, str]] = field(default_factory=list, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def with_missing(self, codes: Mapping[str, list[float]]) -> "Catalogue":
        """This catalogue with more codes for a missing value."""
        names = [entry["name"] for entry in self.targets + self.parts]
        if unknown := codes.keys() - {*names, EVERY_MEASUREMENT}:
            raise EHRBertError(f"--missing {min(unknown)}: is not a target; the targets are {', '.join(names)}")
        both = {name: sorted({*self.missing.get(name, ()), *codes.get(name, ())}) for name in {*self.missing, *codes}}
        return replace(self, missing=dict(sorted(both.items())))

    @classmethod
    def from_dict(cls, content: dict[str, Any], *, name: str = "target catalogue") -> "Catalogue":
        """Check the entries and fill in what they leave out."""
        groups = {group: content.get(group, []) for group in ("targets", "parts")}
        if unknown := sorted(set(content) - {*groups, "missing", "conditions"}):
            raise EHRBertError(f"{name}: unknown key {unknown[0]!r}; each target goes under [[targets]]")
        if not groups["targets"] or not all(_list_of(_is(dict))(entries) for entries in groups.values()):
            raise EHRBertError(f"{name}: needs at least one [[targets]] entry")
        missing = content.get("missing", {})
        if not isinstance(missing, dict) or not all(map(_list_of(_number), missing.values())):
            raise EHRBertError(f"{name}: missing goes under a [[targets]] entry, as a list of numbers")
        targets, parts = ([_complete(entry, name) for entry in entries] for entries in groups.values())
        catalogue = cls(targets, parts).with_missing(missing)
        entries = catalogue.targets + catalogue.parts
        for key in ("name", "code"):
            values = [entry[key] for entry in entries]
            if repeated := [value for value in values if values.count(value) > 1]:
                raise EHRBertError(f"{name}: two entries have the {key} {repeated[0]!r}")
        for entry in entries:
            if entry["derive"] and not set(entry["derive"]["parts"]) <= {other["name"] for other in entries}:
                raise EHRBertError(f"{name}: {entry['name']} is derived from a part that is not in the catalogue")
        conditions = content["conditions"] if "conditions" in content else _default_conditions(targets)
        return replace(catalogue, conditions=_checked_conditions(conditions, targets, name))


def _checked_conditions(entries: Any, targets: list[dict[str, Any]], file: str) -> list[dict[str, str]]:
    if not _list_of(_is(dict))(entries):
        raise EHRBertError(f"{file}: each condition goes under [[conditions]]")
    try:
        conditions = conditions_of({"targets": targets, "conditions": entries})
    except EHRBertError as error:
        raise EHRBertError(f"{file}: {error}") from None
    if len(conditions) < len(entries):
        raise EHRBertError(f"{file}: two conditions have the same name")
    return [condition.to_dict() for condition in conditions]


def _default_conditions(targets: list[dict[str, Any]]) -> list[dict[str, str]]:
    """As far as these are the default targets. In another unit, a rule's numbers would be wrong."""
    default = load_catalogue().to_dict()
    units = {entry["name"]: entry["unit"] for entry in default["targets"]}
    same = [entry["name"] for entry in targets if units.get(entry["name"]) == entry["unit"]]
    return [own.to_dict() for condition in conditions_of(default) if (own := condition.over(same)).clauses]


def load_catalogue(path: Path | None = None) -> Catalogue:
    """The default catalogue, or a user's own file. With `include_default = true`, its entries join the default ones."""
    path = Path(path or DEFAULT_FILE)
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise EHRBertError(f"{path}: is not a readable TOML catalogue of targets ({error})") from None
    except RecursionError:
        raise EHRBertError(f"{path}: is nested too deeply to be a catalogue of targets") from None
    if content.pop("include_default", False):
        default, conditions = load_catalogue().to_dict(), content.pop("conditions", [])
        own = Catalogue.from_dict(content, name=str(path)).to_dict() if content else default
        names = {entry["name"] for entry in own["targets"] + own["parts"]}
        content = own | {
            group: [entry for entry in default[group] if entry["name"] not in names] + own[group]
            for group in ("targets", "parts")
        }
        added = _checked_conditions(conditions, content["targets"], str(path))
        content["conditions"] = list({e["name"]: e for e in _default_conditions(content["targets"]) + added}.values())
    return Catalogue.from_dict(content, name=str(path))


Check = Callable[[Any], bool]


def _is(kind: type) -> Check:
    return lambda value: isinstance(value, kind)


def _list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _record(checks: dict[str, Check], *needed: str) -> Check:
    return lambda value: (
        isinstance(value, dict)
        and set(needed) <= set(value) <= set(checks)
        and all(checks[key](item) for key, item in value.items())
    )


def _text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _interval(value: Any) -> bool:
    return _list_of(_number)(value) and len(value) == 2 and value[0] < value[1]


def _conversion(value: Any) -> bool:
    pair = value if isinstance(value, list) else [value, 0]
    return _list_of(_number)(pair) and len(pair) == 2 and pair[0] > 0


def _pattern(value: Any) -> bool:
    try:
        return bool(re.compile(value))
    except (re.error, TypeError, RecursionError, OverflowError):
        return False


_code = _record(
    {
        "code": _text,
        "concept_id": _is(int),
        "unit": _text,
        "needs_unit": _is(bool),
        "sitting": lambda value: value in ("mean", "single"),
    }
)
_derivation = _record(
    {
        "formula": lambda value: value in ("difference", "bmi"),
        "parts": lambda value: _list_of(_text)(value) and len(value) == 2,
    },
    "formula",
    "parts",
)
KEYS: dict[str, tuple[Check, str]] = {
    "name": (lambda value: _text(value) and bool(re.fullmatch(r"[A-Za-z]\w*", value)), "letters, digits and _"),
    "label": (_text, "text"),
    "short": (_text, "text"),
    "code": (_text, 'text such as "LOINC/2160-0"'),
    "unit": (lambda value: _text(value) and bool(spell_unit(value)), 'a unit such as "mg/dL"'),
    "range": (_interval, "[low, high]"),
    "typical": (_interval, "[low, high]"),
    "units": (lambda value: _is(dict)(value) and all(map(_conversion, value.values())), "{ unit = factor }"),
    "scales": (_list_of(_text), "a list of units"),
    "missing": (_list_of(_number), "a list of numbers"),
    "names": (_list_of(_text), "a list of names"),
    "resembles": (_pattern, "a regular expression"),
    "high_thresholds": (_list_of(_number), "a list of numbers"),
    "low_thresholds": (_list_of(_number), "a list of numbers"),
    "bands": (_list_of(_record({"name": _text, "from": _number}, "name", "from")), "a list of { name, from }"),
    "derive": (lambda value: value is None or _derivation(value), '{ formula = "difference" or "bmi", parts }'),
    "codes": (_list_of(lambda value: _text(value) or _code(value)), "a list of codes or of { code, concept_id, unit }"),
}


def _complete(given: dict[str, Any], file: str) -> dict[str, Any]:
    where = f"{file}: target {given.get('name', 'without a name')}"
    for key, value in given.items():
        if key not in KEYS:
            raise EHRBertError(f"{where}: unknown key {key!r}; the keys are {', '.join(KEYS)}")
        if not KEYS[key][0](value):
            raise EHRBertError(f"{where}: {key} must be {KEYS[key][1]}")
    if missing := [key for key in ("name", "code", "unit", "range") if key not in given]:
        raise EHRBertError(f"{where}: needs {' and '.join(missing)}")

    unit = spell_unit(given["unit"])
    units = {
        spell_unit(other): factor if isinstance(factor, list) else [factor, 0]
        for other, factor in given.get("units", {}).items()
    }
    codes: list[dict[str, Any]] = [
        {"code": code} if isinstance(code, str) else dict(code) for code in given.get("codes", [])
    ]
    if all(code.get("code") != given["code"] for code in codes):
        codes.insert(0, {"code": given["code"]})
    for code in codes:
        if "unit" in code:
            code["unit"] = spell_unit(code["unit"])
    scales = [spell_unit(scale) for scale in given.get("scales", units)]
    if strange := {*scales, *(code["unit"] for code in codes if "unit" in code)} - {unit, *units}:
        raise EHRBertError(f"{where}: units gives no factor for {strange.pop()}")
    label = given.get("label", given["name"].replace("_", " ").capitalize())
    defaults = {
        "label": label,
        "short": label,
        "typical": given["range"],
        "missing": [],
        "names": [],
        "resembles": re.escape(label.lower()),
        "bands": [],
        "derive": None,
    }
    thresholds = {key: sorted(given.get(key, [])) for key in ("high_thresholds", "low_thresholds")}
    entry = defaults | given | thresholds | {"unit": unit, "units": units, "scales": scales, "codes": codes}
    return json.loads(json.dumps({key: entry[key] for key in KEYS}))
