"""Large tensors are held once, as arrays. A protobuf copies its data at every read, and frees none until it dies."""

import contextlib
import math
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from mtop.graph.values import NUMBER_DTYPES, name_of
from mtop.kernels.base import Array

SMALLEST_WEIGHT = 1 << 16  # elements
_CACHE_LINE = 64


def is_weight(tensor: ir.TensorProtocol) -> bool:
    return tensor.size >= SMALLEST_WEIGHT and tensor.dtype in NUMBER_DTYPES


def take_weights(graph: onnx.GraphProto) -> dict[str, Array]:
    """Empty a graph's large tensors, and return their data by name."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {n.output[0]: a.t for n in graph.node if n.op_type == "Constant" and n.output for a in n.attribute}
    weights = {}
    for name, tensor in tensors.items():
        if math.prod(tensor.dims) < SMALLEST_WEIGHT:
            continue
        with contextlib.suppress(ValueError, TypeError, AssertionError):  # damage is reported where the data is needed
            if is_weight(wrapped := ir.serde.TensorProtoTensor(tensor)):
                weights[name] = wrapped.numpy()
                for field in ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data"):
                    tensor.ClearField(field)
    return weights


def align_weights(weights: dict[str, Array]) -> None:
    """Products read rows that straddle cache lines up to a third more slowly."""
    for name, data in weights.items():
        space = np.empty(data.nbytes + _CACHE_LINE, np.uint8)
        aligned = np.ndarray(data.shape, data.dtype, space.data, -space.ctypes.data % _CACHE_LINE)
        aligned[...] = data
        aligned.flags.writeable = False
        weights[name] = aligned


def put_weights(graph: ir.Graph, weights: Mapping[str, Array]) -> None:
    """Undo `take_weights`, in the graph that was made of that proto."""
    for name in weights.keys() & graph.initializers.keys():
        graph.initializers[name].const_value = ir.Tensor(weights[name], name=name)
    for node in graph if weights else ():
        if node.outputs and (made := name_of(node.outputs[0])) in weights:
            node.attributes.add(ir.AttrTensor("value", ir.Tensor(weights[made])))
