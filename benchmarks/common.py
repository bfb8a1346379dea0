"""What the benchmarks share: their inputs, a measured process, and a table."""

import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# Inputs are kept between runs. They are all simulated or public.
WORK = Path(os.environ.get("EHRBERT_BENCH_DIR", Path(__file__).parents[1] / "build" / "bench")).resolve()
EHRBERT = (sys.executable, "-m", "ehrbert")


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float  # the peak resident memory of the largest process
    output: str


def measure(*command: object, env: dict[str, str] | None = None, cwd: Path | None = None) -> Cost:
    """Run a command to its end, start-up included."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        words, env = list(map(str, command)), os.environ | (env or {})
        process = subprocess.Popen(words, stdout=output, stderr=output, env=env, cwd=cwd)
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


def processor() -> str:
    """The CPU's name, since ratios differ from one to another."""
    about = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = next(iter(re.findall(r"model name\s*: (.*)", about)), platform.processor())
    return f"{name}, {os.cpu_count()} cores{', with bf16 instructions' * ('avx512_bf16' in about)}"


def print_table(title: str, rows: Iterable[dict[str, object]]) -> None:
    """A Markdown table. Each of `rows` is printed as soon as it is there."""
    print(f"\n{title} ({processor()})\n", flush=True)
    for number, row in enumerate(rows):
        cells = [f"{cell:,.{2 if cell < 10 else 1}f}" if isinstance(cell, float) else cell for cell in row.values()]
        for line in [cells] if number else [row, ["---"] * len(row), cells]:
            print("| " + " | ".join(map(str, line)) + " |", flush=True)
