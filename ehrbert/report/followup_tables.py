"""The tables of what became of everyone, and of the scores under other assumptions."""

from typing import Any

import pandas as pd

from ehrbert.baselines.tabular import SIMPLE_MODELS
from ehrbert.cohort.followup import OUTCOMES
from ehrbert.evaluation.attrition import ANY_TARGET
from ehrbert.evaluation.findings import Findings
from ehrbert.evaluation.sensitivity import FORWARD, HORIZON, TREATMENT, WEIGHTED
from ehrbert.report import wording as w
from ehrbert.report.data_tables import characteristics
from ehrbert.report.score_tables import places_of
from ehrbert.report.table import Table


def outcomes(found: Findings) -> Table:
    note = (
        "People (%). Died: by the end of the label window, without a reading in it. Record ends: no observation period "
        "reaches the window's end or, for someone without such periods, there is no event from its start on."
    )
    note += "" if found.has_deaths else " The source records no deaths, so anyone who died is counted elsewhere."
    return _outcomes(found, found.outcomes, "What became of everyone who was eligible", note)


def forward_outcomes(found: Findings) -> Table | None:
    title = "What became of people after the forward cut-off"
    return None if found.forward_outcomes is None else _outcomes(found, found.forward_outcomes, title, "People (%).")


def _outcomes(found: Findings, table: pd.DataFrame, title: str, note: str) -> Table:
    rows = [
        [
            "",
            "Any target" if target == ANY_TARGET else found.targets[str(target)]["label"],
            w.count(own["eligible"].iloc[0]),
            *map(w.count_and_share, own["people"], own["share"]),
        ]
        for target, own in table.groupby("target", sort=False)
    ]
    return Table.of(title, ["Reading of", "Eligible", *map(w.capital, OUTCOMES)], rows, note)


def by_outcome(found: Findings) -> Table:
    note = "People (%) or mean (SD), by whether any target was measured in the label window. Small groups are left out."
    return characteristics(found, found.by_outcome, "The eligible people at the cut-off, by what became of them", note)


def _rows(found: Findings, *analyses: str) -> pd.DataFrame:
    """Those of the targets that the page's model is scored on."""
    table, usual = found.sensitivity, found.metrics[found.metrics["model"] == found.model]
    table = table[table["analysis"].isin(analyses)]
    return usual[["target", "rmse"]].rename(columns={"rmse": "usual_rmse"}).merge(table, on="target")


def _beside_baseline(found: Findings, table: pd.DataFrame) -> list[tuple[Any, list[str]]]:
    """Each row of the page's model, with the cells for its RMSE, its bias, and the best baseline's RMSE there."""
    keys, cells = ["target", "group", "years"], []
    best = table[table["model"].isin(set(SIMPLE_MODELS) - {found.model})].sort_values("rmse").drop_duplicates(keys)
    own = table[table["model"] == found.model].merge(
        best[[*keys, "model", "rmse"]], "left", keys, suffixes=("", "_best")
    )
    for row in own.itertuples():
        places = places_of(found, row.target)
        baseline = (
            ""
            if pd.isna(row.rmse_best)
            else f"{w.number(row.rmse_best, places)} ({w.model_name(row.model_best).lower()})"
        )
        rmse = w.interval(row.rmse, row.rmse_low, row.rmse_high, places)
        cells.append((row, [rmse, w.interval(row.bias, row.bias_low, row.bias_high, places, signed=True), baseline]))
    return cells


SCORES = ["RMSE (95% CI)", "Bias (95% CI)", "Best baseline's RMSE"]


def weighted(found: Findings) -> Table:
    rows = [
        ["", w.with_unit(found.targets[row.target]), w.number(row.usual_rmse, places_of(found, row.target)), *cells]
        for row, cells in _beside_baseline(found, _rows(found, WEIGHTED))
    ]
    note = (
        "Each label is weighted by one over its chance of being measured, so that the scores stand for all eligible "
        "people who did not die first. That chance is estimated from what was known at the cut-off, so the weights "
        "cannot correct for other reasons, and the intervals take them as fixed."
    )
    title = f"Scores weighted for who was measured ({w.model_name(found.model)})"
    return Table.of(title, ["Target", "RMSE without weights", *SCORES], rows, note)


def treatment(found: Findings) -> Table:
    rows = [
        [w.with_unit(found.targets[row.target]), w.capital(row.group), w.count(row.people), *cells]
        for row, cells in _beside_baseline(found, _rows(found, TREATMENT))
    ]
    note = (
        "Started: such a drug, or another product or strength of one, was first recorded after the cut-off and by the "
        "end of the label window. The groups differ in more than treatment, so the difference is not its effect."
    )
    title = f"Scores by whether treatment started after the cut-off ({w.model_name(found.model)})"
    return Table.of(title, ["Group", "People", *SCORES], rows, note)


def forward(found: Findings) -> Table:
    table = _rows(found, FORWARD)
    rows = [
        [
            "",
            w.with_unit(found.targets[row.target]),
            w.number(row.usual_rmse, places_of(found, row.target)),
            w.count(row.people),
            *cells,
            w.percent(row.coverage, row.coverage_floor),
        ]
        for row, cells in _beside_baseline(found, table[table["years"] == found.design.gap_years])
    ]
    note = "No model was fitted again. Ridge and boosted trees were fitted to windows of the usual cut-off alone."
    title = f"Scores from a cut-off that does not look ahead ({w.model_name(found.model)})"
    return Table.of(
        title, ["Target", "RMSE from the usual cut-off", "People", *SCORES, "90% interval held"], rows, note
    )


def horizons(found: Findings) -> Table:
    table, rows = _rows(found, HORIZON, FORWARD), []
    years = sorted(table["years"][table["model"] == found.model].unique())
    for target, own in table.groupby("target", sort=False) if len(years) > 1 else ():
        rmse, places = (
            own.pivot(index="model", columns="years", values="rmse").reindex(columns=years),
            places_of(found, str(target)),
        )
        heading, people = w.with_unit(found.targets[str(target)]), own.groupby("years")["people"].first().reindex(years)
        for model in (name for name in dict.fromkeys((found.model, "mixed", "last_value")) if name in rmse.index):
            rows.append([heading, w.model_name(model), *(w.number(value, places) for value in rmse.loc[model])])
        rows.append([heading, "People", *(w.WITHHELD if pd.isna(count) else w.count(count) for count in people)])
    start = "forward cut-off" if found.design.counts_back else "cut-off"
    note = f"By the years from the {start} to the start of the label window. Each horizon has the people measured then."
    return Table.of("RMSE by horizon", ["", *map(w.years, years)], rows, note)
