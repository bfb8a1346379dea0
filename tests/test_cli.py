import logging
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import pytest
import torch
from safetensors import SafetensorError
from typer.testing import CliRunner

from ehrbert import COMMANDS
from ehrbert.cli import build_app, main
from ehrbert.cli.compare import MODELS_HELP
from ehrbert.commands.compare import MODELS


def test_help_imports_nothing_heavy():
    script = "import sys, ehrbert.cli; ehrbert.cli.build_app(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "ehrbert.cli.train" in modules
    assert not {"torch", "transformers", "pandas", "numpy"} & set(modules)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_shows_an_example(command):
    assert f"Example: ehrbert {command} " in CliRunner().invoke(build_app(), [command, "--help"]).output


def test_help_describes_the_arguments():
    assert "An OMOP, MEDS" in CliRunner().invoke(build_app(), "prepare --help").output


def test_every_model_is_in_the_help_of_compare():
    assert set(re.findall(r"\w+", MODELS_HELP.partition(":")[2])) == {*MODELS, "no_transformer"}


def test_options_of_every_group_reach_the_function(monkeypatch):
    given = {}
    monkeypatch.setattr("ehrbert.commands.train.train", lambda *_, **keywords: given.update(keywords))
    line = "train x --out y --column sbp=SYS --column dbp=DIA --gap-years 0 --max-steps 7"
    assert CliRunner().invoke(build_app(), line).exit_code == 0
    assert given.items() >= {"columns": {"sbp": "SYS", "dbp": "DIA"}, "gap_years": 0, "max_steps": 7}.items()
    assert "units" not in given
    assert "--unit lb: write it as TARGET=UNIT" in str(CliRunner().invoke(build_app(), f"{line} --unit lb").exception)


def fail_as_safetensors_does():
    raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")


def exhaust_duckdb():
    connection = duckdb.connect(config={"memory_limit": "1MB", "temp_directory": ""})
    connection.sql("select list(range) from range(10_000_000)").fetchall()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("fault", "line"),
    [
        (lambda: Path("/dev/full").write_text("x"), "error: the disk is full"),
        (fail_as_safetensors_does, "error: the disk is full"),
        (lambda: bytes(2**60), "error: out of memory"),
        (lambda: torch.empty(2**58), "error: out of memory"),
        (exhaust_duckdb, "error: out of memory"),
        (lambda: Path("/nowhere/at all").read_text(), "error: [Errno 2] No such file or directory: '/nowhere/at all'"),
    ],
)
def test_a_fault_of_the_machine_ends_in_one_line(fault, line, run_main):
    with pytest.raises(SystemExit) as ended:
        run_main(fault)
    assert ended.value.code.startswith(line)


def test_a_bug_keeps_its_traceback(run_main):
    with pytest.raises(ZeroDivisionError):
        run_main(lambda: 1 / 0)


@pytest.fixture
def run_main(monkeypatch):
    """Run the command in this process, with `work` for its function, and leave this process as it was."""

    def run(work):
        monkeypatch.setattr("ehrbert.commands.prepare.prepare", lambda *_, **__: work())
        main()

    monkeypatch.setattr(sys, "argv", ["ehrbert", "prepare", "x", "--out", "y"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(log := logging.getLogger("ehrbert"), "handlers", [])
    level = log.level
    yield run
    log.setLevel(level)


def start(*arguments, python=()):
    return subprocess.Popen(
        [sys.executable, *python, "-m", "ehrbert", *map(str, arguments)],
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


@pytest.mark.parametrize("library", ["typer", "numpy", "torch"])
def test_ctrl_c_during_imports(library, tmp_path):
    with start("train", "x", "--out", tmp_path / "out", python=["-X", "importtime"]) as process:
        next(line for line in process.stderr if f" {library}." in line)
        process.send_signal(signal.SIGINT)
        said = [line for line in process.stderr if not line.startswith("import time:")]
    assert (process.returncode, said) == (130, ["interrupted\n"])


def test_ctrl_c_during_the_work_leaves_nothing(tmp_path):
    with start("simulate", tmp_path / "out", "--patients", 1_000_000) as process:
        while process.poll() is None and not any(tmp_path.rglob("person.csv")):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert process.communicate() == ("", "interrupted\n")
    assert process.returncode == 130
    assert list(tmp_path.iterdir()) == []


def test_a_closed_pipe_loses_the_messages_and_not_the_work(tmp_path):
    (tmp_path / "table.csv").write_text("person_id,age,code,value\na,40,sbp,120\n")
    with start("prepare", tmp_path / "table.csv", "--out", tmp_path / "out") as process:
        process.stdout.close()
        assert process.stderr.read() == ""
    assert process.returncode == 0
    assert (tmp_path / "out" / "audit.csv").exists()
