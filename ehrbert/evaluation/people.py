"""Who was studied: Table I, the labels, and how people with a label differ from those without. Counts are rounded."""

from itertools import pairwise

import numpy as np
import pandas as pd

from ehrbert.cohort.splits import TRAIN, TUNING
from ehrbert.evaluation.disclosure import SMALLEST, mean_and_sd, round_count, rounded_share, share_floor
from ehrbert.evaluation.experiment import Experiment
from ehrbert.study import Study
from ehrbert.timeline.records import DEMOGRAPHICS
from ehrbert.timeline.windows import YEAR, timeline_key

REST = "Other or not recorded"
MOST_CATEGORIES = 8
GROUPINGS = {"sex": "Sex", "race": "Race", "ethnicity": "Ethnicity", "ages": "Age", "history": "Length of history"}
QUANTITIES = {
    "age": "Age at the cut-off, years",
    "history_years": "History by the cut-off, years",
    "history_visits": "Visits by the cut-off",
    "last_age": "Age at the last event, years",
    "record_years": "Whole record, years",
}


def describe(study: Study) -> pd.DataFrame:
    """A row for each person of the records, with `GROUPINGS` and `QUANTITIES`. It is personal, and is never shown."""
    records, windows = study.cohort.records, study.cohort.windows
    first, last = records.span()
    visits = np.empty(len(windows), dtype=np.int64)
    for rows, part, own in records.parts(windows):
        start, stop = own.slices(timeline_key(part.person[part.starts_visit], part.day[part.starts_visit]))
        visits[rows] = stop - start
    at_cutoff = {
        "age": records.age(windows),
        "history_years": (windows.cutoff - first[windows.person]) / YEAR,
        "history_visits": visits,
    }
    people = pd.DataFrame({"last_age": (last - records.birth) / YEAR, "record_years": (last - first) / YEAR})
    people = people.join(pd.DataFrame(at_cutoff, index=windows.person, dtype=float))
    for name in DEMOGRAPHICS:
        answers = pd.Series(getattr(records, name), dtype=object).replace("not_hispanic", "not Hispanic")
        counts = answers.iloc[windows.person].value_counts().drop(["", REST], errors="ignore")
        # The very name of a rare category could point to someone.
        common = list(counts.index[counts >= SMALLEST][:MOST_CATEGORIES])
        people[name] = pd.Categorical(answers.where(answers.isin(common), REST), [*common, REST])
    return people.assign(ages=_thirds(people["age"]), history=_thirds(people["history_years"]))


def _thirds(years: pd.Series) -> pd.Series:
    edges = sorted({round(edge) for edge in years.quantile([1 / 3, 2 / 3])} - {0}) or [1]
    names = [f"under {edges[0]}", *(f"{low} to under {high}" for low, high in pairwise(edges)), f"{edges[-1]} or more"]
    return pd.cut(years, [-np.inf, *edges, np.inf], right=False, labels=[f"{name} years" for name in names])


def table_one(experiment: Experiment, people: pd.DataFrame) -> pd.DataFrame:
    """A row for each cell: `count` and `share` for a category, or `mean` and `sd` for a quantity."""
    cohort = experiment.study.cohort
    last = pd.DataFrame(cohort.last_readings, cohort.windows.person).reindex(people.index)
    inside, scored = (people.index.isin(cohort.windows.person[rows]) for rows in (slice(None), experiment.rows))
    if experiment.command == "train" and experiment.is_held_out:
        columns = {"Training and tuning": inside & ~scored, "Held out": scored}
    else:
        columns = {"Scored": scored, "Used for fitting": inside & ~scored}
    rows = []
    for column, chosen in (columns | {"Left out of the cohort": ~inside}).items():
        if chosen.sum() < SMALLEST and chosen is not scored:
            continue
        found = [{"heading": "", "row": "People", "count": round_count(chosen.sum())}]
        for name in DEMOGRAPHICS:
            if len(people[name].cat.categories) > 1:
                found += [
                    {"heading": GROUPINGS[name], "row": group, "count": round_count(count)}
                    | {"share": rounded_share(count, chosen.sum())}
                    for group, count in people[name][chosen].value_counts(sort=False).items()
                ]
        quantities = [("Record", label, people[name]) for name, label in QUANTITIES.items()]
        quantities += [("Last reading", entry["name"], last[number]) for number, entry in enumerate(cohort.targets)]
        for heading, label, values in quantities:
            if values.count() >= SMALLEST:
                mean, sd = mean_and_sd(values.to_numpy()[chosen])
                found.append({"heading": heading, "row": label, "mean": mean, "sd": sd})
        rows += [{"column": column} | row for row in found]
    return pd.DataFrame(rows, columns=["column", "heading", "row", "count", "share", "mean", "sd"])


def label_table(experiment: Experiment, people: pd.DataFrame) -> pd.DataFrame:
    """For each target, its labels by split, and the people of the cohort who have one beside those who have none."""
    study, cohort = experiment.study, experiment.study.cohort
    people, split = people.iloc[cohort.windows.person], study.split[cohort.windows.person]
    last = cohort.last_readings
    rows = []
    for number, entry in enumerate(cohort.targets):
        labelled = ~np.isnan(cohort.labels[:, number])
        row = {
            "target": entry["name"],
            "labelled": round_count(labelled.sum()),
            "share": rounded_share(labelled.sum(), len(labelled)),
            "share_floor": share_floor(labelled.sum(), len(labelled)),
            "training": round_count(labelled[split == TRAIN].sum()),
            "tuning": round_count(labelled[split == TUNING].sum()),
            "scored": round_count((~np.isnan(experiment.labels[:, number])).sum()),
        }
        row["mean"], row["sd"] = mean_and_sd(cohort.labels[:, number])
        compared = {name: people[name].to_numpy() for name in ("age", "history_years", "history_visits")}
        for name, values in (compared | {"last": last[:, number]}).items():
            row[f"{name}_with"], row[f"{name}_without"] = (mean_and_sd(values[w])[0] for w in (labelled, ~labelled))
        rows.append(row)
    return pd.DataFrame(rows)


def label_rates(study: Study, people: pd.DataFrame) -> pd.DataFrame:
    """The share of each group of the cohort that has a label for each target."""
    cohort = study.cohort
    labelled = pd.DataFrame(~np.isnan(cohort.labels), columns=cohort.target_names)
    rows = []
    for name, heading in GROUPINGS.items():
        groups = labelled.groupby(people[name].array[cohort.windows.person], observed=True)
        for group, members in groups if groups.ngroups > 1 else ():
            if len(members) >= SMALLEST:
                rows += [
                    (heading, group, target, rounded_share(count, len(members)), share_floor(count, len(members)))
                    for target, count in members.sum().items()
                ]
    return pd.DataFrame(rows, columns=["heading", "group", "target", "share", "share_floor"])


def calendar_years(study: Study) -> tuple[int, int] | None:
    """The years in which the cohort's records lie, leaving out the few earliest and latest."""
    person = study.cohort.windows.person
    if not study.data.dated or len(person) < 2 * SMALLEST:
        return None
    first, last = (np.sort(days[person]) for days in study.cohort.records.span())
    low, high = np.array([first[SMALLEST - 1], last[-SMALLEST]]).astype("datetime64[D]").astype("datetime64[Y]")
    return int(str(low)), int(str(high))
