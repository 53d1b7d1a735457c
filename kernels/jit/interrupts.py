"""Stopping native calls that have no bound. Python handles a signal only once such a call has returned."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

_ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_stoppers: dict[int | None, Callable[[], None]] = {}  # by thread
_host_pipe = [-1]  # where the program itself wants to hear of signals, as asyncio does


def stoppable(call: Callable[[], T], stop: Callable[[], None]) -> T:
    """Make a call that `stop` can end from another thread. On the main thread, Ctrl-C does that."""
    thread, displaced = threading.get_ident(), None
    try:
        _stoppers[thread] = stop
        if thread == threading.main_thread().ident:
            displaced = signal.set_wakeup_fd(_signal_pipe())
            _host_pipe[0] = displaced = _host_pipe[0] if displaced == _signal_pipe() else displaced
        return call()
    finally:
        if displaced is not None:
            signal.set_wakeup_fd(displaced)
        _stoppers.pop(thread, None)


def stop_calls(threads: Iterable[int | None]) -> None:
    for thread in threads:
        if stop := _stoppers.get(thread):
            stop()


@functools.cache
def _signal_pipe() -> int:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    threading.Thread(target=_watch, args=(reader,), name="mtop signals", daemon=True).start()
    return writer


def _watch(reader: int) -> None:
    while numbers := os.read(reader, 64):
        if _ENDING_SIGNALS.intersection(numbers):
            stop_calls([threading.main_thread().ident])
        with contextlib.suppress(OSError):
            os.write(_host_pipe[0], numbers)


os.register_at_fork(after_in_child=_signal_pipe.cache_clear)
os.register_at_fork(after_in_child=_stoppers.clear)
