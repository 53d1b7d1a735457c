"""A network's quantized activations, each seen as a step function of its input."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from mtop.graph import shapes
from mtop.graph.edit import Editor
from mtop.graph.values import (
    constant,
    dtype_of,
    inverse,
    name_of,
    operand,
    origin,
    permutation,
    reads,
    sole_reader,
    standard_op,
    static_shape,
)
from mtop.kernels.base import Array
from mtop.kernels.function import multithreshold
from mtop.kernels.thresholds import Thresholds
from mtop.ops import multithreshold as threshold_op
from mtop.ops import quantizers
from mtop.ops.ranges import PRODUCTS, Range, Ranges
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from mtop.transforms.chain import Chain
from mtop.transforms.context import Declined
from mtop.transforms.staircase import Staircase


class Site:
    def __init__(self, node: ir.Node, stairs: Staircase, shape: tuple[int, ...]) -> None:
        self.node, self.stairs, self.shape = node, stairs, shape
        self.name, self.op = origin(node)
        self.size, (self.channels, self.steps) = math.prod(shape), stairs.thresholds.shape
        self.parents: frozenset[Site | int] = (
            frozenset()
        )  # the nearest sites upstream, and inputs by position
        self.at_input = False  # whether it quantizes a graph input, with no sum in between
        self._prepared = Thresholds(stairs.thresholds)

    @property
    def x(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def y(self) -> ir.Value:
        return self.node.outputs[0]

    @functools.cached_property
    def chain(self) -> Chain:
        return Chain.before(
            self.x, self.stairs.axis if self.channels > 1 else None, lambda value, moves: True
        )

    def levels(self, stack: Array) -> Array:
        """The level of each element of a stack of inputs, as float32."""
        x = stack.astype(np.float32) if stack.dtype == np.float16 else stack
        return multithreshold(x, self._prepared, axis=self.stairs.axis + 1, threads=1).astype(
            np.float32, copy=False
        )

    def values(self, levels: Array) -> Array:
        """The op's output for a stack of levels."""
        table = self.stairs.values
        index = np.clip(levels, 0, self.steps).astype(np.intp)
        if len(table) > 1:
            index += self.channel_grid() * table.shape[1]
        return np.asarray(table.ravel().take(index), dtype_of(self.y))

    def channel_grid(self, chained: bool = False) -> Array:
        """Each element's row: of the thresholds, or with `chained` of the chain before them."""
        count, axis = (self.chain.channels, self.chain.axis) if chained else (self.channels, self.stairs.axis)
        rows = np.arange(count).reshape(-1, *[1] * (len(self.shape) - 1 - (axis or 0))) if count > 1 else 0
        return np.broadcast_to(rows, self.shape)


class Subject:
    """One of the two graphs under comparison. Its input shapes are fixed."""

    def __init__(self, network: Network) -> None:
        self.network, self.editor = network, Editor(network.model)
        self.ranges = Ranges()
        self.sites: list[Site] = []
        self.others: list[str] = []  # activations that are no step function of a known shape
        needed = network.part(self.input_names, self.output_names).nodes
        for node in (inner for outer in needed for inner in ir.traversal.RecursiveGraphIterator([outer])):  # type: ignore[arg-type]
            if (threshold_op.NATIVE.defines(node) or quantizers.NATIVE.defines(node)) and constant(
                node.outputs[0]
            ) is None:
                self._add(node)
        self._link(needed)

    @property
    def input_names(self) -> list[str]:
        return [name_of(value) for value in self.network.inputs]

    @property
    def output_names(self) -> list[str]:
        return [name_of(value) for value in self.network.outputs]

    def assume(self, inputs: Sequence[Range | None]) -> None:
        pairs = zip(self.network.inputs, inputs, strict=True)
        self.ranges = Ranges({value: span for value, span in pairs if span is not None})

    def _add(self, node: ir.Node) -> None:
        shape = static_shape(node.outputs[0])
        try:
            stairs = Staircase.of(node) if node.graph is self.network.model.graph else None
        except Declined:
            stairs = None
        if stairs is None or shape is None or 0 in shape or stairs.thresholds.size == 0:
            self.others.append(origin(node)[0])
        else:
            self.sites.append(Site(node, stairs, shape))

    def _link(self, nodes: Sequence[ir.Node]) -> None:
        by_node = {site.node: site for site in self.sites}
        sources: dict[ir.Value, frozenset[Site | int]] = {
            v: frozenset([k]) for k, v in enumerate(self.network.inputs)
        }
        unsummed = set(self.network.inputs)
        for node in nodes:
            inputs = [value for value in reads(node) if value in sources]
            found = frozenset[Site | int]().union(*(sources[value] for value in inputs))
            raw = unsummed.issuperset(inputs)
            if site := by_node.get(node):
                site.parents, site.at_input, found = found, raw, frozenset([site])
            elif raw and standard_op(node) not in PRODUCTS:
                unsummed.update(node.outputs)
            sources.update(dict.fromkeys(node.outputs, found))
        self.output_parents = [sources.get(value, frozenset()) for value in self.network.outputs]

    def program(self, wanted: Sequence[ir.Value], cut: Sequence[Site] = ()) -> Program:
        """Computes tensors from the graph's inputs, followed by the outputs of the `cut` sites."""
        inputs = [*self.input_names, *(name_of(site.y) for site in cut)]
        return Program(self.network, inputs, [name_of(value) for value in wanted])


def pool_before(site: Site) -> ir.Node | None:
    """The MaxPool that feeds a site through nothing but per-channel arithmetic."""
    value = site.x
    while (node := value.producer()) is not None and standard_op(node) != "MaxPool":
        data = [v for v in node.inputs if v is not None and v.const_value is None]
        if len(data) != 1 or standard_op(node) not in (
            "Transpose",
            "Add",
            "Sub",
            "Mul",
            "Div",
            "Relu",
            "BatchNormalization",
        ):
            return None
        value = data[0]
    return node


def pool_after(site: Site) -> tuple[list[ir.Node], list[int]] | None:
    """The nodes from a site up to a MaxPool that could as well come before it, and their transposition."""
    path, perm, value = [], list(range(len(site.shape))), site.y
    if (np.diff(site.stairs.values) < 0).any():
        return None
    while node := sole_reader(value):
        op, number = standard_op(node), constant(node.inputs[-1])
        path.append(node)
        if op == "MaxPool" and len(node.outputs) == 1 and static_shape(node.outputs[0]):
            return (path, perm) if site.channels == 1 or site.stairs.axis in perm[:2] else None
        if op == "Transpose":
            perm = [perm[k] for k in permutation(node) or ()]
        elif op not in ("Add", "Sub", "Mul", "Div") or number is None or number.ndim > len(perm):
            return None
        else:
            lengths = (1,) * (len(perm) - number.ndim) + number.shape
            if any(lengths[k] > 1 for k in perm[2:]) or (op in ("Mul", "Div") and not (number > 0).all()):
                return None
        value = node.outputs[0]
    return None


def match_pooling(subject: Subject, other: Subject) -> bool:
    """Where the other graph pools before it quantizes and this one after, pool first here too.

    Quantizers are monotone, so that keeps every value, and the two activations get the same size.
    """

    def sizes(pool: ir.Node) -> tuple[int, ...]:
        return tuple(math.prod(static_shape(value) or ()) for value in (operand(pool, 0), pool.outputs[0]))

    early = {sizes(pool) for site in other.sites if (pool := pool_before(site))}
    early -= {sizes(pool) for site in subject.sites if (pool := pool_before(site))}
    moved = False
    for site in subject.sites:
        found = pool_after(site)
        if found and sizes(found[0][-1]) in early:
            (*between, pool), perm = found
            editor = subject.editor.at(site.node)
            x = editor.transpose(editor.copy(pool, [editor.transpose(site.x, perm)]), inverse(perm))
            site.node.replace_input_with(0, x)
            site.y.shape, moved = x.shape, True
            for node in between:
                shapes.infer(node, editor.model.opset_imports)
            editor.at(pool).replace(pool.outputs[0], operand(pool, 0), keep_name=True)
    return moved
