"""Read a model as the tools wrote it, refuse what is broken, and smooth out the rest."""

import contextlib
import copy
import mmap
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError
from onnx.external_data_helper import ExternalDataInfo, load_external_data_for_tensor, uses_external_data

from mtop.graph import partitions
from mtop.graph.edit import Names, without_collection
from mtop.graph.functions import inline_functions
from mtop.graph.values import all_graphs, describe
from mtop.graph.weights import align_weights, put_weights, take_weights
from mtop.kernels.base import Array, MtopError, about

QONNX = "qonnx.custom_op.general"
GENERAL_DOMAINS = (QONNX, "finn.custom_op.general", "onnx.brevitas", "finn")
TEXT_SUFFIX = ".onnxtxt"
DEFAULT_AXIS = "mtop.default_axis"  # a key in `node.meta`
LARGEST_MODEL = 1 << 31  # bytes
_TOO_LARGE = "the model is larger than the limit of 2 GiB, its external data and partitions included"
_LOCATION = "location"  # the key that names a tensor's external file
_OPSET_WITHOUT_STANDARD_OPS = 13
_OLDEST_OPSET = 7
_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4


class Wrapper(Protocol):
    """What mtop needs of qonnx's ModelWrapper."""

    @property
    def model(self) -> onnx.ModelProto: ...


ModelLike = str | os.PathLike[str] | onnx.ModelProto | Wrapper


def source_name(model: ModelLike, otherwise: str = "model") -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else otherwise


def has_external_data(model: ModelLike) -> bool:
    if not isinstance(model, str | os.PathLike) or not _may_name_a_location(Path(model)):
        return False
    with about(source_name(model)):
        return any(map(uses_external_data, tensors_in(parse(Path(model)))))


def _may_name_a_location(path: Path) -> bool:
    """Searching a file is far cheaper than parsing it."""
    with (
        contextlib.suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        return data.find(_LOCATION.encode()) >= 0
    return True


def parse(path: Path) -> onnx.ModelProto:
    """One file, without its external data."""
    return _Files().parse(path)


def data_folders(path: Path) -> list[Path]:
    """Where a model's external data may lie: beside its path, or if that is a link, beside its target."""
    return [Path(os.path.realpath(path.parent)), Path(os.path.realpath(path)).parent]


def data_location(tensor: onnx.TensorProto) -> str:
    return next((os.fsdecode(entry.value) for entry in tensor.external_data if entry.key == _LOCATION), "")


def unwrap(model: ModelLike) -> onnx.ModelProto:
    """The caller's own ModelProto, or one read from a path with its external data. Partitions stay as they are."""
    if isinstance(model, str | os.PathLike):
        return _Files().read(Path(model))
    proto = getattr(model, "model", model)
    if not isinstance(proto, onnx.ModelProto):
        raise MtopError(f"expected a path, a ModelProto or a ModelWrapper, not {type(model).__name__}")
    return proto


class Source(NamedTuple):
    """A model that needs no other file, in the form that takes least memory. It can be pickled."""

    skeleton: bytes  # the proto without its large tensors' data
    weights: dict[str, Array]

    @classmethod
    def of(cls, model: "ModelLike | Source") -> "Source":
        source = model if isinstance(model, Source) else cls.taking(private_proto(model))
        align_weights(source.weights)  # only now, since it copies, and the proto is gone
        return source

    @classmethod
    def taking(cls, proto: onnx.ModelProto) -> "Source":
        """Leaves the proto hollow."""
        weights = take_weights(proto.graph)
        _check_size(sum(data.nbytes for data in weights.values()))
        try:
            return cls(proto.SerializeToString(), weights)
        except (ValueError, EncodeError) as error:
            raise MtopError(_TOO_LARGE) from error

    def load(self, default_axis: int | None = None) -> ir.Model:
        try:
            proto = onnx.load_model_from_string(self.skeleton)
        except DecodeError as error:
            raise MtopError("its subgraphs are nested deeper than protobuf reads") from error
        return from_proto(proto, default_axis, self.weights)


def load(model: ModelLike, default_axis: int | None = None, name: str = "model") -> ir.Model:
    """A private copy: sorted, partitions and functions inlined, names unique, domains imported, weights not inputs."""
    with about(source_name(model, name)):
        return Source.of(model).load(default_axis)


def private_proto(model: ModelLike, children: Mapping[str, Path] = {}) -> onnx.ModelProto:
    """A proto that needs no other file. `children` stands in for partitions' stored paths, by node name."""
    path, files = Path(model) if isinstance(model, str | os.PathLike) else None, _Files()
    proto = files.read(path) if path else copy.deepcopy(unwrap(model))
    partitions.inline(proto, path, files.read_partition, children)
    return proto


class _Files:
    """Reads the files of one model, and counts each one's bytes before it does."""

    def __init__(self) -> None:
        self._bytes = 0

    def parse(self, path: Path) -> onnx.ModelProto:
        with contextlib.suppress(OSError):  # reading reports it
            self._count(path.stat().st_size)
        return _parse(path)

    def read(self, path: Path) -> onnx.ModelProto:
        proto = self.parse(path)
        external = [tensor for tensor in tensors_in(proto) if uses_external_data(tensor)]
        for tensor in external:
            with _about_external_data(tensor, path) as file:
                info = ExternalDataInfo(tensor)
                rest = max(0, file.stat().st_size - (info.offset or 0))
            self._count(min(info.length or rest, rest))
        for tensor in external:
            with _about_external_data(tensor, path) as file:
                for entry in tensor.external_data:  # onnx follows no links
                    entry.value = file.name if entry.key == _LOCATION else entry.value
                load_external_data_for_tensor(tensor, str(file.parent))
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]
        return proto

    def read_partition(self, path: Path) -> onnx.ModelProto:
        proto = self.read(path)
        _check_whole(proto)
        _check_names(proto.graph, set())
        return proto

    def _count(self, size: int) -> None:
        self._bytes += size
        _check_size(self._bytes)


def _check_size(size: int) -> None:
    if size >= LARGEST_MODEL:
        raise MtopError(_TOO_LARGE)


@without_collection()
def from_proto(proto: onnx.ModelProto, default_axis: int | None, weights: Mapping[str, Array] = {}) -> ir.Model:
    """The result wraps the proto's tensors, and renaming one renames it there too. `weights` fill hollow ones."""
    if default_axis not in (None, 1, 2, -1, -2):
        raise MtopError(f"default_axis must be 1 or -1, not {default_axis!r}")
    _check_whole(proto)
    _check_names(proto.graph, set())
    try:
        result = ir.from_proto(proto)
        put_weights(result.graph, weights)
        _inline_functions(result)
    except (ValueError, TypeError, RuntimeError, KeyError) as error:
        raise MtopError(f"not a valid ONNX model: {error.__cause__ or error}") from error
    _tidy(result, default_axis)
    return result


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.suffix.lower() == TEXT_SUFFIX:
            return onnx.parser.parse_model(path.read_text("utf-8-sig"))
        return onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise MtopError(f"cannot read the file: {error.strerror}") from error
    except DecodeError as error:
        raise MtopError("not an ONNX model, or cut short") from error
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise MtopError(f"not ONNX text in UTF-8: {' '.join(reason.split())}") from error


@contextlib.contextmanager
def _about_external_data(tensor: onnx.TensorProto, model: Path) -> Iterator[Path]:
    """Yield the real file that holds a tensor's data, and name both in any error."""
    location, folders = data_location(tensor), data_folders(model)
    with about(f"tensor {tensor.name!r}"):
        try:
            files = [Path(os.path.realpath(folder / location)) for folder in folders]
            file = next((file for file in files if file.is_file()), files[0])
            if not any(map(file.is_relative_to, folders)):
                raise MtopError(f"its external data {location!r} lies outside the model's folder")
            if not file.is_file():
                raise MtopError(f"its external data {location!r} is missing")
            yield file
        except (OSError, ValueError, TypeError, onnx.checker.ValidationError) as error:
            raise MtopError(f"cannot read its external data {location!r}: {error}") from error


def tensors_in(part: onnx.ModelProto | onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    if isinstance(part, onnx.ModelProto):
        yield from tensors_in(part.graph)
        for function in part.functions:
            yield from tensors_in(function)
        return
    yield from getattr(part, "initializer", ())
    for node in part.node:
        for attribute in node.attribute:
            if attribute.type == attribute.TENSOR:
                yield attribute.t
            elif attribute.type == attribute.GRAPH:
                yield from tensors_in(attribute.g)


def _check_whole(proto: onnx.ModelProto) -> None:
    """Protobuf reads an empty file, or one cut between two fields, without complaint."""
    if not proto.HasField("graph"):
        raise MtopError("holds no graph: it is empty, cut short or not an ONNX model")
    if not proto.opset_import:
        raise MtopError("imports no opset: it is cut short or incomplete")
    if not proto.graph.output:
        raise MtopError("the graph has no outputs")
    if proto.graph.sparse_initializer:
        raise MtopError(
            f"tensor {proto.graph.sparse_initializer[0].values.name!r}: sparse initializers are not supported"
        )
    for tensor in tensors_in(proto):
        if uses_external_data(tensor):
            raise MtopError(f"tensor {tensor.name!r}: its external data is not loaded; pass the model's path")


def _check_names(graph: onnx.GraphProto, outer: set[str]) -> None:
    known = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        for name in filter(None, node.output):
            if name in known:
                raise MtopError(f"tensor {name!r} is defined twice")
            known.add(name)
    known |= outer | {""}
    texts = [*known, *(text for node in graph.node for text in (node.name, node.op_type, node.domain))]
    if not all(isinstance(text, str) for text in texts):
        raise MtopError("a name in the graph is not UTF-8 text: the file is damaged")
    for node in graph.node:
        for name in node.input:
            if name not in known:
                raise MtopError(f"node {node.name!r} ({node.op_type}) reads tensor {name!r}, which nothing defines")
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                _check_names(attribute.g, known)
    for value in graph.output:
        if not value.name or value.name not in known:
            raise MtopError(f"nothing defines the output {value.name!r}")


def _inline_functions(model: ir.Model) -> None:
    for key in [key for key in model.functions if key[0] in GENERAL_DOMAINS]:
        del model.functions[key]  # exporters' placeholders for ops that have their own definition here
    inline_functions(model)


def _tidy(model: ir.Model, default_axis: int | None) -> None:
    graph = model.graph
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS)
    graph.name = graph.name or "graph"
    for value in inputs:
        if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.UNDEFINED:
            raise MtopError(f"input {value.name!r} is not a tensor of a stated type")
        if value.shape is not None:  # some exporters write a free length as -1
            value.shape = ir.Shape([None if isinstance(n, int) and n < 0 else n for n in value.shape])
    _make_names_unique(model)
    opsets = model.opset_imports
    if "ai.onnx" in opsets:
        opsets[""] = opsets.pop("ai.onnx")
    # qonnx tells the two forms of Trunc apart by the version of their domain.
    newer = {node.domain for node in graph.all_nodes() if node.op_type == "Trunc" and len(node.inputs) == 6}
    for node in graph.all_nodes():
        if node.domain == "" and "" not in opsets:
            raise MtopError(f"{describe(node)} is a standard op, but the model imports no standard opset")
        opsets.setdefault(node.domain, 2 if node.domain in newer else 1)
        node.meta[DEFAULT_AXIS] = default_axis
    if opsets.setdefault("", _OPSET_WITHOUT_STANDARD_OPS) < _OLDEST_OPSET:
        raise MtopError(f"opset {opsets['']} is older than {_OLDEST_OPSET}, the first that onnxruntime runs")
    try:
        graph.sort()
    except ValueError as error:
        raise MtopError(f"the graph has a cycle through {describe(_node_on_cycle(graph))}") from error


def _make_names_unique(model: ir.Model) -> None:
    """Across subgraphs too, so that a name finds one value. The main graph's tensors keep theirs."""
    graphs = list(all_graphs(model.graph))
    names = Names(model)
    seen_values: set[str | None] = set()
    seen_nodes: set[str | None] = {None, ""}
    for graph in graphs:
        values = dict.fromkeys([*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)])
        for value in values:
            if value.name and value.name in seen_values:
                value.name = names.fresh(value.name)
            seen_values.add(value.name)
        for node in graph:
            if node.name in seen_nodes:
                node.name = names.fresh(node.name or node.op_type)
            seen_nodes.add(node.name)


def _node_on_cycle(graph: ir.Graph) -> ir.Node:
    waiting = {node: len(node.predecessors()) for node in graph}
    ready = [node for node, count in waiting.items() if count == 0]
    for node in ready:
        del waiting[node]
        for later in filter(waiting.__contains__, node.successors()):
            waiting[later] -= 1
            if waiting[later] == 0:
                ready.append(later)
    node, walked = next(iter(waiting or graph)), set()
    while node not in walked:
        walked.add(node)
        node = next(filter(waiting.__contains__, node.predecessors()), node)
    return node
