from typing import Annotated, Any

import typer

from ehrbert.cli.options import (
    Cohort,
    Out,
    Overwrite,
    Seed,
    Source,
    with_design_options,
    with_source_options,
    with_training_options,
)
from ehrbert.report.models import MODELS

MODELS_HELP = f"By default all: {', '.join(name for name in MODELS if name != 'recalibrated')}."


@with_source_options
@with_training_options
@with_design_options
def compare(
    source: Source,
    out: Out,
    folds: Annotated[int, typer.Option(metavar="N", help="Folds of people.")] = 5,
    models: Annotated[str | None, typer.Option(metavar="A,B,...", help=MODELS_HELP)] = None,
    cohort: Cohort = "all",
    seed: Seed = 0,
    overwrite: Overwrite = False,
    *,
    options: dict[str, Any],
) -> None:
    """Cross-validate the paper's models and simple baselines. Run again, it keeps what is finished.

    Example: ehrbert compare omop_export/ --out comparison --models ehrbert,ridge,trees
    """
    from ehrbert.commands.compare import compare

    compare(source, out, folds=folds, models=models, cohort=cohort, seed=seed, overwrite=overwrite, **options)
