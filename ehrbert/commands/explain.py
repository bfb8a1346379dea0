"""One person's forecasts, and the events that moved them."""

import logging
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pandas as pd

from ehrbert.checkpoint import Model
from ehrbert.commands.forecasting import Question, open_inputs
from ehrbert.errors import EHRBertError
from ehrbert.evaluation.explanation import explain_person
from ehrbert.evaluation.provenance import is_simulated
from ehrbert.output import staged_file
from ehrbert.readers import Source
from ehrbert.report.person import event_text, is_person_page, person_page

log = logging.getLogger("ehrbert")


def explain(
    model: Model,
    source: Source,
    person: str | int,
    out: str | os.PathLike[str] | None = None,
    *,
    as_of: Any = None,
    years: float | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """A row for each target and each part of a person's history, with its effect on the forecast in clinical units.

    Args:
        model, revision: A checkpoint's folder or Hub id, and its branch, tag or commit there.
        source: An export's path or database URL, a prepared folder, a DataFrame, or a dict of OMOP tables.
        person: Their id, as it stands in the source.
        out, overwrite: An HTML page to write, and whether to replace an earlier one.
        as_of, years: As in `predict`. Of a person's several rows in an index file, the latest is explained.
        options: Those for reading a source.
    """
    path = None if out is None else Path(out).expanduser()
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise EHRBertError(f"{path}: the explanation is a web page, so its name must end in .html")
    with staged_file(path, overwrite=overwrite, is_earlier=is_person_page) if path else nullcontext() as staged:
        question = Question(model, source, as_of, years, revision, options)
        forecaster, data, index = open_inputs(question, staged and staged.parent)
        if len(forecaster.horizons) > 1:
            raise EHRBertError("--years: one horizon is explained at a time")
        found = explain_person(forecaster, data, str(person).strip(), index)
        found.attributions.insert(4, "event", list(map(event_text, found.attributions.itertuples())))
        if staged:
            staged.write_text(person_page(found, simulated=is_simulated(data)), encoding="utf-8")
    if path:
        log.info("Wrote %s, which holds personal data. Its effects are associations, not causes.", path)
    return found.attributions
