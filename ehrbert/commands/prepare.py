"""Turn an export into a MEDS data set, with an account of every row."""

import logging
import os
from pathlib import Path
from typing import Any

import pandas as pd

from ehrbert.output import scratch_folder, staged_folder
from ehrbert.prepared import MANIFEST
from ehrbert.readers import Source, read

log = logging.getLogger("ehrbert")


def prepare(source: Source, out: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> pd.DataFrame:
    """Read and clean `source`, write it to the folder `out`, and return the audit (table, outcome, rows)."""
    out = Path(out).expanduser()
    with staged_folder(out, marker=MANIFEST, overwrite=overwrite) as folder, scratch_folder(folder.parent) as workdir:
        prepared = read(source, workdir=workdir, **options)
        prepared.save(folder, workdir=workdir.resolve())
    log.info("%s\nWrote %s; the details are in audit.csv and target_audit.csv", prepared.summary(), out)
    return prepared.audit
