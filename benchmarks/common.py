"""What the benchmarks share: their inputs, a measured process, and a table."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pandas as pd

# Inputs are kept between runs. They are all simulated or public.
WORK = Path(os.environ.get("EHRBERT_BENCH_DIR", Path(__file__).parents[1] / "build" / "bench")).resolve()
EHRBERT = (sys.executable, "-m", "ehrbert")


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float  # the peak resident memory of the largest process
    output: str


def measure(*command: object, env: dict[str, str] | None = None) -> Cost:
    """Run a command to its end, start-up included."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=os.environ | (env or {}))
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        output.seek(0)
        cost = Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9, output.read())
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{cost.output}")
    return cost


def simulated(patients: int, seed: int = 0) -> Path:
    """An OMOP export. Another process makes it, since a child's peak memory starts from its parent's."""
    folder = WORK / f"simulated-{patients}-{seed}"
    if not (folder / "truth").exists():
        measure(*EHRBERT, "simulate", folder, "--patients", patients, "--seed", seed)
    return folder


def trained() -> Path:
    """A checkpoint of the default preset."""
    folder = WORK / "trained"
    if not (folder / "model").exists():
        measure(*EHRBERT, "train", simulated(4000, seed=1), "--out", folder, "--max-steps", 20)
    return folder / "model"


def public(name: str) -> Path:
    """A public data set, from the folder that the tests use too."""
    path = Path(os.environ.get("EHRBERT_TEST_DATA", "."), name)
    if not path.exists():
        print(f"Skipped: EHRBERT_TEST_DATA does not name a folder that holds {name}")
        sys.exit()
    return path


def print_table(title: str, rows: list[dict[str, object]]) -> None:
    table = pd.DataFrame(rows).map(
        lambda cell: f"{cell:,.{2 if cell < 10 else 1}f}" if isinstance(cell, float) else cell
    )
    lines = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    print(f"\n{title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)
