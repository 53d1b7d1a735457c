"""FINN's layers against plain numpy."""

import numpy as np
import onnx
import pytest

import mtop
from bench import networks
from tests.helpers import assert_same, one_node, run
from tests.ops.finn.cases import CASES, FINN, F, X

FORMS = [(name, form) for name, case in CASES.items() for form in case.forms]


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_layer(name, form):
    case = CASES[name]
    model, feeds = case.model(form, opset={"": case.oldest_opset, "hls": 13, "rtl": 20}[form])
    results = run(model, **feeds)
    case.check(results)
    assert [found.dtype for found in results] == [wanted.dtype for wanted in case.wanted]


@pytest.mark.parametrize("name", CASES)
def test_operands_may_arrive_at_run_time(name):
    case = CASES[name]
    model, feeds = case.model(case.forms[-1], opset=11, fed=True)
    case.check(run(model, **feeds))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if len(case.arrays[0]) == 1])
def test_stacked_samples_give_what_each_gives_alone(name):
    case = CASES[name]
    model, feeds = case.model(case.forms[0])
    session, samples = mtop.Session(model), [np.roll(feeds["x"], k) for k in range(3)]
    alone = [session.run(None, {"x": x}) for x in samples]
    for k, found in enumerate(session.run(None, {"x": np.concatenate(samples)})):
        assert_same(found.ravel(), np.concatenate([results[k] for results in alone]).ravel())


@pytest.mark.parametrize("name", CASES)
def test_prepared_and_transformed_models_give_the_same(name):
    case = CASES[name]
    model, feeds = case.model(case.forms[0])
    case.check(run(mtop.prepare(model), **feeds))
    case.check(run(mtop.transform(model), **feeds))


def damaged(case):
    """The case with one attribute, or the shape of one input, made wrong."""
    for name, value in case.stated.items():
        yield case._replace(stated={key: item for key, item in case.stated.items() if key != name})
        wrong = [0, -7, 2**62, "text"] if isinstance(value, int) else [3, "text"]
        if isinstance(value, list | tuple):
            wrong += [[1], [0] * len(value), [-2] * len(value), [2**62] * len(value)]
        yield from (case._replace(stated=case.stated | {name: item}) for item in wrong)
    for k, array in enumerate(case.arrays):
        for wrong in (array.ravel()[0], array.ravel()[:7], array[..., :0], array[None, None]):
            yield case._replace(arrays=[*case.arrays[:k], np.asarray(wrong), *case.arrays[k + 1 :]])
    yield case._replace(arrays=case.arrays[:1])
    yield case._replace(wanted=case.wanted * 3)


@pytest.mark.parametrize("name", {case.op: name for name, case in CASES.items()}.values())
def test_a_damaged_layer_runs_or_gives_an_error_that_names_it(name):
    refusals = []
    for case in damaged(CASES[name]):
        model, feeds = case.model(case.forms[-1])
        try:
            run(model, **feeds)
        except mtop.MtopError as error:
            refusals.append(str(error))
    assert all("node '" in text for text in refusals), refusals
    assert refusals or CASES[name].op in (
        "StreamingFIFO",
        "IODMA",
        "TLastMarker",
        "DuplicateStreams",
        "ReplicateStream",
    )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("upsample", {"HO": 6}, "whole factor, not from 4 to 6"),
        ("vvau", {"PE": 4}, "PE is 4, which does not divide 6 channels"),
        ("depthwise window", {"SIMD": 4}, "SIMD is 4, which does not divide 6 channels"),
        ("max pool", {"Function": "Median"}, "Function must be one of MaxPool"),
        ("reshape", {"out_shape": [1, 7]}, r"cannot take the shape \(1, 7\)"),
        ("split", {"ChannelsPerStream": [1, 1, 1]}, r"into \[1, 1, 1\] channels"),
        ("shuffle", {"perm": [0, 1, 1, 3]}, "is no order of the axes"),
        ("crop", {"CropEast": 4}, "leave nothing"),
        ("token", {"TokenIndex": 5}, "TokenIndex must be from -5 to 4"),
        ("token padding", {"PadRight": 2}, "holds 3 tokens"),
        ("labels", {"K": 5}, "K must be from 1 to 4"),
        ("attention, mask none", {"mask_mode": "const"}, "call for 4 inputs, not 3"),
        ("loop", {"iteration": 4}, "does not last 4 iterations"),
        ("where", {"opset": 8}, "needs opset 9"),
        ("requant to (0, 7)", {"outputDataType": "FLOAT32"}, "cannot round"),
    ],
)
def test_errors_say_what_is_wrong(name, changes, message):
    with pytest.raises(mtop.MtopError, match=f"node 'n'.*{message}"):
        mtop.Session(CASES[name].model(**changes)[0])


@pytest.mark.parametrize("op", ["StreamingFCLayer_Batch", "MatrixVectorActivation", "Thresholding_Batch"])
def test_old_names_are_said_to_be_old(op):
    with pytest.raises(mtop.MtopError, match=rf"{op} \(node 'n': this name is from before FINN 0\.10"):
        mtop.Session(one_node(op, X, domain=FINN)[0])


def test_a_checksum_may_be_there_but_not_be_read():
    model, feeds = one_node("CheckSum_hls", X, domain=f"{FINN}.hls", outputs=2)
    with pytest.raises(mtop.MtopError, match="cannot be read"):
        mtop.Session(model)
    del model.graph.output[1]
    assert_same(run(model, **feeds)[0], X)


@pytest.mark.parametrize("name", ["reshape", "shuffle", "upsample", "depthwise window", "global pool"])
def test_a_free_batch_axis_stays_free(name):
    model, _ = CASES[name].model(shape=["N", 4, 5, 6])
    assert_same(run(model, x=np.concatenate([X, X]))[0][1], run(CASES[name].model()[0], x=X)[0][0])


def test_labels_keep_the_type_that_the_graph_states():
    model, feeds = CASES["labels"].model()
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_same(run(model, **feeds)[0], F([[1, 3, 2]]))


def test_all_integer_forms_of_a_network_agree():
    x = np.random.default_rng(0).standard_normal((5, 3, 10, 10), F)
    streamlined, *others = (mtop.Session(networks.small(form)).run(None, {"x": x})[0] for form in networks.FORMS[1:])
    assert len(np.unique(streamlined, axis=0)) == 5
    for found in others:
        assert_same(found, streamlined)
