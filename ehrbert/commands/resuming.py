"""What a run that was cut short may go on from. Each piece lies under a digest of all that it was made from."""

import logging
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ehrbert.clinical.catalogue import Catalogue
from ehrbert.commands.reading import read_and_report
from ehrbert.errors import EHRBertError
from ehrbert.prepared import Prepared, is_prepared
from ehrbert.readers import Source, is_database, local_path
from ehrbert.study import Study, fingerprint
from ehrbert.version import VERSION

log = logging.getLogger("ehrbert")


def read_once(
    source: Source, workdir: Path, progress: Path | None, options: dict[str, Any], people: list[str] | None = None
) -> Prepared:
    """Read a source, or open what an earlier run made of the same files. A database may have changed, and is read.

    Without a `progress` folder, nothing is kept.
    """
    path = local_path(source)
    if progress is None or path is None or not path.exists() or is_prepared(path):
        return read_and_report(source, workdir, options, people)
    people = people if is_database(path) else None  # files are read whole
    others = [options[name] for name in ("vocabulary", "targets") if isinstance(options.get(name), str | os.PathLike)]
    stamps = [stamp for place in (path, *others) for stamp in _stamps(Path(place).expanduser())]
    settings = {name: value.to_dict() if isinstance(value, Catalogue) else value for name, value in options.items()}
    kept = progress / f"events-{fingerprint([VERSION, stamps, settings, people])}"
    with suppress(EHRBertError):  # there is none, or the machine went down before it was all on the disk
        data = replace(Prepared.open(kept), name=str(path))
        log.info("%s is read already", path)
        return data
    for stale in progress.glob("events-*"):
        shutil.rmtree(stale)
    data = read_and_report(source, workdir, options, people)
    (workdir / "kept").mkdir()
    data.save(workdir / "kept", workdir=workdir.resolve())
    (workdir / "kept").rename(kept)
    return replace(Prepared.open(kept, verify=False), name=data.name)


def training_folder(progress: Path, study: Study, *settings: Any) -> Path:
    return progress / f"training-{fingerprint([VERSION, study.fingerprint, settings])}"


def _stamps(place: Path) -> list[tuple]:
    """Of each file that a reader might open there. No program can change a file and keep its `ctime`."""
    stamps, seen = [], set()
    waiting = [Path(f"{place}{suffix}") for suffix in ("", "-wal", ".wal")]  # a database's newest rows lie beside it
    while waiting:
        path = waiting.pop()
        if path.is_file():
            status = path.stat()
            stamps.append((str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        elif path.is_dir() and path.resolve() not in seen:  # links may form a loop
            seen.add(path.resolve())
            waiting += sorted(path.glob("[!.]*"))
    return stamps
