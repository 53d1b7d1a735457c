"""Which files make up a model. Faults in them are left for loading to report."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from mtop.graph.load import TEXT_SUFFIX
from mtop.graph.partitions import child_files, graphs_in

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
        for folder in (chain[-1].parent, Path(os.path.realpath(chain[-1])).parent):
            yield from (folder / location for location in _data_locations(model))
        for child in child_files(model, chain):
            if os.path.realpath(child) not in seen:
                seen.add(os.path.realpath(child))
                chains.append([*chain, child])
                yield child


def _parse_or_empty(path: Path) -> onnx.ModelProto:
    with contextlib.suppress(OSError, DecodeError, onnx.parser.ParseError, ValueError, IndexError, RuntimeError):
        if path.suffix.lower() == TEXT_SUFFIX:
            return onnx.parser.parse_model(path.read_text("utf-8-sig"))
        if path.is_file():  # a pipe can be read only once
            return onnx.load_model_from_string(path.read_bytes())
    return onnx.ModelProto()


def _data_locations(model: onnx.ModelProto) -> set[str]:
    bodies = [model.graph, *(onnx.GraphProto(node=function.node) for function in model.functions)]
    graphs = [graph for body in bodies for graph in graphs_in(body)]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [attribute.t for graph in graphs for node in graph.node for attribute in node.attribute]
    return {os.fsdecode(entry.value) for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
