"""The table of risks: whether each person has each condition today, and their chance of it in the label window."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ehrbert.errors import EHRBertError
from ehrbert.events.conditions import Rules, conditions_of
from ehrbert.forecast.calibration import Calibration
from ehrbert.forecast.draws import INDEPENDENT
from ehrbert.forecast.joint import JointForecast
from ehrbert.forecast.outlook import UNDER_AGE, Outlook
from ehrbert.forecast.table import CHANCE_DECIMALS
from ehrbert.model.processing_ehrbert import EHRBertProcessor
from ehrbert.timeline.records import ADULT_AGE

COLUMNS = ("person_id", "as_of", "age", "condition", "years", "today", "probability", "note")


def model_rules(processor: EHRBertProcessor, more: Mapping[str, str] | None = None) -> Rules:
    """The conditions of a model's catalogue, and `more` by name, over the targets that it learnt."""
    rules = Rules(conditions_of(processor.catalogue, more), processor.target_names)
    if not rules.clauses:
        raise EHRBertError(
            f"this model has no condition over its targets ({', '.join(processor.target_names)}); "
            "give one with --condition NAME=RULE, or in Python conditions={name: rule}"
        )
    return rules


def risks_table(outlook: Outlook, more: Mapping[str, str] | None = None) -> pd.DataFrame:
    """A row for each person, horizon and condition. `more` holds other rules by name."""
    processor = outlook.joint.calibration.processor
    rules, whole = model_rules(processor, more), conditions_of(processor.catalogue, more)
    mean = np.where(outlook.age[:, None] < ADULT_AGE, np.nan, outlook.mean)
    today = rules.today(np.where(np.isnan(mean), np.nan, outlook.last[:, outlook.outputs]))
    counted = rules.counted(today) & rules.judge(mean)[0][:, None]
    chances = outlook.joint.chances(mean, outlook.spread, rules.clauses, counted)

    def note_of(row: int, number: int) -> str:
        """Also for `ANY`, which comes after the `whole` conditions."""
        clauses = [rules.clauses[place] for place in np.flatnonzero(counted[row, number])]
        used = list(dict.fromkeys(part.target for clause in clauses for part in clause))
        named = [part.target for own in whole[number : number + 1] for clause in own.clauses for part in clause]
        on_target = dict(zip(targets, (outlook.notes[place] for place in outlook.note[row]), strict=True))
        if not used:
            if outlook.age[row] < ADULT_AGE:
                return UNDER_AGE
            if named or np.isnan(mean[row]).all():
                return next(filter(None, (on_target[name] for name in named or rules.targets)))
            return "has every condition that the readings tell of" if today[row, number] == 1 else "no readings yet"
        notes = [f"uses only {', '.join(used)}"] * (len(used) < len(set(named)))
        if not named:
            notes.append(f"any of {', '.join(np.compress(today[row] == 0, rules.names)[:-1])}")
        notes += ["no reading yet, so today is not known"] * bool(np.isnan(today[row, number]))
        notes += [*filter(None, (on_target[name] for name in used))][:1]
        return "; ".join(notes + [INDEPENDENT] * (len(used) > 1 and outlook.joint.correlation is None))

    # Few rows differ in what their notes depend on.
    targets, size = [entry["name"] for entry in processor.catalogue["targets"]], len(rules.names)
    state = np.column_stack([outlook.note, np.nan_to_num(today, nan=2), outlook.age < ADULT_AGE]).astype(np.int16)
    state = np.ascontiguousarray(state).view(f"V{2 * state.shape[1]}").ravel()
    _, first, kind = np.unique(state, return_index=True, return_inverse=True)
    notes = pd.Index([*(note_of(row, number) for row in first for number in range(size)), ""]).array
    columns = outlook.who(size) | {
        "condition": pd.Index(rules.names).array.take(np.tile(np.arange(size), len(kind))),
        "years": outlook.years.repeat(size),
        "today": pd.arrays.BooleanArray(today.ravel() == 1, np.isnan(today).ravel()),
        "probability": chances.round(CHANCE_DECIMALS).ravel(),
        "note": notes.take((kind[:, None] * size + np.arange(size)).ravel()),
    }
    return pd.DataFrame(columns, copy=False)


def risks_to_score(
    calibration: Calibration, mean: np.ndarray, spread: np.ndarray, last: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """[windows, conditions and `ANY`, 3], from four tables [windows, outputs].

    The first is the chance that a user gets. A label can only show a condition through the targets that were
    measured, so the second is the chance of that. The third is the second with independent errors.
    """
    rules = Rules(conditions_of(calibration.processor.catalogue), calibration.processor.target_names)
    counted = rules.counted(rules.today(np.where(np.isnan(mean), np.nan, last))) & rules.judge(mean)[0][:, None]
    measured, joint = counted & rules.judge(labels)[0][:, None], JointForecast(calibration)
    ways = (joint, counted), (joint, measured), (JointForecast(calibration, is_independent=True), measured)
    return np.stack([way.chances(mean, spread, rules.clauses, marked) for way, marked in ways], axis=2)
