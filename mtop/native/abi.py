"""The parts of onnxruntime's C ABI that mtop uses, from `onnxruntime_c_api.h`, and mtop's own records."""

import enum

import numpy as np

API_VERSION = 17
ORT_INVALID_ARGUMENT = 2
UNDEFINED_TYPE, VARIADIC, DEFAULT_MEMORY = 0, 2, 0
MAX_RANK = 64
INTERRUPTED = "Ctrl-C"  # the status message for a KeyboardInterrupt in a callback; it fits one word
ANY = -1  # a length in a shape


class Api(enum.IntEnum):
    """Slots of the `OrtApi` table of functions."""

    CreateStatus = 0
    GetTensorMutableData = 51
    CastTypeInfoToTensorInfo = 55
    GetTensorElementType = 60
    GetDimensionsCount = 61
    GetDimensions = 62
    GetTensorTypeAndShape = 65
    KernelInfoGetAttribute_float = 85
    KernelInfoGetAttribute_int64 = 86
    KernelInfoGetAttribute_string = 87
    KernelContext_GetInput = 90
    KernelContext_GetOutput = 91
    ReleaseStatus = 93
    ReleaseTypeInfo = 98
    ReleaseTensorTypeAndShapeInfo = 99
    KernelInfoGetAttributeArray_int64 = 163
    KernelInfo_GetInputCount = 230
    KernelInfo_GetInputTypeInfo = 234
    KernelInfoGetConstantInput_tensor = 249
    KernelContext_ParallelFor = 274


def _words(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


# `OrtCustomOp` as of API_VERSION. Its 32-bit `version` is padded to a word.
ORT_CUSTOM_OP_FIELDS = (
    "version",
    "CreateKernel",
    "GetName",
    "GetExecutionProviderType",
    "GetInputType",
    "GetInputTypeCount",
    "GetOutputType",
    "GetOutputTypeCount",
    "KernelCompute",
    "KernelDestroy",
    "GetInputCharacteristic",
    "GetOutputCharacteristic",
    "GetInputMemoryType",
    "GetVariadicInputMinArity",
    "GetVariadicInputHomogeneity",
    "GetVariadicOutputMinArity",
    "GetVariadicOutputHomogeneity",
    "CreateKernelV2",
    "KernelComputeV2",
    "InferOutputShapeFn",
    "GetStartVersion",
    "GetEndVersion",
)
# An op: onnxruntime's struct, spare words for fields of later versions, then what our entry points read.
OP = np.dtype([*_words(*ORT_CUSTOM_OP_FIELDS), ("later", np.int64, 16), *_words("name", "result", "python")])

# The element type and shape of a tensor.
FORM = np.dtype([*_words("dtype", "rank"), ("dims", np.int64, MAX_RANK)])

# One node of one session. `plans` heads a list; `destroyed` tells Python that it may free the node.
NODE = np.dtype(_words("api", "python", "inputs", "plans", "destroyed", "malloc", "free", "task", "failed"))

# A `definition.Plan`. `x`, `second` and `y` are addresses of forms.
PLAN = np.dtype(
    _words(
        "next",
        "x",
        "second",
        "y",
        "axis",
        "kernel",
        "params",
        "table",
        "prepare",
        "table_bytes",
        "grain",
        "share",
        "most_parts",
    )
)

# One call of a kernel, shared by the threads that do its parts.
JOB = np.dtype(_words("kernel", "params", "table", "x", "y", "inner", "size", "share", "failed"))

# A call into Python: to create a node for `op` and `info`, or to plan for the forms `x` and `second`.
REQUEST = np.dtype(_words("api", "op", "info", "node", "x", "second", "status", "done"))
