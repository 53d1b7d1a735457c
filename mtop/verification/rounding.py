"""How far float rounding may move each activation's input, as tensors added to the original graph.

The bound covers the original's own rounding and that of any reordering of the same arithmetic. It starts afresh
at each quantizer, and is absent where a value is provably exact.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import Operand
from mtop.graph.part import Part
from mtop.graph.values import (
    constant,
    dtype_of,
    is_numeric,
    operand,
    optional_operand,
    standard_op,
    static_shape,
    subgraphs,
)
from mtop.ops import multithreshold, quantizers
from mtop.ops.ranges import PRODUCTS, SELECTIONS, range_of
from mtop.verification.sites import Site, Subject

_PER_STEP = 4  # units in the last place for one operation, on both sides together
_MOST_OF_RANGE = 2.0**-11  # however ill-conditioned the arithmetic, more than this is no longer rounding
_NORMALISERS = (
    "LayerNormalization",
    "InstanceNormalization",
    "GroupNormalization",
    "LogSoftmax",
    "LpNormalization",
)


def unit(dtype: np.typing.DTypeLike) -> float:
    return _PER_STEP * float(np.finfo(dtype).eps) / 2


def _adds_no_rounding(quantizer: quantizers.QuantizerNode) -> bool:
    """Whether `x / scale + zero point` is exact for an exact x."""
    form, (scale, *others) = quantizer.formula.form, quantizer.columns
    power_of_two = bool((np.frexp(np.abs(scale))[0] == 0.5).all())
    return form == "bipolar" or (power_of_two and (form == "float" or range_of(others[0]).step >= 2.0**-8))


class Allowances:
    def __init__(self, subject: Subject, sites: Sequence[Site]) -> None:
        self._editor, self._ranges = subject.editor.at(None), subject.ranges
        self._errors: dict[ir.Value | None, ir.Value | None] = {}
        part = Part(subject.network.model, subject.network.inputs, [site.x for site in sites])
        for node in part.nodes:
            y = node.outputs[0]
            if is_numeric(y) and dtype_of(y).kind == "f" and not self._ranges.is_exact(y):
                self._errors[y] = self._error(node, unit(dtype_of(y)))
            if standard_op(node) == "Split" and (whole := self._errors.get(node.inputs[0])):
                parts = self._editor.node(
                    "Split", [whole, *node.inputs[1:]], node.attributes, outputs=len(node.outputs)
                )
                self._errors.update(zip(node.outputs, parts.outputs, strict=True))
        # For each site, a tensor of the shape of its input, or None if it has no allowance.
        self.of = {site: self._at(site) for site in sites}

    def _at(self, site: Site) -> ir.Value | None:
        quantizer, dtype = quantizers.QuantizerNode.of(site.node), dtype_of(site.x)
        form = quantizer.formula.form if quantizer else None
        if dtype.kind != "f" or (self._ranges.is_exact(site.x) and (quantizer is None or _adds_no_rounding(quantizer))):
            return None
        table = np.abs(site.stairs.thresholds)
        reach = float(table[table < math.inf].max(initial=0))
        # Thresholds computed as lowest + k * scale carry the rounding error of the whole range.
        floor = unit(dtype) * reach * (form == "int") + float(np.finfo(dtype).tiny)
        bound = self._editor.op("Add", self._moved(site.x, unit(dtype)), floor)
        capped = site.steps > 2 and reach > 0 and dtype != np.float16
        return self._editor.op("Min", bound, _MOST_OF_RANGE * reach) if capped else bound

    def _size(self, value: ir.Value) -> Operand:
        data = constant(value)
        return self._editor.op("Abs", value) if data is None else self._editor.constant(np.abs(data))

    def _sum(self, *terms: ir.Value | None) -> ir.Value:
        total, *others = (term for term in terms if term is not None)
        for other in others:
            total = self._editor.op("Add", total, other)
        return total

    def _moved(self, value: ir.Value, relative: float) -> ir.Value:
        """A value's own error, and a share of its size."""
        return self._sum(self._editor.op("Mul", self._size(value), relative), self._errors.get(value))

    def _error(self, node: ir.Node, u: float) -> ir.Value | None:
        editor, op, y = self._editor, standard_op(node), node.outputs[0]
        if multithreshold.NATIVE.defines(node) or quantizers.NATIVE.defines(node) or subgraphs(node) or not node.inputs:
            return None
        x = operand(node, 0)
        if op in ("Add", "Sub"):
            return self._sum(self._moved(x, u), self._moved(operand(node, 1), u))
        if op in ("Mul", "Div"):
            other = operand(node, 1)
            own = editor.op(op, self._moved(x, u), self._size(other))
            if self._errors.get(other) is None:
                return own
            factor = self._size(x) if op == "Mul" else editor.op("Div", self._size(y), self._size(other))
            return self._sum(own, editor.op("Mul", factor, self._errors[other]))
        if op in (*PRODUCTS, "ConvTranspose"):
            return self._product(node, u)
        if op in ("Relu", "Clip", "Neg", "Abs"):
            return self._errors.get(x)
        if op == "BatchNormalization" and len(node.outputs) == 1:
            scale, bias, mean = (self._size(operand(node, k)) for k in (1, 2, 3))
            terms = [
                self._moved(x, 2 * u),
                scale,
                editor.op("Mul", bias, 2 * u),
                editor.op("Mul", mean, -2 * u),
            ]
            return editor.copy(node, [*terms, node.inputs[4]])
        if not is_numeric(x) or dtype_of(x).kind != "f" or len(node.outputs) > 1:
            return None
        if op in SELECTIONS and op != "ReduceMin":
            return self._errors.get(x) and editor.copy(node, [self._errors[x], *node.inputs[1:]])
        if op == "Softmax":
            return editor.op("Mul", y, editor.op("Add", editor.op("Mul", self._largest(self._moved(x, u)), 2), 8 * u))
        if op in _NORMALISERS:
            relative = editor.op("Div", self._largest(self._moved(x, 4 * u)), self._largest(self._size(x)))
            return editor.op("Mul", editor.op("Add", self._size(y), self._largest(self._size(y))), relative)
        return self._by_perturbing(node, u)

    def _largest(self, value: Operand) -> ir.Value:
        return self._editor.op("ReduceMax", value, keepdims=0)

    def _product(self, node: ir.Node, u: float) -> ir.Value:
        """Errors of a sum's terms add up like a random walk, so they grow with the root of their number."""
        editor, x, weights, bias = self._editor, operand(node, 0), operand(node, 1), optional_operand(node, 2)
        shape = static_shape(weights) or (4096,)
        terms = math.prod(shape[1:]) if "Conv" in node.op_type else max(shape[-2:])
        relative = u * (2 + math.sqrt(terms) / 2) if dtype_of(x) != np.float16 else u
        unsigned = {name: abs(node.attributes[name].value) for name in ("alpha", "beta") if name in node.attributes}
        added = [] if bias is None else [self._moved(bias, relative)]
        own = editor.copy(node, [editor.op("Mul", self._size(x), relative), self._size(weights), *added], **unsigned)
        # Inherited errors add up by their squares. By their sizes, a few float layers would excuse anything.
        squared = {"alpha": unsigned["alpha"] ** 2} if "alpha" in unsigned else {}
        nothing = [editor.op("Mul", term, 0) for term in added]
        inherited = (
            editor.op("Sqrt", editor.copy(node, [editor.op("Mul", p, p), editor.op("Mul", q, q), *nothing], **squared))
            for p, q in ((self._errors.get(x), weights), (x, self._errors.get(weights)))
            if p is not None and q is not None
        )
        return self._sum(own, *inherited)

    def _by_perturbing(self, node: ir.Node, u: float) -> ir.Value:
        """For any other op: how far its result moves when its data moves up or down by its error."""
        editor, y = self._editor, node.outputs[0]
        data = [v for v in node.inputs if v is not None and v.const_value is None and v.dtype == node.inputs[0].dtype]  # type: ignore[union-attr]
        moves = {value: self._moved(value, 2 * u) for value in data}
        changes = []
        for direction in ("Add", "Sub"):
            moved = editor.copy(node, [editor.op(direction, v, moves[v]) if v in moves else v for v in node.inputs])
            moved.shape = y.shape
            changes.append(editor.op("Abs", editor.op("Sub", moved, y)))
        return self._sum(editor.op("Max", *changes), editor.op("Mul", self._size(y), u))
