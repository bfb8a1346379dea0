"""CSV files that are safe to open in a spreadsheet."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^[-+]?[0-9]+\.?[0-9]*$"


def is_parquet(path: Path) -> bool:
    """An output table is Parquet by its suffix, and otherwise CSV."""
    return path.suffix.lower() == ".parquet"


def column_names(path: Path) -> list[str]:
    """Of a table as the commands write it; none for any other file."""
    try:
        return pq.read_schema(path).names if is_parquet(path) else list(pd.read_csv(path, nrows=0, compression=None))
    except (ValueError, OSError):
        return []


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    path.write_bytes(csv_bytes(frame))


def write_in_parts(parts: Iterator[pd.DataFrame], path: Path) -> None:
    """One table from at least one part, as CSV or as Parquet."""
    first = next(parts)
    if not is_parquet(path):
        with path.open("wb") as file:
            file.writelines(csv_bytes(part, header=part is first) for part in chain([first], parts))
        return
    with pq.ParquetWriter(path, to_arrow(first).schema) as writer:
        for part in chain([first], parts):
            writer.write(to_arrow(part))


def to_arrow(frame: pd.DataFrame) -> pa.Table:
    return pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)


def csv_bytes(frame: pd.DataFrame, *, header: bool = True) -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. Numbers stay as they are.

    The layout is that of `DataFrame.to_csv`, which is ten times slower. Arrow's own writer would quote all text.
    """
    lines = [",".join(_cells(frame.columns.to_series()).to_pylist())] if header else []
    if len(frame):
        rows = pc.binary_join_element_wise(*(_cells(frame[name]) for name in frame), ",", null_handling="replace")
        lines.append(pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "\n")[0].as_py())
    return "".join(f"{line}\n" for line in lines).encode()


def _cells(column: pd.Series) -> pa.Array:
    """Each distinct value is spelt once."""
    if column.dtype == np.float64:
        encoded = pa.array(column.to_numpy(), from_pandas=True).dictionary_encode()
        text = encoded.dictionary.cast(pa.string())
        whole = pc.ascii_is_decimal(pc.ascii_ltrim(text, "-"))
        return pc.if_else(whole, pc.binary_join_element_wise(text, ".0", ""), text).take(encoded.indices)
    index, values = pd.factorize(column)
    text = pa.array(values.astype(str).to_numpy(object), pa.string())
    if column.dtype.kind in "OSU":
        risky = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
        text = pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        text = pc.if_else(pc.match_substring_regex(text, '[,"\r\n]'), quoted, text)
    return text.take(pa.array(index, mask=index < 0))
