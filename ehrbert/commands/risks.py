"""Each person's chance of each condition."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from ehrbert.checkpoint import Model
from ehrbert.commands.forecasting import Layout, Question, answer
from ehrbert.forecast.risks import COLUMNS, model_rules, risks_table
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.readers import Source

log = logging.getLogger("ehrbert")


def risks(
    model: Model,
    source: Source,
    out: str | os.PathLike[str] | None = None,
    *,
    as_of: Any = None,
    years: float | Sequence[float] | None = None,
    conditions: Mapping[str, str] | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """For each person and condition, whether it is present today, and its probability in the label window.

    Args:
        model, revision: A checkpoint's folder or Hub id, and its branch, tag or commit there.
        source: An export's path or database URL, a prepared folder, a DataFrame, or a dict of OMOP tables.
        out, overwrite: A file to write them to, as CSV or Parquet by its suffix, and whether to replace earlier ones.
        as_of, years: As in `predict`.
        conditions: Rules by name besides the model's own, such as `{"stage_2": "sbp >= 140 or dbp >= 90"}`.
        options: Those for reading a source.
    """
    question = Question(model, source, as_of, years, revision, options)
    return answer(question, layout_of(conditions), out, overwrite=overwrite)


def layout_of(conditions: Mapping[str, str] | None) -> Layout:
    def state_rules(processor: EHRBertProcessor) -> None:
        for condition in model_rules(processor, conditions).conditions:
            log.info("%s: %s", condition.name, condition.rule or "the model has none of its targets")

    return Layout("risks", partial(risks_table, more=conditions), list(COLUMNS).__eq__, state_rules)
