import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ehrbert import EHRBertError
from ehrbert.output import PROGRESS, check_replaceable, progress_folder, staged_file, staged_folder
from ehrbert.ownership import RECORD, Result
from tests.processes import finish, start

DONE = Result("done")
WRITER = """
import pathlib, sys
from ehrbert.output import staged_folder
from ehrbert.ownership import Result
with staged_folder(pathlib.Path(sys.argv[1]), Result("done")) as folder:
    (folder / "patients").touch()
    print("writing", flush=True)
    sys.stdin.read()
"""


def write(out, text, **options):
    with staged_folder(out, DONE, **options) as folder:
        (folder / "done").write_text(text)


def test_a_second_run_is_refused_and_a_killed_one_is_cleared_away(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(EHRBertError, match="another run"):
            write(tmp_path, "second")
        assert list(tmp_path.rglob("patients"))
        other.kill()
    write(tmp_path, "third")
    assert sorted(path.name for path in tmp_path.rglob("*")) == [RECORD, "done"]


def test_overwriting_needs_asking_and_keeps_a_users_own_files(tmp_path):
    write(tmp_path, "first")
    (tmp_path / "notes.txt").touch()
    with pytest.raises(EHRBertError, match="--overwrite"):
        write(tmp_path, "second")
    write(tmp_path, "third", overwrite=True)
    assert (tmp_path / "done").read_text() == "third"
    assert (tmp_path / "notes.txt").exists()


def test_a_folder_of_something_else_is_never_written_to(tmp_path):
    (tmp_path / "person.csv").touch()
    with pytest.raises(EHRBertError, match="no earlier result"):
        write(tmp_path, "result", overwrite=True)


def test_a_failure_leaves_the_earlier_file_and_nothing_else(tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(OSError, match="disk"), staged_file(tmp_path / "out.csv", overwrite=True) as staged:
        staged.write_text("half")
        raise OSError("the disk is full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def write_three(out, text, die_at=None):
    renames, rename = itertools.count(), Path.rename
    if die_at is not None:
        Path.rename = lambda *paths: os._exit(9) if next(renames) == die_at else rename(*paths)
    with staged_folder(out, DONE, overwrite=True) as folder, progress_folder(out) as progress:
        (progress / "half").touch()
        for name in ("a", "done", "z"):
            (folder / name).write_text(text)


@pytest.mark.parametrize("earlier", [False, True])
def test_a_kill_between_any_two_renames_loses_neither_the_earlier_result_nor_the_progress(tmp_path, earlier):
    def visible(out):
        return {path.name: path.read_text() for path in out.glob("[!.]*")}

    for die_at in itertools.count():
        out = tmp_path / str(die_at)
        before = dict.fromkeys(("a", "done", "z"), "old") if earlier else {}
        if earlier:
            write_three(out, "old")
        if finish(start(write_three, out, "new", die_at)) == 0:
            break
        assert "done" not in visible(out) or visible(out) == before
        check_replaceable(out, DONE, overwrite=True)
        assert visible(out) == before
        assert (out / PROGRESS / "half").exists()
    assert die_at >= 5
    assert [path.name for path in out.glob(".*")] == [RECORD]
    assert visible(out) == dict.fromkeys(("a", "done", "z"), "new")
