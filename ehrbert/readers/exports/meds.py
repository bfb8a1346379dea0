"""MEDS 0.3 and 0.4 data sets, and single tables of MEDS events."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from ehrbert.errors import EHRBertError
from ehrbert.events.parsing import Columns, identify, times
from ehrbert.events.rows import Rows, Term, category, join
from ehrbert.events.schema import CODES
from ehrbert.events.spelling import squeeze, word
from ehrbert.events.tables import MEDS_COLUMNS, born_at_age_zero, holds_meds_events, meds_rows
from ehrbert.prepared import Prepared
from ehrbert.readers.extract import Extract
from ehrbert.readers.files import Table, as_columns, renamed, require, visible_files
from ehrbert.readers.folders import open_shards, open_table
from ehrbert.readers.options import Options

SPLITS = {"train": "train", "training": "train", "heldout": "held_out", "test": "held_out", "holdout": "held_out"}
SPLITS |= dict.fromkeys(("tuning", "validation", "valid", "val", "dev"), "tuning")


def recognises(folder: Path) -> bool:
    return bool(visible_files(folder, "data/**/*.parquet"))


def from_folder(folder: Path, options: Options, _: Path | None = None) -> Extract:
    paths = visible_files(folder, "data/**/*.parquet")
    if not paths:
        raise EHRBertError(f"{folder}: has no Parquet files under data/, where MEDS keeps its events")
    details = _details(_metadata(folder / "metadata" / "codes.parquet", "code").batches(CODES.names))
    extract = from_table(open_shards(paths, holds_meds_events), "data", options, details)
    extract.splits = _splits(folder / "metadata", extract.notes)
    return extract


def from_prepared(prepared: Prepared, options: Options) -> Extract:
    details = _details([as_columns(pa.Table.from_pandas(prepared.codes, CODES, preserve_index=False))])
    parents = {code: tuple(entry["parent_codes"] or ()) for code, entry in details.items()}
    for code, entry in details.items():
        parents[code] += (f"OMOP/{entry['concept_id']}",) if entry["concept_id"] else ()
    batches = (meds_rows(as_columns(shard), "data", options.habits(), parents) for shard in prepared.shards())
    return Extract("meds", batches, code_details=details, load_hierarchy=lambda: prepared.hierarchy)


def _details(batches: Iterable[Columns]) -> dict[str, dict[str, Any]]:
    details = {}
    for batch in batches:
        for code, description, parents, concept in zip(*(batch[name].to_pylist() for name in CODES.names), strict=True):
            parents = [str(parent) for parent in (parents if isinstance(parents, list) else [parents]) if parent]
            concept = concept if isinstance(concept, int) else None
            details[code] = {"description": word(description), "parent_codes": parents or None, "concept_id": concept}
    return details


def _metadata(path: Path, *needs: str | tuple[str, ...]) -> Table:
    if not path.is_file():
        return open_shards([], bool)
    table = open_table(path, bool)
    require(table, *needs)
    return table


def _splits(metadata: Path, notes: list[str]) -> dict[int, str]:
    path = next(iter(metadata.glob("*_splits.parquet")), metadata / "subject_splits.parquet")
    splits: dict[int, str] = {}
    for batch in _metadata(path, ("subject_id", "patient_id"), "split").batches(["subject_id", "patient_id", "split"]):
        names = (
            batch["split"].to_pandas().astype("str").set_axis(identify(batch.get("subject_id", batch["patient_id"])))
        )
        known = names.map({name: SPLITS.get(squeeze(name)) for name in names.dropna().unique()})
        if other := sorted(set(names[pd.isna(known)].dropna())):
            notes.append(f"People of the split {', '.join(other)} are held out.")
        splits |= known.fillna("held_out").to_dict()
    return splits


def from_table(table: Table, label: str, options: Options, details: dict[str, dict] | None = None) -> Extract:
    require(table, ("subject_id", "patient_id"), "time", "code")
    headers = {name: name for name in (*MEDS_COLUMNS, "race")}
    for role, other in (("subject_id", "patient_id"), ("visit_id", "hadm_id"), ("unit", "valueuom")):
        headers[role] = role if role in table.columns else other
    known = details or {}
    parents = {code: tuple(entry["parent_codes"] or ()) for code, entry in known.items()}

    def describe(terms: list[Term]) -> list[Term]:
        return [term._replace(description=known.get(term.code or "", {}).get("description")) for term in terms]

    extract = Extract("meds", name_terms=describe, code_details=known, tables=[label])
    notation, from_ages = options.habits(), []

    def convert(batch: Columns) -> Rows:
        columns = renamed(batch, headers)
        found = meds_rows(columns, label, notation, parents)
        if any(term.kind == "birth" for term in found.terms):
            from_ages.append(born_at_age_zero(found))
            extract.dated = not all(from_ages)
        if "race" not in columns:
            return found
        stated = times(columns["time"], "time", notation)  # MIMIC states the race at each admission
        race = category("race", identify(columns["subject_id"]), columns["race"], stated=stated)
        return join([found, race], found.people)

    extract.batches = extract.scan(label, table, headers.values(), convert)
    return extract
