"""What a pass works with: the editor, the analyses, the user's options, and a record of what it did."""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.graph.datatypes import set_label, smallest_datatype
from mtop.graph.edit import Editor, Operand
from mtop.graph.load import QONNX
from mtop.graph.values import attribute, describe, dtype_of, rank
from mtop.kernels.process import cached
from mtop.ops.axis import layout_for
from mtop.ops.multithreshold import ThresholdNode
from mtop.transforms.expanded import Expansions
from mtop.transforms.zero_sign import Reach, zero_sign_reach

MOST_THRESHOLDS = 1 << 24  # that a pass writes into one node


class Declined(Exception):
    """A rewrite would not keep every value. The message says why."""


class Guarantee(enum.Enum):
    IDENTICAL_VALUES = enum.auto()  # each tensor that stays holds what it held
    SAME_LAYERS = enum.auto()  # each layer gives the same levels, but the tensors in between may change


class Pass(NamedTuple):
    run: Callable[["Context"], None]
    guarantees: Guarantee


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
    guarantee: Guarantee = Guarantee.IDENTICAL_VALUES  # of the pass that is running
    stale: bool = False  # whether a pass may have made new constants since they were last computed

    @cached
    def facts(self) -> Facts:
        return Facts(expanded=Expansions(self.editor.model).facts_of)

    @cached
    def zero_signs(self) -> dict[str | None, Reach]:
        return zero_sign_reach(self.editor.model.graph)

    def renew_analyses(self) -> None:
        """Each is worked out again when it is next asked for."""
        for name in ("facts", "zero_signs"):
            vars(self).pop(name, None)

    def nodes(self) -> Iterator[ir.Node]:
        """The nodes that depend on the graph's inputs, in order, each as the editor's anchor."""
        for node in list(self.editor.model.graph.all_nodes()):
            if node.graph is not None and node.outputs and node.outputs[0].const_value is None:
                self.editor.at(node)
                yield node

    def changed(self, count: int = 1) -> None:
        """Call this after each rewrite. What is known of values that stay identical holds until the pass ends."""
        self.outcome.changes += count
        if count and self.guarantee is not Guarantee.IDENTICAL_VALUES:
            self.renew_analyses()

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
