"""FINN's layers against plain numpy and, where it is installed, against FINN's own execution."""

import importlib.util

import numpy as np
import onnx
import pytest
from qonnx.custom_op.registry import getCustomOp

import mtop
from bench import networks
from tests.helpers import assert_same, definition, one_node, run

F, FINN = np.float32, "finn.custom_op.fpgadataflow"
RNG = np.random.default_rng(0)


def integers(low, high, *shape):
    return RNG.integers(low, high, shape).astype(F)


X, PATCHES = integers(0, 16, 1, 4, 5, 6), integers(0, 16, 1, 4, 5, 4 * 6)
TAPS = PATCHES.reshape(1, 4, 5, 4, 6)
INTERLEAVED = TAPS.reshape(1, 4, 5, 4, 3, 2).transpose(0, 1, 2, 4, 3, 5).reshape(PATCHES.shape)
W, FILTERS, T = integers(-3, 4, 6, 6), integers(-3, 4, 6, 1, 2, 2), np.sort(integers(-30, 30, 6, 3))
BITS, BIT_W = X % 2, W % 2
SIGNS, SIGN_W = 2 * BITS - 1, 2 * BIT_W - 1
MATCHES = (BITS[..., None] == BIT_W).sum(axis=-2).astype(F)
DEPTHWISE = (TAPS * FILTERS.reshape(6, 4).T).sum(axis=3)
TYPES = {"inputDataType": "UINT4", "weightDataType": "INT3", "outputDataType": "INT2"}
BIPOLAR = dict.fromkeys(TYPES, "BIPOLAR")
MVAU = {"MW": 6, "MH": 6, "numInputVectors": [1, 4, 5], **TYPES}
VVAU = {"Kernel": [2, 2], "Channels": 6, "Dim": [4, 5], **TYPES}
POOL = {"KernelSize": [2, 2], "Channels": 6, "InputDataType": "UINT4", "OutputDataType": "UINT4"}
WINDOW = {"ConvKernelDim": [2, 2], "Stride": [2, 1], "Dilation": [1, 2], "IFMDim": [4, 5], "IFMChannels": 6, **TYPES}

LAYERS = {
    "thresholding": ("Thresholding", [X, T], {"ActVal": -2, **TYPES}, definition(X, T, -1, 1, -2)),
    "bipolar thresholding": ("Thresholding", [X, T[:, :1]], BIPOLAR, definition(X, T[:, :1], -1, 2, -1)),
    "mvau": ("MVAU", [X, W, T], {"ActVal": -2, **MVAU}, definition(X @ W, T, -1, 1, -2)),
    "bare mvau": ("MVAU", [X, W], {"noActivation": 1, **MVAU}, X @ W),
    "flattening mvau": (
        "MVAU",
        [X[:, :2, :1, :3], W],
        MVAU | {"noActivation": 1, "numInputVectors": [1]},
        X[:, :2, :1, :3].reshape(1, 6) @ W,
    ),
    "xnor mvau": ("MVAU", [BITS, BIT_W], {"noActivation": 1, "binaryXnorMode": 1, **MVAU}, MATCHES),
    "bipolar mvau": (
        "MVAU",
        [SIGNS, SIGN_W, T[:, :1] % 6],
        MVAU | BIPOLAR,
        definition(MATCHES, T[:, :1] % 6, -1, 2, -1),
    ),
    "vvau": ("VVAU", [PATCHES, FILTERS, T], {"PE": 6, "ActVal": -2, **VVAU}, definition(DEPTHWISE, T, -1, 1, -2)),
    "interleaved vvau": ("VVAU", [INTERLEAVED, FILTERS], {"PE": 2, "noActivation": 1, **VVAU}, DEPTHWISE),
    "bipolar vvau": (
        "VVAU",
        [2 * (PATCHES % 2) - 1, 2 * (FILTERS % 2) - 1],
        VVAU | BIPOLAR | {"PE": 6, "noActivation": 1},
        (TAPS % 2 == FILTERS.reshape(6, 4).T % 2).sum(axis=3).astype(F),
    ),
    "window": (
        "ConvolutionInputGenerator",
        [X],
        WINDOW,
        np.concatenate([X[:, i::2, j : j + 3] for i in (0, 1) for j in (0, 2)], -1),
    ),
    "padding": ("FMPadding", [X], {"Padding": [1, 2, 0, 3]}, np.pad(X, ((0, 0), (1, 0), (2, 3), (0, 0)))),
    "max pool": ("Pool", [PATCHES], {"Function": "MaxPool", **POOL}, TAPS.max(axis=3)),
    "sum pool": ("Pool", [PATCHES], {"Function": "AccPool", **POOL}, TAPS.sum(axis=3)),
    "average pool": ("Pool", [PATCHES], {"Function": "AvgPool", **POOL}, TAPS.sum(axis=3) // 4),
    "shifting pool": ("Pool", [PATCHES], {"Function": "QuantAvgPool", "Size": 2, **POOL}, TAPS.sum(axis=3) // 4),
    "labels": ("LabelSelect", [F([[1, 5, 2, 5]])], {"K": 3, "outputDataType": "UINT8"}, np.int64([[1, 3, 2]])),
    "duplicate": ("DuplicateStreams", [X], {"NumChannels": 6, "numInputVectors": [1, 4, 5]}, X),
    "fifo": ("StreamingFIFO", [X], {}, X),
    "add": ("AddStreams", [X, BITS], {}, X + BITS),
    "width converter": (
        "StreamingDataWidthConverter",
        [X],
        {"shape": X.shape, "inShape": X.shape, "outShape": X.shape, "dataType": "UINT4", "inWidth": 4, "outWidth": 8},
        X,
    ),
}


@pytest.mark.parametrize("suffix", ["", "hls", "rtl"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, suffix):
    op, arrays, stated, wanted = LAYERS[name]
    count = 2 if op == "DuplicateStreams" else 1
    model, feeds = one_node(
        f"{op}_{suffix}".rstrip("_"), *arrays, domain=f"{FINN}.{suffix}".rstrip("."), outputs=count, **stated
    )
    results = run(model, **feeds)
    assert len(results) == count
    for found in results:
        assert_same(found, wanted)


@pytest.mark.skipif(importlib.util.find_spec("finn") is None, reason="finn-plus is not installed")
@pytest.mark.parametrize("name", [name for name in LAYERS if name not in ("add", "average pool")])  # finn-plus has no AddStreams
def test_the_references_are_what_finn_computes(name):
    op, arrays, stated, wanted = LAYERS[name]
    model, feeds = one_node(op, *arrays, domain=FINN, **stated)
    context = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    context |= feeds | {"y0": np.zeros(wanted.shape, F)}
    getCustomOp(model.graph.node[0]).execute_node(context, model.graph)
    assert_same(context["y0"].astype(wanted.dtype), wanted)


def test_rank_3_is_channels_last_where_finn_takes_axis_1():
    x = integers(0, 16, 1, 6, 6)
    model, feeds = one_node("MVAU", x, W, T, domain=FINN, **MVAU | {"numInputVectors": [1, 6]})
    assert_same(run(model, **feeds)[0], definition(x @ W, T, -1))


def test_all_integer_forms_of_a_network_agree():
    x = RNG.standard_normal((5, 3, 10, 10), F)
    streamlined, *others = (mtop.Session(networks.small(form)).run(None, {"x": x})[0] for form in networks.FORMS[1:])
    assert len(np.unique(streamlined, axis=0)) == 5
    for found in others:
        assert_same(found, streamlined)
