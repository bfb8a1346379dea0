import logging
import mmap
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import pipeline

import ehrbert
from ehrbert import EHRBertError
from ehrbert.checkpoint import load_checkpoint
from ehrbert.forecast.forecasts import point_forecasts
from ehrbert.readers import read
from tests.records import cohort_table

NUMBERS = ["forecast", "lower", "upper", "p_ge_130"]
few = settings(max_examples=6)


@pytest.fixture(scope="module")
def model(table_run):
    return table_run / "model"


@pytest.fixture(scope="module")
def people():
    return cohort_table(12, seed=5)


def forecasts(model, events, **options):
    return ehrbert.predict(model, events, **options).set_index(["person_id", "target"]).sort_index()


def assert_same(first, second):
    assert first["forecast"].notna().any()
    pd.testing.assert_frame_equal(first[NUMBERS], second[NUMBERS], atol=1e-3, rtol=0)


@few
@given(as_of=st.dates(pd.Timestamp("2006-01-01").date(), pd.Timestamp("2013-01-01").date()))
def test_events_after_the_cut_off_change_nothing(model, people, as_of):
    later = people["date"] > pd.Timestamp(as_of)
    tomorrow = people[~later].assign(date=pd.Timestamp(as_of) + pd.Timedelta(days=1), code="sbp", value=220)
    changed = pd.concat([people.assign(value=people["value"] + 20 * later), tomorrow])
    assert_same(forecasts(model, changed, as_of=as_of), forecasts(model, people[~later], as_of=as_of))


@few
@given(seed=st.integers(0, 999), kept=st.sets(st.integers(0, 11), min_size=1))
def test_row_order_and_other_people_change_nothing(model, people, seed, kept):
    ids = [f"p{number}" for number in kept]
    some = forecasts(model, people[people["person_id"].isin(ids)].sample(frac=1, random_state=seed))
    assert_same(some, forecasts(model, people).loc[some.index])


def test_a_forecast_survives_a_save_and_a_load_in_a_new_process(model, people, tmp_path):
    network, processor = load_checkpoint(model)
    network.save_pretrained(tmp_path / "copy")
    processor.save_pretrained(tmp_path / "copy")
    people.to_csv(tmp_path / "events.csv", index=False)
    command = [sys.executable, "-m", "ehrbert", "predict", "copy", "events.csv", "--out", "forecasts.csv"]
    subprocess.run(command, cwd=tmp_path, check=True)
    written = pd.read_csv(tmp_path / "forecasts.csv")
    assert list(written)[:10] == "person_id as_of age target years forecast lower upper unit note".split()  # noqa: SIM905
    assert_same(written.set_index(["person_id", "target"]).sort_index(), forecasts(model, people))
    assert written["as_of"][written["person_id"] == "p0"].iloc[0] == str(
        people["date"][people["person_id"] == "p0"].max().date()
    )


@pytest.mark.parametrize("name", ["forecasts.csv", "forecasts.parquet"])
def test_shards_threads_and_pieces_of_the_file_change_nothing(model, people, tmp_path, monkeypatch, name):
    data = read(pd.concat([people, people.head(1).assign(person_id="no events", date=pd.NaT, birth_date=pd.NaT)]))
    whole, (events,) = ehrbert.predict(model, data), data.shards()
    shards = [events.filter(events["subject_id"].to_numpy() % 3 == number) for number in range(3)]
    monkeypatch.setattr("ehrbert.commands.forecasting.ROWS_AT_ONCE", 22)
    cores = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        returned = ehrbert.predict(model, replace(data, parts=shards), tmp_path / name)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(cores)
    pd.testing.assert_frame_equal(returned, whole, atol=1e-3)
    assert returned["person_id"].unique().tolist() == data.people.sort_values("subject_id")["person_id"].tolist()
    if name.endswith(".csv"):
        written = pd.read_csv(tmp_path / name, parse_dates=["as_of"]).fillna({"note": ""})
    else:
        written = pd.read_parquet(tmp_path / name)
    pd.testing.assert_frame_equal(written.astype({"as_of": "datetime64[s]"}), returned, rtol=1e-12)


def test_where_there_is_no_honest_forecast_a_note_says_why(model, people, caplog):
    stranger = people.head(1).assign(person_id="007", code="unheard of", value=np.nan)
    late = people.head(1).assign(person_id="late", date=pd.Timestamp("2020-01-01"))
    old = people[people["person_id"] == "p1"].assign(
        person_id="old", birth_date=pd.Timestamp("1910-01-01"), race="asian"
    )
    with caplog.at_level(logging.WARNING, "ehrbert"):
        found = forecasts(model, pd.concat([people, stranger, late, old]), as_of="2012-01-01")
    assert len(found) == 15 * 11
    for row, note in {
        ("007", "sbp"): "nothing in the history",
        ("late", "sbp"): "no events",
        ("p0", "hdl"): "too few labels",
    }.items():
        assert note in found.loc[row, "note"]
        assert found.loc[row, NUMBERS].isna().all()
    assert "outside the ages" in found.loc[("old", "sbp"), "note"]
    assert found.loc[("p0", "sbp"), "note"] == ""
    assert "1 of" in caplog.text
    assert "whose race" in caplog.text


def test_an_interval_is_wider_for_a_sparse_or_stale_history_or_a_far_horizon(model, people):
    def width(events, **options):
        found = forecasts(model, events, **{"as_of": "2014-12-31"} | options).xs("sbp", level="target")
        return (found["upper"] - found["lower"]).mean()

    full = width(people)
    assert width(people[people["date"] > "2013-12-01"]) > full
    assert width(people, as_of="2020-01-01") > full
    assert width(people, years=5) > width(people, years=1)


def test_probabilities_fall_with_the_threshold_and_agree_with_the_interval(model):
    found = forecasts(model, cohort_table(200, seed=6)).xs("sbp", level="target")
    assert (found["p_ge_120"] >= found["p_ge_130"]).all()
    assert (found["p_ge_130"] >= found["p_ge_140"]).all()
    assert ((found["p_ge_130"] > 0.95) == (found["lower"] > 130)).all()
    assert ((found["p_ge_130"] < 0.05) == (found["upper"] < 130)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"years": 8}, "covered 1 to 5"), ({"years": 0.5}, "covered 1 to 5"), ({"as_of": "01/02/2010"}, "YYYY-MM-DD")],
)
def test_a_request_that_cannot_be_met_is_refused_and_writes_nothing(model, people, tmp_path, options, message):
    with pytest.raises(EHRBertError, match=message):
        ehrbert.predict(model, people, tmp_path / "new" / "forecasts.csv", **options)
    assert not list(tmp_path.iterdir())


def test_a_date_is_refused_for_records_that_give_only_ages(model):
    ages = pd.DataFrame({"person_id": "a", "age": [50.0, 51.5], "code": "sbp", "value": [120, 130]})
    found = forecasts(model, ages).loc[("a", "sbp")]
    assert (found["age"], pd.isna(found["as_of"])) == (51.5, True)
    with pytest.raises(EHRBertError, match="ages and no dates"):
        ehrbert.predict(model, ages, as_of="2020-01-01")


def test_forecasts_stay_in_range_and_agree_whatever_the_network_says(run):
    processor = load_checkpoint(run / "model")[1]
    logits = np.random.default_rng(0).normal(0, 2, (2000, len(processor.targets)))
    found = pd.DataFrame(point_forecasts(processor, logits), columns=processor.target_names)
    assert (found["sbp"] > found["dbp"]).all()
    assert found["triglycerides"].min() == 15
    gap = found["total_cholesterol"] - found["hdl"] - found["non_hdl"]
    assert gap[found["non_hdl"] > 20].abs().max() <= 3.001


@pytest.mark.parametrize(
    "name",
    ["nafld/events.csv.gz", "framingham/framingham.csv", "fhir_synthea_r4", "meds_mimic_demo", "synthea_csv"]
    + [f"omop_{name}" for name in ("synthea27nj", "gibleed", "all_of_us")],
)
def test_every_public_set_gets_forecasts(run, public_data, name):
    found = ehrbert.predict(run / "model", public_data / name)
    assert (found.groupby("person_id").size() == 11).all()
    assert (found["forecast"].notna() | (found["note"] != "")).all()
    given = found.dropna(subset="forecast")
    assert len(given)
    assert ((given["lower"] <= given["forecast"]) & (given["forecast"] <= given["upper"])).all()


def test_nobody_far_from_a_targets_ages_gets_numbers_and_no_child_gets_thresholds(table_run):
    model, processor = load_checkpoint(table_run)
    low, high = processor.calibration["sbp"]["ages"]
    assert 25 < low < 45 < high < 65
    processor.calibration["dbp"]["ages"] = [2, high]
    events = pd.DataFrame({"person_id": list("abcde"), "age": [5, 20.5, 45, high + 5, high + 11]})
    table = pipeline("ehr-forecast", model=model)(events.assign(code="sbp", value=120)).sort_values("person_id")
    sbp, dbp = (table[table["target"] == name] for name in ("sbp", "dbp"))
    assert sbp["forecast"].notna().tolist() == [False, low < 30.5, True, True, False]
    assert sbp["note"].str.contains("outside the ages").tolist() == [True, True, False, True, True]
    assert dbp["forecast"].notna().tolist() == [True, True, True, True, False]
    assert dbp["p_ge_80"].notna().tolist() == [False, True, True, True, False]
    assert "adult thresholds" in dbp["note"].iloc[0]


def test_a_death_without_a_date_ends_the_forecasts(table_run):
    events = pd.DataFrame(
        {"id": 1, "dob": "1965-01-01", "date": ["2010-01-01", "2012-01-01"], "sbp": 120, "died": "yes"}
    )
    notes = [ehrbert.predict(table_run, events, as_of=date)["note"][0] for date in (None, "2013-01-01", "2011-01-01")]
    assert notes == ["the record holds a death"] * 2 + [""]


@pytest.mark.parametrize(("name", "options"), [("predict", {}), ("predict", {"draws": 7}), ("risks", {})])
def test_a_large_table_that_is_written_stays_on_disk_and_is_the_same(run, export, tmp_path, monkeypatch, name, options):
    expected = getattr(ehrbert, name)(run, export, **options)
    monkeypatch.setattr("ehrbert.commands.forecasting.ROWS_AT_ONCE", 1500)
    found = getattr(ehrbert, name)(run, export, tmp_path / "table.parquet", **options)
    pd.testing.assert_frame_equal(found, expected)
    owner = found["age"].to_numpy()
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner, mmap.mmap)
    assert [path.name for path in tmp_path.iterdir()] == ["table.parquet"]
    found.loc[0, "age"] = 1.0
    assert found["age"].iloc[0] == 1
