"""Name the nodes that stay in float, each with its reason."""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.analysis.scaled import Scaled
from mtop.graph.values import describe, dtype_of, is_numeric
from mtop.ops.kinds import Elementwise, Join, MatrixProduct, Move, Pool, Product, Rowwise
from mtop.transforms.streamline.lengths import Lengths


class Leftover(NamedTuple):
    node: str  # such as "node 'Conv_0' (Conv)"
    reason: str


def reasons_to_stay(facts: Facts, lengths: Lengths) -> dict[ir.Node, str]:
    """For each node of the unedited graph that is worth naming if it stays: why it would."""
    reasons = {node: _reason(node, facts, lengths) for node in lengths.model.graph}
    return {node: reason for node, reason in reasons.items() if reason}


def leftovers(model: ir.Model, reasons: Mapping[ir.Node, str]) -> list[Leftover]:
    found = {describe(node): reasons[node] for node in model.graph if node in reasons}
    return [Leftover(*item) for item in found.items()]


def _reason(node: ir.Node, facts: Facts, lengths: Lengths) -> str | None:
    """None for a node that only scales, moves or ranks, or gives no floats."""
    y, kind = node.outputs[0], facts.kind(node)
    if y.const_value is not None or not is_numeric(y) or dtype_of(y).kind != "f":
        return None
    if kind and facts.explanation(y) is None and y in lengths.refused:
        return "its integer form would depend on the length of a free axis"
    if isinstance(kind, Move | Join) or (isinstance(kind, Rowwise) and kind.does == "ranking"):
        return None
    if isinstance(kind, Elementwise) and kind.line is not None:
        return None
    if kind is None or isinstance(kind, Rowwise) or facts.explanation(y) is None:
        return "this op has no integer form"
    if isinstance(kind, Elementwise) and kind.function.quantizes and not facts[y].whole:
        return "its levels are not evenly spaced"
    if isinstance(kind, Elementwise) and len(kind.data) == 1:
        return "no quantizer follows it"
    tensors = [facts[x] for x in node.inputs if x is not None and x.const_value is None]
    if not all(x.whole for x in tensors):
        return "its input is not quantized" if len(tensors) == 1 else "one of its inputs is not quantized"
    if isinstance(kind, Product):
        return _of_product(tensors[0], kind)
    if isinstance(kind, Pool | MatrixProduct):
        return "the scales or zero points of the numbers that it combines share no unit"
    return "the scales of its inputs share no unit"


def _of_product(x: Scaled, product: Product) -> str:
    if product.windows is not None and product.windows.padded and not x.rebased().whole:
        return "its padding is not one of its input's levels"
    if x.scale.size > 1 and product.weights.shape[1] > 1:
        return "the scales of its input's channels share no unit"
    return "its weights are not quantized"
