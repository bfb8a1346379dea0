"""The tables of how well the models did."""

from typing import Any

import pandas as pd

from ehrbert.evaluation.findings import Findings
from ehrbert.evaluation.importance import MOST_WINDOWS, READINGS
from ehrbert.evaluation.subgroups import ALL_TARGETS
from ehrbert.report import wording as w
from ehrbert.report.data_tables import TARGETS_ACROSS
from ehrbert.report.table import Table


def places_of(found: Findings, target: str) -> int:
    return w.decimals(found.metrics["rmse"][found.metrics["target"] == target].min())


def _featured(found: Findings) -> list[Any]:
    return [row for model in found.featured for row in found.metrics[found.metrics["model"] == model].itertuples()]


def _heading(found: Findings, row: Any) -> str:
    return w.model_name(row.model) if len(found.featured) > 1 else ""


def _coverage(row: Any) -> str:
    return "" if pd.isna(row.interval_width) else w.percent(row.coverage, row.coverage_floor)


def verdict(row: Any) -> str:
    if pd.isna(row.best_baseline) or row.best_baseline == row.model:
        return ""
    baseline = w.model_name(row.best_baseline).lower()
    if row.difference_high < 0 or row.difference_low > 0:
        size = w.percent(abs(1 - row.ratio))
        return f"Better: {size} less error than {baseline}" if row.ratio < 1 else f"Worse: {size} more than {baseline}"
    return f"No clear difference from {baseline}"


def summary(found: Findings) -> Table:
    rows = []
    for row in _featured(found):
        entry = found.targets[row.target]
        error = f"{w.number(row.mae, w.decimals(row.mae, 2))} {w.unit_name(entry['unit'])}"
        explained = "none" if row.r2 <= 0 else w.percent(row.r2)
        cells = [entry["label"], verdict(row), error, explained, _coverage(row), w.count(row.people)]
        rows.append([_heading(found, row), *cells])
    header = ["Forecast", "Against the best simple baseline", "Off on average by", "Variation explained"]
    note = (
        "Better and worse mean that the 95% interval of the paired difference in root mean squared error (RMSE) "
        "excludes zero. Variation explained is R²."
    )
    return Table.of("How good each forecast is", [*header, "90% interval held", "People"], rows, note, text=2)


def ranking(found: Findings) -> Table:
    rows = [
        [
            "",
            w.model_name(row.model),
            *("" if pd.isna(value) else w.number(value, 3) for value in (row.ratio, row.minmax_rmse, row.r2)),
            *("" if pd.isna(row.ratio) else f"{times} of {row.targets} targets" for times in (row.better, row.worse)),
        ]
        for row in found.ranking.itertuples()
    ]
    header = ["Model", "RMSE ÷ best baseline's", "Min-max RMSE", "R²", "Clearly better on", "Clearly worse on"]
    note = "Means over targets. The best baseline is chosen for each target, on the people who were scored."
    return Table.of("The models over all targets", header, rows if len(rows) > 1 else [], note)


def comparison(found: Findings) -> Table:
    rows = []
    for row in found.metrics.itertuples():
        places = places_of(found, row.target)
        difference = w.interval(row.difference, row.difference_low, row.difference_high, places + 1, signed=True)
        rows.append(
            [
                f"{w.with_unit(found.targets[row.target])} ({w.about(row.people, found.disclosure.step)} people)",
                w.model_name(row.model),
                w.interval(row.rmse, row.rmse_low, row.rmse_high, places),
                w.number(row.rmse_sd, places) if found.folds > 1 and found.command == "compare" else "",
                w.number(row.mae, places),
                w.number(row.r2, 2),
                "" if pd.isna(row.best_baseline) else "best baseline" if row.best_baseline == row.model else difference,
            ]
        )
    header = ["Model", "RMSE (95% CI)", "SD over folds", "MAE", "R²", "RMSE less the best baseline's (95% CI)"]
    note = "MAE is the mean absolute error. Intervals come from a bootstrap of people, paired between the models."
    return Table.of("Every model on every target", header, rows, note)


def distributions(found: Findings) -> Table:
    rows = []
    for row in found.metrics.dropna(subset="crps").itertuples():
        places, difference = (
            places_of(found, row.target),
            (row.crps_difference, row.crps_difference_low, row.crps_difference_high),
        )
        against = (
            "best baseline" if row.crps_baseline == row.model else w.interval(*difference, places + 1, signed=True)
        )
        cells = [w.number(row.crps, places), against, _coverage(row), w.number(row.interval_width, max(places - 1, 0))]
        rows.append([w.with_unit(found.targets[row.target]), w.model_name(row.model), *cells])
    header = ["Model", "CRPS", "CRPS less the best baseline's (95% CI)", "90% interval held", "Mean width"]
    note = (
        "The continuous ranked probability score (CRPS) is the error of a whole forecast distribution, in the target's "
        "unit. A baseline's distribution is that of its errors on people with a like forecast who were not scored."
    )
    return Table.of("Every model's forecast distributions", header, rows, note)


def own_models(found: Findings) -> Table:
    rows = [
        [
            w.model_name(row.model),
            w.with_unit(found.targets[row.target]),
            w.number(row.rmse, places),
            w.number(row.rmse - row.over_ehrbert, places),
            w.interval(row.over_ehrbert, row.over_ehrbert_low, row.over_ehrbert_high, places + 1, signed=True),
        ]
        for model in found.own_models
        for row in found.metrics[found.metrics["model"] == model].dropna(subset="over_ehrbert").itertuples()
        for places in [places_of(found, row.target)]
    ]
    header = ["Target", "Its RMSE", "EHRBert's RMSE", "Difference (95% CI)"]
    note = "A difference above zero favours EHRBert. Intervals come from the same paired bootstrap of people."
    return Table.of("The added models against EHRBert", header, rows, note)


def inputs(found: Findings) -> Table:
    names, rows = [name for name in found.inputs["target"].unique() if name != ALL_TARGETS][:TARGETS_ACROSS], []
    for (heading, name), own in found.inputs.groupby(["heading", "input"], sort=False):
        rise = 100 * own.set_index("target")[["rise", "margin"]]
        overall = rise.loc[ALL_TARGETS]
        label = found.targets[name]["short"] if heading == READINGS and name in found.targets else w.capital(name)
        each = (
            [w.number(value, 1, signed=True) for value in rise["rise"][names]] if len(names) > 1 else [""] * len(names)
        )
        rows.append([heading, label, w.margin(overall["rise"], overall["margin"], 1, signed=True), *each])
    header = ["Without", "All targets (95% CI)", *(found.targets[name]["short"] for name in names)]
    note = (
        f"The rise in RMSE, in percent, when up to {MOST_WINDOWS:,} of the scored people are forecast again without "
        "one input. Age, sex, race and ethnicity are exchanged between people. The model is not fitted again, so this "
        "shows what it relies on: an input that others stand in for scores low, and none of it is a cause."
    )
    return Table.of(f"Which inputs matter ({w.model_name(found.model)})", header, rows, note)


def errors_by_model(found: Findings) -> Table:
    rows = [
        ["", w.with_unit(found.targets[target])]
        + [w.number(value, places_of(found, target)) for value in own.set_index("model")["rmse"].reindex(found.models)]
        for target, own in found.metrics.groupby("target", sort=False)
    ]
    return Table.of("RMSE of each model", ["Target", *map(w.model_name, found.models)], rows)


def calibration(found: Findings) -> Table:
    rows = []
    for row in _featured(found):
        places = places_of(found, row.target)
        rows.append(
            [
                _heading(found, row),
                w.with_unit(found.targets[row.target]),
                w.margin(row.bias, row.bias_margin, places, signed=True),
                w.margin(row.slope, row.slope_margin, 2),
                _coverage(row),
                "" if pd.isna(row.interval_width) else w.number(row.interval_width, max(places - 1, 0)),
            ]
        )
    header = ["Target", "Bias (95% CI)", "Slope (95% CI)", "90% interval held", "Mean width"]
    note = (
        "Bias is the forecast less the label, ideally 0. The slope is of the label on the forecast, ideally 1; "
        "below 1, forecasts are too extreme."
    )
    return Table.of("Calibration and interval coverage", header, rows, note)


def thresholds(found: Findings) -> Table:
    rows = [
        [
            w.with_unit(found.targets[row.target]),
            w.threshold_name(row.high, row.value),
            w.count(row.n),
            w.percent(row.expected),
            w.percent(row.observed),
            w.number(row.auroc, 2),
            w.number(row.brier, 2),
        ]
        for row in found.thresholds.itertuples()
    ]
    header = ["Threshold", "People", "Expected", "Observed", "AUROC", "Brier score"]
    note = (
        "All adults are counted, wherever their last reading was. A threshold is left out where few people lie on one "
        "side of it, or between it and another."
    )
    return Table.of("Probabilities of being beyond a threshold", header, rows, note)


def subgroups(found: Findings, target: str = ALL_TARGETS) -> Table:
    own = found.subgroups[found.subgroups["target"] == target]
    has_intervals = found.metrics["interval_width"][found.metrics["model"] == found.model].notna().any()
    places = 2 if target == ALL_TARGETS else places_of(found, target)
    rows = []
    for row in own.itertuples():
        coverage = w.percent(row.coverage, row.coverage_floor)
        if pd.notna(row.coverage):
            coverage += f" ({100 * row.coverage_low:.0f} to {100 * row.coverage_high:.0f})"
        rows.append(
            [
                row.heading,
                w.capital(row.group),
                w.count(row.n),
                w.interval(row.rmse, row.rmse_low, row.rmse_high, places),
                w.interval(row.bias, row.bias_low, row.bias_high, places, signed=True),
                coverage if has_intervals else "",
            ]
        )
    if target != ALL_TARGETS:
        header = ["Group", "People", "RMSE (95% CI)", "Bias (95% CI)", "90% interval held"]
        return Table.of(f"{w.with_unit(found.targets[target])}, by group", header, rows)
    header = ["Group", "People", "Relative RMSE (95% CI)", "Relative bias (95% CI)", "90% interval held"]
    note = (
        "Each error is divided by its target's RMSE among everyone, so 1.10 is an error 10% larger than usual. "
        "A positive bias is a forecast that is too high."
    )
    return Table.of("Error, bias and coverage by group, over all targets", header, rows, note)


def recalibration(found: Findings) -> Table:
    rows = []
    for row in found.site.get("recalibration", pd.DataFrame()).itertuples():
        places = w.decimals(row.rmse_after)
        rows.append(
            [
                "",
                w.with_unit(found.targets[row.target]),
                w.count(row.people),
                w.number(row.shift, places, signed=True),
                w.number(row.slope, 2),
                w.number(row.rmse_before, places),
                w.number(row.rmse_after, places),
                w.percent(row.coverage_before, row.coverage_before_floor),
                w.percent(row.coverage_after, row.coverage_after_floor),
            ]
        )
    header = ["Target", "People", "Shift", "Slope", "RMSE before", "RMSE after", "Held before", "Held after"]
    return Table.of("Recalibration and its effect", header, rows, "Held: the coverage of the 90% interval.")
