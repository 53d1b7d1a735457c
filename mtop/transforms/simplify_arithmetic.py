"""simplify-arithmetic: drop negations that cancel, and arithmetic with all-zero or all-one tensors.

    a + -b -> a - b     -a + b -> b - a     a - -b -> a + b     -a * -b -> a * b     -a / -b -> a / b
    x * 1, x / 1, x + 0, x - 0 -> x     0 - x -> -x     x * 0, 0 / x, x - x -> 0     x / x -> 1

Unless `assume_finite` is set, declines where NaN, infinity or the sign of a zero could show.
"""

import numpy as np
import onnx_ir as ir

from mtop.graph.values import (
    attribute,
    constant,
    dims,
    dtype_of,
    is_numeric,
    operand,
    standard_op,
    static_shape,
)
from mtop.kernels.process import cached
from mtop.ops.kinds.pools import may_pool_only_padding
from mtop.ops.multithreshold import ThresholdNode
from mtop.ops.ranges import SELECTIONS, Ranges
from mtop.runtime.folding import Folder
from mtop.transforms.context import Context, Declined
from mtop.transforms.zero_sign import Reach, zero_sign_reach

_KEEP_ZERO_AND_ONE = (*SELECTIONS, "Cast", "Abs", "Relu", "Sqrt", "Floor", "Ceil", "Round", "Sign")
_FIRST_OPSET_WITH_EXPAND = 8


def run(context: Context) -> None:
    simplifier = _Simplifier(context)
    for node in context.nodes():
        simplifier.note(node)
        if (
            node.outputs[0].const_value is None
            and standard_op(node) in ("Add", "Sub", "Mul", "Div")
            and is_numeric(node.outputs[0])
        ):
            try:
                simplifier.visit(node)
            except Declined as reason:
                context.decline(node, reason)


def _negated(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    return operand(node, 0) if node is not None and standard_op(node) == "Neg" else None


class _Simplifier:
    def __init__(self, context: Context) -> None:
        self.context, self.editor, self.ranges = context, context.editor, Ranges()
        self.reach = zero_sign_reach(context.editor.model.graph)
        self.made: set[ir.Value | None] = set()  # the constants that this pass brought about
        self.known: dict[ir.Value | None, int | None] = {}

    @cached
    def folder(self) -> Folder:
        return Folder(self.editor.model)

    def uniform(self, value: ir.Value | None) -> int | None:
        """0 or 1 if that is exactly what every element is."""
        if value not in self.known and (data := constant(value)) is not None and data.dtype.kind in "fiub":
            self.known[value] = next((n for n in (0, 1) if data.size and (data == n).all()), None)
        return self.known.get(value)

    def note(self, node: ir.Node) -> None:
        """Follow constants, so that a chain of rewrites that each enable the next takes one round."""
        if node.outputs[0].const_value is None and not self.made.isdisjoint(node.inputs) and standard_op(node):
            self.folder.note(node)
            self.folder.evaluate()
        if node.outputs[0].const_value is not None:
            self.made.update(node.outputs)
            return
        op, number = standard_op(node), None
        if op == "ConstantOfShape":
            fill = attribute(node, "value")
            number = 0 if fill is None else next((n for n in (0, 1) if (fill.numpy() == n).all()), None)
        elif op in _KEEP_ZERO_AND_ONE or (op == "Neg" and self.uniform(node.inputs[0]) == 0):
            number = None if may_pool_only_padding(node) else self.uniform(node.inputs[0])
        elif op == "Concat" and len(numbers := set(map(self.uniform, node.inputs))) == 1:
            number = numbers.pop()
        self.known[node.outputs[0]] = number

    def visit(self, node: ir.Node) -> None:
        """Rewrite a node, then what took its place, until no rule applies."""
        while new := self._without_negations(node) or self._without_identities(node):
            created = list(self.editor.created)
            new = self.editor.rewrite(node, new)
            self.context.changed()
            if new.const_value is not None:
                self.made.add(new)
            for built in (*created, *self.editor.created, new.producer()):
                if built is not None and built.graph is not None:
                    self.note(built)
            if new.const_value is not None or not created or created[-1].op_type not in ("Add", "Sub", "Mul", "Div"):
                return
            node = created[-1]
            self.editor.at(node)

    def _without_negations(self, node: ir.Node) -> ir.Value | None:
        op, a, b = node.op_type, operand(node, 0), operand(node, 1)
        plain_a, plain_b = _negated(a), _negated(b)
        if plain_b and op in ("Add", "Sub"):
            return self.editor.op("Sub" if op == "Add" else "Add", a, plain_b)
        if plain_a and op == "Add":
            return self.editor.op("Sub", b, plain_a)
        # The least integer is its own negative, which only a division would show.
        if plain_a and plain_b and (op == "Mul" or dtype_of(a).kind == "f"):
            return self.editor.op(op, plain_a, plain_b)
        return None

    def _without_identities(self, node: ir.Node) -> ir.Value | None:
        op, a, b = node.op_type, operand(node, 0), operand(node, 1)
        if op in ("Add", "Mul") and self.uniform(a) is not None and self.uniform(b) != (0 if op == "Add" else 1):
            a, b = b, a
        if op in ("Mul", "Div") and self.uniform(b) == 1:
            return self._broadcast(a, b)
        if op in ("Add", "Sub") and self.uniform(b) == 0:
            if not _all_have_sign(b, negative=op == "Add"):  # x + -0 and x - 0 are x, whatever x is
                self._require(node, a)
            return self._broadcast(a, b)
        if op == "Sub" and self.uniform(a) == 0 and dtype_of(b).kind != "u":
            if not _all_have_sign(a, negative=True):
                self._require(node, b)
            return self.editor.op("Neg", self._broadcast(b, a))
        if (op == "Mul" and self.uniform(b) == 0) or (op == "Sub" and a is b):
            self._require(node, a, finite=True)
            return self._filled(0, a, b)
        if op == "Div" and (a is b or self.uniform(a) == 0):
            self._require(node, b, finite=True, nonzero=True)
            return self._filled(int(a is b), a, b)
        return None

    def _require(self, node: ir.Node, x: ir.Value, finite: bool = False, nonzero: bool = False) -> None:
        """Decline unless the rewrite provably cannot show."""
        if self.context.assume_finite:
            return
        if nonzero and not self._excludes_zero(x):
            raise Declined(f"{x.name!r} may be zero (see --assume-finite)")
        if dtype_of(x).kind != "f":
            return
        is_finite = self.ranges[x].finite or self.uniform(x) is not None
        if finite and not is_finite:
            raise Declined(f"{x.name!r} may be NaN or infinite (see --assume-finite)")
        keeps_sign = finite and node.inputs[0] is node.inputs[1]
        tolerated = Reach.OUTPUT if is_finite else Reach.NOWHERE
        if not keeps_sign and self.reach.get(node.outputs[0].name, Reach.DIVISOR) > tolerated:
            raise Declined("the sign of a zero could change, and show (see --assume-finite)")

    def _excludes_zero(self, x: ir.Value) -> bool:
        threshold, span = ThresholdNode.of(x.producer()), self.ranges[x]
        levels = threshold.levels() if threshold else None
        return span.low > 0 or span.high < 0 or self.uniform(x) == 1 or (levels is not None and bool(levels.all()))

    def _broadcast(self, x: ir.Value, other: ir.Value) -> ir.Value:
        """x, as wide as arithmetic with `other` would make it."""
        shape, wanted = dims(x), dims(other)
        if wanted == () or (shape is not None and wanted is not None and len(wanted) <= len(shape)):
            pairs = zip((wanted or ())[::-1], (shape or ())[::-1], strict=False)
            if all(n == 1 or m not in (1, None) for n, m in pairs):
                return x
        if self.editor.opset < _FIRST_OPSET_WITH_EXPAND:
            raise Declined("it broadcasts, and this opset has no Expand")
        fixed = static_shape(other)
        return self.editor.op(
            "Expand", x, self.editor.op("Shape", other) if fixed is None else np.array(fixed, np.int64)
        )

    def _filled(self, number: int, a: ir.Value, b: ir.Value) -> ir.Value:
        self.made.add(scalar := self.editor.constant(number, dtype_of(a)))
        filled = self._broadcast(scalar, a)
        return filled if a is b else self._broadcast(filled, b)


def _all_have_sign(zeros: ir.Value, negative: bool) -> bool:
    data = constant(zeros)
    return data is not None and bool((np.signbit(data) == negative).all())
