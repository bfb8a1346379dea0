import pandas as pd
import pytest

from ehrbert.cohort.splits import assign_splits
from ehrbert.errors import EHRBertError
from ehrbert.readers import read
from tests.readers.samples import DBP, HDL, SBP, WEIGHT, assert_same, codes, frame, omop_tables, outcomes, values

EVENTS = """subject_id,time,code,numeric_value,text_value
    1,,GENDER//F,,
    1,2128-01-01,MEDS_BIRTH//year,,
    1,2180-03-23,Blood Pressure,,111/65
    1,2180-03-23,Weight (Lbs),,154
    1,2180-03-23,LAB//50904//mmol/L,1.5,
    1,2180-03-24,LAB//50904//mmol/L,,<0.2
    1,2180-03-24,LAB//7//UNK,,NEG
    1,2180-03-25,DIAGNOSIS//ICD//10//I951,3,
    1,2180-03-25,MEDICATION//Aspirin,,81 mg
    2,1970-01-01,MEDS_BIRTH,,
    2,1970-01-01,Race/3,,
    2,1970-01-01,Ethnicity/Not Hispanic,,
    2,2020-01-01,Visit/IP,,
    3,1970-01-01,MEDS_BIRTH,,"""


@pytest.fixture
def folder(tmp_path):
    events = frame(EVENTS).astype({"time": "datetime64[us]"})
    for subject, shard in events.groupby("subject_id"):
        (tmp_path / "data" / str(subject)).mkdir(parents=True)
        shard.to_parquet(tmp_path / "data" / str(subject) / "0.parquet")
    (tmp_path / "metadata").mkdir()
    listed = {"code": ["LAB//50904//mmol/L", "DIAGNOSIS//ICD//10//I951"], "description": ["HDL", "Hypotension"]}
    pd.DataFrame(listed | {"parent_codes": [[HDL], ["ICD10CM/I95.1"]]}).to_parquet(
        tmp_path / "metadata" / "codes.parquet"
    )
    frame("subject_id,split\n1,held_out\n2,val").to_parquet(tmp_path / "metadata" / "subject_splits.parquet")
    return tmp_path


def test_targets_by_parent_code_name_and_text(folder):
    found = read(folder)
    assert [values(found, code) for code in (SBP, DBP, HDL, WEIGHT)] == [[111], [65], [58.01, 7.73], [69.85]]
    assert outcomes(found, "data") == {"kept": 13, "kept: bound read as its limit": 1}


def test_kinds_and_descriptions(folder):
    found = read(folder)
    assert codes(found, "2") == ["RACE//black", "ETHNICITY//not_hispanic", "MEDS_BIRTH", "VISIT//inpatient"]
    assert list(found.events().query("subject_id == 1").kind)[-3:] == ["observation", "condition", "drug"]
    entry = found.codes.set_index("code").loc["DIAGNOSIS//ICD//10//I951"]
    assert (entry.description, list(entry.parent_codes)) == ("Hypotension", ["ICD10CM/I95.1"])


def test_own_splits_are_kept(folder):
    assert list(read(folder).people.split) == ["held_out", "tuning", *assign_splits(pd.Series(["3"]))]


def test_clean_events_are_a_source_that_cleans_to_itself():
    for source in (omop_tables(), frame("person_id,age,code,value\n1,40.5,sbp,120\n1,41,flu,")):
        first = read(source)
        second = read(first.events())
        assert_same(second, first)
        assert second.dated == first.dated


def test_a_damaged_shard_is_named(folder):
    (folder / "data" / "2" / "0.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(EHRBertError, match=r"2/0\.parquet: cannot be read"):
        read(folder)
