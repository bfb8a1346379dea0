import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeCV

import ehrbert
from ehrbert import EHRBertError
from ehrbert.baselines.ridge import RIDGE_PENALTIES
from ehrbert.baselines.tabular import Problem, forecast_baselines, ridge, trees
from ehrbert.cohort.design import Design
from ehrbert.cohort.splits import HELD_OUT
from ehrbert.commands.compare import MODELS
from ehrbert.evaluation import duration
from ehrbert.evaluation.metrics import bootstrap_rmse, regression_scores
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.training.presets import adjust
from tests.records import cohort_table


def test_every_model_is_scored_on_every_person_and_finished_folds_are_kept(tmp_path, caplog):
    events, out = cohort_table(240), tmp_path / "out"
    first = ehrbert.compare(events, out, folds=2, models="ridge,mean", max_steps=1)
    kept = {path: path.stat().st_mtime_ns for path in out.glob("folds/*.npz")}
    with caplog.at_level("INFO", "ehrbert"):
        metrics = ehrbert.compare(events, out, folds=2, max_steps=1)
    assert len(kept) == 4
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert set(metrics["model"]) == {*MODELS, "no_transformer"}
    assert len(MODELS) == 13
    assert (metrics["n"] == 240).all()
    assert metrics[["rmse", "minmax_rmse", "rmse_sd", "difference_low", "difference_high"]].notna().all().all()
    assert first.query("model == 'ridge'")["rmse"].tolist() == metrics.query("model == 'ridge'")["rmse"].tolist()
    assert (metrics.query("model == 'mean'")["difference_low"] > 0).all()
    assert pd.read_csv(out / "folds.csv").groupby(["model", "target"])["n"].sum().eq(240).all()
    assert "Method (missing %)" in caplog.text
    started = [line.partition(": ")[2] for line in caplog.messages if line.startswith("Fold ")]
    assert started[:4] == ["last_value, trees, mixed"] * 2 + ["ehrbert"] * 2 and started[-1] == "paper"
    assert caplog.text.index("will take roughly") < caplog.text.index("Fold 1")


def test_the_estimate_follows_the_schedule_and_the_length_of_records(monkeypatch):
    monkeypatch.setattr(duration, "trial_seconds", lambda **_: 0.02)
    short, long = (open_study(read(cohort_table(60, years=years)), Design()).cohort for years in (6, 18))

    def seconds(cohort, name, **budget):
        return sum(duration.seconds_to_fit(cohort, 10_000, [(name, adjust(MODELS[name], **budget))]).values())

    assert seconds(long, "paper") > 2 * seconds(short, "paper") > 10 * seconds(short, "paper", max_steps=10)
    assert seconds(long, "paper") > seconds(long, "retain") > seconds(long, "ehrbert") > seconds(long, "ridge")
    assert list(map(duration.in_words, (5, 2280, 7000, 4e5))) == ["1 minute", "40 minutes", "2 hours", "5 days"]


def test_folds_of_other_data_or_settings_are_never_reused(tmp_path):
    events, out = cohort_table(150), tmp_path / "out"
    before = ehrbert.compare(events, out, folds=2, models=["mean"])
    changed = events.assign(value=events["value"] * 1.1)
    for table, options in ((changed, {}), (events, {"seed": 1}), (events, {"gap_years": 2})):
        with pytest.raises(EHRBertError, match="other data or settings"):
            ehrbert.compare(table, out, folds=2, models=["mean"], **options)
    after = ehrbert.compare(changed, out, folds=2, models=["mean"], overwrite=True)
    np.testing.assert_allclose(after["rmse"], 1.1 * before["rmse"], rtol=1e-3)


def test_a_refused_comparison_leaves_nothing(tmp_path):
    with pytest.raises(EHRBertError, match="unknown model 'lasso'"):
        ehrbert.compare(cohort_table(20), tmp_path / "out", models="ridge,lasso")
    with pytest.raises(EHRBertError, match="too small"):
        ehrbert.compare(cohort_table(20), tmp_path / "out", folds=2, models="ridge")
    assert not list(tmp_path.iterdir())


def problem_of(function):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(1200, 6))
    labels = function(table) + rng.normal(0, 0.5, 1200)
    return Problem(table[:1000], labels[:1000], np.zeros(6, dtype=bool), 0), table[1000:], labels[1000:]


def test_ridge_agrees_with_scikit_learn():
    problem, asked, _ = problem_of(lambda table: 0.1 * table[:, 0])
    scale = problem.known.std(axis=0)
    expected = RidgeCV(alphas=RIDGE_PENALTIES).fit(problem.known / scale, problem.labels).predict(asked / scale)
    np.testing.assert_allclose(ridge(problem).forecast(asked, None), expected, atol=1e-8)


def test_ridge_penalises_a_targets_own_history_less_and_leaves_each_row_out():
    rng = np.random.default_rng(0)
    known, own = rng.normal(size=(150, 60)).astype(np.float32), np.arange(60) < 4
    labels = known[:, :4].sum(axis=1) + rng.normal(size=150)
    scaled = known / known.std(axis=0) * np.where(own, 10, 1)
    expected = RidgeCV(alphas=RIDGE_PENALTIES, store_cv_results=True).fit(scaled, labels)
    fit = ridge(Problem(known, labels, own, seed=0))
    np.testing.assert_allclose(fit.forecast(known, None), expected.predict(scaled), atol=1e-4)
    assert ((fit.left_out - labels) ** 2).mean() == pytest.approx(expected.cv_results_.mean(axis=0).min(), rel=1e-4)


def test_targets_that_are_fitted_side_by_side_get_the_same_forecasts(export, monkeypatch):
    study, found = open_study(read(export), Design(max_visits=12)), []
    is_held_out = study.split == HELD_OUT
    for threads in (1, 2):
        monkeypatch.setattr("torch.get_num_threads", lambda threads=threads: threads)
        monkeypatch.setattr("torch.set_num_threads", id)
        fits = forecast_baselines(study, ~is_held_out, study.rows_of(is_held_out), ["ridge"], MODELS["ridge"], 0)
        found.append(fits["ridge"].mean)
    assert (~np.isnan(found[0])).any(axis=0).sum() > 2
    np.testing.assert_allclose(*found, rtol=1e-4)


def test_trees_find_what_a_line_cannot():
    problem, asked, labels = problem_of(lambda table: 2 * np.abs(table[:, 0]))
    errors = [regression_scores(fit(problem).forecast(asked, None), labels)["rmse"] for fit in (trees, ridge)]
    assert errors[0] < 0.6 < errors[1]


def test_a_large_cohort_is_resampled_in_groups_with_the_same_spread(monkeypatch):
    errors = np.sort(np.random.default_rng(0).normal(size=(6000, 1)), axis=0)  # their order must not narrow it
    each = bootstrap_rmse(errors)
    monkeypatch.setattr("ehrbert.evaluation.metrics.MOST_RESAMPLED", 500)
    grouped = bootstrap_rmse(errors)
    assert not np.array_equal(grouped, each)
    assert grouped.mean() == pytest.approx(each.mean(), rel=0.002)
    assert grouped.std() == pytest.approx(each.std(), rel=0.12)


def test_the_bootstrap_is_paired():
    errors = np.random.default_rng(0).normal(size=300)
    draws = bootstrap_rmse(np.stack([errors, 1.01 * errors], axis=1))
    assert (draws[:, 1] > draws[:, 0]).all()
    assert draws[:, 0].std() == pytest.approx(errors.std() / np.sqrt(600), rel=0.2)


def test_the_metric_loads_in_evaluate_and_keeps_forecasts_off_the_disk(tmp_path, monkeypatch):
    evaluate = pytest.importorskip("evaluate")
    monkeypatch.setattr(evaluate.config, "HF_MODULES_CACHE", tmp_path / "modules")
    metric = evaluate.load(ehrbert.METRIC, cache_dir=str(tmp_path / "cache"))
    metric.add_batch(predictions=[[1, 5], [2, 5], [6, 5]], references=[[0, np.nan], [2, 3], [4, np.nan]])
    assert not list(tmp_path.rglob("*.arrow"))
    scores = metric.compute()
    assert (scores["n"], scores["mae"], scores["missing_rate"]) == ([3, 1], [1, 2], [0, pytest.approx(2 / 3)])
    assert [scores[name][0] for name in ("rmse", "r2", "minmax_rmse")] == pytest.approx(
        [(5 / 3) ** 0.5, 3 / 8, (5 / 3) ** 0.5 / 4]
    )
