"""Two ways to run many samples in one call of a graph that was made for one."""

import numpy as np
import onnx
from onnx import helper

from mtop.graph.edit import gather_proto, identity_proto, reshape_proto
from mtop.graph.part import Part
from mtop.graph.values import dims
from mtop.ops.kinds import only_reshapes

_BATCH = "mtop samples"


def widen(part: Part, model: onnx.ModelProto) -> None:
    """Free the first axis of the model of a part that keeps samples apart."""
    graph, weights = model.graph, {tensor.name for tensor in model.graph.initializer}
    for info in (*graph.input, *graph.value_info, *graph.output):
        if info.name not in weights and info.type.tensor_type.shape.dim:
            info.type.tensor_type.shape.dim[0].dim_param = _BATCH
    for node, proto in zip(part.nodes, graph.node, strict=False):
        if only_reshapes(node):
            # 0 keeps the number of samples, where -1 would make up for a wrong length by mixing them.
            name, shape = f"{proto.name} (shape)", [0, *(dims(node.outputs[0]) or ())[1:]]
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(shape, np.int64), name))
            proto.CopyFrom(reshape_proto(proto.input[0], name, proto.output[0], proto.name))


def loop(model: onnx.ModelProto) -> None:
    """Put the graph inside a Loop: the same bits as one call for each sample, without Python in between.

    Inputs and outputs gain a leading axis, whose length is a new first input and last output.
    """
    body, graph = onnx.GraphProto(), model.graph
    body.CopyFrom(graph)
    graph.Clear()
    listed = {info.name for info in body.input}
    unpacked = {tensor.name for tensor in body.initializer} & listed
    index, going, carried, count = (f"{_BATCH} ({role})" for role in ("index", "going", "carried", "count"))
    graph.name = body.name
    graph.input.append(helper.make_tensor_value_info(count, onnx.TensorProto.INT64, []))
    for info in body.input:
        if info.name in unpacked:
            graph.input.append(info)
        else:
            graph.input.append(_stacked(info))
            body.node.insert(0, gather_proto(graph.input[-1].name, index, info.name))
            body.value_info.append(info)
    for k in reversed(range(len(body.initializer))):
        if body.initializer[k].name in unpacked or body.initializer[k].external_data:  # neither works in a body
            graph.initializer.append(body.initializer.pop(k))
    graph.output.extend(map(_stacked, body.output))
    del body.input[:]
    # Before opset 11 a Loop must carry a value, so it carries its own length.
    whole, flag = onnx.TensorProto.INT64, onnx.TensorProto.BOOL
    body.input.append(helper.make_tensor_value_info(index, whole, []))
    for k, (name, kind) in enumerate(((going, flag), (carried, whole))):
        body.input.append(helper.make_tensor_value_info(name, kind, []))
        body.node.append(identity_proto(name, f"{name} on"))
        body.output.insert(k, helper.make_tensor_value_info(f"{name} on", kind, []))
    results = [f"{carried} out", *(info.name for info in graph.output)]
    graph.output.append(helper.make_tensor_value_info(results[0], whole, []))
    graph.node.append(helper.make_node("Loop", [count, "", count], results, body=body))


def _stacked(info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    stacked = onnx.ValueInfoProto(name=f"{info.name} (stacked)")
    if info.type.tensor_type.elem_type:
        stacked.type.tensor_type.elem_type = info.type.tensor_type.elem_type
    return stacked
