import html
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from ehrbert.commands.compare import MODELS
from ehrbert.commands.results import write_results
from ehrbert.report import wording
from tests.report.conftest import findings_of

HOSTILE = "<img src=x onerror=alert(1)> $a_{b$ | [x](http://example.org) 血圧"
FRAME = """<iframe src="report.html" width="{width}" onload="
  const page = this.contentDocument;
  document.body.textContent = 'result ' + [
    page.documentElement.scrollWidth - page.documentElement.clientWidth,
    [...page.images].filter(image => image.naturalWidth).length,
    this.contentWindow.performance.getEntriesByType('resource').length,
  ]"></iframe>"""


def written(experiment, folder):
    write_results(experiment, folder)
    return (folder / "report.html").read_text(encoding="utf-8")


def test_train_writes_a_whole_report_that_needs_nothing_else(run, export, read_tables):
    page = (run / "report.html").read_text(encoding="utf-8")
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert set(re.findall(r'href="#(\w+)', page)) == set(re.findall(r'id="(\w+)', page))
    assert "The data is simulated" in page
    assert "ehrbert train omop --out DIR" in page
    assert str(export.parent) not in page
    for name in ("flow", "comparison", "calibration", "subgroups", "training"):
        assert {path.suffix for path in run.glob(f"figures/{name}.*")} == {".svg", ".pdf", ".png"}
    metrics = pd.read_csv(run / "metrics.csv").query("target == 'sbp'")
    shown = read_tables(page)["Every model on every target"].query("section.str.startswith('Systolic')")
    assert [float(cell.split()[0]) for cell in shown["RMSE (95% CI)"]] == pytest.approx(
        list(metrics["rmse"]), abs=0.051
    )


@pytest.mark.parametrize("width", [360, 1200])
def test_chromium_shows_every_figure_and_nothing_overflows(run, tmp_path, width):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    shutil.copy(run / "report.html", tmp_path)
    (tmp_path / "frame.html").write_text(FRAME.format(width=width))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "frame.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert f"result 0,{len(list(run.glob('figures/*.svg')))},0" in shown


@pytest.mark.parametrize(
    ("models", "words"),
    [
        (["ehrbert", "ridge"], "EHRBert was better than the best simple baseline."),
        (["retain", "ridge"], "RETAIN was worse than the best simple baseline."),
        (["paper", "trees"], "model was not clearly different from the best simple baseline."),
        (["ridge"], "Ridge had no simple baseline beside it."),
        (["mean", "ridge"], "Only simple baselines were compared. Ridge did best"),
        (list(MODELS), "StageNet"),
    ],
)
def test_the_summary_says_how_the_model_compares(make_experiment, tmp_path, models, words):
    page = written(make_experiment({"white": 300}, models=models), tmp_path)
    assert words in page
    assert "simulated" not in page
    assert not re.search(r"\b(nan|None|inf)\b", re.sub(r'base64,[^"]+', "", page))


def test_a_group_with_larger_errors_shows_them(make_experiment):
    found = findings_of(make_experiment({"white": 3000}, men=1000))
    scores = found.subgroups.query("target == 'sbp'").set_index("group")
    for group, error, coverage in (("female", 4, 0.92), ("male", 12, 0.44)):
        assert scores["rmse_low"][group] < error < scores["rmse_high"][group] < 1.1 * error
        assert scores["coverage"][group] == pytest.approx(coverage, abs=0.03)
    # Noise in a forecast flattens the line: the label's variance over the forecast's.
    assert found.metrics["slope"][0] == pytest.approx(208 / (208 + (2 * 16 + 144) / 3), abs=0.03)


def test_people_with_a_label_are_compared_with_those_without(make_experiment):
    experiment = make_experiment({"white": 400}, unscored=100)
    cohort = experiment.study.cohort
    age = cohort.records.age(cohort.windows)
    cohort.labels[age < 55, 0] = np.nan
    found = findings_of(experiment)
    assert found.labels[["age_with", "age_without"]].iloc[0].tolist() == [age[age >= 55].mean(), age[age < 55].mean()]
    assert found.table_one.query("row == 'People'")["count"].tolist() == [400, 100]


def test_names_from_the_data_stay_text(make_experiment, tmp_path):
    catalogue = tmp_path / "own.toml"
    entry = f'name = "own"\nlabel = "{HOSTILE}\\u0007"\ncode = "X/1"\nunit = "mg/dL"\nrange = [0, 300]'
    catalogue.write_text(f"[[targets]]\n{entry}\nlow_thresholds = [125]", encoding="utf-8")
    page = written(make_experiment({"white": 200, HOSTILE: 200}, code="own", targets=catalogue), tmp_path)
    assert "<img src=x" not in page
    assert HOSTILE in html.unescape(page)
    figures = {path.stem: "".join(ElementTree.parse(path).getroot().itertext()) for path in tmp_path.glob("*/*.svg")}
    assert HOSTILE[:35] in figures["calibration"]


def test_a_second_site_is_shown_without_its_small_counts(make_experiment, read_tables, tmp_path):
    experiment = make_experiment({"white": 400}, models=["ehrbert", "recalibrated", "ridge"])
    experiment.command = "evaluate"
    experiment.site = {
        "unknown": pd.DataFrame(
            {"kind": ["drug", "condition"], "events": 1003, "unknown_events": [7, 507], "share": 0}
        ),
        "shifts": pd.DataFrame({"measurement": ["sbp", "rare"], "unit": "mm[Hg]", "people": [400, 12]}).assign(
            training_mean=120, training_sd=10, mean=128, sd=12, shift_in_sd=0.8
        ),
        "recalibration": pd.DataFrame({"target": ["sbp"], "n": 400, "people": 400, "shift": 3, "slope": 0.9}).assign(
            rmse_before=12, rmse_after=11, coverage_before=0.8, coverage_after=0.98
        ),
    }
    tables = {
        title: table.to_numpy()[:, 1:].tolist() for title, table in read_tables(written(experiment, tmp_path)).items()
    }
    assert tables["Events that the model does not know"] == [
        ["Drug", "1,000", "<25", "–"],
        ["Condition", "1,000", "500", "50%"],
    ]
    assert [row[0] for row in tables["Measurements here and in training"]] == ["Systolic blood pressure, mmHg"]
    assert tables["Recalibration and its effect"][0][-2:] == ["80%", ">93%"]
    assert len(tables["How good each forecast is"]) == 2


def test_every_model_has_a_name():
    assert set(MODELS) <= set(wording.MODELS)
