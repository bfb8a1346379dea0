"""Readings in hospital are no labels and no usual level, and a day counts once."""

import pandas as pd
import pytest

import ehrbert
from ehrbert import EHRBertError
from ehrbert.cohort.design import COHORTS, Design
from ehrbert.readers import read
from ehrbert.study import open_study
from tests.worlds import FORMATS

PERSON = {"person": 1, "birth": pd.Timestamp("1990"), "sex": "F", "race": "white", "is_stated": True, "unit": "mmHg"}


def visit(number, start, setting, value, days=1, linked=True):
    start = pd.Timestamp(start)
    common = PERSON | {"setting": setting, "visit": number, "end": start + pd.Timedelta(days=days - 1)}
    common["age"] = start.year - 1990
    reading = {"kind": "measurement", "code": "8480-6", "value": value, "visit": number if linked else None}
    dates = pd.date_range(start, periods=days)
    return [common | {"kind": "visit", "date": start}, *(common | reading | {"date": date} for date in dates)]


def record(setting="inpatient", linked=True):
    rows = [row for year in range(2012, 2023) for row in visit(year, f"{year}-03-01", "outpatient", 135)]
    rows += visit(1, "2022-02-01", setting, 85, days=3, linked=linked) if setting else []
    return pd.DataFrame(rows).astype({"visit": "Int64"}).assign(death=pd.NaT)


def label(source, design):
    return open_study(read(source), design).cohort.labels[0, 0]


@pytest.mark.parametrize("linked", [True, False])
@pytest.mark.parametrize("setting", ["inpatient", "emergency"])
@pytest.mark.parametrize("write", FORMATS)
def test_a_stay_is_no_label_unless_asked_for(write, setting, linked, tmp_path):
    source = write(record(setting, linked), tmp_path)
    assert label(source, Design()) == 135
    assert label(source, Design(readings="all")) == label(source, COHORTS["paper"]) <= 110


def test_a_stay_is_counted_in_the_audit(tmp_path):
    audit = open_study(read(FORMATS[0](record(), tmp_path)), Design()).audit
    assert audit.iloc[-1].tolist() == ["kept readings", "dropped: of an inpatient or emergency visit", 3]


def test_a_source_of_stays_alone_names_the_option(tmp_path):
    with pytest.raises(EHRBertError, match="--readings all"):
        label(FORMATS[0](record().assign(setting="inpatient"), tmp_path), Design())


def test_a_day_counts_once():
    dates = ["2015-01-01", "2022-03-01", *pd.date_range("2022-05-01", periods=24, freq="h").astype(str)]
    table = pd.DataFrame({"id": 1, "dob": "1990-01-01", "date": dates, "sbp": [135, 135, *[85] * 24]})
    assert label(table, Design()) == 110


def test_a_stay_does_not_move_a_forecast(run, tmp_path):
    stay, clinic = (
        ehrbert.predict(run, FORMATS[0](rows, tmp_path), as_of="2022-02-05") for rows in (record(), record(None))
    )
    pd.testing.assert_frame_equal(stay, clinic)
    assert stay["forecast"][0] > 120
