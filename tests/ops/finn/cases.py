"""One node of each layer, with inputs and what plain numpy makes of them."""

import math
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.helpers import definition, one_node

F, FINN = np.float32, "finn.custom_op.fpgadataflow"


class Case(NamedTuple):
    """`finn` is False where finn-plus lacks the layer, cannot run it in Python, or differs from its own hardware."""

    op: str
    arrays: list
    stated: dict
    wanted: list
    finn: bool = True
    tolerance: float = 0
    forms: tuple = ("", "hls", "rtl")
    oldest_opset: int = 7

    def model(self, form="", **options):
        op, domain = f"{self.op}_{form}".rstrip("_"), f"{FINN}.{form}".rstrip(".")
        return one_node(op, *self.arrays, domain=domain, outputs=len(self.wanted), **self.stated | options)

    def check(self, results):
        for found, wanted in zip(results, self.wanted, strict=True):
            assert found.shape == wanted.shape
            np.testing.assert_allclose(found, wanted, rtol=self.tolerance, atol=self.tolerance)


CASES = {}


def case(name, op, arrays, stated, *wanted, **options):
    assert name not in CASES
    CASES[name] = Case(op, arrays, stated, [w if w.dtype == np.int64 else w.astype(F) for w in wanted], **options)


def integers(seed, low, high, *shape):
    return np.random.default_rng(seed).integers(low, high, shape).astype(F)


def interleaved(patches, channels, group):
    """From (taps, channels) to the order of a depthwise stream."""
    taps = patches.shape[-1] // channels
    order = [t * channels + c + k for c in range(0, channels, group) for t in range(taps) for k in range(group)]
    return patches[..., order]


def softmax(x):
    powers = np.exp(x.astype(np.float64) - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


X, SIGNED, PATCHES = integers(0, 0, 16, 1, 4, 5, 6), integers(1, -8, 8, 1, 4, 5, 6), integers(2, 0, 16, 1, 4, 5, 24)
TAPS, TOKENS = PATCHES.reshape(1, 4, 5, 4, 6), X[:, 0]
W, FILTERS, T = integers(3, -3, 4, 6, 6), integers(4, -3, 4, 6, 1, 2, 2), np.sort(integers(5, -30, 30, 6, 3))
TYPES = {"inputDataType": "UINT4", "weightDataType": "INT3", "outputDataType": "INT2"}
BIPOLAR = dict.fromkeys(TYPES, "BIPOLAR")
MVAU = {"MW": 6, "MH": 6, "numInputVectors": [1, 4, 5], **TYPES}
VVAU = {"Kernel": [2, 2], "Channels": 6, "Dim": [4, 5], "PE": 6, **TYPES}
POOL = {"KernelSize": [2, 2], "Channels": 6, "InputDataType": "UINT4", "OutputDataType": "UINT4"}


def activations():
    case("thresholding", "Thresholding", [X, T], {"ActVal": -2, **TYPES}, definition(X, T, -1, 1, -2))
    case("bipolar thresholding", "Thresholding", [X, T[:, 1:2]], BIPOLAR, definition(X, T[:, 1:2], -1, 2, -1))
    biased = 2 * (definition(X, T[:, 1:], -1) - 1) - 1
    case("bipolar thresholding with a bias", "Thresholding", [X, T[:, 1:]], BIPOLAR | {"ActVal": -1}, biased)
    scale, bias = F([0.5, 1.5, -0.5, 0.25, 2, 0.75]), F([0, 1, 2, -3, 0.5, 0])
    scaled = SIGNED * scale + bias
    for datatype, narrow, limits in (("UINT3", 0, (0, 7)), ("UINT3", 1, (0, 6)), ("INT3", 1, (-3, 3))):
        node = "Requant", [SIGNED, scale, bias], {"outputDataType": datatype, "narrow": narrow}
        case(f"requant to {limits}", *node, np.floor(scaled + 0.5).clip(*limits), forms=("", "rtl"))
        case(f"hls requant to {limits}", *node, np.rint(scaled).clip(*limits), forms=("hls",), finn=False)


def products():
    bits, bit_weights, bare = X % 2, W % 2, {"noActivation": 1}
    matches = (bits[..., None] == bit_weights).sum(axis=-2).astype(F)
    case("mvau", "MVAU", [X, W, T], {"ActVal": -2, **MVAU}, definition(X @ W, T, -1, 1, -2))
    case("bare mvau", "MVAU", [X, W], MVAU | bare, X @ W)
    corner = X[:, :2, :1, :3]
    case("flattening mvau", "MVAU", [corner, W], MVAU | bare | {"numInputVectors": [1]}, corner.reshape(1, 6) @ W)
    case("xnor mvau", "MVAU", [bits, bit_weights], MVAU | bare | {"binaryXnorMode": 1}, matches)
    signs, steps = [2 * bits - 1, 2 * bit_weights - 1], T[:, :1] % 6
    case("bipolar mvau", "MVAU", [*signs, steps], MVAU | BIPOLAR, definition(matches, steps, -1, 2, -1))
    case("bipolar xnor mvau", "MVAU", signs, MVAU | BIPOLAR | bare | {"binaryXnorMode": 1}, matches, finn=False)
    rows = MVAU | {"numInputVectors": [1, 6]}
    square = integers(6, 0, 16, 1, 6, 6)
    case("mvau of rank 3", "MVAU", [square, W, T], rows, definition(square @ W, T, -1), finn=False)

    filters = FILTERS.reshape(6, 4).T
    sums, matches = (TAPS * filters).sum(axis=3), (filters % 2 == TAPS % 2).sum(axis=3).astype(F)
    case("vvau", "VVAU", [PATCHES, FILTERS, T], {"ActVal": -2, **VVAU}, definition(sums, T, -1, 1, -2))
    case("interleaved vvau", "VVAU", [interleaved(PATCHES, 6, 2), FILTERS], VVAU | bare | {"PE": 2}, sums)
    case("bipolar vvau", "VVAU", [2 * (PATCHES % 2) - 1, 2 * (FILTERS % 2) - 1], VVAU | BIPOLAR | bare, matches)
    binary = {"inputDataType": "BINARY", "weightDataType": "BINARY", "binaryXnorMode": 1}
    case("xnor vvau", "VVAU", [PATCHES % 2, FILTERS % 2], VVAU | binary | bare, matches, finn=False)


def windows():
    window = {"ConvKernelDim": [2, 2], "Stride": [2, 1], "Dilation": [1, 2], "IFMDim": [4, 5], "IFMChannels": 6}
    patches = np.concatenate([X[:, i::2, j : j + 3] for i in (0, 1) for j in (0, 2)], -1)
    case("window", "ConvolutionInputGenerator", [X], window | TYPES | {"SIMD": 2}, patches)
    folded = window | {"SIMD": 2, "depthwise": 1}
    case("depthwise window", "ConvolutionInputGenerator", [X], folded, interleaved(patches, 6, 2), finn=False)

    sums, largest = TAPS.sum(axis=3), POOL | {"Function": "MaxPool"}
    case("max pool", "Pool", [PATCHES], largest, TAPS.max(axis=3))
    case("interleaved pool", "Pool", [interleaved(PATCHES, 6, 3)], largest | {"PE": 3}, TAPS.max(axis=3), finn=False)
    case("sum pool", "Pool", [PATCHES], POOL | {"Function": "AccPool"}, sums)
    mean = POOL | {"Function": "AvgPool", "InputDataType": "INT4"}
    case("average pool", "Pool", [PATCHES - 8], mean, np.trunc((sums - 32) / 4), finn=False)
    case("float average pool", "Pool", [PATCHES], mean | {"InputDataType": "FLOAT32"}, sums / 4)
    shifting = POOL | {"Function": "QuantAvgPool"}
    case("shifting pool", "Pool", [PATCHES], shifting | {"Size": 2}, sums // 4)
    case("pool of another shift", "Pool", [PATCHES - 8], shifting | {"Size": 3}, (sums - 32) // 8, finn=False)
    case("global pool", "GlobalAccPool", [SIGNED], {}, SIGNED.sum(axis=(1, 2), keepdims=True))
    blocks = SIGNED[:, :, :4].reshape(1, 2, 2, 2, 2, 6).max(axis=(2, 4))
    case("streaming pool", "StreamingMaxPool", [SIGNED], {"PoolDim": [2, 2]}, blocks, finn=False)
    line = SIGNED[:, :1] - 8
    overhanging = np.stack([line[:, :, :3].max(axis=2), line[:, :, 3:].max(axis=2)], axis=2)
    case("ceil pool", "StreamingMaxPool", [line], {"PoolDim": [1, 3], "CeilMode": 1}, overhanging, finn=False)


def images():
    case("padding", "FMPadding", [X], {"Padding": [1, 2, 0, 3]}, np.pad(X, ((0, 0), (1, 0), (2, 3), (0, 0))))
    spread = np.zeros((1, 7, 13, 6))
    spread[:, ::2, ::3] = X
    case("pixel padding", "FMPadding_Pixel", [X], {"Stride": [2, 3]}, spread)
    left, right = integers(7, 0, 16, 1, 1, 6), integers(8, 0, 16, 1, 3, 6)
    sequence = {"NumTokens": 5, "NumChannels": 6}
    padded = np.concatenate([left, left, TOKENS, right], axis=1)
    case("token padding", "Pad1D", [TOKENS, left, right], sequence | {"PadLeft": 2, "PadRight": 3}, padded)
    case("class token", "Pad1D", [TOKENS, left], sequence | {"PadLeft": 1}, padded[:, 1:7])
    case("token", "SelectToken", [TOKENS], sequence | {"TokenIndex": -2}, TOKENS[:, 3])
    crop = {"ImgDim": [4, 5], "NumChannels": 6, "CropNorth": 1, "CropSouth": 0, "CropWest": 1, "CropEast": 2}
    case("crop", "Crop", [X], crop | {"numInputVectors": [1]}, X[:, 1:, 1:3])
    case("crop of rank 3", "Crop", [X[0]], crop | {"numInputVectors": [0]}, X[0, 1:, 1:3])
    line = crop | {"ImgDim": [0, 5], "CropNorth": 0, "numInputVectors": [0]}
    case("crop of rank 2", "Crop", [X[0, 0]], line, X[0, 0, 1:3])
    upsample, square = "UpsampleNearestNeighbour", X[:, :, :4]
    case("upsample", upsample, [X], {"HI": 4, "WI": 5, "HO": 8, "WO": 15}, X.repeat(2, 1).repeat(3, 2))
    case("square upsample", upsample, [square], {"OFMDim": 8}, square.repeat(2, 1).repeat(2, 2), finn=False)
    column = X[:, :, :1]
    case("column upsample", upsample, [column], {"OFMDim": 8, "DimMode": 1}, column.repeat(2, 1), finn=False)
    case("downsample", "DownSampler", [X], {"Stride": 3}, X[:, ::3, ::3], finn=False)


def streams():
    case("fifo", "StreamingFIFO", [X], {}, X)
    widths = {"inShape": X.shape, "outShape": X.shape, "dataType": "UINT4", "inWidth": 4, "outWidth": 8}
    case("width converter", "StreamingDataWidthConverter", [X], widths, X)
    flattening = widths | {"outShape": [1, 120]}
    case("flattening converter", "StreamingDataWidthConverter", [X], flattening, X.reshape(1, 120), finn=False)
    case("dma", "IODMA", [X], {}, X, finn=False)
    case("last marker", "TLastMarker", [X], {}, X, forms=("hls",))
    case("checksum", "CheckSum", [X], {}, X, finn=False)
    case("duplicate", "DuplicateStreams", [X], {"NumChannels": 6, "numInputVectors": [1, 4, 5]}, X, X)
    case("replicate", "ReplicateStream", [X], {"num": 3}, X, X, X)
    case("concat", "StreamingConcat", [X, PATCHES, SIGNED], {}, np.concatenate([X, PATCHES, SIGNED], -1))
    case("split", "StreamingSplit", [X], {"ChannelsPerStream": [1, 3, 2]}, X[..., :1], X[..., 1:4], X[..., 4:])
    case("reshape", "Reshape", [X], {"out_shape": [1, 20, 6]}, X.reshape(1, 20, 6))
    case("squeeze", "Squeeze", [X], {"axes": [0], "out_shape": [4, 5, 6]}, X[0])
    case("unsqueeze", "Unsqueeze", [X, np.int64([2])], {"out_shape": [1, 4, 1, 5, 6]}, X[:, :, None])
    shuffle = {"transpose_in_shape": [1, 20, 2, 3], "perm": [0, 2, 1, 3], "out_shape": [1, 2, 60]}
    halves = np.stack([X[..., :3].reshape(1, 60), X[..., 3:].reshape(1, 60)], axis=1)
    case("shuffle", "Shuffle", [X], shuffle, halves)
    case("outer shuffle", "OuterShuffle", [X], shuffle, halves)
    case("inner shuffle", "InnerShuffle", [X], {"transpose_in_shape": [1, 20, 6]}, X.reshape(20, 6).T[None])
    case("labels", "LabelSelect", [F([[1, 5, 2, 5]])], {"K": 3, "outputDataType": "UINT8"}, np.int64([[1, 3, 2]]))
    case("lookup", "Lookup", [np.int64([[5, 0, 5, 2]]), W], {}, W[None, [5, 0, 5, 2]])


def elementwise():
    other, whole = F([-3, 0, 1, 2, 5, -8]), {"lhs_dtype": "INT4", "rhs_dtype": "INT4"}
    a, b = SIGNED.astype(np.int32), other.astype(np.int32)
    results = {
        "Add": a + b,
        "Sub": a - b,
        "Mul": a * b,
        "AbsDiff": abs(a - b),
        "Max": np.maximum(a, b),
        "And": (a != 0) & (b != 0),
        "Or": (a != 0) | (b != 0),
        "Xor": (a != 0) ^ (b != 0),
        "Equal": a == b,
        "Less": a < b,
        "LessOrEqual": a <= b,
        "Greater": a > b,
        "GreaterOrEqual": a >= b,
        "BitwiseAnd": a & b,
        "BitwiseOr": a | b,
        "BitwiseXor": a ^ b,
    }
    for name, wanted in results.items():
        case(f"elementwise {name}", f"Elementwise{name}", [SIGNED, other], whole, wanted)
    wide = integers(9, -(2**24), 2**24, 2, 1, 50)
    types = {"lhs_dtype": "INT25", "rhs_dtype": "INT25"}
    case("wide xor", "ElementwiseBitwiseXor", list(wide), types, np.bitwise_xor(*wide.astype(np.int32)))
    divisors, places = F([-3, 1, 2, 3, 5, 7]), np.arange(6, dtype=np.int32)
    floats = dict.fromkeys(whole, "FLOAT32")
    case("float division", "ElementwiseDiv", [SIGNED, divisors], floats, SIGNED / divisors)
    case("integer division", "ElementwiseDiv", [SIGNED, divisors], whole, np.trunc(SIGNED / divisors), finn=False)
    for direction, wanted in (("LEFT", a << places), ("RIGHT", a >> places)):
        case(f"shift {direction}", "ElementwiseBitShift", [SIGNED, F(places)], whole | {"direction": direction}, wanted)
    chosen = np.where(X % 2, SIGNED, other)
    case("where", "HWWhere", [X % 2, SIGNED, other], {"Shape": X.shape}, chosen, oldest_opset=9)

    case("add", "AddStreams", [X, SIGNED], {}, X + SIGNED, finn=False)
    for name, wanted in (("Add", X + SIGNED), ("Sub", X - SIGNED), ("AbsDiff", abs(X - SIGNED))):
        case(f"eltwise {name}", "StreamingEltwise", [X, SIGNED], {"eltwiseOp": name}, wanted, finn=False)
    for name, wanted in (("add", a + b), ("mul", a * b), ("cmp_le", b <= a), ("cmp_ge", b >= a)):
        case(f"channelwise {name}", "ChannelwiseOp", [SIGNED, other], {"Func": name}, wanted, finn=False)
    signs = np.where(b <= a, F(1), F(-1))
    case("bipolar channelwise", "ChannelwiseOp", [SIGNED, other], {"outputDataType": "BIPOLAR"}, signs, finn=False)


def floats():
    x = SIGNED / 3
    case("softmax", "HWSoftmax", [x], {}, softmax(x), tolerance=1e-6)
    normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.25)
    case("layer norm", "LayerNorm", [x], {"epsilon": 0.25}, normal, tolerance=1e-5)
    x = np.arange(-160, 161, dtype=F)[None] / 16
    sigmoid = 1 / (1 + np.exp(-x))
    gelu = x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2
    for name, wanted in (("gelu", gelu), ("silu", x * sigmoid), ("sigmoid", sigmoid), ("tanh", np.tanh(x))):
        case(f"piecewise {name}", "PWPolyF", [x], {"func": name}, wanted, tolerance=3e-3)


def attention():
    q, k, v = integers(10, -2, 3, 2, 4, 3), integers(11, -2, 3, 2, 5, 3), integers(12, -2, 3, 2, 5, 6)
    sizes = {"Heads": 2, "QLen": 4, "KVLen": 5, "QKDim": 3, "VDim": 6, "DequantSoftmax": 0.5}
    scores, hidden = q @ k.transpose(0, 2, 1), integers(13, 0, 2, 4, 5) * F([0, 1, 1, 1, 1])
    masks = {"none": np.zeros((4, 5)), "causal": 1 - np.tri(4, 5), "const": hidden, "input": hidden}
    tables = [F([[-3, -1, 0, 1, 2, 4]]), F([[0.07, 0.17, 0.31, 0.47, 0.71]]), np.sort(integers(14, -6, 6, 6, 3))]
    biases = {"QKMatMul": -3.0, "ASoftmax": 1.0, "AVMatMul": -2.0}
    active = {f"Act{stage}": "thresholds" for stage in biases} | {f"BiasAct{s}": b for s, b in biases.items()}
    op = "ScaledDotProductAttention"
    for mode, mask in masks.items():
        stated, arrays = sizes | {"mask_mode": mode}, [q, k, v, mask] if mode in ("const", "input") else [q, k, v]
        weights = softmax(np.where(mask, -np.inf, scores / 2))
        case(f"attention, mask {mode}", op, arrays, stated, weights @ v, tolerance=1e-5)
        weights = softmax(np.where(mask, -np.inf, definition(scores, tables[0], -1, 1, -3) / 2))
        levels = definition(definition(weights, tables[1], -1, 1, 1) @ v, tables[2], -1, 1, -2)
        case(f"quantized attention, mask {mode}", op, [*arrays, *tables], stated | active, levels)
    middle = sizes | {"mask_mode": "none", "ActASoftmax": "thresholds"}
    case("attention with one table", op, [q, k, v, tables[1]], middle, definition(softmax(scores / 2), tables[1]) @ v)

    rows = X[0, 0]
    heads = [rows[:, :2], rows[:, 2:4], rows[:, 4:]]
    case("split heads", "SplitMultiHeads", [rows], {"heads": 3, "packed": 0}, *heads)
    case("split packed heads", "SplitMultiHeads", [rows[:, None]], {"heads": 3, "packed": 1}, np.stack(heads))
    case("merge heads", "MergeMultiHeads", heads, {"heads": 3, "packed": 0, "squeezed": 1}, rows)
    packed = {"heads": 3, "packed": 1, "squeezed": 0}
    case("merge packed heads", "MergeMultiHeads", [np.stack(heads)], packed, rows[:, None])


def body(**inputs):
    """A product, thresholds and an offset. Whichever of `w` and `t` is not among the inputs is a weight."""
    nodes = [
        helper.make_node("MVAU", ["a", "w"], ["sums"], "product", domain=FINN, **MVAU, noActivation=1),
        helper.make_node("Thresholding", ["sums", "t"], ["levels"], "steps", domain=FINN, **TYPES),
        helper.make_node("Add", ["levels", "offset"], ["b"], "offset"),
    ]
    arrays = {"offset": np.arange(6, dtype=F), "w": W, "t": T}
    weights = [numpy_helper.from_array(data, name) for name, data in arrays.items() if name not in inputs]

    def infos(**shapes):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    between = infos(sums=X.shape, levels=X.shape)
    return helper.make_graph(nodes, "body", infos(a=X.shape, **inputs), infos(b=X.shape), weights, value_info=between)


def containers():
    weights, tables, y = integers(15, -3, 4, 3, 6, 6), np.sort(integers(16, -20, 20, 3, 6, 3)), X
    for w, t in zip(weights, tables, strict=True):
        y = definition(y @ w, t, -1) + np.arange(6, dtype=F)
    loop = {"body": body(w=W.shape, t=T.shape), "iteration": 3}
    case("loop", "FINNLoop", [X, weights, tables], loop, y, forms=("",))
    case("container", "DNNContainer", [X], {"body": body()}, definition(X @ W, T, -1) + np.arange(6.0), forms=("",))


for family in (activations, products, windows, images, streams, elementwise, floats, attention, containers):
    family()
