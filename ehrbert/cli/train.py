from typing import Annotated, Any

import typer

from ehrbert.cli.options import (
    Cohort,
    Out,
    Overwrite,
    Predictions,
    Revision,
    Seed,
    Source,
    with_design_options,
    with_report_options,
    with_source_options,
    with_training_options,
)


@with_source_options
@with_report_options
@with_training_options
@with_design_options
def train(
    source: Source,
    out: Out,
    preset: Annotated[
        str | None,
        typer.Option(metavar="forecast|paper", help="The best forecaster (the default), or the paper's model."),
    ] = None,
    cohort: Cohort = "all",
    predictions: Predictions = None,
    init: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Fine-tune this checkpoint, a folder or a Hub id.")
    ] = None,
    revision: Revision = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    *,
    options: dict[str, Any],
) -> None:
    """Train a model, and score it beside simple baselines on people who were held out.

    Example: ehrbert train omop_export/ --out run
    """
    from ehrbert.commands.train import train

    train(
        source,
        out,
        preset=preset,
        cohort=cohort,
        predictions=predictions,
        init=init,
        revision=revision,
        seed=seed,
        overwrite=overwrite,
        **options,
    )
