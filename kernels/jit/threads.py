"""Python threads for work that releases the GIL. numba's own thread layers abort after fork or under concurrency."""

import collections
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np

from mtop.kernels.base import MtopError
from mtop.kernels.jit.interrupts import stop_calls

T = TypeVar("T")
U = TypeVar("U")

_STOPPING_SECONDS = 0.01


def thread_count(threads: int | None) -> int:
    """Check a `threads` argument. None means the cores that this process may use."""
    if threads is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not isinstance(threads, int | np.integer) or threads < 1:
        raise MtopError(f"threads must be a positive integer or None, not {threads!r}")
    return int(threads)


@functools.cache
def _shared_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "mtop")


os.register_at_fork(after_in_child=_shared_pool.cache_clear)


def _start(pool: ThreadPoolExecutor, function: Callable[[T], U], item: T) -> Future[U]:
    try:
        return pool.submit(function, item)
    except RuntimeError:  # pools close when the main thread ends, though other threads may go on
        done: Future[U] = Future()
        done.set_result(function(item))
        return done


def together(function: Callable[[T], object], items: Sequence[T]) -> None:
    """Call a function for each item at once, the first on this thread."""
    others = [_start(_shared_pool(), function, item) for item in items[1:]]
    try:
        function(items[0])
    finally:
        _outlast(others)
    for other in others:
        other.result()


def _outlast(futures: Sequence[Future[object]]) -> None:
    try:
        wait(futures)
    except KeyboardInterrupt:  # nothing may write to the caller's arrays once the call has ended
        _outlast(futures)
        raise


def in_order(function: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """`map` on several threads, with only a few results waiting at any time."""
    if threads == 1:
        yield from map(function, items)
        return
    waiting: collections.deque[Future[U]] = collections.deque()
    workers: list[int] = []
    pool = ThreadPoolExecutor(threads, "mtop", lambda: workers.append(threading.get_ident()))
    try:
        for item in items:
            waiting.append(_start(pool, function, item))
            if len(waiting) > 2 * threads:
                yield _oldest_result(waiting)
        while waiting:
            yield _oldest_result(waiting)
    finally:
        running = [future for future in waiting if not future.cancel()]
        while wait(running, _STOPPING_SECONDS).not_done:  # nobody wants these results any more
            stop_calls(workers)
        pool.shutdown()


def _oldest_result(waiting: collections.deque[Future[U]]) -> U:
    waiting[0].result()  # it stays listed until it has ended
    return waiting.popleft().result()
