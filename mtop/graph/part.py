"""The piece of a lowered graph between some inputs and some outputs, as a model of its own."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from mtop.graph.disputed import is_disputed
from mtop.graph.edit import identity_proto
from mtop.graph.values import constant, name_of, reads, standard_op
from mtop.graph.weights import is_weight
from mtop.kernels.base import Array, MtopError

_NEWEST_IR = 10  # that every supported onnxruntime loads
_MOST_COPIED_BYTES = 1 << 23


class Part:
    def __init__(self, model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> None:
        self.model, self.inputs, self.outputs = model, list(inputs), list(outputs)
        self.nodes: list[ir.Node] = []  # in order, and only those that the outputs need
        self.constants: list[ir.Value] = []
        seen: set[ir.Value | ir.Node] = set(inputs)
        todo: list[ir.Value | ir.Node] = list(reversed(outputs))
        while todo:
            item = todo.pop()
            if isinstance(item, ir.Node):
                self.nodes.append(item)
            elif item not in seen:
                seen.add(item)
                node = item.producer()
                if item.const_value is not None:
                    self.constants.append(item)
                elif node is None:
                    raise MtopError(f"no value was given for the input {item.name!r}")
                elif node not in seen:
                    seen.add(node)
                    todo += [node, *reversed(reads(node))]

    def weights(self) -> dict[ir.Value, Array]:
        """The large constants, if together they are too much to copy. onnxruntime's own copies are a little faster."""
        tensors = ((value, value.const_value) for value in self.constants)
        large = {value: tensor.nbytes for value, tensor in tensors if tensor is not None and is_weight(tensor)}
        if sum(large.values()) <= _MOST_COPIED_BYTES:
            return {}
        return {value: np.require(constant(value), requirements=["C", "A"]) for value in large}

    def proto(
        self, unpacked: Collection[ir.Value] = (), keep_names: bool = False, hollow: Collection[ir.Value] = ()
    ) -> onnx.ModelProto:
        """`unpacked` constants are listed as inputs too, which stops onnxruntime from packing them. `hollow` ones
        are marked as external data.

        An output that is also an input, a constant or an earlier output becomes a copy, unless `keep_names`.
        """
        opsets = [onnx.helper.make_opsetid(domain, n) for domain, n in self.model.opset_imports.items()]
        model = onnx.ModelProto(ir_version=min(self.model.ir_version, _NEWEST_IR), opset_import=opsets)
        graph, given = model.graph, {*self.inputs, *self.constants}
        graph.name = "mtop"
        graph.input.extend(_info(value) for value in (*self.inputs, *(v for v in self.constants if v in unpacked)))
        for value in self.constants:
            _write_constant(graph.initializer.add(), value, value in hollow)
        for node in self.nodes:
            ir.serde.serialize_node_into(graph.node.add(), node)
            for k, value in enumerate(node.outputs):
                if value in given:
                    graph.node[-1].output[k] += " (unused)"
                elif _needs_stated_shape(node) and value.type is not None:
                    graph.value_info.append(_info(value))
        for k, value in enumerate(self.outputs):
            graph.output.append(_info(value, shape=keep_names or _needs_stated_shape(value.producer())))
            if value in given and not keep_names:
                graph.output[-1].name += f" (output {k})"
                graph.node.append(identity_proto(name_of(value), graph.output[-1].name))
            given.add(value)
        return model


def _write_constant(proto: onnx.TensorProto, value: ir.Value, hollow: bool) -> None:
    tensor: Any = value.const_value
    if hollow:
        proto.data_type, proto.data_location = tensor.dtype, proto.EXTERNAL
        proto.dims.extend(tensor.shape)
        proto.external_data.add(key="location", value="memory")
    else:
        constant(value)  # refuses data that does not fit its shape
        ir.serde.serialize_tensor_into(proto, tensor)
    proto.name = name_of(value)


def _needs_stated_shape(node: ir.Node | None) -> bool:
    """onnxruntime infers nothing past a custom op, and drops a wrong inference only if the model contradicts it."""
    return not standard_op(node) or is_disputed(node)


def _info(value: ir.Value, shape: bool = True) -> onnx.ValueInfoProto:
    info = onnx.ValueInfoProto(name=value.name)
    if value.type is not None:
        ir.serde.serialize_type_into(info.type, value.type)
        if shape and value.shape is not None:
            ir.serde.serialize_shape_into(info.type, value.shape)
    return info
