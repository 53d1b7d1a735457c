"""Seeded, calibrated networks, each in the four forms that FINN's flow gives it. The tests use them too."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FORMS = ("export", "streamlined", "lowered", "hardware")
EIGHT_BITS = "8 bits"  # one more form: the same shapes and weights, spelled as engines for 8-bit networks like them
QONNX, FINN = "qonnx.custom_op.general", "finn.custom_op.fpgadataflow"
_INPUT_SCALE = 2.0**-5


class Network:
    """Adds layers in one form, while it runs a few samples in numpy (as NHWC integers) to calibrate them."""

    def __init__(self, form, shape, bits, scale, seed=0):
        self.form, self.shape, self.bits, self.activation_scale = form, shape, bits, scale
        self.rng = np.random.default_rng(seed)
        self.nodes, self.weights, self.tensor, self.scale = [], [], "x", _INPUT_SCALE
        self.channels_last = form in ("lowered", "hardware")
        self.has_quantizers = form in ("export", EIGHT_BITS)
        count = 4 if len(shape) > 1 else 64
        self.data = np.clip(np.rint(self.rng.normal(0, 60, (count, *shape[1:], shape[0]))), -128, 127)
        if len(shape) > 1 and self.channels_last:
            self.add("Transpose", perm=[0, 2, 3, 1])
        if form == "export":
            self.add("Quant", _INPUT_SCALE, 0, 8, domain=QONNX, signed=1, narrow=0)
        elif form == EIGHT_BITS:
            self.linear_quantizer(_INPUT_SCALE, 128)
        else:
            # Just above each tie that the quantizer rounds down to an even level.
            levels = np.arange(-128, 127)
            ties = ((levels + 0.5) * _INPUT_SCALE).astype(np.float32)
            self.threshold(np.where(levels % 2, ties, np.nextafter(ties, np.float32(9)))[None], -128, "INT8")

    def constant(self, data, dtype=np.float32):
        self.weights.append(numpy_helper.from_array(np.asarray(data, dtype), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def add(self, op, *operands, domain="", source=None, **attributes):
        inputs = [source or self.tensor, *(o if isinstance(o, str) else self.constant(o) for o in operands)]
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [f"{name}_out"], name, domain=domain, **attributes))
        self.tensor = self.tensor if source else f"{name}_out"
        return f"{name}_out"

    def linear_quantizer(self, scale, zero):
        for op in ("QuantizeLinear", "DequantizeLinear"):
            self.add(op, scale, self.constant(zero, np.uint8))

    def dequantized(self, whole, scale, dtype):
        return self.add("DequantizeLinear", scale, self.constant(0, dtype), source=self.constant(whole, dtype))

    def threshold(self, table, bias, datatype):
        if self.form == "hardware":
            return self.add("Thresholding", table, domain=FINN, ActVal=bias, outputDataType=datatype)
        layout = "NC" if self.data.ndim == 2 else "NHWC" if self.channels_last else "NCHW"
        return self.add(
            "MultiThreshold", table, domain=QONNX, out_bias=float(bias), out_dtype=datatype, data_layout=layout
        )

    def draw_weights(self, shape):
        """Integers, their scale, and the name of the tensor that the graph uses."""
        most = max(1, 2 ** (self.bits - 1) - 1)
        whole = np.clip(np.rint(self.rng.normal(0, 0.6 * most + 0.3, shape)), -most, most)
        scale = self.activation_scale / 4
        if self.form == EIGHT_BITS:
            return whole, scale, self.dequantized(whole, scale, np.int8)
        if self.form != "export":
            return whole, scale, whole
        source = self.constant(whole * scale)
        return (
            whole,
            scale,
            self.add("Quant", scale, 0, max(2, self.bits), domain=QONNX, source=source, signed=1, narrow=1),
        )

    def levels(self, signed):
        """The least level of an activation, and its datatype."""
        return (-(2 ** (self.bits - 1)), f"INT{self.bits}") if signed else (0, f"UINT{self.bits}")

    def quantizer(self, signed):
        if self.form == EIGHT_BITS:  # its least value stands in for the Relu
            return self.linear_quantizer(self.activation_scale, 128 * signed)
        if not signed:
            self.add("Relu")
        return self.add("Quant", self.activation_scale, 0, self.bits, domain=QONNX, signed=int(signed), narrow=0)

    def activation(self, sums, weight_scale, signed=False):
        """Batch normalisation and a quantizer. Returns their thresholds in integer sums, or adds them."""
        steps, unit, axes = 2**self.bits - 1, self.scale * weight_scale, tuple(range(sums.ndim - 1))
        mean, spread = (np.float32(unit * v) for v in (sums.mean(axes), np.hypot(sums.std(axes), sums.std() / 2) + 1))
        gamma = np.float32(self.rng.uniform(0.3, 0.5, len(mean)) * steps * self.activation_scale)
        beta = np.float32(self.rng.uniform(0.1, 0.4, len(mean)) * steps * self.activation_scale)
        least = self.levels(signed)[0]
        if signed:
            gamma, beta = gamma / 2, np.float32(beta - steps * self.activation_scale / 4)
        edges = (np.arange(steps) + least + 0.5) * np.float64(np.float32(self.activation_scale))
        gain = gamma / np.sqrt(np.float64(spread**2) + 1e-5)
        table = np.ceil(((edges - beta[:, None]) / gain[:, None] + mean[:, None]) / unit)
        counts = [np.searchsorted(row, sums[..., c], "right") for c, row in enumerate(table)]
        self.data = np.stack(counts, -1).astype(np.float32) + least
        self.scale = self.activation_scale
        if self.form == "export":
            self.add("BatchNormalization", gamma, beta, mean, spread**2)
        if self.has_quantizers:
            self.quantizer(signed)
        return table

    def product(self, matrix, table, signed=False):
        """A matrix product and its thresholds, in the forms after streamlining."""
        least, datatype = self.levels(signed)
        if self.form == "hardware":
            self.add("MVAU", matrix, table, domain=FINN, outputDataType=datatype, ActVal=least or None)
        else:
            self.add("MatMul", matrix)
            self.threshold(table, least, datatype)

    def windows(self, kernel, stride, pad):
        """The calibration data as (N, H, W, C, kh, kw)."""
        padded = np.pad(self.data, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
        return np.lib.stride_tricks.sliding_window_view(padded, (kernel, kernel), (1, 2))[:, ::stride, ::stride]

    def patches(self, kernel, stride, pad):
        """The windows; in the channels-last forms, with the nodes that gather them."""
        if self.form == "lowered" and max(kernel, stride) > 1:
            geometry = {"kernel_size": [kernel] * 2, "stride": [stride] * 2, "pad_amount": [pad] * 4}
            self.add("Im2Col", domain=QONNX, input_shape=str((1, *self.data.shape[1:])), **geometry)
        elif self.form == "hardware" and max(kernel, stride) > 1:
            if pad:
                self.add("FMPadding", domain=FINN, Padding=[pad] * 4)
            self.add("ConvolutionInputGenerator", domain=FINN, ConvKernelDim=[kernel] * 2, Stride=[stride] * 2)
        return self.windows(kernel, stride, pad)

    def conv(self, channels, kernel, stride=1, pad=0, depthwise=False, signed=False):
        whole, scale, weights = self.draw_weights((channels, 1 if depthwise else self.data.shape[-1], kernel, kernel))
        patches, whole = np.float32(self.patches(kernel, stride, pad)), np.float32(whole)
        sums = (
            np.einsum("nhwcij,cij->nhwc", patches, whole[:, 0])
            if depthwise
            else np.tensordot(patches, whole, ((3, 4, 5), (1, 2, 3)))
        )
        if not self.channels_last:
            bias = (
                [self.dequantized(np.ones(channels), self.scale * scale, np.int32)] if self.form == EIGHT_BITS else []
            )
            self.add("Conv", weights, *bias, strides=[stride] * 2, pads=[pad] * 4, group=channels if depthwise else 1)
        table, (least, datatype) = self.activation(sums, scale, signed), self.levels(signed)
        if self.form == "streamlined":
            self.threshold(table, least, datatype)
        elif self.form == "hardware" and depthwise:
            stated = {"Kernel": [kernel] * 2, "Channels": channels, "outputDataType": datatype, "ActVal": least or None}
            self.add("VVAU", whole, table, domain=FINN, **stated)
        elif self.channels_last:
            dense = whole * np.eye(channels, dtype=np.float32)[:, :, None, None] if depthwise else whole
            self.product(dense.transpose(2, 3, 1, 0).reshape(-1, channels), table, signed)

    def residual(self, *convolutions):
        """Convolutions, each (channels, kernel, stride), added to their input or to a projection of it."""
        start = self.tensor, self.data
        for k, (channels, kernel, stride) in enumerate(convolutions, 1):
            self.conv(channels, kernel, stride, kernel // 2, signed=k == len(convolutions))
        branch, levels = self.tensor, self.data
        self.tensor, self.data = start
        if self.data.shape != levels.shape:
            self.conv(channels, 1, max(stride for _, _, stride in convolutions), signed=True)
        if self.form == "hardware":
            self.add("AddStreams", branch, domain=FINN)
        else:
            self.add("Add", branch)
        self.data = np.clip(self.data + levels, 0, 2**self.bits - 1)
        if self.has_quantizers:
            self.quantizer(signed=False)
        else:
            self.threshold(np.arange(1, 2**self.bits)[None], *self.levels(signed=False))

    def pool(self, size, stride=None, pad=0):
        stride = stride or size
        geometry = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        if self.form == "hardware":
            self.patches(size, stride, pad)
            self.add("Pool", domain=FINN, Function="MaxPool", KernelSize=[size] * 2, Channels=self.data.shape[-1])
        else:
            self.add("MaxPoolNHWC" if self.channels_last else "MaxPool", domain=QONNX * self.channels_last, **geometry)
        if self.form == EIGHT_BITS:
            self.quantizer(signed=False)
        self.data = self.windows(size, stride, pad).max(axis=(4, 5))

    def flatten(self):
        if self.channels_last:
            self.add("Transpose", perm=[0, 3, 1, 2])
        self.add("Flatten")
        if self.form == EIGHT_BITS:
            self.quantizer(signed=False)
        self.data = np.moveaxis(self.data, -1, 1).reshape(len(self.data), -1)

    def dense(self, width):
        whole, scale, weights = self.draw_weights((self.data.shape[-1], width))
        if self.has_quantizers:
            self.add("MatMul", weights)
        table = self.activation(self.data @ whole, scale)
        if not self.has_quantizers:
            self.product(whole, table)

    def finish(self, classes):
        whole, scale, weights = self.draw_weights((self.data.shape[-1], classes))
        if self.form == "hardware":
            self.add("MVAU", whole, domain=FINN, noActivation=1)
        else:
            self.add("MatMul", weights)
        if self.form == EIGHT_BITS:
            self.quantizer(signed=True)
        elif self.form != "export":
            self.add("Mul", self.scale * scale)
        self.add("Add", self.rng.normal(0, 1, classes))
        ends = (("x", (1, *self.shape)), (self.tensor, (1, classes)))
        x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name, shape in ends)
        opsets = [helper.make_opsetid(domain, version) for domain, version in (("", 13), (QONNX, 1), (FINN, 1))]
        return helper.make_model(
            helper.make_graph(self.nodes, "net", x, y, self.weights), opset_imports=opsets, ir_version=8
        )


def mlp(form, widths=(64, 64, 64), bits=2, inputs=784, seed=0):
    network = Network(form, (inputs,), bits, 0.5, seed)
    for width in widths:
        network.dense(width)
    return network.finish(10)


def cnn(form, width=64, bits=2, size=32, seed=0):
    """The shape of FINN's CNV."""
    network = Network(form, (3, size, size), bits, 0.5, seed)
    for stage in range(3):
        for _ in range(2):
            network.conv(width << stage, 3)
        if stage < 2:
            network.pool(2)
    network.flatten()
    for _ in range(2):
        network.dense(8 * width)
    return network.finish(10)


def mobilenet(form, width=8, bits=4, size=96, seed=0):
    """MobileNet v1; `width=32, size=224` is the full one. Its scales are no powers of two, so its export rounds."""
    network = Network(form, (3, size, size), bits, 0.37, seed)
    network.conv(width, 3, 2, 1)
    for factor, stride in [(2, 1), (4, 2), (4, 1), (8, 2), (8, 1), (16, 2), *[(16, 1)] * 5, (32, 2), (32, 1)]:
        network.conv(network.data.shape[-1], 3, stride, 1, depthwise=True)
        network.conv(width * factor, 1)
    network.pool(network.data.shape[1])
    network.flatten()
    return network.finish(100)


def resnet(form, depth=18, bits=4, size=224, width=64, scale=0.37, seed=0):
    """ResNet-18 or ResNet-50, with a maximum in place of the last average. Both branches of a block are quantized."""
    network = Network(form, (3, size, size), bits, scale, seed)
    network.conv(width, 7, 2, 3)
    network.pool(3, 2, 1)
    for stage, blocks in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        for block in range(blocks):
            channels, stride = width << stage, 2 if stage and not block else 1
            if depth == 18:
                network.residual((channels, 3, stride), (channels, 3, 1))
            else:
                network.residual((channels, 1, 1), (channels, 3, stride), (4 * channels, 1, 1))
    network.pool(network.data.shape[1])
    network.flatten()
    return network.finish(1000)


def odd_widths(form, widths=(24, 40, 72, 136), bits=3, size=72, seed=0):
    """Pairs of convolutions whose widths fill no whole number of vectors."""
    network = Network(form, (3, size, size), bits, 0.5, seed)
    for width in widths:
        for _ in range(2):
            network.conv(width, 3, 1, 1)
        network.pool(2)
    network.flatten()
    return network.finish(10)


def small(form, seed=0):
    """Every kind of layer, at a size for tests."""
    network = Network(form, (3, 10, 10), 4, 0.37, seed)
    network.conv(8, 3, 1, 1)
    network.conv(8, 3, 1, 1, depthwise=True)
    network.pool(2)
    network.conv(12, 1)
    network.flatten()
    network.dense(20)
    return network.finish(5)
