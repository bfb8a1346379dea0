"""The table of forecasts: a row for each person, horizon and target."""

import numpy as np
import pandas as pd

from ehrbert.forecast.forecasts import Threshold, rounded, rounded_in_agreement
from ehrbert.forecast.outlook import Outlook

CHANCE_DECIMALS = 4


def forecasts_table(outlook: Outlook) -> pd.DataFrame:
    """Every target of the catalogue has its rows, whether the model learnt it or not."""
    processor, rows = outlook.joint.calibration.processor, len(outlook.age)
    entries, found = (
        processor.catalogue["targets"],
        outlook.joint.calibration.distributions(outlook.mean, outlook.spread),
    )
    target, probabilities = np.tile(np.arange(len(entries)), rows), found.probabilities or {}

    def by_target(values: np.ndarray) -> np.ndarray:
        if np.array_equal(outlook.outputs, np.arange(len(entries))):
            return values.ravel()
        column = np.full((rows, len(entries)), np.nan)
        column[:, outlook.outputs] = values
        return column.ravel()

    mean = rounded_in_agreement(processor, found.mean)
    lower, upper = (rounded(processor, found.arrays()[end]) for end in ("lower", "upper"))
    columns = outlook.who(len(entries)) | {
        "target": pd.Index([entry["name"] for entry in entries]).array.take(target),
        "years": outlook.years.repeat(len(entries)),
        "forecast": by_target(mean),
        "lower": by_target(np.minimum(lower, mean)),
        "upper": by_target(np.maximum(upper, mean)),
        "unit": pd.Index([entry["unit"] for entry in entries]).array.take(target),
        "note": pd.Index(outlook.notes).array.take(outlook.note.ravel()),
        "last_value": _readable(outlook.last).ravel(),
        "years_since_last": outlook.years_since_last.round(2).ravel(),
    }
    places = dict(zip(processor.target_names, outlook.outputs, strict=True))
    for key, chances in probabilities.items():
        column, name = Threshold.column_and_target(key)
        if column not in columns:
            columns[column] = np.full(len(target), np.nan)
        of_adults = np.where(outlook.is_child, np.nan, chances)
        columns[column][places[name] :: len(entries)] = of_adults.round(CHANCE_DECIMALS)
    return pd.DataFrame(columns, copy=False)


def _readable(readings: np.ndarray) -> np.ndarray:
    """A mean of readings, or one in another unit, has many decimals."""
    return np.where(np.abs(readings) < 10, readings, readings.round(2))
