"""The vector search, written once, and the intrinsics through which the walks use it.

A sorted row is stored as a tree: node 1 is the root and node k has children 2k and 2k + 1. After `depth`
comparisons the node number, less 2^depth, is the count. Unused nodes hold a value that never counts. Integer
types have no such value, so node 0 holds the number of real thresholds, which caps the count.
An evenly spaced row has the words of its line in place of the nodes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from mtop.kernels.base import DType
from mtop.kernels.jit.code import Code
from mtop.kernels.jit.pointers import I64, intrinsic
from mtop.kernels.jit.vectors import Lanes, element_type
from mtop.kernels.threshold import convert
from mtop.kernels.threshold.doubts import add_doubt, settle_doubts
from mtop.kernels.threshold.lines import LINE_WORDS, Guess

FRACTION_BITS = 15  # of a line's guess, which leaves room for 65,535 thresholds

# Past this many candidates for one level, loading each lane's node is cheaper than selecting it.
_MOST_PERMUTES = 16
_MOST_BROADCASTS = 8

# What stays the same through a call: x, y, the table and the doubts by address, the table's pitch, scale and bias.
_JOB = types.Tuple([types.int64] * 5 + [types.float64] * 2)


class Variant(NamedTuple):
    """What a kernel is compiled for."""

    walk: str
    depth: int
    source: DType
    result: DType
    even: bool = False


class _Emitter:
    def __init__(self, variant: Variant, builder: Any, job: Any) -> None:
        self.variant = variant
        self.builder = builder
        self.lanes = Lanes(builder, convert.compare_dtype(variant.source))
        self.x, self.y, self.table, self.queue, self.pitch, self.scale, self.bias = cgutils.unpack_tuple(builder, job)

    def read(self, start: Any, mask: Any) -> Any:
        source = self.variant.source
        vector = self.lanes.load(self.lanes.at(self.x, source, start), source, mask)
        return convert.widen(self.lanes, vector, source)

    def write(self, start: Any, count: Any, mask: Any) -> None:
        value = convert.level(self.lanes, count, self.scale, self.bias, self.variant.result)
        self.lanes.store(self.lanes.at(self.y, self.variant.result, start), value, mask)

    def search(self, vectors: Sequence[Any], rows: Any) -> list[Any]:
        """Count for several vectors in step, so that each one's latency hides behind the others."""
        lanes, build, depth = self.lanes, self.builder, self.variant.depth
        trees = [lanes.at(self.table, lanes.dtype, row) for row in cgutils.unpack_tuple(build, rows)]
        one = lanes.constant(1, lanes.index_dtype)
        nodes = [one] * len(vectors)
        turns: list[list[Any]] = [[] for _ in vectors]
        for level in range(depth):
            for k, vector in enumerate(vectors):
                right = lanes.at_least(vector, self._pivots(trees[k], level, nodes[k], turns[k]))
                left_child = build.add(nodes[k], nodes[k])
                nodes[k] = build.select(right, build.add(left_child, one), left_child)
                turns[k].append(right)
        counts = [build.sub(node, lanes.constant(1 << depth, lanes.index_dtype)) for node in nodes]
        if lanes.dtype.kind == "f":
            return counts
        caps = [self._node(tree, 0) for tree in trees]
        return [build.select(lanes.at_least(n, cap), cap, n) for n, cap in zip(counts, caps, strict=True)]

    def write_by_line(self, start: Any, vector: Any, row: Any, mask: Any) -> None:
        """Write the guess, and queue the lanes that it may have wrong."""
        code, tree, result = Code(self.builder), self.lanes.at(self.table, self.lanes.dtype, row), self.variant.result
        x, queue = code.term(vector), code.term(self.queue)
        guess = Guess(x, [code.term(self._node(tree, number)) for number in range(LINE_WORDS)], FRACTION_BITS)
        self.write(start, guess.count.value, mask)
        doubtful = guess.doubtful() if mask is None else guess.doubtful() & code.term(mask)
        with code.when(doubtful.any(), likely=False):
            lesser = code.term(convert.level(self.lanes, (guess.count - 1).value, self.scale, self.bias, result))
            for lane in code.true_lanes([], doubtful):
                target = (lane + code.term(start)) * result.itemsize + code.term(self.y)
                threshold = guess.threshold(code.term(self.table), lane)
                add_doubt(code, queue, target, threshold, x.lane(lane), lesser.lane(lane))
            self.settle(only_if_full=True)

    def settle(self, only_if_full: bool) -> None:
        code, kinds = Code(self.builder), (element_type(self.lanes.dtype), element_type(self.variant.result))
        settle_doubts(code, code.term(self.queue), *kinds, only_if_full)

    def _node(self, tree: Any, number: int) -> Any:
        if self.variant.walk == "columns":
            return self.lanes.entries(tree, self.builder.mul(self.pitch, I64(number)))
        return self.lanes.entry(tree, number)

    def _pivots(self, tree: Any, level: int, node: Any, turns: Sequence[Any]) -> Any:
        """Each lane's threshold at this level."""
        lanes, width = self.lanes, 1 << level
        permutes = lanes.permute_span > 0 and level > 1 and self.variant.walk != "columns"
        if permutes and width < lanes.count:
            return lanes.permute(tree, 0, lanes.count, node)
        span = min(width, lanes.permute_span) if permutes else 1
        if width // span > (_MOST_PERMUTES if permutes else _MOST_BROADCASTS):
            return lanes.gather(tree, node)

        def pick(first: int, size: int, turn: int) -> Any:
            if size == span:
                return lanes.permute(tree, first, span, node) if permutes else self._node(tree, first)
            left, right = (pick(first + half * size // 2, size // 2, turn + 1) for half in (0, 1))
            return self.builder.select(turns[turn], right, left)

        return pick(width, width, 0)

    def tile_rows(self, start: Any, width: Any, edge: Any) -> list[tuple[Any, Any]]:
        """The start and mask of each row of a square tile. `edge` is None or (columns, end)."""
        build = self.builder
        starts = [build.add(start, build.mul(width, I64(row))) for row in range(self.lanes.count)]
        if edge is None:
            return [(at, None) for at in starts]
        columns, end = cgutils.unpack_tuple(build, edge)
        left = [build.sub(end, at) for at in starts]
        left = [build.select(build.icmp_signed("<", n, columns), n, columns) for n in left]
        rows = []
        for at, n in zip(starts, left, strict=True):
            # A row past the end gets the first row's address: even a fully masked access to an unmapped page is slow.
            absent = build.icmp_signed("<=", n, I64(0))
            rows.append((build.select(absent, start, at), self.lanes.first(build.select(absent, I64(0), n))))
        return rows

    def slot(self, tile: Any, column: Any) -> Any:
        return self.lanes.at(tile, self.lanes.dtype, self.builder.mul(column, I64(self.lanes.count)))


def _step(variant: Variant, body: Callable[..., None]) -> Any:
    """Turn `body(emitter, *arguments)` into an intrinsic called as `step(job, (arguments...))`."""

    @intrinsic
    def step(_: Any, job: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
            values = zip(arguments, cgutils.unpack_tuple(builder, args[1]), strict=True)
            body(_Emitter(variant, builder, args[0]), *(None if t == types.none else v for t, v in values))

        return types.void(_JOB, types.unliteral(arguments)), emit

    return step


def vector_step(variant: Variant) -> Any:
    """`(starts, rows, count)`: threshold a vector at each start, or only its first `count` lanes."""

    def body(emitter: _Emitter, starts: Any, rows: Any, count: Any) -> None:
        mask = None if count is None else emitter.lanes.first(count)
        starts = cgutils.unpack_tuple(emitter.builder, starts)
        vectors = [emitter.read(start, mask) for start in starts]
        if variant.even:
            for start, vector, row in zip(starts, vectors, cgutils.unpack_tuple(emitter.builder, rows), strict=True):
                emitter.write_by_line(start, vector, row, mask)
        else:
            for start, found in zip(starts, emitter.search(vectors, rows), strict=True):
                emitter.write(start, found, mask)

    return _step(variant, body)


def last_step(variant: Variant) -> Any:
    """`()`: put right what the vector steps have left in doubt."""
    return _step(variant, lambda emitter: emitter.settle(only_if_full=False) if variant.even else None)


def tile_steps(variant: Variant) -> tuple[Any, Any, Any]:
    """Steps that turn a square of x on its side, count some of its columns, and turn the counts into y."""

    def read(emitter: _Emitter, tile: Any, start: Any, width: Any, edge: Any) -> None:
        rows = [emitter.read(at, mask) for at, mask in emitter.tile_rows(start, width, edge)]
        for column, vector in enumerate(emitter.lanes.transpose(rows)):
            emitter.lanes.store(emitter.slot(tile, I64(column)), vector)

    def count(emitter: _Emitter, tile: Any, columns: Any, rows: Any) -> None:
        lanes = emitter.lanes
        slots = [emitter.slot(tile, column) for column in cgutils.unpack_tuple(emitter.builder, columns)]
        counts = emitter.search([lanes.load(slot, lanes.dtype) for slot in slots], rows)
        for slot, found in zip(slots, counts, strict=True):
            lanes.store(slot, found)

    def write(emitter: _Emitter, tile: Any, start: Any, width: Any, edge: Any) -> None:
        lanes = emitter.lanes
        columns = [lanes.load(emitter.slot(tile, I64(k)), lanes.index_dtype) for k in range(lanes.count)]
        for (at, mask), found in zip(emitter.tile_rows(start, width, edge), lanes.transpose(columns), strict=True):
            emitter.write(at, found, mask)

    return _step(variant, read), _step(variant, count), _step(variant, write)
