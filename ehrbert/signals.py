"""A run that is told to end tidies up as it does after Ctrl-C, and says what it leaves behind."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# What a scheduler and a closed terminal send. Windows has no SIGHUP.
ENDINGS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


def last_message(message: str, error: BaseException | None) -> str:
    """`message`, and the notes on an error or on those that led to it, which name the folders that stay behind."""
    notes: list[str] = []
    while error is not None:
        notes += getattr(error, "__notes__", [])
        error = error.__context__
    return "; ".join([message, *dict.fromkeys(notes)])


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Where a signal would end the process at once, it first unwinds this block. A program's own handler stays."""
    caught: list[int] = []

    def unwind(number: int, _: Any) -> None:
        caught.append(number)
        if len(caught) == 1:  # a second one must not cut the tidying short
            raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    taken = [number for number in ENDINGS if in_main_thread and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if caught:
            with suppress(OSError):  # the terminal may be gone
                print(last_message("interrupted", sys.exception()), file=sys.stderr, flush=True)
            signal.raise_signal(caught[0])
