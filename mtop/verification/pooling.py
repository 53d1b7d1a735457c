"""Undo the move of a MaxPool across an activation, so that the two graphs' activations can be paired."""

import math

import numpy as np
import onnx_ir as ir

from mtop.graph import shapes
from mtop.graph.values import constant, inverse, operand, permutation, sole_reader, standard_op, static_shape
from mtop.verification.sites import Site, Subject


def _pool_before(site: Site) -> ir.Node | None:
    """The MaxPool that feeds a site through nothing but per-channel arithmetic."""
    value = site.x
    while (node := value.producer()) is not None and standard_op(node) != "MaxPool":
        data = [v for v in node.inputs if v is not None and v.const_value is None]
        if len(data) != 1 or standard_op(node) not in (
            "Transpose",
            "Add",
            "Sub",
            "Mul",
            "Div",
            "Relu",
            "BatchNormalization",
        ):
            return None
        value = data[0]
    return node


def _pool_after(site: Site) -> tuple[list[ir.Node], list[int]] | None:
    """The nodes from a site up to a MaxPool that could as well come before it, and their transposition."""
    path, perm, value = [], list(range(len(site.shape))), site.y
    if (np.diff(site.stairs.values) < 0).any():
        return None
    while node := sole_reader(value):
        op, number = standard_op(node), constant(node.inputs[-1])
        path.append(node)
        if op == "MaxPool" and len(node.outputs) == 1 and static_shape(node.outputs[0]):
            return (path, perm) if site.channels == 1 or site.stairs.axis in perm[:2] else None
        if op == "Transpose":
            perm = [perm[k] for k in permutation(node) or ()]
        elif op not in ("Add", "Sub", "Mul", "Div") or number is None or number.ndim > len(perm):
            return None
        else:
            lengths = (1,) * (len(perm) - number.ndim) + number.shape
            if any(lengths[k] > 1 for k in perm[2:]) or (op in ("Mul", "Div") and not (number > 0).all()):
                return None
        value = node.outputs[0]
    return None


def match_pooling(subject: Subject, other: Subject) -> bool:
    """Where the other graph pools before it quantizes and this one after, pool first here too.

    Quantizers are monotone, so that keeps every value, and the two activations get the same size.
    """

    def sizes(pool: ir.Node) -> tuple[int, ...]:
        return tuple(math.prod(static_shape(value) or ()) for value in (operand(pool, 0), pool.outputs[0]))

    early = {sizes(pool) for site in other.sites if (pool := _pool_before(site))}
    early -= {sizes(pool) for site in subject.sites if (pool := _pool_before(site))}
    moved = False
    for site in subject.sites:
        found = _pool_after(site)
        if found and sizes(found[0][-1]) in early:
            (*between, pool), perm = found
            editor = subject.editor.at(site.node)
            x = editor.transpose(editor.copy(pool, [editor.transpose(site.x, perm)]), inverse(perm))
            site.node.replace_input_with(0, x)
            site.y.shape, moved = x.shape, True
            for node in between:
                shapes.infer(node, editor.model.opset_imports)
            editor.at(pool).replace(pool.outputs[0], operand(pool, 0), keep_name=True)
    return moved
