"""The demo's residual network, and what later steps and mistakes make of it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

INPUT_SHAPE = (3, 10, 10)
_FINN = "finn.custom_op.fpgadataflow"
_TEXT = """
<ir_version: 8, opset_import: ["" : 13, "qonnx.custom_op.general" : 1]>
demo (float[1,3,10,10] x) => (float[1,5] scores)
<float pixel = {0.03125}, float unit = {0.0625}, float step = {0.25}, float zero = {0}, float four = {4},
 float eight = {8}>
{
  Quant_0_out = Quant <signed = 1, narrow = 0> (x, pixel, zero, eight)

  stem_weights = Quant <signed = 1, narrow = 1> (stem_floats, unit, zero, four)
  stem_sums = Conv (Quant_0_out, stem_weights)
  stem_normal = BatchNormalization (stem_sums, stem_gain, stem_shift, stem_mean, stem_variance)
  stem_positive = Relu (stem_normal)
  stem = Quant <signed = 0, narrow = 0> (stem_positive, step, zero, four)

  branch_weights = Quant <signed = 1, narrow = 1> (branch_floats, unit, zero, four)
  branch_sums = Conv <pads = [1, 1, 1, 1]> (stem, branch_weights)
  branch_normal = BatchNormalization (branch_sums, branch_gain, branch_shift, branch_mean, branch_variance)
  branch = Quant <signed = 1, narrow = 0> (branch_normal, step, zero, four)

  joined = Add (stem, branch)
  positive = Relu (joined)
  block = Quant <signed = 0, narrow = 0> (positive, step, zero, four)

  pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (block)
  flat = Flatten (pooled)
  last_weights = Quant <signed = 1, narrow = 1> (last_floats, unit, zero, four)
  scores = MatMul (flat, last_weights)
}
""".replace("= Quant", "= qonnx.custom_op.general.Quant").replace("<signed", '<rounding_mode = "ROUND", signed')


def export() -> onnx.ModelProto:
    """A residual network with random 4-bit weights, spelled as Brevitas would export it."""
    model, rng = onnx.parser.parse_model(_TEXT), np.random.default_rng(0)
    last = rng.normal(0, 0.15, (8, 16, 5))
    weights = {"last_floats": (last - last.mean(axis=1, keepdims=True)).reshape(128, 5)}  # so that no class dominates
    for layer, channels in (("stem", 3), ("branch", 8)):
        weights |= {
            f"{layer}_floats": rng.normal(0, 0.15, (8, channels, 3, 3)),
            f"{layer}_gain": rng.uniform(0.7, 1.3, 8) * [1, 1, -1, 1, 1, 1, -1, 1],
            f"{layer}_shift": rng.normal(0.3, 0.2, 8),
            f"{layer}_mean": rng.normal(0, 0.3, 8),
            f"{layer}_variance": rng.uniform(2, 4, 8),
        }
    model.graph.initializer.extend(numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items())
    return model


def with_moved_threshold(streamlined: onnx.ModelProto, channel: int, step: int) -> onnx.ModelProto:
    """One threshold of the residual branch is too high by 1, as after a pass that rounds the wrong way."""
    model = onnx.ModelProto.FromString(streamlined.SerializeToString())
    _, _, branch, _ = (node for node in model.graph.node if node.op_type == "MultiThreshold")
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == branch.input[1])
    table = numpy_helper.to_array(tensor).copy()
    table[channel, step] += 1
    tensor.CopyFrom(numpy_helper.from_array(table, tensor.name))
    return model


def with_hardware_products(lowered: onnx.ModelProto) -> onnx.ModelProto:
    """Each MatMul becomes FINN's MVAU, whose declared types are its tensors' labels."""
    model = onnx.ModelProto.FromString(lowered.SerializeToString())
    labels = {
        annotation.tensor_name: entry.value
        for annotation in model.graph.quantization_annotation
        for entry in annotation.quant_parameter_tensor_names
        if entry.key == "finn_datatype"
    }
    for k, node in enumerate(node for node in model.graph.node if node.op_type == "MatMul"):
        inputs, weights, sums = (labels[name] for name in (*node.input, *node.output))
        types = {"inputDataType": inputs, "weightDataType": weights, "accDataType": sums, "outputDataType": sums}
        node.op_type, node.domain, node.name = "MVAU", _FINN, f"MVAU_{k}"
        node.attribute.extend(helper.make_attribute(*item) for item in {**types, "noActivation": 1}.items())
    model.opset_import.append(helper.make_opsetid(_FINN, 1))
    return model
