"""`ehrbert prepare` on 13 million OMOP rows, against meds_etl on the same files and cores.

meds_etl pins older versions of `meds` and Polars, so it is installed in an environment of its own. It converts and
sorts; `prepare` also cleans, converts units and audits.
"""

import os
import shutil
import sys
from pathlib import Path

from common import EHRBERT, WORK, Cost, measure, print_table, simulated

PATIENTS = 85_000
PEER_PYTHON = "3.12"  # its C++ backend has no build for 3.15
ROUNDS = 3  # of the peer's best setting and the product in turn; the median counts
CORES = len(os.sched_getaffinity(0))
# Backend, shards and processes. With one process, Polars uses every core itself. One shard is far slower.
PEER_SETTINGS = [("polars", 8, 1), ("polars", 16, 1), ("polars", 8, CORES), ("cpp", 8, CORES)]
PEER_NEEDS = {  # columns that OMOP leaves optional
    "measurement": b",measurement_source_value,value_source_value,value_as_concept_id",
    "visit_occurrence": b",discharged_to_concept_id",
}


def install_peer() -> Path:
    program = WORK / "meds-etl" / "bin" / "meds_etl_omop"
    if not program.exists():
        uv = (sys.executable, "-m", "uv")
        measure(*uv, "venv", "--clear", "--python", PEER_PYTHON, program.parents[1])
        measure(*uv, "pip", "install", "--python", program.parents[1], "meds_etl[cpp]==0.3.11", "polars<2")
    return program


def export() -> Path:
    """The simulated export, with the columns in `PEER_NEEDS` added empty."""
    folder = WORK / "prepare-input"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        for table in simulated(PATIENTS).glob("*.csv"):
            added = PEER_NEEDS.get(table.stem, b"")
            with table.open("rb") as old, (partial / table.name).open("wb") as new:
                new.write(old.readline().replace(b"\n", added + b"\n"))
                while block := old.read(1 << 20):
                    new.write(block.replace(b"\n", b"," * added.count(b",") + b"\n"))
        partial.rename(folder)
    return folder


def afresh(*command: object) -> Cost:
    """Run a command whose last argument is the folder that it writes."""
    shutil.rmtree(str(command[-1]), ignore_errors=True)
    return measure(*command)


def main() -> None:
    source, peer, out = export(), install_peer(), WORK / "prepare-output"
    commands = {
        f"meds_etl, {backend}, {shards} shards, {processes} processes": (
            *(peer, "--backend", backend, "--num_shards", shards, "--num_proc", processes, source, out),
        )
        for backend, shards, processes in dict.fromkeys(PEER_SETTINGS)
    }
    rival = min(commands, key=lambda name: afresh(*commands[name]).seconds)
    pair = {rival: commands[rival], "ehrbert prepare": (*EHRBERT, "prepare", source, "--out", out)}
    rounds = [{name: afresh(*command) for name, command in pair.items()} for _ in range(ROUNDS)]
    costs = {name: sorted(found[name] for found in rounds)[ROUNDS // 2] for name in pair}
    best = costs[rival].seconds
    rows = sum(int(line.rpartition(",")[2]) for line in (out / "audit.csv").read_text().splitlines()[1:])
    shutil.rmtree(out)
    table = [
        {
            "Program": name,
            "Seconds": cost.seconds,
            "CPU seconds": cost.cpu_seconds,
            "GB": cost.gigabytes,
            "Times as fast as meds_etl's best": best / cost.seconds,
        }
        for name, cost in costs.items()
    ]
    print_table(f"{rows:,} OMOP rows in CSV files to MEDS, on {CORES} cores", table)


if __name__ == "__main__":
    main()
