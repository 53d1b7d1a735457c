"""Turn the native ops of a lowered model back into those of qonnx."""

from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import label, set_label
from mtop.graph.edit import Editor
from mtop.graph.load import QONNX
from mtop.graph.values import constant, dims, dtype_of, operand, origin, rank
from mtop.kernels.product.windows import Window
from mtop.kernels.threshold.quantize import Formula
from mtop.ops import quantizers
from mtop.ops.kinds.broadcast import compressed
from mtop.ops.multithreshold import NATIVE, ThresholdNode
from mtop.ops.windows import PATCHES, window_of
from mtop.transforms.context import write_threshold
from mtop.transforms.streamline import labels

_QUANTIZERS = {"int": "Quant", "bipolar": "BipolarQuant", "shift": "Trunc", "rescale": "Trunc", "float": "FloatQuant"}
DEPTHWISE = "mtop.depthwise"  # a key in `node.meta`: a depthwise product reads these patches


def spell_out(model: ir.Model) -> None:
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        for native, spell in ((PATCHES, _patches), (NATIVE, _threshold), (quantizers.NATIVE, _quantizer)):
            if native.defines(node):
                name, y = origin(node)[0], spell(editor.at(node), node, native.read(node))
                y = editor.rewrite(node, y)
                if native is not PATCHES and all(other.name != name for other in model.graph):
                    y.producer().name = name  # type: ignore[union-attr]
                break
    editor.prune()
    nodes = list(model.graph.all_nodes())
    for domain in model.opset_imports.keys() - {"", *(node.domain for node in nodes)}:
        del model.opset_imports[domain]
    if QONNX in model.opset_imports:  # qonnx tells the two forms of Trunc apart by this
        model.opset_imports[QONNX] = 2 if any(n.op_type == "Trunc" and len(n.inputs) == 6 for n in nodes) else 1


def _patches(editor: Editor, node: ir.Node, attributes: dict[str, Any]) -> ir.Value:
    x, window, y = operand(node, 0), window_of(attributes), node.outputs[0]
    stated = {
        **_geometry(window),
        "pad_value": attributes["pad_value"],
        "input_shape": str((1, *(dims(x) or ())[1:])).replace(" ", ""),
        "depthwise": int(DEPTHWISE in node.meta),
    }
    if label(x) is None:
        set_label(x, labels.FLOAT)  # qonnx cannot run it without one
    return editor.custom(QONNX, "Im2Col", [x], stated, dtype_of(y), y.shape)


def _geometry(window: Window) -> dict[str, Any]:
    return dict(zip(("kernel_size", "stride", "dilations", "pad_amount"), map(list, window), strict=True))


def _threshold(editor: Editor, node: ir.Node, attributes: dict[str, Any]) -> ir.Value:
    x, threshold = operand(node, 0), ThresholdNode.of(node)
    axis = threshold.axis() if threshold else None
    stated = {name: attributes[name] for name in ("out_scale", "out_bias")}
    if axis is not None and rank(x):
        y = write_threshold(editor, x, node.inputs[1], axis.number, **stated)
        y.type = node.outputs[0].type
        return y
    stated |= {"data_layout": attributes["data_layout"], "out_dtype": labels.FLOAT}
    return editor.custom(QONNX, "MultiThreshold", node.inputs, stated, dtype_of(node.outputs[0]), x.shape)


def _quantizer(editor: Editor, node: ir.Node, attributes: dict[str, Any]) -> ir.Value:
    formula, x, table = Formula(*(attributes[name] for name in Formula._fields)), operand(node, 0), operand(node, 1)
    data, stack = constant(table), table.producer()
    operands: list[Any] = list(stack.inputs) if data is None and stack else list(map(compressed, np.asarray(data)))
    stated: dict[str, Any] = {"rounding_mode": formula.rounding.replace("HALF_EVEN", "ROUND")}
    if formula.form == "float":
        flags = {"has_inf": "inf", "has_nan": "nan", "saturation": "saturate"}
        stated |= {"has_subnormal": 1, **{name: int(formula.overflow == mode) for name, mode in flags.items()}}
    elif formula.form != "shift":
        stated |= {"signed": int(formula.signed), "narrow": int(formula.narrow)}
    stated = {} if formula.form == "bipolar" else stated
    return editor.custom(QONNX, _QUANTIZERS[formula.form], [x, *operands], stated, dtype_of(x), x.shape)
