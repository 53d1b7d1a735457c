"""Small seeded exports of the kinds that FINN's users bring, and references that run them in stock qonnx."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from qonnx.core.datatype import DataType
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx

import mtop
from tests.helpers import QONNX, labels

F = np.float32


class Export:
    """Builds a graph as Brevitas would write it. If `exact`, scales are powers of two, so sums land on ties."""

    def __init__(self, *shape, exact=False, seed=0, opset=14, dtype=F):
        self.rng, self.exact, self.opset, self.nodes, self.weights = np.random.default_rng(seed), exact, opset, [], []
        self.input = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    def op(self, op_type, *inputs, outputs=1, **attributes):
        names = []
        for item in inputs:
            if not isinstance(item, str):
                data = item if isinstance(item, np.ndarray | np.generic) else F(item)
                self.weights.append(numpy_helper.from_array(np.asarray(data), f"c{len(self.weights)}"))
            names.append(item if isinstance(item, str) else self.weights[-1].name)
        name, domain = f"{op_type}_{len(self.nodes)}", QONNX * (not onnx.defs.has(op_type))
        results = [f"{name}_out{k}" for k in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, name, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def scale(self, near, *shape):
        drawn = near * self.rng.uniform(0.8, 1.25, shape)
        return F(2 ** np.rint(np.log2(drawn)) if self.exact else drawn)

    def quant(self, x, bits=4, signed=True, scale=None, zero=0, narrow=0):
        if bits == 1 and signed:
            return self.op("BipolarQuant", x, self.scale(1) if scale is None else scale)
        scale = self.scale((4 if signed else 2.5) / 2**bits) if scale is None else scale
        return self.op("Quant", x, scale, zero, bits, signed=int(signed), narrow=narrow, rounding_mode="ROUND")

    def weight(self, shape, bits, fan_in, axis=0):
        """With a scale for each index of an axis, such that sums have a spread of about 1."""
        spread, each = 1.3 / np.sqrt(fan_in), [n if k == axis else 1 for k, n in enumerate(shape)]
        scale = self.scale(spread * (1 if bits == 1 else 4 / 2**bits), *each)
        return self.quant(F(self.rng.normal(0, spread, shape)), bits, scale=scale, narrow=1)

    def conv(self, x, inputs, outputs, kernel, bits=4, group=1, op_type="Conv", **geometry):
        shape = (outputs, inputs // group) if op_type == "Conv" else (inputs, outputs // group)
        weights = self.weight((*shape, *kernel), bits, inputs // group * np.prod(kernel), int(op_type != "Conv"))
        return self.op(op_type, x, weights, group=group, kernel_shape=kernel, **geometry)

    def dense(self, x, inputs, outputs, bits=4):
        return self.op("MatMul", x, self.weight((inputs, outputs), bits, inputs, axis=1))

    def norm(self, x, channels, rank=4):
        """Every third gain is negative."""
        gain = self.scale(1, channels) * F(np.where(np.arange(channels) % 3 == 1, -1, 1))
        bias = F(self.rng.integers(-8, 9, channels) / 16 if self.exact else self.rng.normal(0, 0.3, channels))
        if self.exact:
            each = (-1, *[1] * (rank - 2))
            return self.op("Add", self.op("Mul", x, gain.reshape(each)), bias.reshape(each))
        return self.op("BatchNormalization", x, gain, bias, np.zeros(channels, F), np.ones(channels, F))

    def relu(self, x, bits=4, scale=None):
        return self.quant(self.op("Relu", x), bits, signed=False, scale=scale)

    def block(self, x, inputs, outputs, kernel=(3, 3), scale=None, **geometry):
        """A padded convolution, a normalization and an unsigned quantizer."""
        geometry.setdefault("pads", [k // 2 for k in kernel] * 2)
        sums = self.conv(x, inputs, outputs, kernel, **geometry)
        return self.relu(self.norm(sums, outputs, len(kernel) + 2), scale=scale)

    def head(self, x, inputs, bits=4):
        return self.op("Add", self.dense(self.op("Flatten", x), inputs, 5, bits), F(self.rng.normal(0, 1, 5)))

    def model(self, *outputs):
        ends = [onnx.ValueInfoProto(name=name) for name in outputs]
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(QONNX, 1)]
        graph = helper.make_graph(self.nodes, "g", [self.input], ends, self.weights)
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def perceptron(weight_bits, bits, **options):
    net = Export(1, 1, 4, 5, **options)
    x = net.quant(net.op("Sub", net.op("Mul", net.op("Flatten", "x"), 2), 0.25), bits)
    for inputs in (20, 12):
        x = net.quant(net.norm(net.dense(x, inputs, 12, weight_bits), 12, rank=2), bits)
    return net.model(net.head(x, 12, weight_bits))


def unpadded_convolutions(weight_bits, bits, **options):
    net = Export(1, 3, 10, 10, **options)
    x = net.quant(net.norm(net.conv(net.quant("x", 8), 3, 4, (3, 3), weight_bits), 4), bits)
    x = net.quant(net.norm(net.conv(x, 4, 6, (3, 3), weight_bits), 6), bits)
    return net.model(net.head(net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), 54, weight_bits))


def padded_signs(**options):
    net = Export(1, 2, 5, 5, **options)
    x = net.quant("x", 1)
    for inputs in (2, 4):
        x = net.quant(net.norm(net.conv(x, inputs, 4, (3, 3), 1, pads=[1] * 4), 4), 1)
    x = net.quant(net.norm(net.conv(x, 4, 4, (3, 3), 1, group=4), 4), 1)
    return net.model(net.head(x, 36, 3))


def sequence(**options):
    net = Export(1, 2, 24, **options)
    x = net.block(net.quant("x", 6), 2, 4, (3,))
    x = net.block(net.op("MaxPool", x, kernel_shape=[2], strides=[2]), 4, 6, (3,), dilations=[2], strides=[2], group=2)
    x = net.relu(net.op("AveragePool", x, kernel_shape=[2], strides=[1]))
    return net.model(net.head(x, 24))


def inverted_residual(**options):
    net = Export(1, 3, 8, 8, **options)
    shared = net.scale(0.25)
    x = net.quant(net.norm(net.conv(net.quant("x", 6), 3, 4, (3, 3), strides=[2, 2], pads=[1] * 4), 4), scale=shared)
    y = net.block(net.block(x, 4, 8, (1, 1), scale=net.scale(0.15, 8, 1, 1)), 8, 8, group=8)
    x = net.quant(net.op("Add", x, net.quant(net.norm(net.conv(y, 8, 4, (1, 1)), 4), scale=shared)))
    return net.model(net.head(net.quant(net.op("GlobalAveragePool", x), scale=net.scale(0.0717)), 4))


def residual(**options):
    net = Export(1, 3, 8, 8, **options)
    shared = net.scale(0.2)
    x = net.op("MaxPool", net.block(net.quant("x", 6), 3, 4), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = net.quant(net.norm(net.conv(net.block(x, 4, 4), 4, 4, (3, 3), pads=[1] * 4), 4), scale=shared)
    x = net.relu(net.op("Add", y, net.quant(x, scale=shared)), scale=0.25)
    mean = net.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    return net.model(net.head(net.op("Trunc", net.op("Mul", mean, 4), 0.25, 0, 6, 4, rounding_mode="FLOOR"), 16))


def pool_before_quantizer(**options):
    """With negative gains behind the first pool, and in front of the second."""
    net, pool = Export(1, 2, 12, 12, **options), {"kernel_shape": [2, 2], "strides": [2, 2]}
    x = net.relu(net.norm(net.op("MaxPool", net.conv(net.quant("x", 5), 2, 4, (3, 3), pads=[1] * 4), **pool), 4))
    x = net.relu(net.op("MaxPool", net.norm(net.conv(x, 4, 5, (3, 3), pads=[1] * 4), 5), **pool))
    return net.model(net.head(x, 45))


def padded_pools_of_signed_levels(**options):
    net, pool = Export(1, 2, 6, 6, **options), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    x = net.quant(net.op("MaxPool", net.norm(net.conv(net.quant("x"), 2, 3, (3, 3), pads=[1] * 4), 3), **pool))
    return net.model(net.head(net.op("MaxPool", x, **pool), 12), net.head(x, 27))


def encoder_decoder(activation=None, **options):
    net = Export(1, 3, 6, 6, **options)
    shared = net.scale(0.2)

    def layer(x, inputs, outputs, **geometry):
        if activation is None:
            return net.block(x, inputs, outputs, scale=shared, **geometry)
        sums = net.norm(net.conv(x, inputs, outputs, (3, 3), pads=[1] * 4, **geometry), outputs)
        return net.quant(activation(net, sums), scale=shared)

    left, right = net.op("Split", layer(net.quant("x", 6), 3, 6), np.int64([2, 4]), axis=1, outputs=2)
    skip = net.op("Concat", left, layer(right, 4, 3), axis=1)
    low = layer(skip, 5, 4, strides=[2, 2])
    stated = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    x = layer(net.op("Concat", net.op("Resize", low, "", F([1, 1, 2, 2]), **stated), skip, axis=1), 9, 4)
    return net.model(net.conv(x, 4, 2, (1, 1)), net.conv(low, 4, 3, (1, 1)))


def silu(net, x):
    return net.op("Mul", x, net.op("Sigmoid", x))


def zero_points(**options):
    net = Export(1, 2, 6, 6, **options)
    x = net.quant("x", 4, signed=False, scale=0.25, zero=7)
    weights = net.quant(F(net.rng.normal(0, 0.3, (4, 2, 3, 3))), 4, signed=False, scale=0.125, zero=5)
    bias = net.quant(F(net.rng.normal(0, 0.5, 4)), 16, scale=0.25 * 0.125)
    x = net.quant(net.op("Conv", x, weights, bias, pads=[1] * 4), 4, signed=False, scale=0.25, zero=9)
    return net.model(net.head(x, 144))


KINDS = {
    "binary perceptron": lambda **options: perceptron(1, 1, **options),
    "binary weights": lambda **options: perceptron(1, 2, **options),
    "binary activations": lambda **options: perceptron(3, 1, **options),
    "binary convolutions": lambda **options: unpadded_convolutions(1, 1, **options),
    "two-bit convolutions": lambda **options: unpadded_convolutions(2, 2, **options),
    "padded signs": padded_signs,
    "sequence": sequence,
    "inverted residual": inverted_residual,
    "residual": residual,
    "pool before quantizer": pool_before_quantizer,
    "padded pools of signed levels": padded_pools_of_signed_levels,
    "encoder and decoder": encoder_decoder,
    "detector": lambda **options: encoder_decoder(silu, **options),
    "zero points": zero_points,
}


def samples(model, count=32, seed=0):
    """Multiples of 1/16, of which many are ties of a quantizer whose scale is a power of two."""
    shape = [dimension.dim_value for dimension in model.graph.input[0].type.tensor_type.shape.dim]
    return F(np.rint(np.random.default_rng(seed).normal(0, 16, (count, *shape))) / 16)


def outputs_of(model, xs):
    session = mtop.Session(model)
    each = [session.run(None, {session.get_inputs()[0].name: x}) for x in xs]
    return [np.stack(arrays) for arrays in zip(*each, strict=True)]


def assert_same_outputs(original, result, xs):
    for found, wanted in zip(outputs_of(result, xs), outputs_of(original, xs), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        assert len(xs) == 1 or np.ptp(wanted.astype(F), axis=0).any()
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=2e-5)


def assert_runs_in_qonnx(original, result, x):
    """Stock qonnx gives the original's outputs, and each tensor is within its label."""
    tensors = execute_onnx(ModelWrapper(result), {result.graph.input[0].name: x}, return_full_exec_context=True)
    for output, wanted in zip(result.graph.output, outputs_of(original, [x]), strict=True):
        np.testing.assert_allclose(tensors[output.name], wanted[0], rtol=1e-5, atol=2e-5)
    for name, label in labels(result).items():
        assert all(map(DataType[label].allowed, np.unique(tensors[name]))), name


def float_nodes(model):
    """The ops whose results have no integer label."""
    known = labels(model)
    return [node.op_type for node in model.graph.node if known.get(node.output[0], "FLOAT32") == "FLOAT32"]


def assert_proved(original, result, **options):
    report = mtop.verify(original, result, **options)
    assert report.ok and report.proved, str(report)
