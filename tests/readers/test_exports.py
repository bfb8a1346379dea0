import re
from pathlib import Path

from ehrbert.readers import exports, read
from tests.readers.samples import SBP, outcomes, values

MANUAL = Path(__file__).parents[2] / "docs" / "architecture.md"


def test_the_manuals_reader_works_as_one_new_file(tmp_path, monkeypatch):
    section = MANUAL.read_text(encoding="utf-8").partition("## Adding a reader")[2]
    (tmp_path / "clinic.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    (tmp_path / "vitals.csv").write_text("mrn,born,seen,test,result\n7,1970-05-21,2015-03-14,sbp,128\n,,\n")
    monkeypatch.setattr(exports, "__path__", [*exports.__path__, str(tmp_path)])
    found = read(tmp_path)
    assert found.format == "clinic" and values(found, SBP) == [128]
    assert outcomes(found, "vitals") == {"kept": 1, "empty row": 1}
