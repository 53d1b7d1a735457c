"""Where the hardware's order of work decides the values."""

import numpy as np
import pytest
from onnx import helper

import mtop
from tests.helpers import QONNX, assert_same, definition, graph, one_node, run
from tests.ops.finn.cases import CASES, FILTERS, FINN, POOL, TYPES, VVAU, F, X, integers, interleaved

GENERATOR = {"ConvKernelDim": [2, 2], "Stride": [1, 1], "Dilation": [1, 1], "IFMDim": [4, 5], "OFMDim": [3, 4]}
PATCHES = np.concatenate([X[:, i : i + 3, j : j + 4] for i in (0, 1) for j in (0, 1)], -1)
CARRIERS = ("StreamingFIFO_rtl", "StreamingDataWidthConverter_rtl", "StreamingFIFO_rtl")


def generator(simd, depthwise=1):
    stated = {"SIMD": simd, "depthwise": depthwise, "IFMChannels": 6, "exec_mode": "cppsim", **GENERATOR, **TYPES}
    return helper.make_node("ConvolutionInputGenerator_rtl", ["x"], ["s0"], "window", domain=f"{FINN}.rtl", **stated)


def behind(first, reader, pe, carriers=()):
    """A model in which a VVAU or a Pool reads the patches of another node."""
    if reader == "VVAU":
        model, _ = one_node(reader, X, FILTERS, domain=FINN, **VVAU | {"PE": pe, "noActivation": 1, "Dim": [3, 4]})
    else:
        model, _ = one_node(reader, X, domain=FINN, PE=pe, Function="MaxPool", **POOL)
    model.graph.node[0].input[0] = f"s{len(carriers)}"
    between = [helper.make_node(op, [f"s{k}"], [f"s{k + 1}"], domain=f"{FINN}.rtl") for k, op in enumerate(carriers)]
    for node in reversed([first, *between]):
        model.graph.node.insert(0, node)
    return model


def read(stream, reader, pe):
    """Take a stream word by word, as a reader with so many processing elements does."""
    words = iter(np.split(stream, 24 // pe, axis=-1))
    taps = np.concatenate([np.stack([next(words) for _ in range(4)], axis=-2) for _ in range(6 // pe)], axis=-1)
    return (taps * FILTERS.reshape(6, 4).T).sum(axis=-2) if reader == "VVAU" else taps.max(axis=-2)


@pytest.mark.parametrize("carriers", [(), CARRIERS], ids=["direct", "carried"])
@pytest.mark.parametrize("reader", ["VVAU", "Pool"])
@pytest.mark.parametrize(("simd", "pe"), [(1, 1), (2, 2), (6, 6), (2, 3), (6, 2), (3, 6)])
def test_a_reader_takes_the_stream_by_its_own_pe(simd, pe, reader, carriers):
    (found,) = run(behind(generator(simd), reader, pe, carriers), x=X)
    assert_same(found, read(interleaved(PATCHES, 6, simd), reader, pe))
    assert np.array_equal(found, read(PATCHES, reader, 6)) == (simd == pe)


def test_only_a_depthwise_generator_interleaves():
    assert_same(run(behind(generator(2, depthwise=0), "VVAU", 2), x=X)[0], read(PATCHES, "VVAU", 2))


@pytest.mark.parametrize("pad", [0, 1])
@pytest.mark.parametrize("reader", ["VVAU", "Pool"])
def test_im2col_suits_any_reader(reader, pad):
    stated = {"kernel_size": [2, 2], "stride": [1, 1], "pad_amount": [pad, 0, 0, 0]}
    (found,) = run(behind(helper.make_node("Im2Col", ["x"], ["s0"], domain=QONNX, **stated), reader, 2), x=X)
    assert_same(found[:, pad:], read(PATCHES, reader, 6))


def search(row, x):
    """One bit of the result at a time, from the top. Places past the row's end never count."""
    found = 0
    for bit in reversed(range(len(row).bit_length())):
        tried = found | 1 << bit
        if tried <= len(row) and row[tried - 1] <= x:
            found = tried
    return found


@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize("steps", [2, 3, 4, 6, 7, 14, 15, 255])
def test_only_the_rtl_form_searches_an_unsorted_row(steps, fed):
    table, x = integers(steps, -20, 20, 16, steps), np.arange(-21, 21, dtype=F)[:, None].repeat(16, axis=1)
    searched = F([[search(row, value) - 1 for row, value in zip(table, values, strict=True)] for values in x])
    counted = definition(x, table, -1, 1, -1)
    assert (searched != counted).any()
    for form, wanted in (("rtl", searched), ("hls", counted)):
        model, feeds = one_node(f"Thresholding_{form}", x, table, domain=f"{FINN}.{form}", ActVal=-1, fed=fed, opset=7)
        assert_same(run(model, **feeds)[0], wanted)


def test_the_search_holds_inside_a_loop():
    case = CASES["loop"]
    y, weights, tables = case.arrays[0], case.arrays[1], case.arrays[2][..., ::-1]
    model, feeds = case._replace(arrays=[y, weights, tables]).model()
    (body,) = (attribute.g for attribute in model.graph.node[0].attribute if attribute.name == "body")
    body.node[1].op_type = "Thresholding_rtl"
    for w, table in zip(weights, tables, strict=True):
        y = F([search(table[k % 6], value) + k % 6 for k, value in enumerate((y @ w).ravel())]).reshape(y.shape)
    assert_same(run(model, **feeds)[0], y)


def test_every_stream_of_a_split_keeps_its_name():
    text = """(float[1,5] x) => (y) {
        a, b = finn.StreamingSplit <ChannelsPerStream = [2, 3]> (x) y = Concat <axis = 1> (b, a) }"""
    x = np.arange(5, dtype=F)[None]
    assert_same(mtop.Session(mtop.transform(graph(text))).run(["b"], {"x": x})[0], x[:, 2:])
