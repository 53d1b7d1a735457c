"""Peak memory of the commands, on models that are built here."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench.timing import row, table

QONNX = "qonnx.custom_op.general"
FORMS = ("float weights", "Quant weights", "integer weights")
BASE_MB, RUN_COPIES, TRANSFORM_COPIES = 250, 3, 4
# A child's peak starts at its parent's, so a small process stands in between.
_MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "mtop", *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def peak_mb(*arguments):
    command = [sys.executable, "-c", _MEASURE, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent.parent)
    assert result.returncode == 0, result.stderr
    return int(result.stdout) / 1e6


def _model(nodes, constants, width):
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, width]) for name in ("x0", nodes[-1].output[0])
    )
    weights = [numpy_helper.from_array(np.asarray(data, np.float32), name) for name, data in constants.items()]
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid(QONNX, 1)]
    return helper.make_model(helper.make_graph(nodes, "g", [x], [y], weights), opset_imports=opsets, ir_version=8)


def _quant(x, y, scale="scale"):
    return helper.make_node("Quant", [x, scale, "zero", "bits"], [y], domain=QONNX)


def dense(form, width, layers):
    """Square layers, with something for `transform` to do in each."""
    rng, nodes = np.random.default_rng(0), []
    constants = {"scale": 0.3, "fine": 0.01, "zero": 0, "bits": 4, "two": 2, "steps": [np.arange(-7, 8)]}
    for k in range(layers):
        weights = rng.standard_normal((width, width), np.float32)
        constants[f"w{k}"] = np.rint(weights) if form == "integer weights" else weights / width**0.5
        if form == "integer weights":
            nodes.append(helper.make_node("Mul", [f"x{k}", "two"], [f"m{k}"]))
            nodes.append(helper.make_node("MultiThreshold", [f"m{k}", "steps"], [f"a{k}"], domain=QONNX, out_bias=-8.0))
        else:
            nodes.append(_quant(f"x{k}", f"a{k}"))
        if form == "Quant weights":
            nodes.append(_quant(f"w{k}", f"q{k}", "fine"))
        nodes.append(
            helper.make_node("MatMul", [f"a{k}", f"q{k}" if form == "Quant weights" else f"w{k}"], [f"x{k + 1}"])
        )
    return _model(nodes, constants, width)


def wide_quantizer(channels=256, bits=16):
    return _model([_quant("x0", "y")], {"scale": np.linspace(0.1, 1, channels), "zero": 0, "bits": bits}, channels)


def measure(form, width, layers, folder):
    """The model's size, and the peaks of `run` with and without inputs and of `transform`, in MB."""
    model, x = folder / "model.onnx", folder / "x.npy"
    onnx.save(dense(form, width, layers), model)
    np.save(x, np.random.default_rng(0).standard_normal((33, width), np.float32))
    peak_mb("run", model, "-i", x)  # compiling kernels takes memory of its own, once
    runs = peak_mb("run", model, "-i", x), peak_mb("run", model)
    return model.stat().st_size / 1e6, *runs, peak_mb("transform", model, "-o", folder / "out.onnx")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4000)
    parser.add_argument("--layers", type=int, default=3)
    arguments = parser.parse_args()
    table("Peak resident memory, MB", "model", "file", "run -i", "run", "target", "transform", "target")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for form in FORMS:
            size, *runs, transform = measure(form, arguments.width, arguments.layers, folder)
            figures = size, *runs, BASE_MB + RUN_COPIES * size, transform, BASE_MB + TRANSFORM_COPIES * size
            row(form, *(f"{figure:,.0f}" for figure in figures))
        onnx.save(wide_quantizer(), folder / "model.onnx")
        transform = peak_mb("transform", folder / "model.onnx", "-o", folder / "out.onnx")
        row("a Quant of 16 bits in 256 channels", "0", "", "", "", f"{transform:,.0f}", f"{2.5 * 2**30 / 1e6:,.0f}")


if __name__ == "__main__":
    main()
