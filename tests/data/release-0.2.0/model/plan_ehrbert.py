"""Decide, once for each distinct term, what becomes of its rows."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .parsing_ehrbert import NULL, InputError
from .records_ehrbert import run_starts
from .rows_ehrbert import FACTS, Term
from .spelling_ehrbert import spell_unit
from .targets_ehrbert import Spread, Targets, conversion, settle_scale

log = logging.getLogger("ehrbert")

# Events of one moment are sorted in this order. The first two kinds are counted but never become events.
KINDS = ("person", "row", *FACTS[:4], "visit", "condition", "drug", "measurement", "other", "death")
KEPT = "kept"
WRONG_UNIT = "unit cannot be converted"
SENTINELS = (9_999_999, 10_000_000)


class Rule(NamedTuple):
    """What happens to the rows of one term."""

    term: Term
    problem: str | None
    target: int = -1
    unit: str | None = None  # the unit that the values are read in
    basis: str = "stated"  # how that unit is known: stated, usual, inferred or derived
    sitting: str | None = None


class Plan:
    """The rule for each term, and the same as arrays that a term's number indexes.

    `survey` the rows if any term is `unsettled`, and then call `settle`, before cleaning.
    """

    def __init__(
        self, terms: list[Term], targets: Targets, *, units: dict[str, str] | None = None, linked: bool = False
    ) -> None:
        """`units` gives the unit of targets' values that state none. In a `linked` source, people and visits have
        tables of their own, which other rows point to."""
        self.targets, self.linked = targets, linked
        self._units = units or {}
        for name, unit in self._units.items():
            if name not in targets.places:
                raise InputError(f"--unit {name}: is not a target; the targets are {', '.join(targets.places)}")
            entry = targets.entries[targets.places[name]]
            if not conversion(entry, spell_unit(unit)):
                raise InputError(f"--unit {name}={unit}: must be one of {', '.join([entry['unit'], *entry['units']])}")
        self.rules = [self._rule(term) for term in terms]
        self.unsettled: dict[tuple[int, str | None], list[int]] = {}
        for number, rule in enumerate(self.rules):
            if rule.basis == "usual" and not rule.problem:
                self.unsettled.setdefault((rule.target, rule.term.code), []).append(number)

    def _rule(self, term: Term) -> Rule:
        unit = spell_unit(term.unit)
        match = None if term.kind in (*FACTS, *KINDS[:2], "visit") else self.targets.match(term.code, term.aliases)
        if match is None:
            problem = "not a target" if term.only_as_target else term.problem
            missing = "no code" if term.code is None and term.kind not in KINDS[:2] else None
            return Rule(term, problem or missing, unit=unit if term.kind == "measurement" else None)
        entry = self.targets.entries[match.target]
        term = term._replace(kind="measurement")
        unit = unit or match.unit or spell_unit(self._units.get(entry["name"]))
        if unit:
            problem, basis = None if conversion(entry, unit) else WRONG_UNIT, "stated"
        else:
            problem = "no unit, and the code has no usual one" if match.code.get("needs_unit") else None
            unit, basis = match.code.get("unit", entry["unit"]), "usual"
        return Rule(term, term.problem or problem, match.target, unit, basis, match.code.get("sitting"))

    def survey(self, records: np.ndarray) -> list[Spread]:
        """For each unsettled code, the spread of its values among these whole people."""
        groups = np.full(len(self.rules), -1)
        for group, numbers in enumerate(self.unsettled.values()):
            groups[numbers] = group
        value, group_of = records["value"], groups[records["term"]]
        chosen = (group_of >= 0) & (value != 0) & (np.abs(value) < SENTINELS[0]) & (records["subject"] != NULL)
        value, group_of, subject = value[chosen], group_of[chosen], records["subject"][chosen]
        value = value.astype(np.float16 if np.abs(value).max(initial=0) < 6e4 else np.float32).astype(float)
        return [
            Spread(*np.unique(value[own], return_counts=True), int(run_starts(np.sort(subject[own])).sum()))
            for own in (group_of == group for group in range(len(self.unsettled)))
        ]

    def settle(self, surveys: Iterable[list[Spread]]) -> None:
        cuts = {}
        for numbers, spreads in zip(self.unsettled.values(), zip(*surveys, strict=True), strict=False):
            values, index = np.unique(np.concatenate([spread.values for spread in spreads]), return_inverse=True)
            counts = np.bincount(index, np.concatenate([spread.counts for spread in spreads]))
            first = self.rules[numbers[0]]
            entry, people = self.targets.entries[first.target], sum(spread.people for spread in spreads)
            scale = settle_scale(entry, first.term, str(first.unit), Spread(values, counts, people))
            if (scale.unit, scale.unit_below) != (first.unit, None):
                units = " and ".join(filter(None, (scale.unit, scale.unit_below)))
                log.warning("%s: values without a unit are read as %s, judging by their size", entry["name"], units)
            for number in numbers:
                rule = self.rules[number]
                self.rules[number] = _read_in(rule, scale.unit)
                if scale.unit_below:
                    cuts[number] = (scale.cut, len(self.rules))
                    self.rules.append(_read_in(rule, scale.unit_below))
        self.cuts = cuts
        self.derived = {}
        for place, entry in enumerate(self.targets.entries):
            if entry["derive"]:
                self.derived[place] = len(self.rules)
                self.rules.append(Rule(Term(None, "measurement", entry["code"]), None, place, entry["unit"], "derived"))
        self._tabulate()

    def _tabulate(self) -> None:
        entries, rules = self.targets.entries, self.rules
        labels = []
        for rule in rules:
            own = entries[rule.target] if rule.target >= 0 else {"code": rule.term.code, "unit": rule.unit}
            labels.append((KINDS.index(rule.term.kind), own["code"] or "", own["unit"] or ""))
        self.labels = sorted(set(labels))
        places = {label: place for place, label in enumerate(self.labels)}
        self.label = np.array([places[label] for label in labels], np.int32)
        self.kind = np.array([label[0] for label in labels], np.int8)
        self.target = np.array([rule.target for rule in rules], np.int16)
        self.problems = [KEPT, *sorted({rule.problem for rule in rules if rule.problem})]
        self.problem = np.array([self.problems.index(rule.problem or KEPT) for rule in rules], np.int8)
        self.sitting = np.array([(None, "mean", "single").index(rule.sitting) for rule in rules], np.int8)
        limits = np.tile([1, 0, -3e38, 3e38], (len(rules), 1))
        for number in np.flatnonzero(self.target >= 0):
            entry = entries[rules[number].target]
            limits[number] = *(conversion(entry, rules[number].unit) or (1, 0)), *entry["range"]
        self.factor, self.offset = limits.T[:2].copy()
        self.low, self.high = limits.T[2:].astype(np.float32)


def _read_in(rule: Rule, unit: str) -> Rule:
    return rule if unit == rule.unit else rule._replace(unit=unit, basis="inferred")
