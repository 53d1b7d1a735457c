"""Whole networks against onnxruntime's and OpenVINO's 8-bit engines, on the same layer shapes."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile

import numpy as np

import mtop
from bench import networks, peers
from bench.timing import processor, race, row, table
from bench.variants import PROCESSORS, SHAPES, draw_layer, environment
from mtop.kernels.product.plan import LayerLaunch

# Each network, and the speed over the faster engine that it should have.
NETWORKS = {
    "CNV, 1 bit": (functools.partial(networks.cnn, bits=1), 2.5),
    "CNV, 2 bits": (functools.partial(networks.cnn, bits=2), 2),
    "MLP, 3 x 1,000, 2 bits": (functools.partial(networks.mlp, widths=(1000,) * 3), 1.5),
    "widths 24 to 136, 3 bits": (networks.odd_widths, 1.25),
    "ResNet-18, 4 bits": (networks.resnet, 1.25),
    "ResNet-18, 8 bits": (functools.partial(networks.resnet, bits=8), 0.9),
    "ResNet-50, 4 bits": (functools.partial(networks.resnet, depth=50), None),
    "MobileNet v1, 4 bits": (functools.partial(networks.mobilenet, width=32, size=224), 1),
}
# OpenVINO can be held to an older processor's instructions, and onnxruntime cannot.
OPENVINO_LIMITS = {"avx512": "AVX512_CORE", "avx2-vnni": "AVX2_VNNI", "avx2": "AVX2", "portable": "SSE41"}
LIMIT = "ONEDNN_MAX_CPU_ISA"
BUILD = """
import sys, time
from mtop import Session
start = time.perf_counter()
Session(sys.argv[1], threads=1)
print(time.perf_counter() - start)
"""


def measure(build, seconds):
    """Times for mtop, for each engine, and for mtop on two threads."""
    model, theirs = build("streamlined"), build(networks.EIGHT_BITS)
    sessions = [mtop.Session(model, threads=1)]
    x = np.random.default_rng(0).normal(0, 2, sessions[0].get_inputs()[0].shape).astype(np.float32)
    sessions += [] if LIMIT in os.environ else [peers.one_thread_session(theirs, optimised=True)]
    runs = [functools.partial(session.run, None, {"x": x}) for session in sessions]
    ours, *engines = race(*runs, peers.openvino_runner(theirs, x), seconds=seconds, turn=0.03)
    (two,) = race(functools.partial(mtop.Session(model, threads=2).run, None, {"x": x}), seconds=seconds / 3)
    return ours, engines, two


def whole_networks(only, seconds):
    engines = ["OpenVINO"] if LIMIT in os.environ else ["onnxruntime", "OpenVINO"]
    headers = "network", "mtop, µs", *(f"{name}, µs" for name in engines), "speed-up", "target", "two cores"
    table("One sample on one thread, and the speed-up over the faster 8-bit engine", *headers)
    for name, (build, target) in NETWORKS.items():
        if only is None or only in name:
            ours, theirs, two = measure(build, seconds)
            times = (f"{time * 1e6:,.0f}" for time in (ours, *theirs))
            row(name, *times, f"{min(theirs) / ours:.2f}", target or "", f"{ours / two:.2f}")


def start_up():
    table("Seconds to build a Session of ResNet-18 at 4 bits, in a new process", "kernel cache", "seconds")
    with tempfile.TemporaryDirectory() as folder:
        with open(path := os.path.join(folder, "resnet.onnx"), "wb") as file:
            file.write(networks.resnet("streamlined").SerializeToString())
        command, variables = [sys.executable, "-c", BUILD, path], os.environ | {"MTOP_CACHE_DIR": folder}
        for cache, tries in (("empty", 1), ("warm", 3)):
            row(cache, f"{min(float(subprocess.check_output(command, env=variables)) for _ in range(tries)):.2f}")


def single_layers():
    table("Single layers, in cache", "layer", "method", "µs", "billions of multiply-adds a second")
    for shape in SHAPES:
        layer, x, beside = draw_layer(shape, np.random.default_rng(0))
        launch = LayerLaunch(layer, *shape.size, shape.count)
        y = np.empty((shape.count, *layer.size(*shape.size), layer.outputs), layer.result)
        (best,) = race(functools.partial(launch.run, beside, x, y, y.size, 1))
        rate = beside.size * layer.weights[0].size / best / 1e9
        row(shape.name, f"{launch.method.scheme}, {launch.method.inner.kind}", f"{best * 1e6:.1f}", f"{rate:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processor", choices=PROCESSORS, help="compile for another, and hold OpenVINO to it too")
    parser.add_argument("--only", help="the networks whose names hold this, and nothing else")
    parser.add_argument("--seconds", type=float, default=4, help="for each network")
    arguments = parser.parse_args()
    if arguments.processor and LIMIT not in os.environ:
        variables = environment(arguments.processor) | {LIMIT: OPENVINO_LIMITS[arguments.processor]}
        sys.exit(subprocess.call([sys.executable, "-m", "bench.engines", *sys.argv[1:]], env=os.environ | variables))
    print(processor())
    whole_networks(arguments.only, arguments.seconds)
    if arguments.only is None:
        start_up()
        single_layers()


if __name__ == "__main__":
    main()
