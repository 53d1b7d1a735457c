"""Run one standard op in onnxruntime, for what only it knows: how it rounds, and which shape and pixels it picks."""

import atexit
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper

from mtop.kernels.base import Array, MtopError
from mtop.kernels.process import lock_delaying_fork

_FATAL_ONLY = 4

_asking = lock_delaying_fork()
atexit.register(_asking.acquire)  # a daemon thread must not be in onnxruntime when the interpreter ends


class SingleNode:
    """A node to run many times. None stands for an input that is left out."""

    def __init__(self, op_type: str, attributes: Iterable[ir.Attr], opset: int, outputs: int = 1) -> None:
        node = helper.make_node(op_type, [], [f"y{k}" for k in range(outputs)])
        node.attribute.extend(map(ir.serde.serialize_attribute, attributes))
        self._node, self._opset = node.SerializeToString(), opset

    def run(self, inputs: Sequence[Array | None]) -> list[Array]:
        feeds = {f"x{k}": array for k, array in enumerate(inputs) if array is not None}
        types = tuple(None if array is None else array.dtype.char for array in inputs)
        try:
            with _asking:
                results: list[Array] = _session(self._node, self._opset, types).run(None, feeds)
        except Exception as error:  # onnxruntime's errors share no base class
            raise MtopError(f"onnxruntime: {error}") from None
        return results


def run_node(
    op_type: str, attributes: Iterable[ir.Attr], opset: int, inputs: Sequence[Array | None], outputs: int = 1
) -> list[Array]:
    return SingleNode(op_type, attributes, opset, outputs).run(inputs)


@functools.lru_cache(maxsize=64)
def _session(data: bytes, opset: int, types: tuple[str | None, ...]) -> Any:
    node = onnx.NodeProto.FromString(data)
    node.input.extend(f"x{k}" if char else "" for k, char in enumerate(types))
    stated = {f"x{k}": helper.np_dtype_to_tensor_dtype(np.dtype(char)) for k, char in enumerate(types) if char}
    inputs = [helper.make_tensor_value_info(name, element_type, None) for name, element_type in stated.items()]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, _FATAL_ONLY, False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)
