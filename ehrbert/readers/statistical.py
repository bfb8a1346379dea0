"""The one table in a Stata, SAS or SPSS file."""

from pathlib import Path

from ehrbert.errors import EHRBertError
from ehrbert.readers.files import FrameTable

# For each suffix: the program, pyreadstat's function, and whether the file holds the labels of its coded values.
FORMATS = {
    ".dta": ("Stata", "read_dta", True),
    ".sas7bdat": ("SAS", "read_sas7bdat", False),
    ".xpt": ("SAS transport", "read_xport", False),
    ".sav": ("SPSS", "read_sav", True),
    ".zsav": ("SPSS", "read_sav", True),
}
MAX_SIZE = 2 << 30  # bytes, since the table is read whole


def open_statistical(path: Path, encoding: str) -> FrameTable:
    """A coded value is read as its label, and the program's own missing values as empty cells."""
    import pyreadstat

    program, function, has_labels = FORMATS[path.suffix.lower()]
    if path.stat().st_size > MAX_SIZE:
        raise EHRBertError(f"{path}: is over {MAX_SIZE >> 30} GB; save it as CSV or Parquet, which are read in parts")
    options = {"apply_value_formats": True, "formats_as_category": False} if has_labels else {}
    try:
        frame, _ = getattr(pyreadstat, function)(
            str(path), encoding=None if encoding == "utf-8" else encoding, **options
        )
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, OverflowError, UnicodeError):
        raise EHRBertError(
            f"{path}: is not a readable {program} file; if its text is not UTF-8, name its encoding with --encoding"
        ) from None
    return FrameTable(str(path), frame)
