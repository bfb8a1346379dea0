"""Read a command's source, and say what became of its rows."""

import logging
from pathlib import Path
from typing import Any

from ehrbert.prepared import Prepared, is_prepared
from ehrbert.readers import Source, local_path, read

log = logging.getLogger("ehrbert")


def was_prepared(source: Source) -> bool:
    path = local_path(source)
    return isinstance(source, Prepared) or (path is not None and is_prepared(path))


def read_and_report(
    source: Source, workdir: Path | None, options: dict[str, Any], people: list[str] | None = None
) -> Prepared:
    data = read(source, workdir, people, **options)
    if not was_prepared(source):  # or `prepare` has said it already
        log.info("%s", data.summary())
    return data
