"""The kernel against a memory copy and against its peers."""

import argparse
import functools
import itertools
import os
import subprocess
import sys
import tempfile

import numpy as np
from onnx import helper, numpy_helper
from qonnx.custom_op.general.multithreshold import multithreshold as qonnx_multithreshold

import mtop
from bench import peers
from bench.timing import bar_chart, processor, race, row, table
from bench.variants import DTYPES, EVEN_STEPS, LAYOUTS, PROCESSORS, STEPS, environment, quantizer_rows, target

LARGE = 1 << 25  # 128 MiB of float32, in and out
FIRST_CALL = """
import time, numpy
from mtop import multithreshold
start = time.perf_counter()
multithreshold(numpy.ones((9, 64, 99), "f"), numpy.ones((64, 255), "f"))
print(time.perf_counter() - start)
"""
RNG = np.random.default_rng(0)


def rows(channels, steps):
    return np.sort(RNG.standard_normal((channels, steps), np.float32))


def tensors():
    """Each layout, with an input and an output."""
    flats = RNG.standard_normal(LARGE, np.float32), np.ones(LARGE, np.float32)
    for layout in LAYOUTS:
        period, shape = layout.channels * layout.inner, (-1, layout.channels, *[layout.inner] * (layout.inner > 1))
        yield layout, *(flat[: LARGE // period * period].reshape(shape) for flat in flats)


def even_grid():
    table("Evenly spaced rows: time over a copy's", "layout, channels", *(f"T = {steps:,}" for steps in EVEN_STEPS))
    for layout, x, y in tensors():
        tables = (quantizer_rows(RNG, 1 if layout.shared else layout.channels, steps) for steps in EVEN_STEPS)
        ours = [functools.partial(mtop.multithreshold, x, mtop.Thresholds(raw), out=y, threads=1) for raw in tables]
        copy, *times = race(functools.partial(np.copyto, y, x), *ours, rounds=9)
        row(layout.name, *(f"{time / copy:.2f}" for time in times))


def grid(chart):
    table("Time over a copy's, * past the target", "layout, channels", *(f"T = {steps}" for steps in STEPS))
    ratios = {}
    for layout, x, y in tensors():
        cells = []
        for steps in STEPS:
            raw = rows(1 if layout.shared else layout.channels, steps)
            ours = functools.partial(mtop.multithreshold, x, mtop.Thresholds(raw), out=y, threads=1)
            time, copy = race(ours, functools.partial(np.copyto, y, x), rounds=9)
            ratios[layout, steps] = time / copy
            cells.append(f"{time / copy:.2f}{'*' * (time / copy > target(layout, steps))}")
        row(layout.name, *cells)
    if chart:
        shown = {f"{steps} thresholds": steps for steps in (3, 15, 255)}
        series = {name: [ratios[layout, steps] for layout in LAYOUTS] for name, steps in shown.items()}
        limits = {name: [target(layout, steps) for layout in LAYOUTS] for name, steps in shown.items()}
        bar_chart(chart, "time over a memory copy's", [layout.name for layout in LAYOUTS], series, limits)


def against_peers():
    table("Speed-up over each peer on the same 64 channels of 56x56, in cache", "T", *peers.PEERS)
    x = RNG.standard_normal((1, 64, 3136), np.float32)
    for steps in (3, 15, 255):
        raw = rows(64, steps)
        ours = functools.partial(mtop.multithreshold, x, mtop.Thresholds(raw), threads=1)
        runs = [make(x, raw) for make in peers.PEERS.values()]
        assert all(np.array_equal(np.asarray(run()).reshape(x.shape), ours()) for run in runs)
        time, *others = race(ours, *runs, seconds=1)
        row(steps, *(f"{other / time:.1f}" for other in others))


def other_inputs():
    table("Speed-up over qonnx, with a raw table", "input", *(f"T = {steps}" for steps in (1, 15, 255)))
    x = RNG.uniform(0, 100, (2, 64, 56, 56))
    cases = {dtype: x.astype(dtype) for dtype in DTYPES}
    cases |= {"strided": np.repeat(x.astype("f4"), 2, 3)[..., ::2], "transposed": x.astype("f4").swapaxes(2, 3)}
    cases |= {f"{n} per channel": np.float32(x[:1, :, 0, :n]) for n in (1, 8, 50)}
    for name, data in cases.items():
        cells = []
        for steps in (1, 15, 255):
            raw = RNG.uniform(0, 100, (64, steps)).astype(np.float32)  # unsorted, which is the worst case
            ours, theirs = race(
                *(
                    functools.partial(f, data, raw)
                    for f in (functools.partial(mtop.multithreshold, threads=1), qonnx_multithreshold)
                )
            )
            cells.append(f"{theirs / ours:.1f}")
        row(name, *cells)


def threshold_nodes(count, raw, shape):
    names = ["x", *(f"v{k}" for k in range(1, count)), "y"]
    ours = [
        helper.make_node("MultiThreshold", [a, "t"], [b], domain="qonnx.custom_op.general", axis=1)
        for a, b in itertools.pairwise(names)
    ]
    relus = [helper.make_node("Relu", node.input[:1], node.output) for node in ours]
    return peers.model_of(ours, [numpy_helper.from_array(raw, "t")], shape), peers.model_of(relus, [], shape)


def overheads():
    table("Calls, nodes, threads and start-up", "what", "result")
    x, raw = RNG.standard_normal((1, 64, 16), np.float32), rows(64, 15)
    (call,) = race(functools.partial(mtop.multithreshold, x, mtop.Thresholds(raw)))
    row("a call on 1,024 elements, prepared", f"{call * 1e6:.1f} µs")
    ours, relus = threshold_nodes(100, raw, x.shape)
    sessions = mtop.Session(ours, threads=1), peers.one_thread_session(relus, optimised=False)
    node, relu = race(*(functools.partial(session.run, None, {"x": x}) for session in sessions))
    row("a node on 1,024 elements, over a Relu node", f"{node / relu:.1f}x")
    x = RNG.standard_normal((8, 64, 3136), np.float32)
    calls = [
        functools.partial(mtop.multithreshold, x, mtop.Thresholds(rows(64, steps)), threads=1)
        for steps in (255, 4095, 65535)
    ]
    base, *deep = race(*calls)
    row("4,095 and 65,535 thresholds, over 255", " and ".join(f"{time / base:.1f}x" for time in deep))
    one, two = race(calls[0], functools.partial(calls[0], threads=2), seconds=2)
    row("two threads over one at 255 thresholds, function", f"{one / two:.2f}x")
    model = threshold_nodes(4, rows(64, 255), x.shape)[0]
    one, two = (
        race(functools.partial(mtop.Session(model, threads=n).run, None, {"x": x}), seconds=1)[0] for n in (1, 2)
    )
    row("two threads over one at 255 thresholds, op", f"{one / two:.2f}x")
    with tempfile.TemporaryDirectory() as folder:
        for what in ("the first call ever", "the first call of a later process"):
            seconds = subprocess.check_output(
                [sys.executable, "-c", FIRST_CALL], env=os.environ | {"MTOP_CACHE_DIR": folder}
            )
            row(what, f"{float(seconds):.3f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", help="draw the grid to this file")
    parser.add_argument("--quick", action="store_true", help="only the grids, without peers")
    parser.add_argument("--processor", choices=PROCESSORS, help="only those grids, compiled for another processor")
    arguments = parser.parse_args()
    if arguments.processor:
        command = [sys.executable, "-m", "bench.kernel", "--quick"]
        sys.exit(subprocess.call(command, env=os.environ | environment(arguments.processor)))
    print(processor())
    grid(arguments.chart)
    even_grid()
    if not arguments.quick:
        against_peers()
        other_inputs()
        overheads()


if __name__ == "__main__":
    main()
