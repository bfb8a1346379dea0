"""`prepare` as a real process, with caps on its memory and time: at its limits, interrupted, and killed."""

import gzip
import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ehrbert.readers import read
from tests.readers import test_fhir
from tests.readers.samples import omop_tables, write_tables

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps on memory and time are Linux's")

HEADER, ROW = b"person_id,age,code,value\n", b"1,40,sbp,120\n"
CAPPED = """
import resource, signal, pyarrow
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
signal.signal(signal.SIGINT, signal.default_int_handler)
pyarrow.set_cpu_count(2)
from ehrbert.cli import main
main()
"""


@pytest.fixture
def start(tmp_path):
    """Start `prepare`. Afterwards, its folder for temporary files must be empty."""
    (tmp_path / "temp").mkdir()

    def start(source, setup=""):
        command = [sys.executable, "-c", setup + CAPPED, "prepare", source, "--out", tmp_path / "out"]
        folders = dict.fromkeys(("TMPDIR", "HOME", "XDG_CACHE_HOME"), str(tmp_path / "temp"))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=os.environ | folders, cwd=tmp_path / "temp", **pipes)

    yield start
    assert not list((tmp_path / "temp").iterdir())


def repeated(first, piece, times):
    """Gzip files joined end to end are one."""
    return gzip.compress(first) + gzip.compress(piece) * times


def long_line(path):
    path.write_bytes(HEADER + ROW + b"1,40," + b"x" * (9 << 20) + b",1\n")


def ragged_latin_1(path):
    path.write_bytes(HEADER + ROW + "1,41,Sjögren\n".encode("latin-1"))


def packed_table(path):
    path.write_bytes(repeated(b"person_id,age,code,value,note\n", (ROW[:-1] + b"," + b"x" * 9999 + b"\n") * 400, 5000))


def packed_blank_lines(path):
    path.write_bytes(repeated(HEADER + ROW, b"\n" * (4 << 20), 5000))


def packed_json(path):
    path.write_bytes(repeated(b'{\n"id": "', b"x" * (4 << 20), 5000))


def one_long_json_text(path):
    digits = np.random.default_rng(0).bytes(1 << 15).hex().encode()  # so that it does not pack too well
    path.write_bytes(repeated(b'{\n"id": "', digits + b"x" * (4 << 20), 500))


def nested_bundles(path):
    path.write_text('{"resourceType": "Bundle", "entry": [{"resource":' * 100_000 + "{}" + "}]}" * 100_000)


def packed_workbook(path):
    archive = zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("xl/worksheets/sheet1.xml", "w") as sheet:
        sheet.writelines([b" " * (1 << 20)] * 1025)


def stray_cell(path):
    book = openpyxl.Workbook()
    book.active.append(["person_id", "age", "sbp"])
    book.active["XFD1048576"] = 1
    book.save(path)


def one_endless_person(path):
    block = pa.table({"person_id": [1], "age": [40], "code": ["sbp"], "value": [120]}).take(np.zeros(10**6, int))
    pq.write_table(pa.concat_tables([block] * 22), path)


@pytest.mark.parametrize(
    ("write", "suffix", "message"),
    [
        (long_line, ".csv", "has a line of over 4 MB"),
        (ragged_latin_1, ".csv", "is not UTF-8 text"),
        (packed_table, ".csv.gz", "unpacks to over 250 times its size"),
        (packed_blank_lines, ".csv.gz", "unpacks to over 250 times its size"),
        (packed_json, ".json.gz", "unpacks to over 250 times its size"),
        (one_long_json_text, ".json.gz", "one JSON text of over 512 MB"),
        (nested_bundles, ".json", "nested more than 5 deep"),
        (packed_workbook, ".xlsx", "unpacks to over 1 GB"),
        (stray_cell, ".xlsx", "spans over 50,000,000 cells"),
        (one_endless_person, ".parquet", "over 20,000,000 rows of one person"),
    ],
)
def test_input_past_a_limit_gets_one_line(start, tmp_path, write, suffix, message):
    write(tmp_path / f"input{suffix}")
    process = start(tmp_path / f"input{suffix}")
    _, errors = process.communicate()
    assert process.returncode == 1 and message in errors and errors.count("\n") == 1, errors
    assert errors.startswith(f"error: {tmp_path}") and not (tmp_path / "out").exists()


def test_json_of_any_depth_is_read(start, tmp_path):
    deep = '{"a":' * 1_000_000 + "[]" + "}" * 1_000_000
    items = [*test_fhir.resources(), {"resourceType": "Condition", "code": "DEEP", "contained": ["DEEP"]}]
    (tmp_path / "input.json").write_text(json.dumps(test_fhir.bundle(items)).replace('"DEEP"', deep))
    assert start(tmp_path / "input.json").communicate()[1] == ""
    assert len(read(tmp_path / "out").events()) == 11


def test_a_failed_write_is_not_blamed_on_the_input(start, tmp_path):
    (tmp_path / "input.csv").write_bytes(HEADER + ROW * 1000)
    full_disk = """
from pathlib import Path
usual = Path.open
Path.open = lambda path, *how, **more: usual(Path("/dev/full") if path.name == "rows.bin" else path, *how, **more)
"""
    _, errors = start(tmp_path / "input.csv", full_disk).communicate()
    assert "the disk is full" in errors and "input.csv" not in errors and not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["omop", "fhir"])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_records_elsewhere(start, tmp_path, kind, stop):
    """The source would take far longer to read than the cap allows."""
    folder, tables = tmp_path / "source", omop_tables()
    if kind == "omop":
        tables["measurement"] = pd.concat([tables["measurement"]] * 1000).sample(200_000, replace=True, random_state=0)
        tables["measurement"]["person_id"] = range(200_000)
        first = write_tables(folder, tables) / "measurement.csv"
    else:
        first = test_fhir.ndjson(folder, test_fhir.resources() * 2000) / "all.ndjson"
    for number in range(1000):
        first.with_stem(f"{first.stem}_{number}").symlink_to(first)
    process = start(folder)
    assert process.stdout.readline().startswith("Reading")
    time.sleep(1)
    process.send_signal(stop)
    _, errors = process.communicate()
    if stop == signal.SIGINT:
        assert (process.returncode, errors) == (130, "interrupted\n") and not (tmp_path / "out").exists()
    else:
        assert all(path.name.startswith(".") for path in (tmp_path / "out").iterdir())
