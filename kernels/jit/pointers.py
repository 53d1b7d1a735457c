"""Raw memory for numba code. Addresses are 64-bit integers, and nothing here checks bounds."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils

from mtop.kernels.base import DType
from mtop.kernels.jit.cache import JIT_OPTIONS

F = TypeVar("F", bound=Callable[..., Any])
I64 = ir.IntType(64)


def helper(function: F) -> F:
    """Make a Python function callable from kernels."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **JIT_OPTIONS)(function))


def intrinsic(typer: Callable[..., Any]) -> Any:
    """Define a function by the LLVM IR that it emits."""
    return numba.extending.intrinsic(typer)


@intrinsic
def pointer(_: Any, address: Any, kind: Any) -> Any:
    """`pointer(address, np.float32)[i]` reads or writes an element."""
    result = types.CPointer(kind.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, kind), emit


def record_at(layout: DType) -> Any:
    """Make a function that views an address as a record with the fields of a numpy dtype."""
    kind = numba.from_dtype(layout)

    @intrinsic
    def view(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(kind))

        return kind(types.int64), emit

    return view


def stack(size: int) -> Any:
    """Make a function that gives the address of `size` bytes in its caller's frame."""

    @intrinsic
    def reserve(_: Any) -> Any:
        def emit(context: Any, builder: Any, *_: Any) -> Any:
            space = cgutils.alloca_once(builder, ir.IntType(8), size=size)
            space.align = 64
            return builder.ptrtoint(space, I64)

        return types.int64(), emit

    return reserve


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call a C function with a tuple of 64-bit arguments."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(I64, [I64] * len(values))
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Ask for a cache line. Any address is safe."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        emit_prefetch(builder, args[0])

    return types.void(types.int64), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    read, keep, data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
    line = builder.inttoptr(address, cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, keep, data)


@intrinsic
def reinterpret(_: Any, value: Any, kind: Any) -> Any:
    """The same bits as another type of that width."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(kind.dtype))

    return kind.dtype(value, kind), emit


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call to an LLVM intrinsic."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)
