from pathlib import Path

import numpy as np
import onnx
import pytest

from mtop.cli import streamline as command
from tests.helpers import labels, ops, weight, with_weight
from tests.transforms.exports import KINDS, Export, F, assert_same_outputs, samples


@pytest.fixture
def export(cli):
    onnx.save(model := KINDS["residual"](exact=True), "export.onnx")
    return model


@pytest.mark.parametrize(("flags", "product"), [([], "Conv"), (["--lower"], "Im2Col")])
def test_it_writes_a_proved_model(cli, export, flags, product):
    assert "wrote out.onnx: proved" in cli("streamline", "export.onnx", "-o", "out.onnx", *flags).output
    result = onnx.load("out.onnx")
    assert product in ops(result)
    assert_same_outputs(export, result, samples(export))


def test_it_names_what_stays_in_float_until_the_input_has_a_type(cli):
    net = Export(1, 6, exact=True)
    onnx.save(net.model(net.relu(net.dense(net.op("Div", "x", 128), 6, 4))), "export.onnx")
    output = cli("streamline", "export.onnx", "-o", "out.onnx").output
    assert "in float   node 'MatMul_2' (MatMul): its input is not quantized" in output
    np.save("pixels", F(np.random.default_rng(0).integers(0, 256, (5, 6))))
    output = cli("streamline", "export.onnx", "-o", "out.onnx", "--input-type", "UINT8", "-i", "pixels.npy").output
    assert "in float" not in output and "5 samples" in output and "wrote out.onnx: proved" in output
    assert labels(onnx.load("out.onnx"))["x"] == "UINT8"
    np.save("pixels", F([[0.5] * 6]))
    refused = cli("streamline", "export.onnx", "-o", "out.onnx", "--input-type", "UINT8", "-i", "pixels.npy", status=2)
    assert "pixels.npy: input 'x' is labelled UINT8, but the samples hold other numbers" in refused.stderr


def test_it_writes_nothing_if_the_proof_fails(cli, export, monkeypatch):
    correct = command.streamlined

    def faulty(*arguments, **options):
        result = correct(*arguments, **options)
        table = [node for node in result.model.graph.node if node.op_type == "MultiThreshold"][1].input[1]
        return result._replace(model=with_weight(result.model, table, weight(result.model, table) + 1))

    monkeypatch.setattr(command, "streamlined", faulty)
    assert "nothing was written" in cli("streamline", "export.onnx", "-o", "out.onnx", status=1).output
    assert [path.name for path in Path().iterdir()] == ["export.onnx"]


def test_it_writes_the_model_but_fails_if_the_exports_own_rounding_flips_often(cli):
    net = Export(1, 32)
    weights = net.quant(F(net.rng.normal(0, 0.3, (32, 32))), 2, scale=0.3, narrow=1)
    sums = net.op("MatMul", net.quant("x", scale=0.7), weights)
    onnx.save(net.model(net.quant(sums, 6, scale=2 * F(0.3) * F(0.7))), "export.onnx")  # each odd sum is a tie
    assert "no integer graph can do better" in cli("streamline", "export.onnx", "-o", "out.onnx", status=1).output
    assert "Quant" not in ops(onnx.load("out.onnx"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.onnx", "-o", "out.onnx"], "missing.onnx"),
        (["export.onnx", "-o", "out.onnx", "--input-type", "FLOAT32"], "must be an integer datatype"),
        (["export.onnx", "-o", "x.npy", "-i", "x.npy"], "it would overwrite the input x.npy"),
        (["export.onnx", "-o", "no/out.onnx"], "cannot write no/out.onnx"),
    ],
)
def test_bad_arguments_are_refused(cli, export, arguments, message):
    np.save("x", samples(export)[0])
    assert message in cli("streamline", *arguments, status=2).output
    assert sorted(path.name for path in Path().iterdir()) == ["export.onnx", "x.npy"]
