"""The options that every way of reading takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ehrbert.clinical.catalogue import Catalogue, load_catalogue
from ehrbert.errors import EHRBertError
from ehrbert.model.parsing_ehrbert import Habits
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
        return cls(**{name: value for name, value in given.items() if value is not None})

    def catalogue(self) -> Catalogue:
        if isinstance(self.targets, Catalogue):
            return self.targets
        return load_catalogue(Path(self.targets) if self.targets else None)

    def habits(self) -> Habits:
        return Habits(self.date_order, self.decimal)
