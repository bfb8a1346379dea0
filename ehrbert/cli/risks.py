from typing import Annotated, Any

import typer

from ehrbert.cli.options import AsOf, Model, OutFile, Overwrite, Revision, Source, Years, pairs_of, with_source_options


@with_source_options
def risks(
    model: Model,
    source: Source,
    out: OutFile,
    as_of: AsOf = None,
    years: Years = None,
    condition: Annotated[
        list[str] | None,
        typer.Option(help="One more condition, such as 'stage_2=sbp >= 140 or dbp >= 90'.", metavar="NAME=RULE"),
    ] = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
    *,
    options: dict[str, Any],
) -> None:
    """Give each person's chance of hypertension, diabetes, obesity and other conditions.

    Example: ehrbert risks run/model omop_export/ --out risks.csv
    """
    from ehrbert.commands.forecasting import Question, answer
    from ehrbert.commands.risks import layout_of

    layout = layout_of(pairs_of("--condition", "NAME=RULE", condition or []))
    answer(Question(model, source, as_of, years, revision, options), layout, out, overwrite=overwrite, keep=False)
