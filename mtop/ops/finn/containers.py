"""Layers that hold a graph. Lowering has expanded that graph already, so its nodes only have to be laid out."""

import onnx_ir as ir

from mtop.graph.datatypes import inherit_declared
from mtop.graph.edit import Editor
from mtop.graph.values import ORIGIN, dims, origin, show_shape, subgraphs
from mtop.kernels.base import MtopError
from mtop.ops.definition import ANY_NUMBER, Attributes
from mtop.ops.finn.layer import bounded, layer, operands

_MOST_ITERATIONS = 1000


def _body(node: ir.Node) -> ir.Graph:
    bodies = subgraphs(node)
    if len(bodies) != 1:
        raise MtopError("the attribute 'body' must be a graph")
    (body,) = bodies
    if (len(body.inputs), len(body.outputs)) != (len(node.inputs), len(node.outputs)):
        raise MtopError(f"its body has {len(body.inputs)} inputs and {len(body.outputs)} outputs, unlike the node")
    return body


def _bind(body: ir.Graph, arguments: list[ir.Value]) -> dict[ir.Value, ir.Value]:
    """Pair the body's inputs with values that suit them, and pass their declared types on."""
    for inner, outer in zip(body.inputs, arguments, strict=True):
        if inner.dtype != outer.dtype or (dims(inner) is not None and dims(inner) != dims(outer)):
            raise MtopError(
                f"its body takes {inner.name!r} as {inner.dtype} {show_shape(dims(inner))}, "
                f"not {outer.dtype} {show_shape(dims(outer))}"
            )
        inherit_declared(outer, inner)
    return dict(zip(body.inputs, arguments, strict=True))


def _copy(editor: Editor, body: ir.Graph, arguments: list[ir.Value], prefix: str) -> list[ir.Value]:
    """Build the body again. The copies share its weights."""
    values = _bind(body, arguments)
    for node in body:
        if subgraphs(node):
            raise MtopError(f"its body holds a node with a graph of its own, {node.name!r}")
        inputs = [None if value is None else values.get(value, value) for value in node.inputs]
        twin = editor.node(node.op_type, inputs, node.attributes, domain=node.domain, outputs=len(node.outputs))
        name, op_type = origin(node)
        twin.meta.update({**node.meta, ORIGIN: (prefix + name, op_type)})
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            new.type, new.shape, values[old] = old.type, old.shape, new
            new.meta.update(old.meta)
    return [values.get(value, value) for value in body.outputs]


def _move(editor: Editor, body: ir.Graph, arguments: list[ir.Value]) -> list[ir.Value]:
    """Empty the body into the graph round it, where its tensors keep their names."""
    values = _bind(body, arguments)
    results = [values.get(value, value) for value in body.outputs]
    body.outputs.clear()
    for inner, outer in values.items():
        inner.replace_all_uses_with(outer)
    editor.adopt(body)
    return [editor.identity(value) for value in results]


def _loop(editor: Editor, node: ir.Node, a: Attributes) -> list[ir.Value]:
    """The first input is carried round, and each other one holds a slice for each iteration."""
    body, count = _body(node), bounded(a, "iteration", 1, _MOST_ITERATIONS)
    x, *stacks = operands(node)
    if len(node.outputs) != 1:
        raise MtopError(f"it has 1 output, not {len(node.outputs)}")
    for stack in stacks:
        if ((dims(stack) or (0,))[0] or 0) < count:
            raise MtopError(f"{stack.name!r} of shape {show_shape(dims(stack))} does not last {count} iterations")

    def arguments(x: ir.Value, iteration: int) -> list[ir.Value]:
        return [x, *(editor.gather(stack, iteration, 0) for stack in stacks)]

    for iteration in range(count - 1):
        (x,) = _copy(editor, body, arguments(x, iteration), f"{node.name}_{iteration}_")
    return _move(editor, body, arguments(x, count - 1))


LAYERS = (
    layer("FINNLoop", _loop, ANY_NUMBER, iteration=1),
    layer("DNNContainer", lambda editor, node, _: _move(editor, _body(node), operands(node)), ANY_NUMBER),
)
