"""How a site's data differs from what a model was trained on, and the correction of its forecasts for that site."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.features.tokens import INPUT_OF_KIND
from ehrbert.fitting.bends import with_bends
from ehrbert.fitting.intervals import with_correlations, with_quantiles
from ehrbert.fitting.vocabulary import MIN_LABELS, MIN_PEOPLE, age_range, measurement_scales
from ehrbert.forecast.calibration import Calibration
from ehrbert.forecast.inference import Regressor, run_model
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.study import Study
from ehrbert.timeline.arrays import ColumnBuffer, run_starts
from ehrbert.timeline.windows import Windows

SHIFTS = ["measurement", "unit", "people", "training_mean", "training_sd", "mean", "sd", "shift_in_sd"]
SLOPE_SD = 0.25  # how far from 1 a slope is expected to be, before a site's labels say more


def unknown_codes(processor: EHRBertProcessor, study: Study, windows: Windows) -> pd.DataFrame:
    """For each kind of input, the events of these histories whose code, or unit, the model does not know."""
    records = study.cohort.records
    counts, known = processor.unknown.by_item(records, windows)
    kinds = [INPUT_OF_KIND.get(kind) for *_, kind in records.items]
    table = pd.DataFrame({"kind": kinds, "events": counts, "unknown_events": counts * ~known})
    table = table[table["events"] > 0].groupby("kind", as_index=False).sum()
    return table.assign(share=table["unknown_events"] / table["events"])


def measurement_shifts(processor: EHRBertProcessor, study: Study, windows: Windows) -> pd.DataFrame:
    """Each person's latest value by the cut-off, summed up as in training. A rare measurement is left out."""
    pile = ColumnBuffer()
    for _, part, _ in study.cohort.records.histories(windows):
        readings = processor.concepts.read(part)
        readings = readings[readings.concept < len(processor.measurements)]
        readings = readings[np.argsort(readings.concept, kind="stable")]
        readings = readings[np.roll(run_starts(readings.concept, readings.person), -1)]
        pile.add(concept=readings.concept.astype(np.int32), value=readings.value)
    latest = pile.columns()
    names = {entry["code"]: entry["name"] for entry in processor.catalogue["targets"]}
    rows = []
    for number, entry in enumerate(processor.measurements):
        values = latest["value"][latest["concept"] == number].astype(np.float64)
        if len(values) >= MIN_PEOPLE:
            here = measurement_scales(values)
            shift = (here["mean"] - entry["mean"]) / entry["std"]
            scales = (entry["mean"], entry["std"], here["mean"], here["std"])
            rows.append((names.get(entry["code"], entry["code"]), entry["unit"], len(values), *scales, shift))
    return pd.DataFrame(rows, columns=SHIFTS)


def recalibrate(
    model: Regressor, processor: EHRBertProcessor, study: Study, rows: np.ndarray
) -> dict[str, dict[str, Any]]:
    """A new line and distribution from the cohort's `rows`, for each target with enough labels there."""
    cohort, calibration = study.cohort, Calibration.of(processor)
    windows = cohort.windows[rows]
    encoded = processor.encode(cohort.records, windows)
    logits = run_model(model, encoded, np.arange(len(rows)))
    columns = [cohort.target_names.index(name) for name in processor.target_names]
    labels, last = processor.scale(cohort.labels[rows][:, columns]), cohort.last_readings[rows][:, columns]
    enough = np.flatnonzero(pd.DataFrame(labels).groupby(windows.person).last().count() >= MIN_LABELS)
    if not len(enough):
        return {}
    for target in enough:
        known, ages = ~np.isnan(labels[:, target]), calibration.targets[target].ages
        shift, slope = _line(logits[known, target].astype(np.float64), labels[known, target].astype(np.float64))
        if ages:
            here = age_range(cohort.records, windows[known])
            ages = [min(ages[0], here[0]), max(ages[1], here[1])]
        calibration.targets[target] = replace(calibration.targets[target], shift=shift, slope=slope, ages=ages)
    fits = with_quantiles(calibration, encoded.evidence, logits, labels, np.ones(len(rows)), windows.person, enough)
    fits = with_bends(fits, encoded.evidence, logits, labels, last, np.ones(last.shape), np.zeros(len(rows), bool))
    fits = with_correlations(fits, encoded.evidence, logits, labels, windows.person)
    return {name: fit for number, (name, fit) in enumerate(fits.to_dict().items()) if number in enough}


def _line(forecast: np.ndarray, label: np.ndarray) -> tuple[float, float]:
    """Shift and slope by least squares. The slope is drawn toward 1, and never below 0: that would reverse people."""
    centred, error = forecast - forecast.mean(), label - forecast
    slope = max(1 + centred @ error / (centred @ centred + error.var() / SLOPE_SD**2 + 1e-12), 0)
    return round(float(label.mean() - slope * forecast.mean()), 5), round(float(slope), 5)
