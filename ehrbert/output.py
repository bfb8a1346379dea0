"""Write results so that a reader finds the whole of them or nothing, wherever a run is cut short."""

import errno
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from ehrbert.errors import EHRBertError
from ehrbert.ownership import Result, arrivals, is_changed, make_private, not_ours
from ehrbert.signals import unwinding_on_signals

PARTIAL = ".ehrbert-partial-"
PROGRESS = f"{PARTIAL}progress"
JOURNAL = "moving.json"
FULL_DISK = 1 << 20  # bytes free
PRIVATE = 0o700
_own: set[str] = set()  # the names of this process's scratch folders


def check_free(out: Path) -> None:
    if _sweep(out):
        raise EHRBertError(f"{out}: another run is writing to this folder")


def check_replaceable(out: Path, result: Result, *, overwrite: bool, renew: bool = False) -> None:
    """Refuse a folder in use. With `renew`, an earlier result needs no `overwrite` while it is as it was written."""
    if out.exists() and not out.is_dir():
        raise EHRBertError(f"{out}: is a file, and a folder is needed")
    check_free(out)
    if not out.exists() or all(entry.name.startswith(PARTIAL) for entry in out.iterdir()):
        return
    if (own := result.files(out)) is None:
        raise EHRBertError(
            f"{out}: is not empty and holds no earlier result with a record of its files; name a new or empty folder"
        )
    if not overwrite and not renew:
        raise EHRBertError(f"{out}: already holds a result; name another folder or pass --overwrite")
    if not overwrite and (changed := next((name for name in own if is_changed(out, name, own)), None)):
        raise EHRBertError(f"{out / changed}: was changed since it was written; move it, or name another folder")


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder for work in progress. It lies where the user sent the output, since it may hold patient data."""
    created = [folder for folder in (parent, *parent.parents) if not folder.exists()]
    _sweep(parent)
    scratch = parent / f"{PARTIAL}{uuid.uuid4().hex[:8]}"
    _own.add(scratch.name)
    with unwinding_on_signals():
        try:
            scratch.mkdir(PRIVATE, parents=True)
            with FileLock(scratch / "lock"):  # the system lets go of it when a process dies
                (scratch / "work").mkdir(PRIVATE)
                try:
                    yield scratch / "work"
                except Exception as error:  # each library has its own word for a full disk, and some have none
                    if os.strerror(errno.ENOSPC) in str(error) or shutil.disk_usage(parent).free < FULL_DISK:
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(parent).split(PARTIAL)[0]) from error
                    raise
                finally:
                    _clear(scratch)
        except BaseException as error:
            note, notes = left_behind(parent / PROGRESS), getattr(error, "__notes__", ())
            if (parent / PROGRESS).exists() and PARTIAL not in str(parent) and note not in notes:
                error.add_note(note)
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            _own.remove(scratch.name)
            for folder in created:
                remove_if_empty(folder)


def left_behind(folder: Path) -> str:
    return f"{folder} holds personal data, kept so that the same command can go on; delete it if you give up"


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
    folder.mkdir(PRIVATE, exist_ok=True)
    make_private(folder)
    try:
        yield folder
    except EHRBertError:  # the same command would only be refused again
        if is_new and shutil.disk_usage(out).free >= FULL_DISK:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        remove_if_empty(folder)


@contextmanager
def staged_folder(out: Path, result: Result, *, overwrite: bool = False, renew: bool = False) -> Iterator[Path]:
    """Yield an empty folder whose files move into `out` if the block succeeds, and replace an earlier result's."""
    check_replaceable(out, result, overwrite=overwrite, renew=renew)
    is_new = not out.exists()
    with scratch_folder(out) as work:
        check_replaceable(out, result, overwrite=overwrite, renew=renew)  # another run may have begun at that moment
        if is_new and result.private:
            make_private(out)
        (work / "new").mkdir()
        yield work / "new"
        move_in(work, result)


def check_file(out: Path, *, overwrite: bool, is_earlier: Callable[[Path], bool]) -> None:
    if out.is_dir():
        raise EHRBertError(f"{out}: is a folder, and a file name is needed")
    if out.exists() and not (out.is_file() and (not out.stat().st_size or is_earlier(out))):
        raise not_ours(out)
    if out.exists() and not overwrite:
        raise EHRBertError(f"{out}: already exists; name another file or pass --overwrite")


@contextmanager
def staged_file(out: Path, *, overwrite: bool = False, is_earlier: Callable[[Path], bool] = bool) -> Iterator[Path]:
    """Yield a path in a scratch folder; the file written there becomes `out` if the block succeeds.

    Only its owner can read it. `is_earlier` tells a file that the same command wrote, which `overwrite` replaces.
    """
    _sweep(out.parent)
    check_file(out, overwrite=overwrite, is_earlier=is_earlier)
    with scratch_folder(out.parent) as work:
        yield work / out.name
        check_file(out, overwrite=overwrite, is_earlier=is_earlier)  # another run may have finished meanwhile
        make_private(work / out.name)
        (work / out.name).replace(out)


@contextmanager
def durable_file(out: Path) -> Iterator[BinaryIO]:
    """A staged file that a later run will trust, so it gets its name only once it is on the disk."""
    with staged_file(out) as staged, staged.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def move_in(work: Path, result: Result) -> None:
    """Move the files of `work/new` into the folder that this scratch folder lies in, all of them or none.

    The progress that led to them goes in the same move, as do the files of an earlier result, unless the user has
    changed one that the new result does not have.
    """
    out, new, old = work.parents[1], work / "new", work / "old"
    result.seal(new)
    own = result.files(out) or {}
    arriving = sorted(arrivals(new, out, own), key=lambda name: Path(result.marker).is_relative_to(name))
    stale = [name for name in own if not (new / name).exists() and not is_changed(out, name, own)]
    leaving = [*reversed(arriving), *stale, PROGRESS]
    old.mkdir()
    (old / JOURNAL).write_text(json.dumps({"arriving": arriving, "leaving": leaving}))
    (old / JOURNAL).rename(work.parent / JOURNAL)
    for number, name in enumerate(leaving):
        if os.path.lexists(out / name):
            (out / name).rename(old / str(number))
    for name in arriving:
        (new / name).rename(out / name)
    for name in stale:
        remove_if_empty((out / name).parent)


def _clear(scratch: Path) -> None:
    """Delete its work. If a result was being moved in, and not all of it was, first put back what stood before."""
    out, new, old = scratch.parent, scratch / "work" / "new", scratch / "work" / "old"
    if (scratch / JOURNAL).exists():
        moves = json.loads((scratch / JOURNAL).read_text())
        if (new / moves["arriving"][-1]).exists():
            for name in moves["arriving"]:
                if not (new / name).exists() and (out / name).exists():
                    (out / name).rename(new / name)
            for number, name in reversed(list(enumerate(moves["leaving"]))):
                if os.path.lexists(old / str(number)):
                    (old / str(number)).rename(out / name)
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
        except (OSError, TypeError):  # it has just been cleared, or is another user's or another release's
            continue
    return busy
