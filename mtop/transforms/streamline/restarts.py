"""Choose the quantizers that become tensors of the result although more of their chain follows."""

from collections import defaultdict

import onnx_ir as ir

from mtop.analysis.layers import Terms
from mtop.analysis.terms import Layer, upstream
from mtop.graph.part import Part
from mtop.graph.values import static_shape
from mtop.ops.kinds import Elementwise, Move
from mtop.ops.kinds.broadcast import varying_axes
from mtop.ops.kinds.steps import LOOKUP


def is_lookup(op: Elementwise) -> bool:
    return op.function.name == LOOKUP


def lookup_of(layer: Layer) -> Elementwise | None:
    """The lookup that, with another table, gives a layer's numbers."""
    if layer.value.producer() is layer.bend.node and is_lookup(layer.bend):
        return layer.bend
    first, size = layer.curve.ops[0], len(layer.shape)
    if not is_lookup(first) or layer.root.value is not first.node.outputs[0] or not layer.held.whole:
        return None
    is_spread = layer.root.operands and layer.root.operands[0].term.shape == static_shape(first.data[0])
    return first if is_spread and min(varying_axes(layer.rows, size), default=size) >= size - first.trailing else None


def restarts_of(part: Part, terms: Terms) -> set[ir.Value]:
    """A quantizer that several layers pass, so that its sums keep one reader; one that floats follow; and a lookup
    whose table cannot take in the rest.
    """
    passing: dict[ir.Value, set[Layer]] = defaultdict(set)
    for term in upstream([terms[y] for y in part.outputs]):
        if isinstance(term, Layer):
            for value in _chain(terms, term):
                passing[value].add(term)
    restarts: set[ir.Value] = set()
    last = {}
    for y in (y for node in part.nodes for y in node.outputs if y in passing):
        layer, later = terms[y], passing[y]
        if not isinstance(layer, Layer) or layer.value is not y or layer.bend.function.lattice is None:
            continue
        if is_lookup(layer.bend):
            restarts.update(() if all(map(lookup_of, later)) else [y])
        elif layer.held.whole and (len(later) > 1 or not all(one.held.whole for one in later)):
            last[frozenset(later)] = y
    return restarts | set(last.values())


def _chain(terms: Terms, layer: Layer) -> set[ir.Value]:
    found, todo = set(), [layer.value]
    while todo:
        value = todo.pop()
        if value is not layer.start and value not in found:
            found.add(value)
            kind = terms.facts.explanation(value)
            todo += kind.data if isinstance(kind, Elementwise) else [kind.x] if isinstance(kind, Move) else []
    return found
