"""A vector for each code, alike for codes that the same people have far more often than chance would give."""

from collections.abc import Iterable

import numpy as np
from scipy import linalg, sparse

from ehrbert.features.tokens import Concepts
from ehrbert.timeline.records import Records
from ehrbert.timeline.windows import Windows

RELATED_SIZE = 96
MOST_CODES = 4096  # the commonest; the others keep a vector of zeros
MOST_PAIRS = 1e9  # of one person's codes, over all the people who are counted
SURPRISE = 3.0  # standard deviations above chance


def holdings(concepts: Concepts, records: Records, windows: Windows) -> Iterable[sparse.csr_array]:
    """[people, concepts], a few people at a time: 1 where the history of their one window holds a concept."""
    for _, part, _ in records.histories(windows):
        readings = concepts.read(part)
        marks = np.ones(len(readings.day), np.float32)
        yield sparse.csr_array((marks, (readings.person, readings.concept)), (len(part), len(concepts.names))).sign()


def related_codes(concepts: Concepts, records: Records, windows: Windows) -> np.ndarray:
    """[concepts, RELATED_SIZE], from the histories of `windows`. Measurements get zeros."""
    vectors = np.zeros((len(concepts.names), RELATED_SIZE), np.float32)
    codes = slice(concepts.num_measurements, concepts.num_measurements + MOST_CODES)
    if len(vectors[codes]) < 2:
        return vectors
    held, pairs = [], 0.0
    for part in holdings(concepts, records, windows):
        held.append(part[:, codes])
        if (pairs := pairs + (held[-1].sum(axis=1) ** 2).sum()) > MOST_PAIRS:
            break
    has = sparse.vstack(held)
    together, each = (has.T @ has).toarray(), has.sum(axis=1).astype(np.float64)
    # Chance allows for some people having many more codes than others.
    expected = np.outer(together.diagonal(), together.diagonal()) * np.float32(each @ each / max(each.sum(), 1) ** 2)
    lift = np.log((together + 1) / (expected + 1)) * (together - expected > SURPRISE * np.sqrt(expected + 1))
    np.fill_diagonal(lift, 0)
    np.fill_diagonal(lift, lift.max(axis=1))
    if len(linked := np.flatnonzero(lift.diagonal())):
        largest = [max(len(linked) - RELATED_SIZE, 0), len(linked) - 1]
        strength, axes = linalg.eigh(lift[np.ix_(linked, linked)], subset_by_index=largest)
        found = (axes * np.sqrt(strength.clip(min=0)))[:, ::-1]
        vectors[codes][linked, : found.shape[1]] = found / np.linalg.norm(found, axis=1, keepdims=True).clip(min=1)
    return vectors
