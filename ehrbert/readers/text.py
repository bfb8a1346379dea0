"""Tables in CSV or TSV files, whatever the separator and wherever the header."""

import csv
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ehrbert.errors import EHRBertError
from ehrbert.events.parsing import Columns
from ehrbert.readers.files import (
    HEADER_LINES,
    LONG_LINE,
    MAX_LINE,
    NOT_UTF8,
    IsHeader,
    chosen_places,
    coalesced,
    header_key,
    open_bytes,
)
from ehrbert.readers.staging import read_ahead

DELIMITERS = ",\t;|"
LONGEST_WAIT = 5  # seconds, for Arrow to let go of a file


class TextTable:
    def __init__(self, path: Path, is_header: IsHeader, unquoted_tabs: bool, encoding: str) -> None:
        self.name, self._path, self._encoding = str(path), path, encoding
        self.skipped: Counter[str] = Counter()
        lines = _first_lines(path, encoding)
        readings = [
            (number, mark, _cells(text, mark))
            for number, line in enumerate(lines)
            if (text := line.decode("utf-8-sig", "replace").strip("\r\n")).strip()
            for mark in DELIMITERS
        ]
        readings.sort(key=lambda reading: (reading[0], -len(reading[2])))
        accepted = (reading for reading in readings if len(reading[2]) > 1 and is_header(reading[2]))
        number, self._delimiter, self.columns = next(accepted, readings[0] if readings else (0, ",", []))
        if any("\ufffd" in name for name in self.columns):
            raise EHRBertError(f"{path}: its header {NOT_UTF8}")
        self._header_bytes = sum(map(len, lines[: number + 1]))
        self._quoted = not (unquoted_tabs and self._delimiter == "\t" and b'"' not in lines[number])

    def batches(self, columns: Collection[str]) -> Iterator[Columns]:
        self.skipped.clear()
        if names := [self.columns[place] for place in chosen_places(self, self.columns, columns)]:
            yield from read_ahead(coalesced(self._blocks(names)))

    def _blocks(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        odd_rows = _OddRows(self.skipped)
        headers = [name if name in names else f"unread {place}" for place, name in enumerate(self.columns)]
        with open_bytes(self._path, self._encoding) as (stream, check_size), _UNDECODABLE_ROWS:
            stream.read(self._header_bytes)
            try:
                blocks = pa.csv.open_csv(
                    stream,
                    pa.csv.ReadOptions(column_names=headers, block_size=MAX_LINE, use_threads=False),
                    pa.csv.ParseOptions(
                        delimiter=self._delimiter,
                        quote_char='"' if self._quoted else False,
                        newlines_in_values=self._quoted,
                        invalid_row_handler=odd_rows.handler(),
                    ),
                    pa.csv.ConvertOptions(
                        include_columns=names,
                        column_types=dict.fromkeys(names, pa.string()),
                        null_values=[""],
                        strings_can_be_null=True,
                    ),
                )
                for number, block in enumerate(blocks):
                    check_size(number * MAX_LINE)
                    yield self._without_headers(block)
            except pa.ArrowInvalid as error:
                if odd_rows.fault:
                    raise EHRBertError(f"{self.name}: {odd_rows.fault}") from None
                if "Empty CSV" not in str(error):
                    raise
            finally:  # were Arrow's own thread to drop the handler while Python ends, the two would wait for each other
                blocks = None
                odd_rows.is_dropped.wait(LONGEST_WAIT)

    def _without_headers(self, block: pa.RecordBatch) -> pa.RecordBatch:
        """Files that were joined end to end repeat their header."""
        name = block.column_names[0]
        repeated = pc.and_(
            pc.equal(pc.binary_length(block[0]), len(name.encode())),
            pc.equal(pc.binary_length(block[-1]), len(block.column_names[-1].encode())),
        )
        if not pc.any(repeated).as_py():
            return block
        repeated = pc.and_(repeated, pc.equal(pc.utf8_lower(block[0]), name)).fill_null(False)
        self.skipped["repeated header"] += pc.sum(repeated).as_py()
        return block.filter(pc.invert(repeated))


def _first_lines(path: Path, encoding: str) -> list[bytes]:
    """The whole lines among which the header may be."""
    with open_bytes(path, encoding) as (stream, _):
        start = stream.read(1 << 18)
        if start.count(b"\n") < HEADER_LINES:
            start += stream.read(MAX_LINE + 1 - len(start))
    if b"\0" in start:
        raise EHRBertError(f"{path}: {NOT_UTF8}")
    lines = start.splitlines(keepends=True)
    if len(start) > MAX_LINE and not any(line.strip() for line in lines[:-1]):
        raise EHRBertError(f"{path}: {LONG_LINE}")
    return lines[: -1 if len(start) > MAX_LINE else None][:HEADER_LINES]


def _cells(line: str, mark: str) -> list[str]:
    try:
        return [header_key(name) for name in next(csv.reader([line], delimiter=mark, skipinitialspace=True))]
    except csv.Error:  # one endless field, as a wrong separator makes of a long header
        return [""]


class _OddRows:
    """Arrow asks this about each row that has too many or too few fields."""

    def __init__(self, skipped: Counter[str]) -> None:
        self.skipped, self.fault, self.is_dropped = skipped, "", threading.Event()

    def handler(self) -> Callable[[Any], str]:
        """For Arrow alone to hold, so that `is_dropped` tells when it has stopped reading ahead."""
        weakref.finalize(handler := self.decide, self.is_dropped.set)
        return handler

    def decide(self, row: Any) -> str:
        text = row.text.strip(DELIMITERS + ' "')
        if not text or (text.startswith("#") and row.actual_columns < row.expected_columns):
            self.skipped["comment line" if text else "empty row"] += 1
            return "skip"
        self.fault = (
            f"row {row.number} below the header has {row.actual_columns} fields, "
            f"and the header has {row.expected_columns}; is it cut short, or is a quote missing?"
        )
        return "error"


class _UndecodableRows:
    """Arrow decodes an odd row before it asks about it, and if that fails it prints a traceback through
    `sys.unraisablehook`. This takes the hook's place for as long as any thread reads a text file.
    """

    def __init__(self) -> None:
        self.lock, self.readers, self.usual_hook = threading.RLock(), 0, sys.unraisablehook

    def __enter__(self) -> None:
        with self.lock:
            self.readers += 1
            if sys.unraisablehook is not self:
                self.usual_hook, sys.unraisablehook = sys.unraisablehook, self

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.readers -= 1
            if not self.readers and sys.unraisablehook is self:
                sys.unraisablehook = self.usual_hook

    def __call__(self, unraisable: Any) -> None:
        odd_rows = getattr(unraisable.object, "__self__", None)
        if isinstance(odd_rows, _OddRows) and unraisable.exc_type is UnicodeDecodeError:
            odd_rows.fault = NOT_UTF8
        else:
            self.usual_hook(unraisable)


_UNDECODABLE_ROWS = _UndecodableRows()
