"""Which files make up a model. Faults in them are left for loading to report."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import onnx

from mtop.graph.load import TEXT_SUFFIX, data_folders, data_location, parse, tensors_in
from mtop.graph.partitions import child_files
from mtop.kernels.base import MtopError

CHECKPOINTS = "intermediate_models"  # the folder of a FINN build's steps
_IR_VERSION_TAG = b"\x08"  # a model's first byte


def is_model(path: Path) -> bool:
    """By its suffix, or else by its content."""
    if path.suffix.lower() in (".onnx", TEXT_SUFFIX):
        return True
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(1) == _IR_VERSION_TAG and bool(_parse_or_empty(path).graph.node)
    return False


def companions(path: Path) -> Iterator[Path]:
    """The other files that a model reads: its external data, its partitions, and theirs."""
    chains, seen = [[path]], {os.path.realpath(path)}
    for chain in chains:
        model = _parse_or_empty(chain[-1])
        locations = {data_location(tensor) for tensor in tensors_in(model)} - {""}
        yield from (folder / location for folder in data_folders(chain[-1]) for location in locations)
        for child in child_files(model, chain):
            if os.path.realpath(child) not in seen:
                seen.add(os.path.realpath(child))
                chains.append([*chain, child])
                yield child


def _parse_or_empty(path: Path) -> onnx.ModelProto:
    with contextlib.suppress(MtopError, OSError):
        if path.is_file():  # a pipe can be read only once
            return parse(path)
    return onnx.ModelProto()
