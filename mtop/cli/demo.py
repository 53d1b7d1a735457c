"""`mtop demo`."""

import click
import numpy as np
import onnx

from mtop.transforms.pipeline import transform
from mtop.verification.api import verify

_NETWORK = """
<ir_version: 8, opset_import: ["" : 13, "qonnx.custom_op.general" : 1]>
demo (float[1,3,12,12] image) => (float[1,10] scores)
<float pixel = {0.03}, float weight = {0.05}, float step = {0.2}, float zero = {0}, float four = {4}, float eight = {8}>
{
  x = qonnx.custom_op.general.Quant <signed = 1, narrow = 0> (image, pixel, zero, eight)
  w1 = qonnx.custom_op.general.Quant <signed = 1, narrow = 1> (filters, weight, zero, four)
  sums = Conv (x, w1)
  normal = BatchNormalization (sums, gamma, beta, mean, variance)
  positive = Relu (normal)
  levels = qonnx.custom_op.general.Quant <signed = 0, narrow = 0> (positive, step, zero, four)
  pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (levels)
  flat = Flatten (pooled)
  w2 = qonnx.custom_op.general.Quant <signed = 1, narrow = 1> (matrix, weight, zero, four)
  scores = MatMul (flat, w2)
}
"""


def _network() -> onnx.ModelProto:
    model, rng = onnx.parser.parse_model(_NETWORK), np.random.default_rng(0)
    weights = {
        "filters": rng.normal(0, 0.15, (8, 3, 3, 3)),
        "gamma": rng.uniform(0.7, 1.3, 8) * [1, 1, -1, 1, 1, 1, -1, 1],
        "beta": rng.normal(0.3, 0.2, 8),
        "mean": rng.normal(0, 0.3, 8),
        "variance": rng.uniform(2, 4, 8),
        "matrix": rng.normal(0, 0.15, (200, 10)),
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()
    )
    return model


def _with_moved_threshold(correct: onnx.ModelProto, channel: int, step: int) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(correct)
    node = [node for node in model.graph.node if node.op_type == "MultiThreshold"][-1]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
    table = onnx.numpy_helper.to_array(tensor).copy()
    table[channel, step] += 0.1 * (table[channel, step + 1] - table[channel, step])
    tensor.CopyFrom(onnx.numpy_helper.from_array(table, tensor.name))
    return model


def demo() -> int:
    def show(title: str, model: onnx.ModelProto) -> None:
        click.echo(f"{title:<13}{' '.join(node.op_type for node in model.graph.node)}")

    original = _network()
    show("original", original)
    thresholded = transform(original)
    show("transformed", thresholded)
    click.echo("\nThe transformed network against the original:\n")
    right = verify(original, thresholded)
    click.echo(f"{right}\n\nThe same, with threshold 9 of channel 5 moved by a tenth of a step:\n")
    wrong = verify(original, _with_moved_threshold(thresholded, channel=5, step=9))
    click.echo(str(wrong))
    found = wrong.verdict == "different" and wrong.first is not None and wrong.first.channel == 5
    return 0 if right.verdict == "identical" and found else 1
