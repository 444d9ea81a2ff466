"""Thread pools. JAX hangs after `fork`, so nothing here starts a process."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def get_thread_count(requested_count: int | None) -> int:
    """Returns `requested_count`, or if that is None the cores that this process may use."""
    if requested_count:
        return requested_count
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    buffer_size: int | None = None,
) -> Iterator[Result]:
    """An ordered, lazy `map` with at most `buffer_size` results pending (default: 2 a thread)."""
    pending: collections.deque[Future[Result]] = collections.deque()
    pool = ThreadPoolExecutor(thread_count)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > (buffer_size or 2 * thread_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_iterator[Item](items: Iterable[Item], buffer_size: int = 2) -> Iterator[Item]:
    """Advances `items` on another thread, at most `buffer_size` items ahead of the caller."""
    iterator = iter(items)

    def read_next(_: int) -> list[Item]:
        return list(itertools.islice(iterator, 1))

    for next_items in map_in_threads(read_next, itertools.count(), 1, buffer_size):
        if not next_items:
            return
        yield next_items[0]
