"""What kind of op each node is. Analyses have a rule for each kind, and none for single ops.

Each family of ops fills one table, of readers that put a node into its kind's normal form. A node that has no
entry, or that its reader cannot describe, is opaque.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from mtop.graph.values import is_numeric, standard_op
from mtop.ops.kinds import elementwise, moves, pools, products, rowwise, steps
from mtop.ops.kinds.elementwise import Elementwise
from mtop.ops.kinds.moves import Join, Move
from mtop.ops.kinds.pools import Pool
from mtop.ops.kinds.products import MatrixProduct, Product
from mtop.ops.kinds.rowwise import Rowwise

__all__ = [
    "Elementwise",
    "Join",
    "Kind",
    "MatrixProduct",
    "Move",
    "Pool",
    "Product",
    "Rowwise",
    "kind_of",
    "only_picks",
    "only_reshapes",
]

Kind = Elementwise | Move | Join | Product | MatrixProduct | Pool | Rowwise

STANDARD: dict[str, Callable[[ir.Node], Any]] = {
    **elementwise.READERS,
    **steps.READERS,
    **moves.READERS,
    **products.READERS,
    **pools.READERS,
    **rowwise.READERS,
}


def kind_of(node: ir.Node | None) -> Kind | None:
    """The node in normal form, or None if it is opaque. Other custom ops are seen through their expansion."""
    if node is None or not node.inputs or node.inputs[0] is None or not node.outputs:
        return None
    if not is_numeric(node.inputs[0]) or not is_numeric(node.outputs[0]):
        return None
    if not standard_op(node):
        return steps.read_custom(node) or moves.read_patches(node)
    reader = STANDARD.get(node.op_type)
    kind: Kind | None = reader(node) if reader else None
    return kind or steps.read_lookup(node)


def only_picks(node: ir.Node | None) -> bool:
    """Whether each element of the node's results is an element of its first input."""
    kind = kind_of(node)
    if isinstance(kind, Pool):
        return kind.picks_one and not kind.may_be_empty
    return isinstance(kind, Move) and kind.fill is None


def only_reshapes(node: ir.Node | None) -> bool:
    kind = kind_of(node)
    return isinstance(kind, Move) and kind.keeps_order
