from pathlib import Path
from typing import Annotated, Any

import typer

from ehrbert.cli.options import AsOf, Model, Overwrite, Revision, Source, with_source_options


@with_source_options
def predict(
    model: Model,
    source: Source,
    out: Annotated[Path, typer.Option(help="The CSV or Parquet file to write.", metavar="FILE", show_default=False)],
    as_of: AsOf = None,
    years: Annotated[float | None, typer.Option(help="Years ahead. By default the model's gap, usually 3.")] = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
    *,
    options: dict[str, Any],
) -> None:
    """Forecast each target for each person, with 90% intervals and threshold probabilities.

    Example: ehrbert predict run/model omop_export/ --out forecasts.csv --as-of 2024-01-01
    """
    from ehrbert.commands.predict import forecast_source

    forecast_source(model, source, out, as_of=as_of, years=years, revision=revision, overwrite=overwrite, **options)
