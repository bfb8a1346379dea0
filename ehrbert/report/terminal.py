"""Scores as plain text for the terminal."""

from typing import Any

import pandas as pd

COLUMNS_PER_BLOCK = 6


def scores_table(
    metrics: pd.DataFrame, targets: list[dict[str, Any]], *, paper_layout: bool, held_out: bool = True
) -> str:
    """With `paper_layout` a row is a model, as in the paper's Table II; otherwise a row is a target.

    `held_out` is whether the scored people are known to have been.
    """
    lines = (
        _by_model(metrics, targets)
        if paper_layout
        else _by_target(metrics, "held-out people" if held_out else "the people scored")
    )
    if unscored := [target["name"] for target in targets if target["name"] not in set(metrics["target"])]:
        lines.append(f"Too few labels to learn or score: {', '.join(unscored)}")
    return "\n".join(["", *lines])


def _by_target(metrics: pd.DataFrame, people: str) -> list[str]:
    models = list(metrics["model"].unique())
    first = metrics.groupby("target", sort=False).head(1).set_index("target")  # the model comes before the baselines
    table = first[["unit", "n"]].join(metrics.pivot(index="target", columns="model", values="rmse")[models])
    table["90% interval covers"] = first["coverage"].map("{:.0%}".format)
    return [f"RMSE on {people}", table.rename_axis(None).to_string(float_format="{:.2f}".format, na_rep="")]


def _by_model(metrics: pd.DataFrame, targets: list[dict[str, Any]]) -> list[str]:
    short = {target["name"]: target["short"] for target in targets}
    heading = {row.target: f"{short[row.target]} ({100 * row.missing_rate:.1f})" for row in metrics.itertuples()}

    def block(title: str, cells: pd.Series, means: pd.Series | None = None) -> list[str]:
        table = metrics.assign(cell=cells).pivot(index="model", columns="target", values="cell")
        table = table.loc[metrics["model"].unique(), list(heading)].rename(columns=heading)
        table = table if means is None else table.assign(Mean=means.map("{:.3f}".format))
        table = table.rename_axis(index=None, columns="Method (missing %)").fillna("")
        parts = (
            table.iloc[:, start : start + COLUMNS_PER_BLOCK] for start in range(0, table.shape[1], COLUMNS_PER_BLOCK)
        )
        return [title, *(part.to_string() for part in parts), ""]

    def cells(template: str) -> pd.Series:
        return metrics.apply(lambda row: template.format(**row, digits=3 if row["rmse"] < 1 else 2), axis=1)

    means = metrics.groupby("model").mean(numeric_only=True)
    title, minmax, clinical = "", "{minmax_rmse:.3f}", "{rmse:.{digits}f}"
    if metrics["rmse_sd"].notna().any():  # there are several folds
        title, minmax, clinical = (
            " (± SD over folds)",
            minmax + " (± {minmax_rmse_sd:.3f})",
            clinical + " (± {rmse_sd:.{digits}f})",
        )
    lines = block(f"Min-max RMSE{title}", cells(minmax), means["minmax_rmse"])
    lines += block(f"RMSE in clinical units{title}", cells(clinical))
    if "ratio" in metrics:
        difference = "{difference:+.{digits}f} [{difference_low:+.{digits}f}, {difference_high:+.{digits}f}]"
        title = "RMSE less the best baseline's [95% paired bootstrap interval]; the mean is of their ratio"
        lines += block(title, cells(difference), means["ratio"])
    return lines
