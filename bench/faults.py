"""Plant faults in streamlined networks, and count how many the verifier finds and places, hit by a sample or not."""

import argparse
import collections
import functools
import itertools
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import mtop
from bench import networks
from bench.timing import row, table
from mtop.analysis.facts import Facts
from mtop.graph.load import load
from mtop.ops.multithreshold import ThresholdNode
from mtop.runtime.lowering import annotate
from mtop.verification.inputs import generated_samples

SAMPLES, SAMPLE_ELEMENTS = 1000, 1 << 22


def square(form):
    """As many channels as rows and columns, so that a wrong axis fits."""
    network = networks.Network(form, (8, 8, 8), 3, 0.37)
    for _ in range(3):
        network.conv(8, 3, 1, 1)
    network.flatten()
    return network.finish(10)


def inception(form):
    """Blocks that fork into two convolutions and concatenate them."""
    network = networks.Network(form, (3, 12, 12), 4, 0.37)
    network.conv(8, 3, 1, 1)
    for _ in range(3):
        start = network.tensor, network.data
        network.conv(8, 1)
        branch, levels = network.tensor, network.data
        network.tensor, network.data = start
        network.conv(8, 3, 1, 1)
        network.add("Concat", branch, axis=1)
        network.data = np.concatenate([network.data, levels], axis=-1)
    network.conv(8, 3, 2)
    network.flatten()
    return network.finish(10)


BUILT = {
    "mlp": networks.mlp,
    "binary mlp": functools.partial(networks.mlp, bits=1),
    "8-bit mlp": functools.partial(networks.mlp, bits=8),
    "small": networks.small,
    "square": square,
    "cnn": functools.partial(networks.cnn, width=8),
    "inception": inception,
    "resnet": functools.partial(networks.resnet, width=4, size=32),
}


class Planter:
    """Each method changes a copy of the model at one MultiThreshold or just before, and returns whether it could."""

    def __init__(self, model, target, rng):
        self.model, self.rng = onnx.ModelProto(), rng
        self.model.CopyFrom(model)
        self._producers = {node.output[0]: node for node in self.model.graph.node}
        self._constants = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.target, self.node = target, self._producers[target.node.outputs[0].name]
        self.before = self._producers.get(self.node.input[0], onnx.NodeProto())
        self.places = [self.node.name]  # the layers that may be named for the fault
        self.table, self.channel = target.table.copy(), rng.integers(len(target.table))
        self.is_whole = Facts()[target.node.inputs[0]].exact
        unit = 1 if self.is_whole else 0.05 * max(np.ptp(self.table[self.channel]), 1) / self.table.shape[1]
        self.shift = unit * rng.choice([-2, -1, 1, 2])

    def _replace(self, node, data):
        """The second input, under a new name, since other nodes may share it."""
        node.input[1] = "faulty"
        self.model.graph.initializer.append(numpy_helper.from_array(data, "faulty"))
        return True

    def _thresholds(self, table):
        old, new = (np.ceil(rows) if self.is_whole else rows for rows in (self.target.table, table))
        return not np.array_equal(old, new) and self._replace(self.node, table)

    @staticmethod
    def _state(node, **changes):
        kept = [attribute for attribute in node.attribute if attribute.name not in changes]
        del node.attribute[:]
        node.attribute.extend([*kept, *(helper.make_attribute(*item) for item in changes.items())])
        return True

    def one_threshold(self):
        self.table[self.channel, self.rng.integers(self.table.shape[1])] += self.shift
        return self._thresholds(self.table)

    def last_threshold(self):
        self.table[self.channel, -1] += self.shift
        return self._thresholds(self.table)

    def one_row(self):
        self.table[self.channel] += self.shift
        return self._thresholds(self.table)

    def swapped_rows(self):
        pair = [self.channel, self.rng.integers(len(self.table))]
        self.table[pair] = self.table[pair[::-1]]
        return self._thresholds(self.table)

    def axis(self):
        shape, right = self.target.node.inputs[0].shape, self.target.axis().number
        others = [k for k, n in enumerate(shape) if n == len(self.table) > 1 and k != right]
        return bool(others) and self._state(self.node, axis=int(self.rng.choice(others)), data_layout="")

    def bias(self):
        return self._state(self.node, out_bias=self.target.bias + self.rng.choice([-1.0, 1.0]))

    def scale(self):
        if self.rng.random() < 0.5:
            return self._state(self.node, out_scale=self.target.scale * 1.003)
        return self._thresholds(self.table * np.float32(1.003))

    def one_weight(self):
        if self.before.op_type not in ("Conv", "MatMul") or self.before.input[1] not in self._constants:
            return False
        weights = numpy_helper.to_array(self._constants[self.before.input[1]]).copy()
        weights.flat[self.rng.integers(weights.size)] += self.rng.choice([-1, 1])
        return self._replace(self.before, weights)

    def padding(self):
        pads = next((list(a.ints) for a in self.before.attribute if a.name == "pads"), [])
        if self.before.op_type != "Conv" or not any(pads):
            return False
        half = len(pads) // 2
        return self._state(self.before, pads=[0] * half + np.add(pads[:half], pads[half:]).tolist())

    def lost_shortcut(self):
        """In one channel."""
        if self.before.op_type != "Add" or not set(self.before.input) <= set(self._producers):
            return False
        shape, side = self.target.node.inputs[0].shape, self.rng.integers(2)
        mask = np.ones((shape[1], *[1] * (len(shape) - 2)), np.float32)
        mask[self.rng.integers(len(mask))] = 0
        masking = helper.make_node("Mul", [self.before.input[side], ""], ["masked"])
        self._replace(masking, mask)
        self.before.input[side] = "masked"
        self.model.graph.node.insert(list(self.model.graph.node).index(self.before), masking)
        return True

    def swapped_join(self):
        join = self._producers.get(self.before.input[0]) if self.before.input else None
        if join is None or join.op_type != "Concat":
            return False
        join.input.reverse()
        products = [node.output[0] for node in self.model.graph.node if join.output[0] in node.input]
        self.places = [node.name for node in self.model.graph.node if node.input[0] in products]
        return True


KINDS = [name for name in vars(Planter) if not name.startswith("_")]


def families(folder):
    if folder is None:
        yield from ((name, build("export"), build("streamlined")) for name, build in BUILT.items())
        return
    for path in sorted(Path(folder).glob("*/2_streamlined.onnx")):
        export = path.with_stem("0_export")
        try:
            is_right = not path.parent.name.startswith("espcn") and mtop.verify(export, path).ok  # espcn takes too long
        except mtop.MtopError:  # FINN wrote a malformed file
            continue
        if is_right:
            yield path.parent.name, onnx.load(export), onnx.load(path)


def run(model, x, names=None):
    session = mtop.Session(model)
    return session.run(names, {session.get_inputs()[0].name: x})


def next_levels(value):
    """The names of the nearest thresholded tensors and graph outputs behind a value."""
    if value.is_graph_output():
        yield value.name
    for reader in value.consumers():
        for result in reader.outputs:
            yield from [result.name] if ThresholdNode.of(reader) else next_levels(result)


def is_hit(clean, planter, x):
    """Whether a sample changes what the layer's readers compute. A wrong out_scale or out_bias must reach a level."""
    tensor = planter.target.node.outputs[0]
    names = [reader.outputs[0].name for reader in tensor.consumers()] or [tensor.name]
    if clean.graph.initializer == planter.model.graph.initializer:
        names = list(dict.fromkeys(next_levels(tensor)))
    return not all(map(np.array_equal, run(clean, x, names), run(planter.model, x, names)))


def trial(export, clean, planter, x):
    report, hit = mtop.verify(export, planter.model), is_hit(clean, planter, x)
    caught = report.verdict == "different"
    outputs = (run(model, x[:1])[0] for model in (export, planter.model))
    return collections.Counter(
        planted=1,
        caught=caught,
        placed=caught and report.first.transformed in planter.places,
        finn=not np.allclose(*outputs, atol=1e-3),
        unhit=not hit,
        unhit_caught=caught and not hit,
        hit_passed=hit and report.ok,
    )


def planted(clean, kind, rng):
    """Faulty copies, at random layers."""
    loaded = load(clean)
    annotate(loaded)
    targets = list(filter(None, map(ThresholdNode.of, loaded.graph)))
    planters = (Planter(clean, targets[rng.integers(len(targets))], rng) for _ in range(20 * len(targets)))
    return (planter for planter in planters if getattr(planter, kind)())


COLUMNS = {
    "planted": "planted",
    "caught": "caught",
    "placed": "at the right layer",
    "unhit": "hit by no sample",
    "unhit_caught": "of those, caught",
    "finn": "caught by FINN's check",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="real models, in place of the built ones")
    parser.add_argument("--trials", type=int, default=4, help="for each model and kind of fault")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    totals = {kind: collections.Counter() for kind in KINDS}
    for name, export, clean in families(arguments.folder):
        source = generated_samples(export, SAMPLES, seed=1, default_axis=None, aimed=False)
        x = source.take(0, SAMPLE_ELEMENTS // source.take(0, 1)[0].size)[0]
        for kind in KINDS:
            for planter in itertools.islice(planted(clean, kind, rng), arguments.trials):
                totals[kind] += (counts := trial(export, clean, planter, x))
                if not counts["placed"]:
                    what = "caught elsewhere" if counts["caught"] else "not caught"
                    place = f"{planter.node.name}, row {planter.channel}"
                    print(f"{what}: {name}, {kind} at {place}, {'not ' * counts['unhit']}hit", flush=True)
    totals["all"] = sum(totals.values(), collections.Counter())
    table("Planted faults", "fault", *COLUMNS.values())
    for kind, counts in totals.items():
        row(kind.replace("_", " "), *(counts[key] for key in COLUMNS))
    print(f"\n{totals['all']['hit_passed']} passed although a sample hit them.")


if __name__ == "__main__":
    main()
