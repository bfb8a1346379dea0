"""Seconds for each command, its Python function, the pipeline and an example script, on a small and a large export.

Training is cut to a few steps, which `model.py` times. A command's seconds include its start-up; a function's do not.
`push` is left out, since its time is the network's.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from common import EHRBERT, WORK, measure, print_table, simulated, trained
from transformers import pipeline

import ehrbert
from ehrbert.readers import read

SIZES, SEED, STEPS = (500, 5_000), 11, 20


def seconds(function: Callable, *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def time_all(people: int, folder: Path) -> Iterator[tuple[str, float | str, float | str]]:
    export, model = simulated(people, SEED), trained()
    calls = {
        "simulate": ((), {"patients": people}),
        "prepare": ((export,), {}),
        "train": ((export,), {"max_steps": STEPS}),
        "predict": ((model, export), {}),
        "risks": ((model, export), {}),
        "compare": ((export,), {"folds": 2, "models": "last_value,ridge,ehrbert", "max_steps": STEPS}),
        "evaluate": ((model, export), {}),
        "explain": ((model, export), {"person": 7}),
    }
    for name, (arguments, options) in calls.items():
        first, second = (folder / f"{side}-{name}{'.html' * (name == 'explain')}" for side in "ab")
        flags = [word for option, value in options.items() for word in (f"--{option.replace('_', '-')}", value)]
        command = measure(*EHRBERT, name, *arguments, *flags, *["--out"] * (name != "simulate"), first)
        yield name, command.seconds, seconds(getattr(ehrbert, name), *arguments, out=second, **options)
    yield "the pipeline", "", seconds(pipeline("ehr-forecast", model=str(model)), read(export).events())
    script = Path(__file__).parents[1] / "examples" / "run_mlm.py"
    options = ("--data", export, "--max_steps", STEPS, "--output_dir", folder / "mlm")
    yield script.name, measure(sys.executable, script, *options).seconds, ""


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    for people in SIZES:
        with tempfile.TemporaryDirectory(dir=WORK) as scratch:
            found = time_all(people, Path(scratch))
            rows = (dict(zip(("Interface", "Command", "Function"), row, strict=True)) for row in found)
            print_table(f"Seconds for {people:,} people", rows)
