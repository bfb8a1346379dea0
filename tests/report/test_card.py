import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import ehrbert
from ehrbert.evaluation.findings import gather_findings
from ehrbert.evaluation.sensitivity import sensitivity_scores
from ehrbert.report.card import write_card
from tests.records import cohort_table
from tests.test_formats import RELEASED

HOSTILE = "<b>x</b> | ![y](http://example.org) *z* `w` &amp; _v_"


def test_the_metadata_holds_the_measured_results(run, export):
    card = ModelCard.load(run / "model" / "README.md")
    metrics = pd.read_csv(run / "metrics.csv").query("model == 'ehrbert' and n >= 25")
    results = {
        found.metric_config: found.metric_value for found in card.data.eval_results if found.metric_type == "rmse"
    }
    assert results == pytest.approx(dict(zip(metrics["target"], metrics["rmse"], strict=True)), rel=0.005)
    assert card.data.library_name == "transformers"
    assert "The data is simulated" in card.text
    assert str(export.parent) not in card.content


def test_both_snippets_run_and_agree(run, monkeypatch):
    snippets = re.findall(r"```python\n(.*?)```", (run / "model" / "README.md").read_text(encoding="utf-8"), re.S)
    monkeypatch.chdir(run / "model")
    with_package, with_pipeline = scopes = [{}, {}]
    for snippet, scope in zip(snippets, scopes, strict=True):
        exec(snippet, scope)
    forecasts = with_package["forecasts"]["forecast"]
    assert forecasts.notna().any()
    pd.testing.assert_series_equal(forecasts, with_pipeline["forecasts"]["forecast"])


@pytest.mark.parametrize("people", [7, 412])
def test_names_stay_text_and_counts_are_rounded(make_experiment, run, tmp_path, people):
    for name in ("config.json", "processor_config.json"):
        shutil.copy(run / "model" / name, tmp_path)
    experiment = make_experiment({"white": people}, men=3, unscored=5)
    experiment.study.data.name = f"/home/ann/{HOSTILE.replace('/', '')}"
    experiment.study.data.catalogue.targets[0]["label"] = HOSTILE
    write_card(gather_findings(experiment, sensitivity_scores(experiment), [], tmp_path), tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    tokens = [token for block in MarkdownIt().enable("table").parse(card.text) for token in block.children or [block]]
    assert not {token.type for token in tokens} & {"html_inline", "html_block", "image", "link_open", "em_open"}
    assert f"{HOSTILE}, mmHg" in [token.content for token in tokens]
    assert "first trained on simulated people" in card.text
    assert not re.search(rf"/home/ann|MRN\d|\| ({people}|{people + 5}|3|5)( \(\d+%\))? \|", card.content)
    assert bool(card.data.eval_results) == (people > 25)


def test_the_methods_the_card_and_the_readme_name_every_part_of_the_default_model(run):
    for path in (run / "report.html", run / "model" / "README.md", Path(__file__).parents[2] / "README.md"):
        text = " ".join(path.read_text(encoding="utf-8").split())
        for part in ("Gaussian process", "ridge regression", "transformer"):
            assert part in text, (path.name, part)


def test_a_model_of_the_paper_is_not_given_parts_that_it_lacks(tmp_path):
    ehrbert.evaluate(RELEASED / "paper", cohort_table(60), tmp_path)
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "multi-target regression head" in text and "Gaussian" not in text
