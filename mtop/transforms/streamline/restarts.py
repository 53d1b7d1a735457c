"""Choose the quantizers that become tensors of the result although more of their chain follows."""

from collections import defaultdict

import onnx_ir as ir

from mtop.analysis.layers import Terms
from mtop.analysis.terms import Layer, upstream
from mtop.graph.part import Part
from mtop.ops.kinds import Elementwise, Move
from mtop.ops.kinds.steps import LOOKUP


def is_lookup(layer: Layer) -> bool:
    return layer.bend.function.name == LOOKUP


def restarts_of(part: Part, terms: Terms) -> set[ir.Value]:
    """A quantizer that several layers pass, so that its sums keep one reader; one that floats follow; and a lookup."""
    passing: dict[ir.Value, set[Layer]] = defaultdict(set)
    for term in upstream([terms[y] for y in part.outputs]):
        if isinstance(term, Layer):
            for value in _chain(terms, term):
                passing[value].add(term)
    restarts, last = set(), {}
    for y in (y for node in part.nodes for y in node.outputs if y in passing):
        layer, later = terms[y], passing[y]
        if not isinstance(layer, Layer) or layer.value is not y or layer.bend.function.lattice is None:
            continue
        if is_lookup(layer):
            restarts.add(y)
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
