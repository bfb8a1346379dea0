"""What the counts of a whole source show. They may stop a run or add a note, and never change how a row is read."""

from collections import Counter

import numpy as np

from ehrbert.errors import InputError
from ehrbert.events.plan import Plan
from ehrbert.events.tally import NOT_ONE_PERSON, SECOND_SEX, TWO_PEOPLE, UNCLEAR_FEET, UNCLEAR_UNIT, outcomes

# Beyond these shares of people, the fault lies in a column and not in a few rows.
MOST_TORN, MOST_WITH_TWO_SEXES, FEW = 0.01, 0.05, 4
MANY_UNCLEAR = 8  # values of one code
TAIL = 0.25  # so few values that seem clear are probably the tail of the unclear ones, and misread


def check_counts(plan: Plan, counts: np.ndarray, people: int) -> list[str]:
    """Stop if the source cannot be read safely. Returns a note for each target that lost values to a doubtful unit."""
    column = dict(zip(outcomes(plan), counts.T, strict=True))
    if column[TWO_PEOPLE].any() or column[SECOND_SEX].sum() > max(MOST_WITH_TWO_SEXES * people, FEW):
        raise InputError(
            "column person_id: the rows of one id cannot be one person's, since they differ in both sex and birth, or "
            "in sex for many ids; mend the ids, or name another column with --column person_id=HEADER"
        )
    if column[NOT_ONE_PERSON].sum() > MOST_TORN * people:
        raise InputError(
            "column age or birth_date: the rows of one id disagree on when the person was born; if the age is that at "
            "the first visit, say --column baseline_age=HEADER, and if people share ids, --column person_id=HEADER"
        )

    kept, unclear = Counter[tuple[int, str | None]](), Counter[tuple[int, str | None]]()
    for number, rule in enumerate(plan.rules):
        if rule.basis in ("usual", "inferred"):
            kept[rule.target, rule.term.code] += counts[number, 0]
            unclear[rule.target, rule.term.code] += column[UNCLEAR_UNIT][number]
    for (target, code), count in unclear.items():
        if count >= MANY_UNCLEAR and 0 < kept[target, code] < TAIL * count:
            name = plan.targets.entries[target]["name"]
            raise InputError(
                f"column unit: the {name} values of code {code} have no unit, and most could be in several; "
                f"state it with --unit {name}=UNIT"
            )

    notes = []
    for target, entry in enumerate(plan.targets.entries):
        name, own = entry["name"], plan.target == target
        if count := column[UNCLEAR_UNIT][own].sum():
            notes.append(
                f"Values of {name} left out, since they have no unit and could be in several: {count:,}. "
                f"State it with --unit {name}=UNIT."
            )
        if count := column[UNCLEAR_FEET][own].sum():
            notes.append(
                f"Values of {name} left out, since 5.11 feet could be a decimal or 5'11\": {count:,}. "
                "Write them as 5'11\", or in inches."
            )
    return notes
