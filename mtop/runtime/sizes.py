"""How much memory tensors take, and refusing those that would take it all."""

import math
import os

import onnx_ir as ir

from mtop.graph.load import LARGEST_MODEL
from mtop.graph.part import Part
from mtop.graph.values import describe, dims, dtype_of, is_numeric, reads, show_shape
from mtop.kernels.base import MtopError

_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_WIDEST_ELEMENT = 8


def least_bytes(value: ir.Value) -> int:
    """A tensor's size if each unknown length is 1."""
    return math.prod(n or 1 for n in dims(value) or ()) * (dtype_of(value).itemsize if is_numeric(value) else 1)


def refuse_huge_tensors(part: Part) -> None:
    """Before a run that would fill the memory on its way to one. A constant counts as a part of the model."""
    sizes = (math.prod(filter(None, dims(value) or ())) for node in part.nodes for value in node.outputs)
    if max(sizes, default=0) * _WIDEST_ELEMENT <= min(_MEMORY, LARGEST_MODEL):
        return
    varying = set(part.inputs)
    for node in part.nodes:
        if varies := not varying.isdisjoint(reads(node)):
            varying.update(node.outputs)
        most, limit = (_MEMORY, "this machine's memory") if varies else (LARGEST_MODEL, "a constant's limit of 2 GiB")
        for value in node.outputs:
            if least_bytes(value) > most and 0 not in (dims(value) or ()):
                shape = show_shape(value.shape)
                raise MtopError(f"{describe(node)}: cannot allocate a result of shape {shape}, which is past {limit}")
