"""The commands as one Typer application. Each imports what it needs when it runs, so that `--help` is quick."""

import functools
import importlib
from collections.abc import Callable
from typing import Annotated, Any

import typer

import ehrbert
from ehrbert.cli.options import Command


def build(before_work: Callable[[], None]) -> typer.Typer:
    """`before_work` is called once the chosen command's libraries are imported."""

    def load(name: str) -> Command:
        command = getattr(importlib.import_module(f"ehrbert.cli.{name}"), name)

        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            importlib.import_module(f"ehrbert.commands.{name}")
            before_work()
            command(**arguments)

        return run

    # Plain tracebacks: Rich's would print local variables, which can be patient data.
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    app.callback()(_about)
    for name in ehrbert.COMMANDS:
        app.command(name)(load(name))
    return app


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"ehrbert {ehrbert.__version__}")
        raise typer.Exit


def _about(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """Forecast cardiovascular risk factors from health records. Research software, not a medical device.

    Example: ehrbert demo
    """
