import numpy as np
import pandas as pd
import pytest

import ehrbert
from ehrbert.cohort.followup import OUTCOMES
from ehrbert.commands.results import write_results
from ehrbert.evaluation.attrition import followup_table
from ehrbert.evaluation.experiment import Experiment
from ehrbert.evaluation.sensitivity import sensitivity_scores
from ehrbert.forecast.forecasts import Forecasts
from tests.study.conftest import shown, study_of

INDEX = {"index_date": "2010-01-01"}  # the label window is 2013


def experiment_of(study, forecast=130.0, **settings):
    """Everyone is scored, and gets the same forecast."""
    mean = np.full((len(study.asked), len(study.cohort.targets)), np.nan)
    mean[:, 0] = forecast
    fold = np.zeros(len(study.split), int)
    return Experiment.of("compare", settings, study, fold, {"ehrbert": Forecasts(mean)}, pd.DataFrame())


def outcomes(study, target="sbp"):
    table = followup_table(experiment_of(study)).set_index(["target", "outcome"])
    return table["people"][target][list(OUTCOMES)].tolist()


def omop(periods):
    """1 is measured, 2 dies, 3 comes back later, 4 and 5 are not seen again, and 6 died before the index date."""
    readings = [(person, "2009-06-01") for person in range(1, 7)] + [(1, "2013-06-01"), (3, "2016-06-01")]
    measurement = pd.DataFrame(readings, columns=["person_id", "measurement_date"])
    tables = {
        "person": pd.DataFrame({"person_id": range(1, 7), "year_of_birth": 1960}),
        "measurement": measurement.assign(measurement_concept_id=3004249, value_as_number=120),
        "death": pd.DataFrame({"person_id": [2, 5, 6], "death_date": ["2012-01-01", "2015-01-01", "2009-09-01"]}),
    }
    columns = ["person_id", "observation_period_start_date", "observation_period_end_date"]
    return tables | ({"observation_period": pd.DataFrame(periods, columns=columns)} if periods else {})


def test_everyone_eligible_has_one_outcome(tmp_path):
    assert outcomes(study_of(omop([]), **INDEX)) == [1, 1, 1, 2]
    assert outcomes(study_of(omop([]), **INDEX), "hdl") == [0, 1, 2, 2]
    periods = [(3, "2005-01-01", "2011-01-01"), (3, "2016-01-01", "2017-01-01"), (4, "2005-01-01", "2018-01-01")]
    periods += [(4, "2006-01-01", "2007-01-01"), (5, "2005-01-01", "2015-01-01"), (5, "2005-01-01", None)]
    audit = ehrbert.prepare(omop(periods), tmp_path / "prepared")
    assert audit.query("table == 'observation_period'")["rows"].tolist() == [5, 1]
    for source in (omop(periods), tmp_path / "prepared"):
        study = study_of(source, **INDEX)
        assert outcomes(study) == [1, 1, 2, 1]
    assert followup_table(experiment_of(study)).filter(like="mean_").isna().all().all()  # each would be of one person


def test_a_studys_death_and_its_days_account_for_people_and_are_no_events():
    visits = pd.DataFrame({"id": [1, 1, 2, 3, 4], "days": [0, 1300, 0, 0, 0], "baseline_age": 50, "sbp": 120})
    known = visits.assign(death=[1, 1, 1, 0, 0], days_to_death=[3000, 3000, 800, 5000, 100])
    study, plain = (study_of(table, index_visit=1) for table in (known, visits))
    assert (outcomes(study), outcomes(plain)) == ([1, 1, 1, 1], [1, 0, 0, 3])
    pd.testing.assert_frame_equal(study.data.events(), plain.data.events())


def test_framingham(public_data):
    study = study_of(public_data / "framingham" / "framingham.csv", index_visit=1, gap_years=5, window_years=2)
    assert outcomes(study) == [3922, 241, 271, 0]


def two_visits(size=6000):
    """The later value is 130 in the young and 160 in the old, who come back a quarter as often."""
    rng = np.random.default_rng(0)
    first = pd.DataFrame({"id": range(size), "age": rng.choice([30.0, 70.0], size), "code": "sbp", "value": 125.0})
    is_old = first["age"] > 50
    later = first.assign(age=first["age"] + 3.5, value=130.0 + 30 * is_old)
    return first, later[rng.random(size) < np.where(is_old, 0.2, 0.8)]


def test_weights_restore_the_error_among_everyone(tmp_path):
    experiment = experiment_of(study_of(pd.concat(two_visits()), index_visit=1), min_cell=0)
    weighted = sensitivity_scores(experiment).query("analysis == 'weighted'").iloc[0]
    assert experiment.metrics["bias"][0] == pytest.approx(-6, abs=0.7)
    assert weighted["bias"] == pytest.approx(-15, abs=0.5) and weighted["rmse"] == pytest.approx(450**0.5, abs=0.5)
    write_results(experiment, tmp_path)
    measured = len(experiment.rows)
    row = shown(tmp_path, "what-became-of-everyone").iloc[0]
    assert row.tolist()[1:5] == ["6,000", f"{measured:,} ({measured / 6000:.0%})", "0", "0"]
    ages = shown(tmp_path, "the-eligible-people").set_index("Row").loc["Age at the cut-off, years"]
    assert float(ages["Measured"].split()[0]) < 40 < 60 < float(ages["Record ends"].split()[0])
    summary = (
        f"miscalibrated for Systolic blood pressure ({-experiment.metrics['bias'][0]:.1f} mmHg too low on average)"
    )
    assert summary in (tmp_path / "report.html").read_text("utf-8")


def test_scores_by_whether_the_targets_treatment_started():
    first, later = two_visits(2000)
    later = later.assign(value=np.where(later["id"] < 500, 110.0, 130.0))

    def drug(name, ids, years):
        return first[first["id"].isin(ids)].assign(code=name, kind="drug", value=np.nan, age=first["age"] + years)

    drugs = [drug("lisinopril 10 mg", range(700), 1), drug("lisinopril 10 mg", range(500, 700), 0)]
    drugs += [drug("amlodipine", range(700, 900), 5), drug("ibuprofen", range(900, 1500), 1)]
    for rows, called, bias in ((drugs, "a blood pressure drug", 20), (drugs[-1:], "any drug", 0)):
        scores = sensitivity_scores(experiment_of(study_of(pd.concat([first, later, *rows]), index_visit=1)))
        found = scores.query("analysis == 'treatment'").set_index("group")["bias"]
        assert found[f"started {called}"] == bias and (found[f"did not start {called}"] == 0) == (bias == 20)


def test_the_forward_cut_off_follows_from_the_past_alone(events):
    def cutoffs(table):
        study = study_of(table, min_years=6)
        return pd.Series(study.checks.eligible.cutoff, study.person_ids[study.checks.eligible.person])

    whole = cutoffs(events)
    day = events["date"].to_numpy("datetime64[D]").astype(int)
    ends_there = (day <= events["person_id"].map(whole)) | (events["person_id"] == "p0")
    pd.testing.assert_series_equal(cutoffs(events[ends_there]), whole)
    assert len(whole) == 600


def test_a_report_checks_the_cut_off_the_horizon_and_the_inputs(tmp_path, events):
    ehrbert.train(events, tmp_path / "run", max_steps=5, min_cell=10, predictions=tmp_path / "each.csv")
    run, study = tmp_path / "run", study_of(events)
    page = (run / "report.html").read_text("utf-8")
    assert "looks ahead" in page and "rounded to the nearest 10" in page
    assert page.count("<b>Table ") + 1 == len(list(run.glob("tables/*.csv")))

    forward = study.checks.eligible[study.split[study.checks.eligible.person] == "held_out"]
    index = pd.DataFrame(
        {"person_id": study.person_ids[forward.person], "index_date": forward.cutoff.astype("datetime64[D]")}
    )
    scores = pd.read_csv(run / "sensitivity.csv").query("analysis == 'forward cut-off' and target == 'sbp'")
    for years in (1, 3, 5):
        forecast = ehrbert.predict(run, events, as_of=index, years=years).query("target == 'sbp'")["forecast"]
        forward.years[:] = years
        expected = np.nanmean((forecast.to_numpy() - study.cohort.labeller(forward)[:, 0]) ** 2) ** 0.5
        assert scores.query("model == 'ehrbert' and years == @years")["rmse"].item() == pytest.approx(
            expected, rel=1e-4
        )
    assert list(shown(run, "rmse-by-horizon"))[2:] == ["1 year", "2 years", "3 years", "4 years", "5 years"]

    rise = shown(run, "which-inputs-matter").set_index("Without")["SBP"].astype(float)
    assert min(rise["SBP"], rise["Early sign"]) > 15 and abs(rise["RxNorm/161"]) < 3
    held = shown(run, "characteristics").set_index(["Section", "Row"])["Training and tuning"]
    assert held["Common diagnoses", "Early sign"].endswith(("39%)", "40%)", "41%)", "42%)", "43%)"))
    assert ("Common drugs", "RxNorm/161") in held.index
