"""Each entry of the table of kinds, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest

from mtop.analysis.facts import Facts
from mtop.analysis.scaled import Scaled
from mtop.graph.values import constant
from mtop.ops import kinds
from mtop.ops.kinds import Elementwise, Join, MatrixProduct, Move, Pool, Product, Rowwise, elementwise, kind_of
from mtop.ops.kinds.moves import PADDING
from mtop.runtime.network import Network
from tests.analysis.test_soundness import assert_described
from tests.helpers import assert_same, graph, run

F, I = np.float32, np.int64  # noqa: E741
SHAPE = (2, 4, 3, 5)
RNG = np.random.default_rng(0)


def whole(*shape):
    return F(RNG.integers(-3, 4, shape))


CONSTANTS = {
    "c": F([0.5, -2, 3, -0.3]).reshape(4, 1, 1),
    "gain": F([0.5, -2, 3, 0]),
    "positive": F([0.5, 2, 3, 0.3]),
    "low": F(-1),
    "high": F(1.5),
    "two": F(2),
    "three": F(3),
    "zeros": np.int8([1, -2, 0, 5]),
    "table": np.sort(whole(4, 5)) / 2,
    "rows": whole(9, 2) / 4,
    "row": F([1, -2, 0.5, 3, 1]),
    "conv": whole(6, 4, 2, 3),
    "grouped": whole(6, 2, 2, 2),
    "line": whole(4, 2, 3),
    "spread": whole(4, 3, 2, 3),
    "six": whole(6),
    "matrix": whole(5, 6),
    "wide": whole(6, 60),
    "pads": I([0, 0, 1, 0, 0, 0, 1, 2]),
    "crop": I([0, 1, -1, 0, 0, 0, 1, -2]),
    "first": I([1]),
    "second": I([2]),
    "last": I([-1]),
    "picked": I([3, 0, 0]),
    "to": I([0, 2, 2, -1]),
    "flat": I([0, 4, -1]),
    "more": I([3, 1, 1, 1, 1]),
    "times": I([1, 2, 1, 2]),
    "factors": F([1, 1, 2, 1.5]),
}
UNARY = """Neg Relu Abs LeakyRelu ThresholdedRelu Reciprocal Sqrt Exp Log Erf Atan Tanh Sigmoid Softplus Softsign
    HardSigmoid HardSwish Elu Celu Selu Mish Gelu Floor Ceil Round Sign"""
COMPARISONS = ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]
FUNCTIONS = [
    *(f"y = {op}(x)" for op in UNARY.split()),
    *(
        f"y = {op}({operands})"
        for op in ("Add", "Sum", "Sub", "Mul", "Div", "Max", "Min", *COMPARISONS)
        for operands in ("x, c", "c, x", "x, x", "x, z")
    ),
    *(f"a = Less(x, c) b = Less(z, low) y = {op}(a, b)" for op in ("And", "Or", "Xor")),
    *(f"y = Cast <to = {to}> (x)" for to in (6, 9, 10, 11)),
    *(
        f"y = Pow({operands})"
        for operands in ("x, two", "x, three", "x, low", "x, high", "two, x", "x, z", "low, x", "x, x")
    ),
    "a = Floor(x) y = Mul(a, c)",
    "a = Less(x, c) y = Not(a)",
    "a = Less(z, c) y = Where(a, x, high)",
    "a = Less(z, c) y = Where(a, x, z)",
    "y = Clip(x, low, high)",
    "y = Clip(x, high, low)",
    "y = Clip(x, , high)",
    "y = PRelu(x, c)",
    "y = PRelu(x, z)",
    "y = LeakyRelu <alpha = -0.5> (x)",
    "y = ThresholdedRelu <alpha = -1.0> (x)",
    "y = HardSigmoid <alpha = -0.4, beta = 0.2> (x)",
    "y = Elu <alpha = -2.0> (x)",
    "y = Celu <alpha = 0.5> (x)",
    'y = Gelu <approximate = "tanh"> (x)',
    "y = BatchNormalization(x, gain, positive, gain, positive)",
    "y = QuantizeLinear(x, positive, zeros)",
    "a = QuantizeLinear(x, two) y = DequantizeLinear(a, high)",
    "a = QuantizeLinear(x, positive, zeros) y = DequantizeLinear(a, gain, zeros)",
    "a = Cast <to = 6> (x) b = Cast <to = 6> (high) d = Cast <to = 6> (two) e = Sub(a, b) y = Div(e, d)",
    'a = QuantizeLinear(x, high) b = Cast <to = 2> (two) y = BitShift <direction = "RIGHT"> (a, b)',
    "a = Clip(x, low, three) b = Cast <to = 7> (a) y = Gather(rows, b)",
    "y = q.Quant(x, c, low, three)",
    'y = q.Quant <rounding_mode = "FLOOR", signed = 0, narrow = 1> (x, c, high, two)',
    "y = q.BipolarQuant(x, c)",
    "y = q.Trunc(x, c, low, three, two)",
    "y = q.Trunc(x, high, low, three, three, two)",
    "y = q.FloatQuant(x, c, two, two, two, three)",
    "y = q.MultiThreshold <out_scale = -0.3, out_bias = 2.0> (x, table)",
]
MOVES = [
    *(f"y = {op}(x)" for op in ("Identity", "Dropout", "Flatten", "Transpose")),
    "y = Reshape(x, to)",
    "y = Flatten <axis = 3> (x)",
    "y = Unsqueeze(x, first)",
    "a = Unsqueeze(x, second) y = Squeeze(a, second)",
    "y = Transpose <perm = [0, 3, 1, 2]> (x)",
    "y = Slice(x, first, last, first)",
    "a, y = Split <axis = 1> (x)",
    "y = Gather <axis = 1> (x, picked)",
    "y = Expand(x, more)",
    "y = Tile(x, times)",
    "y = DepthToSpace <blocksize = 2> (x)",
    'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)',
    "a = Tile(x, twice) y = SpaceToDepth <blocksize = 2> (a)",
    "y = Resize(x, , factors)",
    "y = Upsample(x, doubling)",
    "y = Pad(x, pads)",
    "y = Pad(x, crop, high)",
    'y = Pad <mode = "reflect"> (x, pads)',
    "y = q.Im2Col <kernel_size = [2, 2], stride = [1, 2], pad_amount = [1, 0, 0, 1], pad_value = 3> (x)",
    "y = q.Im2Col <kernel_size = [2, 2], stride = [1, 1], dilations = [2, 1]> (x)",
]
PRODUCTS = [
    "y = Conv(x, conv)",
    "y = Conv <pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]> (x, conv, six)",
    'y = Conv <auto_pad = "SAME_LOWER", strides = [1, 2]> (x, conv)',
    "y = Conv <group = 2, pads = [1, 1, 0, 0]> (x, grouped, six)",
    "a = Reshape(x, flat) y = Conv <group = 2, pads = [2, 0], strides = [2]> (a, line)",
    "y = ConvTranspose(x, spread)",
    "y = ConvTranspose <strides = [2, 2], output_shape = [5, 8]> (x, spread)",
    *(f'y = ConvTranspose <strides = [2, 1], auto_pad = "SAME_{end}"> (x, spread)' for end in ("UPPER", "LOWER")),
    "y = ConvTranspose <group = 2, strides = [2, 3], pads = [0, 3, 1, 0], output_padding = [1, 2]> (x, spread, six)",
    "a = Reshape(x, flat) y = ConvTranspose <dilations = [2], strides = [3]> (a, line)",
    "y = MatMul(x, matrix)",
    "a = Flatten(x) y = Gemm <transB = 1, alpha = -0.5, beta = 2.0> (a, wide, six)",
    "a = Flatten <axis = 3> (x) y = Gemm(a, matrix)",
]
POOLS = [
    *(
        f"y = {op} <kernel_shape = [2, 3], {stated}> (x)"
        for op in ("MaxPool", "AveragePool")
        for stated in ("strides = [1, 2]", "pads = [1, 0, 1, 2]", "ceil_mode = 1, strides = [2, 3]")
    ),
    "y = MaxPool <kernel_shape = [2, 2], dilations = [1, 3], pads = [0, 1, 0, 1]> (x)",
    "y = AveragePool <kernel_shape = [2, 2], pads = [1, 1, 0, 0], count_include_pad = 1> (x)",
    'y = AveragePool <kernel_shape = [2, 2], auto_pad = "SAME_UPPER"> (x)',
    *(f"y = Global{op}Pool(x)" for op in ("Max", "Average")),
    *(f"y = Reduce{op} <axes = [1, -1], keepdims = {k}> (x)" for op in ("Max", "Min", "Mean") for k in (0, 1)),
    "y = ReduceSum <keepdims = 0> (x, second)",
    "y = ReduceSum(x)",
]
ROWWISE = [
    "y = Softmax <axis = 1> (x)",
    "y = LogSoftmax(x)",
    "y = LayerNormalization(x, row, row)",
    "y = ArgMax <axis = 2, select_last_index = 1> (x)",
    "y = ArgMin <axis = 1> (x)",
    "a, y = TopK <largest = 0> (x, second)",
]
OF_TWO = [
    "y = Concat <axis = 1> (x, z, x)",
    "y = Concat <axis = -1> (z, x)",
    "a = Transpose <perm = [0, 1, 3, 2]> (z) y = MatMul(x, a)",
]
EVERY = [*FUNCTIONS, *MOVES, *PRODUCTS, *POOLS, *ROWWISE, *OF_TWO]
CONSTANTS |= {"twice": I([1, 1, 2, 2]), "doubling": F([1, 1, 2, 2])}
OPSETS = {"Gelu": 20, "Mish": 18, "Upsample": 9}


def model_of(body, shape="2,4,3,5", dtype=F):
    opset = next((n for op, n in OPSETS.items() if op in body), 17)
    used = {name: data for name, data in CONSTANTS.items() if f" {name}," in body.replace("(", " ").replace(")", ",")}
    used = {name: data.astype(dtype) if data.dtype == F else data for name, data in used.items()}
    name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    y = "bool[] y" if "OrEqual" in body else "y"  # older releases of onnx infer no type for these
    return graph(f"({name}[{shape}] x, {name}[{shape}] z) => ({y}) {{ {body} }}", opset, **used)


def results(model, x, z):
    """Every tensor by name. Standard graphs go straight to onnxruntime."""
    names = [name for node in model.graph.node for name in node.output]
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    if any(node.domain for node in model.graph.node):
        found = run(model, x=x, z=z)
    else:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        found = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x, "z": z})
    return {"x": x, "z": z, **dict(zip(names, found, strict=True))}


def last_op(body, x=None, z=None):
    """The kind of the node that makes y, that tensor, and what onnxruntime gives."""
    model, rng = model_of(body), np.random.default_rng(1)
    x, z = (F(rng.integers(-12, 13, SHAPE) / 4) if given is None else given for given in (x, z))
    (y,) = Network.of(model).outputs
    return kind_of(y.producer()), y, results(model, x, z)


def test_every_entry_has_a_case():
    assert {model_of(body).graph.node[-1].op_type for body in EVERY} >= set(kinds.STANDARD)


@pytest.mark.parametrize("body", FUNCTIONS)
def test_a_function_gives_onnxruntimes_values(body):
    op, _, found = last_op(body)
    assert isinstance(op, Elementwise)
    tensors = {value: found[value.name].reshape(*SHAPE, *[1] * op.trailing) for value in op.data}
    operands = [np.asarray(item if isinstance(item, np.ndarray) else tensors[item], op.dtype) for item in op.operands]
    with np.errstate(all="ignore"):
        ours, wanted = np.asarray(op.function.apply(*operands), np.float64), found["y"].astype(np.float64)
    np.testing.assert_allclose(ours, wanted, *((0, 0) if op.function.as_numpy else (1e-5, 1e-5)))
    if op.line is not None:
        np.testing.assert_allclose(op.line[0] * tensors[op.data[0]] + op.line[1], wanted, 1e-5, 1e-5)
    if op.function.lattice and (lattice := op.function.lattice(*operands)):
        n = (wanted - lattice[1]) / lattice[0]
        np.testing.assert_allclose(n, np.rint(n), atol=1e-5)


@pytest.mark.parametrize(
    "body", [body for body in FUNCTIONS if body.startswith("y") and "z)" not in body and "Pow(x, x" not in body]
)
def test_a_function_is_monotonic_between_its_turns(body):
    op = last_op(body)[0]
    x = np.linspace(-4, 4, 1601).reshape(-1, 1, 1, 1)
    operands = [item.astype(np.float64) if isinstance(item, np.ndarray) else x for item in op.operands]
    with np.errstate(all="ignore"):
        y = np.asarray(op.function.apply(*operands), np.float64)
        piece = sum((np.sign(x - np.nan_to_num(turn, nan=9)) for turn in op.function.turns(*operands)), 0 * y)
        rises = np.where(piece[1:] == piece[:-1], np.diff(y, axis=0), 0)
    for number in np.unique(piece[piece == piece]):
        within = np.nan_to_num(np.where(piece[1:] == number, rises, 0))
        assert not ((within > 1e-12).any(axis=0) & (within < -1e-12).any(axis=0)).any()


@pytest.mark.parametrize("body", [f"y = {op}(x)" for op in UNARY.split()])
def test_bounds_are_tight(body):
    x = F(np.linspace(0.25 if "Sqrt" in body or "Log" in body or "Rec" in body else -3, 2, 120).reshape(SHAPE))
    op, _, found = last_op(body, x)
    span = np.float64(x.min()), np.float64(x.max())
    low, high = elementwise.bounds(
        op.function, [item if isinstance(item, np.ndarray) else span for item in op.operands]
    )
    np.testing.assert_allclose([low, high], [found["y"].min(), found["y"].max()], atol=0.02)


@pytest.mark.parametrize("body", MOVES)
def test_a_move_picks_and_carries_as_onnxruntime_does(body):
    for axis in range(4):
        numbers = F(10 + np.arange(SHAPE[axis])).reshape(-1, *[1] * (3 - axis))
        move, y, found = last_op(body, np.broadcast_to(numbers, SHAPE).copy())
        assert isinstance(move, Move)
        source, picks = found[move.x.name], move.picks(y)
        carried = move.carry(numbers if move.x.name == "x" else source, y)
        assert ((carried == found["y"]) | (picks == PADDING)).all()
    found = last_op(body, F(10 + np.arange(120)).reshape(SHAPE))[2]
    assert_same(np.append(found[move.x.name], F(move.fill or 0))[picks], found["y"])


@pytest.mark.parametrize("body", PRODUCTS)
def test_a_product_in_normal_form_gives_the_same_sums(body):
    product, y, found = last_op(body)
    assert isinstance(product, Product)
    sums = product.apply(found[product.x.name][None], product.weights, found["y"].shape)[0]
    assert_same(F(product.gain * sums + product.bias), found["y"])
    if product.output_axis is not None:
        assert constant(y.producer().inputs[1]).shape[product.output_axis] == found["y"].shape[product.axis]


@pytest.mark.parametrize("body", POOLS)
def test_a_pool_reduces_its_windows(body):
    pool, _, found = last_op(body)
    assert isinstance(pool, Pool)
    assert not pool.may_be_empty
    windows, axes = pool.view(found["x"], np.nan)
    ours = {"max": np.nanmax, "min": np.nanmin}.get(pool.takes, np.nansum)(windows, axis=axes).reshape(found["y"].shape)
    if pool.takes == "mean":
        ours = ours / (pool.size if pool.counts_padding else pool.counts())
    np.testing.assert_allclose(ours, found["y"], atol=1e-6)


@pytest.mark.parametrize("body", ROWWISE)
def test_a_rowwise_op_ignores_a_shift_along_its_axes_only(body):
    op, y, found = last_op(body)
    assert isinstance(op, Rowwise)
    assert op.y is y
    for axis in range(4):
        shift = F(2 * np.arange(SHAPE[axis])).reshape(-1, *[1] * (3 - axis))
        assert np.allclose(last_op(body, found["x"] + shift)[2]["y"], found["y"], atol=1e-4) == (axis not in op.axes)


def test_joins_and_products_of_two_tensors():
    join, _, found = last_op(OF_TWO[0])
    assert isinstance(join, Join)
    assert_same(join.carry([found[part.name] for part in join.parts]), found["y"])
    product = last_op(OF_TWO[2])[0]
    assert isinstance(product, MatrixProduct)
    assert product.length == SHAPE[3]


def _on_channels(*numbers):
    return np.reshape(numbers, (4, 1, 1))


# What both inputs are assumed to hold: scale, bias, low, high and whether n is whole.
HELD = {
    "exact": (0.25, -0.5, -6, 9, True),
    "rounded": (0.3, 0.1, 0, 7, True),
    "by channel": (_on_channels(0.5, -0.25, 2, 0), _on_channels(1, 0.5, -3, 2), _on_channels(-3, 0, 1, 0), 3, True),
    "negative": (1, 0, -9, -2, True),
    "small": (1, 0, 0.125, 1, False),
    "real": (1, 0, -2.5, 40, False),
    "large": (1, 0, -(2**15), 2**15 - 1, True),
}
SPECIAL = [np.inf, -np.inf, 0.0, -0.0, 3e38, -3e38, 1e-45, 1, -1.5, 1234567]


def assert_facts_hold(model, held, dtype=F):
    network, rng = Network.of(model), np.random.default_rng(2)
    if isinstance(held, list):
        draws, assumed = F(rng.choice(held, (2, 2, *SHAPE))), Scaled(nan=bool(np.isnan(held).any()))
    else:
        scale, bias, low, high, is_whole = held
        shares = [rng.random((2, *SHAPE)), *rng.integers(0, 2, (2, 2, *SHAPE)), *np.indices((2, 2, *SHAPE))[0]]
        ideal = np.array([scale * (np.rint if is_whole else F)(low + s * (high - low)) + bias for s in shares])
        draws = ideal.astype(dtype)
        error = np.abs(draws - ideal).max() + 1e-14 * (ideal != F(ideal)).any()  # `ideal` is rounded too
        assumed = Scaled.of(scale, bias, low, high, error, whole=is_whole, nan=False)
    facts = Facts(dict.fromkeys(network.inputs, assumed))
    for x, z in draws:
        found = results(model, x, z)
        for node in network.model.graph:
            for value in (value for value in node.outputs if value.name in found):
                assert_described(facts[value], found[value.name])


@pytest.mark.parametrize("body", EVERY)
def test_facts_hold(body):
    for held in (*HELD.values(), SPECIAL, [np.nan, *SPECIAL]):
        if isinstance(held, tuple) or "Gather(rows" not in body:  # NaN is no index
            assert_facts_hold(model_of(body), held)


@pytest.mark.parametrize("body", [*MOVES, *PRODUCTS, *POOLS, *ROWWISE, *OF_TWO])
def test_facts_hold_with_free_axes(body):
    for shape in ("N,4,3,5", "N,4,H,W"):
        assert_facts_hold(model_of(body, shape), HELD["by channel"])


OF_ANY_TYPE = [
    *(f"y = {op}(x, {other})" for op in ("Add", "Sub", "Mul", "Max") for other in ("z", "three")),
    *(f"y = {op}(x)" for op in ("Neg", "Abs", "Sign", "ReduceSum", "ReduceMean", "ReduceMax")),
    *(f"y = Cast <to = {to}> (x)" for to in (1, 2, 3, 10)),
    "y = Div(x, two)",
    "y = Clip(x, low, three)",
    "y = Pad(x, pads, three)",
    "y = MatMul(x, matrix)",
    "a = Mul(x, x) y = Mul(a, x)",
    OF_TWO[2],
]


@pytest.mark.parametrize("dtype", [np.int32, np.float16, np.float64])
@pytest.mark.parametrize("body", OF_ANY_TYPE)
def test_facts_hold_for_other_types(body, dtype):
    for name in ("negative", "large", *(("exact", "rounded") if dtype is not np.int32 else ())):
        assert_facts_hold(model_of(body, dtype=dtype), HELD[name], dtype)
