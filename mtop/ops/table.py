"""Every op that mtop defines."""

import onnx_ir as ir

from mtop.graph import shapes
from mtop.graph.edit import Editor
from mtop.kernels.base import MtopError
from mtop.ops import fused, multithreshold, quantizers, simple, windows
from mtop.ops.definition import ANY_NUMBER, MICROSOFT_DOMAIN, NATIVE_DOMAIN, Op
from mtop.ops.finn.layers import LAYERS, why_unsupported

OPS = (
    multithreshold.MULTITHRESHOLD,
    quantizers.QUANT,
    quantizers.BIPOLAR_QUANT,
    quantizers.TRUNC,
    quantizers.FLOAT_QUANT,
    windows.IM2COL,
    windows.MAX_POOL_NHWC,
    windows.QUANT_AVG_POOL,
    windows.CHANNELS_LAST_CONV,
    windows.CHANNELS_LAST_MAX_POOL,
    windows.CHANNELS_LAST_BATCH_NORM,
    simple.XNOR_POPCOUNT,
    simple.DEBUG_MARKER,
    *LAYERS,
)
NATIVES = (multithreshold.NATIVE, quantizers.NATIVE, windows.PATCHES, fused.LAYER)

_BY_NAME = {(domain, name): op for op in OPS for domain in op.domains for name in op.names}
_ONNXRUNTIME_DOMAINS = (MICROSOFT_DOMAIN, NATIVE_DOMAIN)  # left for onnxruntime to judge


def definition(node: ir.Node) -> Op | None:
    return _BY_NAME.get((node.domain, node.op_type))


def is_supported(node: ir.Node, opsets: dict[str, int]) -> bool:
    known = definition(node) or shapes.schema(node.op_type, opsets[node.domain], node.domain)
    return known is not None or node.domain in _ONNXRUNTIME_DOMAINS


def unsupported_ops(model: ir.Model) -> list[str]:
    """Each op that nothing here can run, with its first node."""
    nodes = [node for node in model.graph.all_nodes() if not is_supported(node, model.opset_imports)]
    first = {f"{node.domain}.{node.op_type}".lstrip("."): node for node in reversed(nodes)}
    return [f"{op} ({_where_and_why(first[op])})" for op in sorted(first)]


def _where_and_why(node: ir.Node) -> str:
    reason = why_unsupported(node)
    return f"node {node.name!r}: {reason}" if reason else f"node {node.name!r}"


def expand(editor: Editor, node: ir.Node, op: Op) -> list[ir.Node]:
    """Replace a node by standard and native ones, whose results keep its output names. Returns them."""
    if len(node.inputs) not in op.inputs:
        counts = "1 or more" if op.inputs == ANY_NUMBER else " or ".join(map(str, op.inputs))
        raise MtopError(f"it takes {counts} inputs, not {len(node.inputs)}")
    if not node.outputs or not all(output.name for output in node.outputs):
        raise MtopError("an output is missing")
    for value in node.inputs:
        if value is not None and value.type is None:  # from an op that ONNX does not know; a wrong guess fails at load
            value.dtype = ir.DataType.FLOAT
    built = op.expand(editor.at(node), node, op.read(node))
    results = [built] if isinstance(built, ir.Value) else list(built)
    if len(results) != len(node.outputs):
        raise MtopError(f"it has {len(results)} output{'s' * (len(results) > 1)}, not {len(node.outputs)}")
    results = [value if value.producer() in editor.created else editor.identity(value) for value in results]
    created = list(editor.created)
    for old, new in zip(node.outputs, results, strict=True):
        old.shape = None
        editor.replace(old, new)
    node.graph.remove(node, safe=True)  # type: ignore[union-attr]
    return created
