"""One module for each kind of export that is a folder. Its name is its `--format`.

Each has `recognises(folder)`, and `from_folder(folder, options, workdir)`, which returns an `Extract`.
"""

import importlib
import pkgutil
from types import ModuleType

# From strict to lenient: any JSON file passes for FHIR. Other modules are asked before these.
_ASKED_LAST = ("omop", "meds", "synthea", "fhir")


def names() -> list[str]:
    """In the order in which they are asked whether they recognise a folder."""
    return [*(module.name for module in pkgutil.iter_modules(__path__) if module.name not in _ASKED_LAST), *_ASKED_LAST]


def reader(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
