"""Forecasts for everyone in a source."""

import logging
import os
import threading
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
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
from ehrbert.spreadsheet import column_names, csv_bytes, is_parquet
from ehrbert.timeline.records import Records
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
        as_of: The last date that is read; by default each person's last event.
        years: How far ahead; by default the model's gap.
        options: Those for reading a source.
    """
    found = forecast_source(
        model, source, out, as_of=as_of, years=years, revision=revision, overwrite=overwrite, **options
    )
    return found.table()


@dataclass
class Predictions:
    """Everyone's forecasts, in the order of their subject ids. The table is far larger, and is made when asked for."""

    forecaster: Forecaster
    computed: PersonForecasts
    people: pd.DataFrame

    def table(self, people: slice = slice(None)) -> pd.DataFrame:
        return self.forecaster.table(self.computed, self.people.iloc[people])

    def write(self, path: Path) -> tuple[int, Counter[str]]:
        """Returns the number of forecasts, and of the rows with each note."""
        forecasts, notes, as_parquet = 0, Counter[str](), is_parquet(path)

        def lay_out(start: int) -> tuple[pd.DataFrame, Any]:
            table = self.table(slice(start, start + PEOPLE_AT_ONCE))
            return table, _to_arrow(table) if as_parquet else csv_bytes(table, header=start == 0)

        with pq.ParquetWriter(path, _to_arrow(self.table(slice(1))).schema) if as_parquet else path.open("wb") as file:
            for table, content in in_threads(lay_out, range(0, len(self.people), PEOPLE_AT_ONCE)):
                file.write(content)
                forecasts += table["forecast"].count()
                notes.update(table["note"].value_counts().to_dict())
        del notes[""]
        return forecasts, notes


def _holds_forecasts(path: Path) -> bool:
    """Whether a file has the columns that `predict` writes, and no others."""
    return tuple(name for name in column_names(path) if not name.startswith(("p_ge_", "p_lt_"))) == COLUMNS


def _to_arrow(table: pd.DataFrame) -> pa.Table:
    return pa.Table.from_pandas(table, preserve_index=False, nthreads=1)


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
) -> tuple[Forecaster, Prepared]:
    """The model and the source cleaned for it, once the horizon and the date are checked."""
    if "targets" in options:
        raise EHRBertError("--targets: a model forecasts the targets that it was trained on, and holds their catalogue")
    network, processor = load_checkpoint(model, revision=revision)
    try:
        Calibration.of(processor).covers(processor.windows["gap_years"] if years is None else years)
    except EHRBertError as error:
        raise EHRBertError(f"{model}: {error}") from None
    data = read_and_report(source, workdir, options | {"targets": Catalogue.from_dict(processor.catalogue)})
    try:
        if as_of is not None:
            parse_day(as_of, dated=data.dated)
    except EHRBertError as error:
        raise EHRBertError(f"{data.name}: --as-of: {error}") from None
    return Forecaster(network, processor, data.dated, as_of, years), data


def _forecast(forecaster: Forecaster, data: Prepared) -> Predictions:
    def forecast_shard(number: int) -> tuple[PersonForecasts, dict[str, int]]:
        events = data.shard(number, coded=True) if data.parts else SCHEMA.empty_table()
        return forecaster.forecast_people(Records.from_events(events, forecaster.processor.readings))

    if forecaster.model.device.type != "cpu":
        forecaster.device_lock = threading.Lock()
    parts, unknown = [], Counter[str]()
    for computed, counts in in_threads(forecast_shard, range(max(len(data.parts), 1))):
        parts.append(computed)
        unknown.update(counts)
    log_unknown(unknown)
    return Predictions(forecaster, PersonForecasts.join(parts), data.people.sort_values("subject_id"))
