"""Every command but `push`, in one real process with no network and a home of its own."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from ehrbert import COMMANDS
from tests.readers.samples import omop_tables
from tests.records import cohort_table

PERSON = "MRN-0-7"
LINES = [
    "simulate omop --patients 30",
    "prepare omop --out prepared",
    "prepare fhir --out prepared-fhir",
    "prepare omop.sqlite --out prepared-database",
    "train table.csv --out run --max-steps 2",
    "predict run/model prepared --out forecasts.parquet",
    "risks run/model prepared --out risks.csv",
    f"explain run/model table.csv --person {PERSON} --out person.html",
    "evaluate run/model table.csv --out check",
    "compare table.csv --out comparison --folds 2 --models ridge,retain --max-steps 2",
    "demo",
]
SCRIPT = """
import atexit, json, multiprocessing, os, shlex, socket, sys, tempfile

atexit.register(os._exit, 0)  # as the command does
seen = {"network": [], "written": [], "finished": []}

def record(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        seen["network"].append(str(arguments))
    elif event in ("socket.connect", "socket.sendto", "socket.sendmsg") and arguments[0].family != socket.AF_UNIX:
        seen["network"].append(str(arguments))
    elif event == "open" and isinstance(arguments[0], str) and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        seen["written"].append(os.path.abspath(arguments[0]))

tempfile.gettempdir()  # it tries the folder with a file of its own
multiprocessing.get_context()  # and so does this
sys.addaudithook(record)
from ehrbert.cli import main
from ehrbert.commands.demo import demo

demo.__kwdefaults__["patients"] = 150
for line in sys.argv[1:]:
    sys.argv[1:] = shlex.split(line)
    try:
        main()
    except SystemExit as end:
        seen["finished"].append(end.code)
print(json.dumps(seen), flush=True)
"""
ELSEWHERE = ("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HF_HOME")


def without_network():
    """Where the system allows a namespace with no interface, compiled code such as DuckDB's is cut off too."""
    prefix = ["unshare", "--map-root-user", "--net"]
    return prefix if shutil.which("unshare") and not subprocess.run([*prefix, "true"]).returncode else []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("offline").resolve()
    (work := folder / "work").mkdir()
    table = cohort_table(200)
    table.assign(person_id=table["person_id"].str.replace("p", "MRN-0-")).to_csv(work / "table.csv", index=False)
    (work / "fhir").mkdir()
    patient = {"resourceType": "Patient", "id": PERSON, "birthDate": "1980-01-01", "gender": "female"}
    reading = {
        "resourceType": "Observation",
        "subject": {"reference": f"Patient/{PERSON}"},
        "effectiveDateTime": "2020-01-01",
        "code": {"coding": [{"system": "http://loinc.org", "code": "8480-6"}]},
        "valueQuantity": {"value": 120, "code": "mm[Hg]"},
    }
    for resource in (patient, reading):
        (work / "fhir" / f"{resource['resourceType']}.ndjson").write_text(json.dumps(resource) + "\n")
    with closing(sqlite3.connect(work / "omop.sqlite")) as database:
        for name, rows in omop_tables().items():
            rows.to_sql(name, database, index=False)
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    for name in ELSEWHERE:
        (folder / name).mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "MPL", "TORCH"))}
    done = subprocess.run(
        [*without_network(), sys.executable, "-c", SCRIPT, *LINES],
        cwd=folder / "work",
        env=environment | {name: str(folder / name) for name in ELSEWHERE},
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("}\n"), done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1]) | {"said": done.stderr}


def test_every_command_works_and_tries_no_connection(seen):
    assert {line.split()[0] for line in LINES} == set(COMMANDS) - {"push"}
    assert seen["finished"] == [0] * len(LINES)
    assert seen["network"] == []


def test_no_library_adds_its_own_warnings(seen):
    assert [line for line in seen["said"].splitlines() if "font cache" not in line] == []


def test_nothing_is_left_outside_the_outputs_but_a_list_of_fonts(seen, folder):
    left = [path for name in ELSEWHERE for path in (folder / name).rglob("*") if path.is_file()]
    assert [path for path in left if not path.name.startswith("fontlist")] == []
    assert list((folder / "work").rglob(".*partial*")) == []


def test_python_writes_nothing_elsewhere_even_for_a_moment(seen, folder):
    """Such a file would be left by a crash."""
    assert any(path.endswith("person.html") for path in seen["written"])
    outside = [path for path in seen["written"] if not path.startswith((str(folder / "work"), os.devnull))]
    assert [path for path in outside if not re.search(r"__pycache__|fontlist", path)] == []
