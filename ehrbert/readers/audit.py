"""Say what became of every row, by table and by target."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from ehrbert.events.plan import KEPT, KINDS, Plan, Rule
from ehrbert.events.tally import CONTRADICTS, NOT_ONE_PERSON, SECOND_SEX, outcomes
from ehrbert.events.targets import Entry, conversion
from ehrbert.readers.extract import Extract

BOUND = "bound read as its limit"
FREQUENT = 5  # rows that a look-alike needs to be listed
LOOK_ALIKES = 5  # listed for each target


def audit_tables(plan: Plan, counts: np.ndarray, extract: Extract) -> pd.DataFrame:
    """The outcomes of a table add up to its rows."""
    names = [KEPT, *(f"dropped: {reason}" for reason in outcomes(plan)[1:])]
    totals = Counter({(table, f"dropped: {reason}"): rows for (table, reason), rows in (+extract.skipped).items()})
    for number, outcome in np.argwhere(counts):
        term = plan.rules[number].term
        if term.table:
            is_bound = not outcome and term.is_bound and term.kind == "measurement"
            totals[term.table, f"{KEPT}: {BOUND}" if is_bound else names[outcome]] += int(counts[number, outcome])
    tables = list(dict.fromkeys([*extract.tables, *sorted(table for table, _ in totals)]))
    totals.update({(table, KEPT): extract.kept[table] for table in tables})
    order = sorted(totals, key=lambda key: (tables.index(key[0]), not key[1].startswith(KEPT), key[1]))
    return pd.DataFrame([(*key, totals[key]) for key in order], columns=["table", "outcome", "rows"])


def audit_targets(plan: Plan, counts: np.ndarray) -> pd.DataFrame:
    """For each target, the codes and units found and what was done with them; then measurements with similar names."""
    names, entries = outcomes(plan), plan.targets.entries
    totals: Counter[tuple[int, bool, str, str, str, str]] = Counter()
    others: Counter[tuple[str, str]] = Counter()
    for number, outcome in np.argwhere(counts):
        rule, rows = plan.rules[number], int(counts[number, outcome])
        found = (rule.term.code or "", rule.term.description or "")
        if rule.target >= 0:
            said = f"dropped: {names[outcome]}" if outcome else _how_kept(rule, entries[rule.target])
            totals[rule.target, False, *found, str(rule.unit) if rule.basis == "stated" else "", said] += rows
        elif rule.term.kind == "measurement" and not outcome:
            others[found] += rows

    # The most particular name first: "non-HDL cholesterol" also resembles HDL and total cholesterol.
    patterns = [(place, re.compile(entry["resembles"], re.IGNORECASE)) for place, entry in enumerate(entries)][::-1]
    listed: Counter[int] = Counter()
    for (code, description), rows in sorted(others.items(), key=lambda item: (-item[1], item[0])):
        if rows < FREQUENT:
            break
        place = next((place for place, pattern in patterns if pattern.search(f"{code} {description}")), None)
        if place is not None and listed[place] < LOOK_ALIKES:
            listed[place] += 1
            totals[place, True, code, description, "", "not mapped: similar name"] = rows

    table = [(entries[key[0]]["name"], *key[2:], totals[key]) for key in sorted(totals)]
    frame = pd.DataFrame(table, columns=["target", "code", "description", "unit", "outcome", "rows"])
    return frame.astype(dict.fromkeys(frame.columns[:-1], "str") | {"rows": "int64"})


def note_facts(plan: Plan, counts: np.ndarray, people: int) -> list[str]:
    """Facts about people come with rows that are counted for something else, so their gaps are told apart."""
    notes, place = [], outcomes(plan).index
    for kind, name in (("birth", "birth date"), ("sex", "sex")):
        own = counts[plan.kind == KINDS.index(kind)].sum(axis=0)
        if own[0] < people:
            notes.append(f"People whose {name} is not known: {people - own[0]:,}")
        if own[place(CONTRADICTS)] or own[place(SECOND_SEX)]:
            notes.append(f"Some people have more than one {name}; the earliest that is borne out is used.")
        if torn := own[place(NOT_ONE_PERSON)]:
            notes.append(f"Ids whose rows disagree so much on the birth that none is used: {torn:,}")
    return notes


def _how_kept(rule: Rule, entry: Entry) -> str:
    if rule.basis == "derived":
        return "kept: derived"
    how = {"stated": "", "usual": f"{rule.unit} assumed", "inferred": f"{rule.unit} inferred from the value"}[
        rule.basis
    ]
    done = "converted" if conversion(entry, rule.unit) != (1, 0) else ""
    return f"kept: {', '.join(filter(None, (done, how, BOUND * rule.term.is_bound)))}".removesuffix(": ")
