"""The options that every way of reading takes."""

import codecs
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ehrbert.clinical.catalogue import Catalogue, load_catalogue
from ehrbert.errors import EHRBertError
from ehrbert.events.parsing import Notation
from ehrbert.events.targets import EVERY_MEASUREMENT
from ehrbert.readers import exports

CHOICES = {
    "format": (*exports.names(), "table", "long", "wide"),
    "date_order": ("dmy", "mdy"),
    "decimal": (".", ","),
}


@dataclass(frozen=True)
class Options:
    format: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # what a column holds: its header
    vocabulary: str | Path | None = None  # an Athena folder, or another schema of the same database
    schema: str | None = None
    targets: str | Path | Catalogue | None = None
    units: Mapping[str, str] = field(default_factory=dict)  # target: the unit of its values that state none
    date_order: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    missing: Any = ()  # numbers that stand for no value: a list, or a list for each target

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> "Options":
        known = [option.name for option in fields(cls)]
        for name, value in given.items():
            if name not in known:
                raise EHRBertError(f"unknown option {name!r}; the options for reading are {', '.join(known)}")
            if value is not None and name in CHOICES and value not in CHOICES[name]:
                raise EHRBertError(f"--{name.replace('_', '-')} {value}: must be {' or '.join(CHOICES[name])}")
            if value is not None and name in ("columns", "units") and not isinstance(value, Mapping):
                raise EHRBertError(f"option {name}: must be a dict")
        options = cls(**{name: value for name, value in given.items() if value is not None})
        try:
            "".encode(options.encoding)
        except (LookupError, TypeError):
            raise EHRBertError(f"--encoding {options.encoding}: is not known; try windows-1252 or utf-16") from None
        return replace(options, encoding=codecs.lookup(options.encoding).name, missing=missing_codes(options.missing))

    def catalogue(self) -> Catalogue:
        given = self.targets
        catalogue = given if isinstance(given, Catalogue) else load_catalogue(Path(given) if given else None)
        return catalogue.with_missing(self.missing) if self.missing else catalogue

    def habits(self) -> Notation:
        return Notation(self.date_order, self.decimal)


def missing_codes(given: Any) -> dict[str, list[float]]:
    """By target, from a dict, or from numbers and texts such as "-9,999" and "hdl=99"."""

    def each(items: Any) -> list[str]:
        return list(map(str, items if isinstance(items, Iterable) and not isinstance(items, str) else [items]))

    if isinstance(given, Mapping):
        pairs = [(name, text) for name, items in given.items() for text in each(items)]
    else:
        pairs = [text.rpartition("=")[::2] for text in each(given)]
    codes: dict[str, list[float]] = {}
    for name, text in pairs:
        try:
            found = [float(part) for part in text.split(",")]
        except ValueError:
            found = [math.nan]
        if not all(abs(code) < 1e30 for code in found):
            raise EHRBertError(f"--missing {text}: must be numbers, as in --missing 999,888 or --missing hdl=99")
        codes.setdefault(name.strip() or EVERY_MEASUREMENT, []).extend(found)
    return codes
