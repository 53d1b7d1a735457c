"""Add the native ops to onnxruntime, through onnxruntime-extensions."""

import ctypes
import functools
import importlib.machinery
import importlib.util
import weakref
from typing import Any

import numpy as np
import onnx
import onnxruntime

from mtop.kernels.base import MtopError
from mtop.kernels.jit.cache import compile_function
from mtop.kernels.process import lock_delaying_fork
from mtop.native import abi, entry_points, nodes
from mtop.ops.table import NATIVES

_adding = lock_delaying_fork()
_registered: "weakref.WeakSet[Any]" = weakref.WeakSet()


def register(session_options: Any) -> None:
    """Make sessions with these options run what `mtop.prepare` returns, and run it as written.

    That turns off onnxruntime's graph optimiser and weight packing, which change float results. To have them
    anyway, set them afterwards. onnxruntime-extensions' own ops become available too.

    Args:
        session_options: An `onnxruntime.SessionOptions`, which is changed in place. A second call does nothing.

    Raises:
        MtopError: If it is anything else.
    """
    if not isinstance(session_options, onnxruntime.SessionOptions):
        raise MtopError(f"expected onnxruntime.SessionOptions, not {type(session_options).__name__}")
    if session_options not in _registered:  # a second time would fail at load
        add_ops(session_options, pack_weights=False)
        _registered.add(session_options)


def add_ops(session_options: Any, pack_weights: bool) -> None:
    with _adding:
        library = _library_with_ops()
    nodes.release_destroyed()
    session_options.register_custom_ops_library(library)
    session_options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session_options.add_session_config_entry("session.disable_prepacking", str(int(not pack_weights)))


def _library_path() -> str:
    """What `get_library_path()` gives, without importing the package, which would import torch."""
    package = importlib.util.find_spec("onnxruntime_extensions")
    folders = package.submodule_search_locations if package else None
    library = importlib.machinery.PathFinder.find_spec("_extensions_pydll", folders or [])
    if library is None or library.origin is None:
        raise MtopError("onnxruntime-extensions is not installed")
    return library.origin


@functools.cache
def _library_with_ops() -> str:
    def giving(value: int) -> int:
        return compile_function(entry_points.constant, value)

    functions = {
        "GetName": compile_function(entry_points.op_name),
        "GetExecutionProviderType": giving(0),  # the CPU
        # One variadic input of any types: the planners check their number and types.
        "GetInputType": giving(abi.UNDEFINED_TYPE),
        "GetInputTypeCount": giving(1),
        "GetInputCharacteristic": giving(abi.VARIADIC),
        "GetInputMemoryType": giving(abi.DEFAULT_MEMORY),
        "GetVariadicInputMinArity": giving(1),
        "GetVariadicInputHomogeneity": giving(0),
        "GetOutputType": compile_function(entry_points.op_result),
        "GetOutputTypeCount": giving(1),
        "GetOutputCharacteristic": giving(0),  # required
        "GetVariadicOutputMinArity": giving(1),
        "GetVariadicOutputHomogeneity": giving(1),
        "CreateKernelV2": compile_function(entry_points.create),
        "KernelComputeV2": compile_function(entry_points.compute),
        "KernelDestroy": compile_function(entry_points.destroy),
    }
    path = _library_path()
    library = ctypes.CDLL(path)
    for native in NATIVES:
        for result in map(np.dtype, native.results):
            name = ctypes.create_string_buffer(native.op_type(result).encode())
            op = nodes.record(
                abi.OP,
                version=abi.API_VERSION,
                name=ctypes.addressof(name),
                result=onnx.helper.np_dtype_to_tensor_dtype(result),
                python=nodes.ANSWER,
                **functions,
            )
            nodes.OPS[op.ctypes.data] = native, result, (op, name)
            library.AddExternalCustomOp(ctypes.c_void_p(op.ctypes.data))
    return path
