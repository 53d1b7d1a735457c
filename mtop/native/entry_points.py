"""The C functions that onnxruntime calls. This is the unsafe corner: keep it small.

They know no op. Python checks each node's dtypes and shapes and leaves a plan for them, and a kernel runs only
on tensors that match a plan. Nothing here may raise, and each returns an `OrtStatus*` where 0 is success.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mtop.kernels.jit.launch import TABLE_ALIGNMENT
from mtop.kernels.jit.pointers import call, helper, pointer, record_at, stack
from mtop.native.abi import ANY, FORM, INTERRUPTED, JOB, MAX_RANK, NODE, OP, ORT_INVALID_ARGUMENT, PLAN, REQUEST, Api

_op, _form, _node, _plan, _job, _request = map(record_at, (OP, FORM, NODE, PLAN, JOB, REQUEST))
_word_space, _form_space, _job_space, _request_space = map(stack, (8, FORM.itemsize, JOB.itemsize, REQUEST.itemsize))
_INTERRUPTED = int.from_bytes(INTERRUPTED.encode(), "little")


def constant(value: int) -> Callable[..., int]:
    return lambda op: value


def op_name() -> Callable[..., int]:
    return lambda op: _op(op).name


def op_result() -> Callable[..., int]:
    return lambda op, index: _op(op).result


@helper
def _api(api: int, slot: Api, arguments: Any) -> Any:
    return call(pointer(api, np.int64)[slot.value], arguments)


@helper
def _fail(api: int, message: int) -> Any:
    return _api(api, Api.CreateStatus, (ORT_INVALID_ARGUMENT, message))


@helper
def _ask_python(python: int, api: int, op: int, info: int, node: int, x: int, second: int) -> Any:
    """Returns a status and the node. Ctrl-C can end the callback before it answers, so it signs off."""
    address = _request_space()
    request = _request(address)
    request.api, request.op, request.info, request.node = api, op, info, node
    request.x, request.second, request.status, request.done = x, second, 0, 0
    call(python, (address,))
    if request.status == 0 and request.done == 0:
        message = _word_space()
        pointer(message, np.int64)[0] = _INTERRUPTED
        return _fail(api, message), 0
    return request.status, request.node


def create() -> Callable[..., int]:
    def create_kernel(op: int, api: int, info: int, result: int) -> Any:
        status, node = _ask_python(_op(op).python, api, op, info, 0, 0, 0)
        pointer(result, np.int64)[0] = node
        return status

    return create_kernel


def destroy() -> Callable[..., int]:
    def destroy_kernel(node: int) -> int:
        if node:
            _node(node).destroyed = 1  # not Python: the interpreter may be shutting down
        return 0

    return destroy_kernel


@helper
def _read_input(api: int, context: int, index: int, address: int) -> Any:
    """Fill in the form at `address`. Returns a status and the data's address."""
    out, form = _word_space(), _form(address)
    word = pointer(out, np.int64)
    form.dtype, form.rank, word[0] = 0, 0, 0
    status = _api(api, Api.KernelContext_GetInput, (context, index, out))
    value = word[0]
    if status or not value:
        return status, 0
    status = _api(api, Api.GetTensorTypeAndShape, (value, out))
    if status:
        return status, 0
    info = word[0]
    _api(api, Api.GetTensorElementType, (info, address))
    _api(api, Api.GetDimensionsCount, (info, address + 8))
    _api(api, Api.GetDimensions, (info, address + 16, min(form.rank, MAX_RANK)))
    _api(api, Api.ReleaseTensorTypeAndShapeInfo, (info,))
    return _api(api, Api.GetTensorMutableData, (value, out)), word[0]


@helper
def _matches(found: Any, wanted: Any, x: Any) -> bool:
    """A length that the plan leaves open must be x's."""
    if found.dtype != wanted.dtype or found.rank != wanted.rank:
        return False
    same = True
    for k in range(wanted.rank):
        same &= found.dims[k] == (x.dims[k] if wanted.dims[k] == ANY else wanted.dims[k])
    return same


@helper
def _find_plan(node: Any, x: int, second: int) -> Any:
    address = node.plans
    while address:
        plan, first = _plan(address), _form(x)
        if _matches(first, _form(plan.x), first) and (
            node.inputs == 1 or _matches(_form(second), _form(plan.second), first)
        ):
            break
        address = plan.next
    return address


def task() -> Callable[..., int]:
    def run_part(address: int, part: int) -> int:
        job = _job(address)
        begin, end = part * job.share, min((part + 1) * job.share, job.size)
        if call(job.kernel, (job.params, job.table, job.x, job.y, job.inner, begin, end)):
            job.failed = 1
        return 0

    return run_part


@helper
def _run(node: Any, plan: Any, context: int, address: int, second: int) -> Any:
    job, scratch, status = _job(address), 0, 0
    job.kernel, job.params, job.table, job.failed = plan.kernel, plan.params, plan.table or second, 0
    if plan.prepare:
        scratch = call(node.malloc, (plan.table_bytes + TABLE_ALIGNMENT,))
        if not scratch:
            return _fail(node.api, node.failed)
        job.table = scratch + -scratch % TABLE_ALIGNMENT
        call(plan.prepare, (plan.params, 0, second, job.table, 0, 0, 0))
    tasks = min(job.size // plan.share, plan.most_parts)
    if tasks < 2:
        job.share = job.size
        call(node.task, (address, 0))
    else:
        job.share = -(-job.size // (tasks * plan.grain)) * plan.grain
        tasks = -(-job.size // job.share)
        status = _api(node.api, Api.KernelContext_ParallelFor, (context, node.task, tasks, 0, address))
    if scratch:
        call(node.free, (scratch,))
    return _fail(node.api, node.failed) if job.failed and not status else status


def compute() -> Callable[..., int]:
    def compute_kernel(address: int, context: int) -> Any:
        node, x, second, y = _node(address), _form_space(), _form_space(), _form_space()
        status, x_data = _read_input(node.api, context, 0, x)
        second_data = 0
        if node.inputs > 1 and not status:
            status, second_data = _read_input(node.api, context, 1, second)
        if status:
            return status
        found = _find_plan(node, x, second)
        if not found:  # an error, or shapes that could not be known at load
            status, _ = _ask_python(node.python, node.api, 0, 0, address, x, second)
            found = _find_plan(node, x, second)
            if status or not found:
                return status or _fail(node.api, node.failed)
        plan, work, out = _plan(found), _job_space(), _word_space()
        job, lengths, wanted = _job(work), _form(y).dims, _form(plan.y)
        job.x, job.size, job.inner = x_data, 1, 1
        for k in range(wanted.rank):
            lengths[k] = _form(x).dims[k] if wanted.dims[k] == ANY else wanted.dims[k]
            job.size *= lengths[k]
            job.inner *= lengths[k] if k > plan.axis else 1
        status = _api(node.api, Api.KernelContext_GetOutput, (context, 0, y + 16, wanted.rank, out))
        value = pointer(out, np.int64)[0]
        if status or not value or job.size == 0:
            return status
        status = _api(node.api, Api.GetTensorMutableData, (value, out))
        job.y = pointer(out, np.int64)[0]
        return status or _run(node, plan, context, work, second_data)

    return compute_kernel
