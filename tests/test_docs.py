"""The manual's examples run, and its links lead somewhere."""

import inspect
import os
import re
import shlex
import shutil
from importlib.util import find_spec
from operator import attrgetter

import pytest

import mtop
from mtop.cli.demo import demo
from mtop.transforms.pipeline import PASSES
from tests.helpers import ROOT, assert_same, attributes, graph, ops, weight

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
PASS_EXAMPLES = re.findall(
    r"## (\S+)\n\n```onnx\n(.*?)→\n(.*?)```", (ROOT / "docs/transforms.md").read_text("utf-8"), re.DOTALL
)


@pytest.fixture(scope="module")
def demo_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    assert demo(str(folder)) == 0
    return folder


def run_examples(page, cli):
    """Run a page's code and commands in order. Yields the lines that it shows of each command, and the real ones."""
    names = {}
    for language, code in re.findall(r"```(python|console)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(code, names)
        for command, shown in re.findall(r"^\$ mtop (.*)\n((?:[^$].*\n)*)", code, re.MULTILINE):
            differs = command.startswith("verify") and "DIFFERENT" in shown
            result = cli(*shlex.split(command, comments=True), status=int(differs))
            yield set(shown.splitlines()) - {"..."}, set(result.stdout.splitlines())


@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL], ids=lambda page: page.name)
def test_examples_run_on_the_demos_files(page, cli, demo_files):
    shutil.copytree(demo_files, ".", dirs_exist_ok=True)
    for shown, real in run_examples(page, cli):
        assert page.name != "README.md" or shown <= real


@pytest.mark.skipif(
    not (all(map(find_spec, ("brevitas", "finn"))) or os.environ.get("MTOP_REQUIRE_FINN")),
    reason="Brevitas or finn-plus is not installed",
)
@pytest.mark.filterwarnings("ignore")
def test_the_tutorial(cli):
    *_, (_, last) = run_examples(TUTORIAL, cli)  # its numbers depend on the training
    assert "breaks at  steps/5_narrowed.onnx" in last


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists()


@pytest.mark.parametrize("name", [*sorted(set(mtop.__all__) - {"MtopError", "Report"}), "testing.assert_equivalent"])
def test_the_reference_and_the_docstring_give_every_argument(name):
    function = attrgetter(name)(mtop)
    parameters = inspect.signature(function).parameters.values()
    signature = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert f"`mtop.{name}{signature}`" in (ROOT / "docs/reference.md").read_text("utf-8")
    assert all(f" {parameter.name}: " in function.__doc__ for parameter in parameters)
    assert "Raises:" in function.__doc__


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
