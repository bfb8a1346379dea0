"""Write results so that a reader finds the whole of them or nothing, wherever a run is cut short."""

import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from ehrbert.errors import EHRBertError

PARTIAL = ".ehrbert-partial-"
PROGRESS = f"{PARTIAL}progress"
JOURNAL = "moving.json"
FULL_DISK = 1 << 20  # bytes free
_own: set[str] = set()  # the names of this process's scratch folders


def check_free(out: Path) -> None:
    if _sweep(out):
        raise EHRBertError(f"{out}: another run is writing to this folder")


def check_replaceable(out: Path, *, marker: str, overwrite: bool) -> None:
    """Refuse a folder in use. `marker` is a path inside it that shows it to be an earlier result of the same kind."""
    if out.exists() and not out.is_dir():
        raise EHRBertError(f"{out}: is a file, and a folder is needed")
    check_free(out)
    if not out.exists() or all(entry.name.startswith(PARTIAL) for entry in out.iterdir()):
        return
    if not (out / marker).exists():
        raise EHRBertError(f"{out}: is not empty and holds no earlier result; name a new or empty folder")
    if not overwrite:
        raise EHRBertError(f"{out}: already holds a result; name another folder or pass --overwrite")


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder for work in progress. It lies where the user sent the output, since it may hold patient data."""
    created = [folder for folder in (parent, *parent.parents) if not folder.exists()]
    _sweep(parent)
    scratch = parent / f"{PARTIAL}{uuid.uuid4().hex[:8]}"
    _own.add(scratch.name)
    try:
        scratch.mkdir(parents=True)
        with FileLock(scratch / "lock"):  # the system lets go of it when a process dies
            (scratch / "work").mkdir()
            try:
                yield scratch / "work"
            except Exception as error:  # each library has its own word for a full disk, and some have none
                if os.strerror(errno.ENOSPC) in str(error) or shutil.disk_usage(parent).free < FULL_DISK:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(parent).split(PARTIAL)[0]) from error
                raise
            finally:
                _clear(scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        _own.remove(scratch.name)
        for folder in created:
            remove_if_empty(folder)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def progress_folder(out: Path) -> Iterator[Path]:
    """A hidden folder for work that the next run goes on from, until a result is moved into `out`.

    Open it inside `staged_folder` or `scratch_folder`, which keep other runs out.
    """
    folder = out / PROGRESS
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    try:
        yield folder
    except EHRBertError:  # the same command would only be refused again
        if is_new and shutil.disk_usage(out).free >= FULL_DISK:
            shutil.rmtree(folder, ignore_errors=True)
        raise


@contextmanager
def staged_folder(out: Path, *, marker: str, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty folder whose entries move into `out` if the block succeeds, the one holding `marker` last.

    With `overwrite`, only entries of the same names are replaced: a user's own files in `out` stay.
    """
    check_replaceable(out, marker=marker, overwrite=overwrite)
    with scratch_folder(out) as work:
        check_replaceable(out, marker=marker, overwrite=overwrite)  # another run may have begun at the same moment
        (work / "new").mkdir()
        yield work / "new"
        move_in(work, last=Path(marker).parts[0])


@contextmanager
def staged_file(out: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a path in a scratch folder; the file written there becomes `out` if the block succeeds."""

    def check() -> None:
        if out.is_dir():
            raise EHRBertError(f"{out}: is a folder, and a file name is needed")
        if out.exists() and not overwrite:
            raise EHRBertError(f"{out}: already exists; name another file or pass --overwrite")

    _sweep(out.parent)
    check()
    with scratch_folder(out.parent) as work:
        yield work / out.name
        check()  # another run may have finished meanwhile
        (work / out.name).replace(out)


@contextmanager
def durable_file(out: Path) -> Iterator[BinaryIO]:
    """A staged file that a later run will trust, so it gets its name only once it is on the disk."""
    with staged_file(out) as staged, staged.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def move_in(work: Path, *, last: str) -> None:
    """Move the entries of `work/new` into the folder that this scratch folder lies in, all of them or none.

    The progress that led to them goes in the same move.
    """
    out, new, old = work.parents[1], work / "new", work / "old"
    names = sorted((entry.name for entry in new.iterdir()), key=lambda name: name == last)
    old.mkdir()
    (old / JOURNAL).write_text(json.dumps(names))
    (old / JOURNAL).rename(work.parent / JOURNAL)
    for name in (*reversed(names), PROGRESS):
        if os.path.lexists(out / name):
            (out / name).rename(old / name)
    for name in names:
        (new / name).rename(out / name)


def _clear(scratch: Path) -> None:
    """Delete its work. If a result was being moved in, and not all of it was, first put back what stood before."""
    out, new, old = scratch.parent, scratch / "work" / "new", scratch / "work" / "old"
    if (scratch / JOURNAL).exists():
        names = json.loads((scratch / JOURNAL).read_text())
        if any(new.iterdir()):
            for name in (PROGRESS, *names):
                if name != PROGRESS and not (new / name).exists() and (out / name).exists():
                    (out / name).rename(new / name)
                if os.path.lexists(old / name):
                    (old / name).rename(out / name)
        (scratch / JOURNAL).unlink()
    shutil.rmtree(scratch / "work", ignore_errors=True)


def _is_being_made(scratch: Path) -> bool:
    """Its owner may not have taken the lock yet."""
    return not (scratch / "work").exists() and time.time() - scratch.stat().st_mtime < 1


def _sweep(parent: Path) -> bool:
    """Clear away what killed runs left in `parent`, and say whether another process is at work there."""
    busy = False
    for scratch in parent.glob(f"{PARTIAL}*"):
        try:
            if scratch.name in (*_own, PROGRESS) or _is_being_made(scratch):
                continue
            with FileLock(scratch / "lock", timeout=0):
                _clear(scratch)
                shutil.rmtree(scratch, ignore_errors=True)
        except Timeout:
            busy = True
        except OSError:  # it has just been cleared, or is another user's
            continue
    return busy
