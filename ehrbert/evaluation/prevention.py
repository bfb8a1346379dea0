"""What a shared report may show of who will cross."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from ehrbert.evaluation.crossing import CONTACTED, CUTS, INDEPENDENT, NORMAL_TODAY, SCORES, Crossing
from ehrbert.evaluation.disclosure import Disclosure, Ledger
from ehrbert.evaluation.metrics import contacted, net_benefit
from ehrbert.evaluation.reliability import probability_curve

BLUR = 0.2  # of a decision curve's cut, in logits; a sharp one would step at each person
KEYS = ["name", "high", "value"]  # the last two are empty for a condition
SHOWN = [name for name in SCORES + INDEPENDENT if name.startswith(("auroc", "over", "expected_over", "brier"))]


@dataclass
class Prevention:
    """Each table has the `KEYS` of a condition or a threshold, and the `model` or its logistic comparator."""

    scores: pd.DataFrame
    calibration: pd.DataFrame  # of the conditions, like the next
    decisions: pd.DataFrame
    too_few: list[str]  # the conditions that may not be shown

    @classmethod
    def of(cls, crossings: list[Crossing], model: str, rules: Disclosure) -> "Prevention":
        """Counts are rounded ones, since the groups overlap in too many ways for true shares to be safe."""
        scores, points, decisions, too_few = [], [], [], []
        for own in (one for one in crossings if one.model == model and one.among == NORMAL_TODAY):
            if not (rules.are_enough(own.person[own.case]) and rules.are_enough(own.person[~own.case])):
                too_few += [own.name] * (own.threshold is None)
                continue
            key = _key(own)
            counts = {"n": rules.count(len(own.case)), "cases": rules.count(own.case.sum()), "rule": own.rule}
            for one in filter(None, (own, own.logistic)):
                which = key | {"model": one.model}
                shown = {name: round(one.scores.get(name, np.nan), 4 if "less" in name else 3) for name in SHOWN}
                scores.append(which | counts | shown | _yields(one, rules))
                if own.threshold is None:
                    points += [which | point for point in probability_curve(one.expected, one.case, one.person, rules)]
                    decisions += [which | point for point in _decisions(one, rules)]
        yields = [f"{score}_in_top_{share}" for score in ("found", "yield") for share in CONTACTED]
        return cls(
            pd.DataFrame(scores, columns=[*KEYS, "model", "n", "cases", "rule", *SHOWN, *yields]),
            pd.DataFrame(points, columns=[*KEYS, "model", "expected", "observed"]),
            pd.DataFrame(decisions, columns=[*KEYS, "model", "cut", "net_benefit", "of_everyone"]),
            too_few,
        )


def _key(one: Crossing) -> dict[str, Any]:
    return {"name": one.name} | (vars(one.threshold) if one.threshold else {})


def _yields(one: Crossing, rules: Disclosure) -> dict[str, float]:
    """The widest first. A narrower one is given only if it leaves enough cases, and others, between the two."""
    ledger, row = Ledger(len(one.case), rules), dict[str, float]()
    for share in reversed(CONTACTED):
        chosen, names = (
            contacted(one.probability, share / 100) > 0.5,
            [f"{s}_in_top_{share}" for s in ("found", "yield")],
        )
        hits = (chosen & one.case).sum()
        shares = rules.true_share(hits, one.case.sum()), rules.true_share(hits, chosen.sum())
        if rules.are_enough(one.person[chosen]) and not np.isnan(shares).any() and ledger.admit(chosen, one.case):
            row |= {name: round(one.scores[name], 2) for name in names}
    return row


def _decisions(one: Crossing, rules: Disclosure) -> list[dict[str, float]]:
    """As far as enough people are acted on. Their few digits do not give the number of cases."""
    cuts = np.array([cut for cut in CUTS if rules.are_enough(one.person[one.probability >= cut])])
    acted_on = expit((logit(one.probability.clip(1e-6, 1 - 1e-6)) - logit(cuts)[:, None]) / BLUR)
    share = float(f"{one.case.mean():.2g}")
    everyone = share - (1 - share) * cuts / (1 - cuts)
    rows = np.column_stack([cuts, net_benefit(acted_on, one.case, cuts), everyone]).round(3 + (share < 0.05)).tolist()
    return [dict(zip(("cut", "net_benefit", "of_everyone"), row, strict=True)) for row in rows]
