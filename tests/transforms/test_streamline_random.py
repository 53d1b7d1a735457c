"""Random branching networks, in several spellings, streamline and are proved."""

import numpy as np
import onnx
import pytest

import mtop
from tests.random_networks import RandomNetwork
from tests.transforms.exports import F, assert_runs_in_qonnx, outputs_of


@pytest.mark.parametrize("seed", range(60))
def test_random_networks(seed):
    label = [None, None, None, "UINT3", "BIPOLAR"][seed % 5]
    built, rng = RandomNetwork(seed, spelling=seed % 3, label=label), np.random.default_rng(seed)
    values = {None: np.arange(-40, 41) / 16, "UINT3": np.arange(8), "BIPOLAR": [-1, 1]}[label]
    xs, result = F(rng.choice(values, (24, *built.shape))), mtop.streamline(built.model, lower=seed % 2 == 1)
    onnx.checker.check_model(result)
    assert not {"Quant", "BipolarQuant", "QuantizeLinear"} & {node.op_type for node in result.graph.node}

    report = mtop.verify(built.model, result, samples=8)
    assert report.proved and (report.ok or report.first.kind == "frequent"), str(report)
    found, wanted = (np.concatenate(outputs_of(model, xs), axis=-1) for model in (result, built.model))
    agree = np.isclose(found, wanted, atol=1e-4).all(axis=(1, 2))
    assert agree.all() or (not built.exact and (agree.mean() > 0.9 or not report.ok))
    assert_runs_in_qonnx(result, result, xs[0])
