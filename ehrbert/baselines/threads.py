"""Fit several targets at once. Small fits gain little from a library's own threads."""

from collections.abc import Callable, Sequence

import torch
from threadpoolctl import ThreadpoolController

from ehrbert.timeline.threads import in_threads

MOST_ROWS = 40_000  # each thread holds a copy of its rows, and larger fits keep the cores busy by themselves


def side_by_side[Part, Result](work: Callable[[Part], Result], parts: Sequence[Part], *, rows: int) -> list[Result]:
    """`map`, where each of `parts` is a fit to so many `rows`."""
    if rows > MOST_ROWS or min(len(parts), torch.get_num_threads()) == 1:
        return list(map(work, parts))
    libraries = ThreadpoolController()

    def on_one_core(part: Part) -> Result:
        with libraries.select(user_api="openmp").limit(limits=1):  # which each thread must set for itself
            return work(part)

    with libraries.select(user_api="blas").limit(limits=1):
        return list(in_threads(on_one_core, parts))
