import numpy as np
import pandas as pd

from ehrbert.spreadsheet import csv_bytes, write_csv


def test_formulas_become_text_and_the_rest_is_untouched(tmp_path):
    ids = ["=1+1", "@SUM(A1)", "-2+3", " +cmd", "-2", "007", "a=b", None]
    frame = pd.DataFrame({"id": ids, "group": pd.Categorical(["=x"] * 8), "value": -1.5})
    write_csv(frame, tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    assert list(written.id) == ["'=1+1", "'@SUM(A1)", "'-2+3", "' +cmd", "-2", "007", "a=b", ""]
    assert set(written.group) == {"'=x"} and set(written.value) == {"-1.5"} and frame.id[0] == "=1+1"


def test_the_text_is_what_pandas_writes():
    columns = {
        "text, odd": ['say "hi"', "two\nlines", "é", "", None],
        "float": [3.0, -2.0, 0.1 + 0.2, np.inf, np.nan],
        "count": pd.array([1, -2, None, 4, 2**62], dtype="Int64"),
        "flag": [True, False, True, True, False],
        "date": pd.to_datetime(["2020-01-31", None, "1850-02-01", "2020-01-31", "2021-03-04"]),
        "empty": pd.Series([None] * 5, dtype=object),
    }
    for frame in (pd.DataFrame(columns), pd.DataFrame(columns).head(0)):
        assert csv_bytes(frame).decode() == frame.to_csv(index=False, lineterminator="\n")
