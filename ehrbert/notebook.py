"""In a notebook: say how the work is going, and show the pages that it writes."""

import html
import logging
import os
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


def bar_options() -> dict[str, Any]:
    """Keywords that show a tqdm bar on a terminal or in a notebook, where standard error looks like a fault."""
    return {"disable": False, "file": sys.stdout} if in_notebook() else {"disable": None}


def report_progress() -> None:
    """Print the commands' messages, unless the user has set up logging. A script stays quiet, as libraries do."""
    warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's bar works as text too
    log = logging.getLogger("ehrbert")
    if not log.hasHandlers():
        handler = logging.StreamHandler(sys.stdout)
        handler.addFilter(lambda _: not logging.root.handlers)  # a later `basicConfig` would print each line twice
        log.addHandler(handler)
    log.setLevel(log.level or logging.INFO)


@dataclass
class Page:
    path: Path
    height: int
    markup: str = field(repr=False)

    def _repr_html_(self) -> str:
        """In a frame, or its styles would reach the notebook. The base keeps its links to sections inside it."""
        markup = html.escape(self.markup.replace("<head>", '<head><base href="about:srcdoc">', 1))
        style = f"width: 100%; height: {self.height}px; border: 0"
        return f'<iframe sandbox="allow-same-origin" srcdoc="{markup}" style="{style}"></iframe>'


def show(page: str | os.PathLike[str], *, height: int = 700) -> Page:
    """A report or an explanation, for a notebook to display. Saving the notebook saves the page in it.

    Args:
        page: The HTML file.
        height: Of its frame, in pixels.
    """
    path = Path(page).expanduser()
    return Page(path, height, path.read_text(encoding="utf-8"))
