"""Random branching pairs, correct and mutated, against every input that they can have.

Run more of them with `python -m tests.verification.test_soundness 10000`.
"""

import collections
import itertools
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import mtop
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from tests.random_networks import RandomNetwork

SPACES = [((1, 2, 2), "UINT2", 4), ((2, 1, 3), "UINT2", 4), ((1, 3, 3), "BINARY", 2), ((2, 2, 2), "BINARY", 2)]


def outputs(model, x):
    network = Network.of(model)
    found = Program(network, ["x"], [value.name for value in network.outputs]).run_stack([x])
    return np.hstack([y.reshape(len(x), -1) for y in found])


def differing(ours, theirs):
    """For each input: whether an output is clearly past the tolerance."""
    return (~(np.abs(ours - theirs) <= 1e-3 * np.abs(ours).max(initial=0) + 1e-5)).any(axis=1)


def change_a_constant(model, rng):
    floats = [tensor for tensor in model.graph.initializer if tensor.data_type == tensor.FLOAT]
    tensor = floats[rng.integers(len(floats))]
    data = numpy_helper.to_array(tensor).copy()
    k, steps = rng.integers(data.size), np.abs(data[np.isfinite(data) & (data != 0)])
    step = 1 if (data == np.rint(data)).all() else steps.min() if steps.size and data.ndim > 1 else 0.25 * data.flat[k]
    data.flat[k] += step * rng.choice([-1, 1])
    tensor.CopyFrom(numpy_helper.from_array(data, tensor.name))


def change_an_attribute(model, rng):
    changes = {
        "Quant": [{"narrow": 0}, {"narrow": 1}, {"rounding_mode": "FLOOR"}, {"rounding_mode": "HALF_UP"}],
        "MultiThreshold": [{"out_bias": 1.0}, {"out_scale": 2.0}],
        "AveragePool": [{"count_include_pad": 0}, {"count_include_pad": 1}],
        "LeakyRelu": [{"alpha": 0.3}],
    }
    nodes = [node for node in model.graph.node if node.op_type in changes]
    node = nodes[rng.integers(len(nodes))]
    ((name, value),) = changes[node.op_type][rng.integers(len(changes[node.op_type]))].items()
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


def shift_the_padding(model, rng):
    pads = [a for node in model.graph.node for a in node.attribute if a.name in ("pads", "pad_amount") and any(a.ints)]
    ints = pads[rng.integers(len(pads))].ints
    ints[:] = [0, 0, ints[0] + ints[2], ints[1] + ints[3]]


def change_the_wiring(model, rng):
    nodes = [node for node in model.graph.node if node.op_type in ("Concat", "Sub", "Add", "MaxPool")]
    node = nodes[rng.integers(len(nodes))]
    if node.op_type in ("Add", "MaxPool"):
        node.op_type = {"Add": "Sub", "MaxPool": "AveragePool"}[node.op_type]
    else:
        node.input[:] = node.input[::-1]


def drop_a_node(model, rng):
    nodes = [node for node in model.graph.node if node.op_type in ("Quant", "Relu", "Clip", "MultiThreshold")]
    node = nodes[rng.integers(len(nodes))]
    node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output, node.name))


MUTATIONS = [*[change_a_constant] * 4, change_an_attribute, shift_the_padding, change_the_wiring, drop_a_node]


def mutated(model, rng, x):
    while True:
        mutant = onnx.ModelProto()
        mutant.CopyFrom(model)
        try:
            MUTATIONS[rng.integers(len(MUTATIONS))](mutant, rng)
            return mutant, outputs(mutant, x)
        except (ValueError, mtop.MtopError):  # it has no such node, or no longer runs
            continue


def check(seed):
    """Verifies one correct pair and one mutated pair. One sample leaves nearly all to the proof."""
    rng = np.random.default_rng(seed)
    shape, label, count = SPACES[seed % len(SPACES)]
    x = np.float32(list(itertools.product(range(count), repeat=int(np.prod(shape))))).reshape(-1, 1, *shape)
    original, rewritten = (RandomNetwork(seed, spelling, shape, label, blocks=(1, 5)).model for spelling in (0, 1))
    rewrites = [
        lambda: rewritten,
        lambda: mtop.transform(rewritten),
        lambda: mtop.streamline(rewritten, lower=seed % 2),
    ]
    correct = rewrites[rng.integers(len(rewrites))]()
    original, correct = (original, correct)[:: -1 if rng.random() < 0.2 else 1]
    wanted = outputs(original, x)
    by_rounding = differing(wanted, outputs(correct, x))

    report = mtop.verify(original, correct, seed=seed, threads=1)
    assert report.ok or (report.proved and report.first.kind == "frequent") or report.verdict == "inconclusive", str(
        report
    )
    assert not by_rounding.any() or report.near_boundaries or not report.proved

    mutant, found = mutated(correct, rng, x)
    differs = found.shape != wanted.shape or bool((differing(wanted, found) & ~by_rounding).any())
    judged = mtop.verify(original, mutant, seed=seed, samples=1, threads=1)
    assert not (differs and (judged.proved or judged.ok)), str(judged)
    return {
        "correct, proved": report.proved,
        "mutants that differ": differs,
        "and are different": differs and judged.verdict == "different",
    }


@pytest.mark.parametrize("first", range(0, 150, 10))
def test_no_pair_that_differs_is_proved_and_no_correct_one_is_different(first):
    counts = collections.Counter()
    for seed in range(first, first + 10):
        counts.update(check(seed))
    assert counts["correct, proved"] >= 9
    assert counts["and are different"] >= 0.8 * counts["mutants that differ"] > 0


ONCE_MISJUDGED = [
    *(1543, 1829, 1928, 2162, 3685, 3770, 5705, 7011, 9683, 11002),
    *(20252, 21101, 21140, 32508, 32755, 33817, 34674, 40431, 52992, 54247),
]


@pytest.mark.parametrize("seed", ONCE_MISJUDGED)
def test_pairs_that_a_long_run_found(seed):
    assert check(seed)["correct, proved"]


@pytest.mark.parametrize("seed", [8985, 41053])
def test_a_pool_that_only_one_graph_can_move_past_its_thresholds_is_no_fault(seed):
    check(seed)  # it asserts that the correct pair is not different


def main(pairs, first=0):
    counts = collections.Counter()
    for seed in range(first, first + pairs // 2):
        try:
            found = check(seed)
            counts.update(found, pairs=2)
            if not found["correct, proved"] or found["mutants that differ"] != found["and are different"]:
                print(f"seed {seed}: {found}", flush=True)
        except Exception as error:
            counts.update(failed=1)
            print(f"seed {seed} FAILED: {type(error).__name__} {error}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
