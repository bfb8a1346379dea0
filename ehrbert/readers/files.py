"""A `Table` gives batches of only the columns asked for. Here is what all kinds share, and the simple kinds."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ehrbert.errors import EHRBertError
from ehrbert.events.parsing import Columns, arrow_column, plain
from ehrbert.events.spelling import word
from ehrbert.readers.staging import read_ahead

BATCH_ROWS = 200_000
MAX_LINE = 4 << 20  # bytes
MAX_RATIO = 250  # of unpacked to compressed bytes
ALWAYS_UNPACKED = 256 << 20  # bytes, whatever the ratio
HEADER_LINES = 50  # how far down the header may be
NOT_UTF8 = "is not UTF-8 text; save it as UTF-8, or name its encoding, as in --encoding windows-1252"
LONG_LINE = f"has a line of over {MAX_LINE >> 20} MB, or a quote that is never closed"
TABLE_FILE = re.compile(r"(?i)\.(csv|tsv|txt|tab|psv|parquet|pq|xlsx)(\.(gz|bz2|zst))?$")
JSON_FILE = re.compile(r"(?i)\.(json|ndjson|jsonl)(\.gz)?$")

IsHeader = Callable[[list[str]], bool]


class Table(Protocol):
    name: str  # for messages
    columns: list[str]  # in lower case
    skipped: Counter[str]  # rows that `batches` did not pass on, by reason

    def batches(self, columns: Collection[str]) -> Iterator[Columns]:
        """The rows, with those of `columns` that the table has."""


def header_key(name: Any) -> str:
    return (word(name) or "").strip("\ufeff \t").lower()


def visible_files(folder: Path, pattern: str = "**/*") -> list[Path]:
    """Without hidden files and folders, Spark's markers and Excel's lock files."""
    return [
        path
        for path in sorted(folder.glob(pattern), key=lambda path: path.parts)
        if not any(part.startswith((".", "_", "~$")) for part in path.parts[len(folder.parts) :]) and path.is_file()
    ]


def without_values(message: str) -> str:
    """A library's message, less what it quotes and any long number, since those can be someone's id or date."""
    return re.sub(r"""(?<!\w)'[^']*'|"[^"]*"|[\w.:/-]*[0-9]{3}[\w.:/-]*""", "***", message)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for a library's error. Write nothing in this block, or a full disk would be blamed on it too."""
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        # Arrow quotes the row that it stumbled on, which is patient data.
        cause = str(error).partition("\n")[0]
        if "UTF8" in cause:
            cause = NOT_UTF8
        elif isinstance(error, UnicodeError):
            cause = "is not in the encoding that --encoding names"
        elif "straddl" in cause:
            cause = LONG_LINE
        else:
            cause = (
                "is not a well-formed CSV file" if "CSV" in cause else f"cannot be read ({without_values(cause)[:150]})"
            )
        raise EHRBertError(f"{path}: {cause}") from None


@contextmanager
def open_bytes(path: Path, encoding: str = "utf-8") -> Iterator[tuple[pa.NativeFile, Callable[[int], None]]]:
    """The file's content, unpacked and in UTF-8, and a check to call with the number of bytes taken from it so far."""
    codec = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}.get(path.suffix.lower())

    def check_size(size: int) -> None:
        if size > ALWAYS_UNPACKED and size > MAX_RATIO * file.tell():
            raise EHRBertError(f"{path}: unpacks to over {MAX_RATIO} times its size; if that is right, unpack it first")

    with reading(path), pa.OSFile(str(path)) as file, pa.input_stream(file, compression=codec) as stream:
        yield pa.transcoding_input_stream(stream, encoding, "utf-8"), check_size


def chosen_places(table: Table, names: Sequence[str], wanted: Collection[str]) -> list[int]:
    places = [place for place, name in enumerate(names) if name in wanted]
    if repeated := [name for name, count in Counter(names[place] for place in places).items() if count > 1]:
        raise EHRBertError(f"{table.name}: has two columns named {repeated[0]}")
    return places


def coalesced(batches: Iterable[pa.RecordBatch]) -> Iterator[Columns]:
    """Small batches as large ones, since each batch has a fixed cost.

    The first shows how dates and numbers are written. Later ones may be smaller, so that a full block is not copied.
    """
    held, least = list[pa.RecordBatch](), BATCH_ROWS
    for batch in batches:
        held.append(batch)
        if sum(map(len, held)) >= least:
            yield as_columns(pa.Table.from_batches(held))
            held, least = [], BATCH_ROWS // 4
    if sum(map(len, held)):
        yield as_columns(pa.Table.from_batches(held))


def as_columns(table: pa.Table | pa.RecordBatch) -> Columns:
    return Columns({header_key(name): plain(table[name], name) for name in table.column_names})


class ParquetTable:
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        self.skipped: Counter[str] = Counter()
        self._headers = pq.read_schema(path).names
        self.columns = [header_key(name) for name in self._headers]

    def batches(self, columns: Collection[str]) -> Iterator[Columns]:
        return read_ahead(self._batches([self._headers[place] for place in chosen_places(self, self.columns, columns)]))

    def _batches(self, names: list[str]) -> Iterator[Columns]:
        # Spark's 96-bit times can lie outside the years that nanoseconds reach.
        with (
            reading(self._path),
            pq.ParquetFile(self._path, coerce_int96_timestamp_unit="us", pre_buffer=False) as file,
        ):
            yield from coalesced(file.iter_batches(BATCH_ROWS, columns=names))


class FrameTable:
    def __init__(self, name: str, frame: pd.DataFrame) -> None:
        named = [level for level in frame.index.names if level is not None and level not in frame.columns]
        self.name, self._frame = name, frame.reset_index(named) if named else frame
        self.columns = [header_key(column) for column in self._frame.columns]
        self.skipped: Counter[str] = Counter()

    def batches(self, columns: Collection[str]) -> Iterator[Columns]:
        places = chosen_places(self, self.columns, columns)
        for start in range(0, len(self._frame), BATCH_ROWS):
            part = self._frame.iloc[start : start + BATCH_ROWS]
            yield Columns({self.columns[place]: arrow_column(part.iloc[:, place]) for place in places})


@dataclass
class ShardedTable:
    """One table in several files."""

    name: str
    shards: Sequence[Table]
    skipped: Counter[str] = field(default_factory=Counter)
    columns: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.shards = [shard for shard in self.shards if shard.columns]
        self.columns = list(dict.fromkeys(name for shard in self.shards for name in shard.columns))

    def batches(self, columns: Collection[str]) -> Iterator[Columns]:
        self.skipped.clear()
        for shard in self.shards:
            if missing := [name for name in self.columns if name in columns and name not in shard.columns]:
                raise EHRBertError(f"{shard.name}: has no column {missing[0]}, though other parts of the table do")
            yield from shard.batches(columns)
            self.skipped += shard.skipped


def renamed(batch: Columns, headers: Mapping[str, str]) -> Columns:
    """The columns under the names of what they hold."""
    return Columns({role: batch[header] for role, header in headers.items() if header in batch})


def require(table: Table, *choices: str | tuple[str, ...]) -> None:
    """Each choice is a column, or several of which one will do."""
    for choice in choices:
        names = (choice,) if isinstance(choice, str) else choice
        if not set(names) & set(table.columns):
            raise EHRBertError(f"{table.name}: has no column {' or '.join(names)}")
