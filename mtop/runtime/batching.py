"""Two ways to run many samples in one call of a graph that was made for one."""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from mtop.graph.part import Part
from mtop.graph.values import attribute, dims, operand, permutation, rank, standard_op
from mtop.ops.definition import NATIVE_DOMAIN
from mtop.ops.multithreshold import ThresholdNode
from mtop.ops.quantizers import QuantizerNode
from mtop.ops.ranges import RESHAPES

# Only ops that give each element the same bits wherever it lies in the tensor.
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "Clip", "Cast")
_PER_IMAGE = (
    "Conv",
    "MaxPool",
    "NhwcMaxPool",
    "AveragePool",
    "GlobalAveragePool",
    "BatchNormalization",
    "DepthToSpace",
)
_DEFAULT_AXES = {"Softmax": 1, "TopK": -1, "ArgMax": 0, "Concat": 0}
_BATCH = "mtop samples"


def keeps_samples_apart(part: Part) -> bool:
    """Whether the first axis provably runs from the inputs to the outputs, with nothing crossing it."""
    constants = set(part.constants)
    tensors = [*part.inputs, *part.outputs, *(value for node in part.nodes for value in node.outputs)]
    if any(_sample_size(value) is None or value in constants for value in tensors):
        return False
    return all(_keeps_apart(node, constants) for node in part.nodes)


def _sample_size(value: ir.Value) -> int | None:
    shape = dims(value)
    if not shape or shape[0] not in (1, None) or not all(shape[1:]):
        return None
    return math.prod(n or 0 for n in shape[1:])


def _keeps_apart(node: ir.Node, constants: set[ir.Value]) -> bool:
    op, size = node.op_type, rank(node.outputs[0]) or 1
    inputs = [value for value in node.inputs if value is not None]
    if standard_op(node) in (*_ELEMENTWISE, "Concat"):
        fixed = [dims(value) or () for value in inputs if value in constants]
        if any(rank(value) != size for value in inputs if value not in constants):
            return False
        if op == "Concat":
            return not fixed and attribute(node, "axis") % size != 0
        return all(len(shape) < size or shape[0] == 1 for shape in fixed)
    if standard_op(node) in RESHAPES:  # the new shape may be computed, but is then known
        return _sample_size(inputs[0]) == _sample_size(node.outputs[0]) and inputs[0] not in constants
    if not inputs or inputs[0] in constants or not constants.issuperset(inputs[1:]):
        return False
    if threshold := ThresholdNode.of(node):
        axis = threshold.axis()
        return threshold.table_shape[0] == 1 or (axis is not None and axis.number > 0)
    if quantizer := QuantizerNode.of(node):
        return quantizer.table.ndim <= size
    if op in ("MatMul", "MatMulIntegerToFloat", "Gemm"):
        one_bias_row = op != "Gemm" or all((dims(bias) or ())[:-1] in ((), (1,)) for bias in inputs[2:])
        return size > 1 and rank(inputs[1]) == 2 and not attribute(node, "transA") and one_bias_row
    if op in _DEFAULT_AXES:
        return bool(attribute(node, "axis", _DEFAULT_AXES[op]) % (rank(operand(node, 0)) or 1))
    if op == "Transpose":
        return (permutation(node) or [1])[0] == 0
    windows = node.domain == NATIVE_DOMAIN and op.startswith(("Im2Col", "DepthwiseSum"))
    return windows or (op in _PER_IMAGE and len(node.outputs) == 1 and not attribute(node, "training_mode"))


def widen(part: Part, model: onnx.ModelProto) -> None:
    """Free the first axis of the model of a part that keeps samples apart."""
    graph, weights = model.graph, {tensor.name for tensor in model.graph.initializer}
    for info in (*graph.input, *graph.value_info, *graph.output):
        if info.name not in weights and info.type.tensor_type.shape.dim:
            info.type.tensor_type.shape.dim[0].dim_param = _BATCH
    for node, proto in zip(part.nodes, graph.node, strict=False):
        if standard_op(node) in RESHAPES:
            # 0 keeps the number of samples, where -1 would make up for a wrong length by mixing them.
            name, shape = f"{proto.name} (shape)", [0, *(dims(node.outputs[0]) or ())[1:]]
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(shape, np.int64), name))
            proto.CopyFrom(helper.make_node("Reshape", [proto.input[0], name], proto.output, proto.name))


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
            body.node.insert(0, helper.make_node("Gather", [graph.input[-1].name, index], [info.name]))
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
        body.node.append(helper.make_node("Identity", [name], [f"{name} on"]))
        body.output.insert(k, helper.make_tensor_value_info(f"{name} on", kind, []))
    results = [f"{carried} out", *(info.name for info in graph.output)]
    graph.output.append(helper.make_tensor_value_info(results[0], whole, []))
    graph.node.append(helper.make_node("Loop", [count, "", count], results, body=body))


def _stacked(info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    stacked = onnx.ValueInfoProto(name=f"{info.name} (stacked)")
    if info.type.tensor_type.elem_type:
        stacked.type.tensor_type.elem_type = info.type.tensor_type.elem_type
    return stacked
