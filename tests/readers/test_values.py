"""Cells as people fill them in: missing-value codes, bounds, yes and no, units, and encodings."""

import openpyxl
import pandas as pd
import pytest

from ehrbert.errors import EHRBertError
from ehrbert.readers import read
from tests.readers.samples import (
    BMI,
    GLUCOSE,
    HBA1C,
    HDL,
    SBP,
    assert_same,
    codes,
    frame,
    omop_tables,
    outcomes,
    values,
)
from tests.readers.test_fuzz import write_database

HEIGHT, TRIGLYCERIDES = "LOINC/8302-2", "LOINC/2571-8"


def one(code, cell, unit=None, age=40, **options):
    return read(pd.DataFrame({"person_id": 1, "age": age, "code": code, "value": [cell], "unit": unit}), **options)


@pytest.mark.parametrize(
    ("code", "value", "unit"),
    [
        ("glucose", 999, None),
        ("glucose", 888, "mg/dL"),
        ("14749-6", 777, None),
        ("bmi", 99.9, None),
        ("hba1c", 99, None),
    ],
)
def test_a_conventional_missing_code_is_no_reading(code, value, unit):
    assert outcomes(one(code, value, unit), "DataFrame") == {"kept": 0, "code for a missing value": 1}


@pytest.mark.parametrize(
    ("code", "value", "unit"),
    [("glucose", 99, None), ("sbp", 99, None), ("hba1c", 99, "mmol/mol"), ("tg", ">999", None)],
)
def test_a_real_value_that_looks_like_one_stays(code, value, unit):
    assert (one(code, value, unit).events().kind == "measurement").sum() == 1


@pytest.mark.parametrize("missing", [[99, -9], "99,-9", ["hdl=99", "-9"], {"hdl": 99, "*": [-9]}])
def test_the_user_can_add_missing_codes(missing):
    table = frame("person_id,age,code,value\n1,40,hdl,99\n1,41,hdl,50\n1,41,score,-9")
    for source in (table, read(table)):
        found = read(source, missing=missing)
        assert (values(found, HDL), values(found, "score")) == ([50], [])
    assert values(read(table, targets=found.catalogue), HDL) == [50]


@pytest.mark.parametrize("missing", ["none", "hld=99", "nan"])
def test_a_wrong_missing_code_is_refused(missing):
    with pytest.raises(EHRBertError, match="--missing"):
        one("hdl", 50, missing=missing)


@pytest.mark.parametrize("cell", [">14", ">= 14 %", "≥14", "14 H", "14(H)", "14*", "14,0 high", "14 % HH"])
def test_a_bound_or_a_flagged_value_counts_as_its_number(cell):
    found = one("hba1c", cell)
    assert values(found, HBA1C) == [14]
    assert ("1 bounds read as their limit" in found.summary()) == (cell[0] != "1")


@pytest.mark.parametrize("name", ["", "cdm.duckdb", "cdm.sqlite"])
def test_a_bound_in_the_source_value_alone(tmp_path, name):
    tables = omop_tables()
    tables["measurement"] = frame(
        "person_id,measurement_concept_id,measurement_date,value_as_number,value_source_value\n"
        "6,3004410,2015-03-14,,>14\n6,3004410,2016-03-14,,lost\n6,3004410,2017-03-14,6.5,\n6,3004410,2018-03-14,,"
    )
    found = read(write_database(tmp_path / name, tables) if name else tables)
    assert values(found, HBA1C) == [14, 6.5]
    assert outcomes(found, "measurement") == {"kept": 1, "kept: bound read as its limit": 1, "no numeric value": 2}


def test_an_answer_of_no_is_no_event_and_a_blank_result_is_no_condition():
    found = read(
        frame("""person_id,age,kind,code,value,unit
        1,50,condition,diabetes,0,
        1,50,condition,hypertension,No,
        1,50,drug,statin,false,
        1,50,,asthma,N,
        1,50,,death,0,
        1,50,,creatinine,,mg/dL
        1,50,,2160-0,,
        1,50,,gout,Yes,
        1,50,condition,angina,1,
        1,50,,RXNORM:29046,,@""")
    )
    assert codes(found, "1") == ["MEDS_BIRTH", "angina", "gout", "RXNORM:29046"]
    assert list(found.events().kind)[1:] == ["condition", "condition", "drug"]
    assert outcomes(found, "DataFrame") == {"kept": 3, "marked as absent": 5, "no numeric value": 2}
    assert codes(one("gout", True), "1")[1:] == ["gout"] and codes(one("gout", False), "1")[1:] == []


def test_a_named_column_of_yes_and_no_is_a_condition():
    found = read(frame("id,age,sbp,DM\n1,40,120,No\n1,41,120,\n1,42,120,Yes"), columns={"diabetes": "DM"})
    assert codes(found, "1")[1:] == [SBP, SBP, "diabetes", SBP]
    assert outcomes(found, "DataFrame: dm") == {"kept": 1, "marked as absent": 1}


def test_cells_formatted_as_percentages(tmp_path):
    book = openpyxl.Workbook()
    for row in ([], [None, "id", "age", "HbA1c"], [None, 1, 50, 0.065], [None, 1, 51, 7.1]):
        book.active.append(row)
    book.active["D3"].number_format, book.active["D4"].number_format = "0.0%", '0.0"%"'
    book.save(tmp_path / "table.xlsx")
    assert values(read(tmp_path / "table.xlsx"), HBA1C) == [6.5, 7.1]


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16"])
def test_another_encoding_stops_the_run_until_it_is_named(tmp_path, encoding):
    (path := tmp_path / "table.csv").write_text("id,age,BMI (kg/m²),sbp\n1,50,27.1,120\n", encoding=encoding)
    with pytest.raises(EHRBertError, match="--encoding"):
        read(path)
    assert values(read(path, encoding=encoding), BMI) == [27.1]
    with pytest.raises(EHRBertError, match="--encoding hex: is not known"):
        read(path, encoding="hex")


@pytest.mark.parametrize(
    ("code", "unit", "main", "expected"),
    [
        ("sbp", "mm[Hg]{sitting}", SBP, 66),
        ("sbp", "@", SBP, 66),
        ("sbp", 8876, SBP, 66),
        ("hba1c", "mmol/mol{Hb}", HBA1C, 8.19),
        ("glucose", "Milligrams per decilitre calculated", GLUCOSE, 66),
        ("bmi", "{ratio}", BMI, 66),
        ("SNOMED/248333004", "inch (US)", HEIGHT, 167.64),
    ],
)
def test_spellings_of_units(code, unit, main, expected):
    assert values(one(code, 66, unit), main) == [expected]


def test_a_second_header_row_gives_the_units():
    found = read(frame("id,age,tg,weight,height\n,,,,\n,years,g/L,(lb),in\n1,50,1.5,98,62"))
    assert (values(found, TRIGLYCERIDES), values(found, BMI)) == ([150], [17.92])
    assert outcomes(found, "DataFrame") == {"kept": 1, "empty row": 1, "row of units": 1}


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("5'11\"", [180.34]), ("5 ft 11 in", [180.34]), ("6", [182.88]), ("5.92", [180.44]), ("5.11", []), ("5.10", [])],
)
def test_feet_are_read_only_where_they_leave_no_doubt(cell, expected):
    found = one("height", cell, "ft")
    assert values(found, HEIGHT) == expected
    assert ("could be a decimal" in found.summary()) == (not expected)


def test_a_childs_height_is_never_taken_for_inches():
    assert [values(one("height", 66, age=age), HEIGHT) for age in (0.5, 40)] == [[], [167.64]]


@pytest.mark.parametrize(
    ("heights", "expected"),
    [([168, 168, 108, None], [24.8] * 4), ([168, 108, 168], [24.8] * 3), ([108, 168, None], [60.01, 24.8, 24.8])],
)
def test_a_slip_in_height_is_judged_by_what_was_known_that_day(heights, expected):
    table = pd.DataFrame({"id": 1, "age": range(40, 40 + len(heights)), "height (cm)": heights, "weight (kg)": 70})
    assert values(read(table), BMI) == expected


def test_a_child_may_grow():
    assert values(read(frame("id,age,height (cm)\n1,8,128\n1,12,150\n1,19,180")), HEIGHT) == [128, 150, 180]


def test_the_end_of_a_meds_event_is_no_new_event():
    text = "subject_id,time,code\n1,1972-04-09,SNOMED/184099003\n1,2014-03-01,drug_exposure_start//RxNorm//1\n"
    found = read(frame(text + "1,2014-09-01,drug_exposure_end//RxNorm//1\n1,2014-09-01,MEDICATION//STOP//x"))
    assert_same(found, read(frame(text)))
    assert list(found.events().kind) == ["birth", "drug"]
    assert outcomes(found, "DataFrame") == {"kept": 2, "marks the end of an event": 2}


def test_a_header_may_be_as_long_as_any_line(tmp_path):
    names = [f"a long name for column {number}" for number in range(15_000)]
    (tmp_path / "table.csv").write_text(",".join([*names, "id,age,sbp\n"]) + "," * len(names) + "1,40,120\n")
    assert values(read(tmp_path / "table.csv"), SBP) == [120]
    (tmp_path / "table.csv").write_text("id,age,sbp," + "x," * 3_000_000)
    with pytest.raises(EHRBertError, match="line of over 4 MB"):
        read(tmp_path / "table.csv")


def test_excels_serial_dates_are_named():
    with pytest.raises(EHRBertError, match=r"column date: .*Excel's serial dates"):
        read(frame("id,date,birth_year,sbp\n1,43831,1970,120"))


def test_a_deeply_nested_targets_file_gets_one_line(tmp_path):
    (tmp_path / "targets.toml").write_text("targets = " + "[" * 5000 + "]" * 5000)
    with pytest.raises(EHRBertError, match="nested too deeply"):
        one("sbp", 120, targets=tmp_path / "targets.toml")


@pytest.mark.parametrize("columns", [{}, {"person_id": "mrn"}, {"person_id": "p7731"}])
def test_a_table_without_a_header_does_not_show_its_first_row(tmp_path, columns):
    (tmp_path / "table.csv").write_text("P7731,1961-04-12,120\nP7732,1962-05-13,130\n")
    with pytest.raises(EHRBertError) as refusal:
        read(tmp_path / "table.csv", columns=columns)
    assert "1961" not in str(refusal.value) and "7731" not in str(refusal.value).replace(str(tmp_path), "")


def test_a_databases_error_does_not_show_a_value(tmp_path):
    duckdb = pytest.importorskip("duckdb")
    path = write_database(tmp_path / "cdm.duckdb", {"person": omop_tables()["person"], "raw": frame("id\nMRN7731")})
    with duckdb.connect(path) as connection:
        connection.execute(
            "CREATE VIEW measurement AS SELECT id::INT AS person_id, 1 AS measurement_concept_id, "
            "DATE '2020-01-01' AS measurement_date, 1.0 AS value_as_number FROM raw"
        )
    with pytest.raises(EHRBertError, match="convert") as refusal:
        read(path)
    assert "7731" not in str(refusal.value)
