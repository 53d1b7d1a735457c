"""mtop.streamline against finn-plus's StreamlinePlus: float nodes left, accumulator bits and time. Needs finn-plus."""

import argparse
import contextlib
import functools
import io
import logging
import multiprocessing
import os
import tempfile
import time
import warnings
from pathlib import Path

import onnx
from qonnx.core.datatype import DataType
from qonnx.core.modelwrapper import ModelWrapper

import mtop
from bench import finn_plus, networks
from bench.timing import processor, race, row, table

BUILT = {
    "mlp": networks.mlp,
    "cnn": networks.cnn,
    "mobilenet": networks.mobilenet,
    "resnet": functools.partial(networks.resnet, size=32, width=16),
}
_MOVES = {"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split", "Resize", "DepthToSpace"}


def exports(folder):
    if folder is None:
        return ((name, build("export")) for name, build in BUILT.items())
    paths = sorted(Path(folder).glob("*/0_export.onnx"))
    found = ((path.parent.name, onnx.load(path)) for path in paths)
    return ((name, model) for name, model in found if any("Quant" in node.op_type for node in model.graph.node))


def float_nodes(model):
    """How many nodes compute floats, apart from one Mul and one Add at each output."""
    ends = set()
    for output in model.graph.output:
        node, allowed = model.find_producer(output.name), {"Mul", "Add"}
        while node is not None and node.op_type in allowed | _MOVES:
            ends.add(node.output[0])
            allowed.discard(node.op_type)
            node = model.find_producer(node.input[0])
    computing = (node for node in model.graph.node if node.op_type not in _MOVES and node.output[0] not in ends)
    return sum(not model.get_tensor_datatype(node.output[0]).is_integer() for node in computing)


def accumulator_labels(model):
    """As `finn_plus.accumulator_bits`, from the labels of the products' results."""
    products = (node for node in model.graph.node if node.op_type in ("Conv", "MatMul"))
    weighed = (node for node in products if model.get_initializer(node.input[1]) is not None)
    datatypes = (model.get_tensor_datatype(node.output[0]) for node in weighed)
    return [None if datatype == DataType["FLOAT32"] else datatype.bitwidth() for datatype in datatypes]


def compare(export, connection):
    """Sends mtop's figures and then the peer's, which may never come."""
    (ours,) = race(functools.partial(mtop.streamline, export))
    result = ModelWrapper(mtop.streamline(export))
    connection.send((ours, float_nodes(result), accumulator_labels(result)))
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            start = time.perf_counter()
            converted = finn_plus.to_finn(export)
            middle = time.perf_counter()
            result = finn_plus.streamline_plus(converted)
            end = time.perf_counter()
        connection.send((end - start, end - middle, float_nodes(result), finn_plus.accumulator_bits(result)))
    except Exception:
        connection.send("fails")


def measure(name, export, limit):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=compare, args=(export, sender))
    child.start()
    sender.close()
    ours, floats, bits = receiver.recv()
    theirs = receiver.recv() if receiver.poll(limit) else f"over {limit} s"
    child.kill()
    child.join()
    if isinstance(theirs, str):
        return row(name, f"{floats} / -", "-", f"{ours:.3f}", theirs, "-")
    whole, alone, their_floats, their_bits = theirs
    comparable = bits.count(None) == their_bits.count(None) < len(bits) == len(their_bits)
    widths = " / ".join(str(sum(filter(None, side))) for side in (bits, their_bits)) if comparable else "-"
    return row(
        name, f"{floats} / {their_floats}", widths, f"{ours:.3f}", f"{whole / ours:.0f}x", f"{alone / ours:.0f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="real models, in place of the built ones")
    parser.add_argument("--limit", type=int, default=60, help="seconds after which finn-plus is stopped")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(processor())
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FINN_BUILD_DIR=folder, SANITIZE_QUANT_TENSORS="0")
        finn_plus.streamline_plus(finn_plus.to_finn(networks.small("export")))  # its imports are not timed
        headers = "float nodes", "accumulator bits", "mtop, s", "speed-up", "over StreamlinePlus alone"
        table("mtop / finn-plus, from the export", "model", *headers)
        for name, export in exports(arguments.folder):
            measure(name, export, arguments.limit)
    if arguments.folder is None:
        table("ResNet-50 at 224 by 224, in seconds", "bits", "streamline", "with lower=True")
        for bits in (4, 8):
            export = networks.resnet("export", depth=50, bits=bits)
            forms = (functools.partial(mtop.streamline, export, lower=lower) for lower in (False, True))
            row(bits, *(f"{seconds:.1f}" for seconds in race(*forms, rounds=1)))


if __name__ == "__main__":
    main()
