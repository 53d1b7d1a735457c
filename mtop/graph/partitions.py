"""Inline FINN's and qonnx's partitions, whose graphs lie in other files.

A partition's tensors are renamed `<node>_<tensor>`, as in FINN's saved contexts. Its nodes keep their names.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath

import onnx

from mtop.graph.edit import identity_proto
from mtop.graph.shapes import schema
from mtop.kernels.base import MtopError, about

PARTITIONS = ("StreamingDataflowPartition", "GenericPartition")
# Files that each name the next one twice would double the graph at every level.
MOST_PARTITIONS = 1000
_DEEPEST = 32

Reader = Callable[[Path], onnx.ModelProto]


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from graphs_in(attribute.g)


def partitions_of(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for node in graph.node if node.op_type in PARTITIONS and node.domain]


def inline(model: onnx.ModelProto, path: Path | None, read: Reader, children: Mapping[str, Path] = {}) -> None:
    """Inline in place. `path` is the model's own file, and `children` stands in for stored paths, by node name."""
    _Inliner(read).visit(model, [] if path is None else [path], children)


def child_files(model: onnx.ModelProto, parents: Sequence[Path]) -> Iterator[Path]:
    """The files of the model's own partitions, as far as they are found. `parents` ends in the model's file."""
    for graph in graphs_in(model.graph):
        for node in partitions_of(graph):
            with contextlib.suppress(MtopError):
                yield _find(_stored_path(node), parents)


class _Inliner:
    def __init__(self, read: Reader) -> None:
        self._read, self._count = read, 0

    def visit(self, model: onnx.ModelProto, parents: Sequence[Path], children: Mapping[str, Path]) -> None:
        for graph in list(graphs_in(model.graph)):
            positions = [k for k, node in enumerate(graph.node) if node.op_type in PARTITIONS and node.domain]
            for position in reversed(positions):
                node = graph.node[position]
                with about(f"node {node.name!r} ({node.op_type})"):
                    path = children.get(node.name) or _find(_stored_path(node), parents)
                    with about(path):
                        _splice(model, graph, position, self._child(path, parents))

    def _child(self, path: Path, parents: Sequence[Path]) -> onnx.ModelProto:
        self._count += 1
        if _is_among(path, parents):
            raise MtopError("the partitions form a cycle: this file contains itself")
        if self._count > MOST_PARTITIONS or len(parents) > _DEEPEST:
            raise MtopError(f"the limits are {MOST_PARTITIONS:,} partitions in a model, nested {_DEEPEST} deep")
        child = self._read(path)
        self.visit(child, [*parents, path], {})
        return child


def _stored_path(node: onnx.NodeProto) -> str:
    stored = next((os.fsdecode(attribute.s) for attribute in node.attribute if attribute.name == "model"), "")
    if not stored or "\0" in stored:
        raise MtopError("the attribute 'model' names no file")
    return stored


def _is_among(path: Path, others: Sequence[Path]) -> bool:
    return os.path.realpath(path) in map(os.path.realpath, others)


def _find(stored: str, parents: Sequence[Path]) -> Path:
    """The longest tail of the stored path that lies beside a parent, so that a copied build uses its own files."""
    parts = PureWindowsPath(stored).parts  # splits at either kind of slash
    beside = [
        candidate
        for start in range(len(parts))
        for parent in reversed(parents)
        if _lies_within(candidate := parent.parent.joinpath(*parts[start:]), parent.parent)
    ]
    found = [path for path in (*beside, Path(stored)) if os.path.isfile(path)]
    if not found:
        hint = "no tail of that path lies beside the parent" if parents else "pass the parent's path to look beside it"
        raise MtopError(f"its model {stored!r} is missing; {hint}")
    # Partitions of different levels share file names, so a short tail may lead back to a parent by chance.
    return min(found, key=lambda path: _is_among(path, parents))


def _lies_within(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _splice(model: onnx.ModelProto, graph: onnx.GraphProto, position: int, child: onnx.ModelProto) -> None:
    node, body = graph.node[position], child.graph
    weights = {tensor.name for tensor in body.initializer}
    inputs = [info.name for info in body.input if info.name not in weights]
    if (len(inputs), len(body.output)) != (len(node.input), len(node.output)):
        raise MtopError(
            f"it has {len(inputs)} inputs and {len(body.output)} outputs, "
            f"but the node has {len(node.input)} and {len(node.output)}"
        )
    _merge_opsets(model, child)
    names = _prefixed_names(body, node.name or node.op_type, _names_in(model.graph))
    names.update(zip(inputs, node.input, strict=True))
    computed, copies = {name for inner in body.node for name in inner.output}, []
    for info, name in zip(body.output, node.output, strict=True):
        if info.name in computed:
            computed.remove(info.name)
            names[info.name] = name
        else:
            copies.append(identity_proto(names[info.name], name))
    stale = dict.fromkeys((note.tensor_name for note in body.quantization_annotation), "")
    rename(body, stale | names)

    stated = {info.name for info in (*graph.input, *graph.output, *graph.value_info)}
    graph.value_info.extend(info for info in (*body.value_info, *body.output) if info.name not in stated)
    graph.initializer.extend(body.initializer)
    _merge_annotations(graph, body, set(node.input))
    model.functions.extend(function for function in child.functions if function not in model.functions)
    del graph.node[position]
    for offset, inner in enumerate([*body.node, *copies]):
        graph.node.insert(position + offset, inner)


def _names_in(graph: onnx.GraphProto) -> set[str]:
    names: set[str] = set()
    for part in graphs_in(graph):
        names.update(item.name for item in (*part.input, *part.output, *part.value_info))
        names.update(tensor.name for tensor in part.initializer)
        names.update(name for node in part.node for name in (*node.input, *node.output))
    return names - {""}


def _prefixed_names(body: onnx.GraphProto, prefix: str, taken: set[str]) -> dict[str, str]:
    names = {name: f"{prefix}_{name}" for name in _names_in(body)}
    return names if taken.isdisjoint(names.values()) else _prefixed_names(body, f"{prefix}_", taken)


def rename(body: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for graph in graphs_in(body):
        for info in (*graph.input, *graph.output, *graph.value_info):
            info.name = names.get(info.name, info.name)
        for tensor in graph.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
        for annotation in graph.quantization_annotation:
            annotation.tensor_name = names.get(annotation.tensor_name, annotation.tensor_name)
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def _merge_annotations(graph: onnx.GraphProto, body: onnx.GraphProto, inputs: set[str]) -> None:
    """The graph that computes a tensor has the say on its labels."""
    added = {note.tensor_name: note for note in body.quantization_annotation if note.tensor_name not in {"", *inputs}}
    for k in reversed(range(len(graph.quantization_annotation))):
        if graph.quantization_annotation[k].tensor_name in added:
            del graph.quantization_annotation[k]
    graph.quantization_annotation.extend(added.values())


def _merge_opsets(model: onnx.ModelProto, child: onnx.ModelProto) -> None:
    ours = {entry.domain: entry for entry in model.opset_import}
    for entry in child.opset_import:
        if entry.domain not in ours:
            model.opset_import.append(entry)
        elif not _means_the_same(child, entry.domain, entry.version, ours[entry.domain].version):
            if not _means_the_same(model, entry.domain, entry.version, ours[entry.domain].version):
                raise MtopError(
                    f"its opset is {entry.version} and the parent's {ours[entry.domain].version}, "
                    "and both use ops that changed in between"
                )
            ours[entry.domain].version = entry.version


def _means_the_same(model: onnx.ModelProto, domain: str, first: int, second: int) -> bool:
    def is_same(node: onnx.NodeProto) -> bool:
        """Most new versions of an op only allow more types, or add an attribute."""
        old, new = (schema(node.op_type, version, domain) for version in (first, second))
        if old is None or new is None:
            return old is new
        shared = old.attributes.keys() & new.attributes.keys()
        defaults_agree = all(
            old.attributes[name].default_value == new.attributes[name].default_value for name in shared
        )
        inputs_agree = [x.name for x in old.inputs[: len(node.input)]] == [
            x.name for x in new.inputs[: len(node.input)]
        ]
        return defaults_agree and inputs_agree and shared.issuperset(a.name for a in node.attribute)

    return all(is_same(node) for graph in graphs_in(model.graph) for node in graph.node if node.domain == domain)
