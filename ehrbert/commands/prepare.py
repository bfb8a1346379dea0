"""Turn an export into a MEDS data set, with an account of every row."""

import logging
import os
from pathlib import Path
from typing import Any

import pandas as pd

from ehrbert.errors import EHRBertError
from ehrbert.output import scratch_folder, staged_folder
from ehrbert.ownership import Result
from ehrbert.prepared import MANIFEST, list_files
from ehrbert.readers import Source, local_path, read

log = logging.getLogger("ehrbert")
RESULT = Result(MANIFEST, private=True, list_files=list_files)


def prepare(source: Source, out: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> pd.DataFrame:
    """Read and clean a source, write it as a MEDS data set, and return the audit (table, outcome, rows).

    Args:
        source: An export's path or database URL, a prepared folder, a DataFrame, or a dict of OMOP tables.
        out, overwrite: The folder to write, and whether to replace an earlier result there.
        options: Those for reading a source.
    """
    out = Path(out).expanduser()
    if (path := local_path(source)) and any(
        (out / name).resolve().is_relative_to(path.resolve()) and path.resolve().is_relative_to(out.resolve())
        for name in RESULT.files(out) or ()
    ):
        raise EHRBertError(f"{out}: the result would replace its own source; name another folder")
    with staged_folder(out, RESULT, overwrite=overwrite) as folder, scratch_folder(folder.parent) as workdir:
        prepared = read(source, workdir=workdir, **options)
        prepared.save(folder, workdir=workdir.resolve())
    log.info("%s\nWrote %s; the details are in audit.csv and target_audit.csv", prepared.summary(), out)
    return prepared.audit
