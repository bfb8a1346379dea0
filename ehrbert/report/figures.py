"""The report's figures. Every point is a group of people."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from ehrbert.evaluation.findings import Findings
from ehrbert.evaluation.subgroups import ALL_TARGETS
from ehrbert.report import wording as w
from ehrbert.report.drawing import (
    COLOURS,
    GREY,
    MARKERS,
    REFERENCE,
    WIDTH,
    Picture,
    fit,
    forest,
    label_grid,
    name_rows,
    panels,
    render,
)
from ehrbert.report.prevention_figures import condition_calibration, decision_curves

ROW = 0.155  # inches
TITLE_LETTERS = 96  # across the whole width


def draw_figures(found: Findings) -> dict[str, Picture]:
    """The figures that these findings have something to show in."""
    name, pooled = w.model_name(found.model), found.subgroups[found.subgroups["target"] == ALL_TARGETS]
    compared = found.metrics.dropna(subset="best_baseline")
    compared = compared[(compared["model"] != "mean") | (compared["best_baseline"] == "mean")]
    figures = [
        ("flow", _flow, found.flow, "Cohort flow", "Counts are rounded." * (found.disclosure.step > 1)),
        (
            "comparison",
            _comparison,
            compared if compared["model"].nunique() > 1 else compared[:0],
            "Each model against the best simple baseline",
            "Left of the dashed line is better. Bars are 95% paired bootstrap intervals; an open circle is the best "
            "baseline itself. The mean is drawn only where it is the best.",
        ),
        (
            "calibration",
            _calibration,
            found.calibration,
            f"Calibration of the forecasts ({', '.join(map(w.model_name, found.featured))})",
            "Each point is a group of people with like forecasts, with the 95% interval of their mean label. Points "
            "on the dashed line are well calibrated.",
        ),
        (
            "thresholds",
            _thresholds,
            found.threshold_points,
            f"Calibration of the threshold probabilities ({name})",
            "Each point is a group of people with like probabilities. Groups are joined until enough of their people "
            "lie on each side of the threshold.",
        ),
        (
            "conditions",
            condition_calibration,
            found.prevention.calibration,
            "Calibration among people without the condition today",
            "Each point is a group of people with like probabilities. A group with few new cases joins the next.",
        ),
        (
            "decisions",
            decision_curves,
            found.prevention.decisions,
            "Decision curves",
            "Net benefit is the new cases that are reached, less the other people who are contacted, each weighted "
            "by the odds of the probability on the axis. Higher is better. The curves are smoothed, and end where few "
            "people are left.",
        ),
        (
            "subgroups",
            _subgroups,
            pooled if len(pooled) > 1 else pooled[:0],
            f"Error, bias and coverage by group, over all targets ({name})",
            "Error and bias are in units of each target's RMSE among everyone. Bars are 95% intervals; coverage is "
            "left out where it would reveal a small count.",
        ),
        (
            "training",
            _training,
            found.curves,
            "Training curves",
            "Loss on each model's own scale, with a line for each fold. Curves of different models do not compare.",
        ),
    ]
    return {
        key: Picture(title, caption, render(draw, found, table))
        for key, draw, table, title, caption in figures
        if len(table)
    }


def _square_per_target(found: Findings, points: pd.DataFrame) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """Each panel has its title, and comes with its target's points."""
    targets = points.groupby("target", sort=False)
    across = min(max(targets.ngroups, 2), 4)
    figure, grid = panels(targets.ngroups, across, 4.8 / across)
    for axes, (target, _) in zip(grid, targets, strict=True):
        entry = found.targets[str(target)]
        lines = (fit(text, TITLE_LETTERS // across) for text in (entry["label"], w.unit_name(entry["unit"])))
        axes.set_title("\n".join(lines).strip())
    return figure, [(axes, own) for axes, (_, own) in zip(grid, targets, strict=True)]


def _flow(found: Findings, flow: pd.DataFrame) -> Figure:
    steps = [(w.capital(row.step), row.people, f"Left out: {w.count(row.excluded)}") for row in flow.itertuples()]
    if not found.scored_all:
        steps.append(
            ("Held out and scored" if found.is_held_out else "Scored", found.scored, "The rest: used for fitting")
        )
    box, pitch = 0.42, 0.64
    figure = Figure(figsize=(WIDTH, pitch * len(steps) - 0.1))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH), ylim=(pitch * len(steps) - 0.16, -0.06))
    axes.set_axis_off()
    arrow = {"arrowstyle": "-|>", "color": GREY, "linewidth": 0.7, "shrinkA": 0, "shrinkB": 0}
    for place, (step, people, aside) in enumerate(steps):
        top = place * pitch
        axes.add_patch(Rectangle((0.3, top), 4.3, box, facecolor="#eef4f9", edgecolor=COLOURS[0], linewidth=0.7))
        axes.text(2.45, top + 0.17, f"{w.count(people)} people", ha="center", weight="bold")
        axes.text(2.45, top + 0.33, fit(step, 80), ha="center")
        if place:
            middle = top - (pitch - box) * 0.62
            axes.annotate("", (2.45, top), (2.45, top - pitch + box), arrowprops=arrow)
            axes.annotate("", (4.9, middle), (2.45, middle), arrowprops=arrow)
            axes.text(4.97, middle, aside, va="center")
    return figure


def _comparison(found: Findings, metrics: pd.DataFrame) -> Figure:
    models, targets = list(metrics["model"].unique()), metrics.groupby("target", sort=False)
    across = min(targets.ngroups, 4)
    figure, grid = panels(targets.ngroups, across, ROW * len(models) + 0.1, left=1.05, top=0.25, gap=(0.25, 0.55))
    for place, (axes, (target, own)) in enumerate(zip(grid, targets, strict=True)):
        rows, best = own["model"].map(models.index), own["model"] == own["best_baseline"]
        scale = 100 / (own["rmse"] - own["difference"]).replace(0, np.nan)
        value, low, high = ((own[f"difference{end}"] * scale)[~best] for end in ("", "_low", "_high"))
        colours = np.where(own["model"].isin(found.featured), COLOURS[0], GREY)[~best]
        forest(axes, rows[~best], value, low, high, colours.tolist())
        axes.plot([0] * best.sum(), rows[best], "o", color=GREY, markerfacecolor="white", markeredgewidth=0.8)
        axes.axvline(0, **REFERENCE)
        name_rows(
            axes,
            range(len(models)),
            [] if place % across else [fit(w.model_name(name), 18) for name in models],
            len(models),
        )
        axes.set_title(fit(found.targets[target]["label"], TITLE_LETTERS // across))
    label_grid(figure, "RMSE above the best baseline's, %")
    return figure


def _calibration(found: Findings, points: pd.DataFrame) -> Figure:
    figure, squares = _square_per_target(found, points)
    for axes, own in squares:
        for number, model in enumerate(found.featured):
            some = own[own["model"] == model]
            x, y, margin = some["forecast"], some["observed"], some["margin"]
            axes.vlines(x, y - margin, y + margin, color=COLOURS[number], linewidth=0.8)
            axes.plot(x, y, MARKERS[number], color=COLOURS[number], markersize=2.8, label=w.model_name(model))
        ends = [*axes.get_xlim(), *axes.get_ylim()]
        limits = (min(ends), max(ends))
        axes.plot(limits, limits, **REFERENCE)
        axes.set(xlim=limits, ylim=limits)
    if len(found.featured) > 1:
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="lower right", ncols=2, handletextpad=0)
    label_grid(figure, "Mean forecast", "Mean label")
    return figure


def _thresholds(found: Findings, points: pd.DataFrame) -> Figure:
    figure, squares = _square_per_target(found, points)
    for axes, own in squares:
        axes.plot([0, 100], [0, 100], **REFERENCE)
        for number, (_, some) in enumerate(own.groupby(["high", "value"], sort=False)):
            axes.plot(
                100 * some["expected"],
                100 * some["observed"],
                marker=MARKERS[number % len(MARKERS)],
                color=COLOURS[number % len(COLOURS)],
                markersize=2.8,
                linewidth=0.8,
                label=w.threshold_name(*some[["high", "value"]].iloc[0]),
            )
        axes.set(xlim=(0, 100), ylim=(0, 100))
        axes.legend(loc="upper left", handlelength=1, handletextpad=0.4, borderaxespad=0, labelspacing=0.2)
    label_grid(figure, "Mean probability, %", "People beyond the threshold, %")
    return figure


def _subgroups(_: Findings, scores: pd.DataFrame) -> Figure:
    starts = (scores["heading"] != scores["heading"].shift(fill_value="")).to_numpy()
    rows = np.arange(len(scores)) + starts.cumsum()
    shown = {"rmse": ("Relative RMSE", 1), "bias": ("Relative bias", 0), "coverage": ("90% interval held", 0.9)}
    shown = {score: panel for score, panel in shown.items() if scores[score].notna().any()}
    figure, grid = panels(len(shown), len(shown), ROW * (rows[-1] + 1), left=2.0, top=0.25, gap=(0.3, 0))
    for axes, (score, (title, ideal)) in zip(grid, shown.items(), strict=True):
        forest(axes, rows, scores[score], scores[f"{score}_low"], scores[f"{score}_high"])
        axes.axvline(ideal, **REFERENCE)
        names = [fit(w.capital(group), 34) for group in scores["group"]]
        name_rows(axes, rows, names if axes is grid[0] else [], rows[-1] + 1)
        axes.set_title(title)
        if score == "coverage":
            axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for row, heading in zip(rows[starts] - 1, scores["heading"][starts], strict=True):
        grid[0].text(
            -0.03, row, heading, ha="right", va="center", weight="bold", transform=grid[0].get_yaxis_transform()
        )
    return figure


def _training(_: Findings, curves: pd.DataFrame) -> Figure:
    stages = curves.groupby(["model", "stage"], sort=False)
    across = min(max(stages.ngroups, 2), 4)
    figure, grid = panels(stages.ngroups, across, 1.3, left=0.7, gap=(0.55, 0.65))
    for axes, ((model, stage), own) in zip(grid, stages, strict=True):
        for fold, some in own.groupby("fold"):
            for number, people in enumerate(("training", "tuning")):
                line = some.dropna(subset=f"{people}_loss")
                label = w.capital(people) if fold == own["fold"].min() else None
                style: dict = {"color": COLOURS[number], "marker": MARKERS[number] * (len(line) < 10), "linewidth": 0.8}
                axes.plot(line["epoch"], line[f"{people}_loss"], label=label, **style)
        axes.set_xlim(left=0)
        axes.set_title(f"{w.model_name(str(model))}\n{stage}")
    grid[0].legend()
    label_grid(figure, "Epoch", "Loss")
    return figure
