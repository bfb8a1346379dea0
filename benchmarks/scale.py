"""Time and peak memory of each command, from the OMOP export, as the number of people grows.

`scale.py 1000000` takes over an hour, 9 GB of disk for the export, and about as much more while a command runs.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import EHRBERT, WORK, measure, print_table, simulated, trained

STEPS = 20


def run_commands(people: int, out: Path, *, with_paper: bool) -> Iterator[dict[str, object]]:
    export, model = simulated(people), out / "train"
    training = (export, "--max-steps", STEPS)
    commands = {
        "prepare": ("prepare", export),
        "train": ("train", *training),
        "predict": ("predict", model, export),
        "risks": ("risks", model, export),
        "evaluate": ("evaluate", trained(), export),  # another site's, so that everyone is scored
        "compare": ("compare", *training, "--folds", 2, "--models", "last_value,ridge,trees,mixed,ehrbert"),
    }
    if with_paper:
        commands["train, paper"] = ("train", *training, "--preset", "paper")
    for name, command in commands.items():
        cost = measure(*EHRBERT, *command, "--out", out / name)
        yield {"Command": name, "Seconds": cost.seconds, "Peak GB": cost.gigabytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[10_000, 100_000], metavar="PEOPLE")
    parser.add_argument("--paper", action="store_true", help="train that preset too; it is slow without a GPU")
    given = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    for people in given.sizes:
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            rows = run_commands(people, Path(folder), with_paper=given.paper)
            print_table(f"{people:,} simulated people, with training cut to {STEPS} steps", rows)


if __name__ == "__main__":
    main()
