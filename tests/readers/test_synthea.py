from ehrbert.readers import read
from tests.readers.samples import SBP, codes, frame, outcomes, write_tables

NEVER = "LOINC/72166-2=never smoker"
NEW = {
    "procedures": "START,PATIENT,ENCOUNTER,CODE\n2015-03-14T09:00:00Z,a-1,e-1,80146002",
    "patients": "Id,BIRTHDATE,DEATHDATE,RACE,ETHNICITY,GENDER\na-1,1970-05-21,2020-01-01,black,hispanic,F",
    "encounters": "Id,START,PATIENT,ENCOUNTERCLASS\ne-1,2015-03-14T09:00:00Z,a-1,wellness",
    "conditions": "START,PATIENT,ENCOUNTER,SYSTEM,CODE\n2015-03-14,a-1,e-1,http://snomed.info/sct,44054006",
    "medications": "START,PATIENT,ENCOUNTER,CODE\n2015-03-14T09:00:00Z,a-1,e-1,860975",
    "observations": """DATE,PATIENT,ENCOUNTER,CODE,VALUE,UNITS,TYPE
        2015-03-14T09:00:00Z,a-1,e-1,8480-6,128,mm[Hg],numeric
        2015-03-14T09:00:00Z,a-1,e-1,72166-2,Never smoker,,text""",
}
OLD = NEW | {
    "patients": "patient,birthdate,deathdate,race,ethnicity,gender\na-1,1970-05-21,,hispanic,mexican,F",
    "encounters": "ID,DATE,PATIENT,CODE\ne-1,2015-03-14,a-1,185349003",
    "conditions": "START,PATIENT,ENCOUNTER,CODE\n2015-03-14,a-1,e-1,44054006",
}


def load(folder, tables):
    return read(write_tables(folder, {name: frame(text) for name, text in tables.items()}))


def test_new_layout(tmp_path):
    found = load(tmp_path, NEW)
    assert codes(found, "a-1") == [
        *("SEX//female", "RACE//black", "ETHNICITY//hispanic", "MEDS_BIRTH", "SNOMED/44054006", "VISIT//outpatient"),
        *("RxNorm/860975", SBP, "SNOMED/80146002", NEVER, "MEDS_DEATH"),
    ]
    assert found.events().visit_id.value_counts().tolist() == [6]
    assert outcomes(found, "observations") == {"kept": 2}


def test_old_layout(tmp_path):
    assert codes(load(tmp_path, OLD), "a-1") == [
        *("SEX//female", "ETHNICITY//hispanic", "MEDS_BIRTH", "VISIT//other", "SNOMED/44054006", "RxNorm/860975", SBP),
        *("SNOMED/80146002", NEVER),
    ]
