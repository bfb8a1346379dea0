import itertools
import json
import subprocess
import sys
import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import ehrbert
from ehrbert import EHRBertError
from ehrbert.cohort.design import Design
from ehrbert.cohort.splits import assign_splits
from ehrbert.readers import read
from ehrbert.study import open_study
from ehrbert.training.presets import FORECAST, PAPER, Recipe, Stage, adjust
from ehrbert.training.sampler import LengthSampler
from ehrbert.training.stages import fit, forecast_cohort
from ehrbert.training.task import build_task
from tests.records import cohort_table


def task_of(events, recipe=FORECAST):
    study = open_study(read(events), Design())
    return build_task(study, study.split, adjust(recipe, max_steps=3), seed=0)


def test_the_forecasts_beat_the_last_value_and_their_intervals_cover(table_run):
    metrics = pd.read_csv(table_run / "metrics.csv")
    assert list(metrics)[:8] == ["model", "target", "unit", "n", "rmse", "mae", "r2", "coverage"]
    sbp = metrics[metrics["target"] == "sbp"].set_index("model")
    assert list(sbp.index) == ["ehrbert", "no_transformer", "mean", "last_value", "ridge", "trees", "mixed"]
    assert sbp["rmse"]["ehrbert"] < 1.03 * sbp["rmse"]["ridge"] < sbp["rmse"]["last_value"] < sbp["rmse"]["mean"]
    assert sbp["rmse"]["trees"] < 0.75 * sbp["rmse"]["last_value"]
    assert 0.84 < sbp["coverage"]["ehrbert"] < 0.96
    thresholds = pd.read_csv(table_run / "thresholds.csv").query("model == 'ehrbert'")
    thresholds = thresholds.set_index(["target", "threshold", "people"]).sort_index()
    assert thresholds.loc[("sbp", "p_ge_130", "everyone"), "auroc"] > 0.9
    assert thresholds.loc[("sbp", "p_ge_130", "everyone"), "calibration_error"] < 0.06
    assert (
        thresholds.loc[("sbp", "p_ge_130", "normal today"), "n"] < thresholds.loc[("sbp", "p_ge_130", "everyone"), "n"]
    )


@pytest.mark.parametrize("rate", [3e-3, 0])
def test_the_encoder_learns_what_only_the_order_of_codes_tells(rate, tmp_path):
    """Everyone has the same two codes and no reading to go by, and this head sees nothing but the encoder."""
    ids = np.arange(400)
    events = pd.concat(
        pd.DataFrame({"person_id": ids, "age": age, "code": code, "value": value})
        for age, code, value in [
            (30 + ids % 2, "first", np.nan),
            (31 - ids % 2, "second", np.nan),
            (36, "sbp", 120 + 20 * (ids % 2) + np.random.default_rng(0).normal(size=len(ids))),
        ]
    )
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    stage = Stage(epochs=30, learning_rate=rate, batch_size=32, patience=30)
    study = open_study(read(events), Design())
    task = build_task(study, study.split, Recipe(config=shape | {"head": "linear"}, finetuning=stage), seed=0)
    model = task.finetuning_model()
    model.head.weight.data.normal_(std=0.1)
    model.head.requires_grad_(False)  # so that only the encoder can learn
    rows = np.flatnonzero(study.split[study.cohort.windows.person] == "held_out")
    found = forecast_cohort(fit(task, tmp_path, model).model, task.processor, study, rows, "model")["model"]
    rmse = np.sqrt(np.nanmean((found.mean - study.cohort.labels[rows]) ** 2))
    assert rmse < 3 if rate else rmse > 8


def test_pretraining_learns_to_name_a_masked_code(tmp_path):
    """Each code comes with its partner, so that only attention can beat the 2.3 of guessing among ten."""
    ids = np.arange(600)
    events = [pd.DataFrame({"person_id": ids, "age": 30, "code": [f"{kind}{n % 10}" for n in ids]}) for kind in "ab"]
    events.append(pd.DataFrame({"person_id": ids, "age": 36, "code": "sbp", "value": 120 + ids % 7}))
    recipe = adjust(FORECAST, pretraining_epochs=60, epochs=0.01)
    study = open_study(read(pd.concat(events)), Design())
    curves = fit(build_task(study, study.split, recipe, seed=0), tmp_path).curves
    assert curves.query("stage == 'pre-training'")["tuning_loss"].min() < 1


def test_held_out_people_reach_nothing_that_is_fitted_and_a_seed_repeats(tmp_path):
    events = cohort_table(300)
    held_out = assign_splits(events["person_id"]) == "held_out"
    changed = events.assign(value=events["value"] + 40 * held_out * np.random.default_rng(0).random(len(events)))
    theirs = (changed[held_out].assign(code=code, value=np.nan) for code in ("theirs alone", "early sign"))
    changed = pd.concat([changed, *theirs])
    first, second = fit(task_of(events), tmp_path / "first"), fit(task_of(changed), tmp_path / "second")
    assert first.processor.to_dict() == second.processor.to_dict()
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


def test_nothing_after_the_cut_off_is_ever_an_input_of_the_paper_preset():
    events = cohort_table(300)
    late = events["date"] > events.groupby("person_id")["date"].transform("max") - pd.Timedelta(days=1461)
    future = [events[late].assign(code="future code", value=np.nan), events[late].assign(code="future lab", value=1.0)]
    changed = pd.concat(
        [events.assign(value=events["value"] + 9 * late), *future, events[late].assign(code="early sign", value=np.nan)]
    )
    first, second = task_of(events, PAPER), task_of(changed, PAPER)
    assert first.processor.tokenizer.get_vocab() == second.processor.tokenizer.get_vocab()
    assert first.processor.measurements == second.processor.measurements
    rows = np.arange(len(first.windows))
    for name in ("input_ids", "values", "times"):
        assert torch.equal(first.encoded.batch(rows)[name], second.encoded.batch(rows)[name])


def test_masking_takes_15_percent_of_codes_80_10_10_and_hides_their_values():
    task = task_of(cohort_table(1500), PAPER)
    data = task.pretraining_data()[0]
    rows, collator = (
        list(range(len(data))) * 5,
        ehrbert.EHRBertCollator(task.processor, mlm=True, seed=0, only_masked=True),
    )
    batch, plain = collator(data.to_dataset().select(rows).to_list()), data.__getitems__(rows)["input_ids"]
    assert torch.equal(collator(data.__getitems__(rows))["input_ids"], batch["input_ids"])
    masked, codes = batch["labels"] != -100, plain > 5
    assert not (masked & ~codes).any()
    assert torch.equal(masked.gather(1, batch["places"]).sum(1), masked.sum(1))
    assert torch.equal(batch["labels"][masked], plain[masked])
    assert torch.equal(batch["input_ids"][~masked], plain[~masked])
    assert not batch["values"][masked].any()
    hidden, kept = (
        (batch["input_ids"][masked] == 5).float().mean(),
        (batch["input_ids"] == plain)[masked].float().mean(),
    )
    assert [float(masked.sum() / codes.sum()), float(hidden), float(kept)] == pytest.approx([0.15, 0.8, 0.1], abs=0.015)


def test_the_sampler_gives_each_window_once_in_batches_of_like_length():
    lengths = np.random.default_rng(0).integers(2, 500, 1003)
    sampler = LengthSampler(lengths, batch_size=10, seed=0, epoch=itertools.count().__next__)
    first = list(sampler)
    assert sorted(first) == list(range(1003))
    assert list(sampler) != first
    assert np.ptp(lengths[first[:1000]].reshape(-1, 10), axis=1).mean() < 10


def test_inputs_that_are_left_out_change_nothing(tmp_path):
    events = cohort_table(300)
    ehrbert.train(events, tmp_path / "run", without="race, drugs,age", max_steps=3)
    other = events[events["code"] != "RxNorm/161"].assign(race="white", birth_date=pd.Timestamp("1960-01-01"))
    first, second = (ehrbert.predict(tmp_path / "run/model", table)["forecast"] for table in (events, other))
    np.testing.assert_allclose(first, second, atol=1e-4)
    assert "RxNorm" not in (tmp_path / "run/model/tokenizer.json").read_text()


def test_a_model_can_do_without_any_measurement(tmp_path):
    fitted = fit(task_of(cohort_table(300), replace(FORECAST, without=("measurements",))), tmp_path)
    assert not fitted.processor.measurements
    assert np.isfinite(fitted.curves["tuning_loss"].dropna()).all()


def test_the_paper_preset_trains_and_forecasts_only_its_own_horizon(tmp_path):
    events = cohort_table(200)
    metrics = ehrbert.train(events, tmp_path / "run", preset="paper", max_steps=2)
    config = json.loads((tmp_path / "run/model/config.json").read_text())
    assert "paper" in set(metrics["model"])
    assert (config["hidden_size"], config["head"], config["use_values"]) == (288, "mtr", False)
    assert ehrbert.predict(tmp_path / "run/model", events.head(10))["forecast"].count() == 2
    with pytest.raises(EHRBertError, match="only 3 years"):
        ehrbert.predict(tmp_path / "run/model", events.head(10), years=2)


def test_a_loss_that_is_not_finite_is_an_error(tmp_path):
    task = task_of(cohort_table(200))
    task.recipe = replace(task.recipe, finetuning=replace(task.recipe.finetuning, learning_rate=1e30, warmup=0))
    with pytest.raises(EHRBertError, match="stopped being finite"):
        fit(task, tmp_path)


def test_a_finished_result_is_not_overwritten_unasked(table, table_run):
    with pytest.raises(EHRBertError, match="--overwrite"):
        ehrbert.train(table, table_run)


@pytest.mark.parametrize(
    ("name", "message"),
    [("omop_gibleed", "no measurement holds a usable value"), ("omop_synthea27nj", "too small to train on")],
)
def test_data_that_cannot_be_learnt_from_is_refused_and_leaves_nothing(public_data, tmp_path, name, message):
    with pytest.raises(EHRBertError, match=f"{name}: {message}"):
        ehrbert.train(public_data / name, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_the_command_ends_on_one_line_and_a_failing_status(tmp_path):
    cohort_table(50).to_csv(tmp_path / "events.csv", index=False)
    command = [sys.executable, "-m", "ehrbert", "train", "events.csv", "--out", "run", "--min-visits", "99"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert (
        done.stderr
        == "error: events.csv: the cohort is empty: none of the remaining 50 people has at least 99 visits\n"
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "options", "targets"),
    [("fhir_synthea_r4", {}, 10), ("framingham/framingham.csv", {"gap_years": 5, "window_years": 2}, 8)],
)
def test_public_sets_train(public_data, tmp_path, name, options, targets):
    metrics = ehrbert.train(public_data / name, tmp_path / "run", max_steps=3, **options)
    rmse = metrics.pivot(index="target", columns="model", values="rmse")
    assert len(rmse) == targets
    assert (rmse["ehrbert"] / rmse["last_value"]).mean() < 1


def test_the_demo_says_that_it_is_synthetic(tmp_path, caplog):
    with caplog.at_level("INFO", "ehrbert"):
        ehrbert.demo(tmp_path / "demo", patients=150)
    assert "synthetic" in caplog.text
    assert ".ehrbert-partial" not in caplog.text
    assert {"model", "metrics.csv", "report.html", "synthetic"} <= {path.name for path in (tmp_path / "demo").iterdir()}
    assert pd.read_csv(tmp_path / "demo/forecasts.csv")["forecast"].count() >= 300


def test_the_encoded_windows_are_freed_before_the_baselines_need_their_memory(tmp_path, monkeypatch):
    seen = []

    def watch(task, folder):
        seen.append(weakref.ref(task.encoded))
        return fit(task, folder)

    def stop(*_):
        raise EHRBertError("held" if seen[0]() else "freed")

    monkeypatch.setattr("ehrbert.commands.train.fit", watch)
    monkeypatch.setattr("ehrbert.commands.train.score_held_out", stop)
    with pytest.raises(EHRBertError, match="freed"):
        ehrbert.train(cohort_table(200), tmp_path, max_steps=1)
