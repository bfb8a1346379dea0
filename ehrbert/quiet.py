"""Keep the bars and reports of Transformers off the screen for a while."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils import logging as transformers_logging


@contextmanager
def quiet_bars() -> Iterator[None]:
    """Each save and load would draw one."""
    had_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            transformers_logging.enable_progress_bar()


@contextmanager
def quiet() -> Iterator[None]:
    """Also without its long reports of faults, which the commands refuse in one line."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        with quiet_bars(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* holds no head for")
            yield
    finally:
        transformers_logging.set_verbosity(verbosity)
