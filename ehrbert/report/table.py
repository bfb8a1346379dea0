"""A table of finished text, which the page and the card each lay out in their own way."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

import pandas as pd

from ehrbert.report.wording import WITHHELD, printable


@dataclass
class Table:
    title: str
    header: list[str]
    sections: list[tuple[str, list[list[str]]]]  # a heading, which may be empty, and its rows
    note: str = ""
    text_columns: int = 1  # the leading columns that hold words; the others hold numbers

    @classmethod
    def of(cls, title: str, header: list[str], rows: Iterable[list[str]], note: str = "", text: int = 1) -> "Table":
        """Each row starts with its section's heading. A column of nothing but blanks and dashes is left out."""
        cells = [list(map(printable, row)) for row in rows]
        used = [place for place in range(len(header)) if any(row[place + 1].strip(f"{WITHHELD} /") for row in cells)]
        cells = cells if len(used) > 1 else []  # the names of rows say nothing alone
        sections = [
            (heading, [[row[place + 1] for place in used] for row in members])
            for heading, members in groupby(cells, key=lambda row: row[0])
        ]
        return cls(title, [printable(header[place]) for place in used], sections, note, sum(p < text for p in used))

    def to_frame(self) -> pd.DataFrame:
        """With the headings of any sections as a first column."""
        header = ["Section", *(name or "Row" for name in self.header)]
        text = self.text_columns
        cells = [[heading, *row[:text], *map(_plain, row[text:])] for heading, rows in self.sections for row in rows]
        frame = pd.DataFrame(cells, dtype=object)
        frame = frame.set_axis([name + " " * header[:place].count(name) for place, name in enumerate(header)], axis=1)
        return frame if frame["Section"].any() else frame.drop(columns="Section")

    def __bool__(self) -> bool:
        return bool(self.sections)


def _plain(cell: str) -> str:
    """A number as a spreadsheet reads it. It would take one with a sign and an interval for a formula."""
    return re.sub(r"^−(?=[0-9.]+$)", "-", cell.replace("+", ""))
