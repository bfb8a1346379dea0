"""Runs that are killed, interrupted, short of disk or memory, or aimed at one folder. Each is a real process."""

import itertools
import logging
import os
import pydoc
import random
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import pytest
import torch

import ehrbert
from ehrbert import EHRBertError, EHRBertTrainer
from ehrbert.fitting import gaussian_process
from ehrbert.output import PROGRESS
from ehrbert.training import callbacks
from tests.processes import finish, start
from tests.records import cohort_table

TRAIN = {"pretraining_epochs": 3, "epochs": 1}
COMPARE = {"folds": 2, "models": "mean,retain,no_mtr,paper", "pretraining_epochs": 1, "epochs": 1}
# The function in which a run dies, and at which call of it.
MOMENTS = {
    "preparation": ("ehrbert.readers.assembly.clean", 1),
    "pre-training": ("ehrbert.EHRBertTrainer.training_step", 8),
    "a snapshot": ("ehrbert.training.callbacks.Snapshots.seal", 2),
    "fine-tuning": ("ehrbert.EHRBertTrainer.training_step", 14),
    "the save": ("ehrbert.storage.whole.write_code", 1),
}


def set_up(out, moment=None, how=signal.SIGKILL):
    """A snapshot at every step, the log in a file beside `out`, and every temporary folder there too."""
    callbacks.SNAPSHOT_SECONDS, callbacks.SNAPSHOT_SHARE, callbacks.STEPS_BETWEEN_VOTES = 0, 1e9, 1
    gaussian_process.STEPS = 20
    logging.basicConfig(filename=out.with_suffix(".log"), level="INFO", force=True)
    tempfile.tempdir = os.environ["TMPDIR"] = os.environ["HOME"] = str(out.with_suffix(".tmp"))
    out.with_suffix(".tmp").mkdir(exist_ok=True)
    if moment:
        owner, _, attribute = moment[0].rpartition(".")
        owner, calls = pydoc.locate(owner), itertools.count(1)
        original = getattr(owner, attribute)

        def dying(*args, **kwargs):
            if next(calls) == moment[1]:
                os.kill(os.getpid(), how)
            return original(*args, **kwargs)

        setattr(owner, attribute, dying)


def command(name, source, out, options, *death):
    set_up(out, *death)
    try:
        getattr(ehrbert, name)(source, out, **options)
    except KeyboardInterrupt:
        sys.exit(130)
    except EHRBertError as error:
        logging.error("%s", error)
        sys.exit(2)


def rank_of_script(rank, port, source, out, moment):
    set_up(out, moment)
    os.environ |= {"WORLD_SIZE": "2", "RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    sys.argv[1:] = f"--data {source} --output_dir {out} --per_device_train_batch_size 16".split()
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "run_mlm.py"), run_name="__main__")


def contents(folder):
    """Every file's name, and the bytes of those that forecasts and scores depend on."""
    exact = ("model.safetensors", "processor_config.json", "config.json", "metrics.csv")
    return {path.relative_to(folder): path.name in exact and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "events.csv"
    cohort_table(220).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def unbroken(source, tmp_path_factory):
    """What a run leaves, and the seconds that it takes."""
    out = tmp_path_factory.mktemp("unbroken") / "run"
    process, began = start(command, "train", source, out, TRAIN), time.monotonic()
    assert finish(process) == 0
    return contents(out), time.monotonic() - began


def test_a_run_killed_in_each_stage_goes_on_from_there(source, unbroken, tmp_path):
    out, logs = tmp_path / "run", {}
    for stage, moment in MOMENTS.items():
        assert finish(start(command, "train", source, out, TRAIN, moment)) == -signal.SIGKILL, stage
        assert all(path.name.startswith(".") for path in out.iterdir())
        logs[stage] = (tmp_path / "run.log").read_text()
        (tmp_path / "run.log").unlink()
    assert "is read already" in logs["a snapshot"]
    assert "Going on from step 7" in logs["a snapshot"]
    assert "Pre-training is done already" in logs["the save"]
    assert "Going on from step" in logs["the save"]
    assert finish(start(command, "train", source, out, TRAIN)) == 0
    assert contents(out) == unbroken[0]
    assert not [path for path in (tmp_path / "run.tmp").rglob("*") if path.is_file() and b"p17" in path.read_bytes()]


@pytest.mark.parametrize("chain", range(4))
def test_twenty_kills_at_random_moments_change_nothing(source, unbroken, tmp_path, chain):
    out, rng, kills = tmp_path / "run", random.Random(chain), 0
    while kills < 5:
        process = start(command, "train", source, out, TRAIN)
        process.join(rng.uniform(0, 0.8 * unbroken[1]))
        process.kill()
        kills += finish(process) == -signal.SIGKILL
        if kills == 5 or (out / "model").exists():
            status = 2 if (out / "model").exists() else 0  # a finished result is refused
            assert finish(start(command, "train", source, out, TRAIN)) == status
            assert contents(out) == unbroken[0]
            shutil.rmtree(out)


def test_progress_from_other_data_or_another_seed_is_not_used(source, unbroken, tmp_path):
    own, out, moment = tmp_path / "events.csv", tmp_path / "run", ("ehrbert.training.task.Task.calibrate", 1)
    own.write_text(source.read_text().replace(",sbp,12", ",sbp,13"))
    written = own.stat()
    assert finish(start(command, "train", own, out, TRAIN, moment)) == -signal.SIGKILL
    own.write_text(source.read_text())
    os.utime(own, ns=(written.st_atime_ns, written.st_mtime_ns))  # as a copy that keeps dates does
    assert finish(start(command, "train", own, out, TRAIN | {"seed": 1}, moment, signal.SIGINT)) == 130
    assert [path.name for path in out.iterdir()] == [PROGRESS]
    assert finish(start(command, "train", own, out, TRAIN)) == 0
    assert contents(out) == unbroken[0]


def test_a_comparison_killed_inside_a_fold_goes_on(tmp_path):
    cohort_table(200, years=6).to_csv(source := tmp_path / "events.csv", index=False)
    assert finish(start(command, "compare", source, tmp_path / "whole", COMPARE)) == 0
    for moment in [("ehrbert.EHRBertTrainer.training_step", 4), ("numpy.savez", 3)]:
        assert finish(start(command, "compare", source, tmp_path / "cut", COMPARE, moment)) == -signal.SIGKILL
        assert not (tmp_path / "cut/metrics.csv").exists()
    assert finish(start(command, "compare", source, tmp_path / "cut", COMPARE)) == 0
    assert "Going on from step 1" in (tmp_path / "cut.log").read_text()
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


def test_an_example_script_killed_on_two_ranks_goes_on(source, tmp_path):
    def launch(name, moment=None):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        return list(map(finish, [start(rank_of_script, rank, port, source, tmp_path / name, moment) for rank in "01"]))

    assert launch("cut", ("ehrbert.EHRBertTrainer.training_step", 8)) == [-signal.SIGKILL] * 2
    assert launch("cut") == launch("whole") == [0, 0]
    assert "Going on from step" in (tmp_path / "cut.log").read_text()
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


def test_of_two_runs_aimed_at_one_folder_one_is_refused(source, unbroken, tmp_path):
    first = start(command, "train", source, tmp_path / "run", TRAIN)
    while first.is_alive() and not (tmp_path / "run" / PROGRESS).exists():
        time.sleep(0.01)
    os.kill(first.pid, signal.SIGSTOP)
    second = finish(start(command, "train", source, tmp_path / "run", TRAIN | {"seed": 1, "overwrite": True}))
    os.kill(first.pid, signal.SIGCONT)
    assert (finish(first), second) == (0, 2)
    assert "another run is writing" in (tmp_path / "run.log").read_text()
    assert contents(tmp_path / "run") == unbroken[0]


def test_a_full_disk_is_named_and_leaves_nothing_that_looks_whole(source, unbroken, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("a small disk needs `unshare` and user namespaces")
    subprocess.run(["unshare", "-rm", sys.executable, "-m", "tests.test_faults", source, tmp_path], check=True)
    assert contents(tmp_path / "copy") == unbroken[0]


def fill_disks(source, folder):
    """Train on a disk that grows after each failure."""
    disk, failures = folder / "disk", 0
    (disk / "run").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", disk / "run"], check=True)
    for size in ("32k", "200k", "1200k", "2500k", "64m"):
        subprocess.run(["mount", "-o", f"remount,size={size}", disk / "run"], check=True)
        try:
            command("train", source, disk / "run", TRAIN)
            break
        except OSError as error:
            assert "No space left" in str(error)
            assert all(path.name.startswith(".") for path in (disk / "run").iterdir())
            failures += 1
    assert failures >= 3
    shutil.copytree(disk / "run", folder / "copy")


def test_a_gpu_that_runs_out_of_memory_gets_smaller_parts_of_the_same_batches(source, tmp_path, monkeypatch):
    step, limit = EHRBertTrainer.training_step, 256

    def short_of_memory(self, model, inputs, *args):
        if len(inputs["labels"]) > limit and self.state.global_step:
            raise torch.OutOfMemoryError
        return step(self, model, inputs, *args)

    monkeypatch.setattr(EHRBertTrainer, "training_step", short_of_memory)
    monkeypatch.setattr(gaussian_process, "STEPS", 20)
    options = {"max_steps": 4, "pretraining_epochs": 0}
    whole, limit = ehrbert.train(source, tmp_path / "whole", **options), 100
    parts, limit = ehrbert.train(source, tmp_path / "parts", **options), 0
    pd.testing.assert_series_equal(parts["rmse"], whole["rmse"], rtol=1e-3)
    with pytest.raises(EHRBertError, match="ran out of memory in fine-tuning"):
        ehrbert.train(source, tmp_path / "none", **options)


if __name__ == "__main__":
    fill_disks(*map(Path, sys.argv[1:]))
