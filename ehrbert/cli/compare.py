from typing import Annotated, Any

import typer

from ehrbert.cli.options import (
    Cohort,
    Out,
    Overwrite,
    Predictions,
    Seed,
    Source,
    with_design_options,
    with_report_options,
    with_source_options,
    with_training_options,
)
from ehrbert.report.models import MODELS

MODELS_HELP = f"By default all: {', '.join(name for name in MODELS if name != 'recalibrated')}."


@with_source_options
@with_report_options
@with_training_options
@with_design_options
def compare(
    source: Source,
    out: Out,
    folds: Annotated[int, typer.Option(metavar="N", help="Folds of people.")] = 5,
    models: Annotated[str | None, typer.Option(metavar="A,B,...", help=MODELS_HELP)] = None,
    add: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Also score these forecasts: person_id, model, target and forecast."),
    ] = None,
    cohort: Cohort = "all",
    predictions: Predictions = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    *,
    options: dict[str, Any],
) -> None:
    """Cross-validate the paper's models and simple baselines. Run again, it keeps what is finished.

    Example: ehrbert compare omop_export/ --out comparison --models ehrbert,ridge,trees
    """
    from ehrbert.commands.compare import compare

    chosen: dict[str, Any] = {"cohort": cohort, "predictions": predictions, "seed": seed, "overwrite": overwrite}
    compare(source, out, folds=folds, models=models, add=add, **chosen, **options)
