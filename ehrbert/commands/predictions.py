"""`--predictions`: each scored person's labels, and every model's forecasts of them."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from ehrbert.errors import EHRBertError
from ehrbert.evaluation.experiment import Experiment
from ehrbert.output import staged_file
from ehrbert.spreadsheet import column_names, write_in_parts

log = logging.getLogger("ehrbert")
COLUMNS = ["person_id", "as_of", "age", "fold", "model", "target", "unit", "label", "last_value"]
COLUMNS += ["forecast", "lower", "upper", "crps"]
ROWS_AT_ONCE = 10_000  # scored ones
RESULT_FILES = (
    "metrics",
    "thresholds",
    "conditions",
    "decision_curves",
    "folds",
    "cohort",
    "followup",
    "sensitivity",
    "audit",
    "unknown",
    "shifts",
    "recalibration",
    "report",
    "model",
    "tables",
    "figures",
)


@contextmanager
def predictions_file(
    file: str | os.PathLike[str] | None, out: Path, *, overwrite: bool
) -> Iterator[Callable[[Experiment], None]]:
    """Yield a function that writes `file`, if there is one. A bad name is refused now, and not after the work."""
    if file is None:
        yield lambda experiment: None
        return
    path = Path(file).expanduser()
    if path.resolve().is_relative_to(out.resolve()):
        first = next(iter(path.resolve().relative_to(out.resolve()).parts), "model")
        if Path(first).stem in RESULT_FILES:
            raise EHRBertError(f"--predictions {path}: that place belongs to the result; name another file")
    with staged_file(path, overwrite=overwrite, is_earlier=lambda old: column_names(old) == COLUMNS) as staged:
        yield lambda experiment: write_in_parts(_tables(experiment), staged)
    log.info("Wrote %s, which holds personal data.", path)


def _tables(experiment: Experiment) -> Iterator[pd.DataFrame]:
    """A row for each label and each model that forecast it."""
    study, cohort, models = (
        experiment.study,
        experiment.study.cohort,
        pd.Index(list(experiment.forecasts), dtype="string"),
    )
    windows, last = cohort.windows[experiment.rows], cohort.last_readings[experiment.rows]
    targets, units = (pd.Index([entry[key] for entry in cohort.targets], dtype="string") for key in ("name", "unit"))
    days = windows.cutoff if study.data.dated else np.full(len(windows), np.nan)
    age = np.ceil(cohort.records.age(windows) * 1e4) / 1e4  # so that, as an index age, it falls on the same day
    for start in range(0, max(len(windows), 1), ROWS_AT_ONCE):
        some = slice(start, start + ROWS_AT_ONCE)
        labels, found = experiment.labels[some], [forecasts[some] for forecasts in experiment.forecasts.values()]
        mean, *others = (
            np.stack(
                [np.full(labels.shape, np.nan) if (values := getattr(one, part)) is None else values for one in found],
                axis=2,
            )
            for part in ("mean", "lower", "upper", "crps")
        )
        cells = row, target, model = np.nonzero(~np.isnan(mean + labels[..., None]))
        row = row + start
        columns = [
            pd.array(study.person_ids[windows.person[row]], dtype="string"),
            days[row].astype("datetime64[D]").astype("datetime64[s]"),
            age[row],
            experiment.fold[row],
            *(names.array.take(place) for names, place in ((models, model), (targets, target), (units, target))),
            experiment.labels[row, target],
            last[row, target],
            *(values[cells] for values in (mean, *others)),
        ]
        yield pd.DataFrame(dict(zip(COLUMNS, columns, strict=True)))
