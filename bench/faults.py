"""Plant faults in streamlined networks, and count how many the verifier finds and places."""

import argparse
import collections
import functools
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import mtop
from bench import networks
from bench.timing import row, table
from mtop.analysis.facts import Facts
from mtop.graph.load import load
from mtop.ops.multithreshold import ThresholdNode
from mtop.runtime.lowering import annotate


def square(form):
    """As many channels as rows and columns, so that a wrong axis fits."""
    network = networks.Network(form, (8, 8, 8), 3, 0.37)
    for _ in range(3):
        network.conv(8, 3, 1, 1)
    network.flatten()
    return network.finish(10)


BUILT = {
    "mlp": networks.mlp,
    "binary mlp": functools.partial(networks.mlp, bits=1),
    "small": networks.small,
    "square": square,
    "cnn": functools.partial(networks.cnn, width=16),
    "mobilenet": functools.partial(networks.mobilenet, width=4, size=48),
}
WITNESS_SAMPLES = 1000


class Planter:
    """Each method changes a copy of the model at one MultiThreshold, and returns False if it does not apply."""

    def __init__(self, model, target, rng):
        self.model, self.rng = onnx.ModelProto(), rng
        self.model.CopyFrom(model)
        self.node = next(node for node in self.model.graph.node if node.output[0] == target.node.outputs[0].name)
        self.target, self.table = target, target.table.copy()
        self.channel = rng.integers(len(self.table))
        self.unit = (
            1
            if Facts()[target.node.inputs[0]].exact
            else 0.05 * max(np.ptp(self.table[self.channel]), 1) / self.table.shape[1]
        )

    def _store(self, name, data):
        next(t for t in self.model.graph.initializer if t.name == name).CopyFrom(numpy_helper.from_array(data, name))
        return True

    def _state(self, **changes):
        kept = [attribute for attribute in self.node.attribute if attribute.name not in changes]
        del self.node.attribute[:]
        self.node.attribute.extend([*kept, *(onnx.helper.make_attribute(*item) for item in changes.items())])
        return True

    def one_threshold(self):
        self.table[self.channel, self.rng.integers(self.table.shape[1])] += self.unit * self.rng.choice([-2, -1, 1, 2])
        return self._store(self.node.input[1], self.table)

    def one_row(self):
        self.table[self.channel] += self.unit * self.rng.choice([-2, -1, 1, 2])
        return self._store(self.node.input[1], self.table)

    def swapped_rows(self):
        pair = [self.channel, self.rng.integers(len(self.table))]
        self.table[pair] = self.table[pair[::-1]]
        return self._store(self.node.input[1], self.table)

    def axis(self):
        shape, right = self.target.node.inputs[0].shape, self.target.axis().number
        others = [k for k, n in enumerate(shape) if n == len(self.table) > 1 and k != right]
        return bool(others) and self._state(axis=int(self.rng.choice(others)), data_layout="")

    def bias(self):
        return self._state(out_bias=self.target.bias + self.rng.choice([-1.0, 1.0]))

    def one_weight(self):
        product = self.target.node.inputs[0].producer()
        if product is None or product.op_type not in ("Conv", "MatMul") or not product.inputs[1].is_initializer():
            return False
        weights = product.inputs[1].const_value.numpy().copy()
        weights.flat[self.rng.integers(weights.size)] += self.rng.choice([-1, 1])
        return self._store(product.inputs[1].name, weights)

    def scale(self):
        if self.rng.random() < 0.5:
            return self._state(out_scale=self.target.scale * 1.003)
        return self._store(self.node.input[1], self.table * np.float32(1.003))


KINDS = ("one_threshold", "one_row", "swapped_rows", "axis", "bias", "one_weight", "scale")


def families(folder):
    if folder is None:
        yield from ((build("export"), build("streamlined")) for build in BUILT.values())
        return
    for path in sorted(Path(folder).glob("*/2_streamlined.onnx")):
        if path.parent.name.startswith("espcn"):  # too slow for a thousand samples a fault
            continue
        try:
            if mtop.verify(path.with_stem("0_export"), path).ok:
                yield onnx.load(path.with_stem("0_export")), onnx.load(path)
        except mtop.MtopError:
            continue


def run(model, x, names=None):
    session = mtop.Session(model)
    return session.run(names, {session.get_inputs()[0].name: x})


def next_activations(value):
    """The names of the nearest thresholded tensors and graph outputs behind a value."""
    if value.is_graph_output():
        yield value.name
    for reader in value.consumers():
        for result in reader.outputs:
            yield from [result.name] if ThresholdNode.of(reader) else next_activations(result)


def trial(export, clean, target, faulty, x, counts):
    """A fault changes values if, over many samples, it changes its own layer and what reads that.

    A wrong out_scale or out_bias always does, so it counts only if it also reaches a later level or an output.
    """
    tensor = target.node.outputs[0]
    names = [tensor.name, *(reader.outputs[0].name for reader in tensor.consumers())]
    if restated := clean.graph.initializer == faulty.graph.initializer:
        names = list(next_activations(tensor))
    changed = [not np.array_equal(a, b) for a, b in zip(run(clean, x, names), run(faulty, x, names), strict=True)]
    report = mtop.verify(export, faulty)
    caught = report.verdict == "different"
    if not (any(changed) if restated else all(changed)):
        counts.update(unwitnessed=1, probed=caught)
        return
    before, after = (run(model, x[:1])[0] for model in (export, faulty))
    counts.update(planted=1, caught=caught, finn=not np.allclose(before, after, atol=1e-3))
    counts.update(placed=caught and report.first.transformed == target.node.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="real models, in place of the built ones")
    parser.add_argument("--trials", type=int, default=12, help="for each model and kind of fault")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    totals = {kind: collections.Counter() for kind in KINDS}
    for export, clean in families(arguments.folder):
        loaded = load(clean)
        annotate(loaded)
        targets = list(filter(None, map(ThresholdNode.of, loaded.graph)))
        shape = loaded.graph.inputs[0].shape[1:]
        x = rng.normal(0, 1, (min(WITNESS_SAMPLES, (1 << 22) // int(np.prod(shape))), *shape)).astype(np.float32)
        x = (
            np.sign(x)
            if loaded.graph.inputs[0].meta.get("quant_parameter_tensor_names", {}).get("finn_datatype") == "BIPOLAR"
            else x
        )
        for kind in KINDS:
            planters = (
                Planter(clean, targets[rng.integers(len(targets))], rng)
                for _ in range(4 * arguments.trials * bool(targets))
            )
            for _, planter in zip(range(arguments.trials), (p for p in planters if getattr(p, kind)()), strict=False):
                trial(export, clean, planter.target, planter.model, x, totals[kind])
    totals["all"] = sum(totals.values(), collections.Counter())
    table("Faults that change values", "fault", "planted", "caught", "at the right layer", "caught by FINN's check")
    for kind, n in totals.items():
        row(
            kind.replace("_", " "),
            n["planted"],
            *(f"{n[key] / max(1, n['planted']):.1%}" for key in ("caught", "placed", "finn")),
        )
    print(
        f"\nOf {totals['all']['unwitnessed']} more that no witness sample hit, probing found {totals['all']['probed']}."
    )


if __name__ == "__main__":
    main()
