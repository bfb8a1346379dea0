import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import ehrbert
from ehrbert import EHRBertError
from ehrbert.checkpoint import load_checkpoint
from ehrbert.cli import build_app
from ehrbert.cohort.design import Design
from ehrbert.cohort.splits import HELD_OUT, assign_folds, assign_splits
from ehrbert.commands.evaluate import site_baselines
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.training import stages


def clinic(people, seed=0):
    """Older people with a pressure 25 mmHg above the simulated one, read in 2010, 2012 and 2016, and a local code."""
    rng, ids = np.random.default_rng(seed), [f"p{number}" for number in range(people)]
    level = rng.normal(145, 10, people)
    pressures = [
        pd.DataFrame({"person_id": ids, "date": date, "code": "sbp", "value": level + rng.normal(0, 5, people)})
        for date in ("2010-01-01", "2012-01-01", "2016-03-01")
    ]
    local = pd.DataFrame({"person_id": ids, "date": "2011-01-01", "code": "local code"})
    return pd.concat([*pressures, local], ignore_index=True).assign(birth_date="1950-01-01", sex="F")


def by_model(metrics):
    return metrics[metrics["target"] == "sbp"].set_index("model")


@pytest.fixture(scope="module")
def recalibrated(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("recalibrated")
    ehrbert.evaluate(run / "model", clinic(400), out, recalibrate=True)
    return out


def test_everyone_is_scored_beside_the_baselines(run, tmp_path):
    clinic(60).assign(birth_date="1975-01-01").to_csv(source := tmp_path / "site.csv", index=False)
    arguments = ["evaluate", run / "model", source, "--out", tmp_path / "out", "--index-date", "2012-06-01"]
    assert CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    scores = by_model(pd.read_csv(tmp_path / "out" / "metrics.csv"))
    assert scores["n"].to_dict() == dict.fromkeys(["ehrbert", "mean", "last_value", "ridge", "trees", "mixed"], 60)
    forecasts = ehrbert.predict(run / "model", source, as_of="2012-06-01").query("target == 'sbp'")
    errors = forecasts.set_index("person_id")["forecast"] - clinic(60)[120:180].set_index("person_id")["value"]
    assert scores.loc["ehrbert", "rmse"] == pytest.approx(np.sqrt((errors**2).mean()), rel=1e-4)
    assert (tmp_path / "out" / "report.html").exists()
    assert not (tmp_path / "out" / "model").exists()


def test_no_baseline_sees_the_label_of_someone_whom_it_scores():
    table = clinic(50)
    studies = [open_study(read(table), Design())]
    table.loc[100, "value"] += 40  # the label of p0
    studies.append(open_study(read(table), Design()))
    fold, rows = assign_folds(studies[0].person_ids, 5), np.arange(50)
    before, after = (site_baselines(study, fold, rows, seed=0) for study in studies)
    person = studies[0].person_ids.tolist().index("p0")
    for name in ("mean", "last_value", "ridge", "trees"):
        for part in ("mean", "lower", "upper"):
            assert getattr(before[name], part)[person, 0] == getattr(after[name], part)[person, 0]
    assert (before["mean"].mean[:, 0] != after["mean"].mean[:, 0]).any()


@pytest.mark.parametrize(("people", "baselines"), [(12, ["mean", "last_value"]), (1, ["last_value"])])
def test_a_site_too_small_for_fitted_baselines_is_still_scored(run, tmp_path, caplog, people, baselines):
    with caplog.at_level("INFO", "ehrbert"):
        scores = by_model(ehrbert.evaluate(run / "model", clinic(people), tmp_path))
    assert "No scores are shown" in caplog.text and "RMSE" not in caplog.text
    assert scores["n"].to_dict() == dict.fromkeys(["ehrbert", *baselines], people)
    assert pd.read_csv(tmp_path / "shifts.csv").empty


def test_unknown_codes_and_shifts_are_counted(recalibrated):
    unknown = pd.read_csv(recalibrated / "unknown.csv").set_index("kind")
    assert unknown.to_dict("index") == {
        "conditions": {"events": 400, "unknown_events": 400, "share": 1},
        "measurements": {"events": 800, "unknown_events": 0, "share": 0},
    }
    (shift,) = pd.read_csv(recalibrated / "shifts.csv").itertuples()
    assert (shift.measurement, shift.people) == ("sbp", 400)
    assert shift.mean == pytest.approx(clinic(400)["value"][400:800].mean(), abs=0.2)
    assert shift.shift_in_sd == pytest.approx((shift.mean - shift.training_mean) / shift.training_sd)
    assert shift.shift_in_sd > 1


def test_recalibration_mends_bias_and_coverage(recalibrated):
    scores, (row,) = (
        by_model(pd.read_csv(recalibrated / "metrics.csv")),
        pd.read_csv(recalibrated / "recalibration.csv").itertuples(),
    )
    assert abs(scores.loc["recalibrated", "bias"]) < 2 < abs(scores.loc["ehrbert", "bias"])
    assert [row.rmse_before, row.rmse_after] == pytest.approx(scores.loc[["ehrbert", "recalibrated"], "rmse"].tolist())
    assert row.rmse_after < row.rmse_before
    assert 0.8 < row.coverage_after < 0.98


def test_the_copy_is_fitted_on_people_other_than_those_scored(run, recalibrated, tmp_path):
    table = clinic(400)
    held_out = assign_splits(table["person_id"]) == HELD_OUT
    scores = ehrbert.evaluate(
        run / "model", table.assign(value=table["value"] + 30 * held_out), tmp_path, recalibrate=True
    )
    assert set(scores["n"]) == {table["person_id"][held_out].nunique()}
    first, second = ((folder / "model" / "processor_config.json").read_text() for folder in (recalibrated, tmp_path))
    assert first == second
    assert json.loads(first)["calibration"]["sbp"]["shift"] != 0


def test_the_copy_gives_the_scores_that_were_reported(recalibrated, tmp_path):
    again = by_model(ehrbert.evaluate(recalibrated / "model", clinic(400), tmp_path))
    reported = by_model(pd.read_csv(recalibrated / "metrics.csv"))
    columns = ["n", "rmse", "coverage"]
    assert again.loc["ehrbert", columns].tolist() == pytest.approx(reported.loc["recalibrated", columns].tolist())


def test_on_its_own_source_a_model_is_scored_on_held_out_people_alone(run, export, tmp_path):
    ehrbert.prepare(export, tmp_path / "prepared")
    scores, trained = ehrbert.evaluate(run, tmp_path / "prepared", tmp_path / "out"), pd.read_csv(run / "metrics.csv")
    columns = ["target", "n", "rmse"]
    pd.testing.assert_frame_equal(
        *(table[table["model"] == "ehrbert"][columns].reset_index(drop=True) for table in (scores, trained))
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recalibrate": True}, "too small to recalibrate"),
        ({"gap_years": 20}, "cannot forecast 20 years"),
        ({"recalibrate": True, "window_years": 2}, "--window-years"),
        ({"epochs": 1}, "--epochs"),
    ],
)
def test_what_cannot_be_done_is_refused_and_leaves_nothing(run, tmp_path, options, message):
    with pytest.raises(EHRBertError, match=message):
        ehrbert.evaluate(run / "model", clinic(25), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_cohort_that_is_forecast_in_parts_gets_the_same_forecasts(run, export, monkeypatch):
    study, (model, processor) = open_study(read(export), Design()), load_checkpoint(run)
    rows = study.rows_of(study.split == "held_out")
    whole = stages.forecast_cohort(model, processor, study, rows, "ehrbert")
    monkeypatch.setattr(stages, "ROWS_AT_ONCE", len(rows) // 3 + 1)
    for name, found in stages.forecast_cohort(model, processor, study, rows, "ehrbert").items():
        assert found.arrays().keys() == whole[name].arrays().keys()
        for key, values in found.arrays().items():
            np.testing.assert_allclose(values, whole[name].arrays()[key], atol=0.01, err_msg=key)
