import gzip
import json

import pandas as pd
import pytest

from ehrbert.errors import EHRBertError
from ehrbert.readers import fhir_json, read
from tests.readers.samples import DBP, HDL, SBP, assert_same, codes, omop_tables, outcomes, values, write_tables

US_CORE = "http://hl7.org/fhir/us/core/StructureDefinition/us-core-"
RXNORM = "http://www.nlm.nih.gov/research/umls/rxnorm"
WHEN = "2015-03-14T23:30:00-05:00"


def concept(code, system="http://loinc.org"):
    return {"coding": [{"system": "urn:local", "code": "x"}, {"system": system, "code": code}]}


def origin(name, *codes):
    return {
        "url": US_CORE + name,
        "extension": [{"url": "ombCategory", "valueCoding": {"code": code}} for code in codes],
    }


def resources(subject=None, stu3=False):
    who = {"subject": subject or {"reference": "Patient/p1"}}
    visit = who | {"context" if stu3 else "encounter": {"reference": "Encounter/e1"}}
    observation = {"resourceType": "Observation", "status": "final", "effectiveDateTime": WHEN} | visit
    condition = {"resourceType": "Condition", "code": concept("44054006", "http://snomed.info/sct")} | visit
    request = {"resourceType": "MedicationRequest", "authoredOn": WHEN} | visit
    return [
        {
            "resourceType": "Patient",
            "id": "p1",
            "identifier": [{"system": "urn:mrn", "value": "42"}],
            "birthDate": "1970",
            "gender": "male",
            "extension": [
                origin("race", "2106-3", "2028-9"),
                origin("ethnicity", "2186-5"),
                {"url": US_CORE + "birthsex", "valueCode": "F"},
            ],
        },
        {"resourceType": "Encounter", "id": "e1", "class": {"code": "AMB"}, "period": {"start": WHEN}} | who,
        condition | {"assertedDate" if stu3 else "recordedDate": WHEN},
        condition | {"verificationStatus": "refuted" if stu3 else {"coding": [{"code": "refuted"}]}},
        {"resourceType": "Medication", "id": "m1", "code": concept("860975", RXNORM)},
        request | {"medicationReference": {"reference": "Medication/m1"}},
        request
        | {"medicationReference": {"reference": "#own"}, "contained": [{"id": "own", "code": concept("6809", RXNORM)}]},
        request | {"medicationCodeableConcept": concept("1", RXNORM), "doNotPerform": True},
        observation
        | {
            "code": concept("85354-9"),
            "component": [
                {"code": concept("8480-6"), "valueQuantity": {"value": 128}},
                {"code": concept("8462-4"), "dataAbsentReason": {"text": "cuff failed"}},
            ],
        },
        observation | {"code": concept("2085-9"), "valueQuantity": {"value": 1.5, "code": "mmol/L"}},
        observation | {"code": concept("2085-9"), "valueQuantity": {"value": 9, "comparator": "<"}},
        observation | {"code": concept("2085-9"), "valueQuantity": {"value": 70}, "status": "entered-in-error"},
        {"resourceType": "Claim"},
    ]


def ndjson(folder, items, name="all.ndjson"):
    folder.mkdir(exist_ok=True)
    text = "".join(json.dumps(item) + "\r\n\n" for item in items).encode("utf-8-sig")
    (folder / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    return folder


def bundle(items):
    entries = [{"fullUrl": f"urn:uuid:entry-{number}", "resource": item} for number, item in enumerate(items)]
    return {"resourceType": "Bundle", "entry": entries}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return read(ndjson(tmp_path_factory.mktemp("fhir"), resources()))


def test_resources_become_events(expected):
    assert codes(expected, "p1") == [
        *("SEX//female", "RACE//multiple", "ETHNICITY//not_hispanic", "MEDS_BIRTH", "VISIT//outpatient"),
        *("SNOMED/44054006", "RxNorm/6809", "RxNorm/860975", HDL, HDL, SBP),
    ]
    assert (values(expected, SBP), values(expected, DBP), values(expected, HDL)) == ([128], [], [9, 58.01])
    events = expected.events()
    assert set(events.time.dropna()) == {pd.Timestamp("1970-07-01"), pd.Timestamp("2015-03-14 23:30")}
    assert events.visit_id.value_counts().tolist() == [7]


def test_what_is_skipped_is_counted(expected):
    assert outcomes(expected, "Observation") == {"kept": 2, "entered in error": 1, "kept: bound read as its limit": 1}
    assert outcomes(expected, "Observation.component") == {"kept": 1, "no numeric value": 1}
    assert outcomes(expected, "Condition") == {"kept": 1, "status is refuted": 1}
    assert outcomes(expected, "Claim") == {"kept": 0, "type is not read": 1}


@pytest.mark.parametrize(
    "subject",
    [
        {"reference": "urn:uuid:p1"},
        {"reference": "https://example.org/fhir/Patient/p1/_history/2"},
        {"reference": "Patient?identifier=urn:mrn|42"},
        {"reference": "Patient?identifier=42"},
        {"identifier": {"system": "urn:mrn", "value": "42"}},
    ],
)
def test_every_kind_of_reference(tmp_path, expected, subject):
    assert_same(read(ndjson(tmp_path, resources(subject), "all.ndjson.gz")), expected)


def test_stu3_in_nested_bundles(tmp_path, expected):
    inner = bundle(resources({"reference": "urn:uuid:entry-0"}, stu3=True))
    (tmp_path / "one [1].json").write_text(json.dumps(bundle([inner]), indent=2))
    found = read(tmp_path)
    assert_same(found, expected)
    pd.testing.assert_frame_equal(found.audit, expected.audit)


def test_bundles_that_reuse_their_urls_keep_their_own_people(tmp_path):
    for name in ("p1", "p2"):
        items = resources({"reference": "urn:uuid:entry-0"})
        items[0]["id"] = name
        (tmp_path / f"{name}.json").write_text(json.dumps(bundle(items)))
    found = read(tmp_path, workdir=None)
    assert codes(found, "p1") == codes(found, "p2") and values(found, SBP) == [128, 128]


def test_lines_that_straddle_blocks(tmp_path, expected, monkeypatch):
    monkeypatch.setattr(fhir_json, "BLOCK", 1500)
    assert_same(read(ndjson(tmp_path / "fhir", resources()) / "all.ndjson", workdir=tmp_path), expected)


def test_an_athena_folder_gives_a_hierarchy(tmp_path):
    found = read(ndjson(tmp_path / "fhir", resources()), vocabulary=write_tables(tmp_path / "athena", omop_tables()))
    pd.testing.assert_frame_equal(found.hierarchy, read(omop_tables()).hierarchy)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '{"resourceType": "Patient"}\n\n{"resourceType": "Patient", "name": "Secret',
            r"bad\.json: .* line 3 is malformed or cut short$",
        ),
        ('{"resourceType": "Observation"}', "no FHIR Patient"),
        ("[" * 5000 + "]" * 5000, "nested more than 5 deep"),
        ('{\n"resourceType": "' + "x" * 3_000_000, "over 2 MB"),
    ],
    ids=["cut short", "no patients", "deep", "large"],
)
def test_bad_json(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(fhir_json, "MAX_DOCUMENT", 2 << 20)
    monkeypatch.setattr(fhir_json, "BLOCK", 1 << 20)
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(EHRBertError, match=message):
        read(tmp_path)
