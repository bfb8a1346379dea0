import json
import subprocess
import sys
from pathlib import Path

import meds
import pandas as pd
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from ehrbert.cli import build_app
from ehrbert.clinical.catalogue import Catalogue, load_catalogue
from ehrbert.commands.prepare import prepare
from ehrbert.errors import EHRBertError
from ehrbert.prepared import MANIFEST
from ehrbert.readers import read
from tests.readers.samples import BIG_ID, HDL, WEIGHT, assert_same, frame, omop_tables, values, write_tables


@pytest.fixture
def folder(tmp_path):
    prepare(omop_tables(), tmp_path / "prepared")
    return tmp_path / "prepared"


def test_output_is_valid_meds(folder):
    meds.DataSchema.validate(pq.read_table(folder / "data" / "0000.parquet"))
    meds.CodeMetadataSchema.validate(pq.read_table(folder / meds.code_metadata_filepath))
    meds.SubjectSplitSchema.validate(pq.read_table(folder / meds.subject_splits_filepath))
    meds.DatasetMetadataSchema.validate(json.loads((folder / meds.dataset_metadata_filepath).read_text()))
    assert sorted(path.name for path in folder.iterdir()) == ["audit.csv", "data", "metadata", "target_audit.csv"]
    totals = pd.read_csv(folder / "audit.csv").groupby("table").rows.sum().to_dict()
    assert totals == {name: len(table) for name, table in omop_tables().items() if not name.startswith("concept")}


def test_a_prepared_folder_opens_as_it_was_read(folder, tmp_path):
    prepare(folder, tmp_path / "copy")
    opened, expected = read(tmp_path / "copy", targets=load_catalogue()), read(omop_tables())
    assert_same(opened, expected)
    for name in ("audit", "target_audit", "codes", "hierarchy"):
        pd.testing.assert_frame_equal(getattr(opened, name), getattr(expected, name))


def test_other_targets_clean_it_again(tmp_path):
    prepare(frame("person_id,age,code,value,unit\n007,40,creatinine,88,umol/L\nx,40,sbp,120,"), tmp_path)
    entry = {
        "name": "creatinine",
        "code": "LOINC/2160-0",
        "unit": "mg/dL",
        "range": [0.1, 20],
        "units": {"umol/L": 0.0113},
    }
    found = read(tmp_path, targets=Catalogue.from_dict({"targets": [entry]}))
    assert values(found, "LOINC/2160-0") == [0.99] and not found.dated
    assert list(found.events().merge(found.people).query("code == 'LOINC/2160-0'").person_id) == ["007"]


@pytest.mark.parametrize("name", ["data/0000.parquet", "metadata/people.parquet", MANIFEST])
@pytest.mark.parametrize("damage", ["removed", "cut short", "overwritten"])
def test_a_damaged_folder_is_refused_by_name(folder, name, damage):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[:50] if damage == "cut short" else content[:30] + b"\xff" * 40 + content[70:])
    if damage == "removed":
        (folder / name).unlink()
    with pytest.raises(EHRBertError, match=f"{name}: is missing or damaged"):
        read(folder).events()


def test_any_changed_byte_is_found(folder):
    for path in folder.glob("*/*.parquet"):
        content = path.read_bytes()
        for place in range(0, len(content), 211):
            path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
            with pytest.raises(EHRBertError, match=f"{path.name}: is missing or damaged"):
                read(folder)
        path.write_bytes(content)


def test_a_copy_that_lost_its_manifest_is_not_taken_for_plain_meds(folder):
    for name in (MANIFEST, "audit.csv", "target_audit.csv"):
        (folder / name).unlink()
    with pytest.raises(EHRBertError, match=f"{MANIFEST}: is missing"):
        read(folder)


def test_a_folder_of_the_first_format_still_opens():
    found = read(Path(__file__).parent / "data" / "prepared-v1")
    assert list(found.people.person_id) == ["-2", "6", str(BIG_ID)] and len(found.events()) == 19
    assert values(found, HDL) == [58.01] and len(found.hierarchy) == 4 and "non_hdl: 1 in mg/dL" in found.summary()


def test_a_newer_format_is_refused(folder):
    (folder / MANIFEST).write_text('{"format_version": 99}')
    with pytest.raises(EHRBertError, match=r"format 99.*upgrade"):
        read(folder)


def test_a_result_is_replaced_only_when_asked_and_never_by_a_failure(folder):
    with pytest.raises(EHRBertError, match="--overwrite"):
        prepare(omop_tables(), folder)
    with pytest.raises(EHRBertError, match="either sex"):
        prepare(frame("person_id,age,sex,sbp\n1,40,0,120"), folder, overwrite=True)
    assert_same(read(folder), read(omop_tables()))


def test_command_passes_the_reading_options(tmp_path):
    (tmp_path / "visits.csv").write_text("WHO;SEEN;dob;MASS\n1;01/02/2020;01/01/1970;154,000\n")
    options = (
        "--column person_id=WHO --column date=SEEN --column weight=MASS --unit weight=lb --date-order mdy --decimal ,"
    )
    result = CliRunner().invoke(
        build_app(), ["prepare", str(tmp_path / "visits.csv"), "--out", str(tmp_path / "out"), *options.split()]
    )
    assert result.exit_code == 0, result.exception
    found = read(tmp_path / "out")
    assert values(found, WEIGHT) == [69.85] and found.events().time.max() == pd.Timestamp("2020-01-02")


def test_bad_input_gives_one_line_and_no_output(tmp_path):
    tables = omop_tables()
    del tables["measurement"]["value_as_number"]
    command = [
        sys.executable,
        "-m",
        "ehrbert",
        "prepare",
        write_tables(tmp_path / "cdm", tables),
        "--out",
        tmp_path / "out",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and not (tmp_path / "out").exists()
    assert result.stderr == f"error: {tmp_path / 'cdm' / 'measurement.csv'}: has no column value_as_number\n"


def test_preparing_imports_no_torch():
    script = (
        "import sys, ehrbert.commands.prepare; sys.exit(bool({'torch', 'transformers', 'ibis'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
