"""Who is who: ids, sex, race, births and deaths."""

import numpy as np
import pandas as pd
import pytest

from ehrbert.errors import EHRBertError
from ehrbert.readers import read
from tests.readers.samples import SBP, assert_same, codes, frame, omop_tables, outcomes, values
from tests.readers.test_fhir import ndjson, resources


def times_of(found, kind):
    return [str(time)[:10] for time in found.events().query("kind == @kind").time]


@pytest.mark.parametrize("ids", [["1.23457E+11"] * 2, ["1,23457E+17"] * 2, [2.0**60] * 2, np.float32([2**25] * 2)])
def test_ids_that_have_lost_digits_stop_the_run(ids):
    for table in ({"id": ids, "age": [30, 75], "sbp": 120}, {"subject_id": ids, "time": "2020-01-01", "code": "flu"}):
        with pytest.raises(EHRBertError, match=r"lost digits.*--column person_id"):
            read(pd.DataFrame(table))


def test_a_blank_or_a_summary_is_nobodys_id():
    found = read(pd.DataFrame({"id": ["1", "a", "Mean (SD)", "TOTAL:", "NULL", " n/a ", "-"], "age": 50, "sbp": 120}))
    assert sorted(found.people.person_id) == ["1", "a"]
    assert outcomes(found, "DataFrame") == {"kept": 2, "no person id": 5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,age,sex,sbp\n1,40,0,120\n2,40,1,120\n3,40,2,120", "either sex"),
        ("id,age,sbp,dead\n1,40,120,1\n2,40,120,2", "could each stand for a death"),
        ("subject_id,time,code\n1,,GENDER//0\n2,,GENDER//1", "either sex"),
        ("id,date,dob,sex,sbp\n1,2010-01-01,1950-01-01,F,120\n1,2011-01-01,1990-01-01,M,120", "one person's"),
        ("id,age,sex,sbp\n" + "".join(f"{id},40,F,120\n{id},60,M,120\n" for id in range(9)), "one person's"),
        ("id,date,age,sbp\n1,2005-03-14,40,120\n1,2015-03-14,40,122\n1,2024-03-14,40,124", "--column baseline_age"),
        ("id,age,Seen on,sbp\n1,50,15/01/2010,120\n1,50,15/01/2018,170", "--column 'date=seen on'"),
        ("id,age,Exam year,sbp\n1,50,2010,120\n1,50,2018,170", "--column 'date=exam year'"),
    ],
)
def test_rows_that_cannot_all_be_true_stop_the_run(text, message):
    with pytest.raises(EHRBertError, match=message):
        read(frame(text))


def test_the_options_that_those_messages_name_settle_it():
    table = frame("id,age,Seen on,sbp\n1,50,2018-01-15,170\n1,50,2010-01-15,120\n1,50,2014-01-15,130")
    found = read(table, columns={"date": "seen on", "baseline_age": "age"})
    assert times_of(found, "birth") == ["1960-01-15"] and values(found, SBP) == [120, 130, 170]
    assert not read(table, columns={"date": ""}).dated


@pytest.mark.parametrize("odd", range(4))
@pytest.mark.parametrize(("column", "wrong"), [("age", 14), ("age", 95), ("birth_date", "1907-01-01")])
def test_one_odd_row_never_moves_a_birth(column, wrong, odd):
    table = pd.DataFrame({"id": 1, "date": [f"{year}-01-01" for year in range(2010, 2014)], "sbp": 120})
    table[column] = [40, 41, 42, 43] if column == "age" else "1970-01-01"
    table.loc[odd, column] = wrong
    found = read(table)
    assert abs(pd.Timestamp(*times_of(found, "birth")) - pd.Timestamp("1970")) <= pd.Timedelta(days=1)
    assert len(values(found, SBP)) == 4 - (odd == 0)


def test_a_rare_person_whose_rows_disagree_has_no_birth_and_the_others_go_on():
    table = pd.DataFrame({"id": [*range(200), 0], "date": ["2010-01-01"] * 200 + ["2020-01-01"], "age": 40, "sbp": 120})
    found = read(table)
    assert len(times_of(found, "birth")) == 199 and "that none is used: 1" in found.summary()


def test_capped_ages():
    found = read(frame("id,age,sbp\n1,90+,130\n2,>89,130\n3,>=90,130\n4,90,130"))
    assert times_of(found, "measurement") == ["1990-01-01"] * 4
    found = read(frame("id,date,age,sbp\n1,2010-01-01,88,130\n1,2015-01-01,90,130\n1,2020-01-01,90+,130"))
    assert times_of(found, "birth") == ["1922-01-01"]


def test_of_two_rows_for_one_person_one_stands_whole():
    tables = omop_tables()
    for year in range(1950, 1960):
        text = f"person_id,gender_concept_id,year_of_birth,race_concept_id\n6,8532,1972,0\n6,8507,{year},8527"
        found = read(tables | {"person": frame(text)})
        facts = (codes(found, "6")[0], "RACE//white" in codes(found, "6"), times_of(found, "birth")[0][:4])
        assert facts in [("SEX//female", False, "1972"), ("SEX//male", True, str(year))]
        assert_same(found, read(tables | {"person": frame(text)[::-1]}))


def test_detailed_races_count_as_their_main_one(tmp_path):
    people = pd.DataFrame(
        {"person_id": range(3), "year_of_birth": 1980, "race_concept_id": [38003579, 38003614, 38003600]}
    )
    events = read(omop_tables() | {"person": people}).events()
    assert list(events.code[events.kind == "race"]) == ["RACE//asian", "RACE//white", "RACE//black"]
    items = resources()
    items[0]["extension"][0]["extension"][1] = {"url": "detailed", "valueCoding": {"code": "2118-8"}}
    assert "RACE//white" in codes(read(ndjson(tmp_path, items)), "p1")


def test_a_placeholder_in_the_future_is_dropped_and_a_shifted_record_is_not():
    def dates(*years):
        born = f"{years[0] - 40}-01-01"
        return pd.DataFrame({"id": 1, "dob": born, "date": [f"{year}-06-06" for year in years], "sbp": 120})

    assert outcomes(read(dates(2013, 2014, 2079)), "DataFrame") == {"kept": 2, "dated far in the future": 1}
    assert outcomes(read(dates(2150, 2151, 2180)), "DataFrame") == {"kept": 3}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,age,sbp,died\n1,35,130,2021-01-01", ["NaT"]),
        ("id,age,sbp,deceased\n1,35,130,yes\n2,35,130,no\n3,35,130,", ["NaT"]),
        ("id,age,sbp,age at death\n1,35,130,40", ["1940-01-02"]),
        ("id,date,dob,sbp,dead\n1,2020-01-01,1960-01-01,130,1\n2,2020-01-01,1960-01-01,130,0", ["NaT"]),
        ("id,date,dob,sbp,dod\n1,2020-01-01,1960-01-01,130,9999-12-31\n2,2020-01-01,1960-01-01,130,1900-01-01", []),
        ("id,age,sbp,dod\n1,35,130,9999-12-31", []),
        ("person_id,age,code,value\n1,35,sbp,130\n1,36,Death,", ["1936-01-02"]),
        ("subject_id,time,code\n1,,MEDS_DEATH\n2,2014-05-01,SNOMED/419620001", ["NaT", "2014-05-01"]),
    ],
)
def test_a_death_counts_with_or_without_a_date(text, expected):
    assert times_of(read(frame(text)), "death") == expected


@pytest.mark.parametrize("date", [None, "1900-01-01"])
def test_so_it_does_in_omop_and_fhir(tmp_path, date):
    death = pd.DataFrame({"person_id": [6], "death_date": [date]})
    assert times_of(read(omop_tables() | {"death": death}), "death") == ["NaT"]
    items = resources()
    items[0]["deceasedBoolean"] = date is None
    assert times_of(read(ndjson(tmp_path, items)), "death") == ["NaT"] * (date is None)


def test_events_over_60_days_after_a_death_are_left_out():
    table = pd.DataFrame(
        {"id": 1, "dob": "1950-01-01", "dod": "2016-01-01", "date": ["2016-03-01 23:00", "2016-03-02"]}
    )
    found = read(table.assign(sbp=[120, 100]))
    assert values(found, SBP) == [120]
    assert outcomes(found, "DataFrame") == {"kept": 1, "dated over 60 days after death": 1}
