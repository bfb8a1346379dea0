"""Write the export a chunk of people at a time, so that memory does not grow with the cohort."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from tqdm.auto import tqdm

from ehrbert.notebook import bar_options
from ehrbert.simulation.care import follow
from ehrbert.simulation.people import draw_people
from ehrbert.simulation.records import record_tables
from ehrbert.simulation.truth import EFFECTS_FILE, VALUES_FILE, effects_table, values_table
from ehrbert.simulation.vocabulary import cdm_source, vocabulary_tables

# Each chunk has its own random stream, so another size gives other people for the same seed.
CHUNK_PEOPLE = 5_000


def write_export(folder: Path, *, patients: int, seed: int) -> dict[str, int]:
    """Fill an empty folder, and return the number of rows in each file."""
    rows: Counter[str] = Counter()
    writers = {}
    with ExitStack() as stack:
        for file, table in _pieces(patients, seed):
            if file not in writers:
                path = folder / file
                path.parent.mkdir(exist_ok=True)
                writer = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
                writers[file] = stack.enter_context(writer(path, table.schema))
            writers[file].write_table(table)
            rows[file] += len(table)
    return dict(rows)


def _pieces(patients: int, seed: int) -> Iterator[tuple[str, pa.Table]]:
    before: Counter[str] = Counter()
    starts = range(0, patients, CHUNK_PEOPLE)
    for start in tqdm(starts, "Simulating", unit="chunk", leave=False, **bar_options()):
        rng = np.random.default_rng([seed, start])
        people = draw_people(rng, min(CHUNK_PEOPLE, patients - start))
        visits = follow(rng, people)
        tables = record_tables(rng, people, visits, before)
        for name, table in tables.items():
            before[name] += len(table)
            yield f"{name}.csv", table
        yield VALUES_FILE, values_table(tables["visit_occurrence"], visits.truth)
    yield EFFECTS_FILE, effects_table()
    for name, table in (vocabulary_tables() | {"cdm_source": cdm_source(seed)}).items():
        yield f"{name}.csv", table
