"""`simulate`: write a synthetic OMOP export."""

from numbers import Integral
from pathlib import Path

import pandas as pd

from ehrbert.errors import EHRBertError
from ehrbert.output import staged_folder
from ehrbert.ownership import Result
from ehrbert.simulation.export import write_export
from ehrbert.simulation.truth import VALUES_FILE

# Past this, measurement ids come near the end of OMOP's 32-bit integers.
MOST_PATIENTS = 10_000_000


def simulate(out: str | Path, *, patients: int, seed: int = 0, overwrite: bool = False) -> pd.DataFrame:
    """Write an OMOP 5.4 export of synthetic people. Returns `table`, `file` and `rows` for each file written.

    Args:
        out: The folder to write. The true values go into `out/truth`.
        patients, seed: How many people, and which. The same two give the same bytes.
        overwrite: Replace an earlier export there.
    """
    if not isinstance(patients, Integral) or not 1 <= patients <= MOST_PATIENTS:
        raise EHRBertError(f"patients: must be a whole number from 1 to {MOST_PATIENTS:,}, not {patients!r}")
    if not isinstance(seed, Integral) or seed < 0:
        raise EHRBertError(f"seed: must be a whole number, 0 or more, not {seed!r}")
    with staged_folder(Path(out), Result(VALUES_FILE), overwrite=overwrite) as folder:
        rows = write_export(folder, patients=patients, seed=seed)
    files = sorted(rows, key=lambda file: "/" in file)
    return pd.DataFrame(
        [(file.rpartition(".")[0], file, rows[file]) for file in files], columns=["table", "file", "rows"]
    )
