"""Flatten FHIR JSON into rows with their references resolved. DuckDB does the parsing and the joins."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ehrbert.errors import EHRBertError
from ehrbert.events.parsing import Columns
from ehrbert.readers.fhir_history import merge_patients, remove_outdated
from ehrbert.readers.files import coalesced, open_bytes

BLOCK = 16 << 20  # bytes of JSON parsed at a time
MAX_DOCUMENT = 512 << 20  # bytes in one bundle or line, unpacked
MEMORY = 3_000_000_000  # bytes that DuckDB holds before it spills
PARSING_MEMORY = 12  # more, for each byte of JSON in hand
MAX_NESTING = 5  # of bundles in bundles

_DATES = "effectiveDateTime effectivePeriod.start effectiveInstant onsetDateTime onsetPeriod.start recordedDate"
_DATES += " assertedDate dateRecorded authoredOn dateWritten whenHandedOver whenPrepared dateAsserted"
_DATES += " performedDateTime performedPeriod.start period.start issued birthDate"
# Each column takes the first of its paths that is present. They cover R4 and STU3.
_VALUE_PATHS = {
    "code": "code medicationCodeableConcept",
    "value": "valueQuantity.value valueInteger valueDecimal valueString valueBoolean",
    "answer": "valueCodeableConcept",
    "unit_code": "valueQuantity.code",
    "unit_text": "valueQuantity.unit",
    "comparator": "valueQuantity.comparator",
}
_PATHS = _VALUE_PATHS | {
    "type": "resourceType",
    "id": "id",
    "status": "status",
    "verification": "verificationStatus",
    "intent": "intent",
    "negated": "doNotPerform notGiven notDone",
    "taken": "taken",
    "subject": "subject.reference patient.reference",
    "subject_identifier": "subject.identifier patient.identifier",
    "encounter": "encounter.reference context.reference",
    "encounter_identifier": "encounter.identifier context.identifier",
    "medication": "medicationReference.reference",
    "medication_identifier": "medicationReference.identifier",
    "time": _DATES,
    "recorded": "recordedDate assertedDate dateRecorded dateAsserted",
    "until": "period.end",
    "version": "meta.versionId",
    "updated": "meta.lastUpdated",
    "setting": "class.code class",
    **{name: name for name in ("component", "contained", "identifier")},
}
_PATIENT_PATHS = {
    "gender": "gender",
    "death": "deceasedDateTime",
    "is_dead": "deceasedBoolean",
    "extension": "extension",
}

_MACROS = r"""
CREATE MACRO items(list) AS from_json(CASE WHEN starts_with(list, '[') THEN try_cast(list AS JSON) END, '["JSON"]');
CREATE MACRO identifier_key(item) AS
    '?' || coalesce(try_cast(item AS JSON) ->> 'system', '') || '|' || (try_cast(item AS JSON) ->> 'value');
-- Patient/7, https://host/Patient/7/_history/2 and urn:uuid:7 all have the key 7.
CREATE MACRO reference_key(link) AS CASE
    WHEN contains(link, '?identifier=') THEN '?' || regexp_replace(
        replace(replace(replace(split_part(link, '?identifier=', 2), '%7C', '|'), '%3A', ':'), '%2F', '/'),
        '^([^|]*)$', '|\1')
    ELSE regexp_extract(split_part(link, '/_history/', 1), '[^/:]*$') END;
CREATE MACRO extension_codes(extensions, pattern) AS array_to_string(regexp_extract_all(
    array_to_string(list_filter(items(extensions), lambda item: regexp_matches(item ->> 'url', pattern)), ''),
    '"(?:code|valueCode)":"([^"]*)"', 1), ';');
-- A detailed code, such as Lebanese beside White, adds no second answer.
CREATE MACRO main_codes(extensions, pattern) AS coalesce(nullif(extension_codes(
    list_filter(items(extensions), lambda outer_item: regexp_matches(outer_item ->> 'url', pattern))[1] ->> 'extension',
    '^ombCategory$'), ''), extension_codes(extensions, pattern));
CREATE MACRO drug_code(item) AS
    list_any_value(json_extract_string(item, ['$.code', '$.ingredient[0].itemCodeableConcept']));
"""


def _extracted(paths: dict[str, str], json: str, source: str, keep: str) -> str:
    """A query that parses each JSON text once for all the paths."""
    listed = list(dict.fromkeys(path for choices in paths.values() for path in choices.split()))
    picks = [
        f"coalesce({', '.join(f'found[{listed.index(path) + 1}]' for path in choices.split())}) AS {name}"
        for name, choices in paths.items()
    ]
    found = f"json_extract_string({json}, {[f'$.{path}' for path in listed]})"
    return f"SELECT {keep}, {', '.join(picks)} FROM (SELECT {keep}, {found} AS found FROM {source})"


# A condition or a statement is known from when it was recorded, if that is later than its onset.
# Each path costs time for every resource, so patients and deletions keep their text, and are parsed apart.
_RESOURCES = f"""
SELECT document, type, status, intent, negated, taken, until, value, answer, unit_code, unit_text, comparator,
    setting, component, version, updated, reference_key(url) AS url, coalesce(id, reference_key(url)) AS id,
    regexp_extract(verification, 'entered-in-error|refuted') AS verification,
    greatest(time, recorded) AS time,
    CASE WHEN type = 'Patient' OR (type IS NULL AND contains(text, '"DELETE"')) THEN text END AS text,
    CASE WHEN type = 'Medication' THEN drug_code(text) WHEN starts_with(medication, '#') THEN
        coalesce(drug_code(list_filter(items(contained), lambda item: '#' || (item ->> 'id') = medication)[1]), code)
        ELSE code END AS code,
    CASE WHEN regexp_matches(subject, '(^|/)(Group|Device|Location)[/?]') THEN NULL
        ELSE coalesce(reference_key(subject), identifier_key(subject_identifier)) END AS subject,
    coalesce(reference_key(encounter), identifier_key(encounter_identifier)) AS encounter,
    coalesce(reference_key(medication), identifier_key(medication_identifier)) AS medication,
    CASE WHEN type IN ('Patient', 'Encounter', 'Medication') THEN flatten(list_transform(
        items(identifier), lambda item: [identifier_key(item), '?|' || (item ->> 'value')])) END AS identifiers
FROM ({_extracted(_PATHS, "text", "texts", "document, url, text")})
"""
PATIENTS = f"""
SELECT id, time, gender, death, is_dead,
    extension_codes(extension, 'us-core-birthsex$') AS birth_sex,
    extension_codes(extension, 'us-core-(individual-)?sex$') AS sex,
    main_codes(extension, 'us-core-race$') AS race,
    main_codes(extension, 'us-core-ethnicity$') AS ethnicity
FROM ({_extracted(_PATIENT_PATHS, "text", "(FROM resources WHERE type = 'Patient')", "id, time")})
"""
# Each level is parsed once: the bundle, then its entry. A bare list of resources counts as a bundle.
_ENTRIES = r"""
WITH lists AS (
    SELECT document, text, regexp_matches(text, '^\s*\[') AS bare FROM texts WHERE bare OR contains(text, '"entry"')
), bundles AS (
    SELECT document, bare, from_json(CASE WHEN bare THEN '{"entry":' || text || '}' ELSE text END,
        '{"resourceType": "VARCHAR", "entry": ["JSON"]}') AS bundle FROM lists
), entries AS (
    SELECT document, unnest(bundle.entry) AS entry FROM bundles WHERE bare OR bundle.resourceType = 'Bundle'
)
SELECT document, found[1] AS url, coalesce(found[2], entry ->> '$') AS text
FROM (SELECT *, json_extract_string(entry, ['$.fullUrl', '$.resource']) AS found FROM entries)
"""
# A key inside the same bundle comes first. Elsewhere an id beats other keys, which count only if they are unique.
_LINKS = """
CREATE TABLE linkable AS FROM resources SELECT document, type, id, url, identifiers, code, time
    WHERE type IN ('Patient', 'Encounter', 'Medication') AND id IS NOT NULL;
CREATE TABLE near AS FROM linkable SELECT document, type, url AS key, min({id: id, code: code, time: time}) AS target
    WHERE url != id GROUP BY ALL;
CREATE TABLE far AS FROM (
    SELECT type, key, min({id: id, code: code, time: time}) AS target, key = id AS direct, count(DISTINCT id) AS ids
    FROM (SELECT *, unnest(list_concat([id, url], identifiers)) AS key FROM linkable) WHERE key IS NOT NULL GROUP BY ALL
) SELECT type, key, arg_max(target, direct) AS target WHERE ids = 1 GROUP BY ALL;
"""
_JOINS = "".join(
    f" LEFT JOIN (FROM near WHERE type = '{target}') AS near_{column}"
    f" ON near_{column}.key = own.{column} AND near_{column}.document = own.document"
    f" LEFT JOIN (FROM far WHERE type = '{target}') AS far_{column} ON far_{column}.key = own.{column}"
    for column, target in (("subject", "Patient"), ("encounter", "Encounter"), ("medication", "Medication"))
)
_SUBJECT = "coalesce(near_subject.target.id, far_subject.target.id, own.subject)"
_RESOLVED = f"""
CREATE VIEW resolved AS SELECT own.* EXCLUDE (identifiers) REPLACE (
    coalesce(merges.survivor, {_SUBJECT}) AS subject,
    coalesce(near_encounter.target.id, far_encounter.target.id) AS encounter,
    coalesce(own.time, near_encounter.target.time, far_encounter.target.time) AS time,
    coalesce(own.code, near_medication.target.code, far_medication.target.code) AS code
) FROM resources AS own {_JOINS} LEFT JOIN merges ON merges.merged = {_SUBJECT}
"""
COMPONENTS = _extracted(
    _VALUE_PATHS,
    "item",
    "(SELECT *, unnest(items(component)) AS item FROM resolved WHERE type = 'Observation' AND component IS NOT NULL)",
    "subject, encounter, time, status",
)


class Resources:
    """Every resource of some files, in the view `resolved`. Without `workdir` nothing spills to disk."""

    def __init__(self, workdir: Path | None) -> None:
        config: dict = {"autoinstall_known_extensions": False, "preserve_insertion_order": False}
        config |= {
            "temp_directory": tempfile.mkdtemp(prefix="fhir-", dir=workdir) if workdir else "",
            "threads": min(pa.cpu_count(), 4),
        }
        self.connection, self._spills = duckdb.connect(config=config), workdir is not None
        self.connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC';" + _MACROS)
        self.removed: Counter[tuple[str, str]] = Counter()  # by type and reason

    def load(self, paths: Sequence[Path], encoding: str) -> None:
        self.connection.register("texts", _texts([], 0))
        self.connection.execute(f"CREATE TABLE resources AS {_RESOURCES}")
        held: list[tuple[Path, int, pa.Array]] = []
        documents = size = 0
        for path in paths:
            for first_line, texts in _documents(path, encoding):
                held.append((path, first_line, texts))
                if (size := size + texts.nbytes) >= BLOCK:
                    documents += self._insert(held, documents)
                    held, size = [], 0
        self._insert(held, documents)
        self.removed += remove_outdated(self.connection)
        self.connection.execute(_LINKS)
        self.removed += merge_patients(self.connection)
        self.connection.execute(_RESOLVED)

    def _insert(self, held: list[tuple[Path, int, pa.Array]], first_document: int) -> int:
        texts = table = _texts([texts for _, _, texts in held], first_document)
        if self._spills:  # all but the text being parsed can go to disk
            self.connection.execute(f"SET memory_limit = '{MEMORY + PARSING_MEMORY * table.nbytes}B'")
        try:
            for _ in range(MAX_NESTING + 1):
                self.connection.register(
                    "texts", pa.Table.from_batches(texts.to_batches(max(1, len(texts) // 8)), texts.schema)
                )
                self.connection.execute(f"INSERT INTO resources {_RESOURCES}")
                if not len(texts := self.connection.sql(_ENTRIES).to_arrow_table()):
                    return len(table)
        except (duckdb.InvalidInputException, duckdb.ConversionException):  # whose message quotes the record
            for path, first_line, lines in held:
                self.connection.register("texts", pa.table({"text": lines, "line": np.arange(len(lines)) + first_line}))
                query = "SELECT min(line) FROM texts WHERE NOT json_valid(text)"
                if line := self.connection.execute(query).fetchall()[0][0]:
                    raise EHRBertError(
                        f"{path}: the JSON that starts on line {line} is malformed or cut short"
                    ) from None
            raise EHRBertError(f"{held[0][0].parent}: holds JSON that is not laid out as FHIR resources are") from None
        raise EHRBertError(f"{held[0][0].parent}: has bundles nested more than {MAX_NESTING} deep")

    def batches(self, query: str) -> Iterator[Columns]:
        return coalesced(self.connection.sql(query).to_arrow_reader(100_000))


def _texts(parts: list[pa.Array], first_document: int) -> pa.Table:
    text = pa.chunked_array(parts, pa.string()).drop_null()
    return pa.table(
        {"document": np.arange(len(text)) + first_document, "url": pa.nulls(len(text), pa.string()), "text": text}
    )


def _documents(path: Path, encoding: str) -> Iterator[tuple[int, pa.Array]]:
    """JSON texts with the number of the first one's line: the lines of an NDJSON file, or else the whole file."""
    with open_bytes(path, encoding) as (stream, check_size):
        held = bytearray(stream.read(BLOCK).removeprefix(b"\xef\xbb\xbf"))
        first = held[: 1 << 20].lstrip().partition(b"\n")[0].rstrip()
        by_line = "ndjson" in path.name.lower() or (first.endswith(b"}") and first.count(b"{") == first.count(b"}"))
        line, unpacked = 1, len(held)
        while held:
            more = stream.read(BLOCK)
            check_size(unpacked := unpacked + len(more))
            if end := len(held) if not more else held.rfind(b"\n") + 1 if by_line else 0:
                text = pa.array([bytes(held[:end]).removesuffix(b"\n")]).cast(pa.string())
                texts = pc.split_pattern(text, "\n").flatten() if by_line else text
                yield line, pc.if_else(pc.match_substring_regex(texts, r"\S"), texts, None)
                line += len(texts)
                del held[:end]
            held += more
            if len(held) > MAX_DOCUMENT:
                raise EHRBertError(f"{path}: holds one JSON text of over {MAX_DOCUMENT >> 20} MB; export it as NDJSON")
