"""Computing the tensors that do not depend on a graph's inputs, within limits that the file's own size sets."""

import math

import numpy as np
import onnx_ir as ir

from mtop.graph.part import Part
from mtop.graph.values import (
    all_graphs,
    attribute,
    constant,
    dims,
    is_identity,
    is_numeric,
    operand,
    rank,
    reads_only_shape,
    standard_op,
    static_shape,
    subgraphs,
)
from mtop.kernels.base import Array
from mtop.kernels.process import cached
from mtop.ops.kinds.moves import gathered_axis
from mtop.ops.kinds.products import CONVOLUTIONS
from mtop.runtime.engine import Engine

# All in elements. A result may be as large as its operands, if the file's constants together are that large.
LARGEST_EXPANSION = 1 << 20  # any other result
_ALLOWANCE, _COPIES = 1 << 26, 16  # all constants together: this many, and so many times the file's
_MOST_WORK, _WORK_PER_ELEMENT = 1 << 30, 32  # what windows read: in one node, and for each element of room
_ALWAYS_FOLDED = 256  # shapes depend on these
_STORED = "mtop.stored"  # a key in `model.meta`, so that what was folded never counts as the file's own

_RANDOM = (
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
_SIZED_BY_VALUES = ("NonZero", "Unique", "Compress")


def folding_copy(model: ir.Model) -> ir.Model:
    """A clone that stays under the model's limits, however often it is folded."""
    clone = model.clone()
    clone.meta[_STORED] = _stored(model)
    return clone


def _stored(model: ir.Model) -> int:
    if _STORED not in model.meta:
        model.meta[_STORED] = _held(model)
    return int(model.meta[_STORED])


def _held(model: ir.Model) -> int:
    tensors = [value.const_value for graph in all_graphs(model.graph) for value in graph.initializers.values()]
    stated = [a for node in model.graph.all_nodes() if not node.inputs for a in node.attributes.values()]
    tensors += [a.as_tensor() for a in stated if a.type == ir.AttributeType.TENSOR]
    lists = (a.value for a in stated if a.type in (ir.AttributeType.FLOATS, ir.AttributeType.INTS))
    return sum(tensor.size for tensor in tensors if tensor is not None) + sum(map(len, lists))


class Folder:
    """Is shown nodes in order, and puts their results into `const_value` where it can."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._folded = model, 0
        self.pending: dict[ir.Value, None] = {}  # constants not yet computed: one session serves many

    def note(self, node: ir.Node) -> None:
        direct = _constant_without_running(node)
        if direct is not None:
            node.outputs[0].const_value = direct
        elif all(map(self._is_constant, node.inputs)) and self._admit(node):
            self.pending.update(dict.fromkeys(node.outputs))
            if node.op_type in _SIZED_BY_VALUES:  # their readers need the shape
                self.evaluate()

    def evaluate(self) -> None:
        values, self.pending = list(self.pending), {}
        if values:
            for value, data in zip(values, Engine.once(Part(self._model, [], values)), strict=True):
                value.const_value = ir.Tensor(data, name=value.name)
                value.shape = ir.Shape(data.shape)

    @cached
    def _room(self) -> int:
        return _ALLOWANCE + _COPIES * _stored(self._model) - _held(self._model)

    def _is_constant(self, value: ir.Value | None) -> bool:
        return value is None or value.const_value is not None or value in self.pending

    def _admit(self, node: ir.Node) -> bool:
        """Whether a node that reads only constants is to be computed. If so, its results take up room."""
        inputs = [value for value in node.inputs if value is not None]
        if node.op_type in _RANDOM or subgraphs(node):
            return False
        if not all(value.name and is_numeric(value) for value in (*inputs, *node.outputs)):
            return False
        given = sum(math.prod(static_shape(value) or ()) for value in inputs)
        if node.op_type in _SIZED_BY_VALUES:
            sizes = [given * (rank(inputs[0]) or 1)] * len(node.outputs)
        else:
            shapes = [shape for shape in map(static_shape, node.outputs) if shape is not None]
            sizes = list(map(math.prod, shapes))
            expands = (size > LARGEST_EXPANSION and size > min(given, _stored(self._model)) for size in sizes)
            if len(sizes) < len(node.outputs) or any(expands):
                return False
        work = sum(sizes) * _window_size(node)
        cost = max(sum(sizes), work // _WORK_PER_ELEMENT)
        if work > max(_MOST_WORK, sum(sizes)) or (cost > _ALWAYS_FOLDED and self._folded + cost > self._room):
            return False
        self._folded += cost
        return True


def _window_size(node: ir.Node) -> int:
    """How many elements of an image go into each result. Small tensors can ask for a great many."""
    if standard_op(node) in CONVOLUTIONS:
        return math.prod((static_shape(operand(node, 1)) or ())[1:])
    return math.prod(attribute(node, "kernel_shape", ())) if standard_op(node) else 1


def _constant_without_running(node: ir.Node) -> ir.TensorProtocol | None:
    if standard_op(node) == "Constant" and "value" in node.attributes:
        return node.attributes["value"].as_tensor()
    if is_identity(node):
        return operand(node, 0).const_value
    lengths = _lengths(node) if gathered_axis(node) is None else _gathered_lengths(node)
    if lengths is None or None in lengths.ravel().tolist():
        return None
    return ir.Tensor(np.array(min(math.prod(lengths), 2**63 - 1) if node.op_type == "Size" else lengths, np.int64))


def _lengths(node: ir.Node | None) -> Array | None:
    """Those that a node reads of its input's shape, with None for each that is unknown."""
    if node is None or not reads_only_shape(node) or (shape := dims(operand(node, 0))) is None:
        return None
    return np.array(shape, object)[attribute(node, "start") : attribute(node, "end")]


def _gathered_lengths(node: ir.Node) -> Array | None:
    """Some lengths of a shape may be known though others are not."""
    source, indices = operand(node, 0).producer(), constant(node.inputs[1])
    lengths = None if standard_op(source) == "Size" else _lengths(source)
    if lengths is None or indices is None or not ((-len(lengths) <= indices) & (indices < len(lengths))).all():
        return None
    return np.asarray(lengths[indices])
