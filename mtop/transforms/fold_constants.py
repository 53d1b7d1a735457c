"""fold-constants: replace whatever does not depend on the inputs' values by its result.

The runtime computes it, so the arithmetic is the same. Declines for random ops, and for results that are both
large and larger than their operands.
"""

import onnx_ir as ir

from mtop.graph.datatypes import label, set_label, smallest_datatype
from mtop.graph.values import all_graphs, constant, reads_only_shape
from mtop.ops.kinds import only_picks
from mtop.ops.quantizers import BIPOLAR_QUANT, QUANT
from mtop.runtime.folding import LARGEST_EXPANSION
from mtop.runtime.lowering import annotate, freeze_constants
from mtop.transforms.context import Context

_REASON = (
    f"its result is random, of unknown size, or expands past {LARGEST_EXPANSION:,} elements"
    " or the limit for all constants"
)


def run(context: Context) -> None:
    model = context.editor.model
    if context.stale and (_unfolded(model) or any(map(reads_only_shape, model.graph.all_nodes()))):
        annotate(model)
        context.renew_analyses()
    context.stale = False
    for node in _unfolded(model):
        context.decline(node, _REASON)
    _label_quantized_weights(model)
    for graph in list(all_graphs(model.graph)):
        context.changed(freeze_constants(context.editor, graph))


def _unfolded(model: ir.Model) -> list[ir.Node]:
    """Nodes that read only constants, but whose result is not known."""
    return [
        node
        for node in model.graph.all_nodes()
        if all(value is None or value.const_value is not None for value in node.inputs)
        and any(value.const_value is None for value in node.outputs)
    ]


def _label_quantized_weights(model: ir.Model) -> None:
    """FINN needs to know that they are integers, and the quantizer that said so is about to go."""
    quantized: set[ir.Value | None] = set()
    for node in model.graph.all_nodes():
        moves = not quantized.isdisjoint(node.inputs[:1]) and only_picks(node)
        data = constant(node.outputs[0]) if moves or QUANT.defines(node) or BIPOLAR_QUANT.defines(node) else None
        if data is not None:
            quantized.add(node.outputs[0])
            if label(node.outputs[0]) in (None, "FLOAT32") and (datatype := smallest_datatype(data)) != "FLOAT32":
                set_label(node.outputs[0], datatype)
