"""Other engines, and other ways to compute MultiThreshold, on x of shape (outer, channels, inner) and sorted rows."""

import importlib.util

import numba
import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from qonnx.custom_op.general.multithreshold import multithreshold as qonnx_multithreshold


def one_thread_session(model, optimised):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def openvino_runner(model, x):
    """A function that runs a model on one thread, with float32 for whatever is not in 8 bits."""
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": 1, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", settings | {"ENABLE_CPU_PINNING": False}
    )
    request = compiled.create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)


def standard_ops(x, y, table, axis, rank, opset, scale=1.0, bias=0.0):
    """Nodes and initializers that compare along a new last axis and sum over it."""
    spread = table.reshape(len(table), *[1] * (rank - 1 - axis), -1) if len(table) > 1 else table[0]
    constants = {"t": spread, "last": np.int64([-1]), "scale": np.float32(-scale)}
    constants["bias"] = np.float32(bias + scale * table.shape[1])
    weights = [numpy_helper.from_array(np.asarray(data), f"{y}/{name}") for name, data in constants.items()]
    last, stated = ([f"{y}/last"], {}) if opset >= 13 else ([], {"axes": [rank]})
    nodes = [  # by Less, since old opsets have no GreaterOrEqual
        helper.make_node("Unsqueeze", [x, *last], [f"{y}/x"], **stated),
        helper.make_node("Less", [f"{y}/x", f"{y}/t"], [f"{y}/below"]),
        helper.make_node("Cast", [f"{y}/below"], [f"{y}/ones"], to=TensorProto.FLOAT),
        helper.make_node("ReduceSum", [f"{y}/ones", *last], [f"{y}/sum"], keepdims=0, **stated),
        helper.make_node("Mul", [f"{y}/sum", f"{y}/scale"], [f"{y}/scaled"]),
        helper.make_node("Add", [f"{y}/scaled", f"{y}/bias"], [y]),
    ]
    return nodes, weights


def model_of(nodes, weights, shape):
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in "xy")
    graph = helper.make_graph(nodes, "peer", x, y, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def _onnx(x, table):
    session = one_thread_session(model_of(*standard_ops("x", "y", table, 1, x.ndim, 13), x.shape), optimised=True)
    return lambda: session.run(None, {"x": x})[0]


def _numpy(x, table):
    columns = np.ascontiguousarray(table.T).reshape(-1, len(table), *[1] * (x.ndim - 2))

    def run():
        counts = np.zeros(x.shape, np.uint8)
        for column in columns:
            counts += x >= column
        return counts.astype(np.float32)

    return run


@numba.njit
def _plain_loop(x, table, y):
    for n in range(x.shape[0]):
        for c in range(x.shape[1]):
            row = table[c if len(table) > 1 else 0]
            for i in range(x.shape[2]):
                count = 0
                for t in range(len(row)):
                    count += x[n, c, i] >= row[t]
                y[n, c, i] = count
    return y


def _numba(x, table):
    x = x.reshape(*x.shape[:2], -1)
    y = np.empty_like(x)
    return lambda: _plain_loop(x, table, y)


def _searchsorted(x, table):
    import torch

    torch.set_num_threads(1)
    rows, moved = torch.from_numpy(table), torch.from_numpy(x).transpose(0, 1)

    def run():
        counts = torch.searchsorted(rows, moved.reshape(len(rows), -1).contiguous(), right=True, out_int32=True)
        return counts.reshape(moved.shape).transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format)

    return run


def _compiled(x, table):
    import torch

    torch.set_num_threads(1)
    torch.compiler.reset()
    tensors = torch.from_numpy(x), torch.from_numpy(table).reshape(len(table), *[1] * (x.ndim - 2), -1)
    compiled = torch.compile(lambda x, t: (x[..., None] >= t).sum(-1, dtype=torch.float32), dynamic=False)
    return lambda: compiled(*tensors)


PEERS = {
    "qonnx": lambda x, table: lambda: qonnx_multithreshold(x, table),
    "ONNX ops": _onnx,
    "numpy": _numpy,
    "numba loop": _numba,
    **({"searchsorted": _searchsorted, "torch.compile": _compiled} if importlib.util.find_spec("torch") else {}),
}
