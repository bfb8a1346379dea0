"""Who was studied: Table I, the labels, and how people with a label differ from those without. Counts are rounded.

Someone with several cut-offs is described at the first.
"""

from typing import Any

import numpy as np
import pandas as pd

from ehrbert.cohort.codes import KINDS
from ehrbert.cohort.splits import TRAIN, TUNING
from ehrbert.evaluation.experiment import Experiment
from ehrbert.timeline.arrays import run_starts

QUANTITIES = {
    "age": "Age at the cut-off, years",
    "history_years": "History by the cut-off, years",
    "history_visits": "Visits by the cut-off",
    "last_age": "Age at the last event, years",
    "record_years": "Whole record, years",
}


def table_one(experiment: Experiment) -> pd.DataFrame:
    """`characteristics` of the people who were fitted, scored, eligible without a label, and left out."""
    cohort, person = experiment.study.cohort, experiment.description.table["person"].to_numpy()
    labelled = np.flatnonzero(cohort.has_label)
    scored = labelled[experiment.rows]
    others = np.setdiff1d(labelled, scored)
    if experiment.command != "evaluate" and experiment.is_held_out and len(others):
        columns = {"Training and tuning": others, "Held out": scored}
    else:
        columns = {"Scored": scored, "Used for fitting": others}
    columns["Eligible, with no label"] = np.flatnonzero(~np.isin(cohort.eligible.person, cohort.windows.person))
    columns["Not eligible"] = np.arange(len(cohort.eligible), len(person))
    fewest = experiment.disclosure.fewest
    return characteristics(
        experiment, {name: rows for name, rows in columns.items() if len(rows) >= fewest or rows is scored}
    )


def characteristics(experiment: Experiment, columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """A row for each cell: `count` and `share` for a category, or `mean` and `sd` for a quantity.

    Each of `columns` has rows of the experiment's description.
    """
    study, rules, described = experiment.study, experiment.disclosure, experiment.description
    cohort, table, common = study.cohort, described.table, study.common_codes
    firsts = run_starts(cohort.eligible.person)
    codes = np.flatnonzero(common.held[firsts].sum(axis=0) >= rules.fewest)
    measured = np.flatnonzero((~np.isnan(cohort.eligible_last_readings[firsts])).sum(axis=0) >= rules.fewest)
    cells = []
    for column, rows in columns.items():
        rows = rows[run_starts(table["person"].to_numpy()[rows])]
        people, eligible = table.iloc[rows], rows[rows < len(cohort.eligible)]
        counts: list[tuple[str, Any, int, int]] = []
        for name, heading in described.groupings.items():
            if name not in ("ages", "history") and len(people[name].cat.categories) > 1 and people[name].count():
                counts += [(heading, group, n, len(rows)) for group, n in people[name].value_counts(sort=False).items()]
        for place in codes if len(eligible) else ():
            code, _, kind = cohort.records.items[common.items[place]]
            counts.append(
                (f"Common {KINDS[kind]}", study.code_names[code], common.held[eligible, place].sum(), len(rows))
            )
        quantities = [("Record", label, people[name].to_numpy()) for name, label in QUANTITIES.items()]
        quantities += [
            ("Last reading", cohort.target_names[n], cohort.eligible_last_readings[eligible, n]) for n in measured
        ]

        cells.append({"column": column, "heading": "", "row": "People", "count": rules.count(len(rows))})
        for heading, label, count, whole in counts:
            share = {"count": rules.count(count, whole), "share": rules.rounded_share(count, whole)}
            cells.append({"column": column, "heading": heading, "row": label} | share)
        for heading, label, values in quantities:
            mean, sd = rules.mean_and_sd(values)
            cells.append({"column": column, "heading": heading, "row": label, "mean": mean, "sd": sd})
    return pd.DataFrame(cells, columns=["column", "heading", "row", "count", "share", "mean", "sd"])


def _first_labels(experiment: Experiment) -> tuple[np.ndarray, np.ndarray]:
    """Each eligible person's first eligible window, and its labels."""
    cohort = experiment.study.cohort
    firsts = np.flatnonzero(run_starts(cohort.eligible.person))
    return firsts, cohort.eligible_labels()[firsts]


def label_table(experiment: Experiment) -> pd.DataFrame:
    """For each target, its labels by split, and the eligible people who have one beside those who have none."""
    study, cohort, rules = experiment.study, experiment.study.cohort, experiment.disclosure
    (firsts, labels), person = _first_labels(experiment), cohort.windows.person
    people, last, rows = experiment.description.table.iloc[firsts], cohort.eligible_last_readings[firsts], []
    for number, entry in enumerate(cohort.targets):
        known = np.flatnonzero(~np.isnan(cohort.labels[:, number]))
        known = known[run_starts(person[known])]
        split, scored = study.split[person[known]], experiment.person[~np.isnan(experiment.labels[:, number])]
        row = {
            "target": entry["name"],
            "labelled": rules.count(len(known)),
            "share": rules.rounded_share(len(known), len(firsts)),
            "share_floor": rules.share_floor(len(known), len(firsts)),
            "training": rules.count((split == TRAIN).sum()),
            "tuning": rules.count((split == TUNING).sum()),
            "scored": rules.count(len(np.unique(scored))),
        }
        row["mean"], row["sd"] = rules.mean_and_sd(cohort.labels[known, number])
        compared = {name: people[name].to_numpy() for name in ("age", "history_years", "history_visits")}
        labelled = ~np.isnan(labels[:, number])
        for name, values in (compared | {"last": last[:, number]}).items():
            means = (rules.mean_and_sd(values[side])[0] for side in (labelled, ~labelled))
            row[f"{name}_with"], row[f"{name}_without"] = means
        rows.append(row)
    return pd.DataFrame(rows)


def label_rates(experiment: Experiment) -> pd.DataFrame:
    """The share of each group of eligible people that has a label for each target."""
    rules, described, (firsts, labels) = experiment.disclosure, experiment.description, _first_labels(experiment)
    labelled, rows = pd.DataFrame(~np.isnan(labels), columns=experiment.study.cohort.target_names), []
    for name, heading in described.groupings.items():
        groups = labelled.groupby(described.table[name].array[firsts], observed=True)
        for group, members in groups if groups.ngroups > 1 else ():
            if (size := len(members)) >= rules.fewest:
                rows += [
                    (heading, group, target, rules.rounded_share(count, size), rules.share_floor(count, size))
                    for target, count in members.sum().items()
                ]
    return pd.DataFrame(rows, columns=["heading", "group", "target", "share", "share_floor"])


def calendar_years(experiment: Experiment) -> tuple[int, int] | None:
    """The years in which the cohort's records lie, leaving out the few earliest and latest."""
    cohort, fewest = experiment.study.cohort, experiment.disclosure.fewest
    person = np.unique(cohort.windows.person)
    if not experiment.study.data.dated or len(person) < 2 * fewest:
        return None
    first, last = (np.sort(days[person]) for days in cohort.records.span())
    low, high = np.array([first[fewest - 1], last[-fewest]]).astype("datetime64[D]").astype("datetime64[Y]")
    return int(str(low)), int(str(high))
