"""Read any supported source into clean events. A reader maps its source to rows, and no more."""

import dataclasses
import logging
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ehrbert.errors import EHRBertError
from ehrbert.events.tables import holds_meds_events
from ehrbert.prepared import Prepared, is_prepared
from ehrbert.readers import exports, table
from ehrbert.readers.assembly import assemble
from ehrbert.readers.exports import meds, omop
from ehrbert.readers.extract import Extract
from ehrbert.readers.files import JSON_FILE, TABLE_FILE, FrameTable, Table, visible_files
from ehrbert.readers.options import Options

__all__ = ["Source", "is_database", "local_path", "read"]

log = logging.getLogger("ehrbert")

type Source = str | os.PathLike[str] | pd.DataFrame | Mapping[str, pd.DataFrame] | Prepared

DATABASE_SUFFIXES = (".duckdb", ".ddb", ".sqlite", ".sqlite3", ".db")
_URL = re.compile(r"[A-Za-z][\w+:]+://")


def read(
    source: Source, workdir: Path | None = None, people: Collection[str] | None = None, **options: Any
) -> Prepared:
    """Recognise, read and clean a source. A folder that `prepare` wrote is only opened.

    With `workdir`, an existing folder that the caller deletes, memory stays bounded. Without it nothing is written.
    A database may leave out all but the ids in `people`. `ehrbert.readers.options.Options` lists the options.
    """
    given = Options.checked(options)
    if (path := local_path(source)) is not None:
        source = Prepared.open(path) if path.is_dir() and is_prepared(path) else path
    if isinstance(source, Prepared):
        return _reuse(source, given, workdir)
    given = dataclasses.replace(given, targets=given.catalogue())
    name, extract = _extract(source, given, workdir, people)
    if given.columns and not extract.format.endswith("table"):
        raise EHRBertError(f"{name}: --column is for plain tables, and this is read as {extract.format}")
    if given.vocabulary and extract.format != "omop":
        omop.add_vocabulary(extract, given.vocabulary)
    log.info("Reading %s (%s)", name, extract.format)
    try:
        prepared = assemble(extract, name, given.catalogue(), given.units, workdir)
        if extract.close:
            prepared.hierarchy = extract.load_hierarchy()
        return prepared
    finally:
        if extract.close:
            extract.close()


def is_database(source: Any) -> bool:
    if (path := local_path(source)) is not None:
        return path.suffix.lower() in DATABASE_SUFFIXES and not path.is_dir()
    return isinstance(source, str) or type(source).__name__ == "SparkSession"


def _extract(
    source: Any, options: Options, workdir: Path | None, people: Collection[str] | None
) -> tuple[str, Extract]:
    if is_database(source):
        from ehrbert.readers.database import from_database  # Ibis is slow to import

        return from_database(source, options, workdir, people)
    if options.schema:
        raise EHRBertError("--schema is for a database, and this source is not one")
    if isinstance(source, pd.DataFrame):
        return "DataFrame", _from_one_table(FrameTable("DataFrame", source), "DataFrame", options)
    if isinstance(source, Mapping):
        return "DataFrames", omop.from_frames(source, options)
    if not isinstance(source, Path):
        raise EHRBertError(f"a source is a path, a URL, a DataFrame or a dict of them, not a {type(source).__name__}")
    if not source.exists():
        # It may be a mistyped URL, so leave out anything that could be a password.
        raise EHRBertError(f"{re.sub(r'(?i):.*@|(password|pwd)=.*', '***', str(source))}: no such file or folder")
    if source.is_dir():
        return str(source), _from_folder(source, options, workdir)
    if options.format == "fhir" or (not options.format and JSON_FILE.search(source.name)):
        return str(source), exports.reader("fhir").from_files(source, [source], options, workdir)
    if options.format in exports.names() and options.format != "meds":
        raise EHRBertError(f"{source}: is a file, and --format {options.format} needs the folder of tables")
    if source.suffix.lower() in (".zip", ".tar", ".tgz", ".xls", ".ods"):
        raise EHRBertError(f"{source}: {source.suffix} files are not read; unpack it, or save it as CSV or xlsx")
    return str(source), _from_one_table(table.open_file(source, options), source.name, options)


def _from_one_table(opened: Table, label: str, options: Options) -> Extract:
    if options.format == "meds" or (not options.format and not options.columns and holds_meds_events(opened.columns)):
        return meds.from_table(opened, label, options)
    if options.format in exports.names():
        raise EHRBertError(f"{opened.name}: is one table, and the format {options.format} has several")
    return table.from_table(opened, label, options)


def _kind_of(folder: Path) -> str | None:
    return next((name for name in exports.names() if exports.reader(name).recognises(folder)), None)


def _from_folder(folder: Path, options: Options, workdir: Path | None) -> Extract:
    kind = options.format or _kind_of(folder)
    if kind and kind in exports.names():
        return exports.reader(kind).from_folder(folder, options, workdir)
    files = [path for path in visible_files(folder, "*") if TABLE_FILE.search(path.name)]
    if len(files) == 1:
        return _from_one_table(table.open_file(files[0], options), files[0].name, options)
    inner = [entry for entry in sorted(folder.iterdir()) if entry.is_dir() and not entry.name.startswith(".")]
    hint = next(filter(_kind_of, inner), None)
    raise EHRBertError(
        f"{folder}: is not an OMOP, MEDS, FHIR or Synthea export; "
        + (f"did you mean {hint}?" if hint else "for a plain table, name the file itself")
    )


def _reuse(prepared: Prepared, options: Options, workdir: Path | None) -> Prepared:
    """Events that were cleaned for other targets are cleaned again, as any MEDS source is."""
    if any((options.columns, options.vocabulary, options.schema, options.date_order, options.decimal, options.units)):
        log.warning("%s is prepared already, so the options for reading a source have no effect", prepared.name)
    if options.targets is None:
        options = dataclasses.replace(options, targets=prepared.catalogue)
    if (catalogue := options.catalogue()) == prepared.catalogue:
        return dataclasses.replace(prepared, catalogue=catalogue)  # its conditions may differ
    log.info("Cleaning %s again, since it was prepared for other targets or missing values", prepared.name)
    again = assemble(meds.from_prepared(prepared, options), prepared.name, options.catalogue(), options.units, workdir)
    return dataclasses.replace(again, people=prepared.people, dated=prepared.dated, followup=prepared.followup)


def local_path(source: Any) -> Path | None:
    is_path = isinstance(source, os.PathLike) or (isinstance(source, str) and not _URL.match(source))
    return Path(source).expanduser() if is_path else None
