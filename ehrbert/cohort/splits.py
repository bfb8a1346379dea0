"""Splits by a hash of the person's id, so that nobody's split depends on who else is in the file."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike

TRAIN, TUNING, HELD_OUT = "train", "tuning", "held_out"
HELD_OUT_SHARE = 0.2
TUNING_SHARE = 0.15  # of the people who are not held out


def hash_to_unit(person_ids: ArrayLike, salt: str) -> np.ndarray:
    """A number in [0, 1) for each id: the same on every machine, and independent between salts."""
    people = np.asarray(person_ids, object)  # pandas hands out its strings slowly one by one
    digests = (hashlib.blake2b(f"{salt}:{person}".encode(), digest_size=4).digest() for person in people)
    return np.frombuffer(b"".join(digests), dtype=">u4") / 2**32


def assign_folds(person_ids: ArrayLike, folds: int) -> np.ndarray:
    """With five folds, fold 0 is the held-out split of `assign_splits`."""
    return (hash_to_unit(person_ids, "fold") * folds).astype(np.int64)


def assign_splits(person_ids: ArrayLike, held_out: np.ndarray | None = None) -> np.ndarray:
    """Name each person's split. `held_out` marks the people of a fold; by default a fifth are held out."""
    if held_out is None:
        held_out = hash_to_unit(person_ids, "fold") < HELD_OUT_SHARE
    return np.where(held_out, HELD_OUT, np.where(hash_to_unit(person_ids, TUNING) < TUNING_SHARE, TUNING, TRAIN))
