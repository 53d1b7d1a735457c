"""Read a node's attributes and inputs from onnxruntime, while it creates the node's kernel."""

import ctypes
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from mtop.graph.values import NUMBER_TYPES
from mtop.kernels.base import Array, DType, MtopError
from mtop.kernels.jit.launch import address_of
from mtop.native.abi import Api
from mtop.ops.definition import Attributes, Tensor, kind_of, with_defaults


@functools.cache
def _function(api: int, slot: Api, arguments: int) -> Any:
    address = ctypes.c_void_p.from_address(api + 8 * slot).value or 0
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * arguments)(address)


def call(api: int, slot: Api, *arguments: Any) -> int:
    """Call a function of the `OrtApi` table. Arguments are integers, bytes, or arrays to fill."""
    function = _function(api, slot, len(arguments))
    return function(*(address_of(a) if isinstance(a, np.ndarray) else a for a in arguments)) or 0


def view(address: int, dtype: DType, count: int = 1) -> Array:
    return np.frombuffer(memoryview((ctypes.c_char * (count * dtype.itemsize)).from_address(address)), dtype)


@functools.cache
def dtype_for(element_type: int) -> DType:
    known = element_type in onnx.helper.get_all_tensor_dtypes()
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type)) if known else None
    if dtype is None or dtype.char not in NUMBER_TYPES or onnx.helper.np_dtype_to_tensor_dtype(dtype) != element_type:
        raise MtopError(f"an input is missing, or has the unsupported element type {element_type}")
    return dtype


class KernelInfo:
    def __init__(self, api: int, info: int) -> None:
        self._api, self._info = api, info

    def _succeeds(self, slot: Api, *arguments: Any) -> bool:
        status = call(self._api, slot, *arguments)
        if status:
            call(self._api, Api.ReleaseStatus, status)
        return not status

    def _word(self, slot: Api, *arguments: Any) -> int:
        """The result that a function writes through its last argument."""
        out = np.zeros(1, np.int64)
        if not self._succeeds(slot, *arguments, out):
            raise MtopError(f"onnxruntime's {slot.name} failed")
        return int(out[0])

    def attribute(self, name: str, kind: type) -> Any:
        """None if it is absent."""
        where = self._info, name.encode()
        if kind in (int, float):
            out = np.zeros(1, np.int64 if kind is int else np.float32)
            slot = Api.KernelInfoGetAttribute_int64 if kind is int else Api.KernelInfoGetAttribute_float
            return out.item() if self._succeeds(slot, *where, out) else None
        slot = Api.KernelInfoGetAttribute_string if kind is str else Api.KernelInfoGetAttributeArray_int64
        size = np.zeros(1, np.int64)
        if not self._succeeds(slot, *where, 0, size):
            return None
        out = np.zeros(size[0], np.uint8 if kind is str else np.int64)
        self._succeeds(slot, *where, out, size)
        return out[:-1].tobytes().decode(errors="replace") if kind is str else tuple(out.tolist())

    def attributes(self, specs: Mapping[str, Any]) -> Attributes:
        found = {name: self.attribute(name, kind_of(spec)) for name, spec in specs.items()}
        return with_defaults(specs, {name: value for name, value in found.items() if value is not None})

    def inputs(self) -> list[Tensor]:
        """What is known at load. onnxruntime reports an unknown rank as rank 0."""
        return [self._input(index) for index in range(self._word(Api.KernelInfo_GetInputCount, self._info))]

    def _input(self, index: int) -> Tensor:
        is_constant = np.zeros(1, np.int32)
        value = self._word(Api.KernelInfoGetConstantInput_tensor, self._info, index, is_constant)
        if is_constant[0]:
            info = self._word(Api.GetTensorTypeAndShape, value)
            try:
                dtype, shape = self._form(info)
            finally:
                call(self._api, Api.ReleaseTensorTypeAndShapeInfo, info)
            size = math.prod(shape)
            data = view(self._word(Api.GetTensorMutableData, value), dtype, size).copy() if size else np.empty(0, dtype)
            return Tensor(dtype, shape, data.reshape(shape))
        info = self._word(Api.KernelInfo_GetInputTypeInfo, self._info, index)
        try:
            dtype, shape = self._form(self._word(Api.CastTypeInfoToTensorInfo, info))
        finally:
            call(self._api, Api.ReleaseTypeInfo, info)
        return Tensor(dtype, tuple(None if n < 0 else n for n in shape))

    def _form(self, info: int) -> tuple[DType, tuple[int, ...]]:
        if not info:
            raise MtopError("an input is not a tensor")
        lengths = np.zeros(self._word(Api.GetDimensionsCount, info), np.int64)
        self._succeeds(Api.GetDimensions, info, lengths, len(lengths))
        return dtype_for(self._word(Api.GetTensorElementType, info)), tuple(lengths.tolist())
