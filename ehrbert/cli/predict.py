from typing import Annotated, Any

import typer

from ehrbert.cli.options import AsOf, Model, OutFile, Overwrite, Revision, Source, Years, with_source_options


@with_source_options
def predict(
    model: Model,
    source: Source,
    out: OutFile,
    as_of: AsOf = None,
    years: Years = None,
    draws: Annotated[
        int | None, typer.Option(help="Write so many joint draws of all targets for each person instead.", metavar="N")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the draws.")] = 0,
    revision: Revision = None,
    overwrite: Overwrite = False,
    *,
    options: dict[str, Any],
) -> None:
    """Forecast each target for each person, with 90% intervals and threshold probabilities.

    Example: ehrbert predict run/model omop_export/ --out forecasts.csv --as-of 2024-01-01
    """
    from ehrbert.commands.forecasting import Question, answer
    from ehrbert.commands.predict import layout_of

    question = Question(model, source, as_of, years, revision, options)
    answer(question, layout_of(draws, seed), out, overwrite=overwrite, keep=False)
