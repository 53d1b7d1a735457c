"""`execute_onnx`: qonnx's signature and results, from a cache of sessions that is keyed by content."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from mtop.graph.load import ModelLike, load, private_proto, source_name, unwrap
from mtop.graph.part import Part
from mtop.graph.partitions import partitions_of
from mtop.graph.values import constant, dtype_of, is_numeric, reads, static_shape, values_by_name
from mtop.kernels.base import Array, MtopError, about
from mtop.kernels.process import lock_renewed_by_fork
from mtop.ops.simple import DEBUG_MARKER
from mtop.runtime.lowering import annotate
from mtop.runtime.session import Session

_MOST_MODELS = 8


class _Runner:
    """Runs the nodes `span` of a model. Tensors in `given` that those nodes read come from the caller."""

    def __init__(self, proto: onnx.ModelProto, span: slice, given: frozenset[str], default_axis: int | None) -> None:
        self.proto = private_proto(proto)
        self.key = span, given, default_axis
        self.outputs = [info.name for info in proto.graph.output]
        model = load(proto, default_axis)
        if span != slice(None):
            with contextlib.suppress(MtopError):  # nodes outside the span need not be runnable
                annotate(model)
        self.values = {name: value for name, value in values_by_name(model).items() if value.graph is model.graph}
        self.markers = {
            name: str(node.outputs[0].name)
            for node in model.graph
            if DEBUG_MARKER.defines(node) and (name := DEBUG_MARKER.read(node)["export_debug_name"])
        }
        for name in given - {"", *self.values, *self.markers}:
            inputs = ", ".join(repr(value.name) for value in model.graph.inputs)
            raise MtopError(f"no tensor is called {name!r}; the inputs are {inputs}")
        self.computed = [name for node in proto.graph.node[span] for name in node.output if name]
        self.final = [name for name in self.outputs if name in self.computed]
        self.session = Session(self._cut_out(model, given) if self.computed else proto, default_axis=default_axis)
        self.inputs = [info.name for info in self.session.get_inputs()]

    def _cut_out(self, model: ir.Model, given: frozenset[str]) -> onnx.ModelProto:
        for node in model.graph:
            for value in node.outputs:
                value.const_value = None  # it may follow from a tensor that the caller replaces
        made_elsewhere = {name for node in self.proto.graph.node for name in node.output}.difference(self.computed)
        fed = made_elsewhere | given.difference(self.computed) | {value.name for value in model.graph.inputs}
        outside = [value for name, value in self.values.items() if name in fed]
        wanted = list(dict.fromkeys(self.final or self.computed[-1:]))
        part = Part(model, outside, [self.values[name] for name in dict.fromkeys([*wanted, *self.computed])])
        read = {value for node in part.nodes for value in reads(node)}
        part.inputs = [value for value in outside if value in read]
        part.outputs = part.outputs[: len(wanted)]  # the session computes the others on request
        for value in part.inputs:
            if not is_numeric(value):
                raise MtopError(f"the type of tensor {value.name!r} is not stated, so the run cannot start there")
        return part.proto(keep_names=True)

    def run(self, feeds: Mapping[str, Any], full: bool) -> dict[str, Any]:
        names = self.computed if full else self.final
        results = self.session.run(names, {name: feeds[name] for name in self.inputs if name in feeds})
        context: dict[str, Any] = dict(zip(names, results, strict=False))
        if not full:
            return {name: context[name] if name in context else self._unrun(name, feeds) for name in self.outputs}
        context = {name: self._unrun(name, feeds) for name in self.values if name not in context} | context
        return (
            context | {name: context[source] for name, source in self.markers.items() if source in names} | {"": None}
        )

    def _unrun(self, name: str, feeds: Mapping[str, Any]) -> Array | None:
        """A tensor that these nodes do not compute. As in qonnx, one that is not known either holds zeros."""
        value = self.values[name]
        if value.is_graph_input() and value.is_graph_output() and name not in feeds:
            raise MtopError(f"no value was given for the input {name!r}")
        data, shape = constant(value) if value.is_initializer() else None, static_shape(value)
        if name in feeds or data is not None:
            return feeds[name] if name in feeds else np.array(data)
        return np.zeros(shape, dtype_of(value)) if shape is not None and is_numeric(value) else None


_runners: list[_Runner] = []  # the most recently used first
_lock = lock_renewed_by_fork()


def execute_onnx(
    model: ModelLike,
    input_dict: Mapping[str, Any],
    return_full_exec_context: bool = False,
    start_node: onnx.NodeProto | None = None,
    end_node: onnx.NodeProto | None = None,
    *,
    default_axis: int | None = None,
) -> dict[str, Any]:
    """Run a model, as qonnx's function of this name does.

    Args:
        model: A path, a ModelProto or a ModelWrapper. It is not changed.
        input_dict: Arrays by tensor name. Unlike in qonnx, samples may be stacked.
        return_full_exec_context: Return every tensor, and not only the outputs.
        start_node: The first node to run. By default, the graph's first.
        end_node: The last node to run. By default, the graph's last.
        default_axis: The channel axis, 1 or -1, of a rank-3 MultiThreshold that states none.

    Returns:
        Arrays by tensor name. A tensor that the chosen nodes do not compute is zeros.

    Raises:
        MtopError: If the model is broken or has an unsupported op, or if an input is misspelled, missing or does not
            fit.
    """
    with about(source_name(model)):
        proto = unwrap(model)
        if not isinstance(input_dict, Mapping):
            raise MtopError(f"input_dict must be a dict of arrays by name, not {type(input_dict).__name__}")
        span = _span(proto.graph, start_node, end_node)
        if partitions_of(proto.graph):  # their files may have changed since the last call
            parent, proto = proto, private_proto(model)
            span = _span_after_inlining(span, parent.graph, proto.graph)
        key = span, frozenset(input_dict), default_axis
        with _lock:
            # Comparing the whole model is what catches a change in place.
            runner = next((r for r in _runners if r.key == key and r.proto == proto), None)
            runner = runner or _Runner(proto, *key)
            _runners[:] = [runner, *(other for other in _runners if other is not runner)][:_MOST_MODELS]
        return runner.run(input_dict, return_full_exec_context)


def _span(graph: onnx.GraphProto, start: onnx.NodeProto | None, end: onnx.NodeProto | None) -> slice:
    if start is None and end is None:
        return slice(None)
    ends = [0, len(graph.node) - 1]
    for k, node in enumerate((start, end)):
        if node is not None:
            found = [index for index, other in enumerate(graph.node) if other == node]
            if not found:
                raise MtopError(f"the {('start', 'end')[k]} node {getattr(node, 'name', node)!r} is not in the graph")
            ends[k] = found[0]
    if ends[1] < ends[0]:
        raise MtopError("there is no node from the start node to the end node")
    return slice(ends[0], ends[1] + 1)


def _span_after_inlining(span: slice, parent: onnx.GraphProto, inlined: onnx.GraphProto) -> slice:
    def end_of(count: int) -> int:
        made = {name for node in parent.node[:count] for name in node.output if name}
        return max((k + 1 for k, node in enumerate(inlined.node) if not made.isdisjoint(node.output)), default=0)

    return span if span == slice(None) else slice(end_of(span.start), end_of(span.stop))
