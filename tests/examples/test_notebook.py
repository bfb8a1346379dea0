from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

PATH = Path(__file__).parents[2] / "examples" / "forecast.ipynb"


def test_it_is_kept_without_outputs():
    assert not any(cell.get("outputs") for cell in nbformat.read(PATH, as_version=4).cells)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """What a real kernel shows for the notebook, with fewer people."""
    text = PATH.read_text(encoding="utf-8")
    assert "patients=2000" in text
    notebook = nbformat.reads(text.replace("patients=2000", "patients=150"), as_version=4)
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path_factory.mktemp("notebook"))
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_it_shows_its_progress_and_no_warning(outputs):
    said = {
        name: "".join(found.text for found in outputs if found.get("name") == name) for name in ("stdout", "stderr")
    }
    assert said["stderr"] == ""
    assert said["stdout"].count("RMSE on held-out people") == 1
    assert said["stdout"].count("Readings:") == 1
    assert "fine-tuning:" in said["stdout"]


def test_it_ends_with_the_explanation_in_a_frame(outputs):
    frame = outputs[-1].data["text/html"]
    assert frame.startswith('<iframe sandbox="allow-same-origin" ')
    assert "&lt;h1&gt;Forecasts for person" in frame
