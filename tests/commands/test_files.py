"""A command replaces only what it wrote, and keeps single people's data from other users of the machine."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch

import ehrbert
from ehrbert import EHRBertError
from ehrbert.output import PROGRESS
from tests.records import cohort_table

QUICK = {"folds": 2, "models": "mean"}


@pytest.fixture
def source(tmp_path):
    cohort_table(150).to_csv(tmp_path / "events.csv", index=False)
    return tmp_path / "events.csv"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_second_comparison_keeps_the_users_files(source, tmp_path):
    ehrbert.compare(source, out := tmp_path / "out", **QUICK)
    mine = [out / "figures" / "mine.svg", out / "folds" / "mine.npz", out / "notes.txt"]
    for path in mine:
        path.write_text("mine")
    ehrbert.compare(source, out, **QUICK)
    ehrbert.compare(source, out, seed=1, overwrite=True, **QUICK)
    (out / "report.html").write_text("edited")
    with pytest.raises(EHRBertError, match=r"report\.html: was changed"):
        ehrbert.compare(source, out, seed=1, **QUICK)
    assert [path.read_text() for path in (*mine, out / "report.html")] == ["mine"] * 3 + ["edited"]


def test_a_users_file_under_a_name_that_is_now_needed_is_not_replaced(source, tmp_path):
    ehrbert.compare(source, out := tmp_path / "out", **QUICK)
    (out / "figures" / "comparison.svg").write_text("mine")
    with pytest.raises(EHRBertError, match=r"comparison\.svg: was not written by this command"):
        ehrbert.compare(source, out, folds=2, models="mean,last_value,ridge", overwrite=True)
    assert (out / "figures" / "comparison.svg").read_text() == "mine"
    assert set(pd.read_csv(out / "metrics.csv")["model"]) == {"mean"}


def test_train_does_not_take_any_model_folder_for_its_own(source, tmp_path):
    (tmp_path / "out" / "model").mkdir(parents=True)
    (tmp_path / "out" / "model" / "config.json").write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(EHRBertError, match="no earlier result"):
        ehrbert.train(source, tmp_path / "out", overwrite=True)
    assert contents(tmp_path) == before


def test_prepare_keeps_a_source_inside_its_folder_and_deletes_its_own_old_shards(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ehrbert.readers.staging.SHARD_ROWS", 1000)
        ehrbert.prepare(source, out := tmp_path / "out")
    assert len(list(out.glob("data/*"))) > 2
    shutil.copy(source, out / "data" / "raw.csv")
    ehrbert.prepare(out / "data" / "raw.csv", out, overwrite=True)
    assert sorted(path.name for path in out.glob("data/*")) == ["0000.parquet", "raw.csv"]
    for own in (out, out / "data" / "0000.parquet"):
        with pytest.raises(EHRBertError, match="its own source"):
            ehrbert.prepare(own, out, overwrite=True)


@pytest.mark.parametrize("name", ["forecasts.csv", "forecasts.parquet"])
def test_predict_replaces_only_forecasts(run, source, tmp_path, name):
    for _ in range(2):
        ehrbert.predict(run, source, tmp_path / name, overwrite=True)
    (tmp_path / "page.html").write_text("<title>Mine</title>")
    before = contents(tmp_path)
    with pytest.raises(EHRBertError, match="was not written by this command"):
        ehrbert.predict(run, source, source, overwrite=True)
    with pytest.raises(EHRBertError, match="was not written by this command"):
        ehrbert.explain(run, source, "p1", tmp_path / "page.html", overwrite=True)
    assert contents(tmp_path) == before


def test_saving_a_model_over_its_own_folder_changes_nothing_in_memory(run, tmp_path):
    shutil.copytree(run / "model", folder := tmp_path / "model")
    model, other = (ehrbert.EHRBertForMultiTargetRegression.from_pretrained(folder) for _ in range(2))
    before = {name: tensor.clone() for name, tensor in other.state_dict().items()}
    model.head.linear.bias.data = model.head.linear.bias.data + 1
    model.save_pretrained(folder)
    torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(type(model).from_pretrained(folder).state_dict(), model.state_dict(), rtol=0, atol=0)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(run / "model"))  # noqa: PTH208


def test_only_the_owner_can_read_single_peoples_data(table_run, source, tmp_path):
    usual = os.umask(0o022)
    try:
        ehrbert.prepare(source, tmp_path / "prepared")
        ehrbert.compare(source, tmp_path / "comparison", **QUICK)
        ehrbert.predict(table_run, source, tmp_path / "forecasts.csv")
        ehrbert.explain(table_run, source, "p1", tmp_path / "page.html")
    finally:
        os.umask(usual)
    for name in ("prepared", "comparison/folds", "forecasts.csv", "page.html"):
        assert not [path for path in (tmp_path / name, *(tmp_path / name).rglob("*")) if path.stat().st_mode & 0o077]
    assert (tmp_path / "comparison" / "report.html").stat().st_mode & 0o044


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("through", ["command", "function"])
def test_a_run_that_is_told_to_end_tidies_up_and_names_what_stays(source, tmp_path, ending, through):
    out = tmp_path / "out"
    arguments = {
        "command": ["-m", "ehrbert", "train", source, "--out", out, "--epochs", "1000"],
        "function": ["-c", "import ehrbert, sys; ehrbert.train(*sys.argv[1:], epochs=1000)", source, out],
    }
    with subprocess.Popen(
        [sys.executable, *arguments[through]], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and not any(out.glob(f"{PROGRESS}/events-*")):
            time.sleep(0.02)
        assert not [path for path in out.iterdir() if path.stat().st_mode & 0o077]
        process.send_signal(ending)
        last = process.communicate()[1].splitlines()[-1]
    assert process.returncode == (128 + ending if through == "command" else -ending)
    assert last.startswith(f"interrupted; {out / PROGRESS} holds personal data")
    assert [path.name for path in out.iterdir()] == [PROGRESS]
