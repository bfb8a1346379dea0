"""Take any reader's rows through the one cleaning, to a `Prepared`."""

import tempfile
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ehrbert.clinical.catalogue import Catalogue
from ehrbert.cohort.splits import assign_splits
from ehrbert.errors import EHRBertError
from ehrbert.events.cleaning import ROW, clean
from ehrbert.events.plan import Plan
from ehrbert.events.schema import CODES, SCHEMA, no_followup
from ehrbert.events.source_checks import check_counts
from ehrbert.events.tables import people_frame
from ehrbert.events.tally import outcomes
from ehrbert.events.targets import Targets
from ehrbert.prepared import Prepared, write_shard
from ehrbert.readers.audit import audit_tables, audit_targets, note_facts
from ehrbert.readers.extract import Extract, naming_file
from ehrbert.readers.staging import LocalStage


def assemble(
    extract: Extract, name: str, catalogue: Catalogue, units: Mapping[str, str], workdir: Path | None
) -> Prepared:
    folder = Path(tempfile.mkdtemp(prefix="events-", dir=workdir)) if workdir else None
    with (
        naming_file(name),
        closing(extract.stage() if extract.stage else LocalStage(extract.batches, folder)) as stage,
    ):
        plan = Plan(
            extract.name_terms(stage.terms), Targets(catalogue.to_dict()), units=dict(units), linked=extract.linked
        )
        shards = stage.map(partial(_clean_shard, plan, folder and folder.resolve()))
    counts = np.zeros((len(plan.rules), len(outcomes(plan))), np.int64)
    for shard in shards:
        counts[shard.counted] += shard.counts

    people = people_frame(stage.people)
    if people.empty:
        raise EHRBertError(f"{name}: holds no people")
    if people.subject_id.duplicated().any():
        raise EHRBertError(f"{name}: two different person ids hash to the same subject id; rename one of them")
    with naming_file(name):
        doubts = check_counts(plan, counts, len(people))
    people["split"] = assign_splits(people.person_id)
    if len(extract.splits):
        people["split"] = people.subject_id.map(extract.splits).fillna(people.split).astype(people.split.dtype)
    followup = pd.concat([no_followup(), *extract.followup], ignore_index=True).drop_duplicates(ignore_index=True)
    return Prepared(
        name=name,
        format=extract.format,
        catalogue=catalogue,
        dated=extract.dated,
        people=people,
        codes=_codes(plan, counts, extract),
        audit=audit_tables(plan, counts, extract),
        target_audit=audit_targets(plan, counts),
        notes=[*doubts, *note_facts(plan, counts, len(people)), *extract.notes],
        parts=[shard.events for shard in shards if shard.events is not None],
        load_hierarchy=extract.load_hierarchy,
        followup=followup,
    )


class _Shard(NamedTuple):
    events: Path | pa.Table | None
    counted: tuple[np.ndarray, ...]  # the places of the counts that are not zero, since all shards' are held at once
    counts: np.ndarray


def _clean_shard(plan: Plan, folder: Path | None, number: int, records: np.ndarray) -> _Shard:
    table, counts = clean(records, plan)
    events = None
    if len(table):
        events = write_shard(table, folder / f"{number}.parquet") if folder else table.cast(SCHEMA)
    return _Shard(events, np.nonzero(counts), counts[np.nonzero(counts)])


def _codes(plan: Plan, counts: np.ndarray, extract: Extract) -> pd.DataFrame:
    found: dict[str, dict] = {}
    # A code takes its commonest description, since a rare one may be someone's free text.
    kept = np.flatnonzero((counts[:, 0] > 0) & (plan.kind > ROW))
    for number in sorted(kept, key=lambda number: (counts[number, 0], plan.rules[number].term.description or "")):
        rule, code = plan.rules[number], plan.labels[plan.label[number]][1]
        details = {"description": rule.term.description} | extract.code_details.get(code, {})
        if rule.term.answer and rule.term.description and ": " not in rule.term.description:
            details["description"] = f"{rule.term.description}: {rule.term.answer}"
        if rule.target >= 0:
            entry = plan.targets.entries[rule.target]
            main = next(item for item in entry["codes"] if item.get("code") == code)
            details = {"description": entry["label"], "concept_id": main.get("concept_id")}
        found[code] = {"code": code} | details
    table = pa.Table.from_pylist([found[code] for code in sorted(found)], CODES)
    return table.to_pandas().astype({"concept_id": "Int64"})
