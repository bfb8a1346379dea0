import gzip

import pandas as pd
import pytest

from ehrbert.errors import EHRBertError
from ehrbert.readers import files, read, staging
from tests.readers.samples import BMI, DBP, HDL, SBP, assert_same, codes, frame, outcomes, values

LONG = """person_id,date,birth_date,sex,code,value,unit
007,2015-03-14,1970-05-21,F,sbp,128,mmHg
007,2015-03-14,1970-05-21,F,2085-9,1.5,mmol/L
007,2016-11-02,1970-05-21,F,Triglycerides,1250.5,mg/dL
007,2016-11-02,1970-05-21,F,Sjögren syndrome,,
7,2018-01-25,1962-12-03,M,RxNorm/860975,,
=1+1,2019-07-08,1962-12-03,M,base excess,-2.5,MMOL/L
"""


@pytest.fixture
def load(tmp_path):
    def load(text, name="table.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read(tmp_path / name, **options)

    return load


def test_long_table(load):
    found = load(LONG)
    assert sorted(found.people.person_id) == ["007", "7", "=1+1"] and found.dated
    assert codes(found, "007") == ["SEX//female", "MEDS_BIRTH", HDL, SBP, "Sjögren syndrome", "LOINC/2571-8"]
    events = found.events().set_index("code")
    assert events.kind[["Sjögren syndrome", "RxNorm/860975", "base excess"]].tolist() == [
        "condition",
        "drug",
        "measurement",
    ]
    assert events.unit["base excess"] == "mmol/L" and values(found, HDL) == [58.01]


def dated(form):
    table = pd.DataFrame([line.split(",") for line in LONG.splitlines()[1:]], columns=LONG.split()[0].split(","))
    return table.assign(
        **{name: pd.to_datetime(table[name]).dt.strftime(form) for name in ("date", "birth_date")}
    ).to_csv(index=False)


SAME = {
    "tabs": LONG.replace(",", "\t"),
    "decimal commas": LONG.replace(",", ";").replace(".", ",").replace("1250", "1.250"),
    "thousands": LONG.replace("1250.5", '"1,250.5"'),
    "windows": "\ufeff" + LONG.replace("\n", "\r\n"),
    "title": "Lipid clinic, by patient,,,,,\n\n" + LONG,
    "empty rows": LONG.replace("\n", "\n,,,,,,\n\n"),
    "joined files": LONG + LONG,
    "spaces": LONG.replace(",", " , "),
    "other headers": "Patient ID,Visit Date,DOB,Gender,Test,Result,Units\n" + LONG.split("\n", 1)[1],
    "unit in the value": LONG.replace("1.5,mmol/L", "1.5 mmol/l,"),
    "NA": LONG.replace(",,", ",NA,NA"),
    **{form: dated(form) for form in ("%d.%m.%Y", "%m/%d/%Y", "%Y/%m/%d", "%B %d, %Y", "%d-%b-%Y 00:00")},
}


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them(load, name):
    assert_same(load(SAME[name]), load(LONG))


def test_other_containers(load, tmp_path):
    table = pd.read_csv(load(LONG).name, dtype={"person_id": str}, parse_dates=["date", "birth_date"])
    table = table[table.person_id != "=1+1"]  # a formula, once in a workbook
    table.to_parquet(tmp_path / "table.parquet")
    table.to_excel(tmp_path / "table.xlsx", index=False, startrow=2)
    expected = load(gzip.compress(LONG[: LONG.index("=1+1")].encode()), "table.csv.gz")
    for source in (
        table,
        table.set_index("person_id").astype({"code": "category"}),
        tmp_path / "table.parquet",
        tmp_path / "table.xlsx",
    ):
        assert_same(read(source), expected)


def test_batches_shards_and_spilling_change_nothing(tmp_path, monkeypatch):
    table = pd.DataFrame(
        [(i % 40, 30 + i / 100, "sbp", 100 + i % 50) for i in range(500)], columns=["person_id", "age", "code", "value"]
    )
    whole = read(table)
    monkeypatch.setattr(files, "BATCH_ROWS", 70)
    monkeypatch.setattr(staging, "SHARD_ROWS", 100)
    for workdir in (None, tmp_path):
        parts = read(table, workdir=workdir)
        people = [set(shard["subject_id"].to_pylist()) for shard in parts.shards()]
        assert len(people) > 3 and sum(map(len, people)) == 40
        pd.testing.assert_frame_equal(
            parts.events().sort_values("subject_id", kind="stable", ignore_index=True), whole.events()
        )
        pd.testing.assert_frame_equal(parts.audit, whole.audit)


def test_each_dropped_row_has_its_reason(load):
    rows = ["sbp,high", "sbp,>200", "sbp,", ",5", "sbp,20"]
    text = "person_id,date,birth_date,code,value\n" + "".join(f"1,2015-03-14,1970-05-21,{row}\n" for row in rows)
    text += ",2015-03-14,,sbp,120\n2,2015-02-30,,sbp,120\n1,1969-01-01,,flu,\n1,2199-01-01,,flu,\n,,,,\n"
    found = load(text, units={"sbp": "mmHg"})
    assert outcomes(found, "table.csv") == {"kept": 0} | dict.fromkeys(
        [
            *("value is not a number", "kept: bound read as its limit", "no numeric value", "no code", "no person id"),
            *("outside the plausible range", "no usable date or age", "dated before birth", "empty row"),
            "dated over 125 years after birth",
        ],
        1,
    )
    assert list(found.people.person_id) == ["1", "2"]


def test_a_visit_id_of_na_is_no_visit(load):
    events = load("person_id,age,code,value,visit_id\n1,40,flu,,NA\n1,41,flu,,v1\n").events()
    assert list(events.visit_id.notna()) == [False, False, True]


def test_ages_count_from_1900():
    found = read(frame("person_id,age,code,value\n1,40.5,sbp,120"))
    assert not found.dated
    assert list(found.events().time - pd.Timestamp("1900")) == [pd.Timedelta(0), pd.Timedelta(days=40.5 * 365.25)]


def test_ambiguous_dates_and_numbers_are_never_guessed(load):
    text = "person_id;date;birth_date;code;value\n1;01/02/2020;03/04/1970;tg;1,250\n"
    with pytest.raises(EHRBertError, match=r"table\.csv: column \w*date: .*day-first or month-first"):
        load(text)
    with pytest.raises(EHRBertError, match=r"column value: .*--decimal"):
        load(text, date_order="dmy")
    found = load(text, date_order="dmy", decimal=".", units={"triglycerides": "mg/dL"})
    assert found.events().iloc[-1][["time", "numeric_value"]].tolist() == [pd.Timestamp("2020-02-01"), 1250]
    assert load(text.replace("03/04", "03/24").replace("1,250", "99")).events().time.iloc[-1] == pd.Timestamp(
        "2020-01-02"
    )


WIDE = """ID,TIME,AGE,SEX,BP,HDL (mmol/L),weight_lb,Height,creat,STROKE
    a,0,39,2,120/80,1.5,154,165,0.9,1
    a,4628,52,2,131/85,,176,,1.1,1"""


def test_a_decimal_comma_in_a_later_column_puts_an_earlier_point_in_doubt(load):
    text = "id;baseline_age;days;BMI\n1;40;0;24,5\n1;40;1.461;25,5\n"
    with pytest.raises(EHRBertError, match=r"column days: numbers such as 1\.234 .* --decimal"):
        load(text)
    assert load(text, decimal=",").events().time.max().year == 1944


def test_wide_table_reads_only_known_or_named_columns():
    found = read(frame(WIDE))
    assert (values(found, SBP), values(found, DBP), values(found, HDL)) == ([120, 131], [80, 85], [58.01])
    assert values(found, BMI) == [25.66, 29.32] and codes(found, "a")[0] == "SEX//female"
    assert "Columns not read: creat, stroke" in found.summary() and outcomes(found, "DataFrame") == {"kept": 2}
    named = read(frame(WIDE), columns={"creatinine": "CREAT", "weight": ""})
    assert values(named, "creatinine") == [0.9, 1.1] and values(named, BMI) == []


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("id,time,age,sbp\n1,100,39.274,120\n1,4728,52,130", {}),
        ("id,days,baseline_age,sbp\n1,100,39,120\n1,4728,39,130", {}),
        ("id,days,age,sbp\n1,100,39,120\n1,4728,39,130", {}),
        ("id,time,age,sbp\n1,100,39,120\n1,4728,39,130", {"columns": {"days": "time"}}),
    ],
)
def test_days_from_a_baseline_age(text, options):
    events = read(frame(text), **options).events()
    days = (events.time[events.code == SBP] - pd.Timestamp("1900")) / pd.Timedelta(days=1)
    assert list(days - 39 * 365.25) == pytest.approx([100, 4728], abs=0.2)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        (LONG.split()[0], {}, "holds no people"),
        (LONG.replace("person_id", "who"), {}, "has no column person_id; name it with --column"),
        (LONG.replace("birth_date", "born"), {}, "needs the columns date and birth_date"),
        (LONG.replace("unit", "VALUE"), {}, "two columns named value"),
        (LONG, {"columns": {"value": "reading"}}, "has no column reading"),
        (LONG + "8,2019-07-08,19", {}, "row 7 below the header has 3 fields"),
        (LONG.encode("cp1252"), {}, "is not UTF-8"),
        (LONG.encode("utf-16"), {}, "is not UTF-8"),
        (dated("%d/%m/%y"), {}, "two-digit years"),
        (dated("%j"), {}, "column date: most of its values are not dates"),
        (dated("%d/%m/%Y") + "8,01/25/2019,01/01/1970,M,sbp,120,\n", {}, "same order of day and month"),
        ("id,age,sex,sbp\n1,40,0,120\n2,40,1,120", {}, "0 and 1 could stand for either sex"),
        ("id,time,age,sbp\n1,0,39,120\n1,6,39,130", {}, "column time holds numbers in an unknown unit"),
        ("id,age,smoker\n1,40,no", {}, "nor one named like a target"),
        (LONG + "x" * 9_000_000, {}, "line of over 4 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_bad_tables_get_one_clear_line(load, text, options, message):
    with pytest.raises(EHRBertError, match=rf"^\S*table\.csv: .*{message}[^\n]*$"):
        load(text, **options)


def test_bad_requests(tmp_path):
    with pytest.raises(EHRBertError, match="unknown option 'colums'"):
        read(frame(WIDE), colums={})
    with pytest.raises(EHRBertError, match="--format csv: must be"):
        read(frame(WIDE), format="csv")
    with pytest.raises(EHRBertError, match="no such file"):
        read(tmp_path / "absent")
    with pytest.raises(EHRBertError, match="is not an OMOP, MEDS, FHIR or Synthea export"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_TERMS", "distinct codes"), ("MAX_PERSON_ROWS", "rows of one person")]
)
def test_limits(load, monkeypatch, limit, message):
    monkeypatch.setattr(staging, limit, 3)
    with pytest.raises(EHRBertError, match=message):
        load(LONG)
