"""Locks and cached attributes that survive `fork`, whose child has only the thread that called it."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")

_renewed: "weakref.WeakSet[Any]" = weakref.WeakSet()


def lock_renewed_by_fork() -> "threading.RLock":
    """A lock that a child finds free. It suits work that leaves nothing half done if its thread vanishes."""
    lock = threading.RLock()
    _renewed.add(lock)
    return lock


def lock_delaying_fork() -> "threading.RLock":
    """A lock for the process's whole life, which `fork` waits for. A later one must be taken before an earlier one."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def _renew_locks() -> None:
    for lock in _renewed:
        lock._at_fork_reinit()


os.register_at_fork(after_in_child=_renew_locks)


class cached(Generic[T]):
    """`functools.cached_property` without the lock that all instances share before Python 3.12."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return cast(T, self)
        return cast(T, vars(instance).setdefault(self._compute.__name__, self._compute(instance)))


def return_free_memory() -> None:
    """glibc keeps what one thread freed, and other threads cannot use it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
