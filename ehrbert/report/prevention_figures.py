"""The figures of who will develop each condition."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ehrbert.baselines.logistic import LOGISTIC
from ehrbert.evaluation.findings import Findings
from ehrbert.report import wording as w
from ehrbert.report.drawing import COLOURS, FAINT, GREY, MARKERS, REFERENCE, fit, label_grid, panels


def _panel_per_condition(found: Findings, points: pd.DataFrame) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    conditions = points.groupby("name", sort=False)
    across = 2 if conditions.ngroups in (1, 2, 4) else 3
    figure, grid = panels(conditions.ngroups, across, 1.9 if across == 2 else 1.6, top=0.5, gap=(0.5, 0.5))
    for axes, (name, _) in zip(grid, conditions, strict=True):
        axes.set_title(fit(found.conditions[str(name)], 96 // across))
    return figure, [(axes, own) for axes, (_, own) in zip(grid, conditions, strict=True)]


def _style(model: Any) -> dict[str, Any]:
    if model == LOGISTIC:
        return {"color": COLOURS[1], "label": "Logistic regression", "linewidth": 0.8, "linestyle": (0, (4, 1.5))}
    return {"color": COLOURS[0], "label": w.model_name(model), "zorder": 3}


def _legend(figure: Figure) -> None:
    lines = {line.get_label(): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=list(lines.values()), loc="upper center", ncols=len(lines), borderaxespad=0.2)


def condition_calibration(found: Findings, points: pd.DataFrame) -> Figure:
    figure, squares = _panel_per_condition(found, points)
    for axes, own in squares:
        top = min(115 * own[["expected", "observed"]].max(axis=None), 100) or 1
        axes.plot([0, top], [0, top], **REFERENCE)
        for model, some in own.groupby("model", sort=False):
            marker = MARKERS[model == LOGISTIC]
            axes.plot(100 * some["expected"], 100 * some["observed"], marker=marker, markersize=3, **_style(model))
        axes.set(xlim=(0, top), ylim=(0, top))
    _legend(figure)
    label_grid(figure, "Mean probability, %", "New cases, %")
    return figure


def decision_curves(found: Findings, points: pd.DataFrame) -> Figure:
    figure, squares = _panel_per_condition(found, points)
    for axes, own in squares:
        for model, some in own.groupby("model", sort=False):
            axes.plot(100 * some["cut"], 100 * some["net_benefit"], **_style(model))
        everyone = own.groupby("cut")["of_everyone"].first()
        axes.plot(100 * everyone.index, 100 * everyone, color=GREY, linewidth=0.8, label="Contact everyone")
        axes.axhline(0, color=FAINT, linewidth=1, zorder=0, label="Contact nobody")
        top = max(110 * own[["net_benefit", "of_everyone"]].max(axis=None), 0.1)
        axes.set(xlim=(0, None), ylim=(-0.1 * top, top))
    _legend(figure)
    label_grid(figure, "Probability from which a person is contacted, %", "Net benefit per 100 people")
    return figure
