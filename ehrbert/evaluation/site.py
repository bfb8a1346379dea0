"""How a site's data differs from what a model was trained on, and the correction of its forecasts for that site."""

from typing import Any

import numpy as np
import pandas as pd

from ehrbert.model.forecasting_ehrbert import entries_of, point_forecasts, run_model, spread_terms
from ehrbert.model.processing_ehrbert import INPUT_OF_KIND, EHRBertProcessor
from ehrbert.model.records_ehrbert import Pile, Windows, run_starts
from ehrbert.study import Study
from ehrbert.training.calibration import conformal_quantiles
from ehrbert.training.vocabulary import MIN_LABELS, MIN_PEOPLE, age_range, measurement_scales

SHIFTS = ["measurement", "unit", "people", "training_mean", "training_sd", "mean", "sd", "shift_in_sd"]
SLOPE_SD = 0.25  # how far from 1 a slope is expected to be, before a site's labels say more


def unknown_codes(processor: EHRBertProcessor, study: Study, windows: Windows) -> pd.DataFrame:
    """For each kind of input, the events of these histories whose code, or unit, the model does not know."""
    records = study.cohort.records
    counts, known = processor.count_items(records, windows)
    kinds = [INPUT_OF_KIND.get(kind) for *_, kind in records.items]
    table = pd.DataFrame({"kind": kinds, "events": counts, "unknown_events": counts * ~known})
    table = table[table["events"] > 0].groupby("kind", as_index=False).sum()
    return table.assign(share=table["unknown_events"] / table["events"])


def measurement_shifts(processor: EHRBertProcessor, study: Study, windows: Windows) -> pd.DataFrame:
    """Each person's latest value by the cut-off, summed up as in training. A rare measurement is left out."""
    pile = Pile()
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


def recalibrate(model: Any, processor: EHRBertProcessor, study: Study, rows: np.ndarray) -> dict[str, dict[str, Any]]:
    """A new line and new error quantiles, from the cohort's `rows`, for each target that has enough labels there."""
    cohort = study.cohort
    encoded = processor.encode(cohort.records, cohort.windows[rows])
    logits = run_model(model, encoded, np.arange(len(rows)))
    labels = processor.scale(cohort.labels[rows][:, [cohort.target_names.index(n) for n in processor.target_names]])
    fits = [dict(processor.calibration[entry["name"]]) for entry in entries_of(processor)]
    enough = np.flatnonzero((~np.isnan(labels)).sum(axis=0) >= MIN_LABELS)
    if not len(enough):
        return {}
    for target in enough:
        known = ~np.isnan(labels[:, target])
        fits[target] |= _line(logits[known, target].astype(np.float64), labels[known, target].astype(np.float64))
        if "ages" in fits[target]:
            (low, high), here = fits[target]["ages"], age_range(cohort.records, cohort.windows[rows[known]])
            fits[target]["ages"] = [min(low, here[0]), max(high, here[1])]
    shift, slope, weights = (np.array([fit[key] for fit in fits]) for key in ("shift", "slope", "spread_weights"))
    errors = labels - processor.scale(point_forecasts(processor, shift + slope * logits))
    scaled = errors / np.exp((spread_terms(encoded.evidence, logits) * weights).sum(axis=-1))
    quantiles = conformal_quantiles(scaled[:, enough], np.ones(len(rows)), cohort.windows.person[rows])
    return {
        processor.target_names[target]: fits[target] | {"quantiles": row.round(5).tolist()}
        for target, row in zip(enough, quantiles, strict=True)
    }


def _line(forecast: np.ndarray, label: np.ndarray) -> dict[str, float]:
    """Least squares with the slope drawn toward 1, and never below 0: that would turn the ranking of people over."""
    centred, error = forecast - forecast.mean(), label - forecast
    slope = max(1 + centred @ error / (centred @ centred + error.var() / SLOPE_SD**2 + 1e-12), 0)
    return {"shift": round(float(label.mean() - slope * forecast.mean()), 5), "slope": round(float(slope), 5)}
