"""What a reader gives back. It maps its source to rows, and leaves cleaning and counting to `assemble`."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from ehrbert.errors import EHRBertError, InputError
from ehrbert.events.parsing import Columns
from ehrbert.events.rows import Rows, Term
from ehrbert.events.schema import no_hierarchy
from ehrbert.readers.files import Table


class Staging(Protocol):
    """All of a source's rows, gathered into groups of whole people."""

    terms: list[Term]
    people: pa.Array

    def map(self, work: Callable[[int, np.ndarray], Any]) -> list[Any]:
        """Call `work` with the number and records of each group, and return the results in order."""

    def close(self) -> None: ...


@dataclass
class Extract:
    """A reader may go on filling in the fields until its last batch is taken."""

    format: str
    batches: Iterable[Rows] = ()
    stage: Callable[[], Staging] | None = None  # for an engine that gathers the rows itself
    linked: bool = False  # people and visits have tables of their own, which other rows point to
    dated: bool = True
    name_terms: Callable[[list[Term]], list[Term]] = list  # completes the terms, once all are known
    code_details: dict[str, dict[str, Any]] = field(default_factory=dict)  # description, concept_id, parent_codes
    load_hierarchy: Callable[[], pd.DataFrame] = no_hierarchy
    close: Callable[[], None] | None = None  # ends a connection, after which the hierarchy cannot be loaded
    splits: Mapping[int, str] = field(default_factory=dict)
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)  # rows never handed over, by table and reason
    followup: Iterable[pd.DataFrame] = ()  # parts of a FOLLOWUP table, which are taken after the batches
    kept: Counter[str] = field(default_factory=Counter)  # rows that went into it, by table
    tables: list[str] = field(default_factory=list)  # listed in the audit in this order, even if empty
    notes: list[str] = field(default_factory=list)

    def scan(
        self, label: str, table: Table, columns: Collection[str], convert: Callable[[Columns], Rows]
    ) -> Iterator[Rows]:
        """Convert a table batch by batch, and count under `label` the rows that it skips."""
        with naming_file(table.name):
            yield from map(convert, table.batches(columns))
        self.count_skipped(label, table)

    def count_skipped(self, label: str, table: Table) -> None:
        self.skipped.update({(label, reason): rows for reason, rows in table.skipped.items()})


@contextmanager
def naming_file(name: object) -> Iterator[None]:
    """Put the file's name in front of a complaint about one of its columns."""
    try:
        yield
    except InputError as error:
        raise EHRBertError(f"{name}: {error}") from None
