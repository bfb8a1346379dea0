"""A source read once, with its cohort: what training, comparison and evaluation all start from."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ehrbert.cohort.design import Design
from ehrbert.cohort.keys import person_keys
from ehrbert.cohort.selection import Cohort, select_cohort
from ehrbert.cohort.splits import HELD_OUT, TRAIN, TUNING, assign_splits, hash_to_unit
from ehrbert.errors import EHRBertError
from ehrbert.prepared import Prepared
from ehrbert.timeline.records import DEMOGRAPHICS, Records

log = logging.getLogger("ehrbert")


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


@dataclass
class Study:
    data: Prepared
    cohort: Cohort
    person_ids: np.ndarray  # [people], in the order of the records
    split: np.ndarray

    @cached_property
    def audit(self) -> pd.DataFrame:
        """The source's, and the readings that the design leaves out of those that were kept."""
        if not (count := self.cohort.records.set_aside):
            return self.data.audit
        row = {"table": "kept readings", "outcome": "dropped: of an inpatient or emergency visit", "rows": count}
        return pd.concat([self.data.audit, pd.DataFrame([row])], ignore_index=True)

    @cached_property
    def concept_ids(self) -> dict[str, int]:
        """The OMOP concept id of each code that has one."""
        known = pd.concat([table[["code", "concept_id"]] for table in (self.data.codes, self.data.hierarchy)]).dropna()
        return dict(zip(known["code"].tolist(), known["concept_id"].tolist(), strict=True))

    @cached_property
    def person_keys(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return person_keys(self.cohort, dated=self.data.dated)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the data or the design, so that work kept from another study is never taken for this one's."""
        records, digest = self.cohort.records, hashlib.sha256()
        starts = accumulate(map(len, records.split()), initial=0)
        person = (part.person + np.int32(start) for part, start in zip(records.split(), starts, strict=False))
        item = (part.item.astype(np.int32) for part in records.split())
        for array in chain(
            [records.birth, records.stated], person, [records.day], item, [records.value, records.starts_visit]
        ):
            digest.update(array.data)
        people = pd.DataFrame({name: getattr(records, name) for name in DEMOGRAPHICS}).assign(
            id=self.person_ids, split=self.split
        )
        for table in (people, self.data.hierarchy):
            digest.update(str(pd.util.hash_pandas_object(table, index=False).sum()).encode())
        return fingerprint(
            [digest.hexdigest(), records.items, asdict(self.cohort.design), self.data.catalogue.to_dict()]
        )


def open_study(data: Prepared, design: Design, subsample: int | None = None) -> Study:
    """`subsample` keeps that many people of the source, chosen by a hash of their ids."""
    people, records = load_records(data, design.readings, subsample)
    targets = data.catalogue.to_dict()["targets"]
    cohort = select_cohort(records, targets, design, everyone=len(people), dated=data.dated, name=data.name)
    if records.set_aside:
        message = "Readings of inpatient and emergency visits, left out: %s. To use them, say --readings all."
        log.info(message, f"{records.set_aside:,}")
    for step in cohort.flow.itertuples():
        log.info("%10s people %s", f"{step.people:,}", step.step)
    return Study(data, cohort, *ids_and_splits(people, records))


def load_records(data: Prepared, readings: str, subsample: int | None = None) -> tuple[pd.DataFrame, Records]:
    """The source's people, or a `subsample` of them, and the records of those who have any."""
    people, shards = data.people, data.shards(coded=True)
    if subsample is not None:
        if subsample < 1:
            raise EHRBertError("a subsample needs at least one person")
        people = people.iloc[np.argsort(hash_to_unit(people["person_id"], "subsample"))[:subsample]]
        shards = (shard.filter(np.isin(shard["subject_id"].to_numpy(), people["subject_id"])) for shard in shards)
    records = Records.from_shards(shards, readings)
    pa.default_memory_pool().release_unused()  # reading is over, and NumPy cannot use what Arrow keeps
    return people, records


def ids_and_splits(people: pd.DataFrame, records: Records) -> tuple[np.ndarray, np.ndarray]:
    """Each person's id and split, in the order of the records."""
    people = people.set_index("subject_id").reindex(records.subject_id)
    person_ids = people["person_id"].to_numpy(object)
    split = np.asarray(people["split"].astype("category"), dtype=object)  # one string for each split, not each person
    # A data set's own splits may lack a tuning or a held-out part.
    for missing in (HELD_OUT, TUNING):
        if missing not in split:
            split = np.where((split == TRAIN) & (assign_splits(person_ids) == missing), missing, split)
    return person_ids, split
