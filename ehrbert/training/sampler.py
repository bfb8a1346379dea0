"""The order in which training takes its rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

BATCHES_SORTED_TOGETHER = 300


@dataclass
class LengthSampler:
    """Batches of windows of like length, in random order. The order depends on the seed and the epoch alone."""

    lengths: np.ndarray
    batch_size: int
    seed: int
    epoch: Callable[[], int]  # since `set_epoch` does not reach the sampler of a resumed run on several ranks

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch()])
        order, rest = np.split(rng.permutation(len(self)), [len(self) - len(self) % self.batch_size])
        pool = np.arange(len(order)) // (BATCHES_SORTED_TOGETHER * self.batch_size)
        batches = order[np.lexsort((self.lengths[order], pool))].reshape(-1, self.batch_size)
        return iter(np.append(rng.permutation(batches), rest).tolist())
