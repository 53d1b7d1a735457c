"""A network's quantized activations, each seen as a step function of its input."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import Editor
from mtop.graph.part import Part
from mtop.graph.values import (
    constant,
    dtype_of,
    name_of,
    operand,
    origin,
    reads,
    standard_op,
    static_shape,
)
from mtop.kernels.base import Array
from mtop.kernels.threshold.function import multithreshold
from mtop.kernels.threshold.thresholds import Thresholds
from mtop.ops import multithreshold as threshold_op
from mtop.ops import quantizers
from mtop.ops.ranges import PRODUCTS, Range, Ranges
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from mtop.transforms.chain import Chain
from mtop.transforms.context import Declined
from mtop.transforms.staircase import Staircase
from mtop.verification.liveness import live_elements


class Site:
    def __init__(self, node: ir.Node, stairs: Staircase, shape: tuple[int, ...], live: Array) -> None:
        self.node, self.stairs, self.shape = node, stairs, shape
        self.live = np.broadcast_to(live, shape)
        self.name, self.op = origin(node)
        self.size, (self.channels, self.steps) = math.prod(shape), stairs.thresholds.shape
        self.parents: frozenset[Site | int] = frozenset()  # the nearest sites upstream, and inputs by position
        self.at_input = False  # whether it quantizes a graph input, with no sum in between
        quantizer = quantizers.QuantizerNode.of(node)
        self.keeps_nan = quantizer is not None and not quantizer.is_sign().all()
        self._prepared = Thresholds(stairs.thresholds)

    @property
    def x(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def y(self) -> ir.Value:
        return self.node.outputs[0]

    @functools.cached_property
    def chain(self) -> Chain:
        return Chain.before(self.x, self.stairs.axis if self.channels > 1 else None, lambda value, moves: True)

    def levels(self, stack: Array) -> Array:
        """The level of each element of a stack of inputs, as float32."""
        x = stack.astype(np.float32) if stack.dtype == np.float16 else stack
        return multithreshold(x, self._prepared, axis=self.stairs.axis + 1, threads=1).astype(np.float32, copy=False)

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
        part = Part(network.model, network.inputs, network.outputs)
        needed, self._live = part.nodes, live_elements(part)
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
            self.sites.append(Site(node, stairs, shape, self._live.get(node.outputs[0], np.array(True))))

    def _link(self, nodes: Sequence[ir.Node]) -> None:
        by_node = {site.node: site for site in self.sites}
        sources: dict[ir.Value, frozenset[Site | int]] = {v: frozenset([k]) for k, v in enumerate(self.network.inputs)}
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
