"""Seeded small quantized networks that branch, each in many spellings of the same function."""

from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from tests.helpers import QONNX, set_label

F = np.float32


class Tensor(NamedTuple):
    """An NCHW tensor. Its channel k holds the network's channel `order[k]`."""

    name: str
    order: np.ndarray
    height: int
    width: int

    @property
    def channels(self):
        return len(self.order)


class RandomNetwork:
    """`seed` decides what is computed. A `spelling` other than 0 writes that down in another way.

    With a `label`, the input holds integers. With `exact`, all scales are powers of two and nothing rounds.
    """

    def __init__(self, seed, spelling=0, shape=(2, 5, 6), label=None, exact=None, blocks=(2, 6)):
        self.rng, self.spelling = np.random.default_rng(seed), spelling and np.random.default_rng([seed, spelling])
        self.exact = self.rng.random() < 0.35 if exact is None else exact
        self.nodes, self.weights, self.shape = [], [], (1, *shape)
        x = Tensor("x", np.arange(shape[0]), *shape[1:])
        self.levels = [self.line(x, self.scale(0.6), -0.75) if label else self.quantize(x)]
        blocks = [self.rng.choice(_BLOCKS) for _ in range(self.rng.integers(*blocks))]
        for block in (RandomNetwork.layer, *blocks):
            recent = self.levels[-1] if self.rng.random() < 0.75 else self.pick(self.levels)
            self.levels.append(block(self, recent))
        outputs = [self.head(self.levels[-1])]
        if self.rng.random() < 0.3:
            outputs.append(self.head(self.pick(self.levels)))
        ends = [[helper.make_tensor_value_info("x", 1, self.shape)]]
        ends.append([helper.make_tensor_value_info(name, 1, (1, 3)) for name in outputs])
        opsets = [helper.make_opsetid("", 14), helper.make_opsetid(QONNX, 1)]
        graph = helper.make_graph(self.nodes, "g", *ends, self.weights)
        self.model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        if label:
            set_label(self.model, "x", label)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def respelled(self):
        return bool(self.spelling) and self.spelling.random() < 0.5

    def scale(self, near, *shape):
        drawn = near * self.rng.uniform(0.7, 1.4, shape)
        return F(2 ** np.rint(np.log2(drawn)) if self.exact else drawn)

    def offset(self, *shape):
        drawn = self.rng.normal(0, 0.4, shape)
        return F(np.rint(drawn * 16) / 16 if self.exact else drawn)

    def add(self, op, *inputs, domain="", outputs=1, **attributes):
        names = []
        for item in inputs:
            if not isinstance(item, str | Tensor):
                data = item if isinstance(item, np.ndarray | np.generic) else F(item)
                self.weights.append(numpy_helper.from_array(np.asarray(data), f"c{len(self.weights)}"))
            names.append(item if isinstance(item, str) else getattr(item, "name", None) or self.weights[-1].name)
        name = f"{op}_{len(self.nodes)}"
        results = [f"{name}_out{k}" for k in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, name, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def unary(self, op, x, *inputs, **attributes):
        return x._replace(name=self.add(op, x, *inputs, **attributes))

    def line(self, x, gain, offset):
        return self.unary("Add", self.unary("Mul", x, gain), offset)

    def quantize(self, x, signed=True):
        bits, kind = int(self.rng.integers(2, 5)), self.rng.random()
        scale = self.scale(4 / 2**bits, *((x.channels,) if kind > 0.9 else ()))
        scale = scale[x.order].reshape(-1, 1, 1) if scale.ndim else scale
        narrow, zero = int(self.rng.random() < 0.3), int(self.rng.random() < 0.15)
        if kind < 0.12 and signed:
            return self.unary("BipolarQuant", x, self.scale(1), domain=QONNX)
        low, high = (narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1 - narrow)
        if not zero and not scale.ndim and self.respelled():
            whole = self.unary("QuantizeLinear", x, scale, np.int8(0))
            return self.unary("DequantizeLinear", self.unary("Clip", whole, np.int8(low), np.int8(high)), scale)
        stated = {"domain": QONNX, "signed": int(signed), "narrow": narrow}
        y = self.unary("Quant", x, scale, zero, bits, **stated)
        return self.unary("Quant", y, scale, zero, bits, **stated) if self.respelled() else y

    def product(self, x, channels, same_size=False, order=None):
        """A convolution. Respelled, it lists its output channels in another order."""
        rng, kind = self.rng, self.rng.random()
        kernel = [int(rng.integers(1, 4)) for _ in "hw"]
        dilations = [int(rng.integers(1, 3)) if rng.random() < 0.2 else 1 for _ in "hw"]
        strides = [1 if same_size or rng.random() < 0.75 else 2 for _ in "hw"]
        reach = [d * (k - 1) for k, d in zip(kernel, dilations, strict=True)]
        pads = [r // 2 for r in reach] + [r - r // 2 for r in reach]
        if not same_size and rng.random() < 0.3 and x.height > reach[0] and x.width > reach[1]:
            pads = [0] * 4
        depthwise, transposed = kind < 0.2 and channels == x.channels, kind > 0.9 and not same_size and x.width < 7
        whole = rng.integers(-3, 4, (channels, 1 if depthwise else x.channels, *kernel))
        units = self.scale(0.6 / np.sqrt(whole[0].size), channels, 1, 1, 1)
        bias = self.offset(channels) * (rng.random() < 0.5)
        if order is None:
            order = self.spelling.permutation(channels) if self.respelled() else np.arange(channels)
        if depthwise and (self.respelled() or (order != x.order).any()):
            whole, depthwise = whole * np.eye(channels, dtype=int)[:, :, None, None], False
        whole, units = (whole if depthwise else whole[:, x.order])[order], units[order]
        if transposed:
            whole, units = whole.swapaxes(0, 1), units.swapaxes(0, 1)
            transposed_groups = channels if depthwise else 1
            whole, units = (whole.swapaxes(0, 1), units.swapaxes(0, 1)) if transposed_groups > 1 else (whole, units)
        weights = np.ascontiguousarray(F(whole) * units)
        weights = weights if self.respelled() else self.add("Quant", weights, units, 0, 3, domain=QONNX, narrow=1)
        stated = {"strides": strides, "dilations": dilations, "pads": pads, "group": channels if depthwise else 1}
        sizes = zip((x.height, x.width), strides, reach, pads[:2], pads[2:], strict=True)
        if transposed:
            lengths = [(n - 1) * s + r + 1 - p - q for n, s, r, p, q in sizes]
            return Tensor(self.add("ConvTranspose", x, weights, bias[order], **stated), order, *lengths)
        lengths = [(n + p + q - r - 1) // s + 1 for n, s, r, p, q in sizes]
        if self.respelled():
            x, stated["pads"] = self.add("Pad", x, np.int64([0, 0, *pads[:2], 0, 0, *pads[2:]])), [0] * 4
        return Tensor(self.add("Conv", x, weights, bias[order], **stated), order, *lengths)

    def normalize(self, x):
        signs = np.where(self.rng.random(x.channels) < 0.25, F(-1), F(1))
        gain, bias = (signs * self.scale(1, x.channels))[x.order], self.offset(x.channels)[x.order]
        mean, variance = self.offset(x.channels)[x.order], self.scale(1, x.channels)[x.order]
        if self.exact:
            return self.line(x, gain.reshape(-1, 1, 1), bias.reshape(-1, 1, 1))
        if self.respelled():
            slope = gain / np.sqrt(variance + F(1e-5))
            return self.line(x, slope.reshape(-1, 1, 1), (bias - mean * slope).reshape(-1, 1, 1))
        return self.unary("BatchNormalization", x, gain, bias, mean, variance)

    def activate(self, x):
        """A function and then a quantizer."""
        kind = self.pick(
            ["Relu"] * 4 + ["Clip", None, None] + ["LeakyRelu", "SiLU", "HardSwish", "Selu"] * (not self.exact)
        )
        if kind == "SiLU":
            x = self.unary("Mul", x, self.add("Sigmoid", x))
        elif kind == "Relu" and self.respelled():
            x = x._replace(name=self.add("Where", self.add("Greater", x, 0), x, 0))
        elif kind:
            x = self.unary(kind, x, *([0, 1.5] if kind == "Clip" else []))
        return self.quantize(x, signed=kind not in ("Relu", "Clip"))

    def layer(self, x, channels=None, **options):
        channels = channels or (x.channels if self.rng.random() < 0.3 else int(self.rng.integers(1, 5)))
        return self.activate(self.normalize(self.product(x, channels, **options)))

    def residual(self, x):
        kind = self.rng.random()
        if kind < 0.6:
            branch = self.layer(x, x.channels, same_size=True, order=x.order)
        else:
            branch = self.normalize(self.product(x, x.channels, same_size=True, order=x.order))
        total = self.add("Add", *([x, branch][:: -1 if self.respelled() else 1]))
        return self.activate(x._replace(name=total))

    def concat(self, x):
        other = self.layer(x, same_size=True)
        parts = [x, other._replace(order=other.order + x.channels)][:: -1 if self.respelled() else 1]
        joined = x._replace(name=self.add("Concat", *parts, axis=1), order=np.concatenate([p.order for p in parts]))
        return self.quantize(joined) if self.rng.random() < 0.5 else joined

    def split(self, x):
        wide = self.layer(x, 4, order=np.arange(4))
        halves = [wide._replace(name=n, order=np.arange(2)) for n in self.add("Split", wide, axis=1, outputs=2)]
        return self.quantize(halves[0]._replace(name=self.add("Sub", *halves)))

    def _pooled(self, op, x, window):
        (kh, kw), (sh, sw), pad = window
        stated = {"kernel_shape": [kh, kw], "strides": [sh, sw], "pads": [pad * (kh > 1), pad * (kw > 1)] * 2}
        lengths = (x.height + 2 * stated["pads"][0] - kh) // sh + 1, (x.width + 2 * stated["pads"][1] - kw) // sw + 1
        if op == "AveragePool":
            stated["count_include_pad"] = int(self.exact or self.rng.random() < 0.5)
        return Tensor(self.add(op, x, **stated), x.order, *lengths)

    def _window(self, x):
        kernel = min(x.height, 2), min(x.width, 2)
        return kernel, self.pick([kernel, (1, 1)]), int(self.rng.random() < 0.3)

    def max_pool(self, x):
        """Before the normalization, or after it, where it may stand on either side of the quantizer."""
        sums = self.product(x, int(self.rng.integers(1, 4)))
        window = self._window(sums)
        if self.rng.random() < 0.3:
            return self.activate(self.normalize(self._pooled("MaxPool", sums, window)))
        sums = self.normalize(sums)
        if self.respelled():
            return self.quantize(self._pooled("MaxPool", sums, window))
        return self._pooled("MaxPool", self.quantize(sums), window)

    def average_pool(self, x):
        return self.quantize(self._pooled("AveragePool", x, self._window(x)))

    def resize(self, x):
        sums = self.normalize(self.product(x, int(self.rng.integers(1, 4))))
        factor = 2 if sums.width < 7 else 1

        def larger(y):
            return Tensor(self.add("Resize", y, "", F([1, 1, 1, factor])), y.order, y.height, factor * y.width)

        return self.activate(larger(sums)) if self.respelled() else larger(self.activate(sums))

    def pad(self, x):
        padded = self.add("Pad", x, np.int64([0, 0, 1, 0, 0, 0, 0, 1]), self.pick([0, 0, 1, 0.25]))
        return Tensor(padded, x.order, x.height + 1, x.width + 1)

    def head(self, x):
        whole = self.rng.integers(-7, 8, (x.channels, x.height, x.width, 3))
        matrix, bias = (F(whole) * self.scale(0.05))[x.order], self.offset(3)
        if self.respelled():
            flat = self.add("Flatten", self.add("Transpose", x, perm=[0, 2, 3, 1]))
            return self.add("Add", self.add("MatMul", flat, matrix.transpose(1, 2, 0, 3).reshape(-1, 3)), bias)
        return self.add("Gemm", self.add("Flatten", x), matrix.reshape(-1, 3).T.copy(), bias, transB=1)


_BLOCKS = [RandomNetwork.layer, RandomNetwork.residual] * 2 + [
    getattr(RandomNetwork, name) for name in ("concat", "split", "max_pool", "average_pool", "resize", "pad")
]
