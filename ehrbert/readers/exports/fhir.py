"""FHIR R4 and STU3: bulk NDJSON and folders of bundles."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from ehrbert.errors import EHRBertError
from ehrbert.events.parsing import Columns, Notation, as_answer, as_text, identify, numbers, times
from ehrbert.events.rows import Rows, Term, deaths, join, people_rows, readings, with_stays
from ehrbert.events.spelling import known_unit, spell_category, word
from ehrbert.readers.extract import Extract
from ehrbert.readers.fhir_json import COMPONENTS, PATIENTS, Resources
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
KINDS["Procedure"] = "procedure"
PREFERRED = {"measurement": "LOINC", "condition": "SNOMED", "drug": "RxNorm", "procedure": "SNOMED", "answer": "SNOMED"}
DID_NOT_HAPPEN = (
    *("cancelled", "registered", "draft", "planned", "refuted", "not-done", "not-taken", "intended"),
    *("declined", "preparation", "proposal", "option"),
)
# "Vital signs" and its panels, which many servers put before the code that says what was measured.
GENERIC = ("8716-3", "85353-1", "29274-8", "74728-7", "34565-2", "46680005")


def recognises(folder: Path) -> bool:
    return any(JSON_FILE.search(path.name) for path in visible_files(folder))


def from_folder(folder: Path, options: Options, workdir: Path | None = None) -> Extract:
    return from_files(folder, [path for path in visible_files(folder) if JSON_FILE.search(path.name)], options, workdir)


def from_files(source: Path, paths: Sequence[Path], options: Options, workdir: Path | None) -> Extract:
    extract = Extract("fhir", linked=True)

    def batches(notation: Notation) -> Iterator[Rows]:
        resources = Resources(workdir)
        with closing(resources.connection):
            resources.load(paths, options.encoding)
            counts = dict(resources.connection.execute("SELECT type, count(*) FROM resources GROUP BY type").fetchall())
            if "Patient" not in counts:
                raise EHRBertError(f"{source}: holds no FHIR Patient resources, which give the birth dates")
            extract.tables = [name for name in ("Patient", *KINDS) if name in counts]
            for (name, reason), count in resources.removed.items():
                extract.skipped[_label(name), reason] += count
            for name in counts.keys() - {*extract.tables, "Bundle"}:
                reason = "only gives a drug its code" if name == "Medication" else "type is not read"
                extract.skipped[_label(name), reason] += counts[name]
            for batch in resources.batches(PATIENTS):
                yield _patients(batch, notation)
            for batch in resources.batches(_EVENTS):
                yield _events(batch, notation)
            for batch in resources.batches(f"SELECT *, 'Observation.component' AS type FROM ({COMPONENTS})"):
                yield _events(batch, notation)

    extract.batches = batches(Notation(options.date_order, "."))
    return extract


def _label(kind: str | None) -> str:
    return kind if kind and re.fullmatch(r"[A-Za-z]{1,50}", kind) else "other JSON"


_EVENTS = f"""
SELECT type, subject, time, until, status, verification, intent, code, value, answer, unit_code, unit_text, comparator,
    setting, CASE WHEN type = 'Encounter' THEN id ELSE encounter END AS encounter,
    negated = 'true' OR taken = 'n' AS negated, component IS NOT NULL AND value IS NULL AND answer IS NULL AS is_panel
FROM resolved WHERE type IN {tuple(KINDS)}
"""


def _patients(columns: Columns, notation: Notation) -> Rows:
    subject, ids = identify(columns["id"]), as_text(columns["id"]).drop_null().unique()
    rough = pc.less(pc.binary_length(columns["time"]), 10).fill_null(False).to_numpy(zero_copy_only=False)
    birth = times(columns["time"], "birthDate", notation, birth=True)
    sex = [columns["birth_sex"], columns["sex"], columns["gender"]]
    people = people_rows(
        "Patient", subject, birth, rough, sex=sex, race=[columns["race"]], ethnicity=[columns["ethnicity"]]
    )
    is_dead = pc.or_kleene(pc.equal(columns["is_dead"], "true"), columns["death"].is_valid()).fill_null(False)
    death = times(columns["death"], "deceasedDateTime", notation)
    return join([people, deaths(subject, death, is_dead.to_numpy(zero_copy_only=False))], ids)


_FIELDS = (
    *("type", "status", "verification", "intent", "negated", "is_panel", "setting"),
    *("code", "answer", "unit_code", "unit_text", "comparator"),
)


def _events(columns: Columns, notation: Notation) -> Rows:
    found = readings(
        identify(columns["subject"]),
        times(columns["time"], "of dates", notation),
        lambda *cells: _term(dict(zip(_FIELDS, cells, strict=True))),
        [columns[name] for name in _FIELDS],
        numbers(columns["value"], "value", notation),
        identify(columns["encounter"]),
    )
    return with_stays(found, lambda some: times(columns["until"].take(some), "period.end", notation))


def _term(fields: dict[str, Any]) -> Term:
    table, states = fields["type"], {fields["status"], fields["verification"], fields["intent"]}
    kind = KINDS[table.partition(".")[0]]
    problem = None
    if "entered-in-error" in states:
        problem = "entered in error"
    elif state := next((state for state in DID_NOT_HAPPEN if state in states), fields["negated"] and "not-done"):
        problem = f"status is {state}"
    if kind == "visit":
        return Term(table, kind, spell_category(kind, fields["setting"]), problem=problem)
    if fields["is_panel"]:
        return Term(table, "row", problem=problem)
    codes, description = _codes(fields["code"], kind)
    units = [unit for unit in (fields["unit_code"], fields["unit_text"]) if unit]
    unit = next(filter(known_unit, units), units[0] if units else None)
    term = Term(table, kind, codes[0] if codes else None, unit, problem, tuple(codes[1:]), description)
    answers, name = _codes(fields["answer"], "answer")
    if answers and (answer := as_answer(name) if answers[0] == f"SOURCE/{name}" and name else answers[0]):
        return term._replace(answer=answer, description=description and f"{description}: {name or answer}")
    return term._replace(is_bound=bool(fields["comparator"]))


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
    found.sort(key=lambda coding: (coding[1] in GENERIC, coding[0] != PREFERRED[kind], coding[0] not in KNOWN_SYSTEMS))
    name = found[0][2] if found else word(concept.get("text"))
    codes = [f"{system}/{code}" for system, code, _ in found] or ([f"SOURCE/{name}"] if name else [])
    return codes + [code for system, code, _ in found if system == "SOURCE"], name
