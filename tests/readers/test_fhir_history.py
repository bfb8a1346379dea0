"""FHIR's life cycle, the states of its resources, and when each became known."""

import json

import pandas as pd
import pytest

from ehrbert.readers import read
from tests.readers.samples import HDL, SBP, codes, outcomes, values
from tests.readers.test_fhir import RXNORM, bundle, concept, ndjson

PATIENT = {"resourceType": "Patient", "id": "a", "birthDate": "1972-04-09"}
OF_A = {"subject": {"reference": "Patient/a"}}


def pressure(name, value, who="a", **more):
    return {
        "resourceType": "Observation",
        "id": name,
        "status": "final",
        "subject": {"reference": f"Patient/{who}"},
        "effectiveDateTime": "2014-03-01",
        "code": concept("8480-6"),
        "valueQuantity": {"value": value},
    } | more


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"versionId": "9"}, {"versionId": "10"}),
        ({"lastUpdated": "2014-03-01T12:00:00+02:00"}, {"lastUpdated": "2014-03-01T11:00:00Z"}),
        ({}, {}),
    ],
)
def test_only_the_latest_version_counts(tmp_path, old, new):
    ndjson(
        tmp_path, [PATIENT, pressure("0", 118), pressure("1", 221, meta=old), pressure("2", 195, meta=old)], "z.ndjson"
    )
    later = [pressure("1", 121, meta=new, status="corrected"), pressure("2", 195, meta=new, status="entered-in-error")]
    found = read(ndjson(tmp_path, later))
    assert values(found, SBP) == [118, 121]
    assert outcomes(found, "Observation") == {"kept": 2, "entered in error": 1, "replaced by a later version": 2}


def test_one_id_in_two_peoples_bundles_is_no_version(tmp_path):
    for who, day in (("a", 1), ("b", 2)):
        items = [PATIENT | {"id": who}, pressure("1", 120, who, meta={"lastUpdated": f"2014-03-0{day}T00:00:00Z"})]
        (tmp_path / f"{who}.json").write_text(json.dumps(bundle(items)))
    assert values(read(tmp_path), SBP) == [120, 120]


def test_a_deletion_removes_its_resource(tmp_path):
    deletion = {"resourceType": "Bundle", "entry": [{"request": {"method": "DELETE", "url": "Observation/1"}}]}
    found = read(ndjson(tmp_path, [PATIENT, pressure("0", 118), pressure("1", 221), deletion]))
    assert values(found, SBP) == [118]
    assert outcomes(found, "Observation") == {"kept": 1, "deleted by a later bundle": 1}


def linked(name, kind, other):
    return PATIENT | {"id": name, "link": [{"type": kind, "other": {"reference": f"Patient/{other}"}}]}


@pytest.mark.parametrize(
    ("patients", "people"),
    [
        ([PATIENT, linked("b", "replaced-by", "a"), linked("c", "replaced-by", "b")], ["a"]),
        ([linked("a", "replaces", "b"), linked("b", "replaces", "c")], ["a"]),
        ([PATIENT, linked("b", "seealso", "a"), linked("c", "replaced-by", "absent")], ["a", "b", "c"]),
        (
            [linked("a", "replaced-by", "b"), linked("b", "replaced-by", "c"), linked("c", "replaced-by", "a")],
            list("abc"),
        ),
    ],
)
def test_merged_patients_are_one_person(tmp_path, patients, people):
    found = read(ndjson(tmp_path, [*patients, pressure("1", 120), pressure("2", 130, "b"), pressure("3", 140, "c")]))
    assert sorted(found.people.person_id) == people and sorted(values(found, SBP)) == [120, 130, 140]


def test_what_was_refuted_declined_or_only_proposed_goes(tmp_path):
    def drug(kind, code, **more):
        return {"resourceType": f"Medication{kind}", "medicationCodeableConcept": concept(code, RXNORM)} | OF_A | more

    states = {"coding": [{"code": "410594000"}, {"code": "refuted"}]}
    items = [
        PATIENT,
        drug("Dispense", "1", status="declined", whenHandedOver="2020-01-01"),
        drug("Dispense", "2", status="completed", whenPrepared="2020-01-01"),
        drug("Request", "3", intent="proposal", authoredOn="2020-01-01"),
        {"resourceType": "MedicationRequest", "medicationReference": {"reference": "Medication/m"}}
        | OF_A
        | {"authoredOn": "2020-01-01"},
        {"resourceType": "Medication", "id": "m", "ingredient": [{"itemCodeableConcept": concept("4", RXNORM)}]},
        {"resourceType": "Condition", "code": concept("5"), "recordedDate": "2020", "verificationStatus": states}
        | OF_A,
    ]
    assert codes(read(ndjson(tmp_path, items)), "a")[1:] == ["RxNorm/2", "RxNorm/4"]


def test_a_condition_is_known_from_when_it_was_recorded(tmp_path):
    condition = {"resourceType": "Condition", "code": concept("5"), "onsetDateTime": "2018-06-01"} | OF_A
    items = [PATIENT, condition | {"recordedDate": "2024-02-01"}, condition | {"recordedDate": "2018-01-01"}]
    assert list(read(ndjson(tmp_path, items)).events().time[1:]) == list(pd.to_datetime(["2018-06-01", "2024-02-01"]))


def test_a_generic_code_yields_to_the_particular_one_and_text_names_a_target(tmp_path):
    def vital(code):
        return {"coding": [{"system": "http://loinc.org", "code": each} for each in ("8716-3", code)]}

    items = [pressure("1", 72, code=vital("8867-4")), pressure("2", 14, code=vital("9279-1"))]
    found = read(ndjson(tmp_path, [PATIENT, *items, pressure("3", 52, code={"text": "HDL"})]))
    assert codes(found, "a")[1:] == [HDL, "LOINC/8867-4", "LOINC/9279-1"]
