"""8-bit products, where every order of summation provably gives the same bits.

Each tensor of few levels gets a twin of uint8 codes, in whatever axis order suits its readers. An exact product
of such a tensor is rebuilt from the twin. Everything else stays, so every name still has its value, and `Part`
leaves out whichever of the two forms nobody needs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.batch_axis import PER_SAMPLE
from mtop.analysis.facts import Facts
from mtop.analysis.scaled import Scaled
from mtop.graph.edit import Editor, without_collection
from mtop.graph.values import (
    attribute,
    constant,
    dims,
    name_of,
    operand,
    optional_operand,
    permutation,
    rank,
    standard_op,
    values_by_name,
)
from mtop.kernels.base import Array
from mtop.kernels.product.windows import Window
from mtop.ops import quantizers
from mtop.ops.definition import MICROSOFT_DOMAIN
from mtop.ops.kinds import kind_of, only_reshapes
from mtop.ops.multithreshold import ThresholdNode, add_threshold
from mtop.ops.windows import PATCHES, TO_NCHW, TO_NHWC, add_depthwise, add_patches, window_of

_FEWEST_MULTIPLICATIONS = 1 << 16  # below this, setting an integer product up costs more than it saves
_PAIR_LIMIT = 32767  # without VNNI, two neighbouring uint8 x int8 products are added in 16 bits


class _Range(NamedTuple):
    low: float
    high: float
    step: float
    size: float

    @classmethod
    def of(cls, held: Scaled) -> "_Range":
        return cls(*held.span, held.grain, float(held.sizes.max()))


def range_of(data: Array) -> _Range:
    return _Range.of(Scaled.of_data(data))


class Codes(NamedTuple):
    """A tensor as `scale * transpose(stored, perm) + offset`, where `stored` is uint8 and at most `top`."""

    stored: ir.Value
    perm: Sequence[int]
    scale: float
    offset: float
    top: int

    def padded_with(self, value: float) -> "tuple[Codes, int] | None":
        code = (value - self.offset) / self.scale
        return (self._replace(top=max(self.top, int(code))), int(code)) if code in range(256) else None


class Sums(NamedTuple):
    """A product as `transpose(stored, perm)`. `build(a, b)` makes `a * stored + b` instead, if it can."""

    stored: ir.Value
    perm: Sequence[int]
    build: Callable[[float, float], ir.Value | None]


@without_collection()
def with_integer_products(model: ir.Model, facts: Facts, batches: bool) -> ir.Model:
    """`batches` says that samples may run together, which makes even the smallest products worth it."""
    rewriter = _Rewriter(model, facts, 0 if batches else _FEWEST_MULTIPLICATIONS)
    for node in list(rewriter.editor.model.graph):
        rewriter.visit(node)
    stated = {node.name for node in model.graph}
    for node in rewriter.editor.model.graph:
        node.meta[PER_SAMPLE] = bool(node.domain) and node.name not in stated and kind_of(node) is None
    return rewriter.editor.model


class _Rewriter:
    def __init__(self, model: ir.Model, facts: Facts, fewest: int) -> None:
        self.fewest = fewest
        self.editor, self.facts, self.originals = Editor(model.clone()), facts, values_by_name(model)
        self.codes: dict[ir.Value | None, Codes] = {}
        self.sums: dict[ir.Value | None, Sums] = {}

    def visit(self, node: ir.Node) -> None:
        y, op = node.outputs[0], standard_op(node)
        if len(node.outputs) > 1 or y.const_value is not None or y.dtype != ir.DataType.FLOAT or not rank(y):
            return
        span = _Range.of(self.facts[self.originals[name_of(y)]])
        if not span.step:
            return
        self.editor.at(node)
        twin: Codes | Sums | None
        if op in ("Add", "Sub", "Mul", "Div"):
            twin = self._rescale(node)
        elif op == "Transpose" and (moved := self.codes.get(node.inputs[0]) or self.sums.get(node.inputs[0])):
            twin = moved._replace(perm=[moved.perm[k] for k in permutation(node) or ()])
        elif node.inputs and node.inputs[0] in self.codes and (op or PATCHES.defines(node)):
            twin = self._from_codes(node, self.codes[node.inputs[0]])
        else:
            twin = self._encode(node, span)
        if isinstance(twin, Codes):
            self.codes[y] = twin
        elif twin is not None:
            self.sums[self.editor.replace(y, self.editor.transpose(twin.stored, twin.perm), keep_name=True)] = twin

    def _encode(self, node: ir.Node, span: "_Range") -> Codes | None:
        """Have a MultiThreshold or a quantizer write codes."""
        threshold, quantizer = ThresholdNode.of(node), quantizers.QuantizerNode.of(node)
        # Prefer codes that include 0, which padding needs.
        least = next((low for low in (min(span.low, 0), span.low) if span.high - low <= 255 * span.step), None)
        if least is None or not (threshold or quantizer) or span.low == span.high:
            return None
        x, perm = operand(node, 0), list(range(rank(node.outputs[0]) or 0))
        if x in self.sums and (threshold or (quantizer and quantizer.table.ndim == 1)):
            x, perm = self.sums[x].stored, list(self.sums[x].perm)
        if threshold:
            axis = threshold.axis()
            if axis is None:
                return None
            scale, bias = threshold.scale / span.step, (threshold.bias - least) / span.step
            if scale != round(scale) or bias != round(bias):  # the levels are whole only through rounding
                return None
            table, uint8 = operand(node, 1), np.dtype(np.uint8)
            stored = add_threshold(self.editor, x, table, uint8, axis=perm[axis.number], out_scale=scale, out_bias=bias)
        else:
            attributes = {**quantizers.NATIVE.read(node), "least": float(least), "step": span.step}
            stored = quantizers.NATIVE.add(self.editor, [x, node.inputs[1]], np.uint8, x.shape, **attributes)
        return Codes(stored, perm, span.step, least, int((span.high - least) / span.step))

    def _rescale(self, node: ir.Node) -> Codes | Sums | None:
        """Exact arithmetic with one number only changes how the twin is read."""
        flipped = constant(node.inputs[0]) is not None
        x, number = operand(node, flipped), constant(node.inputs[not flipped])
        if number is None or number.size != 1 or number.ndim > (rank(x) or 0) or (flipped and node.op_type == "Div"):
            return None
        n = float(number.item())
        a, b = {
            "Add": (1, n),
            "Sub": (-1, n) if flipped else (1, -n),
            "Mul": (n, 0),
            "Div": (n and 1 / n, 0),
        }[node.op_type]
        if a and x in self.codes:
            return self.codes[x]._replace(scale=a * self.codes[x].scale, offset=a * self.codes[x].offset + b)
        if a > 0 and x in self.sums:  # a negative factor would have to turn 0 into -0
            inner = self.sums[x].build
            return _sums(lambda c, d: inner(c * a, c * b + d), self.sums[x].perm)
        return None

    def _ordered(self, x: Codes, perm: Sequence[int] | None = None) -> ir.Value:
        """The codes with the tensor's own axis order, or with that order transposed by `perm`."""
        return self.editor.transpose(x.stored, [x.perm[k] for k in perm or range(len(x.perm))])

    def _from_codes(self, node: ir.Node, x: Codes) -> Codes | Sums | None:
        op, plain = standard_op(node), list(range(rank(node.outputs[0]) or 0))
        if op == "Identity":
            return x
        if only_reshapes(node) or op in (
            "Resize",
            "Upsample",
        ):  # these two have a step only if they copy the nearest pixel
            stored = self.editor.copy(node, [self._ordered(x), *node.inputs[1:]])
            stored.shape = node.outputs[0].shape
            return x._replace(stored=stored, perm=plain)
        if op == "MaxPool":
            return self._max_pool(node, x)
        if op == "Conv":
            return self._conv(node, x)
        if op in ("MatMul", "Gemm"):
            return self._matmul(node, x)
        if not PATCHES.defines(node):
            return None
        attributes = PATCHES.read(node)
        padded = x.padded_with(attributes["pad_value"]) if any(attributes["pads"]) else (x, 0)
        if padded is None:
            return None
        stored = add_patches(self.editor, self._ordered(x), window_of(attributes), padded[1])
        return padded[0]._replace(stored=stored, perm=plain)

    def _max_pool(self, node: ir.Node, x: Codes) -> Codes | None:
        window, shape = _window(node, attribute(node, "kernel_shape")), dims(node.outputs[0])
        if window is None or shape is None or x.scale < 0 or attribute(node, "ceil_mode") or max(window.dilations) > 1:
            return None
        geometry = {"kernel_shape": window.kernel, "strides": window.strides, "pads": window.pads}
        image, shape = self._ordered(x, TO_NHWC), tuple(shape[k] for k in TO_NHWC)
        stored = self.editor.custom(MICROSOFT_DOMAIN, "NhwcMaxPool", [image], geometry, np.uint8, shape)
        return x._replace(stored=stored, perm=TO_NCHW)

    def _conv(self, node: ir.Node, x: Codes) -> Sums | None:
        weights = constant(node.inputs[1])
        window = None if weights is None else _window(node, weights.shape[2:])
        padded = x.padded_with(0) if window and any(window.pads) else (x, 0)
        if weights is None or window is None or padded is None:
            return None
        (x, code), groups = padded, attribute(node, "group", 1)
        image, matrix = self._ordered(x, TO_NHWC), weights.transpose(2, 3, 1, 0).reshape(-1, len(weights))
        if (dims(image) or (None,))[-1] != groups * weights.shape[1]:
            return None
        if groups == 1:
            patches = image if window == Window((1, 1)) else add_patches(self.editor, image, window, code)
            return self._product(node, x, matrix, TO_NCHW, patches)
        if groups == len(weights) and weights.shape[1] == 1:
            return self._product(node, x, matrix, TO_NCHW, image, window, code)
        return None

    def _matmul(self, node: ir.Node, x: Codes) -> Sums | None:
        matrix, perm = constant(node.inputs[1]), list(range(len(x.perm)))
        if matrix is None or matrix.ndim != 2 or attribute(node, "transA"):
            return None
        matrix, rows = matrix.T if attribute(node, "transB") else matrix, self._ordered(x)
        source = rows.producer()
        if source is not None and PATCHES.defines(source):
            # FINN lowers a depthwise Conv to a matrix with one diagonal block for each tap.
            attributes, channels = PATCHES.read(source), matrix.shape[1]
            if channels > 1 and (dims(operand(source, 0)) or (None,))[-1] == channels:
                taps = matrix.reshape(-1, channels, channels).diagonal(axis1=1, axis2=2)
                if np.count_nonzero(taps) == np.count_nonzero(matrix):
                    return self._product(
                        node,
                        x,
                        taps,
                        perm,
                        operand(source, 0),
                        window_of(attributes),
                        attributes["pad_value"],
                    )
        return self._product(node, x, matrix, perm, rows)

    def _product(
        self,
        node: ir.Node,
        x: Codes,
        matrix: Array,
        perm: Sequence[int],
        stored: ir.Value,
        depthwise: Window | None = None,
        pad_code: int = 0,
    ) -> Sums | None:
        """Codes times a (K, N) matrix or, with a window, each channel times its own column."""
        editor, weights, added = self.editor, range_of(matrix), optional_operand(node, 2)
        if len(matrix) * math.prod(n or self.fewest for n in dims(node.outputs[0]) or ()) < self.fewest:
            return None
        bias = np.zeros(1) if added is None else constant(added)
        if (
            bias is None
            or not weights.step
            or not -128 <= weights.low / weights.step <= weights.high / weights.step < 128
        ):
            return None
        offsets = x.offset * matrix.sum(axis=0, dtype=np.float64) + bias.ravel()
        reach = x.top * float(np.abs(matrix).sum(axis=0, dtype=np.float64).max()) / weights.step
        whole = (matrix * (1 / weights.step)).astype(np.int8)
        if depthwise is not None and any(depthwise.pads):
            stored = add_patches(editor, stored, Window((1, 1), pads=depthwise.pads), pad_code)
        saturates = 2 * x.top * weights.size / weights.step > _PAIR_LIMIT
        packed = editor.constant(whole.view(np.uint8) ^ 128 if saturates else whole)

        def build(a: float, b: float) -> ir.Value | None:
            unit, start = a * x.scale * weights.step, a * offsets + b
            grid = range_of(np.append(start, unit))
            if not abs(unit) * reach + grid.size < grid.step * 2**24:
                return None
            if depthwise is not None:
                table = np.vstack([start, unit * whole.astype(np.float64)]).astype(np.float32)
                return add_depthwise(editor, stored, depthwise._replace(pads=(0,) * 4), table)
            inputs: list[Any] = [
                stored,
                packed,
                np.float32(unit),
                np.float32(1),
                None,
                np.uint8(128) if saturates else None,
            ]
            # Always a bias: adding +0 turns the -0 of a negative unit into the +0 that a float sum gives.
            shape = [*list(stored.shape or ())[:-1], matrix.shape[1]]
            return editor.custom(
                MICROSOFT_DOMAIN,
                "MatMulIntegerToFloat",
                [*inputs, (start + 0.0).astype(np.float32)],
                {},
                np.float32,
                shape,
            )

        return _sums(build, perm)


def _sums(build: Callable[[float, float], ir.Value | None], perm: Sequence[int]) -> Sums | None:
    stored = build(1, 0)
    return None if stored is None else Sums(stored, perm, build)


def _window(node: ir.Node, kernel: Sequence[int]) -> Window | None:
    if len(kernel) != 2 or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return None
    return Window(tuple(kernel), *(tuple(attribute(node, k, v)) for k, v in Window._field_defaults.items()))
