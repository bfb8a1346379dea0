"""Procedures, and observations that are answered with a code or in words."""

import json

import duckdb
import numpy as np
import pandas as pd
import pytest

import ehrbert
from ehrbert.readers import read
from tests.readers.samples import assert_same, frame, omop_tables, outcomes
from tests.test_formats import WHOLE

SMOKING, FORMER = "LOINC/72166-2", "SNOMED/8517006"
MORE = {
    "procedure_occurrence": "person_id,procedure_concept_id,procedure_date\n6,51,2015-03-14",
    "observation": """person_id,observation_concept_id,observation_date,value_as_number,value_as_concept_id,\
        value_as_string,observation_source_value
        6,52,2015-03-14,,53,,
        6,52,2016-03-14,,0,Never  Smoker,
        6,53,2017-03-14,,,,
        6,0,2015-03-14,,8516,,Race_WhatRaceEthnicity
        6,55,2015-03-14,7,,,
        6,3004249,2016-03-14,,,refused,""",
}
CONCEPTS = """concept_id,concept_name,domain_id,vocabulary_id,concept_class_id,concept_code
    51,Appendectomy,Procedure,SNOMED,Procedure,80146002
    52,Tobacco smoking status,Observation,LOINC,Survey,72166-2
    53,Former smoker,Observation,SNOMED,Finding,8517006"""


def kinds(found):
    events = found.events().query("kind in ('procedure', 'observation')")
    return dict(zip(events["code"], events["kind"], strict=True))


def omop():
    tables = omop_tables() | {name: frame(text) for name, text in MORE.items()}
    tables["measurement"]["value_as_concept_id"] = pd.array([53, *[0] * 6, 53], "Int64")
    return tables | {"concept": pd.concat([tables["concept"], frame(CONCEPTS)]).astype({"concept_code": str})}


def test_omop():
    found = read(omop())
    answers = [f"{SMOKING}={FORMER}", f"{SMOKING}=never smoker", FORMER, f"LOINC/2160-0={FORMER}"]
    assert kinds(found) == {"SNOMED/80146002": "procedure"} | dict.fromkeys(answers, "observation")
    assert found.codes.set_index("code")["description"][answers[0]] == "Tobacco smoking status: Former smoker"
    left_out = ("asks about sex, race or ethnicity", "not a target", "value is not a number")
    assert outcomes(found, "observation") == {"kept": 3} | dict.fromkeys(left_out, 1)
    assert kinds(read(found.events())) == kinds(found)


def test_a_database_gives_the_same(tmp_path):
    with duckdb.connect(tmp_path / "site.duckdb") as connection:
        for name, table in omop().items():
            connection.from_df(table).create(name)
    assert_same(read(tmp_path / "site.duckdb"), read(omop()))


def test_fhir(tmp_path):
    def coded(code):
        system, _, code = code.partition("/")
        return {
            "coding": [{"system": {"LOINC": "http://loinc.org"}.get(system, "http://snomed.info/sct"), "code": code}]
        }

    who = {"subject": {"reference": "Patient/1"}}
    asked = who | {"resourceType": "Observation", "effectiveDateTime": "2015-03-14", "code": coded(SMOKING)}
    done = who | {"resourceType": "Procedure", "code": coded("SNOMED/1"), "performedDateTime": "2015-03-14"}
    items = [
        {"resourceType": "Patient", "id": "1", "birthDate": "1970"},
        asked | {"valueCodeableConcept": coded(FORMER)},
        asked | {"valueCodeableConcept": {"text": "Current Smoker"}},
        asked | {"code": coded("LOINC/1-1"), "component": [{"code": coded("LOINC/2-2"), "valueBoolean": True}]},
        done,
        done | {"code": coded("SNOMED/2"), "performedDateTime": None, "performedPeriod": {"start": "2015-03-14"}},
        done | {"code": coded("SNOMED/3"), "status": "not-done"},
    ]
    (tmp_path / "all.ndjson").write_text("\n".join(map(json.dumps, items)))
    answers = dict.fromkeys([f"{SMOKING}={FORMER}", f"{SMOKING}=current smoker", "LOINC/2-2=true"], "observation")
    assert kinds(read(tmp_path)) == answers | {"SNOMED/1": "procedure", "SNOMED/2": "procedure"}


def test_tables():
    long = read(
        frame(f"""person_id,age,code,value,kind
        1,40,smoking,Current,
        1,41,smoking,never,
        1,41,asthma,never,condition
        1,41,gout,no,
        1,42,drinks,no,observation
        1,42,CPT4/44950,,
        1,42,bypass,,Procedure
        1,42,hdl,hemolysed,
        1,42,comment,{"a long note " * 6},""")
    )
    answers = dict.fromkeys(["smoking=current", "smoking=never", "drinks=no"], "observation")
    assert kinds(long) == answers | {"CPT4/44950": "procedure", "bypass": "procedure"}
    assert outcomes(long, long.audit["table"][0]) == {"kept": 5, "marked as absent": 2, "value is not a number": 2}
    wide = read(frame("id,age,sbp,SMK\n1,40,120,Current\n1,41,120,never\n1,42,120,"), columns={"smoking": "SMK"})
    assert list(kinds(wide)) == ["smoking=current", "smoking=never"]


def meds(rows):
    table = pd.DataFrame([("MEDS_BIRTH", None), *rows], columns=["code", "text_value"])
    return table.assign(subject_id=1, time=pd.to_datetime(["1970", *["2015"] * len(rows)]), numeric_value=np.nan)


def test_meds():
    found = read(meds([(SMOKING, "Former smoker"), ("PROCEDURE//ICD//9//361", None), ("TOBACCO", "No")]))
    assert kinds(found) == {
        "PROCEDURE//ICD//9//361": "procedure",
        f"{SMOKING}=former smoker": "observation",
        "TOBACCO=no": "observation",
    }


def test_a_model_of_format_1_still_reads_a_code_that_now_has_an_answer():
    processor = ehrbert.EHRBertProcessor.from_pretrained(WHOLE / "model")
    processor.codes[0]["members"].append(SMOKING)
    lengths = [processor(meds([(SMOKING, text)]))["input_ids"].shape[1] for text in ("daily", "no")]
    assert lengths == [3, 2]


@pytest.mark.parametrize("without", [(), ("observations",)])
def test_smoking_and_a_procedure_reach_the_forecast(tmp_path, without):
    ids, rng = np.arange(600), np.random.default_rng(0)
    smokes = rng.integers(2, size=600)
    sbp = 120 + 20 * smokes - 15 * (ids % 3 == 0) + rng.normal(size=600)
    rows = [
        {"person_id": ids, "age": 30, "code": "smoking", "value": np.array(["never", "current"])[smokes]},
        {"person_id": ids[::3], "age": 30, "code": "bypass", "kind": "procedure"},
        {"person_id": ids, "age": 35, "code": "sbp", "value": sbp.astype(str)},
    ]
    metrics = ehrbert.train(pd.concat(map(pd.DataFrame, rows)), tmp_path, max_steps=5, without=without)
    rmse = metrics.set_index("model")["rmse"][["ehrbert", "ridge"]]
    assert rmse.between(*((9, 11) if without else (0, 2))).all()
