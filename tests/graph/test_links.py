"""Models and their external data behind symbolic links."""

import numpy as np
import onnx
import pytest

import mtop
from mtop.graph.load import has_external_data
from tests.helpers import assert_same, graph, run

W = np.arange(600, dtype=np.float32)


@pytest.fixture
def store(tmp_path):
    """A folder with a model and its data, beside an empty one for links."""
    for name in ("store", "links"):
        (tmp_path / name).mkdir()
    model = graph("(float[600] x) => (y) { n = Neg(w) y = Sub(x, n) }", w=W)
    onnx.save(model, str(tmp_path / "store/m.onnx"), save_as_external_data=True, location="m.data")
    return tmp_path / "store"


def test_a_model_written_through_a_link_loads_by_that_link(store, cli):
    link = store.parent / "links/out.onnx"
    link.symlink_to(store / "out.onnx")
    cli("transform", store / "m.onnx", "-o", link)
    assert has_external_data(link)
    assert_same(run(link, x=W)[0], 2 * W)


def test_a_cache_of_links_to_blobs_loads(store):
    links = store.parent / "links"
    for name, blob in (("m.onnx", "5d41"), ("m.data", "7d79")):
        (store / name).rename(store / blob)
        (links / name).symlink_to(f"../store/{blob}")
    assert_same(run(links / "m.onnx", x=W)[0], 2 * W)


def test_a_linked_model_reads_no_data_from_a_third_folder(store):
    links = store.parent / "links"
    (links / "m.onnx").symlink_to(store / "m.onnx")
    (links / "m.data").symlink_to((store / "m.data").rename(store.parent / "elsewhere"))
    with pytest.raises(mtop.MtopError, match="outside the model's folder"):
        mtop.Session(links / "m.onnx")
