"""Forecasts for everyone in a source."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd

from ehrbert.checkpoint import Model
from ehrbert.commands.forecasting import Layout, Question, answer
from ehrbert.forecast import draws as drawing
from ehrbert.forecast.table import forecasts_table
from ehrbert.readers import Source

COLUMNS = ("person_id", "as_of", "age", "target", "years", "forecast", "lower", "upper", "unit", "note")
FURTHER_COLUMNS = ("last_value", "years_since_last", "p_ge_", "p_lt_")


def predict(
    model: Model,
    source: Source,
    out: str | os.PathLike[str] | None = None,
    *,
    as_of: Any = None,
    years: float | Sequence[float] | None = None,
    draws: int | None = None,
    seed: int = 0,
    revision: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Forecasts, in one row for each person, horizon and target.

    Args:
        model, revision: A checkpoint's folder or Hub id, and its branch, tag or commit there.
        source: An export's path or database URL, a prepared folder, a DataFrame, or a dict of OMOP tables.
        out, overwrite: A file to write them to, as CSV or Parquet by its suffix, and whether to replace earlier ones.
            With it, the source and a large table stay on disk beside that file, and not in memory.
        as_of: The last date that is read; by default each person's last event. An index file, as a path or a
            DataFrame, gives forecasts for each of its rows, in its order.
        years: How far ahead, as one number or several; by default the model's gap.
        draws, seed: Give so many joint draws for each person and horizon instead, with a column for each target.
        options: Those for reading a source.
    """
    question = Question(model, source, as_of, years, revision, options)
    return answer(question, layout_of(draws, seed), out, overwrite=overwrite)


def layout_of(draws: int | None, seed: int) -> Layout:
    if draws is None:
        return Layout("forecasts", forecasts_table, _are_forecasts)
    drawing.check_draws(draws, seed)
    make, check_size = partial(drawing.draws_table, draws=draws, seed=seed), partial(drawing.check_draws, draws, seed)
    return Layout("draws", make, _are_draws, rows=draws, check_size=check_size)


def _are_forecasts(columns: list[str]) -> bool:
    return tuple(name for name in columns if not name.startswith(FURTHER_COLUMNS)) == COLUMNS


def _are_draws(columns: list[str]) -> bool:
    return (*columns[:5], *columns[-1:]) == drawing.COLUMNS
