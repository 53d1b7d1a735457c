"""Free axes: the analysis needs fixed lengths, and the result must not depend on which were chosen."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from mtop.analysis.scaled import Scaled
from mtop.graph.values import attribute, constant, dims, operand, rank, reads, static_shape, values_by_name
from mtop.kernels.base import Array, MtopError
from mtop.ops.kinds import Kind, MatrixProduct, Move, Pool, Product, only_reshapes
from mtop.ops.kinds.broadcast import varying_axes
from mtop.runtime.folding import folding_copy
from mtop.runtime.lowering import lower

_BATCHES, _LENGTHS = (2, 3, 1), (32, 64, 96, 128, 224, 256, 512, 1024, 16, 8, 4, 1)


class Lengths:
    """Takes over a loaded model, and lowers it at fixed lengths. A second choice shows what depends on them."""

    def __init__(self, model: ir.Model) -> None:
        self._stated = [value.shape for value in (*model.graph.inputs, *model.graph.outputs)]
        self._free: dict[str | None, set[int]] = {}
        self._differing: set[ir.Value] = set()
        self.measures: set[ir.Value] = set()  # constants that are computed from a free length
        self.refused: set[ir.Value] = set()  # tensors of which the analysis finds other things at other lengths
        self.are_fixed = all(static_shape(value) is not None for value in model.graph.inputs)
        if self.are_fixed:
            lower(model)
            self.model = model
            return
        self.model, *others = _lowered_twice(model)
        for other in others:
            self._compare(values_by_name(other))
        for node in self.model.graph:
            if any(x in self.measures or self.free_axes(x) for x in reads(node)):
                self.measures.update(y for y in node.outputs if y.const_value is not None)

    def _compare(self, others: dict[str, ir.Value]) -> None:
        for name, value in values_by_name(self.model).items():
            other = others.get(name, value)
            pairs = zip(dims(value) or (), dims(other) or (), strict=False)
            self._free.setdefault(name, set()).update(axis for axis, (a, b) in enumerate(pairs) if a != b)
            if value.const_value is not None and value.producer() is not None:
                ours, theirs = np.asarray(constant(value)), np.asarray(constant(other))
                if ours.shape != theirs.shape or ours.tobytes() != theirs.tobytes():
                    self._differing.add(value)

    def free_axes(self, value: ir.Value) -> set[int]:
        return self._free.get(value.name, set())

    def vary(self, value: ir.Value, *arrays: Array) -> bool:
        """Whether arrays that broadcast to a tensor differ along one of its free axes."""
        free = self.free_axes(value)
        return bool(free) and any(free & varying_axes(array, rank(value) or 0) for array in arrays)

    def accepts(self, y: ir.Value, kind: Kind, held: Scaled) -> bool:
        """Whether what was found of a tensor is the same at any lengths."""
        if not self.are_fixed and not self._is_general(y, kind, held):
            self.refused.add(y)
        return y not in self.refused

    def _is_general(self, y: ir.Value, kind: Kind, held: Scaled) -> bool:
        data = kind.node.inputs[:1] if isinstance(kind, Move) else kind.node.inputs
        if self.vary(y, held.scale, held.bias) or not self._differing.isdisjoint(data):
            return False
        x = operand(kind.node, 0)
        free = self.free_axes(x)
        if isinstance(kind, MatrixProduct):
            return (rank(x) or 0) - 1 not in free
        if not isinstance(kind, Pool | Product) or not free:
            return True
        if kind.windows is None:
            return isinstance(kind, Product) or kind.picks_one or free.isdisjoint(kind.axes)
        pads_to_fit = attribute(kind.node, "auto_pad", "").startswith("SAME") and max(kind.windows.strides) > 1
        pads_to_fit = pads_to_fit or bool(attribute(kind.node, "output_shape"))
        sums_overhang = isinstance(kind, Pool) and kind.windows.overhangs and not kind.picks_one
        return max(free) < 2 or not (pads_to_fit or sums_overhang)

    def release(self) -> None:
        """Give the model its free axes back."""
        if self.are_fixed:
            return
        graph = self.model.graph
        for value in (y for node in graph.all_nodes() for y in node.outputs):
            value.shape = value.const_value = None
        for value, shape in zip((*graph.inputs, *graph.outputs), self._stated, strict=True):
            value.shape = shape


def _lowered_twice(model: ir.Model) -> list[ir.Model]:
    """The model at lengths that it takes, and then with another batch and other lengths, as far as it takes any."""
    for value in model.graph.inputs:
        if value.shape is None:
            raise MtopError(f"input {value.name!r} states no shape; give it one, in which lengths may be free")
    has_free = [
        any(None in (dims(x) or ())[part] for x in model.graph.inputs) for part in (slice(0, 1), slice(1, None))
    ]
    batches, lengths = (numbers if free else (1,) for numbers, free in zip((_BATCHES, _LENGTHS), has_free, strict=True))
    problems: list[MtopError] = []

    def lowered(choices: Iterator[tuple[int, int]]) -> list[tuple[int, int, ir.Model]]:
        for batch, length in choices:
            try:
                return [(batch, length, _at_lengths(model, batch, length))]
            except MtopError as problem:
                problems.append(problem)
        return []

    found = lowered((batch, length) for length, batch in itertools.product(lengths, batches))
    if not found:
        raise MtopError(f"no lengths that were tried suit its free axes, so state them in the file: {problems[0]}")
    batch, length, _ = found[0]
    found += lowered((other, length) for other in batches if other != batch)
    found += lowered((batch, other) for other in lengths if other != length)
    return [one for *_, one in found]


def _at_lengths(model: ir.Model, batch: int, length: int) -> ir.Model:
    fixed = folding_copy(model)
    for value in fixed.graph.inputs:
        stated = enumerate(dims(value) or ())
        value.shape = ir.Shape([n if n is not None else length if axis else batch for axis, n in stated])
    lower(fixed)
    for node in filter(only_reshapes, fixed.graph):
        shapes = [static_shape(value) for value in (operand(node, 0), node.outputs[0])]
        if len({math.prod(shape) for shape in shapes if shape is not None}) > 1:
            raise MtopError(f"node {node.name!r} cannot reshape {shapes[0]} to {shapes[1]}")
    return fixed
