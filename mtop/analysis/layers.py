"""Find the terms of a lowered graph whose inputs have fixed shapes."""

import enum
import functools
import math
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from mtop.analysis import sums, traces
from mtop.analysis.facts import Facts
from mtop.analysis.scaled import Scaled
from mtop.analysis.terms import (
    Constant,
    Input,
    Maximum,
    Moved,
    Multiplied,
    OfRows,
    Opaque,
    Operand,
    Sum,
    Term,
    Total,
    Weighed,
    windows_of,
)
from mtop.analysis.traces import Trace
from mtop.graph.part import Part
from mtop.graph.values import constant, is_numeric, reads, static_shape
from mtop.kernels.base import Array
from mtop.ops.kinds import Elementwise, Join, Kind, MatrixProduct, Move, Pool, Product, Rowwise, elementwise
from mtop.ops.kinds.broadcast import compressed
from mtop.ops.kinds.moves import PADDING

_MOST_TRACES = 64  # of one tensor


class Form(enum.Enum):
    """How much one layer takes in."""

    CANONICAL = "a whole chain, with its pools moved in front of it and its joins behind it"
    IN_PLACE = "a chain as far as the next pool or join"
    UNFUSED = "one bend"


class Terms:
    """Looks up the term of each tensor of a part.

    A new chain starts at each tensor in `restarts`, which must be the result of a step function.
    """

    def __init__(
        self, part: Part, facts: Facts, form: Form = Form.CANONICAL, restarts: Collection[ir.Value] = ()
    ) -> None:
        self.facts, self._form = facts, form
        self._terms: dict[ir.Value, Term] = {}
        self._traces: dict[ir.Value, list[Trace]] = {}
        self.inputs = [Input(value, facts[value], _shape(value), [], k) for k, value in enumerate(part.inputs)]
        self._terms.update(zip(part.inputs, self.inputs, strict=True))
        for node in part.nodes:
            for y in node.outputs:
                if y.name and y.const_value is None and y not in self._terms:
                    with np.errstate(all="ignore"):
                        self._terms[y] = self._term(node, y)
                    if y in restarts:
                        self._traces[y] = [Trace.starting_at(y, facts[y], self[y], certain=True)]

    def __getitem__(self, value: ir.Value) -> Term:
        if value not in self._terms:
            held, data = self.facts[value], np.asarray(constant(value))
            self._terms[value] = Constant(value, held, data.shape, [], (data - held.bias) / held.scale)
        return self._terms[value]

    def real(self, value: ir.Value) -> Operand:
        """The tensor's own values."""
        return Operand(self[value], self.facts[value].scale, self.facts[value].bias)

    def _operand(self, value: ir.Value, wanted: Scaled) -> Operand:
        """The tensor's numbers in another description of it."""
        held = self.facts[value]
        if wanted is held:
            return Operand(self[value])
        scale = np.where(wanted.scale == 0, 1, wanted.scale)
        factor, offset = np.where(wanted.scale == 0, 1, held.scale / scale), (held.bias - wanted.bias) / scale
        return Operand(self[value], *(compressed(np.rint(a) if wanted.whole else a) for a in (factor, offset)))

    def _traces_of(self, value: ir.Value) -> list[Trace]:
        if value not in self._traces:
            self._traces[value] = [Trace.starting_at(value, self.facts[value], self[value])]
        return self._traces[value]

    def _term(self, node: ir.Node, y: ir.Value) -> Term:
        kind = self._usable_kind(node, y)
        own = y, self.facts[y], _shape(y)
        if isinstance(kind, Elementwise):
            return self._elementwise(kind, y)
        if isinstance(kind, Move):
            return self._move(kind, y)
        if isinstance(kind, Join):
            return self._join(kind, y)
        if isinstance(kind, Product):
            x = sums.weighed(self.facts[kind.x], kind) if self.facts[y].whole else self.facts[kind.x].as_real()
            return Weighed(*own, [self._operand(kind.x, x)], kind, sums.by_group(x.scale, kind))
        if isinstance(kind, MatrixProduct):
            a, b = sums.matrix_factors(self.facts[kind.a], self.facts[kind.b])
            return Multiplied(*own, [self._operand(kind.a, a), self._operand(kind.b, b)], as_matrices=True)
        if isinstance(kind, Pool):
            return self._pool(kind, y)
        if isinstance(kind, Rowwise):
            return OfRows(*own, [self.real(kind.x)], kind)
        return Opaque(*own, [self.real(value) for value in dict.fromkeys(reads(node)) if value.const_value is None])

    def _usable_kind(self, node: ir.Node, y: ir.Value) -> Kind | None:
        kind = self.facts.explanation(y)
        varying = [value for value in (*reads(node), y) if value.const_value is None]
        has_fixed_shapes = all(static_shape(value) is not None and _size(value) for value in varying)
        moves_at_run_time = isinstance(kind, Move) and not kind.is_static
        return kind if has_fixed_shapes and not moves_at_run_time else None

    def _layers(self, y: ir.Value) -> Term:
        layers = [trace.layer(y, self.facts[y]) for trace in self._traces[y]]
        if self._form is Form.UNFUSED:
            del self._traces[y]
        return layers[0] if len(layers) == 1 else Sum(y, self.facts[y], _shape(y), [Operand(layer) for layer in layers])

    def _elementwise(self, op: Elementwise, y: ir.Value) -> Term:
        held, tensors = self.facts[y], [item for item in op.operands if isinstance(item, ir.Value)]
        is_line = op.line is not None or self._changes_nothing(op)
        polynomial = len(tensors) == 2 and op.function in (elementwise.ADD, elementwise.SUBTRACT, elementwise.MULTIPLY)
        chains = [self._traces_of(value) for value in op.data]
        if len({len(pieces) for pieces in chains}) == 1:
            bent = [trace.bend is not None for pieces in chains for trace in pieces]
            # A sum or product bends only where it mixes a bent chain with a straight one, as in x * Sigmoid(x).
            bends = not is_line and (not polynomial or (any(bent) and not all(bent)))
            found = [traces.through(op, pieces, bends) for pieces in zip(*chains, strict=True)]
            if all(found):
                self._traces[y] = [trace for trace in found if trace]
                if not is_line and all(trace.bend for trace in self._traces[y]):
                    return self._layers(y)
        own = y, held, _shape(y)
        if is_line:
            operand = Operand(self[tensors[0]]) if op.line else self._operand(tensors[0], held)
            return operand.term if operand.is_plain and operand.term.shape == _shape(y) else Sum(*own, [operand])
        if not polynomial:
            return self._of_several(op, y)
        if op.function is elementwise.MULTIPLY:
            factors = sums.factors(*(self.facts[value] for value in tensors))
            return Multiplied(*own, list(map(self._operand, tensors, factors)), as_matrices=False)
        signs, operands = (1, -1 if op.function is elementwise.SUBTRACT else 1), []
        for sign, value in zip(signs, tensors, strict=True):
            x = self.facts[value]
            factor = sign * x.scale / held.scale
            if held.whole:  # the biases have gone into the result's
                operands.append(Operand(self[value], compressed(np.rint(factor))))
            else:
                operands.append(Operand(self[value], compressed(factor), sign * x.bias))
        return Sum(*own, operands)

    def _of_several(self, op: Elementwise, y: ir.Value) -> Term:
        self._traces.pop(y, None)
        return Opaque(y, self.facts[y], _shape(y), [self.real(value) for value in op.data])

    def _changes_nothing(self, op: Elementwise) -> bool:
        if op.function is not elementwise.CLAMP or op.data != [op.operands[0]]:
            return False
        low, high = self.facts[op.data[0]].ideal
        return bool((low >= op.operands[1]).all() and (high <= op.operands[2]).all())

    def _move(self, move: Move, y: ir.Value) -> Term:
        x = self.facts[move.x]
        if move.fill is None and move.x.const_value is None:
            self._traces[y] = [trace.moved(move, y) for trace in self._traces_of(move.x)]
        if move.is_copy:
            return self[move.x]
        operand = self._operand(move.x, x if move.fill is None else x.rebased(move.fill))
        return Moved(y, self.facts[y], _shape(y), [operand], functools.partial(move.picks, y))

    def _join(self, join: Join, y: ir.Value) -> Term:
        varying = [value for value in join.parts if value.const_value is None]
        pieces = [(k, trace) for k, value in enumerate(varying) for trace in self._traces_of(value)]
        may_follow = self._form is Form.CANONICAL and varying == join.parts and len(pieces) <= _MOST_TRACES
        if may_follow and any(trace.bend for _, trace in pieces):
            self._traces[y] = [trace.joined(join, k) for k, trace in pieces]

        def picks() -> Array:
            starts = np.cumsum([0, *map(_size, join.parts)])
            places = [
                start + np.arange(_size(v)).reshape(_shape(v)) for start, v in zip(starts, join.parts, strict=False)
            ]
            return np.concatenate(places, join.axis)

        return Moved(y, self.facts[y], _shape(y), [Operand(self[value]) for value in join.parts], picks)

    def _pool(self, pool: Pool, y: ir.Value) -> Term:
        held, x = self.facts[y], sums.pooled(self.facts[pool.x], pool)
        if not pool.picks_one:
            return Total(y, held, _shape(y), [self._operand(pool.x, x)], pool)
        signs = compressed(np.where(held.scale < 0, -1.0, 1.0) * (1 if pool.takes == "max" else -1))

        def windows() -> Array:
            return windows_of(pool, np.arange(_size(pool.x), dtype=np.int32).reshape(_shape(pool.x)), _shape(y))

        if self._form is not Form.CANONICAL:
            return Maximum(y, held, _shape(y), [self._operand(pool.x, x)], pool, windows, signs)
        source, places = self._before_padding(pool)
        unpadded = np.where(windows() == PADDING, PADDING, places.ravel()[windows()])
        if (unpadded == PADDING).all(axis=-1).any():
            source, unpadded = pool.x, windows()
        elif source is not pool.x:
            unpadded = _without_repeats(unpadded)
        found = [trace.pooled(pool, unpadded) for trace in self._traces_of(source)]
        if all(found):
            self._traces[y] = [trace for trace in found if trace]
            if all(trace.bend for trace in self._traces[y]):
                return self._layers(y)
        if source is not pool.x:
            unpadded = np.where(unpadded == PADDING, PADDING, windows())
        return Maximum(y, held, _shape(y), [self._operand(pool.x, x)], pool, lambda: unpadded, signs)

    def _before_padding(self, pool: Pool) -> tuple[ir.Value, Array]:
        """The tensor before any padding that can never win and any repeated elements, and each place's index in it."""
        value, source, moves, passed = pool.x, pool.x, [], 0
        while isinstance(move := self.facts.explanation(value), Move) and move.is_static:
            if move.fill is not None:
                low, high = self.facts[move.x].ideal
                never_wins = move.fill <= low if pool.takes == "max" else move.fill >= high
                if not never_wins.all():
                    break
            moves.append((move, value))
            value = move.x
            if move.fill is not None or move.pads or _size(moves[-1][1]) > _size(value):
                source, passed = value, len(moves)
        return source, traces.composed([move.picks(result) for move, result in moves[:passed]], _shape(pool.x))


def _without_repeats(windows: Array) -> Array:
    """With padding in place of each index that its window has had already."""
    order = np.argsort(windows, axis=-1, kind="stable")
    is_repeat = np.zeros(windows.shape, bool)
    np.put_along_axis(is_repeat, order[..., 1:], np.diff(np.take_along_axis(windows, order, -1)) == 0, -1)
    return np.where(is_repeat, PADDING, windows)


def _shape(value: ir.Value) -> tuple[int, ...]:
    return (static_shape(value) or ()) if is_numeric(value) else ()


def _size(value: ir.Value) -> int:
    return math.prod(_shape(value))


def whole_graph(model: ir.Model, assumed: Sequence[Scaled | None] = (), form: Form = Form.CANONICAL) -> Terms:
    """`assumed` says what each input holds, where that is known."""
    inputs = list(model.graph.inputs)
    facts = Facts({value: held for value, held in zip(inputs, assumed, strict=False) if held is not None})
    return Terms(Part(model, inputs, list(model.graph.outputs)), facts, form)
