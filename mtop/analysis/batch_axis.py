"""Whether samples stay apart, and which axis of a tensor counts them."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from mtop.graph.part import Part
from mtop.graph.values import attribute, dims, operand, rank, reads, reads_only_shape
from mtop.ops.fused import LAYER
from mtop.ops.kinds import Elementwise, Join, Kind, Move, Pool, Product, Rowwise, kind_of
from mtop.ops.kinds.broadcast import varying_axes
from mtop.ops.kinds.elementwise import broadcasts_without_kind
from mtop.ops.kinds.moves import gathered_axis
from mtop.ops.kinds.products import CONVOLUTIONS, summed_axes
from mtop.ops.multithreshold import ThresholdNode
from mtop.ops.quantizers import NATIVE as QUANTIZER

GONE = 0  # in place of an axis that was summed away
# Axes count from the end, as broadcasting aligns them. None is for where no rule applies.
Places = dict[ir.Value, int | None]

_OF_VARYING_LENGTH = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


def keeps_samples_apart(part: Part) -> bool:
    """Whether the first axis provably runs from the inputs to the outputs, with nothing crossing it.

    Each sample then also gets the same bits wherever it lies in the batch, as long as no sum rounds.
    """
    constants = set(part.constants)
    tensors = [*part.inputs, *part.outputs, *(value for node in part.nodes for value in node.outputs)]
    if any(_sample_size(value) is None or value in constants for value in tensors):
        return False
    return all(LAYER.defines(node) or _keeps_apart(node, kind_of(node)) for node in part.nodes)


def _sample_size(value: ir.Value) -> int | None:
    shape = dims(value)
    if not shape or shape[0] not in (1, None) or not all(shape[1:]):
        return None
    return math.prod(n or 0 for n in shape[1:])


def _keeps_apart(node: ir.Node, kind: Kind | None) -> bool:
    size = rank(node.outputs[0]) or 1
    if isinstance(kind, Elementwise):
        same_rank = all(rank(x) == size - kind.trailing for x in kind.data)
        by_sample = any(0 in varying_axes(c, size) for c in kind.operands if not isinstance(c, ir.Value))
        return kind.function.steady and same_rank and not by_sample
    if isinstance(kind, Move):
        if kind.x.const_value is not None:
            return False
        if kind.keeps_order:  # the new shape may be computed, but is then known
            return _sample_size(kind.x) == _sample_size(node.outputs[0])
        return kind.leaves_first_axis and all(v is None or v.const_value is not None for v in node.inputs[1:])
    if isinstance(kind, Join):
        return kind.axis != -size and all(part.const_value is None for part in kind.parts)
    if isinstance(kind, Product):
        return size > 1 and 0 not in varying_axes(kind.bias, size)
    if isinstance(kind, Pool):  # the order of a sum over whole axes depends on the batch
        return 0 not in kind.axes and (kind.picks_one or not kind.is_reduction)
    return isinstance(kind, Rowwise) and 0 not in kind.axes and kind.does in ("softmax", "ranking")


def follow(inputs: Sequence[ir.Value]) -> Places:
    """Where the inputs' first axis lies in each tensor that depends on them, in the order of the graph."""
    places: Places = {value: _first(value) for value in inputs}
    for node in inputs[0].graph or ():
        if any(value in places for value in reads(node)):
            reached = [(k, places[v]) for k, v in enumerate(node.inputs) if v is not None and v in places]
            moved = [_moved(node, k, axis) for k, axis in reached]
            lost = GONE if moved and None not in moved else None
            places.update(dict.fromkeys(node.outputs, next(filter(None, moved), lost)))
    return places


def meet(ours: Places, theirs: Places) -> bool | None:
    """Whether two axes become one, or None if the graph does not tell."""
    pairs = [(axis, theirs[value]) for value, axis in ours.items() if value in theirs]
    if any(a and a == b for a, b in pairs):
        return True
    known_apart = bool(pairs) and (GONE in pairs[0] or None not in pairs[0])
    return False if known_apart else None


def may_lead(places: Places, value: ir.Value) -> bool:
    """False if the axis is known not to be this tensor's first."""
    axis = places.get(value, GONE)
    return axis != GONE and (None in (axis, _first(value)) or axis == _first(value))


def _first(value: ir.Value) -> int | None:
    size = rank(value)
    return None if size is None else -size


def _moved(node: ir.Node, index: int, axis: int | None) -> int | None:
    """Where an axis of one operand lies in the result."""
    if axis == GONE or node.op_type in _OF_VARYING_LENGTH or (index and _takes_weights(node)):
        return GONE
    kind = kind_of(node)
    if axis is None or (isinstance(kind, Elementwise) and not kind.trailing) or _broadcasts(node):
        return axis
    if (summed := summed_axes(node)) is not None:
        return _through_matrices(node, index, axis, summed)
    before, after = dims(operand(node, index)), dims(node.outputs[0])
    if not before or after is None or reads_only_shape(node):
        return None
    if node.op_type == "Einsum":
        return _through_equation(attribute(node, "equation"), index, axis, len(before), len(after))
    if isinstance(kind, Move) and kind.perm is not None:
        return kind.perm.index(axis + len(before)) - len(before)
    if isinstance(kind, Join):
        return GONE if kind.axis == axis else axis
    if isinstance(kind, Pool | Rowwise) and _reduces(kind):
        reduced = [k - len(before) for k in kind.axes]
        dropped_behind = sum(k > axis for k in reduced) if len(after) < len(before) else 0
        return GONE if axis in reduced else axis + dropped_behind
    if gathered_axis(node) == 0:
        if index == 0:
            return GONE if axis == -len(before) else axis
        return axis + len(before) - len(after)  # the indices' axes come first
    if index == 0 and axis == -len(before):
        return -len(after) if before[:1] == after[:1] else None
    return axis if index == 0 and before == after else None


def _broadcasts(node: ir.Node) -> bool:
    """For those that have no kind."""
    return QUANTIZER.defines(node) or broadcasts_without_kind(node)


def _reduces(kind: Pool | Rowwise) -> bool:
    return kind.windows is None if isinstance(kind, Pool) else kind.does == "ranking"


def _takes_weights(node: ir.Node) -> bool:
    return bool(ThresholdNode.of(node)) or node.op_type in (*CONVOLUTIONS, "BatchNormalization")


def _through_matrices(node: ir.Node, index: int, axis: int, summed: tuple[int, int]) -> int | None:
    if index == 2:  # a bias
        return axis
    if axis == summed[index]:
        return GONE
    if any(value is not None and rank(value) == 1 for value in node.inputs[:2]):
        return None
    return axis if axis < -2 else (-2, -1)[index]


def _through_equation(equation: str, index: int, axis: int, rank_before: int, rank_after: int) -> int:
    def names(term: str, size: int) -> list[str | int]:
        """An ellipsis stands for axes that are numbered from its end."""
        first, _, last = term.partition("...")
        return [*first, *range(len(first + last) - size, 0), *last]

    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1))
    name, kept = names(terms.split(",")[index], rank_before)[axis], names(result, rank_after)
    return kept.index(name) - rank_after if name in kept else GONE
