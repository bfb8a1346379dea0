"""Find named tables in a folder, whatever the letter case and however they are sharded, and open them."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from ehrbert.errors import EHRBertError
from ehrbert.readers.files import (
    TABLE_FILE,
    FrameTable,
    IsHeader,
    ParquetTable,
    ShardedTable,
    Table,
    reading,
    visible_files,
)
from ehrbert.readers.statistical import FORMATS, open_statistical
from ehrbert.readers.text import TextTable
from ehrbert.readers.workbook import open_workbook

# person.csv, cdm.person.csv, person_000012.csv.gz, person-part-3.snappy.parquet, person.csv_0_0_0.csv
_SHARD = r"(?:[-_. ]*(?:part|shard|chunk|csv|of|snappy|zstd|gz|\(?[0-9]++\)?))*"


def find_tables(folder: Path, names: Collection[str]) -> dict[str, list[Path]]:
    """The files of each table: named after it, or in a folder that is."""
    pattern = re.compile(rf"(?:\w+\.)*(?:omop_|cdm_)?({'|'.join(names)}){_SHARD}(?:\.parquet)?", re.IGNORECASE)
    found: dict[str, list[Path]] = defaultdict(list)
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() and (match := pattern.fullmatch(entry.name)):
            # BigQuery's shards have no extension.
            files = [path for path in visible_files(entry) if TABLE_FILE.search(path.name) or not path.suffix]
            found[match[1].lower()] += files
        elif TABLE_FILE.search(entry.name) and (match := pattern.fullmatch(TABLE_FILE.sub("", entry.name))):
            found[match[1].lower()].append(entry)
    for name, paths in found.items():
        stems = [path.with_name(TABLE_FILE.sub("", path.name).lower()) for path in paths]
        if len(set(stems)) < len(stems):
            raise EHRBertError(f"{folder}: holds the table {name} twice, in different formats; keep one")
    return dict(found)


def open_table(path: Path, is_header: IsHeader, *, unquoted_tabs: bool = False, encoding: str = "utf-8") -> Table:
    """The header is the first row that `is_header` accepts, or else the first row. Athena needs `unquoted_tabs`."""
    with reading(path):
        if not path.stat().st_size:
            return FrameTable(str(path), pd.DataFrame())
        if path.suffix.lower() in (".parquet", ".pq"):
            return ParquetTable(path)
        if path.suffix.lower() == ".xlsx":
            return open_workbook(path, is_header)
        if path.suffix.lower() in FORMATS:
            return open_statistical(path, encoding)
        return TextTable(path, is_header, unquoted_tabs, encoding)


def open_shards(
    paths: list[Path], is_header: IsHeader, *, unquoted_tabs: bool = False, encoding: str = "utf-8"
) -> Table:
    shards = [open_table(path, is_header, unquoted_tabs=unquoted_tabs, encoding=encoding) for path in paths]
    return shards[0] if len(shards) == 1 else ShardedTable(f"{paths[0]} and its other parts" if paths else "", shards)


def note_other_tables(folder: Path, used: dict[str, list[Path]]) -> list[str]:
    """A note that names the table files that are neither read nor empty, if there are any."""
    read = {path for paths in used.values() for path in paths}
    files = (path for path in visible_files(folder, "*") if TABLE_FILE.search(path.name) and path not in read)
    names = [path.name for path in files if path.stat().st_size]
    return [f"Files not read: {listed(names, 8)}"] if names else []


def listed(names: list[str], limit: int = 40) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
