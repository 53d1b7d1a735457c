"""Run one standard op in onnxruntime, for what only it knows: how it rounds, and which shape and pixels it picks."""

import atexit
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper

from mtop.kernels.base import Array, MtopError
from mtop.kernels.process import lock_delaying_fork

_FATAL_ONLY = 4

_asking = lock_delaying_fork()
atexit.register(_asking.acquire)  # a daemon thread must not be in onnxruntime when the interpreter ends


def run_node(
    op_type: str, attributes: Iterable[ir.Attr], opset: int, inputs: Sequence[Array | None], outputs: int = 1
) -> list[Array]:
    names = ["" if array is None else f"x{k}" for k, array in enumerate(inputs)]
    node = helper.make_node(op_type, names, [f"y{k}" for k in range(outputs)])
    node.attribute.extend(map(ir.serde.serialize_attribute, attributes))
    feeds = {name: array for name, array in zip(names, inputs, strict=True) if array is not None}
    types = tuple(helper.np_dtype_to_tensor_dtype(array.dtype) for array in feeds.values())
    try:
        with _asking:
            results: list[Array] = _session(node.SerializeToString(), opset, types).run(None, feeds)
    except Exception as error:  # onnxruntime's errors share no base class
        raise MtopError(f"onnxruntime: {error}") from None
    return results


@functools.lru_cache(maxsize=64)
def _session(data: bytes, opset: int, types: tuple[int, ...]) -> Any:
    node = onnx.NodeProto.FromString(data)
    inputs = [helper.make_tensor_value_info(n, t, None) for n, t in zip(filter(None, node.input), types, strict=True)]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, _FATAL_ONLY, False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)
