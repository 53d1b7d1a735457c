"""Follow an input's first axis through a graph, to tell a batch axis from another axis of the same length.

Axes count from the end, as broadcasting aligns them. They are `GONE` once summed away, and None where no rule applies.
"""

from collections.abc import Sequence

import onnx_ir as ir

from mtop.graph.values import attribute, constant, dims, optional_operand, permutation, rank, reads

GONE = 0
Places = dict[ir.Value, int | None]

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "PRelu", "Where"}
_BROADCASTING |= {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"}
_BROADCASTING |= {"Quant", "IntQuant", "BipolarQuant", "FloatQuant", "Trunc"}
_WITH_WEIGHTS = ("Conv", "MultiThreshold", "Thresholding", "MVAU", "VVAU", "BatchNormalization")  # prefixes
_OF_VARYING_LENGTH = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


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
    return False if pairs and (GONE in pairs[0] or None not in pairs[0]) else None


def may_lead(places: Places, value: ir.Value) -> bool:
    """False if the axis is known not to be this tensor's first."""
    axis = places.get(value, GONE)
    return axis != GONE and (None in (axis, _first(value)) or axis == _first(value))


def _first(value: ir.Value) -> int | None:
    size = rank(value)
    return None if size is None else -size


def _moved(node: ir.Node, index: int, axis: int | None) -> int | None:
    """Where an axis of one operand lies in the result."""
    op, x, y = node.op_type, node.inputs[index], node.outputs[0]
    if axis == GONE or op in _OF_VARYING_LENGTH or (index and op.startswith(_WITH_WEIGHTS)):
        return GONE
    if axis is None or op in _BROADCASTING:
        return axis
    if op in ("MatMul", "Gemm", "XnorPopcountMatMul"):
        return _through_product(node, index, axis)
    before, after = None if x is None else dims(x), dims(y)
    if not before or after is None or op in ("Shape", "Einsum"):
        return None
    if op == "Transpose":
        return (permutation(node) or []).index(axis + len(before)) - len(before)
    if op.startswith("Reduce") or op in ("ArgMax", "ArgMin"):
        return _through_reduction(node, axis, len(before))
    if op == "Concat":
        return GONE if (attribute(node, "axis") - axis) % len(before) == 0 else axis
    if op == "Gather" and not attribute(node, "axis"):
        return GONE if (index, axis) == (0, -len(before)) else axis + index * (len(before) - len(after))
    if index == 0 and axis == -len(before):
        return -len(after) if before[:1] == after[:1] else None
    return axis if index == 0 and before == after else None


def _through_product(node: ir.Node, index: int, axis: int) -> int | None:
    if index == 2:  # Gemm's bias
        return axis
    if axis >= -2 and attribute(node, ("transA", "transB")[index]):
        axis = -1 if axis == -2 else -2
    if axis == (-1, -2)[index]:
        return GONE
    return None if any(value is not None and rank(value) == 1 for value in node.inputs[:2]) else axis


def _through_reduction(node: ir.Node, axis: int, size: int) -> int | None:
    axes = [attribute(node, "axis", 0)] if node.op_type.startswith("Arg") else attribute(node, "axes")
    if (given := optional_operand(node, 1)) is not None:
        if (data := constant(given)) is None:
            return None
        axes = data.ravel().tolist()
    if not axes:
        return axis if attribute(node, "noop_with_empty_axes") else GONE
    reduced = [k % size - size for k in axes]
    if axis in reduced:
        return GONE
    return axis if attribute(node, "keepdims", 1) else axis + sum(k > axis for k in reduced)
