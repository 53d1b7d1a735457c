"""The manual's examples run, and its links lead somewhere."""

import re
import shlex

import numpy as np
import onnx
import pytest

import mtop
from bench import networks
from mtop.transforms.pipeline import PASSES
from tests.helpers import ROOT, assert_same, attributes, graph, ops, weight

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PASS_EXAMPLES = re.findall(
    r"## (\S+)\n\n```onnx\n(.*?)→\n(.*?)```", (ROOT / "docs/transforms.md").read_text("utf-8"), re.DOTALL
)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_and_links(page, cli):
    for form in networks.FORMS:
        onnx.save(mtop.transform(networks.small(form), []), f"{form}.onnx")  # with shapes, for qonnx
    x = np.random.default_rng(0).standard_normal((5, 3, 10, 10), np.float32)
    (y,) = mtop.Session("streamlined.onnx").run(None, {"x": x})
    for name, array in {"inputs": x, "expected": y, "labels": y.argmax(axis=1)}.items():
        np.save(name, array)
    text, names = page.read_text("utf-8"), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    for command in re.findall(r"^\$ mtop (.*)", text, re.MULTILINE):
        cli(*shlex.split(command, comments=True))
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


def test_every_pass_has_an_example():
    assert [name for name, _, _ in PASS_EXAMPLES] == list(PASSES)


@pytest.mark.parametrize(("name", "before", "after"), PASS_EXAMPLES, ids=[example[0] for example in PASS_EXAMPLES])
def test_each_pass_does_what_its_example_shows(name, before, after):
    found, shown = mtop.transform(graph(before), [name]), graph(after)
    assert ops(found) == ops(shown)
    for ours, theirs in zip(found.graph.node, shown.graph.node, strict=True):
        assert attributes(ours).items() >= attributes(theirs).items()
        for our_input, their_input in zip(ours.input, theirs.input, strict=True):
            if any(tensor.name == their_input for tensor in shown.graph.initializer):
                assert_same(weight(found, our_input), weight(shown, their_input))
