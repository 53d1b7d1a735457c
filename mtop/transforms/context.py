"""What a pass works with: the editor, the user's options, and a record of what it did."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import set_label, smallest_datatype
from mtop.graph.edit import Editor, Operand
from mtop.graph.load import QONNX
from mtop.graph.values import attribute, describe, dtype_of, rank
from mtop.ops.axis import layout_for
from mtop.ops.multithreshold import ThresholdNode


class Declined(Exception):
    """A rewrite would not keep every value. The message says why."""


@dataclass
class Outcome:
    changes: int = 0
    declined: dict[str, str] = field(default_factory=dict)  # the reason, by node


@dataclass
class Context:
    editor: Editor
    assume_finite: bool = False
    max_bit_growth: int | None = None
    outcome: Outcome = field(default_factory=Outcome)
    stale: bool = False  # whether a pass may have made new constants since they were last computed

    def nodes(self) -> Iterator[ir.Node]:
        """The nodes that depend on the graph's inputs, in order, each as the editor's anchor."""
        for node in list(self.editor.model.graph.all_nodes()):
            if node.graph is not None and node.outputs and node.outputs[0].const_value is None:
                self.editor.at(node)
                yield node

    def changed(self, count: int = 1) -> None:
        self.outcome.changes += count

    def decline(self, node: ir.Node, reason: object) -> None:
        self.outcome.declined[describe(node)] = str(reason)


def axis_of(threshold: ThresholdNode) -> int:
    axis = threshold.axis()
    if axis is None:
        raise Declined("its channel axis depends on a shape that is known only at run time")
    return axis.number


def write_threshold(
    editor: Editor, x: ir.Value, table: Operand, axis: int, like: ir.Node | None = None, **changes: Any
) -> ir.Value:
    """Add a MultiThreshold that stock qonnx reads rightly too. It takes the other attributes from `like`."""
    attributes = {
        **(like.attributes if like else {}),
        **changes,
        "data_layout": layout_for(axis, rank(x) or 0),
    }
    if "axis" in attributes:
        attributes["axis"] = axis
    dtype = dtype_of(like.outputs[0] if like else x)
    y = editor.custom(like.domain if like else QONNX, "MultiThreshold", [x, table], attributes, dtype, x.shape)
    node = editor.created[-1]
    if changes.keys() & {"out_scale", "out_bias"} or not attribute(node, "out_dtype"):
        threshold = ThresholdNode.of(node)
        levels = threshold.levels() if threshold else None
        datatype = smallest_datatype(np.array([0.5]) if levels is None else levels)
        node.attributes.add(ir.AttrString("out_dtype", datatype))
        set_label(y, datatype)
    return y


def replace_threshold(editor: Editor, old: ir.Node, new: ir.Value, instead_of: ir.Node | None = None) -> ir.Value:
    """Rewrite `instead_of`, or else the old MultiThreshold itself, and let the new one keep that node's name."""
    node, name = new.producer(), old.name
    new = editor.rewrite(instead_of or old, new)
    if node is not None and old.graph is None:
        node.name = name
    return new
