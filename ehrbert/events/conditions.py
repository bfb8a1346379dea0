"""A condition is a rule over targets, such as `sbp >= 130 or dbp >= 80`."""

import operator
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ehrbert.errors import EHRBertError

ANY = "any"  # at least one of the conditions that a person does not have today
ANY_LABEL = "Any new condition"
MOST_CONDITIONS, MOST_COMPARISONS = 50, 20
OPERATORS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_COMPARISON = re.compile(r"([A-Za-z]\w*) ?(>=|<=|>|<) ?(-?[0-9]{1,15}(?:\.[0-9]+)?)")


@dataclass(frozen=True)
class Comparison:
    target: str
    sign: str
    value: float

    @property
    def high(self) -> bool:
        return self.sign.startswith(">")

    def __str__(self) -> str:
        return f"{self.target} {self.sign} {np.format_float_positional(self.value, trim='-')}"


Clause = tuple[Comparison, ...]  # it holds if all of them do


@dataclass(frozen=True)
class Condition:
    """It is met if any of its `clauses` holds."""

    name: str
    label: str
    clauses: tuple[Clause, ...]

    @classmethod
    def of(cls, entry: Mapping[str, Any], targets: Collection[str]) -> "Condition":
        """From an entry of the catalogue, whose rule may name `targets`."""
        name, rule = entry.get("name"), entry.get("rule")
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z]\w*", name)) or name.lower() == ANY:
            raise EHRBertError(f"a condition needs a name of letters, digits and _, other than {ANY!r}")
        label = entry.get("label", name.replace("_", " ").capitalize())
        if entry.keys() - {"name", "label", "rule"} or not (isinstance(rule, str) and isinstance(label, str)):
            raise EHRBertError(f"condition {name}: has a name, a rule and perhaps a label, all as text")
        text, spelt = " ".join(rule.lower().split()), {target.lower(): target for target in targets}

        def comparison(words: str) -> Comparison:
            if not (found := _COMPARISON.fullmatch(words.replace("≥", ">=").replace("≤", "<="))):
                raise EHRBertError(f"condition {name}: write its rule like 'sbp >= 130 or dbp >= 80', without brackets")
            if found[1] not in spelt:
                raise EHRBertError(f"condition {name}: {found[1]} is none of the targets, {', '.join(targets)}")
            return Comparison(spelt[found[1]], found[2], float(found[3]))

        clauses = tuple(tuple(map(comparison, clause.split(" and "))) for clause in text.split(" or "))
        if sum(map(len, clauses)) > MOST_COMPARISONS:
            raise EHRBertError(f"condition {name}: a rule may hold {MOST_COMPARISONS} comparisons")
        return cls(name, label, clauses)

    @property
    def rule(self) -> str:
        return " or ".join(" and ".join(map(str, clause)) for clause in self.clauses)

    def to_dict(self) -> dict[str, str]:
        return {"name": self.name, "label": self.label, "rule": self.rule}

    def over(self, targets: Collection[str]) -> "Condition":
        """Without the clauses that need another target. There may be none left."""
        return replace(self, clauses=tuple(c for c in self.clauses if all(part.target in targets for part in c)))


def conditions_of(catalogue: Mapping[str, Any], more: Mapping[str, str] | None = None) -> list[Condition]:
    """The catalogue's, and `more` rules by name, which replace any of the same name."""
    if not isinstance(more, Mapping | None):
        raise EHRBertError("conditions: give rules by name, as in {'severe_obesity': 'bmi >= 40'}")
    entries = [*catalogue.get("conditions", ()), *({"name": name, "rule": rule} for name, rule in (more or {}).items())]
    if len(entries) > MOST_CONDITIONS:
        raise EHRBertError(f"there may be {MOST_CONDITIONS} conditions")
    targets = [entry["name"] for entry in catalogue["targets"]]
    return list({found.name: found for found in (Condition.of(entry, targets) for entry in entries)}.values())


class Rules:
    """Some conditions and, after them, `ANY`. Values are [rows, targets], and NaN where there is none.

    Args:
        conditions: Their clauses that need other targets are left out.
        targets: The names of the values' columns.
    """

    def __init__(self, conditions: Sequence[Condition], targets: Sequence[str]) -> None:
        self.conditions, self.targets = [condition.over(targets) for condition in conditions], list(targets)
        self.names = [*(condition.name for condition in conditions), ANY]
        self.clauses = list(dict.fromkeys(clause for condition in self.conditions for clause in condition.clauses))
        members = [[clause in condition.clauses for clause in self.clauses] for condition in self.conditions]
        self.members = np.array(members, bool).reshape(len(conditions), len(self.clauses))

    def judge(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[rows, clauses], twice: whether a clause has all its values, and whether it holds."""
        known, holds = np.ones((2, len(values), len(self.clauses)), bool)
        for number, clause in enumerate(self.clauses):
            for part in clause:
                column = values[:, self.targets.index(part.target)]
                known[:, number] &= ~np.isnan(column)
                holds[:, number] &= OPERATORS[part.sign](column, part.value)
        return known, holds

    def today(self, last: np.ndarray) -> np.ndarray:
        """[rows, names]: 1 if the `last` readings meet a condition, 0 if not, and NaN if they say nothing of it.

        `ANY` is 0 for someone who has a condition left to develop.
        """
        known, holds = self.judge(last)
        present = np.where(known @ self.members.T, holds @ self.members.T, np.nan)
        return np.column_stack([present, np.fmin.reduce(present, axis=1, initial=np.nan)])

    def counted(self, today: np.ndarray) -> np.ndarray:
        """[rows, names, clauses]: the clauses that count towards each condition. For `ANY` they differ by person."""
        each = np.broadcast_to(self.members, (len(today), *self.members.shape))
        return np.concatenate([each, ((today[:, :-1] == 0) @ self.members)[:, None]], axis=1)

    def later(self, today: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Like `today`, for the `labels`. A condition is judged by those of its clauses that were measured.

        `ANY` is judged only if each condition that it stands for is. One that nobody looked for may still have come.
        """
        known, holds = ((self.counted(today) & found[:, None]).any(axis=2) for found in self.judge(labels))
        known[:, -1] &= (known | (today != 0)).all(axis=1)
        return np.where(known, holds, np.nan)
