"""The tables of who and what was studied."""

import pandas as pd

from ehrbert.evaluation.findings import Findings
from ehrbert.report import wording as w
from ehrbert.report.table import Table

TARGETS_ACROSS = 12  # as many as fit on a page


def flow(found: Findings) -> Table:
    rows = [
        [
            "",
            w.capital(row.step),
            w.count(row.people),
            w.count(row.excluded) if row.Index else "",
            w.count(row.rows) if "rows" in found.flow else "",
        ]
        for row in found.flow.itertuples()
    ]
    return Table.of("Cohort flow", ["Step", "People", "Left out", "Rows of the index file"], rows)


def table_one(found: Findings) -> Table:
    note = (
        "People (%) or mean (SD). Diagnoses, drugs and the last reading are by the cut-off, and the last reading is "
        "among people who have one. People who were not eligible have no cut-off, and those without any record are "
        "counted in the cohort flow alone."
    )
    note += " Someone with several cut-offs is described at the first." * found.design.has_index_file
    return characteristics(found, found.table_one, "Characteristics of the people", note)


def characteristics(found: Findings, table: pd.DataFrame, title: str, note: str) -> Table:
    columns, rows = list(table["column"].unique()), []
    for (heading, label), own in table.groupby(["heading", "row"], sort=False):
        cells = {
            row["column"]: w.mean_sd(row["mean"], row["sd"])
            if pd.isna(row["count"])
            else w.count_and_share(row["count"], row["share"])
            for row in own.to_dict("records")
        }
        name = w.with_unit(found.targets[label]) if heading == "Last reading" else w.capital(label)
        if set(cells.values()) - {w.WITHHELD, "0"}:
            rows.append([heading, name, *(cells.get(column, w.WITHHELD) for column in columns)])
    order = list(dict.fromkeys(row[0] for row in rows))  # a first column may lack a row of some heading
    return Table.of(title, ["", *columns], sorted(rows, key=lambda row: order.index(row[0])), note)


def labels(found: Findings) -> Table:
    rows = [
        [
            "",
            w.with_unit(found.targets[row.target]),
            w.mean_sd(row.mean, row.sd),
            w.count(row.labelled),
            w.exact_percent(row.share, row.share_floor),
            *(w.count(people) if found.command == "train" else "" for people in (row.training, row.tuning)),
            w.count(row.scored),
        ]
        for row in found.labels[found.labels["labelled"] > 0].itertuples()
    ]
    header = ["Target", "Label, mean (SD)", "People with a label", "Of the eligible", "Training", "Tuning", "Scored"]
    return Table.of("Labels", header, rows)


def with_and_without(found: Findings) -> Table:
    rows = []
    for row in found.labels[found.labels["labelled"] > 0].to_dict("records"):
        places = {"age": 1, "history_years": 1, "history_visits": 1, "last": w.decimals(row["sd"], 2)}
        pairs = [
            " / ".join(w.number(row[f"{key}_{side}"], places[key]) for side in ("with", "without")) for key in places
        ]
        rows.append(["", w.with_unit(found.targets[row["target"]]), *pairs])
    header = ["Target", "Age", "Years of history", "Visits", "Last reading"]
    note = "Means at the cut-off: eligible people with a label / people without."
    return Table.of("People with a label and people without", header, rows, note)


def label_rates(found: Findings) -> list[Table]:
    names, tables = list(found.labels["target"][found.labels["labelled"] > 0]), []
    for start in range(0, len(names), TARGETS_ACROSS):
        some = names[start : start + TARGETS_ACROSS]
        rows = [
            [heading, w.capital(group)]
            + [w.exact_percent(row.share, row.share_floor) for row in own.set_index("target").loc[some].itertuples()]
            for (heading, group), own in found.label_rates.groupby(["heading", "group"], sort=False)
        ]
        short = {found.targets[name]["short"]: found.targets[name]["label"] for name in some}
        note = "; ".join(f"{key}: {label}" for key, label in short.items() if key != label)
        header = ["Group", *(found.targets[name]["short"] for name in some)]
        tables.append(
            Table.of("Share of each group of eligible people that has a label", header, rows, note and f"{note}.")
        )
    return tables


def audit(found: Findings) -> Table:
    rows = [[row.table, w.capital(row.outcome), w.count(row.rows)] for row in found.audit.itertuples()]
    return Table.of("What became of the rows of each table", ["Outcome", "Rows"], rows)


def target_audit(found: Findings) -> Table:
    rows = [
        ["", w.with_unit(found.targets[row.target]), w.capital(row.outcome), w.count(row.rows)]
        for row in found.target_audit.itertuples()
    ]
    for row, above in reversed(list(zip(rows[1:], rows, strict=False))):
        row[1] = "" if row[1] == above[1] else row[1]
    return Table.of("What became of the readings of each target", ["Measurement", "Outcome", "Rows"], rows, text=2)


def outcomes(found: Findings) -> Table:
    horizons, rows = (found.checkpoint or {}).get("horizons", {}), []
    for name in found.labels["target"]:
        entry = found.targets[name]
        limits = [w.threshold_name(False, value) for value in entry["low_thresholds"]]
        limits += [w.threshold_name(True, value) for value in entry["high_thresholds"]]
        ahead = " to ".join(f"{value:g}" for value in dict.fromkeys(horizons.get(name, []))) or "not learnt"
        kept = "{:g} to {:g}".format(*entry["range"])
        rows.append(["", w.with_unit(entry), name, kept, ", ".join(limits), ahead if horizons else ""])
    header = ["Target", "Name", "Readings kept", "Thresholds", "Years ahead"]
    return Table.of("Targets", header, rows, text=5)


def unknown(found: Findings) -> Table:
    rows = [
        [
            "",
            w.capital(row.kind),
            w.count(row.events),
            w.count(row.unknown_events),
            w.exact_percent(row.share, row.share_floor),
        ]
        for row in found.site.get("unknown", pd.DataFrame()).itertuples()
    ]
    note = "The model leaves out an event whose code or unit it does not know."
    return Table.of("Events that the model does not know", ["Kind", "Events", "Unknown", "Share"], rows, note)


def shifts(found: Findings) -> Table:
    rows = []
    for row in found.site.get("shifts", pd.DataFrame()).itertuples():
        label = found.targets.get(row.measurement, {"label": row.measurement})["label"]
        rows.append(
            [
                "",
                w.with_unit({"label": label, "unit": row.unit if pd.notna(row.unit) else ""}),
                w.count(row.people),
                w.mean_sd(row.training_mean, row.training_sd),
                w.mean_sd(row.mean, row.sd),
                w.number(row.shift_in_sd, 2, signed=True),
            ]
        )
    header = ["Measurement", "People here", "In training, mean (SD)", "Here, mean (SD)", "Shift, in training SDs"]
    return Table.of("Measurements here and in training", header, rows)
