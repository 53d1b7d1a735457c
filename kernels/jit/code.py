"""Writing LLVM IR with Python's operators and loops. It is compiled as it stands, in a tenth of numba's time.

Addresses are 64-bit integers, and nothing here checks bounds.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from mtop.kernels.base import DType
from mtop.kernels.jit.cache import compile_module, has
from mtop.kernels.jit.pointers import I64, call_llvm, emit_prefetch
from mtop.kernels.jit.vectors import mangled

I1, I8, I16, I32 = (ir.IntType(bits) for bits in (1, 8, 16, 32))
F32 = ir.FloatType()
_PAGE_BYTES = 4096  # or a multiple


def vector(element: Any, count: int) -> Any:
    return ir.VectorType(element, count)


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Term", "Term | float"], "Term"]:
    def apply(a: "Term", b: "Term | float") -> "Term":
        return a.apply(on_floats if a.element == F32 else on_integers, a.like(b).value)

    return apply


def _comparison(sign: str) -> Callable[["Term", "Term | float"], "Term"]:
    def compare(a: "Term", b: "Term | float") -> "Term":
        emit = a.builder.fcmp_ordered if a.element == F32 else a.builder.icmp_signed
        return Term(a.builder, emit(sign, a.value, a.like(b).value))

    return compare


class Term:
    """A number or a vector in the code being written. Integers are signed, and `//` rounds toward zero."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value, self.type = builder, value, value.type
        self.element, self.count = getattr(self.type, "element", self.type), getattr(self.type, "count", 0)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __floordiv__, __mod__ = _operator("sub", "fsub"), _operator("sdiv"), _operator("srem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")

    def apply(self, instruction: str, *operands: Any) -> "Term":
        return Term(self.builder, getattr(self.builder, instruction)(self.value, *operands))

    def like(self, other: "Term | float") -> "Term":
        """A Python number as a constant of this type."""
        if isinstance(other, Term):
            return other
        return Term(self.builder, self.type([other] * self.count if self.count else other))

    def pick(self, chosen: "Term", otherwise: "Term | float") -> "Term":
        return self.apply("select", chosen.value, chosen.like(otherwise).value)

    def at_most(self, limit: "Term | float") -> "Term":
        return (self < limit).pick(self, limit)

    def at_least(self, limit: "Term | float") -> "Term":
        """NaN gives the limit."""
        return (self > limit).pick(self, limit)

    def convert(self, instruction: str, element: Any) -> "Term":
        return self.apply(instruction, vector(element, self.count) if self.count else element)

    def view(self, element: Any) -> "Term":
        """The same bits as a vector of another element."""
        return self.apply("bitcast", vector(element, _bits(self.type) // _bits(element)))

    def bits(self) -> "Term":
        """A vector of truth values as one integer."""
        return self.apply("bitcast", ir.IntType(self.count))

    def lane(self, number: "Term") -> "Term":
        return self.apply("extract_element", number.value)

    def any(self) -> "Term":
        return self.bits().differs(0)

    def shuffle(self, picks: Sequence[int], other: "Term | None" = None) -> "Term":
        return self.apply("shuffle_vector", (other or self).value, vector(I32, len(picks))(list(picks)))

    def splat(self, count: int) -> "Term":
        single = self.builder.insert_element(vector(self.type, 1)(ir.Undefined), self.value, I32(0))
        return Term(self.builder, single).shuffle([0] * count)

    def intrinsic(self, name: str, *others: "Term") -> "Term":
        """One of LLVM's functions whose operands and result all have this type."""
        values = [term.value for term in (self, *others)]
        return Term(self.builder, call_llvm(self.builder, f"llvm.{name}.{mangled(self.type)}", self.type, *values))


def _bits(kind: Any) -> int:
    return int(getattr(kind, "count", 1) * getattr(getattr(kind, "element", kind), "width", 32))


def joined(parts: Sequence[Term]) -> Term:
    """Vectors of one type, end to end."""
    total = len(parts) * parts[0].count
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [a.shuffle(range(2 * a.count), b) for a, b in pairs]
    return parts[0].shuffle(range(total))


class Code:
    """The function being written."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def term(self, value: Any) -> Term:
        """A term of an LLVM value, or of a Python integer."""
        return value if isinstance(value, Term) else Term(self.builder, I64(value) if isinstance(value, int) else value)

    def zeros(self, kind: Any) -> Term:
        return self.term(kind(None))

    def _pointer(self, address: Term, kind: Any) -> Any:
        return self.builder.inttoptr(address.value, kind.as_pointer())

    def load(self, address: Term, kind: Any) -> Term:
        return self.term(self.builder.load(self._pointer(address, kind), align=1))

    def store(self, address: Term, term: Term) -> None:
        self.builder.store(term.value, self._pointer(address, term.type), align=1)

    def entry(self, table: Term, index: Term | int) -> Term:
        """An entry of a table of 64-bit integers."""
        return self.load(table + index * 8, I64)

    def fields(self, address: Term, layout: DType) -> Any:
        """The fields of a record of 64-bit integers, by name."""
        return SimpleNamespace(**{name: self.entry(address, k) for k, name in enumerate(layout.names or ())})

    def opaque(self, number: Term) -> Term:
        """The same number. LLVM cannot see that, so it gives no loop a counter for each address made from it."""
        return self.term(self.builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [number.value], False))

    def complete(self, vectors: Sequence[Term]) -> None:
        """Have these computed before any later load. LLVM would start so many loads early that sums spill."""
        if has("avx2"):
            kind = ir.FunctionType(ir.VoidType(), [term.type for term in vectors])
            self.builder.asm(kind, "", "v," * len(vectors) + "~{memory}", [term.value for term in vectors], True)

    def prefetch(self, address: Term) -> None:
        emit_prefetch(self.builder, address.value)

    def call(self, function: Term, *arguments: Term | int) -> Term:
        callee = self._pointer(function, ir.FunctionType(I64, [I64] * len(arguments)))
        return self.term(self.builder.call(callee, [self.term(argument).value for argument in arguments]))

    def llvm(self, name: str, result: Any, *arguments: Term) -> Term:
        return self.term(call_llvm(self.builder, f"llvm.{name}", result, *(term.value for term in arguments)))

    @contextlib.contextmanager
    def when(self, condition: Term, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.value, likely):
            yield

    def rarely(self, condition: Term, usual: Sequence[Term], instead: Callable[[], Sequence[Term]]) -> list[Term]:
        """`instead()` if the condition holds, else `usual`."""
        before = self.builder.block
        with self.when(condition, likely=False):
            changed, inside = instead(), self.builder.block
        return self._merge((usual, before), (changed, inside))

    def _merge(self, *sources: tuple[Sequence[Term], Any]) -> list[Term]:
        merged = [self.term(self.builder.phi(term.type)) for term in sources[0][0]]
        for terms, block in sources:
            for phi, term in zip(merged, terms, strict=True):
                phi.value.add_incoming(term.value, block)
        return merged

    @contextlib.contextmanager
    def repeat(self, state: list[Term], again: Callable[[], Term]) -> Iterator[None]:
        """Run the block once, and then while `again()`. What it assigns to `state` carries over."""
        before, head = self.builder.block, self.builder.append_basic_block()
        self.builder.branch(head)
        self.builder.position_at_end(head)
        state[:] = carried = self._merge((state, before))
        yield
        condition, done = again(), self.builder.append_basic_block()
        for phi, term in zip(carried, state, strict=True):
            phi.value.add_incoming(term.value, self.builder.block)
        self.builder.cbranch(condition.value, head, done)
        self.builder.position_at_end(done)

    def carry(self, state: list[Term], start: Term | int, stop: Term | int, step: Term | int = 1) -> Iterator[Term]:
        """A loop over a range that is not empty. What its body assigns to `state` carries over."""
        both = [self.term(start), *state]
        with self.repeat(both, lambda: both[0] < stop):
            index, *state[:] = both
            yield index
            both[:] = index + step, *state

    def range(self, start: Term | int, stop: Term | int, step: Term | int = 1) -> Iterator[Term]:
        with self.when(self.term(start) < stop):
            yield from self.carry([], start, stop, step)

    def true_lanes(self, state: list[Term], mask: Term) -> Iterator[Term]:
        """A loop over the numbers of a mask's true lanes, of which there must be one. `state` is as for `carry`."""
        both = [mask.bits().convert("zext", I64), *state]
        with self.repeat(both, lambda: both[0].differs(0)):
            left, *state[:] = both
            yield self.llvm("cttz.i64", I64, left, self.term(I1(0)))
            both[:] = left & (left - 1), *state

    def load_some(self, address: Term, size: int, count: Term) -> Term:
        """`size` bytes, of which only the first `count`, at least one, need exist."""
        if has("avx512bw"):
            mask = self._first(size, count)
            kind = vector(I8, mask.count)
            operands = self.term(self._pointer(address, kind)), self.term(I32(1)), mask, self.zeros(kind)
            return self.llvm(f"masked.load.{mangled(kind)}.p0", kind, *operands).shuffle(range(size))

        def copied() -> list[Term]:
            space = self._space(size)
            self._copy(space, address, count)
            return [space]

        leaves_page = (count < size) & ((address & (_PAGE_BYTES - 1)) > _PAGE_BYTES - size)
        return self.load(self.rarely(leaves_page, [address], copied)[0], vector(I8, size))

    def store_some(self, address: Term, term: Term, count: Term) -> None:
        """Store only the first `count` bytes, which may be none or all."""
        data = term.view(I8)
        if has("avx512bw"):
            mask = self._first(data.count, count)
            data = data.shuffle([k % data.count for k in range(mask.count)])
            operands = data, self.term(self._pointer(address, data.type)), self.term(I32(1)), mask
            self.llvm(f"masked.store.{mangled(data.type)}.p0", ir.VoidType(), *operands)
            return
        space, partial = self._space(data.count), count < data.count
        self.store(partial.pick(space, address), data)
        with self.when(partial):
            self._copy(address, space, count.at_least(0))

    def _first(self, size: int, count: Term) -> Term:
        width = max(16, 1 << (size - 1).bit_length())
        limit = count.at_least(0).at_most(size).convert("trunc", I8).splat(width)
        return self.term(vector(I8, width)(list(range(width)))) < limit

    def _space(self, size: int) -> Term:
        return self.term(self.builder.ptrtoint(cgutils.alloca_once(self.builder, I8, size), I64))

    def _copy(self, to: Term, source: Term, count: Term) -> None:
        for kind, start, stop in ((I64, 0, count & -8), (I8, count & -8, count)):
            for at in self.range(start, stop, kind.width // 8):
                self.store(to + at, self.load(source + at, kind))


@functools.cache
def compile_code(write: Callable[..., Term | None], *options: Hashable) -> int:
    """The address of a C function of 64-bit integers, whose body `write(code, *options, *arguments)` emits."""

    def module(name: str) -> str:
        count = write.__code__.co_argcount - 1 - len(options)
        function = ir.Function(ir.Module(), ir.FunctionType(I64, [I64] * count), name)
        function.attributes.add("nounwind")
        code = Code(ir.IRBuilder(function.append_basic_block()))
        code.builder.ret(code.term(write(code, *options, *map(code.term, function.args)) or 0).value)
        return str(function.module)

    return compile_module(write, options, module)
