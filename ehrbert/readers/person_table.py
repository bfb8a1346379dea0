"""A researcher's own table about a source's people, read whole: an index file, or forecasts made elsewhere."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ehrbert.errors import EHRBertError
from ehrbert.events.ids import people_in
from ehrbert.events.parsing import NULL, Columns, Notation, as_text, is_text
from ehrbert.events.spelling import BLANK, squeeze
from ehrbert.prepared import Prepared
from ehrbert.readers.extract import naming_file
from ehrbert.readers.files import TABLE_FILE, FrameTable, Table, as_columns, visible_files
from ehrbert.readers.folders import open_shards
from ehrbert.readers.options import Options

type TableSource = str | os.PathLike[str] | pd.DataFrame
PERSON_ID = ("personid", "subjectid", "patientid")


@dataclass
class PersonTable:
    """The rows that are not empty.

    Args:
        name: The file's, for messages.
        columns: By header, in lower case.
        lines: Each row's number below the header.
        notation: How its dates and numbers are written.
    """

    name: str
    columns: Columns
    lines: np.ndarray
    notation: Notation

    @classmethod
    def open(cls, source: TableSource, kind: str, options: Options) -> "PersonTable":
        """`source` is a file, a folder of files or a DataFrame, and `kind` what messages call it."""
        table = _open(source, kind, options.encoding)
        return cls(table.name, *_filled_rows(table), options.habits())

    def headers(self, keys: tuple[str, ...]) -> list[str]:
        """Those that are spelt as one of `keys`, apart from case, spaces and punctuation, in the order of the keys."""
        by_key = {squeeze(name): name for name in reversed(self.columns)}
        return [by_key[key] for key in keys if key in by_key]

    def refuse(self, rows: np.ndarray, cause: str) -> None:
        """Stop at the first of the marked rows. `cause` must quote no cell."""
        if rows.any():
            raise EHRBertError(f"{self.name}: row {self.lines[rows.argmax()]} below the header {cause}")

    @cached_property
    def _spellings(self) -> list[tuple[np.ndarray, pa.Array]]:
        """`people_in` of the ids as written, and of them without a float's `.0` or a spreadsheet's apostrophe."""
        header = self.headers(PERSON_ID)[0]
        columns = [self.columns[header]]
        if is_text(columns[0]):
            columns.append(pc.replace_substring_regex(as_text(columns[0]), r"^([0-9]+)\.0+$|^'([=+@-].*)", r"\1\2"))
        with naming_file(self.name):
            found = [people_in(column, header) for column in columns]
        self.refuse(found[0][0] == NULL, "has no id")
        return found

    @property
    def person_ids(self) -> list[str]:
        """The distinct ids, for a database to be asked about."""
        return self._spellings[-1][1].to_pylist()

    def subjects(self, data: Prepared) -> np.ndarray:
        """Each row's subject id. An id such as 101.0 is 101, unless the source `data` spells it so too."""
        written, plain = self._spellings[0][0], self._spellings[-1][0]
        return np.where(np.isin(written, data.people["subject_id"]), written, plain)


def is_blank(column: pa.Array) -> np.ndarray:
    blank = column.is_null(nan_is_null=True)
    if is_text(column):
        blank = pc.or_kleene(blank, pc.is_in(pc.utf8_lower(as_text(column)), pa.array(sorted(BLANK - {"none"}))))
    return blank.to_numpy(zero_copy_only=False)


def one_spelling(cells: pd.Series) -> pd.Series:
    """Each text in its commonest spelling, whatever its letter case or Unicode form."""
    spellings = pd.Series(cells.value_counts().index, dtype=object)
    usual = spellings.groupby(spellings.map(lambda text: normalize("NFKC", text).casefold())).transform("first")
    return cells.map(dict(zip(spellings, usual, strict=True))).astype(object)


def _open(source: TableSource, kind: str, encoding: str) -> Table:
    def is_header(names: list[str]) -> bool:
        return any(squeeze(name) in PERSON_ID for name in names)

    if isinstance(source, pd.DataFrame):
        return FrameTable(f"the {kind} table", source)
    if not isinstance(source, str | os.PathLike):
        raise EHRBertError(f"the {kind} table must be a path or a DataFrame, not a {type(source).__name__}")
    path = Path(source).expanduser()
    files = [file for file in visible_files(path) if TABLE_FILE.search(file.name)] if path.is_dir() else [path]
    if not files or not path.exists():
        raise EHRBertError(f"{path}: no such {kind} file")
    return open_shards(files, is_header, encoding=encoding)


def _filled_rows(table: Table) -> tuple[Columns, np.ndarray]:
    names = list(filter(None, table.columns))
    with naming_file(table.name):
        batches = [pa.table(dict(batch)) for batch in table.batches(names)]
    if not batches:
        return Columns({name: pa.array([], pa.string()) for name in names}), np.empty(0, int)
    try:
        whole = as_columns(pa.concat_tables(batches, promote_options="permissive"))
    except pa.ArrowException:
        raise EHRBertError(
            f"{table.name}: a column holds one kind of value in one part, and another elsewhere"
        ) from None
    rows = np.flatnonzero(np.logical_or.reduce([~is_blank(column) for column in whole.values()]))
    return Columns({name: column.take(rows) for name, column in whole.items()}), rows + 1
