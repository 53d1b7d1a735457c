import json

import numpy as np
import onnx
import pytest

import mtop
from bench import networks
from mtop.testing import assert_equivalent
from tests.helpers import graph, set_label, weight, with_weight

F = np.float32
RNG = np.random.default_rng(0)
EXPORT, STREAMLINED = networks.small("export"), networks.small("streamlined")


def node(model, op, index):
    return [n for n in model.graph.node if n.op_type == op][index]


def edited(model, op, index, change, operand=1):
    name = node(model, op, index).input[operand]
    data = weight(model, name)
    change(data)
    return with_weight(model, name, data)


def restated(model, op, index, **changes):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    target = node(copy, op, index)
    kept = [attribute for attribute in target.attribute if attribute.name not in changes]
    del target.attribute[:]
    target.attribute.extend([*kept, *(onnx.helper.make_attribute(*item) for item in changes.items())])
    return copy


@pytest.mark.parametrize("form", networks.FORMS)
def test_every_form_pairs_and_passes(form):
    report = assert_equivalent(EXPORT, networks.small(form))
    assert report.verdict == "identical" if form == "export" else report.verdict in ("close", "rounding")
    assert [layer.probed for layer in report.layers] == [1] * 5
    assert report.unpaired == {"original": [], "transformed": []}
    assert 0.5 < report.coverage <= 1


def add(index, amount):
    return lambda data: np.add.at(data, index, amount)


def swap(data):
    data[[2, 5]] = data[[5, 2]]


@pytest.mark.parametrize(
    ("faulty", "layer", "channel", "kind"),
    [
        (edited(STREAMLINED, "MultiThreshold", 2, add((3, 7), 2)), 2, 3, "threshold"),
        (edited(STREAMLINED, "MultiThreshold", 4, add(6, 9)), 4, 6, "row"),
        (edited(STREAMLINED, "MultiThreshold", 1, swap), 1, None, "swap"),
        (edited(STREAMLINED, "MultiThreshold", 1, lambda t: np.multiply(t, 1.003, out=t)), 1, None, "scale"),
        (edited(STREAMLINED, "MultiThreshold", 3, add(slice(None), 5)), 3, None, "bias"),
        (edited(STREAMLINED, "Conv", 2, add((4, 1, 0, 0), 1)), 3, 4, "weights"),
        (restated(STREAMLINED, "MultiThreshold", 2, out_bias=1.0), 2, None, "bias"),
        (restated(STREAMLINED, "MultiThreshold", 3, out_scale=1.003), 3, None, "scale"),
        (edited(STREAMLINED, "Mul", 0, lambda s: np.multiply(s, 1.001, out=s)), None, None, "scale"),
        (edited(STREAMLINED, "MatMul", 1, add((0, 0), 1)), None, None, "weights"),
    ],
)
def test_a_fault_is_placed_and_named_and_replays(faulty, layer, channel, kind):
    report = mtop.verify(EXPORT, faulty)
    assert (report.verdict, report.ok, report.first.layer, report.first.kind) == ("different", False, layer, kind), str(
        report
    )
    assert channel in (None, report.first.channel)
    again = mtop.verify(EXPORT, faulty, report.failing_input)
    assert (again.verdict, again.first.layer, again.first.sample) == ("different", layer, 0)


def test_a_wrong_axis():
    model = graph(
        "(float[1,4,4] x) => (y) { y = q.MultiThreshold <axis = 1> (x, t) }", t=np.sort(RNG.standard_normal((4, 3), F))
    )
    assert mtop.verify(model, restated(model, "MultiThreshold", 0, axis=2)).first.kind == "axis"


def test_probing_finds_what_no_sample_hits_but_not_what_no_input_can():
    zeros = np.zeros((1, 3, 10, 10), F)
    report = mtop.verify(EXPORT, edited(STREAMLINED, "MultiThreshold", 4, add((6, 14), 1)), zeros)
    assert (report.verdict, report.first.sample, report.first.layer, report.first.channel) == ("different", None, 4, 6)
    far = [edited(STREAMLINED, "MultiThreshold", 4, add((6, 14), amount)) for amount in (1e6, 2e6)]
    assert mtop.verify(*far).verdict == "identical"


def test_thresholds_that_differ_only_between_reachable_sums():
    text = "(float[1,8] x) => (y) { s = q.BipolarQuant(x, one) p = MatMul(s, w) y = q.MultiThreshold(p, t) }"
    w = RNG.choice(F([-1, 1]), (8, 3))
    even, odd, other = (graph(text, one=1, w=w, t=[[t]] * 3) for t in (2, 1, 3))
    assert (mtop.verify(even, odd).verdict, mtop.verify(even, other).verdict) == ("identical", "different")


def tie_models(scale):
    """A sum of quantized inputs into a Quant, and into thresholds that send every tie upwards."""
    front = "(float[1,6] x) => (y) { a = q.Quant(x, s, zero, four) p = MatMul(a, w)"
    weights = {"s": scale, "zero": 0, "four": 4, "w": RNG.integers(-1, 2, (6, 5)).astype(F), "step": 2 * scale}
    thresholds = f"{front} m = q.MultiThreshold <out_bias = -8.0> (p, t) y = Mul(m, step) }}"
    table = (np.arange(-8, 7, dtype=F) + F(0.5)) * F(2 * scale)
    return graph(f"{front} y = q.Quant(p, step, zero, four) }}", **weights), graph(thresholds, t=table[None], **weights)


def test_ties_of_exact_sums_are_a_fault():
    report = mtop.verify(*tie_models(0.25))
    assert (report.verdict, report.first.layer, report.proved) == ("different", 1, False)
    assert report.first.cause == "the input is exactly on a boundary; Quant rounds to even, the threshold rounds up"


def test_flips_of_float_sums_are_rounding_only_while_they_are_rare():
    models = tie_models(0.37)
    report = mtop.verify(*models)
    assert (report.verdict, report.proved, report.first.kind, report.first.layer) == ("different", True, "frequent", 1)
    assert report.near_boundaries > 0
    few = report.failing_input
    assert (mtop.verify(*models, few).verdict, mtop.verify(*models, few, strict=True).ok) == ("rounding", False)


def test_a_rounding_flip_cannot_hide_a_fault_further_on():
    original, rounded = tie_models(0.37)
    rounded.graph.node[-1].input[1] = "wrong"
    rounded.graph.initializer.append(onnx.numpy_helper.from_array(F(0.74 * 1.001), "wrong"))
    assert mtop.verify(original, rounded).verdict == "different"


def test_ties_at_the_graph_input():
    quant = graph("(float[1,200] x) => (y) { y = q.Quant(x, one, zero, two) }", one=1, zero=0, two=2)
    thresholds = graph(
        "(float[1,200] x) => (y) { y = q.MultiThreshold <out_bias = -2.0> (x, t) }", t=[[-1.5, -0.5, 0.5]]
    )
    x = RNG.standard_normal((2, 200), F)
    for inputs in (None, x):
        report = mtop.verify(quant, thresholds, inputs)
        assert (report.verdict, report.differing_samples, "no sample hit them" in str(report)) == ("rounding", 0, True)
    x[0, :9] = 0.5
    assert mtop.verify(quant, thresholds, x).verdict == "rounding"
    x[0, 9] = 0.5
    assert (mtop.verify(quant, thresholds, x).verdict, mtop.verify(quant, thresholds, x).first.kind) == (
        "different",
        "tie",
    )
    assert mtop.verify(quant, thresholds, np.vstack([x, RNG.standard_normal((49, 200), F)])).verdict == "rounding"


def test_ties_in_a_replayed_input_do_not_mask_the_fault():
    tail, w = "m = MatMul(a, w) y = q.MultiThreshold(m, u) }", np.ones((9, 9), F)
    quant = graph(f"(float[1,9] x) => (y) {{ a = q.Quant(x, one, zero, two) {tail}", one=1, zero=0, two=2, u=[[0]], w=w)
    text = f"(float[1,9] x) => (y) {{ a = q.MultiThreshold <out_bias = -2.0> (x, t) {tail}"
    assert (
        mtop.verify(quant, graph(text, t=[[-1.5, -0.5, 0.5]], w=w, u=[[1]]), np.full((2, 9), 0.5, F)).first.layer == 1
    )


def test_nan_that_both_graphs_pass_on():
    text = "(float[1,50] x) => (y) { a = Mul(x, k) y = q.Quant(a, one, zero, four) }"
    models = [graph(text, k=k, one=1, zero=0, four=4) for k in (1, 1 + 2**-23)]
    x = RNG.standard_normal((8, 50), F)
    x[0, :2] = np.nan, 0.5  # the flip makes the levels forced
    assert mtop.verify(*models, x).verdict == "rounding"


def test_pooling_that_moved_across_a_threshold():
    pool, t = "MaxPool <kernel_shape = [2, 2], strides = [2, 2]>", np.sort(RNG.standard_normal((3, 7), F))
    first = graph(f"(float[1,3,4,4] x) => (y) {{ p = {pool} (x) m = q.MultiThreshold(p, t) y = Mul(m, k) }}", t=t, k=2)
    text = f"""(float[1,3,4,4] x) => (y) {{ a = Transpose <perm = [0, 2, 3, 1]> (x)
        m = q.MultiThreshold <axis = 3> (a, t) s = Mul(m, k)
        b = Transpose <perm = [0, 3, 1, 2]> (s) y = {pool} (b) }}"""
    last = graph(text, t=t, k=2)
    for models in ((first, last), (last, first)):
        report = mtop.verify(*models)
        assert (report.verdict, len(report.layers)) == ("identical", 1)
    assert mtop.verify(first, edited(last, "MultiThreshold", 0, add((1, 0), 1e-3))).first.channel == 1


def test_parallel_branches_pair_by_value_not_by_name_or_order():
    tables = {f"t{k}": np.sort(RNG.standard_normal((8, 3), F)) for k in range(2)}
    text = "(float[1,8] x) => (y) {{ a = q.MultiThreshold(x, t{}) b = q.MultiThreshold(x, t{}) "
    text += "y = Concat <axis = 1> ({}) }}"
    report = mtop.verify(graph(text.format(0, 1, "a, b"), **tables), graph(text.format(1, 0, "b, a"), **tables))
    assert report.verdict == "identical"
    assert [(layer.original[-1], layer.transformed[-1]) for layer in report.layers] == [("0", "1"), ("1", "0")]
    assert (
        mtop.verify(graph(text.format(0, 1, "a, b"), **tables), graph(text.format(1, 0, "a, b"), **tables)).verdict
        == "different"
    )


def test_consistently_reordered_channels_are_proved():
    text = "(float[1,9] x) => (y) { p = MatMul(x, v) m = q.MultiThreshold(p, t) y = MatMul(m, w) }"
    v, t, w = RNG.standard_normal((9, 16), F), RNG.standard_normal((16, 3), F), RNG.integers(-3, 4, (16, 4)).astype(F)
    report = mtop.verify(
        graph(text, v=v, t=t, w=w), graph(text, v=v[:, ::-1].copy(), t=t[::-1].copy(), w=w[::-1].copy())
    )
    assert (report.ok, report.proved, len(report.layers)) == (True, True, 1)


def test_channels_that_nothing_reads():
    text = "(float[1,9] x) => (y) { m = q.MultiThreshold(x, t) y = MatMul(m, w) }"
    t, w = np.zeros((9, 1), F), np.ones((9, 2), F) * (np.arange(9) > 0)[:, None]
    dead, live = (graph(text, t=np.where(np.arange(9)[:, None] == k, F(-np.inf), t), w=w) for k in (0, 1))
    report = mtop.verify(graph(text, t=t, w=w), dead)
    assert (report.verdict, "zero weights" in str(report)) == ("close", True)
    assert mtop.verify(graph(text, t=t, w=w), live).verdict == "different"


def test_many_unread_channels_do_not_stop_the_pairing():
    text = "(float[1,9] x) => (y) { m = q.MultiThreshold(x, t) y = MatMul(m, w) }"
    t, read = np.sort(RNG.standard_normal((9, 7), F)), np.arange(9)[:, None] > 5
    w = np.ones((9, 2), F) * read
    assert len(mtop.verify(graph(text, t=t, w=w), graph(text, t=np.where(read, t, F(-np.inf)), w=w)).layers) == 1


def scaled(factor, tail="Identity(s)"):
    return graph(
        f"(float[1,20] x) => (y) {{ s = Mul(x, k) y = {tail} }}", k=factor, axes=np.int64([2]), to=np.int64([4, 5])
    )


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_the_tolerance_follows_the_outputs_size(size):
    assert mtop.verify(scaled(size), scaled(size * 1.001)).verdict == "different"
    assert mtop.verify(scaled(size), scaled(size * 1.000001)).verdict == "close"
    assert mtop.verify(scaled(size), scaled(size * 1.001), rtol=0.002).verdict == "close"
    assert mtop.verify(scaled(size), scaled(size * 1.000001), atol=0).verdict == "different"


def test_outputs():
    assert mtop.verify(scaled(1), scaled(1, "Unsqueeze(s, axes)")).verdict == "identical"
    assert mtop.verify(scaled(1), scaled(1, "Reshape(s, to)")).first.kind == "shape"
    assert mtop.verify(scaled(1, "Sqrt(s)"), scaled(1, "Sqrt(s)")).verdict == "identical"
    assert mtop.verify(scaled(1), scaled(np.nan), atol=1e9).first.kind == "nan"
    assert mtop.verify(scaled(1e6, "Cast <to = 7> (s)"), scaled(1e6 + 1, "Cast <to = 7> (s)")).verdict == "different"
    two = graph("(float[1,20] x) => (y, z) { y = Identity(x) z = Neg(x) }")
    assert [mtop.verify(*models).first.kind for models in ((two, scaled(1)), (scaled(1), two))] == ["outputs"] * 2
    assert (
        mtop.verify(two, graph("(float[1,20] a) => (b, c) { b = Identity(a) c = Relu(a) }")).first.original
        == "output z"
    )


def test_constant_outputs_show_nothing_without_a_proof():
    dead = graph("(float[1,4] x) => (y) { s = Sub(x, k) y = Relu(s) }", k=1e3)
    respelled = graph("(float[1,4] x) => (y) { s = Sub(x, k) y = Max(s, zero) }", k=1e3, zero=0)
    assert (mtop.verify(dead, dead).verdict, mtop.verify(dead, dead).proved) == ("identical", True)
    report = mtop.verify(dead, respelled)
    assert (report.verdict, report.ok, "real inputs" in str(report)) == ("inconclusive", False, True)
    report = mtop.verify(dead, respelled, RNG.uniform(0, 2e3, (5, 4)))
    assert (report.verdict, report.proved, "only tested" in report.headline) == ("identical", False, True)
    assert mtop.verify(EXPORT, EXPORT, np.zeros((2, 3, 10, 10), F)).verdict == "identical"


def test_inputs_follow_a_label_unless_the_data_belies_it():
    text = "(float[1,30] x) => (y) { y = q.MultiThreshold(x, t) }"
    fractional, whole = graph(text, t=[[2.5, 7.2]]), set_label(graph(text, t=[[3, 8]]), "x", "UINT4")
    assert mtop.verify(fractional, whole).verdict == "different"  # only the original's label counts
    report = mtop.verify(set_label(fractional, "x", "UINT4"), whole)
    assert (report.verdict, "UINT4" in report.inputs) == ("identical", True)
    assert mtop.verify(fractional, whole, np.full((1, 30), 2.7, F)).verdict == "different"


def test_integer_inputs_span_what_they_can_be():
    table = RNG.standard_normal((100, 2), F)
    lookups = [
        graph("(int64[1,9] x) => (y) { y = Gather(t, x) }", t=t) for t in (table, np.vstack([table[:99], table[:1]]))
    ]
    assert mtop.verify(*lookups).verdict == "different"
    assert (
        mtop.verify(*(graph(f"(int32[1,9] x) => (y) {{ y = {op}(x) }}") for op in ("Identity", "Abs"))).verdict
        == "different"
    )


def test_random_ops_of_another_kind():
    text = "(float[1,4] x) => (y) {{ r = RandomNormalLike <scale = {}> (x) y = Add(x, r) }}"
    assert [mtop.verify(graph(text.format(1.0)), graph(text.format(s))).verdict for s in (1.0, 2.0)] == [
        "identical",
        "different",
    ]


def test_a_huge_element_excuses_nothing_in_the_others():
    text = "(float[1,8] x) => (y) { s = Mul(x, k) y = Add(s, mask) }"
    assert mtop.verify(*(graph(text, k=k, mask=[0, 0] + [-1e9] * 6) for k in (1, 1.001))).verdict == "different"


@pytest.mark.parametrize(("factor", "verdict"), [(1 + 2**-20, "rounding"), (1.003, "different")])
def test_deep_float_layers_do_not_excuse_a_scale(factor, verdict):
    layers = " ".join(f"p{k} = MatMul(v{k}, w{k}) v{k + 1} = Relu(p{k})" for k in range(5))
    weights = {f"w{k}": np.random.default_rng(k).standard_normal((128, 128), F) / 8 for k in range(5)}
    tail = "s = Mul(v5, k) a, b = Split <axis = 1> (s) y = q.Quant(b, step, zero, eight)"
    text = f"(float[1,128] v0) => (y) {{ {layers} {tail} }}"
    models = [graph(text, k=k, step=0.03, zero=0, eight=8, **weights) for k in (1, factor)]
    assert mtop.verify(*models, samples=2000).verdict == verdict


def test_a_squashing_function_that_went_into_the_thresholds():
    front, w = "(float[1,9] x) => (y) { p = MatMul(x, w)", RNG.standard_normal((9, 4), F)
    original = graph(f"{front} s = Sigmoid(p) y = q.Quant(s, step, zero, four) }}", w=w, step=0.125, zero=0, four=4)
    edges = (np.arange(7) + 0.5) / 8
    absorbed = graph(
        f"{front} m = q.MultiThreshold(p, t) y = Mul(m, step) }}", w=w, step=0.125, t=[np.log(edges / (1 - edges))]
    )
    report = mtop.verify(original, absorbed)
    assert (report.ok, report.layers[0].probed) == (True, 1)
    assert mtop.verify(original, edited(absorbed, "MultiThreshold", 0, add((0, 6), 1e-3))).verdict == "different"


def test_free_lengths_and_inputs_of_another_shape():
    free = graph("(float[N,3] x) => (y) { y = Transpose(x) }")
    baked = graph("(float[N,3] x) => (y) { y = Reshape(x, to) }", to=np.int64([3, -1]))
    assert mtop.verify(free, baked).verdict == "different"
    plain = graph("(float[1,2,6] x) => (y) { y = Relu(x) }")
    assert mtop.verify(plain, graph("(float[1,2,6,1] z) => (y) { y = Relu(z) }")).verdict == "identical"
    with pytest.raises(mtop.MtopError, match=r"transformed: input 'z' has the shape \(1, 4, 3\)"):
        mtop.verify(plain, graph("(float[1,4,3] z) => (y) { y = Relu(z) }"))


def test_the_report_does_not_depend_on_threads_or_chunks(monkeypatch):
    faulty = edited(STREAMLINED, "MultiThreshold", 2, add((3, 7), 2))
    reports = [mtop.verify(EXPORT, faulty, threads=threads).to_json() for threads in (1, 3)]
    monkeypatch.setattr("mtop.runtime.program._MOST_CHUNK_SAMPLES", 1)
    assert reports[0] == reports[1] == mtop.verify(EXPORT, faulty).to_json()


def test_json_and_html_keep_names_as_text():
    faulty = edited(STREAMLINED, "MultiThreshold", 2, lambda t: t.__setitem__((3, 14), np.inf))
    name = node(faulty, "MultiThreshold", 2).name = "<script>[red]\x1b[2J"
    report = mtop.verify(EXPORT, faulty)
    data, page = json.loads(report.to_json()), report.to_html()
    assert (data["version"], data["ok"], data["first"]["transformed"], len(data["layers"])) == (1, False, name, 5)
    assert "<script" not in page
    assert "http" not in page
    assert page.count("<svg") == 2
    assert "\x1b" not in str(report)
    with pytest.raises(AssertionError, match="DIFFERENT"):
        assert_equivalent(EXPORT, faulty)
