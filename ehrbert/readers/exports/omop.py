"""OMOP CDM 5.3 and 5.4, from a folder, from DataFrames or from a database's tables."""

from collections.abc import Mapping
from functools import partial
from itertools import chain
from pathlib import Path

import pandas as pd

from ehrbert.errors import EHRBertError
from ehrbert.readers import vocabulary
from ehrbert.readers.extract import Extract
from ehrbert.readers.files import FrameTable, Table, header_key, require
from ehrbert.readers.folders import find_tables, listed, note_other_tables, open_shards
from ehrbert.readers.followup import PERIOD_COLUMNS, PERIODS, observation_periods
from ehrbert.readers.omop_rows import LAYOUTS
from ehrbert.readers.options import Options

TABLES = (*LAYOUTS, PERIODS, *vocabulary.TABLES)


def recognises(folder: Path) -> bool:
    return bool(find_tables(folder, LAYOUTS))


def from_folder(folder: Path, options: Options, _: Path | None = None) -> Extract:
    paths = find_tables(folder, TABLES)
    tables = {
        name: open_shards(files, _is_header, unquoted_tabs=name in vocabulary.TABLES, encoding=options.encoding)
        for name, files in paths.items()
    }
    inner = [
        entry
        for entry in sorted(folder.iterdir())
        if entry.is_dir() and entry.name.lower().startswith(("vocab", "athena"))
    ]
    if not options.vocabulary and "concept" not in tables and inner and find_tables(inner[0], ["concept"]):
        tables |= vocabulary_folder(inner[0])
    extract = from_tables(str(folder), tables | vocabulary_folder(options.vocabulary), options)
    extract.notes += note_other_tables(folder, paths)
    return extract


def from_frames(frames: Mapping[str, pd.DataFrame], options: Options) -> Extract:
    if not all(isinstance(frame, pd.DataFrame) for frame in frames.values()):
        raise EHRBertError("a dict of OMOP tables must hold only DataFrames")
    tables: dict[str, Table] = {header_key(name): FrameTable(f"table {name}", frame) for name, frame in frames.items()}
    extract = from_tables("the dict of tables", tables | vocabulary_folder(options.vocabulary), options)
    if unread := [name for name in tables if name not in TABLES]:
        extract.notes.append(f"Tables not read: {listed(unread, 8)}")
    return extract


def vocabulary_folder(folder: str | Path | None) -> dict[str, Table]:
    if folder is None:
        return {}
    paths = find_tables(Path(folder), vocabulary.TABLES) if Path(folder).is_dir() else {}
    if "concept" not in paths:
        raise EHRBertError(f"{folder}: is not a folder with a concept table, which --vocabulary needs")
    return {name: open_shards(files, _is_header, unquoted_tabs=True) for name, files in paths.items()}


def add_vocabulary(extract: Extract, folder: str | Path) -> None:
    """Give a source that is not OMOP, but uses SNOMED and RxNorm codes, the hierarchy of an Athena folder."""
    concepts, name_terms = vocabulary.Vocabulary(vocabulary_folder(folder)), extract.name_terms
    extract.name_terms = lambda terms: concepts.use(name_terms(terms))
    extract.load_hierarchy = concepts.hierarchy


def _is_header(names: list[str]) -> bool:
    return bool({"person_id", "concept_id", "concept_id_1", "ancestor_concept_id"} & set(names))


def columns_to_read(name: str, tables: Mapping[str, Table]) -> dict[str, list[str]]:
    """For each clinical table that has any rows to give, its columns that are needed."""
    if "person" not in tables or not tables["person"].columns:
        raise EHRBertError(f"{name}: has no person table, or it is empty")
    if not set(tables) & LAYOUTS.keys() - {"person", "person_ext", "death"}:
        raise EHRBertError(f"{name}: has no measurement table, nor one of visits, conditions or drugs")
    present = {table: tables[table].columns for table in LAYOUTS if table in tables and tables[table].columns}
    unwanted = set()
    if "sex_at_birth_concept_id" in present["person"] or "sex_at_birth_concept_id" not in present.get("person_ext", []):
        present.pop("person_ext", None)
    else:
        unwanted = {"gender_concept_id", "gender_source_value"}
    if not {"value_as_number", "value_as_concept_id", "value_as_string"} & set(present.get("observation", [])):
        present.pop("observation", None)
    for table in present:
        require(tables[table], *LAYOUTS[table].needs)
    return {
        table: [column for column in LAYOUTS[table].columns if column in columns and column not in unwanted]
        for table, columns in present.items()
    }


def from_tables(name: str, tables: Mapping[str, Table], options: Options) -> Extract:
    wanted = columns_to_read(name, tables)
    concepts = vocabulary.Vocabulary(tables)
    extract = Extract(
        "omop",
        linked=True,
        name_terms=concepts.name_terms,
        code_details=concepts.details,
        load_hierarchy=concepts.hierarchy,
        tables=[table for table in LAYOUTS if table in wanted or (table in tables and not tables[table].columns)],
    )
    if "measurement" not in tables:
        extract.notes.append("There is no measurement table.")
    if "concept" not in tables:
        extract.notes.append("There is no concept table, so codes other than the targets stay as OMOP/<concept id>.")

    notation = options.habits()
    extract.batches = chain.from_iterable(
        extract.scan(table, tables[table], columns, partial(LAYOUTS[table].convert, notation=notation))
        for table, columns in wanted.items()
    )
    if PERIODS in tables and set(PERIOD_COLUMNS) <= set(tables[PERIODS].columns):
        extract.tables.append(PERIODS)
        extract.followup = observation_periods(tables[PERIODS], extract, notation)
    elif PERIODS in tables and tables[PERIODS].columns:
        extract.notes.append(f"The table {PERIODS} is not read, since it needs {', '.join(PERIOD_COLUMNS)}.")
    return extract
