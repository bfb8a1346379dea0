"""`predict` beside the work that it cannot avoid and beside `risks`, and the time that one person takes."""

import logging
import tempfile
import time
import timeit
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from common import EHRBERT, WORK, measure, print_table, simulated, trained

PEOPLE = 100_000
SINGLE_PEOPLE = 20


def forward_seconds(checkpoint: Path, prepared: Path) -> float:
    """The network alone, over everyone: encoding and the cutting of batches are not counted."""
    from ehrbert.checkpoint import load_checkpoint
    from ehrbert.forecast.inference import run_model
    from ehrbert.prepared import Prepared
    from ehrbert.timeline.records import Records

    model, processor = load_checkpoint(checkpoint)
    records = Records.from_shards(Prepared.open(prepared).shards(coded=True), processor.readings)
    encoded = processor.encode(records, records.windows_as_of(None, processor.windows["gap_years"], dated=True))
    rows, cut, batches = np.arange(len(encoded)), encoded.batch, {}
    encoded.batch = lambda some: batches.get(some[0]) or batches.setdefault(some[0], cut(some))
    run_model(model, encoded, rows)  # cuts the batches, and warms up
    start = time.perf_counter()
    run_model(model, encoded, rows)
    return time.perf_counter() - start


def one_person(checkpoint: Path, prepared: Path) -> list[dict[str, object]]:
    from transformers import pipeline

    import ehrbert
    from ehrbert.prepared import Prepared

    logging.getLogger("ehrbert").setLevel(logging.ERROR)  # each call would count what it left out
    events = Prepared.open(prepared).shard(0).slice(0, 100_000).to_pandas()
    people = [table for _, table in events.groupby("subject_id")][:SINGLE_PEOPLE]
    calls = {
        "Pipeline, model loaded": pipeline("ehr-forecast", model=str(checkpoint), device="cpu"),
        "`ehrbert.predict`, which loads the model": lambda table: ehrbert.predict(checkpoint, table),
    }

    def milliseconds(name: str, table: pd.DataFrame) -> float:
        return 1000 * median(timeit.repeat(lambda: calls[name](table), number=1, repeat=3))

    times = {name: [milliseconds(name, table) for table in people] for name in calls}
    return [{"Call": name, "Median, ms": median(found), "Slowest, ms": max(found)} for name, found in times.items()]


def main() -> None:
    export, checkpoint = simulated(PEOPLE), trained()
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        prepared, out = Path(folder, "prepared"), Path(folder, "forecasts.csv")
        prepare = measure(*EHRBERT, "prepare", export, "--out", prepared).seconds
        predict = measure(*EHRBERT, "predict", checkpoint, export, "--out", out).seconds
        risks = measure(*EHRBERT, "risks", checkpoint, export, "--out", Path(folder, "risks.csv")).seconds
        print_table("Seconds", [{"`predict`": predict, "`risks`": risks, "Ratio": risks / predict}])
        forward = forward_seconds(checkpoint, prepared)
        row = {"`prepare`": prepare, "Forward passes": forward, "`predict`": predict}
        print_table(
            f"Seconds from files to forecasts, {PEOPLE:,} people", [row | {"Ratio": predict / (prepare + forward)}]
        )
        print_table(f"One person from a DataFrame, over {SINGLE_PEOPLE} people", one_person(checkpoint, prepared))


if __name__ == "__main__":
    main()
