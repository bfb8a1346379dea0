"""The `ehrbert` command: its messages, and how it ends. It imports little, so that it is soon ready for Ctrl-C."""

import atexit
import gc
import logging
import os
import re
import signal
import sys
from contextlib import suppress
from typing import Any

from ehrbert.errors import EHRBertError
from ehrbert.signals import ENDINGS, last_message

SIGNALS = (signal.SIGINT, *ENDINGS)
SIGNALLED = 128  # a shell adds the signal's number to this
# By their words, since DuckDB, PyTorch and safetensors each raise a class of their own.
SHORTAGES = {
    "no space left|disk quota exceeded": "the disk is full; free some space, or name an output on another disk",
    "memory ?error|out of memory|allocate memory|bad_alloc": "out of memory; free some, or use fewer people",
}
# What Transformers imports for other kinds of model and data. It is a quarter of a command's start-up.
SELDOM_NEEDED = ("transformers.loss.", "transformers.quantizers", "peft", "datasets", "scipy", "sklearn")


def build_app() -> Any:
    from ehrbert.cli.app import build

    return build(before_work=_begin_work)


def run() -> None:
    """`main`, in a process of its own: it may change how libraries are imported, and how Python ends."""
    status = 1

    @atexit.register  # first, so that it runs after every library's own
    def leave() -> None:
        """Taking the libraries apart takes a second, and Triton then reports the frozen objects as leaks."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, AttributeError):
                stream.flush()
        os._exit(status)

    if sys.version_info >= (3, 15):  # `make gpu-check` may run on an older one
        sys.set_lazy_imports_filter(_can_wait)
        sys.set_lazy_imports("all")
    try:
        main()
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else int(end.code is not None)
        raise
    status = 0


def _can_wait(importer: str | None, name: str, _: Any) -> bool:
    return name.startswith(SELDOM_NEEDED) and str(importer).startswith("transformers.")


def main() -> None:
    gc.disable()  # the libraries make a million objects that last, which each full collection would walk again
    for number in SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is in a background job, or under nohup
            signal.signal(number, _leave)
    log = logging.getLogger("ehrbert")
    log.handlers = [_Terminal(sys.stdout)]
    log.setLevel(logging.INFO)
    try:
        build_app()(prog_name="ehrbert")
    except BaseException as error:
        if _unwind.signal:  # libraries turn KeyboardInterrupt into errors of their own
            with suppress(OSError):  # the terminal may be gone
                print(last_message("interrupted", error), file=sys.stderr)
            sys.exit(SIGNALLED + _unwind.signal)
        if message := _describe(error):
            sys.exit(last_message(f"error: {message}", error))
        raise


def _describe(error: BaseException) -> str | None:
    """One line for a fault of the input or the machine. A bug gets none, and keeps its traceback."""
    if not isinstance(error, EHRBertError):
        for words, message in SHORTAGES.items():
            if re.search(words, f"{type(error).__name__} {error}", re.IGNORECASE):
                return message
    return " ".join(str(error).split()) if isinstance(error, EHRBertError | OSError) else None


def _leave(number: int, _: Any) -> None:
    """Until the work starts there is nothing to tidy, and an exception can crash a library that is half imported."""
    with suppress(OSError):
        os.write(sys.stderr.fileno(), b"interrupted\n")
    os._exit(SIGNALLED + number)


class _Unwind:
    """During the work, each signal raises as Ctrl-C does, so that half-written output is removed."""

    signal = 0

    def __call__(self, number: int, _: Any) -> None:
        is_repeat, self.signal = bool(self.signal), self.signal or number
        if not is_repeat or number not in ENDINGS:  # a closing terminal sends two, which must not cut the tidying short
            raise KeyboardInterrupt


_unwind = _Unwind()


def _begin_work() -> None:
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    for number in SIGNALS:
        if signal.getsignal(number) is _leave:
            signal.signal(number, _unwind)


class _Terminal(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """When nobody reads any more, as after `| head`, the work goes on without its messages."""
        if isinstance(sys.exception(), OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        else:
            super().handleError(record)
