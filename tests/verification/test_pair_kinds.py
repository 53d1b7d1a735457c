"""One small pair for each kind of correct rewrite and of fault. Each node is named after its first output."""

import numpy as np
import pytest

import mtop
from tests.helpers import graph, set_label
from tests.ops.finn.cases import FINN, integers

F = np.float32
V, W, R, LAST = (integers(k, -3, 4, *shape) for k, shape in enumerate([(6, 6), (6, 6), (6, 6), (6, 4)]))
K, L, JOINED = integers(4, -2, 3, 3, 2, 3, 3), integers(5, -2, 3, 3, 3, 3, 3), integers(6, -2, 3, 3, 6, 3, 3)
T, U = (np.cumsum(integers(k, 2, 9, rows, 7), axis=1) - 20 for k, rows in ((7, 6), (8, 3)))
BIAS, ORDER = F([0.31, -0.23, 0.12, 0.47]), np.array([3, 0, 5, 1, 2, 4])
NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "four": 4, "eight": 8, "quarter": 0.25, "step": 0.37}
CONSTANTS = NUMBERS | {"v": V, "w": W, "r": R, "l": LAST, "t": T, "u": U, "k": K, "k2": L, "j": JOINED, "b": BIAS}
UNSIGNED, SAME, HALVING = "q.Quant <signed = 0>", "pads = [1, 1, 1, 1]", "kernel_shape = [2, 2], strides = [2, 2]"
REWRITES, FAULTS = {}, {}


class Net:
    """A graph as text, from which others are made by replacing text and constants."""

    def __init__(self, inputs, body, label=None, opset=13, outputs="y", **constants):
        self.text, self.label, self.opset = f"({inputs}) => ({outputs}) {{ {body} }}", label, opset
        self.constants = CONSTANTS | constants

    def but(self, *replacements, **constants):
        other = Net("", "", self.label, self.opset, **self.constants | constants)
        other.text = self.text
        for old, new in zip(replacements[::2], replacements[1::2], strict=True):
            assert other.text.count(old) == 1, old
            other.text = other.text.replace(old, new)
        return other

    def model(self):
        read = {name for node in graph(self.text).graph.node for name in node.input}
        model = graph(self.text, self.opset, **{name: data for name, data in self.constants.items() if name in read})
        for node in model.graph.node:
            node.name = node.output[0]
        return set_label(model, "x", self.label) if self.label else model


def plus(array, index, amount=1):
    changed = array.copy()
    changed[index] += amount
    return changed


def rewrite(name, original, transformed):
    REWRITES[name] = original, transformed


def fault(name, original, transformed, place, kind, *words, channel=None):
    """`place` is a node or an output of the transformed graph, and `words` are in the cause."""
    FAULTS[name] = original, transformed, place, kind, words, channel


def even_thresholds(low, high, step):
    """The least whole sum that rounds to each level above the lowest, by trying all."""
    sums = np.arange(-4000, 4000)
    levels = np.rint(sums / step).clip(low, high)
    return F([[sums[levels >= level][0] for level in range(low + 1, high + 1)]])


HEAD = "last = MatMul(act, l) scaled = Mul(last, step) y = Add(scaled, b)"
CHAIN = Net("float[1,6] x", f"fc = MatMul(x, v) act = q.MultiThreshold(fc, t) {HEAD}", "INT4")
IMAGE = "float[1,2,6,6] x"
FRONT = f"conv = Conv <{SAME}> (x, k) first = q.MultiThreshold(conv, u)"
PADDED = Net(IMAGE, f"{FRONT} again = Conv <{SAME}> (first, k2) act = q.MultiThreshold(again, u) y = Neg(act)", "INT3")


def chains():
    fault("one weight", CHAIN, CHAIN.but(v=plus(V, (3, 1))), "act", "weights", "'fc'", channel=1)
    fault("one last weight", CHAIN, CHAIN.but(l=plus(LAST, (3, 2))), "y", "weights", "'last'", "channel 2")
    rare = CHAIN.but(t=np.where(np.arange(6)[:, None] == 1, F(7 * np.abs(V[:, 1]).sum() - 7 + np.arange(7)), T))
    fault("a weight of a rare channel", rare, rare.but(v=plus(V, (3, 1), 3)), "act", "weights", "'fc'", channel=1)

    permuted = CHAIN.but(v=V[:, ORDER], t=T[ORDER], l=LAST[ORDER])
    rewrite("permuted channels", CHAIN, permuted)
    wrong = permuted.but(t=plus(T, (5, 3))[ORDER])
    fault("a permuted threshold", CHAIN, wrong, "act", "threshold", "threshold 3 of channel 5", channel=5)
    negated = CHAIN.but(
        "q.MultiThreshold", "q.MultiThreshold <out_scale = -1.0, out_bias = 7.0>", v=-V, t=1 - T[:, ::-1]
    )
    rewrite("negated channels", CHAIN, negated)
    unread = CHAIN.but(l=LAST * F(np.arange(6) < 5)[:, None])
    rewrite("a pruned channel", unread, CHAIN.but(v=V[:, :5], t=T[:5], l=LAST[:5]))
    twice = [0, 1, 2, 3, 4, 5, 0]
    rewrite(
        "a copied channel", CHAIN, CHAIN.but(v=V[:, twice], t=T[twice], l=np.vstack([plus(LAST, 0, -1), F([1] * 4)]))
    )

    two = Net(
        "float[1,6] x, float[1,6] z",
        f"""a = q.Quant(x, step, zero, four) c = q.Quant(z, step, zero, four) p = MatMul(a, v) o = MatMul(c, w)
        s = Add(p, o) act = q.Quant(s, wide, zero, four) {HEAD}""",
        wide=0.37 * 5,
    )
    stacked = two.but("p = MatMul(a, v) o = MatMul(c, w)", "both = Concat <axis = 1> (a, c)", v=np.vstack([V, W]))
    stacked = stacked.but("Add(p, o)", "MatMul(both, v)")
    rewrite("two inputs", two, stacked)
    fault("two inputs swapped", two, stacked.but("(a, c)", "(c, a)"), "act", None)


def residuals():
    body = f"""left = MatMul(x, v) inner = q.MultiThreshold(left, t) back = MatMul(inner, w) right = MatMul(x, r)
        sum = Add(back, right) act = q.MultiThreshold(sum, t) {HEAD}"""
    net = Net("float[1,6] x", body, "INT4")
    layers = net.but("Add(back", f"{FINN}.ElementwiseAdd(back", "Mul(last, step)", f"{FINN}.ElementwiseMul(last, step)")
    rewrite("a residual in hardware layers", net, layers)
    fault("a shortcut's weight", net, net.but(r=plus(R, (3, 2))), "act", "weights", "'right'", channel=2)
    fault("a zeroed shortcut", net, net.but(r=R * F(np.arange(6) != 1)), "act", "weights", "'right'", channel=1)
    wrong = net.but("(sum, t)", "(sum, t2)", t2=plus(T, (2, 6)))
    fault("a threshold after a residual", net, wrong, "act", "threshold", "threshold 6 of channel 2", channel=2)

    direct = net.but(
        "back = MatMul(inner, w)",
        "p = MatMul(inner, w) back = q.MultiThreshold(p, t)",
        "(back, right)",
        "(back, inner)",
    )
    fault("a shortcut that is lost", direct, direct.but("Add(back, inner)", "Identity(back)"), "act", "wiring")

    quant = net.but("act = q.MultiThreshold(sum, t)", f"n = {UNSIGNED}(sum, four, zero, four) act = Div(n, four)")
    table = net.but("(sum, t)", "(sum, t2)", t2=even_thresholds(0, 15, 4))
    rewrite("ties after a residual, to even", quant, table)
    fault("ties after a residual, up", quant, table.but(t2=[4 * np.arange(15) + 2]), "act", "tie", "rounds to even")

    fork = Net(
        "float[1,6] x", "fc = MatMul(x, v) act = q.MultiThreshold(fc, t) p = MatMul(act, w) y = Add(p, act)", "INT4"
    )
    copied = fork.but("y = Add(p, act)", "copy = q.MultiThreshold(fc, t2) y = Add(p, copy)", t2=T)
    rewrite("an activation copied for a fork", fork, copied)
    fault("the copy's threshold", fork, copied.but(t2=plus(T, (2, 4))), "copy", "threshold", channel=2)

    body = """fc = MatMul(x, v) n = q.MultiThreshold(fc, t) s = Mul(n, quarter) z = Mul(x, quarter) sum = Add(s, z)
        act = q.MultiThreshold(sum, t) p = MatMul(s, w) side = q.MultiThreshold(p, t) y = Add(act, side)"""
    scaled = Net("float[1,6] x", body, "INT4")
    moved = scaled.but("z = Mul(x, quarter) sum = Add(s, z)", "z = Add(n, x) sum = Mul(z, quarter)")
    rewrite("a scale moved past a residual", scaled, moved)
    fault("a side branch lost that scale", scaled, moved.but("MatMul(s, w)", "MatMul(n, w)"), "side", "scale")


def joins():
    body = f"""{FRONT} other = Conv <{SAME}> (first, k2) second = q.MultiThreshold(other, u)
        join = Concat <axis = 1> (first, second) mix = Conv <{SAME}> (join, j) y = q.MultiThreshold(mix, u)"""
    net = Net(IMAGE, body, "INT3")
    swapped = net.but("(first, second)", "(second, first)")
    rewrite("a join swapped with its weights", net, swapped.but(j=np.roll(JOINED, 3, axis=1)))
    fault("the order of a join", net, swapped, "y", "join", "'join'")
    split = net.but(
        "(join, j)", "(whole, j)", "mix =", "c, d = Split <axis = 1> (join) whole = Concat <axis = 1> (c, d) mix ="
    )
    rewrite("a split that is joined again", net, split)


def borders():
    pad = "padded = Pad(first, pads, fill) again = Conv(padded, k2)"
    shifted = PADDED.but("first = q.MultiThreshold", "first = q.MultiThreshold <out_bias = -4.0>")
    moved = PADDED.but(f"again = Conv <{SAME}> (first, k2)", pad, "(again, u)", "(again, u2)")
    moved = moved.but(pads=np.int64([0, 0, 1, 1] * 2), fill=4, u2=U + 4 * L.sum(axis=(1, 2, 3))[:, None])
    rewrite("a bias moved with the padding", shifted, moved)
    fault("a bias moved without the padding", shifted, moved.but(fill=0), "act", "border")

    body = f"""signs = q.BipolarQuant(x, one) conv = Conv <{SAME}> (signs, k) y = q.MultiThreshold(conv, u)"""
    signs = Net(IMAGE, body, k=np.where(K < 0, F(-1), F(1)), u=U / 2)
    bits = signs.but(f"conv = Conv <{SAME}> (signs", "padded = Pad(signs, pads, fill) conv = Conv(padded")
    fault("padded signs", signs, bits.but(pads=np.int64([0, 0, 1, 1] * 2), fill=-1), "y", "border")

    biased = PADDED.but("(x, k)", "(x, k, c)", c=[3, -2, 5])
    window = 'kernel_size = [3, 3], stride = [1, 1], pad_amount = [1, 1, 1, 1], input_shape = "(1,6,6,2)"'
    product = f"""turned = Transpose <perm = [0, 2, 3, 1]> (x) patches = q.Im2Col <{window}> (turned)
        product = MatMul(patches, flat) sums = Add(product, c) conv = Transpose <perm = [0, 3, 1, 2]> (sums)"""
    lowered = biased.but(f"conv = Conv <{SAME}> (x, k, c)", product, flat=K.transpose(2, 3, 1, 0).reshape(18, 3))
    rewrite("a lowered convolution", biased, lowered)
    fault(
        "a lowered convolution without its bias",
        biased,
        lowered.but("Add(product, c)", "Identity(product)"),
        "first",
        "bias",
    )

    gain, shift = F([0.7, -1.3, 0.9]), F([0.41, -0.27, 1.13])
    norm = PADDED.but(
        "first = q.MultiThreshold(conv",
        "n = BatchNormalization <epsilon = 0.0> (conv, g, s, m, e) first = q.MultiThreshold(n",
    )
    norm = norm.but(g=gain, s=shift, m=[0] * 3, e=[1] * 3)
    rewrite("a folded normalization", norm, biased.but(k=K * gain[:, None, None, None], c=shift))


def pools():
    body = f"{FRONT} mean = AveragePool <{HALVING}> (first) y = {UNSIGNED}(mean, one, zero, three)"
    mean = Net(IMAGE, body, "INT3")
    table = mean.but(f"{UNSIGNED}(mean, one, zero, three)", "q.MultiThreshold(mean, t)", t=even_thresholds(0, 7, 4) / 4)
    rewrite("ties of an average, to even", mean, table)
    fault("ties of an average, up", mean, table.but(t=[np.arange(7) + 0.5]), "y", "tie", "rounds to even")

    floor = 'sum = Mul(mean, four) y = q.Trunc <rounding_mode = "FLOOR"> (sum, one, zero, six, four)'
    trunc = mean.but(f"y = {UNSIGNED}(mean, one, zero, three)", floor, six=6)
    integer = "q.QuantAvgPool2d <kernel = 2, stride = 2, ibits = 4, obits = 4, signed = 0> (first)"
    rewrite("an integer pool", trunc, Net(IMAGE, f"{FRONT} y = {integer}", "INT3"))
    fault("Trunc's rounding", trunc, trunc.but("FLOOR", "ROUND"), "y", None)

    window = "kernel_shape = [3, 3], strides = [2, 2]"
    padded = Net(IMAGE, f"{FRONT} y = MaxPool <{window}, {SAME}> (first)", "INT3", pads=np.int64([0, 0, 1, 1] * 2))
    repeated = padded.but("y = ", 'wide = Pad <mode = "edge"> (first, pads) y = ', f", {SAME}> (first)", "> (wide)")
    rewrite("edges repeated before a MaxPool", padded, repeated)

    whole = Net(IMAGE, f"{FRONT} mean = GlobalAveragePool(first) y = {UNSIGNED}(mean, step, zero, eight)", "INT3")
    narrow = whole.but(f"y = {UNSIGNED}(mean", f"narrow = Clip(mean, zero, top) y = {UNSIGNED}(narrow", top=6)
    fault("a global pool that saturates", whole, narrow, ("narrow", "y"), None)

    body = f"scaled = Mul(x, rows) pool = MaxPool <{HALVING}> (scaled) y = q.MultiThreshold(pool, t)"
    rows = Net(IMAGE, body, rows=F([1, 1, 2, 2, 4, 4])[:, None], t=T[:2] / 16)
    after = Net(IMAGE, f"pool = MaxPool <{HALVING}> (x) scaled = Mul(pool, rows) y = q.MultiThreshold(scaled, t)")
    after = after.but(rows=F([1, 2, 4])[:, None], t=T[:2] / 16)
    fault("a pool across a scale of the rows", rows.but(rows=F([1, 3, 2, 5, 4, 7])[:, None]), after, "y", None)
    rewrite("a pool across a scale of its windows", rows, after)
    early = Net(
        IMAGE, f"conv = Conv <{SAME}> (x, k) pool = MaxPool <{HALVING}> (conv) y = q.MultiThreshold(pool, u)", "INT3"
    )
    late = Net(IMAGE, f"{FRONT} y = MaxPool <{HALVING}> (first)", "INT3")
    rewrite("a pool across thresholds", early, late)
    fault("a smaller window", early, late.but("kernel_shape = [2, 2]", "kernel_shape = [2, 1]"), ("first", "y"), "pool")

    resize = 'Resize <mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'
    tail = f"again = Conv <{SAME}> (big, k2) y = q.MultiThreshold(again, u)"
    net = Net(IMAGE, f"{FRONT} big = {resize}(first, roi, by) {tail}", "INT3", by=[1, 1, 1.5, 1.5], roi=[])
    past = net.but(
        "first = q.MultiThreshold(conv, u) big",
        "first",
        "(first, roi, by)",
        "(conv, roi, by) big = q.MultiThreshold(first, u)",
    )
    rewrite("thresholds past a resize", net, past)
    enlarged = Net(IMAGE, f"{FRONT} big = {resize}(first, roi, by) y = MaxPool <{window}> (big)", "INT3", roi=[])
    folded = Net(IMAGE, f"{FRONT} y = MaxPool <kernel_shape = [2, 2]> (first)", "INT3")
    rewrite("a resize folded into a pool", enlarged.but(by=[1, 1, 2, 2]), folded)
    fault("a resize's rounding", net, net.but('"floor"', '"round_prefer_ceil"'), "y", "wiring", "'big'")


def quantizers():
    def between(text, **constants):
        return CHAIN.but("act = q.MultiThreshold(fc, t)", text, **constants)

    quant = between("act = q.Quant(fc, three, zero, four)")
    qcdq = "n = QuantizeLinear(fc, three, z) clip = Clip(n, low, high) act = DequantizeLinear(clip, three, z)"
    qcdq = between(qcdq, z=np.int8(0), low=np.int8(-8), high=np.int8(7))
    table = between("act = q.MultiThreshold <out_scale = 3.0, out_bias = -24.0> (fc, t)", t=even_thresholds(-8, 7, 3))
    rewrite("QCDQ for Quant", quant, qcdq)
    rewrite("thresholds for QCDQ", qcdq, table)
    fault("a narrow QCDQ", quant, qcdq.but(low=np.int8(-7)), "clip", "threshold", "threshold 0")

    rewrite(
        "an idle quantizer removed",
        between("n = q.Quant(fc, three, zero, four) act = q.Quant(n, three, zero, eight)"),
        quant,
    )
    sums = np.arange(-200, 200)
    levels = np.rint(np.rint(sums / 3).clip(-128, 127) * 3 / 8).clip(-8, 7)
    fused = table.but(
        "3.0, out_bias = -24.0", "8.0, out_bias = -64.0", t=[[sums[levels >= n][0] for n in range(-7, 8)]]
    )
    rewrite(
        "fused quantizers", between("n = q.Quant(fc, three, zero, eight) act = q.Quant(n, eight, zero, four)"), fused
    )
    saturating = between("n = q.MultiThreshold(fc, t) sum = Add(n, x) act = q.Quant(sum, one, zero, four)")
    removed = between("n = q.MultiThreshold(fc, t) act = Add(n, x)")
    fault("a saturating quantizer removed", saturating, removed, "y", "missing", "'act'")

    wide = Net("float[1,6] x", "y = q.Quant(x, fine, zero, bits)", fine=2**-6, bits=16)
    fault("a wide quantizer narrowed", wide, wide.but(bits=13), "y", None)

    edges = (np.arange(-8, 7) + 0.5) * 0.2
    inverses = {
        "LeakyRelu <alpha = 0.125>": np.where(edges < 0, edges * 8, edges),
        "Selu <alpha = 1.75, gamma = 1.0>": np.where(edges < 0, np.log1p(edges / 1.75), edges),
    }
    for op, inverse in inverses.items():
        original = between(f"s = Mul(fc, gain) f = {op}(s) act = q.Quant(f, fifth, zero, four)", gain=0.0413, fifth=0.2)
        rows = np.tile(F(np.ceil(inverse / 0.0413)), (6, 1))
        absorbed = between("n = q.MultiThreshold <out_bias = -8.0> (fc, t) act = Mul(n, fifth)", t=rows, fifth=0.2)
        rewrite(f"an absorbed {op.split()[0]}", original, absorbed)
        wrong = absorbed.but(t=plus(rows, (2, 12), 2))
        fault(f"a threshold behind {op.split()[0]}", original, wrong, "n", "threshold", "threshold 12 of", channel=2)


def attention():
    body = """p = MatMul(x, v) query = q.MultiThreshold <axis = 2> (p, t) o = MatMul(x, w)
        key = q.MultiThreshold <axis = 2> (o, t) turned = Transpose <perm = [0, 2, 1]> (key)
        scores = MatMul(query, turned) n = q.MultiThreshold <axis = 2> (scores, s) temper = Mul(n, quarter)
        soft = Softmax <axis = -1> (temper) act = q.Quant <signed = 0> (soft, fine, zero, four) y = MatMul(act, key)"""
    net = Net("float[1,4,6] x", body, "INT4", s=[[-30.5, -2.5, 20.5, 45.5, 70.5, 99.5, 130.5]], fine=0.0613)
    rewrite("thresholds rounded and clipped after a product", net, net.but(s=[[0, 0, 21, 46, 71, 100, 131]]))
    fault("the temperature", net, net.but(quarter=0.255), "act", "scale")
    seen = np.tril(np.ones((4, 4), bool))
    added = net.but("soft = Softmax <axis = -1> (temper)", "masked = Add(temper, mask) soft = Softmax(masked)")
    added = added.but(mask=np.where(seen, 0, -1e9).tolist(), quarter=0.2513)
    rewrite("a mask of another size", added, added.but(mask=np.where(seen, 0, -1e4).tolist()))
    rewrite("a mask by Where", added, added.but("Add(temper, mask)", "Where(seen, temper, mask)", seen=seen))
    fault(
        "a mask that shows one more",
        added,
        added.but(mask=np.where(seen | np.eye(4, k=1, dtype=bool), 0, -1e9).tolist()),
        "act",
        None,
    )

    # The third class is never read, and wins only at one corner of the inputs.
    body = "fc = MatMul(x, l) s = Add(fc, b) soft = Softmax(s) y = Gather <axis = 1> (soft, read)"
    weights = np.column_stack([integers(0, -3, 4, 16, 2), F([4, -4] * 8)])
    hidden = Net("float[1,16] x", body, "INT4", l=weights, b=[0, 0, -380], read=np.int64([0, 1]))
    fault("a class that rarely wins", hidden, hidden.but(l=weights * F([1, 1, 0])), "y", None)


def filters():
    """Faults in whole filters, and faults behind correct rewrites that change which elements pair up."""
    kernels = integers(12, -7, 8, 6, 3, 3, 3)
    net = PADDED.but("(again, u)", "(again, t)", k2=kernels, t=8 * T)
    edits = {
        "copied": (kernels[[0, 1, 2, 3, 3, 5]], 4),
        "swapped": (kernels[[0, 2, 1, 3, 4, 5]], None),
        "negated": (kernels * F([1, 1, -1, 1, 1, 1])[:, None, None, None], 2),
        "reversed": (np.concatenate([kernels[:1, ::-1], kernels[1:]]), 0),
        "transposed": (kernels.swapaxes(2, 3).copy(), None),
    }
    for name, (edited, channel) in edits.items():
        fault(f"filters {name}", net, net.but(k2=edited), "act", "weights", "'again'", channel=channel)

    larger = net.but("y = Neg(act)", "y = Resize(act, , by)", by=[1, 1, 2, 2])
    moved = larger.but(
        "act = q.MultiThreshold(again, t) y = Resize(act",
        "big = Resize(again",
        "by)",
        "by) y = q.MultiThreshold(big, t)",
    )
    rewrite("thresholds behind a Resize", larger, moved)
    fault(
        "a weight before a moved activation",
        larger,
        moved.but(k2=plus(kernels, (5, 0, 1, 1))),
        "y",
        "weights",
        channel=5,
    )

    ones = (
        f"again = Conv <{SAME}> (first, k2)",
        "less = Sub(first, one) wide = Pad(less, pads, minus) again = Conv(wide, k2)",
    )
    shifted = net.but(*ones, pads=np.int64([0, 0, 1, 1] * 2), minus=-1, t=8 * T - kernels.sum(axis=(1, 2, 3))[:, None])
    rewrite("a bias moved with the padding", net, shifted)
    fault(
        "a weight that meets moved padding",
        net,
        shifted.but(k2=plus(kernels, (4, 2, 0, 1))),
        "act",
        "weights",
        channel=4,
    )

    pooled = net.but("y = Neg(act)", f"pool = MaxPool <{HALVING}> (act) y = Neg(pool)")
    turned = "a = Mul(act, signs) pool = MaxPool", "(act) y = Neg(pool)", "(a) b2 = Mul(pool, signs) y = Neg(b2)"
    least = pooled.but("pool = MaxPool", *turned, signs=F([1, -1, 1, 1, 1, 1])[:, None, None])
    shifted = pooled.but(f"again = Conv <{SAME}>", "again = Conv <pads = [2, 2, 0, 0]>")
    fault("padding in front of a right pool", pooled, shifted, "act", "wiring")
    fault("an average for a maximum", pooled, pooled.but("MaxPool", "AveragePool"), "y", "pool", "'pool'")
    fault("a negative scale across a pool", pooled, least, "pool", "pool", channel=1)


def sizes():
    """A small term beside a large one, or beside a coarse type."""
    body = """wide = q.Quant(x, step, zero, bits) narrow = q.Quant(z, other, zero, four) left = MatMul(wide, v)
        right = MatMul(narrow, w) sum = Add(left, right) y = q.Quant(sum, last, zero, eight)"""
    both = Net("float[1,6] x, float[1,6] z", body, bits=16, other=0.3131, last=0.777, v=integers(0, -127, 128, 6, 6))
    rewrite("branches of unlike widths", both, both.but("Add(left, right)", "Sum(right, left, zero)"))
    fault("a weight of the narrow branch", both, both.but(w=plus(W, (2, 3))), "y", "weights", "'right'", channel=3)
    fault("the narrow branch negated", both.but(bits=20), both.but(bits=20, w=-W), "y", "scale")

    weights = integers(1, -127, 128, 64, 6) * F(0.01)
    body = f"fc = MatMul(x, w) act = {UNSIGNED}(fc, coarse, zero, three) y = Cast <to = 10> (act)"
    half = Net("float[1,64] x", body, w=weights, coarse=1.3)
    fault("a weight before float16", half, half.but(w=plus(weights, (2, 3), 0.01)), "act", "weights", channel=3)

    scaled = CHAIN.but("last = MatMul(act, l)", "each = Mul(act, gains) last = MatMul(each, l)", gains=[0.5] * 6)
    fault("one channel's scale", scaled, scaled.but(gains=[0.5, 0.5, 1.5, 0.5, 0.5, 0.5]), "y", "scale")


def magnitudes():
    """Ranges and factors so large that other terms could pass for their rounding."""
    body = "p = Clip(x, zero) fc = MatMul(p, v) y = q.Quant(fc, one, zero, eight)"
    clipped = Net("float[1,6] x", body)
    rewrite("a Clip with one bound for Relu", clipped, clipped.but("Clip(x, zero)", "Relu(x)"))
    fault("fewer bits behind a Clip with one bound", clipped, clipped.but(eight=7), "y", None)
    steep = Net("float[1,6] x", "h = Div(x, two) p = Exp(h) fc = MatMul(p, v) y = q.MultiThreshold(fc, t)", "INT8")
    fault("a threshold behind an exponential", steep, steep.but(t=plus(T, (2, 6), 20)), "y", "threshold", channel=2)

    body = """a = q.Quant(x, step, zero, four) key = MatMul(a, v) turned = Transpose <perm = [0, 2, 1]> (key)
        raw = MatMul(a, turned) scores = Mul(raw, gain) seen = Cast <to = 1> (mask) hidden = Sub(one, seen)
        penalty = Mul(hidden, huge) masked = Add(scores, penalty) soft = Softmax(masked) y = MatMul(soft, a)"""
    for dtype, huge in (("int64", -1e9), ("float", np.finfo(F).min), ("bool", -1e4)):
        net = Net(f"float[1,4,6] x, {dtype}[1,1,4] mask", body, gain=0.113, huge=huge)
        rewrite(f"a scale folded beside a {dtype} mask", net, net.but(v=V * F(0.113), gain=1))
        fault(f"a scale beside a {dtype} mask", net, net.but(gain=0.114), "y", None)
        fault(f"a weight beside a {dtype} mask", net, net.but(v=plus(V, (2, 3))), "y", "weights")
    causal = Net(
        "float[1,4,6] x, int64[1,1,4] mask",
        body.replace("hidden = Sub(one, seen)", "both = Mul(seen, earlier) hidden = Sub(one, both)"),
        gain=0.113,
        huge=np.finfo(F).min,
        earlier=F(np.tri(4)),
    )
    rewrite("a scale folded beside two masks", causal, causal.but(v=V * F(0.113), gain=1))
    fault("a weight beside two masks", causal, causal.but(v=plus(V, (2, 3))), "y", "weights")
    shifted = net.but("y = MatMul(soft, a)", "value = Add(a, c) y = MatMul(soft, value)", c=V[0] / 3)
    rewrite(
        "a bias moved past a softmax",
        shifted,
        net.but("y = MatMul(soft, a)", "mix = MatMul(soft, a) y = Add(mix, c)", c=V[0] / 3),
    )
    normal = CHAIN.but("last = MatMul(act", "n = LayerNormalization(act, g) last = MatMul(n", g=[1] * 6)
    normal.opset = 17
    rewrite("weights centred behind a normalization", normal, normal.but(l=LAST - LAST.mean(axis=0)))


def masks():
    body = "fc = MatMul(x, v) s = Add(fc, c) penalty = Where(mask, zero, huge) y = Add(s, penalty)"
    for huge in (-1e9, np.finfo(F).min):
        net = Net("float[1,6] x, bool[1,6] mask", body, "INT4", v=V * F(0.037), c=[0] * 6, huge=huge)
        biased = net.but(c=[0, 0.5, 0, 0, 0, 0])
        rewrite(
            f"a mask of {huge:.0e} added first",
            net,
            net.but("Add(fc, c)", "Sum(c, fc)", "(s, penalty)", "(penalty, s)"),
        )
        fault(f"a bias beside a mask of {huge:.0e}", net, biased, "y", "bias")
        levels = "y = Add(s, penalty)", "m = Add(s, penalty) y = q.MultiThreshold(m, row)"
        pair = (one.but(*levels, row=[[0.71]]) for one in (net, biased))
        fault(f"a bias before a threshold and a mask of {huge:.0e}", *pair, "y", None, channel=1)

    body = "wide = Pad(x, pads, huge) pool = MaxPool <kernel_shape = [3, 3]> (wide) y = q.MultiThreshold(pool, t)"
    padded = Net(IMAGE, body, pads=np.int64([0, 0, 1, 1] * 2), huge=-1e9, t=[[0, 50]])
    fault("a threshold behind huge padding", padded, padded.but(t=[[0, 70]]), "y", "threshold")


def cut_chains():
    """A chain of activations that is in one piece in only one graph."""
    quant, tail = f"act = {UNSIGNED}(between, four, zero, three)", f"y = Conv <{SAME}> (act, k2)"
    whole = Net(IMAGE, f"conv = Conv <{SAME}> (x, k) between = Relu(conv) {quant} {tail}", "INT3")
    padded = whole.but("between = Relu(conv)", "relu = Relu(conv) between = Pad(relu, pads)", f"<{SAME}> (act", "(act")
    padded = padded.but(pads=np.int64([0, 0, 1, 1] * 2))
    rewrite("padding between Relu and its quantizer", padded, whole)
    fault("a leak before that padding", padded.but("Relu(conv)", "Abs(conv)"), whole, ("act", "y"), None)
    scaled = whole.but(
        "between = Relu(conv)", "relu = Relu(conv) between = Mul(relu, g)", g=F([2, 3, 5])[:, None, None]
    )
    depthwise = scaled.but("Mul(relu, g)", "Conv <group = 3> (relu, g)", g=F([2, 3, 5])[:, None, None, None])
    rewrite("a scale as a depthwise convolution", scaled, depthwise)


def endings():
    ranked = Net("float[1,6] x", CHAIN.text.partition("{")[2].rstrip("}"), "INT4", outputs="int64[1,1] label")
    ranked = ranked.but("Add(scaled, b)", "Add(scaled, b) top, label = TopK(y, count)", count=np.int64([1]))
    rewrite("an appended TopK", CHAIN, ranked)
    rewrite("a scale dropped before TopK", ranked.but("TopK(y", "TopK(scaled"), ranked.but("TopK(y", "TopK(last"))
    fault("a bias before TopK", ranked, ranked.but(b=plus(BIAS, 1, 0.05)), "label", "bias")
    fault("a lost bias before TopK", ranked, ranked.but("TopK(y", "TopK(scaled"), "label", "bias")
    fault("a weight before TopK", ranked, ranked.but(l=plus(LAST, (3, 2))), "label", "weights", "'last'")
    exact = ranked.but("TopK(y", "TopK(last", "Mul(last, step)", "Identity(last)", b=[0, 0, 0, 0])
    tipped = exact.but("TopK(last", "TopK(y", b=[0, 1e-4, 0, 0])
    fault("a tiny bias that decides ties", exact, tipped, "label", None)
    soft = CHAIN.but("y = Add(scaled, b)", "z = Add(scaled, b) y = Softmax(z)")
    rewrite("a shift before Softmax", soft, soft.but(b=BIAS + 1))
    for name, net in (("Softmax", soft), ("TopK", ranked)):
        masked, place = net.but(b=[*BIAS[:3], -1e9]), "y" if net is soft else "label"
        for mask in (-1e4, -1e30):
            rewrite(f"a mask of {mask} before {name}", masked, net.but(b=[*BIAS[:3], mask]))
        fault(f"a mask before {name} that is too weak", masked, net.but(b=[*BIAS[:3], -20]), place, None)
        fault(f"a bias beside a mask before {name}", masked, net.but(b=[0.4, *BIAS[1:3], -1e4]), place, "bias")
    fault("a scale before Softmax", soft, soft.but(step=0.38), "y", None)


def inputs():
    scaled = Net("float[1,6] x", "a = Div(x, most) y = q.MultiThreshold(a, t)", "UINT8", most=255, t=(T + 20.5) / 255)
    folded = Net("float[1,6] x", "y = q.MultiThreshold(x, t)", "UINT8", t=T + 21)
    rewrite("folded preprocessing", scaled, folded)
    rewrite(
        "a tensor of bytes",
        scaled,
        folded.but("float[", "uint8[", "y = q.MultiThreshold(x", "a = Cast <to = 1> (x) y = q.MultiThreshold(a"),
    )
    fault("preprocessing rounded down", scaled, folded.but(t=T + 20), "y", None)

    body = "conv = Conv <pads = [1, 1]> (x, k) act = q.MultiThreshold(conv, u) y = ReduceMean <axes = [2]> (act)"
    free = Net("float[1,2,N] x", body, "INT3", k=K[..., 0])
    rewrite("a free length", free, free.but(k=2 * K[..., 0], u=2 * U - 1))
    baked = free.but(
        "y = ReduceMean <axes = [2]> (act)", "s = ReduceSum(act, axes) y = Div(s, n)", axes=np.int64([2]), n=32
    )
    fault("a free length baked in", free, baked, "y", "scale")

    table = Net("int64[1,3] x", "row = Gather(e, x) fc = MatMul(row, v) y = q.MultiThreshold <axis = 2> (fc, t)")
    table = table.but(e=integers(9, -8, 8, 40, 6))
    rewrite("an embedding", table, table.but(t=T - 0.5))
    fault(
        "an embedding's entry", table, table.but(e=plus(table.constants["e"], (39, 1), 3)), "row", "function", "row 39"
    )
    unread = table.but(v=V * F([0, 1, 1, 1, 1, 1])[:, None])
    rewrite("an embedding's unread column", table.but(e=table.constants["e"][:, 1:].copy(), v=V[1:]), unread)
    reals = F(np.random.default_rng(0).normal(size=(400, 6)))
    swapped = table.but(e=reals[[*range(100), 101, 100, *range(102, 400)]])
    fault("two embeddings swapped", table.but(e=reals), swapped, "row", "function", "row 10")
    signed = folded.but("float[", "int8[", "y = q.MultiThreshold(x", "a = Cast <to = 1> (x) y = q.MultiThreshold(a")
    fault("signed bytes for unsigned ones", folded, signed, "x", "type", "UINT8")


def hardware():
    types = 'inputDataType = "INT4", weightDataType = "INT3", outputDataType = "UINT3", accDataType = "INT9"'
    mvau = CHAIN.but(
        "fc = MatMul(x, v) act = q.MultiThreshold(fc, t)", f"act = {FINN}.MVAU <MW = 6, MH = 6, {types}> (x, v, t)"
    )
    rewrite("an MVAU", CHAIN, mvau)
    low, high = np.minimum(-8 * V, 7 * V).sum(axis=0).min(), np.maximum(-8 * V, 7 * V).sum(axis=0).max()
    bits = next(n for n in range(2, 16) if -(2 ** (n - 1)) <= low and high < 2 ** (n - 1))
    rewrite("the narrowest accumulator", CHAIN, mvau.but("INT9", f"INT{bits}"))
    words = "accDataType", f"{low:.0f} to {high:.0f}", f"needs INT{bits}"
    fault("a narrow accumulator", CHAIN, mvau.but("INT9", f"INT{bits - 1}"), "act", "type", *words)
    for attribute, old, new in (("input", "INT4", "UINT4"), ("weight", "INT3", "INT2"), ("output", "UINT3", "INT3")):
        narrow = mvau.but(f'{attribute}DataType = "{old}"', f'{attribute}DataType = "{new}"')
        fault(
            f"a narrow {attribute} type", CHAIN, narrow, "act", "type", f"{attribute}DataType is {new}", f"needs {old}"
        )

    types = 'inputDataType = "INT9", weightDataType = "INT9", outputDataType = "UINT3"'
    rtl = CHAIN.but("q.MultiThreshold", f"{FINN}.rtl.Thresholding_rtl <{types}>")
    unsorted = rtl.but(t=np.where(np.arange(6)[:, None] == 4, T[:, ::-1], T))
    rewrite("sorted RTL rows", CHAIN, rtl)
    rewrite("unsorted HLS rows", CHAIN, unsorted.but("rtl.Thresholding_rtl", "hls.Thresholding_hls"))
    fault("unsorted RTL rows", CHAIN, unsorted, "act", "unsorted", "row 4")
    narrow = rtl.but('weightDataType = "INT9"', 'weightDataType = "INT4"')
    fault("a narrow threshold type", CHAIN, narrow, "act", "type", "its thresholds")

    fixed = CHAIN.but(
        "q.MultiThreshold", f'{FINN}.Thresholding <weightDataType = "FIXED<8,6>", outputDataType = "UINT3">'
    )
    rewrite("fixed-point thresholds", CHAIN, fixed)
    fault("a narrow fixed-point type", CHAIN, fixed.but("8,6", "8,4"), "act", "type", "FIXED<8,4>", "its thresholds")

    window = "ConvKernelDim = [2, 2], Stride = [1, 1], Dilation = [1, 1], IFMDim = [3, 3], IFMChannels = 4"
    body = f"""window = {FINN}.ConvolutionInputGenerator <{window}, depthwise = 1, SIMD = 4> (x)
        y = {FINN}.VVAU <Kernel = [2, 2], Channels = 4, Dim = [2, 2], PE = 4, noActivation = 1> (window, k)"""
    depthwise = Net("float[1,3,3,4] x", body, "INT4", k=integers(10, -3, 4, 4, 1, 2, 2))
    rewrite("folding changed on both sides", depthwise, depthwise.but("SIMD = 4", "SIMD = 2", "PE = 4", "PE = 2"))
    fault("folding changed on one side", depthwise, depthwise.but("PE = 4", "PE = 2"), "y", "wiring", "'window'")

    flat = Net(IMAGE, f"{FRONT} flat = Flatten(first) y = MatMul(flat, l)", "INT3", l=integers(11, -3, 4, 108, 4))
    reshape = f"{FINN}.Reshape <inp_shape = [1, 3, 6, 6], out_shape = [1, 108]>"
    rewrite("a hardware Reshape", flat, flat.but("Flatten", reshape))


def spellings():
    body = "fc = MatMul(x, v) s = Mul(fc, gain) relu = Relu(s) y = q.Quant <signed = 0> (relu, step, zero, four)"
    for name, label in (("integers", "INT4"), ("floats", None)):
        relu = Net("float[1,6] x", body, label, gain=0.113)
        where = relu.but("relu = Relu(s)", "above = Greater(s, zero) relu = Where(above, s, zero)")
        folded = where.but("s = Mul(fc, gain)", "s = Identity(fc)", v=V * F(0.113))
        rewrite(f"Where for Relu, on {name}", relu, folded)
        fault(
            f"Where the wrong way round, on {name}", relu, where.but("(above, s, zero)", "(above, zero, s)"), "y", None
        )
        old = Net("float[1,6] x", f"{body.replace('y =', 'act =')} {HEAD}", label, opset=7, gain=0.113)
        edges = [(np.arange(15) + 0.5) * 0.37 / 0.113]
        table = f"fc = MatMul(x, v) n = q.MultiThreshold(fc, t) act = Mul(n, step) {HEAD}"
        table = Net("float[1,6] x", table, label, opset=7, t=edges)
        rewrite(f"opset 7, on {name}", old, table)
    fault("a threshold at opset 7, on floats", old, table.but(t=plus(F(edges), (0, 3))), "n", "threshold")


for family in (
    chains,
    residuals,
    joins,
    borders,
    pools,
    quantizers,
    attention,
    filters,
    sizes,
    magnitudes,
    masks,
    cut_chains,
    endings,
    inputs,
    hardware,
    spellings,
):
    family()


@pytest.mark.parametrize("name", REWRITES)
def test_a_correct_rewrite_is_proved(name):
    report = mtop.verify(*(net.model() for net in REWRITES[name]))
    assert report.ok and report.proved, str(report)
    assert all(layer.status == "proved" for layer in report.layers)
    assert not any(report.unpaired.values())


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_its_place_and_cause(name):
    original, transformed, place, kind, words, channel = FAULTS[name]
    report = mtop.verify(original.model(), transformed.model())
    assert (report.verdict, report.proved) == ("different", False), str(report)
    first = report.first
    assert first.transformed in (place if isinstance(place, tuple) else [place]), str(report)
    assert first.kind == kind if kind else first.kind != "weights", str(report)
    assert all(word in first.cause for word in words), str(report)
    assert channel in (None, first.channel), str(report)
    assert (report.top1_changed or 0) <= report.differing_samples <= report.samples


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_though_no_sample_shows_it(name):
    original, transformed = (net.model() for net in FAULTS[name][:2])
    infos = mtop.Session(original).get_inputs()
    zeros = [np.zeros([n if isinstance(n, int) else 32 for n in info.shape], F) for info in infos]
    report = mtop.verify(original, transformed, zeros)
    assert not report.ok and not report.proved, str(report)


def test_a_false_label_outside_the_hardware_is_a_note():
    report = mtop.verify(CHAIN.model(), set_label(CHAIN.model(), "fc", "INT4"))
    assert (report.ok, report.proved, "'fc' is labelled INT4" in " ".join(report.notes)) == (True, True, True)


@pytest.mark.parametrize("name", ["a narrow accumulator", "unsorted RTL rows"])
def test_faulty_hardware_passes_in_no_role(name):
    right, faulty = (net.model() for net in FAULTS[name][:2])
    x = np.zeros((1, 6), F)
    context = mtop.execute_onnx(faulty, {"x": x}, return_full_exec_context=True)
    pairs = mtop.verify(right, faulty), mtop.verify(faulty, right, x)
    saved = mtop.verify(faulty, inputs=x, expected=context["y"]), mtop.verify(faulty, expected=context)
    for report in (*pairs, *saved):
        assert (report.verdict, report.proved) == ("different", False), str(report)
    assert [[layer.status for layer in report.layers] for report in pairs] == [["different"]] * 2
    assert {report.first.kind for report in saved} == {FAULTS[name][3]}
    assert name != "a narrow accumulator" or "of the original" in pairs[1].first.detail


def test_a_scale_may_move_past_an_unknown_op_but_no_threshold_may_hide_behind_one():
    def net(middle, **constants):
        body = f"{FRONT} {middle} y = q.MultiThreshold(large, t)"
        return Net(IMAGE, body, "INT3", by=[1, 1, 2, 2], **{"t": [[0.3, 0.8, 1.74]]} | constants).model()

    resize = 'Resize <mode = "linear">'
    before = f"scaled = Mul(first, quarter) large = {resize}(scaled, , by)"
    report = mtop.verify(net(before), net(f"wide = {resize}(first, , by) large = Mul(wide, quarter)"))
    assert (report.ok, report.proved) == (True, False), str(report)
    respelled = before.replace('"linear"', '"linear", cubic_coeff_a = -0.5')
    report = mtop.verify(net(before), net(respelled, t=[[0.3, 0.8, 1.745]]))
    assert (report.verdict, report.differing_samples, report.first.kind) == ("different", 0, "threshold"), str(report)


@pytest.mark.parametrize("seed", range(8))
def test_equal_weights_are_not_blamed_where_every_layout_fits(seed):
    body = f"""left = q.MultiThreshold(x, t) right = q.MultiThreshold(z, t) join = Concat <axis = 1> (left, right)
        conv = Conv <{SAME}> (join, k) y = q.MultiThreshold(conv, u)"""
    weights = integers(3, -7, 8, 6, 12, 3, 3)
    cube = Net("float[1,6,6,6] x, float[1,6,6,6] z", body, u=[np.arange(-400, 400, 4)], k=weights)
    report = mtop.verify(cube.model(), cube.but("left, right", "right, left").model(), seed=seed)
    assert report.first.kind == "join", str(report)


def test_a_pool_of_constants_is_their_true_maximum():
    body = """nothing = Mul(x, zero) level = Add(nothing, c) pool = GlobalMaxPool(level) act = q.MultiThreshold(pool, t)
        y = Add(act, x)"""
    net = Net("float[1,1,2,2] x", body, "INT4", c=F([[0, 0], [0, 9]]).reshape(1, 1, 2, 2), t=[[8.5]])
    plain = Net("float[1,1,2,2] x", "y = Add(x, one)", "INT4")
    assert mtop.verify(net.model(), plain.model()).proved
    assert not mtop.verify(net.model(), net.but(t=[[9.5]]).model()).proved


def test_the_report_says_if_an_appended_ranking_takes_the_smallest():
    least = CHAIN.but("y = Add(scaled, b)", "scores = Add(scaled, b) y = ArgMin <axis = 1> (scores)")
    assert mtop.verify(CHAIN.model(), least.model()).changes == ["output 'y' now ranks the scores, smallest first"]


@pytest.mark.parametrize("mask", [-1e9, np.finfo(F).min, -np.inf])
def test_a_masked_tap_cannot_hide_a_fault_behind_a_maximum(mask):
    body = "fc = MatMul(x, l) s = Add(fc, b) best = ReduceMax <axes = [1]> (s) y = q.MultiThreshold(best, t)"
    net = Net("float[1,6] x", body, "INT4", b=[0, 3, 0, mask], t=[[60]])
    for wrong in (net.but(b=[3, 0, 0, mask]), net.but(t=[[61]])):
        assert not mtop.verify(net.model(), wrong.model(), np.zeros((1, 6), F)).ok
    shifted = mtop.verify(net.model(), net.but(b=[1, 4, 1, mask], t=[[61]]).model())
    assert [layer.status for layer in shifted.layers] == ["proved"]
