"""Synthea's own CSV export, in its old and new layouts."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, starmap
from pathlib import Path
from typing import Any

from ehrbert.errors import EHRBertError
from ehrbert.events.ids import people_in
from ehrbert.events.parsing import Columns, Notation, identify, numbers, times
from ehrbert.events.rows import Rows, Term, deaths, join, people_rows, readings, rows, with_stays
from ehrbert.events.spelling import spell_category, word
from ehrbert.readers.extract import Extract
from ehrbert.readers.files import Table, renamed, require
from ehrbert.readers.folders import find_tables, note_other_tables, open_shards
from ehrbert.readers.options import Options
from ehrbert.readers.systems import spell_system

_WHEN = ("start", "date")
NEEDS: dict[str, tuple[tuple[str, ...], ...]] = {
    "patients": (("id", "patient"), ("birthdate",)),
    "encounters": (("patient",), _WHEN, ("id",)),
    "conditions": (("patient",), _WHEN, ("code",)),
    "medications": (("patient",), _WHEN, ("code",)),
    "procedures": (("patient",), _WHEN, ("code",)),
    "observations": (("patient",), _WHEN, ("code",), ("value",)),
}
OPTIONAL = ("deathdate", "gender", "race", "ethnicity", "encounterclass", "encounter", "system", "description", "units")
KINDS = {"conditions": "condition", "medications": "drug", "procedures": "procedure", "observations": "measurement"}


def recognises(folder: Path) -> bool:
    found = find_tables(folder, NEEDS)
    return "patients" in found or len(found) > 1


def from_folder(folder: Path, options: Options, _: Path | None = None) -> Extract:
    paths = find_tables(folder, NEEDS)
    opened = {name: open_shards(paths[name], _is_header, encoding=options.encoding) for name in NEEDS if name in paths}
    tables = {name: table for name, table in opened.items() if table.columns}
    if "patients" not in tables:
        raise EHRBertError(f"{folder}: has no patients.csv, or it is empty")
    for name, table in tables.items():
        require(table, *NEEDS[name])
    extract = Extract("synthea", linked=True, tables=list(opened), notes=note_other_tables(folder, paths))
    notation = options.habits()

    def scan(name: str, table: Table) -> Iterator[Rows]:
        headers = {names[0]: next(header for header in names if header in table.columns) for names in NEEDS[name]}
        headers |= {header: header for header in (*OPTIONAL, *["stop"] * (name == "encounters"))}
        convert = _patients if name == "patients" else partial(_events, name)
        return extract.scan(name, table, headers.values(), lambda batch: convert(renamed(batch, headers), notation))

    extract.batches = chain.from_iterable(starmap(scan, tables.items()))
    return extract


def _is_header(names: list[str]) -> bool:
    return bool({"patient", "birthdate"} & set(names))


def _patients(columns: Columns, notation: Notation) -> Rows:
    subject, ids = people_in(columns["id"], "id")
    birth = times(columns["birthdate"], "birthdate", notation, birth=True)
    ethnicity = [columns["ethnicity"], columns["race"]]  # old exports list Hispanic as a race
    people = people_rows(
        "patients", subject, birth, False, sex=[columns["gender"]], race=[columns["race"]], ethnicity=ethnicity
    )
    return join([people, deaths(subject, times(columns["deathdate"], "deathdate", notation))], ids)


def _events(table: str, columns: Columns, notation: Notation) -> Rows:
    subject, time = people_in(columns["patient"], "patient")[0], times(columns["start"], "start or date", notation)
    if table == "encounters":
        setting, visit = [columns["encounterclass"]], identify(columns["id"])
        found = rows(
            subject, time, lambda cell: Term(table, "visit", spell_category("visit", cell)), setting, visit=visit
        )
        return with_stays(found, lambda some: times(columns["stop"].take(some), "stop", notation))

    def term(code: Any, system: Any, description: Any, unit: Any) -> Term:
        code, system = word(code), word(system)
        if code and system:
            code = f"{spell_system(system)}/{code}"
        elif code and re.fullmatch(r"[0-9]+-[0-9]", code):
            code = f"LOINC/{code}"
        elif code and code.isdecimal():
            code = f"{'RxNorm' if table == 'medications' else 'SNOMED'}/{code}"
        return Term(table, KINDS[table], code, word(unit), description=word(description))

    fields = [columns[name] for name in ("code", "system", "description", "units")]
    values = numbers(columns["value"], "value", notation)
    return readings(subject, time, term, fields, values, identify(columns["encounter"]))
