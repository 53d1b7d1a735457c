"""The time and memory of the proof: on large networks, with depth, and through a build."""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import mtop
from bench import networks
from bench.memory import peak_mb
from bench.timing import processor, row, table

BUILD_STEPS = 25


def seconds(function, repeats=2):
    """The least processor time of a few calls. A long one is not repeated."""
    times = []
    while len(times) < repeats and sum(times) < 10:
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def proof_seconds(original, transformed):
    def prove():
        assert mtop.verify(original, transformed, threads=1).proved

    return seconds(prove)


def resnets(folder):
    headers = "one core, s", "a run of the export, ms", "in runs", "peak MB, one thread", "peak MB, two"
    table("An export against its integer form, at 224 by 224 and 4 bits", "model", *headers)
    paths = folder / "export.onnx", folder / "integer.onnx"
    x = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    for depth in (18, 50):
        export = networks.resnet("export", depth)
        onnx.save(export, paths[0])
        onnx.save(mtop.streamline(export), paths[1])
        run = seconds(functools.partial(mtop.Session(export, threads=1).run, None, {"x": x}), 20)
        proof, peaks = proof_seconds(*paths), (peak_mb("verify", *paths, "--threads", n) for n in (1, 2))
        row(f"ResNet-{depth}", f"{proof:.1f}", f"{1e3 * run:.1f}", *(f"{n:,.0f}" for n in (proof / run, *peaks)))


def residual_blocks(form, count):
    network = networks.Network(form, (8, 8, 8), 4, 0.37)
    network.conv(8, 1)
    for _ in range(count):
        network.residual((8, 3, 1), (8, 3, 1))
    network.flatten()
    return network.finish(10)


def growth():
    table("Ten times the layers, export against streamlined", "model", "small, s", "large, s", "ratio")
    cases = {
        "100 and 1,000 dense layers": lambda form, n: networks.mlp(form, [16] * 10 * n, 4, inputs=16),
        "10 and 100 residual blocks": residual_blocks,
    }
    for name, build in cases.items():
        small, large = (proof_seconds(build("export", n), build("streamlined", n)) for n in (10, 100))
        row(name, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}")


def refolded(hardware, number):
    """As FINN's late steps leave a model: the same but for attributes that change no value."""
    model = onnx.ModelProto()
    model.CopyFrom(hardware)
    for node in model.graph.node:
        if node.domain == networks.FINN:
            node.attribute.append(onnx.helper.make_attribute("cycles_estimate", number))
    return model


def builds(folder):
    table(f"A build of {BUILD_STEPS} steps", "model", "one pair, s", "the build, s", "ratio")
    cases = {"cnn": networks.cnn, "mobilenet": networks.mobilenet, "ResNet-18": networks.resnet}
    for name, build in cases.items():
        export, *steps = map(build, networks.FORMS)
        steps += [refolded(steps[-1], k) for k in range(BUILD_STEPS - len(steps))]
        paths = [folder / f"{k}.onnx" for k in range(BUILD_STEPS + 1)]
        for model, path in zip([export, *steps], paths, strict=True):
            onnx.save(model, path)
        pair, whole = proof_seconds(paths[0], paths[-1]), proof_seconds(paths[0], paths[1:])
        row(name, f"{pair:.2f}", f"{whole:.2f}", f"{whole / pair:.1f}")


def main():
    parts = {"resnets": resnets, "growth": lambda _: growth(), "builds": builds}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    print(processor())
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
