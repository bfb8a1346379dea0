import csv

import pandas as pd
import pytest

from ehrbert.errors import EHRBertError
from ehrbert.readers import read
from tests.readers.samples import (
    BIG_ID,
    DBP,
    HBA1C,
    HDL,
    NON_HDL,
    SBP,
    TOTAL,
    assert_same,
    codes,
    frame,
    omop_tables,
    outcomes,
    values,
    write_tables,
)


@pytest.fixture(scope="module")
def expected():
    return read(omop_tables())


def test_tables_become_events(expected):
    assert codes(expected, "6") == [
        *("SEX//female", "RACE//white", "ETHNICITY//hispanic", "MEDS_BIRTH", "VISIT//outpatient", "SNOMED/44054006"),
        *(HDL, TOTAL, NON_HDL, SBP),
    ]
    assert codes(expected, "-2") == [
        "SEX//male",
        "MEDS_BIRTH",
        "VISIT//inpatient",
        "SNOMED/59621000",
        "LOINC/2160-0",
        HBA1C,
    ]
    assert codes(expected, str(BIG_ID))[-1] == "RxNorm/860975"
    assert values(expected, HDL) == [58.01] and values(expected, NON_HDL) == [141.99]
    assert list(expected.people.subject_id) == [-2, 6, BIG_ID]
    events = expected.events().set_index("code")
    assert events.visit_id[SBP] == BIG_ID and pd.isna(events.visit_id["SNOMED/59621000"])
    assert events.time["MEDS_BIRTH"].iloc[0] == pd.Timestamp("1962-07-01")
    assert expected.codes.set_index("code").loc["SNOMED/44054006", ["description", "concept_id"]].tolist() == [
        "Type 2 diabetes",
        201826,
    ]


def test_every_row_is_accounted_for(expected):
    assert outcomes(expected, "measurement") == {
        "kept": 4,
        "duplicate": 1,
        "no numeric value": 1,
        "outside the plausible range": 1,
        "kept: bound read as its limit": 1,
    }
    assert outcomes(expected, "condition_occurrence") == {"kept": 2, "person is not in the table of people": 1}
    details = expected.target_audit.set_index(["target", "outcome"]).rows
    assert details["hdl", "kept: converted"] == details["non_hdl", "kept: derived"] == 1


def respell_dates(tables, form):
    for table in tables.values():
        for name in table.columns[table.columns.str.endswith("_date")]:
            table[name] = pd.to_datetime(table[name]).dt.strftime(form)
    return tables


@pytest.mark.parametrize(
    "form",
    ["%Y%m%d", "%Y-%m-%d 00:00:00 UTC", "%Y-%m-%dT00:00:00.000+11:00", "%d/%m/%Y", "%m/%d/%Y 12:00 AM", "%d%b%Y"],
)
def test_date_spellings(tmp_path, expected, form):
    assert_same(read(write_tables(tmp_path, respell_dates(omop_tables(), form))), expected)


@pytest.mark.parametrize(
    "options", [{"sep": "\t"}, {"sep": ";", "decimal": ","}, {"quoting": csv.QUOTE_ALL, "encoding": "utf-8-sig"}]
)
def test_upper_case_and_other_separators(tmp_path, expected, options):
    tables = {name.upper(): table.rename(columns=str.upper) for name, table in omop_tables().items()}
    found = read(write_tables(tmp_path, tables, **options))
    assert_same(found, expected)
    pd.testing.assert_frame_equal(found.hierarchy, expected.hierarchy)


def test_ids_that_went_through_floats(tmp_path, expected):
    tables = omop_tables()
    for table in tables.values():
        for name in table.select_dtypes("Int64"):
            table[name] = table[name].astype("string") + ".0"
    assert_same(read(write_tables(tmp_path, tables)), expected)


def test_shards_formats_and_empty_files(tmp_path, expected):
    tables = omop_tables()
    measurement, person, visits = (tables.pop(name) for name in ("measurement", "person", "visit_occurrence"))
    write_tables(tmp_path, tables)
    (tmp_path / "Measurement").mkdir()
    measurement[:3].to_parquet(tmp_path / "Measurement" / "part-0.snappy.parquet")
    measurement[3:].to_parquet(tmp_path / "Measurement" / "part-1.snappy.parquet")
    person[:1].to_csv(tmp_path / "person_000.csv.gz", index=False)
    person[1:].to_csv(tmp_path / "person_001.csv.gz", index=False)
    visits.to_parquet(tmp_path / "cdm.visit_occurrence.parquet")
    for name in ("Measurement/_SUCCESS", "death.csv", "person_002.csv"):
        (tmp_path / name).touch()
    assert_same(read(tmp_path), expected)


def test_time_of_day_counts_only_on_its_own_date():
    tables = omop_tables()
    tables["drug_exposure"] = frame("""person_id,drug_concept_id,drug_exposure_start_date,drug_exposure_start_datetime
        6,1,2019-07-18,2019-07-18 09:30:00
        6,1,2019-07-19,1970-01-01 00:00:00
        6,1,,2019-07-20 10:00:00""")
    times = read(tables).events().query("kind == 'drug'").time
    assert list(times.astype(str)) == ["2019-07-18 09:30:00", "2019-07-19 00:00:00", "2019-07-20 10:00:00"]


def test_targets_need_no_vocabulary(expected):
    found = read({name: table for name, table in omop_tables().items() if not name.startswith("concept")})
    assert values(found, HDL) == values(expected, HDL) and "OMOP/201826" in codes(found, "6")
    assert found.hierarchy.empty and found.events().kind.equals(expected.events().kind)


def test_athena_vocabulary_in_another_folder(tmp_path, expected):
    tables = omop_tables()
    athena = {name.upper(): tables.pop(name) for name in list(tables) if name.startswith("concept")}
    athena["CONCEPT"].loc[1, "concept_name"] = '"Sugar, in a quote that never closes'
    write_tables(tmp_path / "athena", athena, sep="\t", quoting=csv.QUOTE_NONE)
    found = read(write_tables(tmp_path / "cdm", tables), vocabulary=tmp_path / "athena")
    assert_same(found, expected)
    pd.testing.assert_frame_equal(found.hierarchy, expected.hierarchy)


@pytest.mark.parametrize("with_ancestors", [True, False])
def test_hierarchy_holds_valid_links_whoever_has_the_codes(with_ancestors):
    tables = omop_tables()
    tables["concept_ancestor"] = tables["concept_ancestor"][: 9 * with_ancestors]
    assert read(tables).hierarchy.to_numpy().tolist() == [
        ["RxNorm/860974", 1000, "RxNorm/6809", "drug"],
        ["SNOMED/46635009", 201254, "SNOMED/73211009", "condition"],
        ["SNOMED/44054006", 201826, "SNOMED/73211009", "condition"],
        ["RxNorm/860975", 40163924, "RxNorm/6809", "drug"],
    ]


def test_unmapped_rows_keep_their_source_value_and_observations_give_targets():
    tables = omop_tables()
    tables["measurement"] = frame(
        "person_id,measurement_concept_id,measurement_date,value_as_number,measurement_source_value,"
        "unit_concept_id,unit_source_value\n6,0,2015-03-14,1.5,2085-9,0,MMOL/L\n6,0,2015-03-14,7,,,\n"
        + "".join(f"6,0,2016-01-1{day},99,LDL direct,,\n" for day in range(5))
    )
    tables["observation"] = frame("""person_id,observation_concept_id,observation_date,value_as_number
        6,4152194,2015-03-14,130
        6,1585930,2015-03-14,90210""")
    found = read(tables)
    assert values(found, HDL) == [58.01] and values(found, SBP) == [130]
    assert outcomes(found, "measurement") == {"kept": 6, "no code": 1}
    assert outcomes(found, "observation") == {"kept": 1, "not a target": 1}
    assert "Not read as ldl, though its name is like it: SOURCE/LDL direct (5 rows)" in found.summary()


@pytest.mark.parametrize("extension_table", [False, True])
def test_all_of_us(extension_table):
    person = frame("""person_id,gender_concept_id,\
        sex_at_birth_concept_id,year_of_birth,race_concept_id,ethnicity_concept_id
        1,8507,45878463,1970,2000000008,38003564
        2,8532,2000000009,1970,2100000001,903096""")
    measurement = frame("""person_id,measurement_concept_id,measurement_source_concept_id,\
        measurement_date,value_as_number
        1,3004249,903109,2019-01-01,140
        1,3004249,903114,2019-01-01,130
        1,3004249,903130,2019-01-01,120
        1,3004249,903118,2019-01-01,125
        1,0,903110,2019-01-01,80
        1,0,903129,2019-01-01,80
        1,0,903106,2019-01-01,86
        1,3004249,0,2020-01-01,9999999
        1,3016723,0,2020-01-01,9999999""")
    tables = {"person": person, "measurement": measurement}
    if extension_table:
        tables["person_ext"] = pd.concat([person.person_id, person.pop("sex_at_birth_concept_id")], axis=1)
    found = read(tables)
    assert codes(found, "1") == ["SEX//female", "RACE//multiple", "ETHNICITY//not_hispanic", "MEDS_BIRTH", DBP, SBP]
    assert codes(found, "2") == ["MEDS_BIRTH"]
    assert values(found, SBP) == [125] and values(found, DBP) == [82]
    assert outcomes(found, "measurement") == {"kept": 2, "repeat reading of one sitting": 5, "sentinel value": 2}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tables: tables.pop("person"), "has no person table"),
        (
            lambda tables: tables["measurement"].pop("measurement_date"),
            r"measurement\.csv: has no column measurement_date",
        ),
        (
            lambda tables: tables["person"].__setitem__("person_id", "1.23457E+17"),
            r"person\.csv: column person_id: .* lost digits",
        ),
    ],
)
def test_bad_input_names_file_column_and_cause(tmp_path, change, message):
    tables = omop_tables()
    change(tables)
    with pytest.raises(EHRBertError, match=message):
        read(write_tables(tmp_path, tables))


def test_a_table_in_two_formats_is_refused(tmp_path):
    omop_tables()["measurement"].to_parquet(write_tables(tmp_path, omop_tables()) / "measurement.parquet")
    with pytest.raises(EHRBertError, match="measurement twice"):
        read(tmp_path)
