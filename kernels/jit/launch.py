"""The one calling convention of all kernels, and running one from Python.

`kernel(params, table, x, y, inner, begin, end)` writes elements `begin` to `end` of the C-ordered output y.
The first four arguments are addresses; `inner` is the number of elements per step on the channel axis. It
returns 0, or 1 if it met a value that the output type cannot hold.
"""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from mtop.kernels.base import Array
from mtop.kernels.jit.cache import compile_function
from mtop.kernels.jit.threads import thread_count, together

KernelBody = Callable[[int, int, int, int, int, int, int], int]
_C_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 7)  # c_void_p converts fastest

TABLE_ALIGNMENT = 64
_THREAD_WORTHY_NS = 100_000  # a share of work that repays waking a Python thread


class Kernel:
    def __init__(
        self, source: Callable[..., Any], *options: Hashable, compiler: Callable[..., int] = compile_function
    ) -> None:
        self.address = compiler(source, *options)
        self.call: KernelBody = _C_KERNEL(self.address)


class Launch:
    """A kernel with its parameters.

    Work is split at multiples of `grain` elements, each of which takes about `cost` nanoseconds. If there is
    a `prepare` kernel, it turns the raw table into the `table_bytes` that the main kernel reads.
    """

    most_parts = 64  # to split one call into

    def __init__(
        self,
        kernel: Kernel,
        params: Sequence[int | float],
        *,
        cost: float,
        grain: int = 64,
        prepare: Kernel | None = None,
        table_bytes: int = 0,
    ) -> None:
        self.kernel, self.cost, self.grain = kernel, cost, grain
        self.prepare, self.table_bytes = prepare, table_bytes
        words = [np.float64(p).view(np.int64) if isinstance(p, float) else p for p in params]
        self._params = np.array(words, np.int64)
        self.params = address_of(self._params)

    def table_from(self, raw: Array) -> Array:
        """What the kernel reads, for a raw table that is C-ordered and of the planned shape and type."""
        if self.prepare is None:
            return raw
        table = aligned_bytes(self.table_bytes)
        self.prepare.call(self.params, 0, address_of(raw), address_of(table), 0, 0, 0)
        return table

    def run(self, table: Array, x: Array, y: Array, inner: int, threads: int | None) -> None:
        """Fill y from x. Both are C-ordered and aligned, and either the same memory or apart."""
        if y.size * self.cost < 2 * _THREAD_WORTHY_NS:
            self.kernel.call(self.params, address_of(table), address_of(x), address_of(y), inner, 0, y.size)
            return

        def part(span: tuple[int, int]) -> None:  # the closure keeps the arrays alive for as long as it runs
            self.kernel.call(self.params, address_of(table), address_of(x), address_of(y), inner, *span)

        self.share(part, y.size, threads)

    def share(self, part: Callable[[tuple[int, int]], None], size: int, threads: int | None) -> None:
        """Call `part((begin, end))` over `size` elements, on as many threads as pay."""
        parts = max(1, min(thread_count(threads), self.most_parts, int(size * self.cost / _THREAD_WORTHY_NS)))
        step = -(-size // (parts * self.grain)) * self.grain
        together(part, [(at, min(at + step, size)) for at in range(0, size, step)])


def aligned_bytes(size: int) -> Array:
    space = np.empty(size + TABLE_ALIGNMENT, np.uint8)
    return space[-address_of(space) % TABLE_ALIGNMENT :][:size]


def address_of(array: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # a third of the time of `.ctypes.data`
    except (TypeError, ValueError):  # read-only or empty
        return int(array.ctypes.data)
