"""From any source and an index file to a `datasets.Dataset` of model inputs."""

import atexit
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from datasets import Dataset

from ehrbert.clinical.catalogue import Catalogue
from ehrbert.cohort.design import choose_design, is_named
from ehrbert.cohort.labels import Labels
from ehrbert.cohort.splits import HELD_OUT
from ehrbert.errors import EHRBertError
from ehrbert.events.parsing import SECONDS_A_DAY
from ehrbert.features.unknown import log_unknown
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.output import scratch_folder
from ehrbert.readers import Source, local_path, read
from ehrbert.readers.index import IndexFile, open_index, read_index, with_labels
from ehrbert.readers.options import Options
from ehrbert.readers.person_table import TableSource
from ehrbert.study import ids_and_splits, load_records
from ehrbert.timeline.arrays import chunks
from ehrbert.timeline.records import PART_SIZE, WINDOW_SIZE, Records
from ehrbert.timeline.windows import YEAR
from ehrbert.training.index_rows import IndexRows, rows_of_design, rows_of_index
from ehrbert.training.window_data import WindowData, arrow_dataset, as_lists

log = logging.getLogger("ehrbert")
MOST_BYTES_IN_MEMORY = 64 << 20
BYTES_A_TOKEN = 20


def build_dataset(
    processor: EHRBertProcessor,
    source: Source,
    labels: TableSource | None = None,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    label_kind: str | None = None,
    cohort: TableSource = "all",
    **options: Any,
) -> Dataset:
    """The inputs of an EHRBert model, without padding, for `EHRBertCollator` and any `Trainer`.

    Args:
        processor: A checkpoint's, which knows the vocabulary and the scales.
        source: Any supported export, a prepared folder or a DataFrame.
        labels: An index file, which gives a row for each of its own, in its order. Without one, each person has a
            row, at the cut-off of `ehrbert train`; or at their last event, if their record is too short for that.
        cache_dir: A folder for the data set's Arrow file, which stays there. By default a small data set is held in
            memory, and a large one of files lies in a hidden folder beside them until Python exits.
        label_kind: "classes" or "number", where the index file's labels could be either.
        cohort: "all", "paper" or an index file. Beside `labels`, a file keeps its own people and gives any splits.
        options: The options for cohort and windows, and those for reading a source, as in `train`.

    Returns:
        Rows with the inputs, their `length`, `person_id`, `subject_id`, `prediction_time`, `index_age`, `split`, the
        index file's other columns, and `labels`. Those are the file's label if it has one. If not, they are the
        forecaster's: [targets] on the model's scale, NaN where there is no reading.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if given.pop("readings", processor.readings) != processor.readings or "targets" in given:
        raise EHRBertError("the targets and the rule for readings are the processor's, and cannot be changed here")
    design, reading = choose_design(cohort, processor.windows | given | {"readings": processor.readings})
    if design.split_date is not None:
        raise EHRBertError(
            "split_date is for training a forecaster; for a data set, give the index file a column split"
        )
    subsample, folder = reading.pop("subsample", None), None if cache_dir is None else Path(cache_dir).expanduser()
    files = (labels, None if is_named(cohort) else cohort)
    tables = [open_index(file, Options.checked(reading)) for file in files if file is not None]
    design = replace(design, has_index_file=bool(tables))
    with scratch_folder(folder) if folder else nullcontext() as workdir:
        targets = Catalogue.from_dict(processor.catalogue)
        data = read(source, workdir, tables[0].person_ids if tables else None, **reading, targets=targets)
        if not data.parts:
            raise EHRBertError(f"{data.name}: holds no events")
        indexes = [read_index(table, data) for table in tables]
        index, within = next(iter(indexes), None), next(iter(indexes[1:]), None)
        if labels is not None:
            index = with_labels(indexes[0], tables[0], label_kind)
        people, records = load_records(data, processor.readings, subsample, within)
        labeller = Labels(records, [entry["code"] for entry in processor.target_entries], design.window_years)
        if index is None:
            rows = rows_of_design(data, records, labeller, design)
        else:
            rows = rows_of_index(data, records, index, design, within)
        log_unknown(processor.unknown.count(records, rows.windows))

        batches = _inputs(processor, records, rows, _other_columns(processor, people, records, labeller, rows, index))
        if folder is None and _size(processor, records, rows) > MOST_BYTES_IN_MEMORY:
            folder = _folder_beside(source)
        path = folder and Path(tempfile.mkdtemp(prefix="ehrbert-dataset-", dir=folder), "inputs.arrow")
        return arrow_dataset(batches, index.classes if index else None, path)


def _other_columns(
    processor: EHRBertProcessor,
    people: pd.DataFrame,
    records: Records,
    labeller: Labels,
    rows: IndexRows,
    index: IndexFile | None,
) -> dict[str, pa.Array]:
    person, (person_ids, splits) = rows.windows.person, ids_and_splits(people, records)
    if index is None or index.label is None:
        labels = as_lists(processor.scale(labeller(rows.windows)))
    else:
        labels = pa.array(index.label[rows.source_row].astype(np.int64 if index.classes else np.float32))
    split = splits[person]
    if index is not None and index.has_split:
        is_seen, split = split != HELD_OUT, index.split[rows.source_row]
        if seen := len(np.unique(person[is_seen & (split == HELD_OUT)])):
            message = "%s holds out %s people whom `ehrbert train` does not. A model of this source has seen them."
            log.warning(message, index.name, f"{seen:,}")
    columns = {name: column.take(rows.source_row) for name, column in (index.groups if index else {}).items()} | {
        "labels": labels,
        "person_id": pa.array(person_ids[person], pa.string()),
        "subject_id": pa.array(records.subject_id[person]),
        "prediction_time": pa.array(rows.times.time.astype(np.int64).astype("datetime64[s]")),
        "index_age": pa.array(((rows.times.time / SECONDS_A_DAY - records.birth[person]) / YEAR).round(4)),
        "split": pa.array(split, pa.string()),
    }
    # Times are text, since `with_format("torch")` fails on any column of them.
    return {name: one.cast(pa.string()) if pa.types.is_temporal(one.type) else one for name, one in columns.items()}


def _inputs(
    processor: EHRBertProcessor, records: Records, rows: IndexRows, others: dict[str, pa.Array]
) -> Iterator[pa.RecordBatch]:
    """Each row is encoded from a copy of its person's record that ends at its cut-off, which may lie within a day."""
    done = 0
    for some in chunks(np.diff(records.bounds)[rows.windows.person] + WINDOW_SIZE, PART_SIZE):
        copies, windows = rows.times[some].copies(records, rows.windows.years[0])
        encoded = processor.encode_readings(copies, windows, processor.concepts.read(copies))
        for batch in WindowData(encoded, windows.person).arrow_batches():
            inputs = dict(zip(batch.schema.names, batch.columns, strict=True))
            # An index file's own column of an input's name, such as `length`, gets a name of its own.
            rest = {f"index_{name}" if name in inputs else name: column for name, column in others.items()}
            yield pa.record_batch(inputs | {name: column.slice(done, len(batch)) for name, column in rest.items()})
            done += len(batch)


def _size(processor: EHRBertProcessor, records: Records, rows: IndexRows) -> int:
    """About how many bytes the data set will take."""
    tokens = np.diff(records.bounds)[rows.windows.person].clip(max=processor.max_tokens).sum()
    summaries = 0 if processor.summaries is None else len(processor.summary_columns)
    return int(BYTES_A_TOKEN * tokens + 4 * summaries * len(rows.windows))


def _folder_beside(source: Source) -> Path | None:
    """Patient data stays where the user put it. None where the source is no file or folder, or cannot be written to."""
    if (path := local_path(source)) is None or not os.access(parent := path if path.is_dir() else path.parent, os.W_OK):
        log.warning("This data set is large, and is held in memory. To keep it on a disk, give `cache_dir`.")
        return None
    folder, owner = Path(tempfile.mkdtemp(prefix=".ehrbert-dataset-", dir=parent)).absolute(), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not in a worker that was forked
            shutil.rmtree(folder, ignore_errors=True)

    return folder
