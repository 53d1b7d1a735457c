"""One of the two graphs under comparison, with its integer network."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.layers import Form, Terms
from mtop.analysis.scaled import Scaled, roundoff
from mtop.analysis.terms import (
    Cut,
    Input,
    Layer,
    Maximum,
    Multiplied,
    Opaque,
    Operand,
    Term,
    is_cut,
    pull_back,
    upstream,
)
from mtop.graph.datatypes import integer_range
from mtop.graph.part import Part
from mtop.graph.values import dims, dtype_of, is_numeric, name_of
from mtop.kernels.base import Array, DType, MtopError, about
from mtop.kernels.process import cached
from mtop.ops import multithreshold, quantizers
from mtop.ops.kinds import Elementwise, Rowwise, elementwise, kind_of, only_reshapes
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from mtop.runtime.sizes import refuse_huge_tensors

_FLOAT32_ROUNDOFF = 2.0**-24
_MASK_DISTANCE = 2.0**8  # times the width of a range
_WIDEST_RANGE = 2.0**30  # past which an element's bounds count as none


class Ending(NamedTuple):
    """An output, and the scores that it is made of by a last ranking or softmax. Without one they are the output."""

    output: ir.Value
    scores: ir.Value
    op: Rowwise | None = None

    @classmethod
    def of(cls, output: ir.Value) -> "Ending":
        op = _rowwise_before(output)
        if op is None or op.does == "normalization":
            return cls(output, output)
        before = kind_of(op.x.producer())
        keeps_order = isinstance(before, Rowwise) and before.does.endswith("softmax") and before.axes == op.axes
        return cls(
            output, before.x if isinstance(before, Rowwise) and keeps_order and op.does == "ranking" else op.x, op
        )

    @property
    def ranks(self) -> bool:
        return self.op is not None and self.op.does == "ranking"

    @property
    def plain(self) -> "Ending":
        return Ending(self.output, self.output)


def _rowwise_before(value: ir.Value) -> Rowwise | None:
    """Through reshapes, and casts that lose nothing."""
    largest_label = math.inf
    while (node := value.producer()) is not None and value.const_value is None:
        kind = kind_of(node)
        if isinstance(kind, Rowwise):
            length = math.prod((dims(kind.x) or ())[axis] or math.inf for axis in kind.axes)
            return kind if value is kind.y and length - 1 <= largest_label else None
        is_cast = isinstance(kind, Elementwise) and kind.function is elementwise.CONVERT
        if not (only_reshapes(node) or (is_cast and dtype_of(node.inputs[0]).kind != "f")):  # type: ignore[arg-type]
            return None
        largest_label = min(largest_label, _largest_count(dtype_of(value)) if is_cast else math.inf)
        value = node.inputs[0]  # type: ignore[assignment]
    return None


def _largest_count(dtype: DType) -> float:
    return 2.0 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else Scaled.of_dtype(dtype).span[1]


def assumption(value: ir.Value, label: str | None) -> Scaled:
    """What an input holds: the integers of its label, or else any number of its type."""
    limits, widest = integer_range(label), Scaled.of_dtype(dtype_of(value)) if is_numeric(value) else Scaled()
    if limits is None:
        return widest if widest.whole else Scaled(nan=False)
    return Scaled.integers(int(max(limits[0], widest.span[0])), int(min(limits[1], widest.span[1])), limits[2])


class Subject:
    """Its inputs have fixed shapes. `assumed` says what they hold."""

    def __init__(self, network: Network, assumed: Sequence[Scaled], form: Form = Form.CANONICAL) -> None:
        self.network, self.name, self.assumed = network, network.name, assumed
        for value in network.outputs:
            if value.type is not None and not is_numeric(value):
                raise MtopError(f"{self.name}: output {value.name!r} is not a tensor of numbers")
        with about(self.name):
            self.facts = network.facts.assuming(dict(zip(network.inputs, assumed, strict=True)))
            self.part = Part(network.model, network.inputs, network.outputs)
            refuse_huge_tensors(self.part)
            self.terms = Terms(self.part, self.facts, form)
        self.endings = [Ending.of(value) for value in network.outputs]
        ends = [self.terms[value] for value in network.outputs]
        self.cuts = [term for term in upstream(ends) if isinstance(term, Cut) and not isinstance(term, Input)]

    @cached
    def stepped(self) -> list[Layer]:
        """The layers that have levels."""
        return [cut for cut in self.cuts if isinstance(cut, Layer) and cut.curve.is_stepped]

    @property
    def pooled_layers(self) -> int:
        """How many layers take in a pool."""
        return sum(any(isinstance(term, Maximum) for term in upstream([layer.root], is_cut)) for layer in self.stepped)

    @property
    def fuses_bends(self) -> bool:
        return any(isinstance(cut, Layer) and len(cut.curve.bending_ops) > 1 for cut in self.cuts)

    @cached
    def roundoff(self) -> float:
        """Of the coarsest float type that it computes in."""
        values = (value for node in self.part.nodes for value in node.outputs if is_numeric(value))
        return max([_FLOAT32_ROUNDOFF, *(roundoff(dtype_of(value)) for value in values)])

    @cached
    def _roundoffs(self) -> dict[ir.Value, float]:
        """For each tensor: that of the coarsest type since the last levels, which forget all rounding."""
        found, levels = dict[ir.Value | None, float](), {layer.value for layer in self.stepped}
        for node in self.part.nodes:
            for y in filter(is_numeric, node.outputs):
                inherited = () if y in levels else (found.get(x, 0.0) for x in node.inputs)
                own = (roundoff(dtype_of(x)) for x in (y, *node.inputs) if x is not None and is_numeric(x))
                found[y] = max([*own, *inherited])
        return {y: unit for y, unit in found.items() if y is not None}

    def roundoff_in(self, root: Term) -> float:
        """Of the coarsest float type that a polynomial is computed in."""
        if self.roundoff == _FLOAT32_ROUNDOFF:
            return self.roundoff
        return max(_FLOAT32_ROUNDOFF, *(self._roundoffs.get(term.value, 0.0) for term in upstream([root], is_cut)))

    @property
    def polynomials(self) -> list[Operand]:
        return [*(x for cut in self.cuts for x in cut.operands), *map(self.terms.real, self.network.outputs)]

    @cached
    def mixes_unbounded(self) -> bool:
        """Whether some polynomial has unbounded elements in a product, or beside those of another cut."""
        for root, *_ in self.polynomials:
            terms = upstream([root], is_cut)
            unbounded = any(is_cut(term) and is_unbounded(term.held).any() for term in terms)
            if unbounded and sum(isinstance(term, Cut | Multiplied) for term in terms) > 1:
                return True
        return False

    @cached
    def has_masked_maximum(self) -> bool:
        return any(
            isinstance(term, Maximum) and is_masked(term) for term in upstream([x.term for x in self.polynomials])
        )

    @cached
    def _live(self) -> dict[Term, Array]:
        ends: dict[Term, Array] = {}
        for value in self.network.outputs:
            term = self.terms[value]
            ends[term] = ends.get(term, 0) + np.broadcast_to(self.facts[value].scale != 0, term.shape)
        found = pull_back(ends, absolute=True)
        return {cut: np.broadcast_to(found[cut], cut.shape).ravel() for cut in self.cuts}

    def live(self, cut: Cut) -> Array:
        """For each element: whether it can reach an output. Trained models have channels that meet only zeros."""
        return self._live[cut]

    def program(self, wanted: Sequence[ir.Value], given: Sequence[ir.Value] = ()) -> Program:
        """Computes tensors as the graph is written, from its inputs and then the `given` tensors."""
        names = [name_of(value) for value in (*self.network.inputs, *given)]
        return Program(self.network, names, [name_of(value) for value in wanted])


def is_unbounded(held: Scaled) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(~(held.high - held.low <= _WIDEST_RANGE))


def widths(held: Scaled) -> Array:
    """Of each element's range, and 1 where it is unbounded or constant."""
    with np.errstate(invalid="ignore"):
        return np.where(is_unbounded(held) | (held.high <= held.low), 1, held.high - held.low)


def mask_distance(maximum: Maximum) -> float:
    """How far behind another a tap must start to count as masked."""
    term, factor, _ = maximum.operands[0]
    return float(_MASK_DISTANCE * (np.abs(factor) * widths(term.held)).max()) or math.inf


def is_masked(maximum: Maximum) -> bool:
    term, factor, offset = maximum.operands[0]
    with np.errstate(all="ignore"):
        return bool(np.ptp(factor * np.clip(0, term.held.low, term.held.high) + offset) > mask_distance(maximum))


def cuts_before(*terms: Term) -> list[Cut]:
    """The nearest cuts that these terms are polynomials of."""
    return [term for term in upstream(terms, is_cut) if isinstance(term, Cut)]


def read_by(cut: Cut) -> list[Cut]:
    return cuts_before(*(operand.term for operand in cut.operands))


def quantizes(cut: Cut) -> bool:
    if isinstance(cut, Layer):
        return any(op.function.quantizes for op in cut.curve.ops)
    node = cut.value.producer()
    inner = ir.traversal.RecursiveGraphIterator([node]) if isinstance(cut, Opaque) and node else ()  # type: ignore[arg-type]
    return any(multithreshold.NATIVE.defines(one) or quantizers.NATIVE.defines(one) for one in inner)


def flat_rows(layer: Layer) -> Array:
    return np.broadcast_to(layer.rows, layer.shape).ravel()


class Levels(NamedTuple):
    """A layer's least and greatest number as its last op defines them, whether or not the root reaches those."""

    lowest: float
    highest: float

    @classmethod
    def of(cls, layer: Layer) -> "Levels":
        held, op = layer.held, layer.bend
        reached = float(held.low.min()), float(held.high.max())
        if threshold := multithreshold.ThresholdNode.of(op.node):
            return cls(0, threshold.table_shape[1] or 0)
        if not held.whole or len(op.data) > 1:
            return cls(*reached)
        anything = np.asarray(-math.inf), np.asarray(math.inf)
        operands = [anything if isinstance(x, ir.Value) else np.asarray(x.flat[0], np.float64) for x in op.operands]
        with np.errstate(all="ignore"):
            ends = np.rint(
                (np.sort(elementwise.bounds(op.function, operands)) - held.bias.flat[0]) / held.scale.flat[0]
            )
        lowest, highest = (
            float(end) if np.isfinite(end) else own for end, own in zip(np.sort(ends), reached, strict=True)
        )
        return cls(min(lowest, reached[0]), max(highest, reached[1]))

    @property
    def steps(self) -> float:
        return self.highest - self.lowest


def has_numbered_levels(layer: Layer) -> bool:
    """Whether they can be counted from the lowest. Round on a float input has no lowest."""
    return layer.held.whole and math.isfinite(Levels.of(layer).steps)
