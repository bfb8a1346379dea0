from pathlib import Path
from typing import Annotated, Any

import typer

from ehrbert.cli.options import AsOf, Model, Overwrite, Revision, Source, with_source_options


@with_source_options
def explain(
    model: Model,
    source: Source,
    person: Annotated[str, typer.Option(help="The person's id in the source.", metavar="ID")],
    out: Annotated[Path, typer.Option(help="The page to write.", metavar="FILE.html")],
    as_of: AsOf = None,
    years: Annotated[
        float | None, typer.Option(help="The horizon to explain. By default the model's gap, usually 3.")
    ] = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
    *,
    options: dict[str, Any],
) -> None:
    """Draw one person's history and forecasts, and the events that moved them. The page holds personal data.

    Example: ehrbert explain run/model omop_export/ --person 1017 --out person.html
    """
    from ehrbert.commands.explain import explain

    explain(model, source, person, out, as_of=as_of, years=years, revision=revision, overwrite=overwrite, **options)
