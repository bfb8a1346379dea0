"""Read a command's source, and say what became of its rows."""

import logging
import os
from pathlib import Path
from typing import Any

from ehrbert.prepared import Prepared, is_prepared
from ehrbert.readers import Source, read

log = logging.getLogger("ehrbert")


def local_path(source: Source) -> Path | None:
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) and "://" not in str(source) else None


def was_prepared(source: Source) -> bool:
    path = local_path(source)
    return isinstance(source, Prepared) or (path is not None and is_prepared(path))


def read_aloud(source: Source, workdir: Path | None, options: dict[str, Any]) -> Prepared:
    data = read(source, workdir=workdir, **options)
    if not was_prepared(source):  # or `prepare` has said it already
        log.info("%s", data.summary())
    return data
