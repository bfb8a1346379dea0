"""Seconds for `predict`, `train` and `evaluate` beside those of release 0.2.0, with the same libraries.

    python benchmarks/released.py [COMMAND ...]

Each version forecasts with a model that it trained itself. It needs the git history.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import EHRBERT, WORK, measure, print_table, simulated, trained

RELEASE, ROOT = "5495ec3", Path(__file__).parents[1]
PEOPLE = {"predict": 100_000, "train": 500, "evaluate": 5_000}


def check_out() -> Path:
    """`python -m ehrbert` runs the release in this folder, which also holds its model."""
    folder = WORK / RELEASE
    if not (folder / "trained").exists():
        folder.mkdir(parents=True, exist_ok=True)
        measure("git", "archive", "--output", folder / "source.tar", RELEASE, cwd=ROOT)
        measure("tar", "-xf", "source.tar", cwd=folder)
        measure(*EHRBERT, "train", simulated(4000, seed=1), "--out", "trained", "--max-steps", 20, cwd=folder)
    return folder


def time_both(commands: list[str]) -> Iterator[dict[str, object]]:
    release = check_out()
    for command in commands:
        export, seconds = simulated(PEOPLE[command], seed=11), []
        for code, model in ((release, release / "trained" / "model"), (ROOT, trained())):
            arguments = (export, "--max-steps", 20) if command == "train" else (model, export)
            with tempfile.TemporaryDirectory(dir=WORK) as folder:
                seconds.append(measure(*EHRBERT, command, *arguments, "--out", Path(folder, "out"), cwd=code).seconds)
        before, now = seconds
        yield {"Command": command, "People": f"{PEOPLE[command]:,}", "0.2.0": before, "Now": now, "Ratio": before / now}


if __name__ == "__main__":
    print_table("Seconds", time_both(sys.argv[1:] or list(PEOPLE)))
