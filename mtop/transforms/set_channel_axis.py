"""set-channel-axis: write `axis`, and a matching `data_layout`, on every MultiThreshold.

Declines where the axis depends on a shape that is known only at run time.
"""

import onnx_ir as ir

from mtop.graph.values import operand, rank
from mtop.ops.axis import layout_for
from mtop.ops.multithreshold import ThresholdNode
from mtop.transforms.context import Context, Declined, axis_of


def run(context: Context) -> None:
    for node in context.editor.model.graph.all_nodes():
        if threshold := ThresholdNode.of(node):
            try:
                axis = axis_of(threshold)
            except Declined as reason:
                context.decline(node, reason)
                continue
            layout = layout_for(axis, rank(operand(node, 0)) or 0)
            if (threshold.rule.axis, threshold.rule.data_layout) != (axis, layout):
                node.attributes.add(ir.AttrInt64("axis", axis))
                node.attributes.add(ir.AttrString("data_layout", layout))
                context.changed()
