"""What is known of each person at their cut-off, and the groups that they fall in. It is personal, and never shown."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from ehrbert.evaluation.disclosure import Disclosure
from ehrbert.readers.person_table import one_spelling
from ehrbert.study import Study
from ehrbert.timeline.records import DEMOGRAPHICS
from ehrbert.timeline.windows import YEAR, timeline_key

REST = "Other or not recorded"
MOST_CATEGORIES, MOST_OWN_CATEGORIES = 8, 30  # of a demographic, and of a column of the index file
MOST_NUMBERED = 12  # a column with more distinct numbers is a quantity, unless it holds ids
GROUPINGS = {"sex": "Sex", "race": "Race", "ethnicity": "Ethnicity", "ages": "Age", "history": "Length of history"}


@dataclass
class Description:
    """A study's people.

    Args:
        table: A row for each eligible window of the cohort, and then one for each other person of the records.
        groupings: For each of its columns of categories, the heading. Those of the index file come last.
    """

    table: pd.DataFrame
    groupings: dict[str, str]

    @classmethod
    def of(cls, study: Study, rules: Disclosure) -> "Description":
        records, windows = study.cohort.records, study.cohort.eligible
        person = np.append(windows.person, np.setdiff1d(np.arange(len(records)), windows.person))
        first, (visits, latest) = records.span()[0], np.empty((2, len(windows)))
        for rows, part, own in records.parts(windows):
            day = part.day[part.starts_visit]
            start, stop = own.slices(timeline_key(part.person[part.starts_visit], day))
            visits[rows], latest[rows] = stop - start, day[stop - 1]
        last = study.cohort.followup.last_event  # the records of some end at a split date
        whole = {"last_age": (last - records.birth)[person] / YEAR, "record_years": (last - first)[person] / YEAR}
        at_cutoff = {
            "age": records.age(windows),
            "history_years": (windows.cutoff - first[windows.person]) / YEAR,
            "history_visits": visits,
            "since_visit": (windows.cutoff - latest) / YEAR,
        }
        table, groupings = pd.DataFrame({"person": person, **whole}).join(pd.DataFrame(at_cutoff)), dict(GROUPINGS)
        for name in DEMOGRAPHICS:
            answers = pd.Series(getattr(records, name)[person], dtype=object).replace("not_hispanic", "not Hispanic")
            table[name] = _categories(answers, windows.person, rules.fewest, MOST_CATEGORIES)
        table["ages"], table["history"] = (_thirds(table[name], " years") for name in ("age", "history_years"))
        for name, cells in study.groups.items():
            key, heading = f"own {name}", str(name).replace("_", " ").capitalize()
            if (groups := pd.Series(_own_groups(str(name), cells, windows.person, rules.fewest))).nunique() > 1:
                table[key], groupings[key] = (
                    groups,
                    f"{heading} (index file)" if heading in groupings.values() else heading,
                )
        return cls(table, groupings)


def _categories(answers: pd.Series, person: np.ndarray, fewest: int, most: int) -> pd.Categorical:
    """The commonest of the first answers, which are those of `person`. A rare one's name could point to someone."""
    pairs = pd.DataFrame({"answer": answers.to_numpy()[: len(person)], "person": person}).drop_duplicates()
    counts = pairs["answer"].value_counts().drop(["", REST], errors="ignore")
    common = list(counts.index[counts >= fewest][:most])
    return pd.Categorical(answers.where(answers.isin(common), REST), [*common, REST])


def _own_groups(name: str, cells: pd.Series, person: np.ndarray, fewest: int) -> pd.Categorical:
    """A column of the index file: its values in any letter case, or the thirds of a quantity."""
    values = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").replace([np.inf, -np.inf], np.nan)
    if values.count() == cells.count() and values.nunique() > MOST_NUMBERED and not name.endswith("id"):
        return _thirds(values, "").add_categories(REST).fillna(REST)
    found = _categories(one_spelling(cells), person, fewest, MOST_OWN_CATEGORIES)
    return found.reorder_categories([*sorted(found.categories[:-1]), REST])


def _thirds(values: pd.Series, unit: str) -> pd.Categorical:
    """At whole years, or at two digits of another quantity, so that no edge is one person's value."""
    thirds = values.quantile([1 / 3, 2 / 3])
    edges = sorted({round(edge) for edge in thirds} - {0} if unit else {float(f"{edge:.2g}") for edge in thirds}) or [1]
    names = [f"under {edges[0]:g}", *(f"{a:g} to under {b:g}" for a, b in pairwise(edges)), f"{edges[-1]:g} or more"]
    return pd.cut(values.to_numpy(), [-np.inf, *edges, np.inf], right=False, labels=[name + unit for name in names])
