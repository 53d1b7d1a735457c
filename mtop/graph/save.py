"""Write a model so that it appears whole or not at all."""

import hashlib
import os
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError
from onnx.external_data_helper import set_external_data

from mtop.graph.load import TEXT_SUFFIX
from mtop.kernels.base import MtopError, replacing

_SMALLEST_EXTERNAL_BYTES = 1024


def serialize(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (ValueError, EncodeError) as error:
        raise MtopError("the model is larger than protobuf's limit of 2 GiB") from error


def save(model: onnx.ModelProto, path: str | os.PathLike[str], *, external_data: bool = False) -> None:
    """With `external_data`, large tensors go to a file beside the model.

    That file is named by its content and written first, so a model that is being replaced keeps its own data
    until the new one is complete.
    """
    path = Path(path)
    if path.suffix.lower() == TEXT_SUFFIX:
        raise MtopError(f"cannot write {path}: ONNX text would lose FINN's annotations; use the suffix .onnx")
    with replacing(path) as scratch:
        if external_data:
            model = _split_off_data(model, path)
        scratch.write_bytes(serialize(model))


def _split_off_data(original: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    large = [t for t in model.graph.initializer if len(t.raw_data) >= _SMALLEST_EXTERNAL_BYTES]
    if not large:
        return model
    data = b"".join(tensor.raw_data for tensor in large)
    location = f"{path.name}.{hashlib.sha256(data).hexdigest()[:12]}.data"
    with replacing(path.with_name(location)) as scratch:
        scratch.write_bytes(data)
    offset = 0
    for tensor in large:
        length = len(tensor.raw_data)
        set_external_data(tensor, location, offset, length)
        tensor.ClearField("raw_data")
        offset += length
    return model
