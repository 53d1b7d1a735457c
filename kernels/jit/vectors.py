"""Vector primitives as LLVM IR. Only `permute` differs between processors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir

from mtop.kernels.base import DType
from mtop.kernels.jit.cache import has
from mtop.kernels.jit.pointers import I64, call_llvm

VECTOR_BYTES = 64 if has("avx512bw") else 32 if has("avx2") else 16

# By (vector bytes, element bytes): the instructions that index one register, and two.
_PERMUTES = {
    (64, 4): ("llvm.x86.avx512.permvar.sf.512", "llvm.x86.avx512.vpermi2var.ps.512"),
    (64, 8): ("llvm.x86.avx512.permvar.df.512", "llvm.x86.avx512.vpermi2var.pd.512"),
    (32, 4): ("llvm.x86.avx2.permps",),
}
_I32 = ir.IntType(32)


def lane_count(dtype: DType) -> int:
    return VECTOR_BYTES // dtype.itemsize


def element_type(dtype: npt.DTypeLike) -> Any:
    """The LLVM type. float16 is carried as its bits, since not every processor can convert it."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f" and dtype.itemsize > 2:
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(8 * dtype.itemsize)


class Lanes:
    """Emits operations on vectors with as many lanes as one register has of `dtype`."""

    def __init__(self, builder: Any, dtype: DType) -> None:
        self.builder = builder
        self.dtype = dtype
        self.index_dtype = np.dtype(f"i{dtype.itemsize}")
        self.count = lane_count(dtype)
        self._permutes = _PERMUTES.get((VECTOR_BYTES, dtype.itemsize), ())
        self.permute_span = self.count * len(self._permutes)

    def type(self, dtype: npt.DTypeLike) -> Any:
        return ir.VectorType(element_type(dtype), self.count)

    def constant(self, value: float, dtype: npt.DTypeLike) -> Any:
        return self.type(dtype)([value] * self.count)

    def splat(self, scalar: Any) -> Any:
        empty = ir.VectorType(scalar.type, self.count)(ir.Undefined)
        return self.shuffle(self.builder.insert_element(empty, scalar, _I32(0)), empty, [0] * self.count)

    def shuffle(self, a: Any, b: Any, picks: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(a, b, self.type(np.int32)(list(picks)))

    def first(self, count: Any) -> Any:
        """The mask of the first `count` lanes, for `count` from 0 to the number of lanes."""
        limit = self.splat(self.builder.trunc(count, _I32))
        return self.builder.icmp_signed("<", self.type(np.int32)(list(range(self.count))), limit)

    def at(self, address: Any, dtype: npt.DTypeLike, offset: Any) -> Any:
        """A pointer to element `offset` of the array at `address`."""
        return self.builder.gep(self.builder.inttoptr(address, element_type(dtype).as_pointer()), [offset])

    def load(self, pointer: Any, dtype: npt.DTypeLike, mask: Any = None) -> Any:
        kind = self.type(dtype)
        pointer = self.builder.bitcast(pointer, kind.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=1)
        name = f"llvm.masked.load.{mangled(kind)}.p0"
        return call_llvm(self.builder, name, kind, pointer, _I32(1), mask, kind(None))

    def store(self, pointer: Any, vector: Any, mask: Any = None) -> None:
        pointer = self.builder.bitcast(pointer, vector.type.as_pointer())
        if mask is None:
            self.builder.store(vector, pointer, align=1)
        else:
            name = f"llvm.masked.store.{mangled(vector.type)}.p0"
            call_llvm(self.builder, name, ir.VoidType(), vector, pointer, _I32(1), mask)

    def entries(self, table: Any, offset: Any) -> Any:
        """Consecutive entries of a table that does not change while the kernel runs."""
        return self._unchanging(self.load(self.builder.gep(table, [offset]), self.dtype))

    def entry(self, table: Any, offset: int) -> Any:
        """One entry of such a table, in every lane."""
        return self.splat(self._unchanging(self.builder.load(self.builder.gep(table, [I64(offset)]))))

    def _unchanging(self, load: Any) -> Any:
        # Lets LLVM keep the table in registers across stores to the output.
        load.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return load

    def gather(self, table: Any, index: Any) -> Any:
        """`table[index]`, as scalar loads: these match gather instructions, and beat them on AMD."""
        result = self.type(self.dtype)(ir.Undefined)
        for lane in map(_I32, range(self.count)):
            entry = self.builder.gep(table, [self.builder.extract_element(index, lane)])
            result = self.builder.insert_element(result, self.builder.load(entry), lane)
        return result

    def permute(self, table: Any, start: int, size: int, index: Any) -> Any:
        """`table[start + index % size]` in one instruction; `size` is that of one register or two."""
        real = self.type(f"f{self.dtype.itemsize}")
        starts = range(start, start + size, self.count)
        low, *high = (self.builder.bitcast(self.entries(table, I64(at)), real) for at in starts)
        picked = call_llvm(self.builder, self._permutes[len(high)], real, low, index, *high)
        return self.builder.bitcast(picked, self.type(self.dtype))

    def at_least(self, a: Any, b: Any) -> Any:
        if self.dtype.kind == "f":
            return self.builder.fcmp_ordered(">=", a, b)
        compare = self.builder.icmp_signed if self.dtype.kind == "i" else self.builder.icmp_unsigned
        return compare(">=", a, b)

    def transpose(self, rows: Sequence[Any]) -> list[Any]:
        """Transpose a square of vectors, by swapping ever smaller off-diagonal blocks."""
        rows, count = list(rows), self.count
        for block in (count >> step for step in range(1, count.bit_length())):
            upper = [count + lane - block if lane & block else lane for lane in range(count)]
            lower = [count + lane if lane & block else lane + block for lane in range(count)]
            for top in (row for row in range(count) if not row & block):
                a, b = rows[top], rows[top + block]
                rows[top], rows[top + block] = self.shuffle(a, b, upper), self.shuffle(a, b, lower)
        return rows


def mangled(kind: Any) -> str:
    """A vector type, as it appears in the names of LLVM's functions."""
    return f"v{kind.count}{kind.element.intrinsic_name}"
