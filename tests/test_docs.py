"""The manual's examples work. A Python block that cannot run here follows a line `<!-- not run: the reason -->`."""

import inspect
import logging
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

import ehrbert
from ehrbert.cli import build_app
from ehrbert.cli.options import DESIGN, READING, REPORT, TRAINING
from ehrbert.model.base import HEADS
from ehrbert.readers import read

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "model_cards" / "README.md"]
OWN_STUDY = ROOT / "docs" / "own-study.md"
COMMANDS = get_command(build_app()).commands


def name(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, *languages):
    """An indented block has the language ""."""
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [
        token.content
        for before, token in zip([None, *tokens], tokens, strict=False)
        if token.type in ("fence", "code_block")
        and token.info in languages
        and not (token.info == "python" and before and re.match(r"<!-- not run: \w", before.content))
    ]


def command_lines(page):
    text = "".join(blocks(page, "bash", "sh", "")).replace("\\\n", " ")
    return re.findall(r"^(?:\w+=\S+ )*(ehrbert .*)", text, re.MULTILINE)


def parse(line):
    """As the command would, without running it. A mistake raises."""
    _, command, *arguments = shlex.split(line, comments=True)
    COMMANDS[command].make_context(command, arguments)


@pytest.mark.filterwarnings("ignore:.*RANDOM", "ignore:.*pin_memory")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != OWN_STUDY], ids=name)
def test_the_python_examples_run(page, run, export, tmp_path, monkeypatch, caplog):
    (tmp_path / "run").symlink_to(run)
    (tmp_path / "omop_export").symlink_to(export)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr("ehrbert.model.base.HEADS", dict(HEADS))  # a page registers one
    with caplog.at_level(logging.WARNING, "ehrbert"):  # it puts back the level that a page may set
        exec("\n".join(blocks(page, "python")), {})


@pytest.mark.parametrize("people", ["simulated", "nlsy79"])
def test_a_study_of_ones_own_goes_from_an_index_file_to_a_report(people, export, request, tmp_path, monkeypatch):
    if people == "simulated":
        events = read(export).events()
        birth = events[events["kind"] == "birth"].set_index("subject_id")["time"]
        bmi = events[events["unit"] == "kg/m2"].rename(columns={"subject_id": "person_id", "numeric_value": "value"})
        age = (bmi["time"] - bmi["person_id"].map(birth)).dt.days / 365.25
        reports = bmi[["person_id", "value", "unit"]].assign(age=age, code="bmi")
    else:
        reports = pd.read_csv(request.getfixturevalue("public_data") / "nlsy79" / "events.csv.gz")
    monkeypatch.chdir(tmp_path)
    reports.to_csv("nlsy79.csv", index=False)
    exec("\n".join(blocks(OWN_STUDY, "python")), made := {})
    metrics, each = made["metrics"].set_index("model"), pd.read_csv("each.csv").query("model == 'my line'")
    own = each.merge(made["mine"], on="person_id", suffixes=("", "_given"))
    assert (own["person_id"] % 4 == 0).all() and (metrics["n"] == len(own)).all() and len(own) > 50
    assert metrics["rmse"]["my line"] == pytest.approx(((own["forecast_given"] - own["label"]) ** 2).mean() ** 0.5)
    assert metrics["over_ehrbert_low"]["my line"] < metrics["over_ehrbert_high"]["my line"]
    page = Path("study/report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("The added models against", "BMI 25 or more", f"checked on {len(own)} people"))


@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in command_lines(page)}))
def test_the_commands_of_the_manual_parse(line):
    parse(line)


@pytest.mark.parametrize("command", ehrbert.COMMANDS)
def test_the_example_in_each_help_parses(command):
    parse(re.search(rf"Example: (ehrbert {command} .*)", COMMANDS[command].help)[1])


def test_a_mistyped_option_would_be_noticed():
    with pytest.raises(Exception, match="No such option"):
        parse("ehrbert train export --out run --steps 3")


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_and_scripts_exist(page):
    text = page.read_text(encoding="utf-8")
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text)]
    scripts = [ROOT / script for script in re.findall(r"\b(?:benchmarks|examples)/\w+\.py\b", text) if script.islower()]
    assert [path for path in links + scripts if not path.exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_to_sections_find_their_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text("utf-8"), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], file


def test_the_api_page_has_every_name_and_argument():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [word for word in (*ehrbert.__all__, *READING, *DESIGN, *REPORT, *TRAINING) if f"`{word}" not in page] == []
    for function in (*ehrbert.COMMANDS, "show"):
        stated = re.search(rf"`{function}\((.*?)\)`", page)[1]
        assert [part.partition("=")[0].strip("* ") for part in stated.split(",") if part != " *"] == list(
            inspect.signature(getattr(ehrbert, function)).parameters
        )
