"""A classifier's predictions as a file, in the columns of MEDS."""

import logging
import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import ClassLabel, Dataset
from scipy.special import softmax
from transformers.trainer_utils import PredictionOutput

from ehrbert.errors import EHRBertError
from ehrbert.output import check_file, staged_file
from ehrbert.spreadsheet import column_names, is_parquet, write_csv

log = logging.getLogger("ehrbert")
FIRST_COLUMNS = ["person_id", "index_age", "subject_id", "prediction_time"]


def write_predictions(
    dataset: Dataset, found: PredictionOutput, path: str | os.PathLike[str], *, overwrite: bool = False
) -> pd.DataFrame:
    """Write each row's label beside what a classification head made of it, and return that table.

    For yes-or-no labels, a twin `NAME.meds.parquet` is for `meds-evaluation`, which refuses any other column.

    Args:
        dataset: Rows of `build_dataset`, with an index file's labels.
        found: What `Trainer.predict` gave for them.
        path: A CSV file, or Parquet by its suffix. Only its owner can read it.
        overwrite: Replace earlier predictions there. No other file is ever replaced.
    """
    rows, feature = dataset.select_columns([*FIRST_COLUMNS, "labels"]).to_pandas(), dataset.features["labels"]
    label, table = rows["labels"].to_numpy(), rows[FIRST_COLUMNS].astype({"prediction_time": "datetime64[us]"})
    if not np.array_equal(found.label_ids, label):  # as the stock `Trainer` leaves them when it groups by length
        raise EHRBertError("these predictions are not in the order of the rows, so people would get each other's")
    logits = found.predictions
    if not isinstance(feature, ClassLabel):
        table = table.assign(float_value=label, predicted_float_value=logits[:, 0])
    elif feature.num_classes == 2:
        chance = softmax(logits, axis=1)[:, 1].astype(np.float32)
        table = table.assign(
            boolean_value=label == 1, predicted_boolean_value=chance >= 0.5, predicted_boolean_probability=chance
        )
    else:
        names, chances = np.array(feature.names), softmax(logits, axis=1)
        table = table.assign(categorical_value=names[label], predicted_categorical_value=names[chances.argmax(1)])
        table = table.assign(**{f"probability_{name}": chances[:, number] for number, name in enumerate(names)})
    first, twin = _paths(path)
    files = {first: table} | ({twin: table.drop(columns=FIRST_COLUMNS[:2])} if "boolean_value" in table else {})
    with ExitStack() as held:
        for file, frame in files.items():
            staged = held.enter_context(staged_file(file, overwrite=overwrite, is_earlier=_holds_predictions))
            frame.to_parquet(staged, index=False) if is_parquet(file) else write_csv(frame, staged)
    log.info("Wrote %s: personal data.", " and, for meds-evaluation, ".join(map(str, files)))
    return table


def check_predictions_file(path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Refuse before training a `path` that `write_predictions` would refuse after it, given `overwrite`."""
    for file in _paths(path):
        check_file(file, overwrite=overwrite, is_earlier=_holds_predictions)


def _paths(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    path = Path(path).expanduser()
    return path, path.with_name(f"{path.stem}.meds.parquet")


def _holds_predictions(path: Path) -> bool:
    names = set(column_names(path))
    return {"subject_id", "prediction_time"} <= names and any(name.startswith("predicted_") for name in names)
