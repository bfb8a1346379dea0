"""Forecasts for everyone in a source."""

import logging
import os
import threading
from collections import Counter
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
from ehrbert.commands.reading import read_and_report
from ehrbert.errors import EHRBertError
from ehrbert.events.schema import SCHEMA
from ehrbert.features.unknown import log_unknown
from ehrbert.forecast.calibration import Calibration
from ehrbert.forecast.table import Forecaster, PersonForecasts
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
PEOPLE_AT_ONCE = 10_000  # whose rows are laid out and written
COLUMNS = ("person_id", "as_of", "age", "target", "years", "forecast", "lower", "upper", "unit", "note")


def predict(
    model: Model,
    source: Source,
    out: str | os.PathLike[str] | None = None,
    *,
    as_of: Any = None,
    years: float | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Forecasts, in one row for each person and target.

    Args:
        model, revision: A checkpoint's folder or Hub id, and its branch, tag or commit there.
        source: An export's path or database URL, a prepared folder, a DataFrame, or a dict of OMOP tables.
        out, overwrite: A file to write them to, as CSV or Parquet by its suffix, and whether to replace earlier ones.
        as_of: The last date that is read; by default each person's last event. An index file, as a path or a
            DataFrame, gives forecasts for each of its rows, in its order.
        years: How far ahead; by default the model's gap.
        options: Those for reading a source.
    """
    found = forecast_source(
        model, source, out, as_of=as_of, years=years, revision=revision, overwrite=overwrite, **options
    )
    return found.table()


@dataclass
class Predictions:
    """Forecasts for `people`, in their order. The table is far larger, and is made when asked for.

    With an index file, each of its rows is one of the `people`, with its number for a subject id.
    """

    forecaster: Forecaster
    computed: PersonForecasts
    people: pd.DataFrame

    def table(self, people: slice = slice(None)) -> pd.DataFrame:
        rows = self.people.iloc[people]
        table = self.forecaster.table(self.computed, rows)
        if "is_unknown" in rows:
            table.loc[rows["is_unknown"].to_numpy().repeat(len(table) // len(rows)), "note"] = "not in the source"
        return table

    def write(self, path: Path) -> tuple[int, Counter[str]]:
        """Returns the number of forecasts, and of the rows with each note."""
        forecasts, notes, as_parquet = 0, Counter[str](), is_parquet(path)

        def lay_out(start: int) -> tuple[pd.DataFrame, Any]:
            table = self.table(slice(start, start + PEOPLE_AT_ONCE))
            return table, to_arrow(table) if as_parquet else csv_bytes(table, header=start == 0)

        with pq.ParquetWriter(path, to_arrow(self.table(slice(1))).schema) if as_parquet else path.open("wb") as file:
            for table, content in in_threads(lay_out, range(0, len(self.people), PEOPLE_AT_ONCE)):
                file.write(content)
                forecasts += table["forecast"].count()
                notes.update(table["note"].value_counts().to_dict())
        del notes[""]
        return forecasts, notes


def _holds_forecasts(path: Path) -> bool:
    """Whether a file has the columns that `predict` writes, and no others."""
    return tuple(name for name in column_names(path) if not name.startswith(("p_ge_", "p_lt_"))) == COLUMNS


def forecast_source(
    model: Model,
    source: Source,
    out: str | os.PathLike[str] | None,
    *,
    as_of: Any,
    years: float | None,
    revision: str | None,
    overwrite: bool,
    **options: Any,
) -> Predictions:
    """`predict`, short of holding the whole table."""
    path = None if out is None else Path(out).expanduser()
    with staged_file(path, overwrite=overwrite, is_earlier=_holds_forecasts) if path else nullcontext() as staged:
        found = _forecast(*open_inputs(model, source, staged and staged.parent, as_of, years, revision, options))
        if not staged:
            return found
        forecasts, notes = found.write(staged)
    log.info("Wrote %s forecasts to %s, which holds personal data.", f"{forecasts:,}", path)
    for note, count in notes.most_common():
        log.info("%10s rows: %s", f"{count:,}", note)
    return found


def open_inputs(
    model: Model,
    source: Source,
    workdir: Path | None,
    as_of: Any,
    years: float | None,
    revision: str | None,
    options: dict[str, Any],
) -> tuple[Forecaster, Prepared, IndexFile | None]:
    """The model, the source cleaned for it and any index file, once the horizon and the date are checked."""
    if "targets" in options:
        raise EHRBertError("--targets: a model forecasts the targets that it was trained on, and holds their catalogue")
    network, processor = load_checkpoint(model, revision=revision)
    try:
        Calibration.of(processor).covers(processor.windows["gap_years"] if years is None else years)
    except EHRBertError as error:
        raise EHRBertError(f"{model}: {error}") from None
    table = open_index(as_of, Options.checked(options)) if _names_a_table(as_of) else None
    reading = options | {"targets": Catalogue.from_dict(processor.catalogue)}
    data = read_and_report(source, workdir, reading, table.person_ids if table else None)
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


def _forecast(forecaster: Forecaster, data: Prepared, index: IndexFile | None) -> Predictions:
    def forecast_shard(number: int) -> list[tuple[PersonForecasts, dict[str, int]]]:
        events = data.shard(number, coded=True) if data.parts else SCHEMA.empty_table()
        records = Records.from_events(events, forecaster.processor.readings)
        if index is None:
            return [forecaster.forecast_people(records)]
        times = IndexTimes.of(index, records, [events])
        rows = np.flatnonzero((times.person >= 0) & ~np.isnan(times.time))
        sizes, found = np.diff(records.bounds)[times.person[rows]] + WINDOW_SIZE, []
        for some in chunks(sizes, PART_SIZE) if len(rows) else [slice(0)]:
            copies, windows = times[rows[some]].copies(records, forecaster.ahead)
            found.append(
                replace(forecaster, as_of=windows.cutoff).forecast_people(replace(copies, subject_id=rows[some]))
            )
        return found

    if forecaster.model.device.type != "cpu":
        forecaster.device_lock = threading.Lock()
    parts, unknown = [], Counter[str]()
    for computed, counts in chain.from_iterable(in_threads(forecast_shard, range(max(len(data.parts), 1)))):
        parts.append(computed)
        unknown.update(counts)
    log_unknown(unknown)
    if index is None:
        return Predictions(forecaster, PersonForecasts.join(parts), data.people.sort_values("subject_id"))
    ids = data.people.set_index("subject_id")["person_id"].reindex(index.subject_id).reset_index(drop=True)
    people = pd.DataFrame(
        {"subject_id": ids.index, "person_id": ids.fillna(index.person_id.to_pandas()), "is_unknown": ids.isna()}
    )
    return Predictions(forecaster, PersonForecasts.join(parts), people)
