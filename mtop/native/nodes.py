"""The Python side of a native node: it checks shapes and writes plans. A planned run never comes here."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from mtop.graph.values import Dims
from mtop.kernels.base import Array, DType, MtopError, about
from mtop.kernels.jit.cache import compile_function, immortal
from mtop.kernels.process import lock_renewed_by_fork
from mtop.native import entry_points
from mtop.native.abi import ANY, FORM, MAX_RANK, NODE, ORT_INVALID_ARGUMENT, PLAN, REQUEST, Api
from mtop.native.kernel_info import KernelInfo, call, dtype_for, view
from mtop.ops.definition import Native, Tensor

_TASK_WORTHY_NS = 5_000  # a share of work that repays handing it to onnxruntime's pool

# By address. Immortal, because a daemon thread may still be running a session at shutdown.
OPS: dict[int, tuple[Native, DType, Any]] = immortal({})
_nodes: dict[int, "_Node"] = immortal({})


def record(layout: DType, **fields: Any) -> Array:
    result = np.zeros(1, layout)
    for name, value in fields.items():
        result[name] = value
    return result


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _form(dtype: DType, shape: Dims) -> Array:
    form = record(FORM, dtype=onnx.helper.np_dtype_to_tensor_dtype(dtype), rank=len(shape))
    form["dims"][0, : len(shape)] = [ANY if n is None else n for n in shape]
    return form


class _Node:
    def __init__(self, native: Native, result: DType, api: int, info: KernelInfo) -> None:
        self._label = info.attribute("label", str) or native.name
        with about(self._label):
            self._inputs = info.inputs()
            if len(self._inputs) != native.inputs:
                raise MtopError(f"it takes {native.inputs} inputs, not {len(self._inputs)}")
            self._planner = native.planner(info.attributes(native.attributes), result)
        failure = ctypes.create_string_buffer(f"{self._label}: ran out of memory, or met a NaN code".encode())
        self._kept: list[object] = [failure]
        self.record = record(
            NODE,
            api=api,
            python=ANSWER,
            inputs=native.inputs,
            malloc=function_address(ctypes.pythonapi.PyMem_RawMalloc),  # these two need no GIL
            free=function_address(ctypes.pythonapi.PyMem_RawFree),
            task=compile_function(entry_points.task),
            failed=ctypes.addressof(failure),
        )
        with contextlib.suppress(MtopError):  # the rank may only seem to be 0; a real fault recurs at run time
            self._add_plan(self._inputs)

    def plan_for(self, forms: Sequence[int]) -> None:
        with about(self._label):
            inputs = []
            for known, address in zip(self._inputs, forms, strict=False):
                form = view(address, FORM)[0]
                if form["rank"] > MAX_RANK:
                    raise MtopError(f"a tensor has more than {MAX_RANK} dimensions")
                found = Tensor(dtype_for(int(form["dtype"])), tuple(form["dims"][: form["rank"]].tolist()))
                inputs.append(known if known[:2] == found[:2] else found)
            self._add_plan([*inputs, *self._inputs[len(forms) :]])

    def _add_plan(self, inputs: Sequence[Tensor]) -> None:
        plan = self._planner(inputs) if all(len(tensor.shape) <= MAX_RANK for tensor in inputs) else None
        if plan is None:
            return
        launch, dtype, second = plan.launch, inputs[0].dtype, inputs[:2][-1]
        forms = [_form(dtype, plan.accepts), _form(second.dtype, plan.second or second.shape), _form(dtype, plan.gives)]
        entry = record(
            PLAN,
            **{name: form.ctypes.data for name, form in zip(("x", "second", "y"), forms, strict=True)},
            axis=plan.axis,
            kernel=launch.kernel.address,
            params=launch.params,
            table=0 if plan.table is None else plan.table.ctypes.data,
            prepare=launch.prepare.address if launch.prepare and plan.table is None else 0,
            table_bytes=launch.table_bytes,
            grain=max(1, launch.grain),
            share=max(1, launch.grain, int(_TASK_WORTHY_NS / launch.cost)),
            most_parts=launch.most_parts,
        )
        self._kept += [plan, forms, entry]
        # Other threads walk the list meanwhile, so the entry is complete before it is linked.
        entry["next"] = self.record["plans"]
        self.record["plans"] = entry.ctypes.data


def release_destroyed() -> None:
    """Free the tables of nodes whose sessions are gone."""
    for address, node in list(_nodes.items()):
        if node.record["destroyed"][0]:
            _nodes.pop(address, None)


_planning = lock_renewed_by_fork()


def _answer(address: int) -> None:
    request = view(address, REQUEST)[0]
    api = int(request["api"])
    try:
        if request["node"]:
            with _planning:
                _nodes[int(request["node"])].plan_for([int(request["x"]), int(request["second"])])
        else:
            native, result, _ = OPS[int(request["op"])]
            node = _Node(native, result, api, KernelInfo(api, int(request["info"])))
            _nodes[node.record.ctypes.data] = node
            request["node"] = node.record.ctypes.data
        request["done"] = 1
    except KeyboardInterrupt:
        pass  # the entry point reports a request that is left unanswered
    except Exception as error:  # it cannot cross into C
        message = str(error) if isinstance(error, MtopError) else repr(error)
        request["status"] = call(api, Api.CreateStatus, ORT_INVALID_ARGUMENT, message.encode(errors="replace"))


ANSWER = function_address(immortal(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_answer)))
