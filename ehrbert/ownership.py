"""Which files of a folder a command wrote. It may replace or delete those, and no others."""

import errno
import json
import logging
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ehrbert.errors import EHRBertError

log = logging.getLogger("ehrbert")

RECORD = ".ehrbert-files.json"
Checksums = dict[str, int | None]  # by path inside the folder; None where none was kept


@dataclass(frozen=True)
class Result:
    """One kind of result folder.

    Args:
        marker: The path of a file that each such result has. It arrives last, and tells one kind from another.
        private: Whether a new folder for it is its owner's alone. The code that writes the files closes those.
        list_files: For a result that lists its own files, reads that list. Any other gets a hidden record of them.
    """

    marker: str
    private: bool = False
    list_files: Callable[[Path], Checksums | None] | None = None

    def files(self, folder: Path) -> Checksums | None:
        """The files of an earlier result that are still in `folder`; None if it holds no result of this kind."""
        listed = self.list_files(folder) if self.list_files else self._recorded(folder)
        if listed is None:
            return None
        # A link, or a path that leads through one or out of the folder, is not what was written.
        root = folder.resolve()
        return {
            name: checksum
            for name, checksum in listed.items()
            if (path := root / name).is_file() and path.resolve() == path and path.is_relative_to(root)
        }

    def _recorded(self, folder: Path) -> Checksums | None:
        try:
            record = json.loads((folder / RECORD).read_bytes())
            return {**record["files"], RECORD: None} if record["marker"] == self.marker else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def seal(self, folder: Path) -> None:
        """Finish a folder that holds the new result and nothing else."""
        if not self.list_files:
            paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path != folder / RECORD)
            files = {path.relative_to(folder).as_posix(): checksum(path) for path in paths}
            (folder / RECORD).write_text(json.dumps({"marker": self.marker, "files": files}, indent=1))


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return total


def is_changed(folder: Path, name: str, files: Checksums) -> bool:
    return files[name] is not None and files[name] != checksum(folder / name)


def make_private(place: Path) -> None:
    """Let only its owner read a file, or a folder and all in it."""
    for path in (place, *place.rglob("*")):
        try:
            path.chmod(0o700 if path.is_dir() else 0o600)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            log.warning("This drive keeps its own permissions, so check who can read the output.")
            return


def not_ours(path: Path) -> EHRBertError:
    return EHRBertError(f"{path}: was not written by this command, so it is not replaced; move it, or write elsewhere")


def arrivals(new: Path, out: Path, own: Checksums, inside: str = "") -> Iterator[str]:
    """The fewest paths whose moves bring all of `new` into `out`, where only the `own` files may be replaced."""
    for entry in sorted((new / inside).iterdir()):
        name = f"{inside}{entry.name}"
        if name in own or not os.path.lexists(out / name):
            yield name
        elif entry.is_dir() and (out / name).is_dir() and not (out / name).is_symlink():
            yield from arrivals(new, out, own, f"{name}/")
        else:
            raise not_ours(out / name)
