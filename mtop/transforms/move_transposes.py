"""move-transposes: `f(Transpose(x))` -> `Transpose(f'(x))`, and `Transpose(Transpose(x))` -> one or none.

f is Pad, MultiThreshold, a quantizer, or an elementwise op whose bits do not depend on an element's position.
A Transpose moves through all such nodes behind it at once, and declines if that would leave more transposes.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from mtop.graph.datatypes import label, set_label
from mtop.graph.edit import Editor, Operand
from mtop.graph.values import (
    attribute,
    constant,
    inverse,
    operand,
    optional_operand,
    permutation,
    rank,
    sole_reader,
    standard_op,
    static_shape,
)
from mtop.ops.kinds import Elementwise, Move, kind_of
from mtop.ops.multithreshold import ThresholdNode
from mtop.ops.quantizers import QuantizerNode
from mtop.transforms.context import Context, axis_of, write_threshold


def run(context: Context) -> None:
    editor = context.editor
    position = {node: k for k, node in enumerate(editor.model.graph.all_nodes())}
    unvisited = set(position)  # each node joins one attempt, which keeps the time linear
    for node in editor.model.graph.all_nodes():  # meets the transposes that it adds further on
        if _perm(node.outputs[0] if node.outputs else None) is None or node.outputs[0].const_value is not None:
            continue
        if node.outputs[0].dtype == ir.DataType.FLOAT16:
            context.decline(node, "onnxruntime rounds float16 at a Transpose, and not between the ops around it")
            continue
        y = _merge(context, node)
        perm = _perm(y)
        if perm is None:
            continue
        whole = _region(y, unvisited, forks=True)
        region = whole if _pays(whole, perm) else _region(y, unvisited, forks=False)
        unvisited -= whole
        if region and _pays(region, perm):
            for member in sorted(region, key=position.__getitem__):
                _move_through(editor.at(member), member, perm)
            context.changed()
        elif whole:
            context.decline(node, "moving it would leave more transposes")


def _perm(value: ir.Value | None) -> list[int] | None:
    return None if value is None else permutation(value.producer())


def _transposed(editor: Editor, value: ir.Value, perm: Sequence[int]) -> ir.Value:
    """Transpose a value, merging with the Transpose that made it."""
    earlier, node = _perm(value), value.producer()
    if earlier is None or node is None:
        return editor.transpose(value, perm)
    return editor.transpose(operand(node, 0), [earlier[k] for k in perm])


def _merge(context: Context, node: ir.Node) -> ir.Value:
    perm = permutation(node) or []
    if _perm(node.inputs[0]) is None and perm != sorted(perm):
        return node.outputs[0]
    context.changed()
    return context.editor.rewrite(node, _transposed(context.editor.at(node), operand(node, 0), perm))


def _is_pad(node: ir.Node) -> bool:
    """Even one whose operands arrive at run time, and which therefore has no kind."""
    return standard_op(node) == "Pad"


def _data_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose axes line up with the output's, less the constants and single numbers."""
    first_only = _is_pad(node) or ThresholdNode.of(node)
    values = [value for value in node.inputs[: 1 if first_only else None] if value is not None]
    return [value for value in values if value.const_value is None and static_shape(value) not in ((), (1,))]


def _suits_any_layout(node: ir.Node) -> bool:
    if threshold := ThresholdNode.of(node):
        return threshold.axis() is not None
    if _is_pad(node) or QuantizerNode.of(node):
        return True
    kind = kind_of(node)
    if isinstance(kind, Elementwise):
        return kind.broadcasts and kind.function.steady and kind.function.sure_of_nan
    return isinstance(kind, Move) and kind.is_copy


def _is_transparent(node: ir.Node, value: ir.Value) -> bool:
    inputs = _data_inputs(node)
    if value not in inputs or rank(value) is None or node.graph is not value.graph:
        return False
    return all(rank(other) == rank(value) for other in (*inputs, *node.outputs)) and _suits_any_layout(node)


def _region(start: ir.Value, allowed: set[ir.Node], forks: bool) -> set[ir.Node]:
    """The transparent nodes behind a value; without `forks`, only a plain chain of them."""
    region: set[ir.Node] = set()
    todo = [start]
    while todo:
        value = todo.pop()
        for node in value.consumers() if forks or sole_reader(value) else ():
            alone = forks or set(_data_inputs(node)) == {value}
            if node in allowed and node not in region and alone and _is_transparent(node, value):
                region.add(node)
                todo.append(node.outputs[0])
    return region


def _pays(region: set[ir.Node], perm: list[int]) -> bool:
    def needed_outside(value: ir.Value) -> bool:
        return value.is_graph_output() or any(n not in region and permutation(n) is None for n in value.consumers())

    entering = [value for node in region for value in _data_inputs(node) if value.producer() not in region]
    added = sum(_perm(value) != perm for value in entering)
    removed = sum(_perm(value) is not None and not needed_outside(value) for value in set(entering))
    leaving = [node.outputs[0] for node in region]
    kept = sum(map(needed_outside, leaving))
    cancelled = sum(_perm(reader.outputs[0]) == inverse(perm) for value in leaving for reader in value.consumers())
    gain = removed + cancelled - added - kept
    return gain > 0 or (gain == 0 and not added)


def _move_through(editor: Editor, node: ir.Node, perm: list[int]) -> None:
    back, data, threshold = inverse(perm), _data_inputs(node), ThresholdNode.of(node)

    def inner(value: ir.Value | None) -> Operand:
        if value is not None and value in data:
            return _transposed(editor, value, back)
        array = constant(value)
        if array is None or array.size == 1:
            return value
        return array.reshape((1,) * (len(perm) - array.ndim) + array.shape).transpose(back)

    if threshold:
        x = _transposed(editor, operand(node, 0), back)
        y = write_threshold(editor, x, node.inputs[1], perm[axis_of(threshold)], node)
    elif _is_pad(node):
        y = _pad(editor, node, _transposed(editor, operand(node, 0), back), perm)
    else:
        y = editor.copy(node, [inner(value) for value in node.inputs])
    y.shape = y.shape or ir.Shape([None] * len(perm))
    set_label(y, label(node.outputs[0]) or label(y))
    moved, name = editor.created[-1], node.name
    editor.rewrite(node, editor.transpose(y, perm))
    moved.name = name


def _pad(editor: Editor, node: ir.Node, x: ir.Value, perm: list[int]) -> ir.Value:
    order = [side * len(perm) + axis for side in (0, 1) for axis in inverse(perm)]
    if "pads" in node.attributes:
        return editor.copy(node, [x], pads=[attribute(node, "pads")[k] for k in order])
    inputs: list[Operand] = [x, *node.inputs[1:]]
    pads, axes = operand(node, 1), optional_operand(node, 3)
    if axes is not None:
        known = constant(axes)
        inputs[3] = (
            editor.gather(np.array(perm, np.int64), axes, 0) if known is None else np.array(perm, np.int64)[known]
        )
    elif (known := constant(pads)) is not None:
        inputs[1] = known[order]
    else:
        parts = editor.split(pads, [1] * len(order), 0)
        inputs[1] = editor.concat([parts[k] for k in order], 0)
    return editor.copy(node, inputs)
