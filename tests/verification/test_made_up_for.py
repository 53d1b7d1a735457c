"""Correct rewrites in which one layer differs and the next makes up for it. They may go unproved, but are no fault."""

import itertools

import numpy as np
import pytest

import mtop
from tests.helpers import run
from tests.ops.finn.cases import integers
from tests.verification.test_pair_kinds import F, Net, T, V, W, plus

TAIL = "back = MatMul(both, w) y = q.MultiThreshold(back, t)"
EVERY_INPUT = F(list(itertools.product(range(-2, 2), repeat=6)))[:, None]


def net(middle, **constants):
    return Net("float[1,6] x", f"fc = MatMul(x, v) {middle}", "INT2", **constants)


def pairs():
    two = net(
        f"a = q.MultiThreshold(fc, t) c = q.MultiThreshold(fc, t2) both = Concat <axis = 1> (a, c) {TAIL}",
        w=np.vstack([W, W]),
        t2=T + 1,
    )
    yield "merged thresholds", two, net(f"both = q.MultiThreshold(fc, t2) {TAIL}", t2=np.sort(np.hstack([T, T + 1])))
    halves = net(f"p = Relu(fc) n = Neg(fc) m = Relu(n) both = Concat <axis = 1> (p, m) {TAIL}", w=np.vstack([W, -W]))
    yield "both halves of a sum", halves, net(f"both = Identity(fc) {TAIL}")
    levels = "a = q.MultiThreshold(fc, t)"
    ranked = net("a = q.MultiThreshold <out_bias = -4.0> (fc, t) z = Identity(a) y = ArgMax <axis = 1> (z)")
    for op in ("Sigmoid", "LeakyRelu", "Softmax"):
        curved = ranked.but("z = Identity(a)", f"curve = {op}(a) z = Flatten(curve)")
        yield f"{op} before a ranking", curved, ranked
    wide = net("n = Cast <to = 3> (x) s = MatMulInteger(n, bytes) y = Cast <to = 1> (s)", bytes=np.int8(V))
    yield (
        "an idle Clip behind an unknown op",
        wide.but("y = Cast <to = 1> (s)", "f = Cast <to = 1> (s) y = Min(f, top)", top=1e3),
        wide,
    )
    planes = """h = Div(a, two) high = Floor(h) twice = Mul(high, two) low = Sub(a, twice)
        both = Concat <axis = 1> (high, low)"""
    yield (
        "bit planes",
        net(f"{levels} both = Identity(a) {TAIL}"),
        net(f"{levels} {planes} {TAIL}", w=np.vstack([2 * W, W])),
    )
    once = net(f"bit = q.MultiThreshold(fc, t2) both = Mul(bit, x) {TAIL}", t2=[[1]])
    yield "a bit applied twice", once, once.but("both = Mul(bit, x)", "some = Mul(bit, x) both = Mul(some, bit)")
    remainder = net(f"{levels} rest = Mod <fmod = 1> (a, two) both = Sub(a, rest) {TAIL}")
    yield (
        "even levels",
        remainder,
        net(f"both = q.MultiThreshold <out_scale = 2.0> (fc, t2) {TAIL}", t2=T[:, 1::2].copy()),
    )


PAIRS = {name: (a.model(), b.model()) for name, a, b in pairs()}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", PAIRS)
def test_graphs_that_agree_on_every_input_are_not_different(name, order):
    original, transformed = PAIRS[name][::order]
    np.testing.assert_array_equal(run(original, x=EVERY_INPUT), run(transformed, x=EVERY_INPUT))
    report = mtop.verify(original, transformed)
    assert report.verdict != "different", str(report)


def test_a_pool_of_zero_padding_may_cross_a_relu():
    text = "a = {}(x{}) c = {}(a{}) y = {}(c{})"
    pad, relu, pool = ("Pad", ", pads"), ("Relu", ""), ("MaxPool <kernel_shape = [3, 3]>", "")
    orders = (*relu, *pad, *pool), (*pad, *pool, *relu)
    pair = (Net("float[1,2,4,4] x", text.format(*order), "INT3", pads=np.int64([0, 0, 1, 1] * 2)) for order in orders)
    assert mtop.verify(*(one.model() for one in pair)).ok


def test_a_product_folded_into_an_embedding_is_no_fault_but_a_wrong_entry_cannot_pass():
    table = integers(9, -8, 8, 40, 6)
    original = Net("int64[1,3] x", "row = Gather(e, x) y = MatMul(row, v)", e=table).model()
    folded, wrong = (
        Net("int64[1,3] x", "y = Gather(e, x)", e=e).model() for e in (table @ V, plus(table @ V, (39, 1)))
    )
    assert mtop.verify(original, folded).verdict == "inconclusive"
    assert mtop.verify(original, wrong).verdict == "different"
    assert mtop.verify(original, wrong, np.zeros((1, 3), np.int64)).verdict == "different"


def test_faults_in_two_layers_in_a_row_do_not_excuse_each_other():
    right = net(f"both = q.MultiThreshold(fc, t2) {TAIL}", t2=T)
    report = mtop.verify(right.model(), right.but(t2=plus(T, (2, 3), 2), w=plus(W, (4, 1))).model())
    assert (report.verdict, report.first.transformed, report.first.kind) == ("different", "both", "threshold")


def test_a_shift_is_a_division_that_rounds_down():
    shift = 'n = Cast <to = 2> (a) half = BitShift <direction = "RIGHT"> (n, bits) both = Cast <to = 1> (half)'
    shifted = net(f"a = q.MultiThreshold(fc, t) {shift} {TAIL}", bits=np.uint8(1))
    divided = shifted.but(shift, "half = Div(a, two) both = Floor(half)")
    assert mtop.verify(shifted.model(), divided.model()).proved
    assert mtop.verify(shifted.model(), divided.but("Floor", "Ceil").model()).verdict == "different"
