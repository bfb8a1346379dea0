"""Decide, once for each distinct term, what becomes of its rows."""

import re
from typing import NamedTuple

import numpy as np

from ehrbert.errors import InputError
from ehrbert.events.rows import DEATH_CODE, FACTS, Term
from ehrbert.events.spelling import ANSWERED, asks_demographics, is_death, spell_unit
from ehrbert.events.targets import Targets, conversion, spans_without_unit

CLINICAL_KINDS = ("condition", "drug", "measurement", "procedure", "observation", "other")
# Events of one moment are sorted in this order. The first two kinds are counted but never become events.
KINDS = ("person", "row", *FACTS[:4], "visit", *CLINICAL_KINDS, "death")
KEPT = "kept"
WRONG_UNIT = "unit cannot be converted"
SENTINELS = (9_999_999, 10_000_000)
UNCLEAR = -1
GROWTH = 10  # between units closer than this, as cm and inches are, a child passes for an adult


class Rule(NamedTuple):
    """What happens to the rows of one term."""

    term: Term
    problem: str | None
    target: int = -1
    unit: str | None = None  # the unit that the values are read in
    basis: str = "stated"  # how that unit is known: stated, usual, inferred or derived
    sitting: str | None = None
    code_unit: str | None = None  # the unit that the code itself implies


def _observation(term: Term) -> Rule:
    """A question with its answer is one code."""
    problem = term.problem or (None if term.code else "no code")
    if asks_demographics(term.code, term.description, *term.aliases):  # or `--without race` could not keep its word
        problem = problem or "asks about sex, race or ethnicity"
    code = f"{term.code}{ANSWERED}{term.answer}" if term.answer else term.code
    return Rule(term._replace(kind="observation", code=code), problem)


class Plan:
    """The rule for each term, and the same as arrays that a term's number indexes."""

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
        # For each term whose values state no unit: (low, high, the rule that reads such values, or UNCLEAR).
        self.spans: dict[int, list[tuple[float, float, int]]] = {}
        for number, rule in enumerate(self.rules[:]):
            if rule.basis == "usual" and not rule.problem:
                self._add_spans(number)
        self.derived = {}
        for place, entry in enumerate(self.targets.entries):
            if entry["derive"]:
                self.derived[place] = len(self.rules)
                self.rules.append(Rule(Term(None, "measurement", entry["code"]), None, place, entry["unit"], "derived"))
        self._tabulate()

    def _rule(self, term: Term) -> Rule:
        unit, match = spell_unit(term.unit), None
        if term.kind in ("condition", "other") and any(map(is_death, (term.code, *term.aliases))):
            term = Term(term.table, "death", DEATH_CODE, problem=term.problem)
        if term.kind not in (*FACTS, *KINDS[:2], "visit"):
            match = self.targets.match(term.code, term.aliases)
        if match is None and term.kind == "measurement" and term.code and term.code.startswith("SOURCE/"):
            match = self.targets.match(term.code.removeprefix("SOURCE/"))  # a name, where the source gives no code
        if match is None and term.answer is not None:
            return _observation(term)
        if match is None:
            problem = "not a target" if term.only_as_target else term.problem
            missing = "no code" if term.code is None and term.kind not in KINDS[:2] else None
            return Rule(term, problem or missing, unit=unit if term.kind == "measurement" else None)
        entry = self.targets.entries[match.target]
        term = term._replace(kind="measurement")
        if term.answer:
            term = term._replace(problem=term.problem or "value is not a number")
        unit = None if unit and re.fullmatch(r"\{.*\}", unit) else unit  # only a remark, such as {ratio}
        unit = unit or match.unit or spell_unit(self._units.get(entry["name"]))
        if unit:
            problem, basis = None if conversion(entry, unit) else WRONG_UNIT, "stated"
        else:
            problem = "no unit, and the code has no usual one" if match.code.get("needs_unit") else None
            unit, basis = match.code.get("unit", entry["unit"]), "usual"
        return Rule(
            term, term.problem or problem, match.target, unit, basis, match.code.get("sitting"), match.code.get("unit")
        )

    def _add_spans(self, number: int) -> None:
        rule, self.spans[number] = self.rules[number], []
        for low, high, unit in spans_without_unit(self.targets.entries[rule.target], rule.code_unit):
            reader = UNCLEAR if unit is None else number if unit == rule.unit else len(self.rules)
            if reader == len(self.rules):
                self.rules.append(rule._replace(unit=unit, basis="inferred"))
            self.spans[number].append((low, high, reader))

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
        for number in np.flatnonzero(self.target >= 0).tolist():
            entry = entries[rules[number].target]
            limits[number] = *(conversion(entry, rules[number].unit) or (1, 0)), *entry["range"]
        self.factor, self.offset = limits.T[:2].copy()
        self.low, self.high = limits.T[2:].astype(np.float32)
        self.is_counted = np.array([rule.term.table is not None for rule in rules], bool)
        self.in_feet = (self.target >= 0) & np.array([rule.unit == "[ft_i]" for rule in rules], bool)
        self.adults_only = np.array([rule.basis == "inferred" for rule in rules], bool)
        self.adults_only &= (self.factor > 1) & (self.factor < GROWTH)

        self.missing: dict[float, np.ndarray] = {}  # for each code, marks the terms in which it is no reading
        for number, rule in enumerate(rules):
            if rule.term.kind != "measurement" or rule.term.is_bound:
                continue
            in_own_unit = (self.factor[number], self.offset[number]) == (1, 0) or rule.basis == "inferred"
            for code in self.targets.missing_codes(rule.target, in_own_unit=in_own_unit):
                if code not in self.missing:
                    self.missing[code] = np.zeros(len(rules), bool)
                self.missing[code][number] = True
