"""Work on several parts at once. NumPy, Arrow and torch all let go of the interpreter while they compute."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

MOST_THREADS = 8  # each holds a part in memory, and more would mostly wait for the interpreter


def in_threads[Part, Result](work: Callable[[Part], Result], parts: Iterable[Part]) -> Iterator[Result]:
    """`map`, on the cores that torch may use, and never far ahead of the caller."""
    cores, parts = torch.get_num_threads(), list(parts)
    threads = min(cores, len(parts), MOST_THREADS)
    if threads <= 1:
        yield from map(work, parts)
        return
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(cores // threads,))
    try:
        for part in parts:
            pending.append(pool.submit(work, part))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
