"""What an op definition consists of."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from mtop.graph.edit import Editor, Operand
from mtop.graph.load import GENERAL_DOMAINS
from mtop.graph.values import Dims, describe, is_numeric
from mtop.kernels.base import Array, DType, MtopError
from mtop.kernels.jit.launch import Launch

NATIVE_DOMAIN = "ai.onnx.contrib"  # where onnxruntime-extensions puts the ops that it is given
MICROSOFT_DOMAIN = "com.microsoft"  # onnxruntime's own ops
Attributes = dict[str, Any]
Expand = Callable[[Editor, ir.Node, Attributes], ir.Value | Sequence[ir.Value]]
ANY_NUMBER = range(1, sys.maxsize)  # of inputs

_KINDS = {
    int: (ir.AttributeType.INT, "an integer"),
    float: (ir.AttributeType.FLOAT, "a float"),
    str: (ir.AttributeType.STRING, "a string"),
    tuple: (ir.AttributeType.INTS, "a list of integers"),
}


class Maybe(NamedTuple):
    """An attribute that may be absent, and is then None."""

    kind: type


def kind_of(spec: Any) -> type:
    """An attribute is declared by its default, by its type if it is required, or as a `Maybe`."""
    return spec.kind if isinstance(spec, Maybe) else spec if isinstance(spec, type) else type(spec)


def with_defaults(specs: Mapping[str, Any], stated: Attributes) -> Attributes:
    for name, spec in specs.items():
        if isinstance(spec, type) and name not in stated:
            raise MtopError(f"the attribute {name!r} is missing")
    return {name: None if isinstance(spec, Maybe) else spec for name, spec in specs.items()} | stated


@dataclass(frozen=True)
class Op:
    """An op as it appears in files. `expand` checks a node and builds it from standard and native ops."""

    names: tuple[str, ...]
    expand: Expand
    inputs: Sequence[int] = (1,)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domains: tuple[str, ...] = GENERAL_DOMAINS

    def defines(self, node: ir.Node | None) -> bool:
        return node is not None and node.op_type in self.names and node.domain in self.domains

    def read(self, node: ir.Node) -> Attributes:
        return read_attributes(node, self.attributes)


def read_attributes(node: ir.Node, specs: Mapping[str, Any]) -> Attributes:
    stated = {}
    for name in specs.keys() & node.attributes.keys():
        kind, found = kind_of(specs[name]), node.attributes[name]
        whole_for_float = kind is float and found.type == ir.AttributeType.INT
        if (found.type != _KINDS[kind][0] and not whole_for_float) or found.value is None:
            raise MtopError(f"the attribute {name!r} must be {_KINDS[kind][1]}, not {found.type.name}")
        stated[name] = kind(found.value)
    return with_defaults(specs, stated)


def check_numbers(value: ir.Value, what: str) -> None:
    if not is_numeric(value):
        raise MtopError(f"the {what} must hold integers or floats, not {value.dtype or 'an unknown type'}")


class Tensor(NamedTuple):
    """What is known of a native op's input. None is an unknown length; only constants have data."""

    dtype: DType
    shape: Dims
    data: Array | None = None


class Plan(NamedTuple):
    """How to run a native op, with no more checks, on every x of shape `accepts` (None is any length).

    `gives` is the output shape, where None copies x's length. `inner` is the product of the lengths after
    `axis`. `table` stands in for the second input; without it the kernel gets that input, prepared afresh.
    That input must keep the shape that was planned for, or else `second`, where None is x's length. Any further
    inputs must be constants.
    """

    launch: Launch
    accepts: Dims
    gives: Dims
    axis: int = 0
    table: Array | None = None
    second: Dims | None = None


@dataclass(frozen=True)
class Native:
    """An op that runs a kernel inside onnxruntime. It is registered once for each dtype of its one output.

    `planner(attributes, result dtype)` returns a function that checks the inputs and plans for them. That may
    return None only while a length is unknown.
    """

    name: str
    planner: Callable[[Attributes, DType], Callable[[Sequence[Tensor]], Plan | None]]
    inputs: int
    attributes: Mapping[str, Any]
    results: tuple[str, ...]

    def op_type(self, result: npt.DTypeLike) -> str:
        return self.name if result == np.dtype(np.float32) else f"{self.name}_{np.dtype(result)}"

    def defines(self, node: ir.Node | None) -> bool:
        return node is not None and node.domain == NATIVE_DOMAIN and node.op_type.partition("_")[0] == self.name

    def read(self, node: ir.Node) -> Attributes:
        return read_attributes(node, self.attributes)

    def add(
        self, editor: Editor, inputs: Sequence[Operand], result: npt.DTypeLike, shape: Any, **attributes: Any
    ) -> ir.Value:
        if np.dtype(result).name not in self.results:
            raise MtopError(f"{np.dtype(result)} tensors are not supported here")
        output = editor.custom(NATIVE_DOMAIN, self.op_type(result), inputs, attributes, result, shape)
        node = editor.created[-1]
        node.attributes.add(ir.AttrString("label", describe(node)))
        return output
