import numpy as np
import pandas as pd
import pyreadstat
import pytest

from ehrbert.errors import EHRBertError
from ehrbert.readers import read

VISITS = pd.DataFrame(
    {
        "id": [7.0, 7, 8],
        "date": pd.to_datetime(["2015-03-14", "2018-01-02", "2016-07-01"]).date,
        "dob": pd.to_datetime(["1950-05-21", "1950-05-21", "1980-01-31"]).date,
        "sex": ["female", "female", "male"],
        "sbp": [128, np.nan, 141.5],
        "hdl": [50.0, 61, 44],
    }
)
CODED = VISITS.assign(sex=[0, 0, 1], sbp=[128, 222, 141.5])
LABELS = {"sex": {0: "female", 1: "male"}, "sbp": {222: "refused"}}


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("visits.DTA", lambda path: pyreadstat.write_dta(CODED, path, variable_value_labels=LABELS)),
        ("visits.sav", lambda path: pyreadstat.write_sav(CODED, path, variable_value_labels=LABELS)),
        ("visits.zsav", lambda path: pyreadstat.write_sav(VISITS, path, compress=True)),
        ("visits.xpt", lambda path: pyreadstat.write_xport(VISITS, path)),
    ],
)
def test_they_give_the_same_events_as_a_plain_table(tmp_path, name, write):
    write(str(tmp_path / name))
    found, expected = read(tmp_path / name), read(VISITS)
    pd.testing.assert_frame_equal(found.events(), expected.events())
    assert found.people["person_id"].tolist() == ["7", "8"]


@pytest.mark.parametrize("suffix", ["dta", "sav", "xpt", "sas7bdat"])
def test_another_kind_of_file_is_refused(tmp_path, suffix):
    VISITS.to_csv(path := tmp_path / f"visits.{suffix}")
    with pytest.raises(EHRBertError, match="is not a readable"):
        read(path)
