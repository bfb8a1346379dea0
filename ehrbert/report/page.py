"""The report: one HTML file that needs nothing else, and its figures and tables as files."""

import base64
import codecs
import itertools
import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ehrbert.evaluation.findings import Findings
from ehrbert.report import data_tables, followup_tables, methods, narrative, prevention_tables, score_tables, wording
from ehrbert.report.figures import draw_figures
from ehrbert.report.table import Table
from ehrbert.spreadsheet import csv_bytes


def templates(*, autoescape: bool) -> Environment:
    environment = Environment(
        loader=PackageLoader("ehrbert.report"),
        autoescape=autoescape,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["printable"] = wording.printable
    environment.globals |= {"say": narrative, "scores": score_tables, "data": data_tables, "w": wording}
    environment.globals |= {"methods": methods, "followup": followup_tables, "prevention": prevention_tables}
    return environment


def write_report(found: Findings, folder: Path) -> None:
    figures = draw_figures(found)
    (folder / "figures").mkdir()
    for name, picture in figures.items():
        for suffix, content in picture.files.items():
            (folder / "figures" / f"{name}.{suffix}").write_bytes(content)
    (folder / "tables").mkdir()
    _write_table(data_tables.flow(found), folder, 0)  # the page has it as a figure
    tables = itertools.count(1)
    numbers = {
        "next_table": lambda table: _write_table(table, folder, next(tables)),
        "next_figure": itertools.count(1).__next__,
    }
    page = templates(autoescape=True).get_template("report.html.jinja").render(found=found, figures=figures, **numbers)
    (folder / "report.html").write_text(page, encoding="utf-8")


def _write_table(table: Table, folder: Path, number: int) -> int:
    """The mark at the file's start tells Excel that it is UTF-8."""
    name = "-".join(re.findall("[a-z0-9]+", table.title.lower().replace("'", "")))[:60].strip("-")
    (folder / "tables" / f"{number:02d}-{name}.csv").write_bytes(codecs.BOM_UTF8 + csv_bytes(table.to_frame()))
    return number
