"""The look that all figures share, and their way out as files."""

import io
import math
import textwrap
import warnings
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ehrbert.report.wording import printable

WIDTH = 7.0  # inches: a journal's two columns
INK, GREY, FAINT = "#1c2430", "#6b7480", "#d9dde2"
# Okabe and Ito's colours; markers differ too, for print in grey.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
MARKERS = "os^Dvp"
REFERENCE: dict[str, Any] = {"color": GREY, "linewidth": 0.7, "linestyle": (0, (3, 2)), "zorder": 1}
FORMATS: dict[str, dict[str, Any]] = {
    "svg": {"metadata": {"Date": None, "Creator": None}},
    "pdf": {"metadata": {"CreationDate": None}},
    "png": {"pil_kwargs": {"compress_type": zlib.Z_RLE}},  # a figure is mostly runs of white
}
STYLE: dict[Any, Any] = {
    "font.size": 8,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "text.color": INK,
    "text.parse_math": False,  # a name with two dollar signs stays text
    "axes.titlesize": 8,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.fontsize": 7,
    "pdf.fonttype": 42,  # journals refuse Type 3
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "ehrbert",  # the same figure gives the same bytes
}


@dataclass
class Picture:
    title: str
    caption: str
    files: dict[str, bytes]  # by suffix


def render(draw: Callable[..., Figure], *arguments: Any, formats: Iterable[str] = FORMATS) -> dict[str, bytes]:
    """Draw under this style, whatever the user's own Matplotlib settings are."""
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | STYLE), warnings.catch_warnings():
        # The viewer's fonts draw the letters that these lack.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        figure, files = draw(*arguments), {}
        for suffix in formats:
            figure.savefig(output := io.BytesIO(), format=suffix, dpi=300, **FORMATS[suffix])
            files[suffix] = output.getvalue()
    return files


def fit(text: str, width: int, lines: int = 1) -> str:
    """Text cut to the room that it has."""
    text = printable(text)
    if lines > 1:
        return textwrap.fill(text, width, max_lines=lines, placeholder="…")
    return text if len(text) <= width else f"{text[: width - 1]}…"


def panels(
    count: int,
    across: int,
    height: float,
    *,
    left: float = 0.6,
    top: float = 0.4,
    gap: tuple[float, float] = (0.5, 0.65),
) -> tuple[Figure, list[Axes]]:
    """A grid with margins in inches, since a layout engine would draw every figure twice."""
    down, bottom, right = math.ceil(count / across), 0.5, 0.15
    width = (WIDTH - left - right - gap[0] * (across - 1)) / across
    total = top + bottom + down * height + (down - 1) * gap[1]
    figure, axes = Figure(figsize=(WIDTH, total)), []
    for place in range(count):
        row, column = divmod(place, across)
        x, y = (
            left + (column + max(across - count, 0) / 2) * (width + gap[0]),
            total - top - height - row * (height + gap[1]),
        )
        axes.append(figure.add_axes((x / WIDTH, y / total, width / WIDTH, height / total)))
        for axis in (axes[-1].xaxis, axes[-1].yaxis):
            axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
            axis.set_label_coords(0, 0)  # or each drawing would measure every tick to place an empty label
    return figure, axes


def label_grid(figure: Figure, x: str, y: str = "") -> None:
    left, right = (f([edge for axes in figure.axes for edge in axes.get_position().intervalx]) for f in (min, max))
    figure.supxlabel(x, x=(left + right) / 2, y=0.06 / figure.get_figheight(), size=8)
    figure.supylabel(y, x=left - 0.55 / WIDTH, size=8)


def forest(axes: Axes, rows: Any, value: Any, low: Any, high: Any, colour: Any = COLOURS[0]) -> None:
    """Estimates with their intervals, one to a row."""
    axes.hlines(rows, low, high, color=colour, linewidth=1)
    axes.scatter(value, rows, s=12, color=colour, linewidths=0, zorder=3)


def name_rows(axes: Axes, rows: Any, names: list[str], total: int) -> None:
    axes.set_ylim(total - 0.4, -0.6)
    axes.set_yticks(rows if names else [], names)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.hlines(rows, 0, 1, transform=axes.get_yaxis_transform(), color=FAINT, linewidth=0.4, zorder=0)
