"""What `predict`, `risks` and `explain` share: a model run over a source, and its table written in parts."""

import logging
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from ehrbert.checkpoint import Model, load_checkpoint
from ehrbert.clinical.catalogue import Catalogue
from ehrbert.commands.mapped_table import MappedTable
from ehrbert.commands.reading import read_and_report
from ehrbert.errors import EHRBertError
from ehrbert.events.schema import SCHEMA
from ehrbert.features.unknown import log_unknown
from ehrbert.forecast.calibration import Calibration
from ehrbert.forecast.forecaster import Forecaster, PersonForecasts, horizons_of
from ehrbert.forecast.outlook import Outlook
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.output import staged_file
from ehrbert.prepared import Prepared
from ehrbert.readers import Source
from ehrbert.readers.index import IndexFile, open_index, read_index
from ehrbert.readers.index_times import IndexTimes
from ehrbert.readers.options import Options
from ehrbert.spreadsheet import column_names, csv_bytes, is_parquet, to_arrow
from ehrbert.timeline.arrays import chunks
from ehrbert.timeline.records import PART_SIZE, WINDOW_SIZE, Records
from ehrbert.timeline.threads import in_threads
from ehrbert.timeline.windows import parse_day

log = logging.getLogger("ehrbert")
ROWS_AT_ONCE = 110_000  # that are laid out and written
MOST_NOTES = 8  # that are counted on the screen


@dataclass
class Question:
    """The arguments that the three commands have in common, as `predict` describes them."""

    model: Model
    source: Source
    as_of: Any
    years: Any
    revision: str | None
    options: dict[str, Any]


@dataclass
class Layout:
    """A kind of table.

    Args:
        name: What its rows are called.
        make: Makes it.
        is_own: Whether a file with these columns is one.
        check: Refuses a model that cannot give it, before the source is read.
        rows: About how many it has for a person and a horizon.
        check_size: Refuses to hold so many people and horizons in memory, before they are forecast.
    """

    name: str
    make: Callable[[Outlook], pd.DataFrame]
    is_own: Callable[[list[str]], bool]
    check: Callable[[EHRBertProcessor], Any] = bool
    rows: int = 11
    check_size: Callable[[int], Any] = bool


@dataclass
class Predictions:
    """Forecasts for `people`, in their order. The table is far larger, and is made when asked for.

    With an index file, each of its rows is one of the `people`, with its number for a subject id.
    """

    forecaster: Forecaster
    computed: PersonForecasts
    people: pd.DataFrame
    layout: Layout

    def table(self, people: slice = slice(None)) -> pd.DataFrame:
        return self.layout.make(Outlook.of(self.forecaster, self.computed, self.people.iloc[people]))

    @property
    def people_at_once(self) -> int:
        return max(ROWS_AT_ONCE // self.layout.rows // len(self.forecaster.horizons), 1)

    def write(self, path: Path, keep: Callable[[pd.DataFrame], Any] = id) -> Counter[str]:
        """Returns the number of rows with each note. `keep` is given each part of the table."""
        notes, as_parquet, step = Counter[str](), is_parquet(path), self.people_at_once

        def lay_out(start: int) -> tuple[pd.DataFrame, Any]:
            table = self.table(slice(start, start + step))
            return table, to_arrow(table) if as_parquet else csv_bytes(table, header=start == 0)

        with pq.ParquetWriter(path, to_arrow(self.table(slice(1))).schema) if as_parquet else path.open("wb") as file:
            for table, content in in_threads(lay_out, range(0, len(self.people), step)):
                file.write(content)
                notes.update(table["note"].value_counts().to_dict())
                keep(table)
        return notes

    def write_and_keep(self, path: Path) -> tuple[Counter[str], pd.DataFrame]:
        """Also the table. A large one is mapped from a file without a name beside `path`, which goes when it does."""
        if len(self.people) <= self.people_at_once:
            return self.write(path), self.table()
        with tempfile.TemporaryFile(dir=path.parent) as file:
            mapped = MappedTable(file)
            return self.write(path, mapped.add), mapped.table()


def answer(
    question: Question, layout: Layout, out: str | os.PathLike[str] | None, *, overwrite: bool, keep: bool = True
) -> pd.DataFrame:
    """Forecast, and write any file `out` in parts. Without `keep`, the table that is returned is empty."""
    path = None if out is None else Path(out).expanduser()

    def is_earlier(file: Path) -> bool:
        return layout.is_own(column_names(file))

    with staged_file(path, overwrite=overwrite, is_earlier=is_earlier) if path else nullcontext() as staged:
        forecaster, data, index = open_inputs(question, staged and staged.parent, layout.check)
        if keep:
            layout.check_size(len(data.people if index is None else index.subject_id) * len(forecaster.horizons))
        found = Predictions(forecaster, *_forecast(forecaster, data, index), layout)
        if not staged:
            return found.table()
        notes, table = found.write_and_keep(staged) if keep else (found.write(staged), pd.DataFrame())
    log.info("Wrote %s rows of %s to %s, which holds personal data.", f"{notes.total():,}", layout.name, path)
    del notes[""]
    for note, count in notes.most_common(MOST_NOTES):
        log.info("%10s rows: %s", f"{count:,}", note)
    if others := sum(count for _, count in notes.most_common()[MOST_NOTES:]):
        log.info("%10s rows have other notes", f"{others:,}")
    return table


def open_inputs(
    question: Question, workdir: Path | None, check: Callable[[EHRBertProcessor], Any] = bool
) -> tuple[Forecaster, Prepared, IndexFile | None]:
    """The model, the source cleaned for it and any index file, once the model, the horizon and the date are checked."""
    as_of, options = question.as_of, question.options
    if "targets" in options:
        raise EHRBertError("--targets: a model forecasts the targets that it was trained on, and holds their catalogue")
    network, processor = load_checkpoint(question.model, revision=question.revision)
    years = horizons_of(question.years, processor)
    try:
        for horizon in years:
            Calibration.of(processor).covers(horizon)
    except EHRBertError as error:
        raise EHRBertError(f"{question.model}: {error}") from None
    check(processor)
    table = open_index(as_of, Options.checked(options)) if _names_a_table(as_of) else None
    reading = options | {"targets": Catalogue.from_dict(processor.catalogue)}
    data = read_and_report(question.source, workdir, reading, table.person_ids if table else None)
    if table is not None:  # each row's day takes the place of this empty one
        return Forecaster(network, processor, data.dated, np.empty(0), years), data, read_index(table, data)
    try:
        if as_of is not None:
            parse_day(as_of, dated=data.dated)
    except EHRBertError as error:
        raise EHRBertError(f"{data.name}: --as-of: {error}") from None
    return Forecaster(network, processor, data.dated, as_of, years), data, None


def _names_a_table(as_of: Any) -> bool:
    """Text that is no file, and has no suffix such as .csv, is meant as a date."""
    if isinstance(as_of, str):
        return Path(as_of).expanduser().exists() or bool(Path(as_of).suffix[1:2].isalpha())
    return isinstance(as_of, pd.DataFrame | os.PathLike)


def _forecast(forecaster: Forecaster, data: Prepared, index: IndexFile | None) -> tuple[PersonForecasts, pd.DataFrame]:
    def forecast_shard(number: int) -> list[tuple[PersonForecasts, dict[str, int]]]:
        events = data.shard(number, coded=True) if data.parts else SCHEMA.empty_table()
        records = Records.from_events(events, forecaster.processor.readings)
        if index is None:
            return [forecaster(records)]
        times = IndexTimes.of(index, records, [events])
        rows = np.flatnonzero((times.person >= 0) & ~np.isnan(times.time))
        sizes, found = np.diff(records.bounds)[times.person[rows]] + WINDOW_SIZE, []
        for some in chunks(sizes, PART_SIZE) if len(rows) else [slice(0)]:
            copies, windows = times[rows[some]].copies(records, forecaster.horizons[0])
            found.append(replace(forecaster, as_of=windows.cutoff)(replace(copies, subject_id=rows[some])))
        return found

    if forecaster.model.device.type != "cpu":
        forecaster.device_lock = threading.Lock()
    parts, unknown = [], Counter[str]()
    for computed, counts in chain.from_iterable(in_threads(forecast_shard, range(max(len(data.parts), 1)))):
        parts.append(computed)
        unknown.update(counts)
    log_unknown(unknown)
    if index is None:
        return PersonForecasts.join(parts), data.people.sort_values("subject_id")
    ids = data.people.set_index("subject_id")["person_id"].reindex(index.subject_id).reset_index(drop=True)
    people = pd.DataFrame(
        {"subject_id": ids.index, "person_id": ids.fillna(index.person_id.to_pandas()), "is_unknown": ids.isna()}
    )
    return PersonForecasts.join(parts), people
