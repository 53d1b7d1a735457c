"""finn-plus's own passes, in the order of its build steps. Its builder does not import without Vivado."""

import importlib

import numpy as np
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.change_3d_tensors_to_4d import Change3DTo4DTensors
from qonnx.transformation.general import GiveUniqueNodeNames
from qonnx.transformation.infer_data_layouts import InferDataLayouts
from qonnx.transformation.infer_datatypes import InferDataTypes
from qonnx.transformation.infer_shapes import InferShapes
from qonnx.util.basic import calculate_matvec_accumulator_range
from qonnx.util.cleanup import cleanup_model

_TO_HARDWARE = (
    "binary_matrix_vector_activation.InferBinaryMatrixVectorActivation",
    "quantized_matrix_vector_activation.InferQuantizedMatrixVectorActivation",
    "vector_vector_activation.InferVectorVectorActivation",
    "label_select.InferLabelSelectLayer",
    "thresholding.InferThresholdingLayer",
    "fm_padding.InferFMPadding",
    "pool.InferPool",
    "conv_inp_gen.InferConvInpGen",
    "concat.InferConcatLayer",
    "split.InferSplitLayer",
    "elementwise_binary_operation.InferElementwiseBinaryOperation",
    "upsample.InferUpsample",
    "duplicate_streams.InferDuplicateStreamsLayer",
)


def _pass(path):
    module, _, name = f"finn.transformation.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)()


def _apply(model, *passes):
    for one in passes:
        model = model.transform(one)
    return model


def to_finn(proto):
    """From an export to the graph that FINN's streamlining starts at."""
    model = cleanup_model(ModelWrapper(proto, make_deepcopy=True))
    convert = _pass("qonnx.convert_qonnx_to_finn.ConvertQONNXtoFINN")
    has_sequences = any(len(model.get_tensor_shape(node.input[0])) == 3 for node in model.get_nodes_by_op_type("Conv"))
    model = _apply(model, convert, *[Change3DTo4DTensors()] * has_sequences)
    return _apply(model, InferShapes(), GiveUniqueNodeNames(), InferDataTypes(), InferDataLayouts())


def streamline_plus(model):
    return _apply(model, _pass("streamline.streamline_plus.StreamlinePlus"), InferDataTypes())


def to_hardware(proto):
    importlib.import_module("finn.custom_op.fpgadataflow.rtl")  # registers layers that the passes look up
    passes = [_pass(f"fpgadataflow.convert_to_hw.{name}") for name in _TO_HARDWARE]
    flattens = _pass("move_reshape.RemoveCNVtoFCFlatten")
    model = _apply(ModelWrapper(proto, make_deepcopy=True), *passes, flattens, GiveUniqueNodeNames())
    tidied = _apply(model, InferDataLayouts(), InferDataTypes(), InferShapes())
    return tidied.transform(_pass("fpgadataflow.convert_to_hw.reshape.InferReshape"))


def execute(model, feeds):
    return importlib.import_module("finn.core.onnx_exec").execute_onnx(model, feeds)


def accumulator_bits(model):
    """For each product with constant weights, by FINN's rule: its weights against the ends of its input's type.

    None for a product whose input or weights are floats.
    """
    widths = []
    for node in model.graph.node:
        if node.op_type in ("Conv", "MatMul") and (weights := model.get_initializer(node.input[1])) is not None:
            datatype, is_whole = model.get_tensor_datatype(node.input[0]), (weights == np.rint(weights)).all()
            matrix = weights.reshape(len(weights), -1).T if node.op_type == "Conv" else weights
            low, high = calculate_matvec_accumulator_range(np.float64(matrix), datatype)
            bits = int(high).bit_length() if low >= 0 else int(max(-low - 1, high)).bit_length() + 1
            widths.append(bits if datatype.is_integer() and is_whole else None)
    return widths
