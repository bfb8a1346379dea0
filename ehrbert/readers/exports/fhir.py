"""FHIR R4 and STU3: bulk NDJSON and folders of bundles."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from ehrbert.errors import EHRBertError
from ehrbert.model.events_ehrbert import Columns, distinct_ids
from ehrbert.model.parsing_ehrbert import NULL, Habits, identify, numbers, times
from ehrbert.model.rows_ehrbert import IS_BOUND, Rows, Term, category, join, life_event, readings, rows
from ehrbert.model.spelling_ehrbert import known_unit, spell_category, word
from ehrbert.readers.extract import Extract
from ehrbert.readers.fhir_json import COMPONENTS, Resources
from ehrbert.readers.files import JSON_FILE, visible_files
from ehrbert.readers.options import Options
from ehrbert.readers.systems import KNOWN_SYSTEMS, spell_system

DRUGS = (
    "MedicationRequest",
    "MedicationStatement",
    "MedicationAdministration",
    "MedicationDispense",
    "MedicationOrder",
)
KINDS = {"Encounter": "visit", "Condition": "condition", **dict.fromkeys(DRUGS, "drug"), "Observation": "measurement"}
PREFERRED = {"measurement": "LOINC", "condition": "SNOMED", "drug": "RxNorm"}
DID_NOT_HAPPEN = ("cancelled", "registered", "draft", "planned", "refuted", "not-done", "not-taken", "intended")


def recognises(folder: Path) -> bool:
    return any(JSON_FILE.search(path.name) for path in visible_files(folder))


def from_folder(folder: Path, options: Options, workdir: Path | None = None) -> Extract:
    return from_files(folder, [path for path in visible_files(folder) if JSON_FILE.search(path.name)], options, workdir)


def from_files(source: Path, paths: Sequence[Path], options: Options, workdir: Path | None) -> Extract:
    extract = Extract("fhir", linked=True)

    def batches(habits: Habits) -> Iterator[Rows]:
        resources = Resources(workdir)
        with closing(resources.connection):
            resources.load(paths)
            counts = dict(resources.connection.execute("SELECT type, count(*) FROM resources GROUP BY type").fetchall())
            if "Patient" not in counts:
                raise EHRBertError(f"{source}: holds no FHIR Patient resources, which give the birth dates")
            extract.tables = [name for name in ("Patient", *KINDS) if name in counts]
            for name in counts.keys() - {*extract.tables, "Bundle"}:
                reason = "only gives a drug its code" if name == "Medication" else "type is not read"
                label = name if re.fullmatch(r"[A-Za-z]{1,50}", name or "") else "other JSON"
                extract.skipped[label, reason] += counts[name]
            for batch in resources.batches("SELECT * EXCLUDE (identifiers) FROM resources WHERE type = 'Patient'"):
                yield _patients(batch, habits)
            for batch in resources.batches(_EVENTS):
                yield _events(batch, habits)
            for batch in resources.batches(f"SELECT *, 'Observation.component' AS type FROM ({COMPONENTS})"):
                yield _events(batch, habits)

    extract.batches = batches(Habits(options.date_order, "."))
    return extract


_EVENTS = f"""
SELECT type, subject, time, status, verification, code, value, unit_code, unit_text, comparator, setting,
    CASE WHEN type = 'Encounter' THEN id ELSE encounter END AS encounter,
    negated = 'true' OR taken = 'n' AS negated, component IS NOT NULL AND value IS NULL AS is_panel
FROM resolved WHERE type IN {tuple(KINDS)}
"""


def _patients(columns: Columns, habits: Habits) -> Rows:
    subject = identify(columns["id"])
    rough = pc.less(pc.binary_length(columns["time"]), 10).fill_null(False).to_numpy(zero_copy_only=False)
    facts = [
        rows(subject, NULL, lambda: Term("Patient", "person")),
        life_event("birth", subject, times(columns["time"], "birthDate", habits, birth=True), rough=rough),
        life_event("death", subject, times(columns["death"], "deceasedDateTime", habits)),
        category("sex", subject, columns["birth_sex"], columns["sex"], columns["gender"]),
        category("race", subject, columns["race"]),
        category("ethnicity", subject, columns["ethnicity"]),
    ]
    return join(facts, distinct_ids(columns["id"]))


_FIELDS = (
    *("type", "status", "verification", "negated", "is_panel", "setting"),
    *("code", "unit_code", "unit_text", "comparator"),
)


def _events(columns: Columns, habits: Habits) -> Rows:
    return readings(
        identify(columns["subject"]),
        times(columns["time"], "of dates", habits),
        lambda *cells: _term(dict(zip(_FIELDS, cells, strict=True))),
        [columns[name] for name in _FIELDS],
        numbers(columns["value"], "value", habits),
        identify(columns["encounter"]),
    )


def _term(fields: dict[str, Any]) -> Term:
    table, states = fields["type"], {fields["status"], fields["verification"]}
    kind = KINDS[table.partition(".")[0]]
    problem = None
    if "entered-in-error" in states:
        problem = "entered in error"
    elif state := next((state for state in DID_NOT_HAPPEN if state in states), fields["negated"] and "not-done"):
        problem = f"status is {state}"
    elif fields["comparator"]:
        problem = IS_BOUND
    if kind == "visit":
        return Term(table, kind, spell_category(kind, fields["setting"]), problem=problem)
    if fields["is_panel"]:
        return Term(table, "row", problem=problem)
    codes, description = _codes(fields["code"], kind)
    units = [unit for unit in (fields["unit_code"], fields["unit_text"]) if unit]
    unit = next(filter(known_unit, units), units[0] if units else None)
    return Term(table, kind, codes[0] if codes else None, unit, problem, tuple(codes[1:]), description)


def _codes(text: str | None, kind: str) -> tuple[list[str], str | None]:
    """The codes of a CodeableConcept, the best first, and its name."""
    try:
        concept = json.loads(text or "{}")
        found = [
            (spell_system(word(coding.get("system")) or "SOURCE"), code, word(coding.get("display")))
            for coding in concept.get("coding") or []
            if (code := word(coding.get("code")))
        ]
    except (ValueError, AttributeError, TypeError, RecursionError):  # not a CodeableConcept, so counted as "no code"
        return [], None
    found.sort(key=lambda coding: (coding[0] != PREFERRED[kind], coding[0] not in KNOWN_SYSTEMS))
    name = found[0][2] if found else word(concept.get("text"))
    codes = [f"{system}/{code}" for system, code, _ in found] or ([f"SOURCE/{name}"] if name else [])
    return codes + [code for system, code, _ in found if system == "SOURCE"], name
