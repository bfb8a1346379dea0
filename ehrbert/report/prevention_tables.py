"""The sentences and the tables of who will cross."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from ehrbert.baselines.logistic import LOGISTIC
from ehrbert.evaluation.crossing import CONTACTED
from ehrbert.evaluation.findings import Findings
from ehrbert.events.conditions import ANY
from ehrbert.report import wording as w
from ehrbert.report.table import Table

MISCALIBRATED = 1.15  # expected over observed, or its inverse
METHOD = (
    "Each condition is scored among the adults whose last readings did not meet it, and who were measured again in the "
    "label window. For any new condition, each one that they could develop must have been measured again. "
    "Beside the model stands a logistic regression on each target's last value, age and sex, which was "
    "fitted to like people who were not scored. A condition is defined by measured values, not by a diagnosis: someone "
    "whose treatment keeps them below its limits does not have it here."
)


def _pairs(found: Findings, *, thresholds: bool) -> Iterator[tuple[Any, Any]]:
    """The model's scores and the logistic regression's."""
    scores = found.prevention.scores
    scores = scores[scores["value"].notna() == thresholds]
    return zip(*(scores[(scores["model"] == LOGISTIC) == side].itertuples() for side in (False, True)), strict=True)


def _names(found: Findings, row: Any) -> list[str]:
    """A heading, and the row's name."""
    if pd.isna(row.value):
        return ["", found.conditions[row.name]]
    return [w.with_unit(found.targets[row.name]), w.threshold_name(row.high, row.value)]


def _interval(row: Any, score: str, places: int, *, signed: bool = False) -> str:
    value, low, high = (getattr(row, score + end) for end in ("", "_low", "_high"))
    return w.interval(value, low, high, places, signed=signed)


def lead(found: Findings) -> list[str]:
    sentences, pairs = [], list(_pairs(found, thresholds=False))
    if pairs:
        own = [row for row, _ in pairs]
        areas = [f"{w.number(row.auroc, 2)} for {w.lower_first(found.conditions[row.name])}" for row in own]
        better, worse = sum(row.over_logistic_low > 0 for row in own), sum(row.over_logistic_high < 0 for row in own)
        verdicts = [
            f"clearly {word} for {times} of {len(own)}"
            for word, times in (("better", better), ("worse", worse))
            if times
        ]
        sentences += [
            f"Among people without the condition today, the AUROC for developing it was {w.listing(areas)}.",
            f"Beside a logistic regression, that is {w.listing(verdicts) or 'no clear difference'}.",
        ]
        for row in own:
            low, ratio, high = (getattr(row, f"expected_over_observed{end}") for end in ("_low", "", "_high"))
            if not (low <= 1 <= high or 1 / MISCALIBRATED <= ratio <= MISCALIBRATED):
                name = w.lower_first(found.conditions[row.name])
                sentences.append(f"Its probabilities of {name} are too {'high' if ratio > 1 else 'low'}.")
    if few := [w.lower_first(found.conditions[name]) for name in found.prevention.too_few]:
        sentences.append(f"There are too few new cases, or too few others, to report on: {w.listing(few)}.")
    return sentences


def definitions(found: Findings) -> str:
    rules = [
        f"{found.conditions[row.name]}: "
        + ("at least one that is absent today" if row.name == ANY else w.rule_text(row.rule, found.targets))
        for row, _ in _pairs(found, thresholds=False)
    ]
    return "".join(f"{rule}. " for rule in rules).strip()


def discrimination(found: Findings, *, thresholds: bool = False) -> Table:
    rows = [
        [
            *_names(found, own),
            w.count(own.n),
            w.count(own.cases),
            _interval(own, "auroc", 2),
            w.number(other.auroc, 2),
            _interval(own, "over_logistic", 3, signed=True),
            *([_interval(own, "expected_over_observed", 2), w.number(other.expected_over_observed, 2)] * thresholds),
        ]
        for own, other in _pairs(found, thresholds=thresholds)
    ]
    header = ["Threshold" if thresholds else "Condition", "Without it today", "New cases", "AUROC (95% CI)"]
    header += ["Logistic AUROC", "Difference (95% CI)", *["Expected ÷ observed", "Logistic"] * thresholds]
    note = "The AUROC is the chance that a new case was given a higher probability than someone who was not one. "
    note += definitions(found) if not thresholds else "A threshold with few people on one side of it is left out."
    return Table.of(
        "Who will cross each threshold" if thresholds else "Who will develop each condition", header, rows, note
    )


def calibration(found: Findings) -> Table:
    rows = [
        [
            *_names(found, own),
            _interval(own, "expected_over_observed", 2),
            w.number(other.expected_over_observed, 2),
            *(w.number(score, 3) for score in (own.brier, other.brier)),
            "" if pd.isna(own.brier_independent) else _interval(own, "brier_less_independent", 4, signed=True),
        ]
        for own, other in _pairs(found, thresholds=False)
    ]
    header = ["Condition", "Expected ÷ observed cases (95% CI)", "Logistic", "Brier score", "Logistic"]
    note = "A lower Brier score is better." + any(row[-1] for row in rows) * (
        " The last column is what the model gains, if below zero, by forecasting a rule's targets together. "
        "Where only some of them were measured later, the probability is that of those."
    )
    header += ["Brier score less that with independent targets (95% CI)"]
    return Table.of("Calibration of the conditions' probabilities", header, rows, note)


def yields(found: Findings, *, thresholds: bool = False) -> Table:
    def cell(row: Any, share: int, pair: tuple[Any, Any]) -> str:
        reached, among = (getattr(row, f"{score}_in_top_{share}") for score in ("found", "yield"))
        is_whole = all(pd.notna(getattr(one, f"found_in_top_{share}")) for one in pair)
        return w.WITHHELD if not is_whole else f"{w.exact_percent(reached)} ({100 * among:.0f})"

    rows = [
        [*_names(found, pair[0]), *(cell(row, share, pair) for share in CONTACTED for row in pair)]
        for pair in _pairs(found, thresholds=thresholds)
    ]
    header = ["Threshold" if thresholds else "Condition"]
    header += [f"Top {share}%{side}" for share in CONTACTED for side in ("", ", logistic")]
    note = (
        "The share of new cases that is reached by contacting the people with the highest probabilities and, in "
        "brackets, the new cases in 100 people contacted. A share is left out where few new cases stand behind it."
    )
    rows = [row for row in rows if set(row[2:]) != {w.WITHHELD}]
    return Table.of(f"The yield of contacting those at highest risk{', by threshold' * thresholds}", header, rows, note)
