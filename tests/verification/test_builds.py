"""Build folders as FINN writes them, and steps that change the interface."""

import collections
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import mtop
from mtop.graph import load
from mtop.verification import baseline, builds, runs
from tests.helpers import assert_same, definition, graph, set_label, with_weight
from tests.ops.finn.cases import FINN, integers

F = np.float32
V, W, BIAS = integers(0, -3, 4, 6, 5), integers(1, -3, 4, 5, 4), F([0.3, -0.2, 0.1, 0.45])
T = np.sort(integers(2, -30, 30, 5, 3))
WRONG = T + 9 * (np.arange(5) == 2)[:, None].astype(F)
X = integers(3, 0, 16, 20, 6)
SCORES = definition(X @ V, T) @ W * F(0.5) + BIAS
HEAD = "m = Mul(s, half) y = Add(m, bias)"
TOPK = "m = Mul(s, half) z = Add(m, bias) top, y = TopK(z, one)"


def whole(front="a = Identity(x)", head=HEAD, x="float[1,6]", label="UINT4", **changed):
    y = "int64[1,1] y" if "TopK" in head else "y"
    text = f"({x} x) => ({y}) {{ {front} p = MatMul(a, v) h = q.MultiThreshold(p, t) s = MatMul(h, w) {head} }}"
    model = graph(text, **{"v": V, "t": T, "w": W, "half": 0.5, "bias": BIAS, "one": np.int64([1])} | changed)
    return set_label(model, "x", label) if label else model


def hardware(form="", folding=1, accumulator="INT16", t=T, head=""):
    op, types = f"{FINN}.{form}.MVAU_{form}" if form else f"{FINN}.MVAU", f'weightDataType = "INT3", SIMD = {folding}'
    text = f"""(float[1,6] x) => ({"y" if head else "float[1,4] s"}) {{
        h = {op} <MW = 6, MH = 5, {types}, inputDataType = "UINT4", outputDataType = "UINT2",
            accDataType = "{accumulator}"> (x, v, t)
        s = {op} <MW = 5, MH = 4, weightDataType = "INT3", inputDataType = "UINT2", outputDataType = "INT16",
            noActivation = 1> (h, w)
        {head} }}"""
    return set_label(graph(text, v=V, t=t, w=W, half=0.5, bias=BIAS), "x", "UINT4")


def around(stored, y="y", head=HEAD):
    call = f'{FINN}.StreamingDataflowPartition <model = "/no/such/intermediate_models/{stored}">'
    model = graph(f"(float[1,6] x) => ({y}) {{ s = {call} (x) {head} }}", half=0.5, bias=BIAS)
    model.graph.node[0].name = "StreamingDataflowPartition_0"
    return set_label(model, "x", "UINT4")


STEPS = {
    "qonnx_to_finn": whole(),
    "tidy_up": whole(),
    "streamline": whole(),
    "convert_to_hw": hardware(head=HEAD),
    "create_dataflow_partition": hardware(),
    "specialize_layers": hardware("hls"),
    "apply_folding_config": hardware("hls", 2),
    "minimize_bit_width": hardware("hls", 2, "INT9"),
    "hw_codegen": hardware("hls", 3, "INT9"),
    "synthesize_bitfile": around("kernel_partitions/partition_0.onnx", "float[1,4] s", ""),
}


@pytest.fixture
def build(tmp_path):
    """Write the export and the steps, some of them changed or added, and give the two paths."""

    def write(export=None, **changed):
        folder = tmp_path / "intermediate_models"
        files = {f"step_{name}": model for name, model in (STEPS | changed).items() if model is not None}
        files["dataflow_parent"] = around("supported_op_partitions/partition_0.onnx")
        files["supported_op_partitions/partition_0"] = hardware()
        files["kernel_partitions/partition_0"] = hardware("hls", 3, "INT9")
        files["../export"] = export or whole()
        for name, model in sorted(files.items()):
            path = folder / f"{name}.onnx"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
            os.utime(path, (1e9, 1e9))
        return tmp_path / "export.onnx", folder

    return write


def short(path):
    return Path(path).stem.removeprefix("step_")


def failures(report):
    passing = ("identical", "close", "rounding")
    return {short(s.transformed): s.verdict for s in report.steps if not (s.verdict in passing and s.proved)}


def order(folder):
    return [short(stage.model) for stage in builds.stages(folder)]


def test_every_step_is_proved_in_order_with_the_hardware_inside_its_parent(build):
    report = mtop.verify(*build())
    assert report.ok and report.proved, str(report)
    assert [(short(step.transformed), short(step.original)) for step in report.steps] == [(s, "export") for s in STEPS]


def test_ages_do_not_count(build):
    _, folder = build()
    for age, name in enumerate(STEPS):
        os.utime(folder / f"step_{name}.onnx", (1e9 - age, 1e9 - age))
    assert order(folder) == list(STEPS)


def test_numbered_files_go_by_their_numbers(tmp_path):
    for name in ("10_a", "9_b", "0_c"):
        onnx.save(whole(), tmp_path / f"{name}.onnx")
    assert order(tmp_path) == ["0_c", "9_b", "10_a"]
    assert [short(step.transformed) for step in mtop.verify(tmp_path).steps] == ["9_b", "10_a"]


def test_unknown_steps_find_their_place_and_are_checked(build):
    export, folder = build(a_late_one=hardware("hls", 6), z_early_one=whole())
    found = order(folder)
    assert [name for name in found if name in STEPS] == list(STEPS)
    assert found.index("z_early_one") < found.index("convert_to_hw")
    assert found.index("specialize_layers") < found.index("a_late_one") < found.index("synthesize_bitfile")
    report = mtop.verify(export, folder)
    assert (failures(report), len(report.steps)) == ({}, len(STEPS) + 2)


@pytest.mark.parametrize("own", [whole(t=WRONG), hardware("hls", t=WRONG)], ids=["whole", "hardware"])
def test_a_faulty_unknown_step_leaves_the_known_ones_alone(build, own):
    assert failures(mtop.verify(*build(my_own=own))) == {"my_own": "different"}


@pytest.mark.parametrize(
    "own", [whole(head=TOPK), whole(x="float[1,1,6]", front="a = Flatten(x)")], ids=["TopK", "axes"]
)
def test_an_unknown_step_of_another_interface_leaves_the_known_ones_alone(build, own):
    assert failures(mtop.verify(*build(my_own=own))) == {}


@pytest.mark.parametrize(
    ("step", "broken", "reason"),
    [
        ("streamline", whole("a = some.domain.Strange(x)"), "Strange"),
        ("specialize_layers", hardware("hls").SerializeToString()[:50], "cut short"),
        ("hw_codegen", b"", "holds no graph"),
        ("my_own", b"junk", "not an ONNX model"),
        ("synthesize_bitfile", around("gone.onnx", "float[1,4] s", ""), "is missing"),
    ],
    ids=["unknown op", "cut", "empty", "junk", "missing partition"],
)
def test_a_step_that_cannot_run_is_listed_and_the_reports_are_written(build, cli, step, broken, reason):
    result = cli("verify", *build(**{step: broken}), "--json", "r.json", "--html", "r.html", status=2)
    data = json.loads(Path("r.json").read_text())
    (unrun,) = (one for one in data["steps"] if not one["proved"])
    assert (data["ok"], data["proved"], short(unrun["transformed"]), unrun["verdict"]) == (
        False,
        False,
        step,
        "not run",
    )
    assert all(reason in text for text in (unrun["reason"], result.output, Path("r.html").read_text()))


def test_a_difference_outranks_a_step_that_cannot_run(build, cli):
    result = cli("verify", *build(tidy_up=b"", hw_codegen=hardware("hls", t=WRONG)), status=1)
    assert "not run" in result.output


def test_a_build_of_which_no_step_runs(build, cli):
    assert "could not run" in cli("verify", *build(**dict.fromkeys(STEPS, b"")), status=2).output


def test_a_fault_that_stays_is_reported_once_and_a_second_one_too(build):
    second = with_weight(hardware("hls", t=WRONG), "w", W + np.eye(5, 4, dtype=F))
    kept = dict.fromkeys(("apply_folding_config", "minimize_bit_width"), hardware("hls", 2, t=WRONG))
    report = mtop.verify(*build(**kept, hw_codegen=second, synthesize_bitfile=None))
    assert failures(report) == {"apply_folding_config": "different", "hw_codegen": "different"}
    assert (short(report.transformed), report.first.channel, report.proved) == ("apply_folding_config", 2, False)
    assert [short(step.original) for step in report.steps[-3:]] == ["export", *["apply_folding_config"] * 2]


def test_a_faulty_unknown_step_does_not_make_an_earlier_fault_new(build):
    kept = dict.fromkeys(list(STEPS)[5:9], hardware("hls", t=WRONG))
    own = with_weight(hardware(), "w", W + np.eye(5, 4, dtype=F))
    report = mtop.verify(*build(streamline=whole(t=WRONG), **kept, my_own=own, **dict.fromkeys(list(STEPS)[3:5])))
    assert failures(report) == {"streamline": "different", "my_own": "different"}


def test_a_fault_that_an_unknown_step_brings_in_is_reported_once(build):
    report = mtop.verify(*build(my_own=hardware(t=WRONG), specialize_layers=hardware("hls", t=WRONG)))
    assert failures(report) == {"my_own": "different"}
    assert [short(step.transformed) for step in report.steps if short(step.original) == "my_own"] == [
        "specialize_layers"
    ]


def test_a_correct_unknown_step_does_not_make_an_earlier_fault_new(build):
    faulty = dict.fromkeys(list(STEPS)[3:]) | {"streamline": whole(t=WRONG), "hw_codegen": hardware("hls", t=WRONG)}
    assert failures(mtop.verify(*build(**faulty, my_own=hardware()))) == {"streamline": "different"}


def test_a_damaged_parent_stops_only_the_steps_that_need_it(build):
    export, folder = build()
    (folder / "dataflow_parent.onnx").write_bytes(b"junk")
    report = mtop.verify(export, folder)
    assert failures(report) == dict.fromkeys(list(STEPS)[4:], "not run")
    assert "dataflow_parent.onnx" in report.steps[-1].reason


def test_steps_after_a_mended_fault_are_compared_with_the_export(build):
    report = mtop.verify(*build(tidy_up=whole(t=WRONG)))
    assert failures(report) == {"tidy_up": "different"}
    assert {short(step.original) for step in report.steps} == {"export"}


def test_a_type_is_checked_in_a_step_that_changes_nothing_else(build):
    report = mtop.verify(*build(minimize_bit_width=hardware("hls", 2, "INT5")))
    assert (failures(report), report.first.kind) == ({"minimize_bit_width": "different"}, "type")


def test_the_original_is_loaded_and_run_once(build, monkeypatch):
    counts = collections.Counter()

    def count(owner, name, key):
        plain = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (counts.update([key(*a)]), plain(*a, **k))[1])

    def counted(*models):
        counts.clear()
        assert mtop.verify(*models).ok
        return counts.copy()

    count(load, "_parse", lambda path: path.name)
    count(baseline, "verify_pair", lambda *_: "comparisons")
    count(baseline.Reference, "__init__", lambda *_: "references")
    count(runs.Runner, "run", lambda runner, *_: runner._subject.network.name)
    export, folder = build()
    pair, chain = counted(export, folder / "step_streamline.onnx"), counted(export, folder)
    assert (chain["export.onnx"], chain["references"]) == (1, 1)
    assert chain[str(export)] == pair[str(export)] > 0
    assert chain["comparisons"] <= 4  # steps that change only the folding share one


def test_hardware_steps_are_compared_with_each_other_as_they_are(build):
    _, folder = build(hw_codegen=hardware("hls", t=WRONG))
    first, same, other = (folder / f"step_{s}.onnx" for s in ("specialize_layers", "minimize_bit_width", "hw_codegen"))
    assert (mtop.verify(first, same).proved, mtop.verify(first, other).verdict) == (True, "different")


def test_a_build_against_saved_outputs(build):
    _, folder = build(hw_codegen=hardware("hls", t=WRONG))
    report = mtop.verify(folder, inputs=X, expected=SCORES)
    assert [short(step.transformed) for step in report.steps if step.verdict != "identical"] == ["hw_codegen"]
    assert not report.proved


@pytest.mark.parametrize("head", [TOPK, f"m = Mul(s, half) z = Add(m, bias) y = {FINN}.LabelSelect <K = 1> (z)"])
def test_an_appended_label_is_a_change_and_the_scores_are_still_compared(head):
    report = mtop.verify(whole(), whole(head=head))
    assert (report.ok, report.proved, len(report.changes)) == (True, True, 1), str(report)
    report = mtop.verify(whole(), whole(head=head, bias=BIAS + F([0, 0, 0.2, 0])))
    assert (report.verdict, report.first.kind) == ("different", "bias"), str(report)


def test_a_label_cannot_become_scores_again():
    assert mtop.verify(whole(head=TOPK), whole()).verdict == "different"


EXPORT = whole(label=None, t=(T - 0.5) / 16)
MERGED = whole("a = Div(x, k)", k=16, t=(T - 0.5) / 16)
PRE = set_label(graph("(float[1,6] raw) => (float[1,6] x) { x = Div(raw, k) }", k=16), "raw", "UINT4")


def test_later_steps_are_compared_with_the_one_that_changed_the_interface(build):
    late = dict.fromkeys(list(STEPS)[3:])
    labelled = whole("a = Div(x, k)", TOPK, k=16, t=(T - 0.5) / 16)
    report = mtop.verify(*build(EXPORT, qonnx_to_finn=EXPORT, tidy_up=labelled, streamline=whole(head=TOPK), **late))
    assert report.ok and report.proved, str(report)
    found = [(short(step.original), len(step.changes)) for step in report.steps]
    assert found == [("export", 0), ("export", 2), ("tidy_up", 0)]


def test_strict_names_the_first_step_that_rounds(build):
    front = "(float[1,6] x) => (y) { a = Div(x, k) n = q.%s y = MatMul(n, w) }"
    export = graph(front % "Quant(a, one, zero, two)", k=1, one=1, zero=0, two=2, w=V)
    ties = graph(front % "MultiThreshold <out_bias = -2.0> (a, t)", k=1, t=[[-1.5, -0.5, 0.5]], w=V)
    paths = build(export, **dict.fromkeys(STEPS) | {"qonnx_to_finn": ties, "tidy_up": ties})
    report = mtop.verify(*paths, strict=True)
    assert (report.verdict, report.ok, short(report.transformed)) == ("rounding", False, "qonnx_to_finn")


def test_merged_preprocessing_is_seen_and_hides_no_fault():
    report = mtop.verify(EXPORT, MERGED)
    assert (report.ok, report.proved, "in front of" in str(report)) == (True, True, True), str(report)
    report = mtop.verify(EXPORT, with_weight(MERGED, "t", (WRONG - 0.5) / 16))
    assert (report.verdict, report.first.channel) == ("different", 2)


@pytest.mark.parametrize("label", [None, "UINT4"])
def test_new_arithmetic_is_a_fault_unless_the_label_is_new(label):
    assert mtop.verify(whole(label=label), whole("a = Div(x, k)", k=16, label=label)).verdict == "different"


def test_folded_preprocessing_is_never_guessed():
    report = mtop.verify(EXPORT, whole())
    assert (report.verdict, "--pre" in str(report)) == ("different", True)
    report = mtop.verify(EXPORT, whole(), pre=PRE)
    assert report.ok and report.proved, str(report)
    assert mtop.verify(EXPORT, whole(), pre=with_weight(PRE, "k", F(15))).verdict == "different"
    assert mtop.verify(EXPORT, whole(t=WRONG), X, pre=PRE).first.channel == 2
    assert mtop.verify(EXPORT, inputs=X, expected=SCORES, pre=PRE).ok


def test_pre_serves_a_build_whose_early_steps_lack_it(build, cli):
    onnx.save(PRE, "pre.onnx")
    paths = build(EXPORT, qonnx_to_finn=EXPORT, tidy_up=MERGED)
    assert "proved for every input" in cli("verify", *paths, "--pre", "pre.onnx").output
    paths = build(EXPORT, qonnx_to_finn=EXPORT, tidy_up=EXPORT)
    assert "proved for every input" in cli("verify", *paths, "--pre", "pre.onnx").output
    assert "--pre" in cli("verify", *paths, status=1).output


@pytest.mark.parametrize("step", ["qonnx_to_finn", "tidy_up", "my_own"])
def test_pre_still_serves_after_an_early_fault(build, step):
    early = {"qonnx_to_finn": EXPORT, "tidy_up": EXPORT, step: with_weight(EXPORT, "t", (WRONG - 0.5) / 16)}
    assert failures(mtop.verify(*build(EXPORT, **early), pre=PRE)) == {step: "different"}


def test_pre_still_serves_after_a_label_was_appended(build):
    ranked, late = whole(head=TOPK, label=None, t=(T - 0.5) / 16), dict.fromkeys(list(STEPS)[3:])
    paths = build(EXPORT, qonnx_to_finn=ranked, tidy_up=ranked, streamline=whole(head=TOPK), **late)
    assert failures(mtop.verify(*paths, pre=PRE)) == {}


def test_pre_that_takes_bytes_in_another_layout():
    text = "(uint8[1,4,5,3] raw) => (x) { a = Cast <to = 1> (raw) x = Transpose <perm = [0, 3, 1, 2]> (a) }"
    front = "b = Cast <to = 1> (x) a = Transpose <perm = [0, 3, 1, 2]> (b)"
    original, folded = padded("1,3,4,5"), padded("1,4,5,3", front)
    folded.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    for model in (original, folded):
        del model.graph.quantization_annotation[:]
    assert mtop.verify(original, folded, pre=graph(text)).proved


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[1,5] r) => (float[1,5] x) { x = Neg(r) }", r"gives the shape \(1, 5\)"),
        ("(float[1,6] r, float[1,6] s) => (x) { x = Add(r, s) }", "one input and one output"),
    ],
)
def test_a_pre_that_does_not_fit(text, message):
    with pytest.raises(mtop.MtopError, match=f"pre: .*{message}"):
        mtop.verify(EXPORT, whole(), pre=graph(text))


def padded(shape, front="a = Identity(x)", layout=None, seed=4):
    text = f"""(float[{shape}] x) => (y) {{ {front}
        p = Conv <pads = [1, 1, 1, 1]> (a, v) y = q.MultiThreshold(p, t) }}"""
    model = set_label(graph(text, v=integers(seed, -3, 4, 5, 3, 3, 3), t=T), "x", "UINT4")
    if layout:
        model.graph.quantization_annotation[0].quant_parameter_tensor_names.add(
            key="tensor_layout", value=str([*layout])
        )
    return model


@pytest.mark.parametrize(("first", "last"), [("1,3,4,5", "1,4,5,3"), ("1,3,3,3", "1,3,3,3")])
def test_an_input_with_its_channels_last(first, last):
    original, turn = padded(first, layout="NCHW"), "a = Transpose <perm = [0, 3, 1, 2]> (x)"
    report = mtop.verify(original, padded(last, turn, "NHWC"))
    assert (report.ok, report.proved, "another layout" in str(report)) == (True, True, True), str(report)
    assert mtop.verify(original, padded(last, turn, "NHWC", seed=5)).first.kind == "weights"


def test_a_reshape_is_no_change_of_layout():
    reshaped = padded("1,4,5,3", "to = Constant <value_ints = [1, 3, 4, 5]> () a = Reshape(x, to)")
    assert mtop.verify(padded("1,3,4,5"), reshaped).verdict == "different"


def test_an_input_with_more_axes_of_length_1():
    report = mtop.verify(whole(), whole("a = Flatten(x)", x="float[1,1,1,6]"), X)
    assert (report.verdict, report.proved, len(report.changes)) == ("identical", True, 1)


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize(("x_axes", "y_axes"), [((6,), (1, 1, 4)), ((1, 1, 6), (4,)), ((6, 1), (4, 1))])
def test_saved_arrays_fit_whatever_their_axes_of_length_1(cli, count, x_axes, y_axes):
    onnx.save(whole(), "m.onnx")
    np.save("x.npy", X[:count].reshape(count, *x_axes))
    np.save("y.npy", SCORES[:count].reshape(count, *y_axes))
    np.save("wrong.npy", SCORES[:count, ::-1].reshape(count, *y_axes))
    assert "only tested" in cli("verify", "m.onnx", "-i", "x.npy", "--expected", "y.npy").output
    cli("verify", "m.onnx", "-i", "x.npy", "--expected", "wrong.npy", status=1)
    cli("run", "m.onnx", "-i", "x.npy", "-o", "found.npz")
    assert_same(np.load("found.npz")["y"].reshape(count, 4), SCORES[:count])


def test_saved_outputs_of_another_count():
    with pytest.raises(mtop.MtopError, match="does not hold the outputs of 20 samples"):
        mtop.verify(whole(), inputs=X, expected=SCORES[:7])


def test_a_builds_output_folder_stands_for_its_steps(build):
    export, steps = build(streamline=whole(t=WRONG))
    assert failures(mtop.verify(export, steps.parent)) == {"streamline": "different"}
    shutil.rmtree(steps)
    with pytest.raises(mtop.MtopError, match="no model but the original"):
        mtop.verify(export, export.parent)
