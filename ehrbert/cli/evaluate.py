from typing import Annotated, Any

import typer

from ehrbert.cli.options import (
    Cohort,
    Model,
    Out,
    Overwrite,
    Predictions,
    Revision,
    Seed,
    Source,
    with_design_options,
    with_report_options,
    with_source_options,
)


@with_source_options
@with_report_options
@with_design_options
def evaluate(
    model: Model,
    source: Source,
    out: Out,
    recalibrate: Annotated[
        bool,
        typer.Option("--recalibrate", help="Correct the forecasts for this site, and save the copy as DIR/model."),
    ] = False,
    cohort: Cohort = "all",
    predictions: Predictions = None,
    revision: Revision = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    *,
    options: dict[str, Any],
) -> None:
    """Score a model on another site's data, beside simple baselines. The windows default to the model's.

    Example: ehrbert evaluate run/model other_site/ --out check --recalibrate
    """
    from ehrbert.commands.evaluate import evaluate

    chosen: dict[str, Any] = {"cohort": cohort, "revision": revision, "seed": seed, "overwrite": overwrite}
    evaluate(model, source, out, recalibrate=recalibrate, predictions=predictions, **chosen, **options)
