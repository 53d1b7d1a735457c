"""`--labels` tells scores from classes by the op that makes them."""

import numpy as np
import onnx
import pytest

from mtop.runtime.session import Session
from tests.helpers import graph

X = np.float32([[5, 6, 9], [9, 2, 1], [3, 8, 4], [7, 0, 1]])
LABELS = np.int64([2, 0, 1, 1])  # the last is wrong
FINN = "finn.custom_op.fpgadataflow"
WEIGHTS = {"two": np.int64([2]), "row": np.int64([-1, 1, 2]), "ids": np.int64([0, 1, 2]), "eye": np.eye(3, dtype="i1")}


def score(cli, body, batch=1, x=X, labels=LABELS, status=0):
    onnx.save(graph(f"(float[{batch},3] x) => (y) {{ {body} }}", **WEIGHTS), "m.onnx")
    np.save("x.npy", x)
    np.save("labels.npy", labels)
    return cli("run", "m.onnx", "-i", "x.npy", "--labels", "labels.npy", status=status).output


@pytest.mark.parametrize("batch", [1, 2, "N"])
@pytest.mark.parametrize(
    "body",
    [
        "y = Cast <to = 3> (x)",
        "y = Cast <to = 6> (x)",
        "y = ArgMax <axis = 1> (x)",
        "y = ArgMax <axis = 1, keepdims = 0> (x)",
        "v, i = TopK(x, two) f = Cast <to = 1> (i) r = Reshape(f, row) y = Identity(r)",
        "v, i = TopK(x, two) y = Gather(ids, i)",
        "i = ArgMax <axis = 1> (x) y = Gather(eye, i)",
        f"i = {FINN}.LabelSelect <K = 2> (x) f = {FINN}.StreamingFIFO(i) y = Cast <to = 1> (f)",
    ],
)
def test_scores_and_classes_of_any_type(cli, body, batch):
    assert "75.00% (3 of 4)" in score(cli, body, batch)


def test_classes_from_inside_a_partition(cli):
    child = graph("(float[1,3] x) => (y) { v, i = TopK(x, two) y = Cast <to = 1> (i) }", **WEIGHTS)
    onnx.save(child, "child.onnx")
    assert "(3 of 4)" in score(cli, f'y = {FINN}.StreamingDataflowPartition <model = "child.onnx"> (x)')


def test_a_batch_of_decisions_is_no_row_of_scores(cli):
    body = "m = ReduceMin <axes = [1]> (x) y = Sign(m)"
    assert "(3 of 4)" in score(cli, body, 2, labels=[1, 1, 0, 0])


def test_one_sample_with_a_one_hot_label(cli):
    assert "(1 of 1)" in score(cli, "y = Identity(x)", x=X[:1], labels=[[0, 0, 1]])


def test_sorted_scores_name_no_class(cli):
    assert "sorted scores" in score(cli, "y, i = TopK(x, two)", status=2)


def test_wrong_labels_stop_the_run_at_its_first_chunk(cli, monkeypatch):
    chunks, stream = [], Session.stream
    monkeypatch.setattr(Session, "stream", lambda *given: (chunks.append(0) or chunk for chunk in stream(*given)))
    assert "4 labels, but there are 20000" in score(cli, "y = Neg(x)", x=np.tile(X, (5000, 1)), status=2)
    assert len(chunks) == 1
