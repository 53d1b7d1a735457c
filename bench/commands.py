"""Every interface, warm, on a small model and a large one, and how time grows with size."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from qonnx.core.modelwrapper import ModelWrapper

import mtop
from bench import networks
from bench.models import BUILT, families, in_qonnx, runner
from bench.timing import processor, race, row, table


def command(*arguments):
    run = functools.partial(subprocess.run, [sys.executable, "-m", "mtop", *map(str, arguments)], capture_output=True)
    assert run().returncode in (0, 1)
    return f"{race(run, seconds=0, rounds=1)[0]:.2f}"


def interfaces(models, folder):
    export, streamlined, x = (folder / name for name in ("export.onnx", "streamlined.onnx", "x.npy"))
    onnx.save(models["export"], export)
    onnx.save(models["streamlined"], streamlined)
    np.save(x, *runner(mtop.Session(export), 100).args[1].values())
    cells = [command("run", export, "-i", x), command("inspect", streamlined), command("verify", export, streamlined)]
    cells.append(command("transform", export, "-o", folder / "out.onnx"))
    for model in (models["export"], models["streamlined"]):
        feeds = runner(mtop.Session(model)).args[1]
        theirs = in_qonnx(model, feeds)
        ours = functools.partial(mtop.execute_onnx, theirs.args[0] if theirs else ModelWrapper(model), feeds)
        cells.append(f"{np.divide(*race(theirs, ours, seconds=1)):.0f}x" if theirs else "qonnx fails")
    return cells


def growth():
    table("Ten times the size", "what", "small, s", "large, s", "ratio")
    deep = [networks.mlp("export", [8] * layers, inputs=8) for layers in (200, 2000)]
    session = mtop.Session(networks.mlp("streamlined"))
    cases = {
        "transform, 1,000 and 10,000 nodes": [functools.partial(mtop.transform, model) for model in deep],
        "Session, 1,000 and 10,000 nodes": [functools.partial(mtop.Session, model) for model in deep],
        "verify, 1,000 and 10,000 nodes": [functools.partial(mtop.verify, model, model) for model in deep],
        "run, 20,000 and 200,000 samples": [runner(session, count) for count in (20_000, 200_000)],
    }
    for name, runs in cases.items():
        small, large = race(*runs, seconds=0.5, rounds=1)
        row(name, f"{small:.3f}", f"{large:.3f}", f"{large / small:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="real models, in place of the built ones")
    parser.add_argument("--only", nargs="+", default=(), help=f"names of models, such as {', '.join(BUILT)}")
    arguments = parser.parse_args()
    os.environ["SANITIZE_QUANT_TENSORS"] = "0"
    print(f"{processor()}\n\nmtop --help: {command('--help')} s")
    headers = "run, 100 samples", "inspect", "verify", "transform", "execute_onnx, export", "execute_onnx, streamlined"
    table("Seconds for each command, start-up included; speed-up of execute_onnx over qonnx's", "model", *headers)
    for name, models in families(arguments.folder):
        if name in arguments.only or not arguments.only:
            with tempfile.TemporaryDirectory() as folder:
                row(name, *interfaces(models, Path(folder)))
    if arguments.folder is None:
        growth()


if __name__ == "__main__":
    main()
