"""A source read once, with its cohort: what training, comparison and evaluation all start from."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ehrbert.cohort.checks import Checks
from ehrbert.cohort.codes import CommonCodes
from ehrbert.cohort.design import Design, day_of
from ehrbert.cohort.followup import Followup
from ehrbert.cohort.keys import person_keys
from ehrbert.cohort.selection import Cohort, select_cohort
from ehrbert.cohort.split_date import split_by_date
from ehrbert.cohort.splits import HELD_OUT, TRAIN, TUNING, assign_splits, hash_to_unit
from ehrbert.errors import EHRBertError
from ehrbert.prepared import Prepared
from ehrbert.readers.index import IndexFile, read_index
from ehrbert.readers.index_entries import index_entries, index_groups
from ehrbert.readers.person_table import PersonTable
from ehrbert.timeline.records import DEMOGRAPHICS, Records
from ehrbert.timeline.windows import Windows

log = logging.getLogger("ehrbert")


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


@dataclass
class Study:
    data: Prepared
    cohort: Cohort
    person_ids: np.ndarray  # [people], in the order of the records
    split: np.ndarray
    index: IndexFile | None = None
    groups: pd.DataFrame = field(default_factory=pd.DataFrame)  # the index file's other columns, for eligible windows

    @property
    def has_own_split(self) -> bool:
        """Whether the user said who is held out: by a date, or in the index file."""
        return self.cohort.design.split_date is not None or (self.index is not None and HELD_OUT in self.index.split)

    @property
    def held_out_fold(self) -> np.ndarray:
        """Each person's fold where only the held-out people are scored: 0 for them, and -1 for the others."""
        return np.where(self.split == HELD_OUT, 0, -1)

    @cached_property
    def common_codes(self) -> CommonCodes:
        return CommonCodes.of(self.cohort.records, self.cohort.eligible)

    @cached_property
    def code_names(self) -> dict[str, str]:
        """The description of each code of the records, or else the code. No two are the same."""
        names = pd.Series({code: code for code, _, _ in self.cohort.records.items}, dtype=object)
        names.update(self.data.codes.set_index("code")["description"].astype(object).replace("", None))
        return names.mask(names.duplicated(keep=False), names + " (" + names.index + ")").to_dict()

    @cached_property
    def checks(self) -> Checks:
        return Checks.of(self.cohort)

    @cached_property
    def asked(self) -> Windows:
        """All that a model may be asked to forecast: the cohort's scored windows, and then those of the checks."""
        return self.cohort.windows + self.checks.windows

    @cached_property
    def asked_labels(self) -> np.ndarray:
        return np.concatenate([self.cohort.labels, self.checks.labels])

    def rows_of(self, people: np.ndarray) -> np.ndarray:
        """The marked people's, among the windows that are `asked`."""
        return np.flatnonzero(people[self.asked.person])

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
            [records.birth, records.stated],
            person,
            [records.day],
            item,
            [records.value, records.starts_visit],
            [self.cohort.eligible.person, self.cohort.eligible.cutoff, self.cohort.cutoff],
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


def open_study(data: Prepared, design: Design, subsample: int | None = None, table: PersonTable | None = None) -> Study:
    """`subsample` keeps that many people, chosen by a hash of their ids. An index `table` keeps only its own."""
    index = None if table is None else read_index(table, data)
    people, records = load_records(data, design.readings, subsample, index)
    person_ids, split = ids_and_splits(people, records)
    entries, everyone, followup, held_out = None, len(people), Followup.of(records, data.followup), None
    if index is not None:
        entries, order = index_entries(index, data, people, records)
        everyone = len(np.unique(index.subject_id))
    if design.split_date is not None:
        day = day_of("--split-date", design.split_date, dated=data.dated)
        is_given = (people["split"] != assign_splits(people["person_id"])).any() or (index and index.has_split)
        split = split if is_given else split_by_date(records, design, entries, person_ids, split)
        held_out = split == HELD_OUT
        records = records.until(day, ~held_out)
    cohort = select_cohort(
        records,
        data.catalogue.to_dict()["targets"],
        design,
        everyone=everyone,
        dated=data.dated,
        name=index.name if index else data.name,
        entries=entries,
        held_out=held_out,
        followup=followup,
    )
    if records.set_aside:
        message = "Readings of inpatient and emergency visits, left out: %s. To use them, say --readings all."
        log.info(message, f"{records.set_aside:,}")
    for step in cohort.flow.itertuples():
        log.info("%10s people %s", f"{step.people:,}", step.step)
    if held_out is not None and not held_out[cohort.windows.person].any():
        raise EHRBertError(
            "--split-date: nobody who is held out has a cut-off from then on, and a label; try an earlier one"
        )
    if held_out is not None and held_out[cohort.windows.person].all():
        raise EHRBertError("--split-date: no label window ends by then, so nothing can be fitted; try a later one")
    groups = index_groups(index, order[cohort.entry]) if index else pd.DataFrame()
    return Study(data, cohort, person_ids, split, index, groups)


def load_records(
    data: Prepared, readings: str, subsample: int | None = None, index: IndexFile | None = None
) -> tuple[pd.DataFrame, Records]:
    """The source's people, and the records of those who have any.

    An `index` keeps its own people, and gives them any splits that it has. `subsample` keeps that many of them.
    """
    people, shards = data.people, data.shards(coded=True)
    if index is not None:
        people = people[people["subject_id"].isin(index.subject_id)]
        if index.has_split:
            people = people.assign(
                split=people["subject_id"].map(pd.Series(index.split).groupby(index.subject_id).first())
            )
    if subsample is not None:
        if subsample < 1:
            raise EHRBertError("a subsample needs at least one person")
        people = people.iloc[np.argsort(hash_to_unit(people["person_id"], "subsample"))[:subsample]]
    if len(people) < len(data.people):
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
