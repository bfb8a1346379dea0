"""The one table in an xlsx workbook."""

import re
import zipfile
from contextlib import closing
from pathlib import Path

import pandas as pd

from ehrbert.errors import EHRBertError
from ehrbert.readers.files import HEADER_LINES, FrameTable, IsHeader, header_key

MAX_UNPACKED = 1 << 30  # bytes
MAX_CELLS = 50_000_000  # from A1 to the furthest row and column, since the empty ones are held too


def open_workbook(path: Path, is_header: IsHeader) -> FrameTable:
    try:
        _check_size(path)
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, keep_default_na=False, na_values=[""], engine="calamine"
        )
        _restore_percentages(path, sheets)
        first = next(iter(sheets.values()))
    except (EHRBertError, ImportError, MemoryError, PermissionError):
        raise
    except Exception:  # zipfile, zlib and calamine share no error class
        raise EHRBertError(f"{path}: is not a readable xlsx workbook") from None
    found = {}
    for title, cells in sheets.items():
        top = [[header_key(cell) for cell in row] for row in cells.head(HEADER_LINES).to_numpy()]
        if (number := next((number for number, row in enumerate(top) if is_header(row)), None)) is not None:
            found[title] = cells.iloc[number + 1 :].set_axis(top[number], axis=1)
    if len(found) > 1:
        raise EHRBertError(f"{path}: {len(found)} sheets each hold a table; save the one to read alone")
    if not found and len(first):
        return FrameTable(str(path), first.iloc[1:].set_axis(list(first.iloc[0]), axis=1))
    return FrameTable(str(path), next(iter(found.values()), first))


def _restore_percentages(path: Path, sheets: dict[str, pd.DataFrame]) -> None:
    """A cell that shows 6.5% holds 0.065. Only openpyxl reads formats, and it is slow, so it is asked if need be."""
    with zipfile.ZipFile(path) as archive:
        styles = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("styles.xml"))
    if not re.search(rb'numFmtId="(9|10)"|formatCode="[^"]*%', styles):
        return
    import openpyxl

    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        for title, frame in sheets.items():
            cells = frame.to_numpy(object, copy=True)
            for row in workbook[title].iter_rows(max_row=len(cells), max_col=cells.shape[1]) if cells.size else ():
                for cell in row:
                    # A % in quotes, or after a backslash, is only shown.
                    if type(cell.value) in (int, float) and "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format):
                        cells[cell.row - 1, cell.column - 1] = f"{100 * cell.value:.10g}%"
            sheets[title] = pd.DataFrame(cells, dtype=object)


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(item.file_size for item in archive.infolist()) > MAX_UNPACKED:
            raise EHRBertError(f"{path}: unpacks to over {MAX_UNPACKED >> 30} GB; save it as CSV")
        if sum(_area(archive.read(name)) for name in archive.namelist() if "worksheets/" in name) > MAX_CELLS:
            raise EHRBertError(
                f"{path}: spans over {MAX_CELLS:,} cells; delete any stray cell far from the table, or save it as CSV"
            )


def _area(sheet: bytes) -> int:
    """The cells up to the last row and column with a value. Those that are only formatted do not count."""
    last_value = max(sheet.rfind(b"</v>"), sheet.rfind(b"</is>"), 0)
    last_row = re.match(rb' r="[A-Z]+([0-9]+)"', sheet[sheet.rfind(b' r="', 0, last_value) : last_value])
    names = {cell[1] for cell in re.finditer(rb' r="([A-Z]{2,3})[0-9]+"[^>/]*>', sheet)}  # from column AA on
    columns = [sum((letter - ord("@")) * 26**place for place, letter in enumerate(name[::-1])) for name in names]
    return int(last_row[1]) * max(columns, default=26) if last_row else 0
