"""Whether a source holds people whom a model was fitted to, told from sums that show no single person.

Each person has three keys, and each key stands for a fixed row of random signs. A checkpoint stores the sum of its
people's rows. Regressing that on the sum of a group here gives the share of the group that is in it. A sum has far
fewer numbers than people, so one person is lost in the noise of the others.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import t as student

from ehrbert.cohort.keys import mixed
from ehrbert.cohort.splits import HELD_OUT
from ehrbert.errors import EHRBertError
from ehrbert.model.configuration_ehrbert import UNRECORDED, EHRBertConfig
from ehrbert.prepared import Prepared
from ehrbert.study import Study, fingerprint

Sketch = dict[str, str]  # for each kind of key, the sum as numbers with spaces between

PEOPLE_PER_NUMBER, USUAL_SIZES, LEAST_SIZE = 8, (64, 1024), 8
SUBSTANTIAL = 0.05  # of a group
CERTAIN, LIKELY, PROBABLE = 1e-4, 1e-3, 1e-2  # one-sided p-values


@dataclass(frozen=True)
class Overlap:
    """What is known of a source's people and a model's.

    Args:
        is_own: The model was fitted to people of this source, but to none of its held-out split.
        is_checked: The model has a sketch of everyone whom it was fitted to.
        at_most: If it is checked and not its own, the 95% upper limit of the share of the cohort among those.
    """

    is_own: bool
    is_checked: bool
    at_most: float = 1.0


def sketch_people(study: Study) -> Sketch:
    """Of everyone in a study who is not held out."""
    sketch = {}
    for name, (people, keys) in study.person_keys.items():
        keys = keys[study.split[people] != HELD_OUT]
        size = min(int(np.clip(len(keys) // PEOPLE_PER_NUMBER, *USUAL_SIZES)), len(keys) // 2)
        if size >= LEAST_SIZE:
            sketch[name] = " ".join(map(str, _sum_of_signs(keys, size)))
    return sketch


def with_people(config: EHRBertConfig | None, study: Study) -> dict[str, Any]:
    """The settings that say whom a model was fitted to, once it has also been fitted to `study`."""
    sketches, sources = (config.fitted_people or [], config.fitted_on) if config else ([], None)
    if config and not sketches:
        sources = sources or [UNRECORDED]
    new = sketch_people(study)
    return {"fitted_people": sketches if new in sketches else [*sketches, new], "fitted_on": sources}


def find_overlap(config: EHRBertConfig, study: Study) -> Overlap:
    """Stops if the source shares many people with the model's training, and nobody in it is known to be held out."""
    is_held_out, in_cohort = study.split == HELD_OUT, np.zeros(len(study.split), bool)
    in_cohort[study.cohort.windows.person] = True
    groups = np.stack([in_cohort & ~is_held_out, in_cohort & is_held_out, ~in_cohort & ~is_held_out])
    keys, sketches = study.person_keys, config.fitted_people or []
    is_own, at_most = config.fitted_on is not None and source_digest(study.data) in config.fitted_on, 0.0
    for sketch in sketches:
        sums = {name: _sums(sketch[name], *keys[name], groups) for name in keys if name in sketch}
        if {"first", "last"} <= sums.keys():  # together they show a smaller overlap than either
            sums["both"] = np.vstack([sums["first"], sums["last"]])
        found = {name: _shares(columns) for name, columns in sums.items()}
        is_shared = any((shares.p[["rest", "outside"]] < CERTAIN).any() for shares in found.values())
        has_ids = is_shared and "id" in found and bool((found["id"].p[["rest", "outside"]] < PROBABLE).any())
        # The same ids keep their split, unless the source brings splits of its own.
        doubted, level = (["held out"], LIKELY) if has_ids else (["cohort", "rest", "held out"], CERTAIN)
        for shares in found.values():
            if ((shares.p[doubted] < level) & (shares.share[doubted] >= SUBSTANTIAL)).any():
                raise EHRBertError(
                    f"{study.data.name}: holds many of the people whom the model was fitted to, under other ids or "
                    "splits, so nobody in it is known to be held out; use the ids and splits of training, or leave "
                    "those people out"
                )
        is_own |= has_ids
        # Ids say nothing of people who were given new ones, and either end of a record may have changed.
        at_most += max((shares.high["cohort"] for name, shares in found.items() if name != "id"), default=1)
    return Overlap(is_own, bool(sketches) and not config.fitted_on, min(float(at_most), 1))


def source_digest(data: Prepared) -> str:
    """All that a checkpoint of format 1 knows of its source: a digest of three totals."""
    events, total = 0, 0.0
    for shard in data.shards(columns=["numeric_value"]):
        events, total = events + len(shard), total + np.nansum(shard["numeric_value"].to_numpy(), dtype=np.float64)
    return fingerprint([len(data.people), events, f"{total:.9g}"])


def _sums(stored: str, people: np.ndarray, keys: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A stored sum in the first column, and that of each group beside it."""
    total = np.array(stored.split(), float)
    return np.column_stack([total, *(_sum_of_signs(keys[group[people]], len(total)) for group in groups)])


def _shares(columns: np.ndarray) -> pd.DataFrame:
    """For each group and for the whole cohort: its `share` in a stored sum, that share's `p`, and its `high` limit."""
    total, sums = columns[:, 0], columns[:, 1:]
    rows: dict[str, np.ndarray] = {}
    cohort = np.stack([sums[:, 0] + sums[:, 1], sums[:, 2]], axis=1)
    for names, design in ((("rest", "held out", "outside"), sums), (("cohort",), cohort)):
        inverse, freedom = np.linalg.pinv(design.T @ design), len(total) - design.shape[1]
        share = inverse @ design.T @ total
        variance = (((total - design @ share) ** 2).sum() + 1) / freedom  # the 1 keeps an exact match finite
        error = np.where(design.any(axis=0), np.sqrt(variance * np.abs(np.diag(inverse))), np.inf)
        high = np.maximum(share, 0) + student.ppf(0.95, freedom) * error
        rows |= dict(zip(names, np.stack([share, student.sf(share / error, freedom), high], axis=1), strict=False))
    return pd.DataFrame.from_dict(rows, orient="index", columns=["share", "p", "high"])


def _sum_of_signs(keys: np.ndarray, size: int) -> np.ndarray:
    salts, ones = mixed(np.arange(1, -(-size // 64) + 1)), np.zeros(size, np.int64)
    for start in range(0, len(keys), 10_000):
        words = pd.util.hash_array((keys[start : start + 10_000, None] ^ salts).ravel()).astype("<u8")
        ones += np.unpackbits(words.view(np.uint8)).reshape(-1, 64 * len(salts)).sum(axis=0, dtype=np.uint16)[:size]
    return 2 * ones - len(keys)
