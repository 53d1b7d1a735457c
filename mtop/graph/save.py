"""Write a model so that it appears whole or not at all, with only one tensor's data copied at a time."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

import onnx
from google.protobuf.message import EncodeError, Message

from mtop.graph.load import TEXT_SUFFIX
from mtop.kernels.base import MtopError, destination, replacing

_SMALLEST_EXTERNAL_BYTES = 1024
_MOST_BYTES = 2**31 - 1
_TOO_LARGE = "the model is larger than protobuf's limit of 2 GiB"

_Message = TypeVar("_Message", bound=Message)


def serialize(model: Message) -> bytes:
    try:
        return model.SerializeToString()
    except (ValueError, EncodeError) as error:
        raise MtopError(_TOO_LARGE) from error


def save(model: onnx.ModelProto, path: str | os.PathLike[str], *, external_data: bool = False) -> None:
    """With `external_data`, large tensors go to a file beside the model.

    That file is named by its content and written first, so a model that is being replaced keeps its own data
    until the new one is complete.
    """
    if Path(path).suffix.lower() == TEXT_SUFFIX:
        raise MtopError(f"cannot write {path}: ONNX text would lose FINN's annotations; use the suffix .onnx")
    with replacing(path) as scratch, scratch.open("wb") as file:
        tensors = list(model.graph.initializer)
        _write(file, model, _split_off_data(tensors, destination(path)) if external_data else tensors)


def _split_off_data(tensors: Sequence[onnx.TensorProto], model_file: Path) -> list[onnx.TensorProto]:
    """Write the data of the large tensors, and return all, with references in place of those."""
    large = {k: size for k, t in enumerate(tensors) if (size := len(t.raw_data)) >= _SMALLEST_EXTERNAL_BYTES}
    results, digest, offset = list(tensors), hashlib.sha256(), 0
    if not large:
        return results
    for k in large:
        digest.update(tensors[k].raw_data)
    data_file = model_file.with_name(f"{model_file.name}.{digest.hexdigest()[:12]}.data")
    with replacing(data_file) as scratch, scratch.open("wb") as file:
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(model_file, scratch)
        for k, length in large.items():
            file.write(tensors[k].raw_data)
            results[k] = _without(tensors[k], "raw_data")
            results[k].data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", data_file.name), ("offset", offset), ("length", length)):
                results[k].external_data.add(key=key, value=str(value))
            offset += length
    return results


def _write(file: BinaryIO, model: onnx.ModelProto, tensors: Sequence[onnx.TensorProto]) -> None:
    """Protobuf would hold several copies of the whole. Fields may come in any order, so the large ones go last."""
    graph, heads = serialize(_without(model.graph, "initializer")), []
    for tensor in tensors:
        head, length = serialize(_without(tensor, "raw_data")), len(tensor.raw_data)
        if tensor.HasField("raw_data"):
            head += _field_start(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, length)
        heads.append((_field_start(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(head) + length) + head, length))
    size = len(graph) + sum(len(head) + length for head, length in heads)
    start = serialize(_without(model, "graph")) + _field_start(onnx.ModelProto.GRAPH_FIELD_NUMBER, size)
    if len(start) + size > _MOST_BYTES:
        raise MtopError(_TOO_LARGE)
    file.writelines((start, graph))
    for tensor, (head, _) in zip(tensors, heads, strict=True):
        file.writelines((head, tensor.raw_data))


def _without(message: _Message, name: str) -> _Message:
    return type(message)(**{field.name: value for field, value in message.ListFields() if field.name != name})


def _field_start(number: int, length: int) -> bytes:
    """The tag of a field of bytes or of a message, and its length in groups of seven bits."""
    start = bytearray([number << 3 | 2])
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*start, length])
