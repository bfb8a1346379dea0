"""The table of draws: each row is one way in which all of a person's targets may turn out."""

import hashlib
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from ehrbert.errors import EHRBertError
from ehrbert.forecast.outlook import UNDER_AGE, Outlook

MOST_DRAWS, MOST_ROWS_IN_MEMORY = 10_000, 20_000_000
DRAWS_AT_ONCE = 50_000
COLUMNS = ("person_id", "as_of", "age", "years", "draw", "note")  # the targets stand before the last
INDEPENDENT = "this model holds no correlations, so targets are taken as independent; recalibrate it"


def check_draws(draws: Any, seed: Any, rows: int = 0) -> None:
    """`rows` is the number of people and horizons whose draws are to be held in memory."""
    if not isinstance(draws, Integral) or isinstance(draws, bool) or not 1 <= int(draws) <= MOST_DRAWS:
        raise EHRBertError(f"--draws must be a whole number from 1 to {MOST_DRAWS:,}")
    if not isinstance(seed, Integral):
        raise EHRBertError("--seed must be a whole number")
    if rows * int(draws) > MOST_ROWS_IN_MEMORY:
        raise EHRBertError(
            f"draws: {rows * int(draws):,} rows are more than the {MOST_ROWS_IN_MEMORY:,} that are held in memory; "
            "ask for fewer, or let the command `ehrbert predict` write them to a file"
        )


def draws_table(outlook: Outlook, draws: int, seed: int) -> pd.DataFrame:
    """A person's draws follow from their id, cut-off, horizon and the `seed`, and not from who else is forecast."""
    rows, names = len(outlook.age), outlook.joint.calibration.processor.target_names
    check_draws(draws, seed, rows)
    if taken := set(names) & set(COLUMNS):
        raise EHRBertError(f"--draws: the target {min(taken)} has the name of another column of the table")
    keys = list(zip(outlook.person_id, outlook.age.round(4).tolist(), outlook.years.tolist(), strict=True))

    def normal(key: tuple) -> np.ndarray:
        digest = hashlib.sha256("|".join(map(str, (*key, seed))).encode()).digest()
        return np.random.default_rng(int.from_bytes(digest[:16])).standard_normal((draws, len(names)))

    values, step = np.empty((rows, draws, len(names))), DRAWS_AT_ONCE // draws
    for some in (slice(start, start + step) for start in range(0, rows, step)):
        values[some] = outlook.joint.draws(
            outlook.mean[some], outlook.spread[some], np.stack([*map(normal, keys[some])])
        )

    def note_of(places: np.ndarray) -> str:
        own = [outlook.notes[place] for place in places]
        notes = [
            note if own.count(note) == len(own) else f"{', '.join(np.compress(np.array(own) == note, names))}: {note}"
            for note in dict.fromkeys(own)
            if note not in ("", UNDER_AGE)
        ]
        return "; ".join(notes + [INDEPENDENT] * (outlook.joint.correlation is None))

    kinds, kind = np.unique(outlook.note[:, outlook.outputs], axis=0, return_inverse=True)
    columns = outlook.who(draws) | {"years": outlook.years.repeat(draws), "draw": np.tile(np.arange(draws), rows)}
    columns |= dict(zip(names, values.reshape(-1, len(names)).T, strict=True))
    notes = pd.Index([*map(note_of, kinds), ""]).array.take(kind.ravel().repeat(draws))
    return pd.DataFrame(columns | {"note": notes})
