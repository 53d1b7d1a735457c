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
    operand,
    standard_op,
    static_shape,
)
from mtop.kernels.process import cached
from mtop.ops.kinds import Elementwise, Join, kind_of, only_picks
from mtop.ops.kinds.elementwise import ADD, DIVIDE, MULTIPLY, NEGATE, SUBTRACT, WHOLE_DIVISION, Function
from mtop.ops.multithreshold import ThresholdNode
from mtop.runtime.folding import Folder
from mtop.transforms.context import Context, Declined
from mtop.transforms.zero_sign import Reach

_FIRST_OPSET_WITH_EXPAND = 8


def run(context: Context) -> None:
    simplifier = _Simplifier(context)
    for node in context.nodes():
        simplifier.note(node)
        try:
            simplifier.visit(node)
        except Declined as reason:
            context.decline(node, reason)


def _function(node: ir.Node | None, inputs: int) -> Function | None:
    """That of a standard elementwise node with so many inputs. Both kinds of division count as one."""
    kind = kind_of(node) if node is not None and standard_op(node) and len(node.inputs) == inputs else None
    if not isinstance(kind, Elementwise):
        return None
    return DIVIDE if kind.function is WHOLE_DIVISION else kind.function


def _negated(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    return operand(node, 0) if node is not None and _function(node, 1) is NEGATE else None


class _Simplifier:
    def __init__(self, context: Context) -> None:
        self.context, self.editor = context, context.editor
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
        self.known[node.outputs[0]] = self._uniform_result(node)

    def _uniform_result(self, node: ir.Node) -> int | None:
        if standard_op(node) == "ConstantOfShape":
            fill = attribute(node, "value")
            return 0 if fill is None else next((n for n in (0, 1) if (fill.numpy() == n).all()), None)
        number = self.uniform(node.inputs[0]) if standard_op(node) and node.inputs else None
        if number is None or only_picks(node):
            return number
        kind = kind_of(node)
        if isinstance(kind, Join):
            return number if all(self.uniform(part) == number for part in kind.parts) else None
        if isinstance(kind, Elementwise) and len(node.inputs) == 1:
            operands = [np.full((1, 1), number) if isinstance(item, ir.Value) else item for item in kind.operands]
            with np.errstate(all="ignore"):
                return number if (kind.as_run(operands) == number).all() else None
        return None

    def visit(self, node: ir.Node) -> None:
        """Rewrite a node, then what took its place, until no rule applies."""
        while node.outputs[0].const_value is None and (new := self._simpler(node)):
            created = list(self.editor.created)
            new = self.editor.rewrite(node, new)
            self.context.changed()
            if new.const_value is not None:
                self.made.add(new)
            for built in (*created, *self.editor.created, new.producer()):
                if built is not None and built.graph is not None:
                    self.note(built)
            if new.const_value is not None or not created:
                return
            node = created[-1]
            self.editor.at(node)

    def _simpler(self, node: ir.Node) -> ir.Value | None:
        op = (
            _function(node, 2)
            if standard_op(node) and len(node.inputs) == 2 and self._has_special_operand(node)
            else None
        )
        if op is None or op not in (ADD, SUBTRACT, MULTIPLY, DIVIDE):
            return None
        return self._without_negations(node, op) or self._without_identities(node, op)

    def _has_special_operand(self, node: ir.Node) -> bool:
        """Every rule needs one, and this is quicker to ask than the node's kind."""
        a, b = node.inputs
        return a is b or any(x is not None and (self.uniform(x) is not None or _negated(x)) for x in (a, b))

    def _without_negations(self, node: ir.Node, op: Function) -> ir.Value | None:
        editor, a, b = self.editor, operand(node, 0), operand(node, 1)
        plain_a, plain_b = _negated(a), _negated(b)
        if plain_b and op in (ADD, SUBTRACT):
            return editor.sub(a, plain_b) if op is ADD else editor.add(a, plain_b)
        if plain_a and op is ADD:
            return editor.sub(b, plain_a)
        # The least integer is its own negative, which only a division would show.
        if plain_a and plain_b and (op is MULTIPLY or dtype_of(a).kind == "f"):
            return editor.op(node.op_type, plain_a, plain_b)
        return None

    def _without_identities(self, node: ir.Node, op: Function) -> ir.Value | None:
        a, b = operand(node, 0), operand(node, 1)
        if op in (ADD, MULTIPLY) and self.uniform(a) is not None and self.uniform(b) != (0 if op is ADD else 1):
            a, b = b, a
        if op in (MULTIPLY, DIVIDE) and self.uniform(b) == 1:
            return self._broadcast(a, b)
        if op in (ADD, SUBTRACT) and self.uniform(b) == 0:
            if not _all_have_sign(b, negative=op is ADD):  # x + -0 and x - 0 are x, whatever x is
                self._require(node, a)
            return self._broadcast(a, b)
        if op is SUBTRACT and self.uniform(a) == 0 and dtype_of(b).kind != "u":
            if not _all_have_sign(a, negative=True):
                self._require(node, b)
            return self.editor.op("Neg", self._broadcast(b, a))
        if (op is MULTIPLY and self.uniform(b) == 0) or (op is SUBTRACT and a is b):
            self._require(node, a, finite=True)
            return self._filled(0, a, b)
        if op is DIVIDE and (a is b or self.uniform(a) == 0):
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
        is_finite = self.uniform(x) is not None or self.context.facts[x].finite
        if finite and not is_finite:
            raise Declined(f"{x.name!r} may be NaN or infinite (see --assume-finite)")
        keeps_sign = finite and node.inputs[0] is node.inputs[1]
        tolerated = Reach.OUTPUT if is_finite else Reach.NOWHERE
        if not keeps_sign and self.context.zero_signs.get(node.outputs[0].name, Reach.DIVISOR) > tolerated:
            raise Declined("the sign of a zero could change, and show (see --assume-finite)")

    def _excludes_zero(self, x: ir.Value) -> bool:
        threshold, (low, high) = ThresholdNode.of(x.producer()), self.context.facts[x].bounds
        levels = threshold.levels() if threshold else None
        between_levels = levels is not None and bool(levels.all())
        return bool(((low > 0) | (high < 0)).all()) or self.uniform(x) == 1 or between_levels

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
        return self.editor.expand(x, self.editor.shape(other) if fixed is None else fixed)

    def _filled(self, number: int, a: ir.Value, b: ir.Value) -> ir.Value:
        self.made.add(scalar := self.editor.constant(number, dtype_of(a)))
        filled = self._broadcast(scalar, a)
        return filled if a is b else self._broadcast(filled, b)


def _all_have_sign(zeros: ir.Value, negative: bool) -> bool:
    data = constant(zeros)
    return data is not None and bool((np.signbit(data) == negative).all())
