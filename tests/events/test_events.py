import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehrbert.clinical.catalogue import load_catalogue
from ehrbert.events import tables as from_tables
from ehrbert.readers import read
from tests.readers.samples import frame, omop_tables

CATALOGUE = load_catalogue().to_dict()
READINGS = [
    *(("sbp", 120, "mmHg"), ("8480-6", 131, None), ("sbp", 900, "mm[Hg]"), ("hdl", 1.5, "mmol/L"), ("hdl", 50, None)),
    *(("total_cholesterol", 200, "mg/dL"), ("height", 1.7, "m"), ("weight", 150, "lb"), ("bmi", 24, None)),
    *(("sodium", 140, "mmol/l"), ("asthma", None, None), ("RxNorm/6809", None, None), ("hdl", None, None)),
]


@st.composite
def tables(draw):
    row = st.tuples(
        st.sampled_from(["7", "007", "=1+1"]),
        st.sampled_from([10, 40, 41, 55.5]),
        st.sampled_from(["F", "M", None]),
        st.sampled_from(["a", "b", None]),
        st.sampled_from(READINGS),
    )
    rows = [(*who, *reading) for *who, reading in draw(st.lists(row, min_size=1, max_size=40))]
    table = pd.DataFrame(rows, columns=["person_id", "age", "sex", "visit_id", "code", "value", "unit"])
    if draw(st.booleans()):
        table["date"] = pd.Timestamp("1960-02-29") + pd.to_timedelta(table.age * 365, unit="D")
        table["birth_date"] = "1960-02-29"
    return table


@given(tables())
def test_light_path_equals_the_reader(table):
    events, people, dated = to_events(table, CATALOGUE)
    prepared = read(table)
    pd.testing.assert_frame_equal(events, prepared.events())
    pd.testing.assert_frame_equal(people, prepared.people[["subject_id", "person_id"]])
    assert dated == prepared.dated


@given(tables(), st.randoms(use_true_random=False))
def test_row_order_and_other_people_change_nothing(table, random):
    events, _, _ = to_events(table, CATALOGUE)
    own = table[table.person_id == table.person_id[0]]
    alone, people, _ = to_events(own.iloc[random.sample(range(len(own)), len(own))], CATALOGUE)
    pd.testing.assert_frame_equal(alone, events[events.subject_id == people.subject_id[0]].reset_index(drop=True))


@given(tables())
def test_later_rows_change_no_earlier_event(table):
    early = table[table.age <= table.age[0]]
    cut, whole = (to_events(rows, CATALOGUE)[0].query("kind not in ['birth', 'sex']") for rows in (early, table))
    last = early.date.max() if "date" in early else pd.Timestamp("1900") + pd.Timedelta(days=table.age[0] * 365.25)
    pd.testing.assert_frame_equal(cut.reset_index(drop=True), whole[whole.time <= last].reset_index(drop=True))


def to_events(table, catalogue):
    events, people, dated = from_tables.to_events(table, catalogue)
    return events.to_pandas().assign(visit_id=pd.Int64Dtype().__from_arrow__(events["visit_id"])), people, dated


def test_prepared_events_pass_unchanged():
    events = read(omop_tables()).events()
    pd.testing.assert_frame_equal(to_events(events, CATALOGUE)[0], events)


def test_a_value_without_a_clear_unit_is_logged(caplog):
    to_events(frame("person_id,age,code,value\n1,40,weight,180"), CATALOGUE)
    assert "--unit weight=UNIT" in caplog.text


def test_dropped_rows_are_logged(caplog):
    to_events(frame("person_id,age,code,value\n1,40,sbp,120\n1,40,sbp,120\n1,41,sbp,1200"), CATALOGUE)
    assert "1 (outside the plausible range), 1 (duplicate)" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("person_id,age,code,value,unit\n1,40,ldl,1200,nmol/L", "ldl in nmol/L cannot be converted"),
        ("person_id,age,sex,code,value\n1,40,0,sbp,120", "either sex"),
        ("person_id,age,code\n1,40,ldl", "no column value"),
        ("person_id,date,code,value\n1,2020-01-01,ldl,100", "birth_date"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(ValueError, match=message):
        to_events(frame(text), CATALOGUE)
