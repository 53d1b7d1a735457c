"""The form that FINN converts to hardware layers: channels last, with Im2Col and MatMul for convolutions."""

import math
from typing import Any

import numpy as np
import onnx.version_converter
import onnx_ir as ir

from mtop.graph.datatypes import ANNOTATIONS, label, set_label
from mtop.graph.edit import Editor
from mtop.graph.load import QONNX, load
from mtop.graph.values import (
    attribute,
    constant,
    operand,
    optional_operand,
    rank,
    sole_reader,
    standard_op,
    static_shape,
)
from mtop.kernels.base import Array, MtopError
from mtop.ops.kinds import Elementwise, Join, Move, Pool, Product, kind_of
from mtop.ops.kinds.windows import Windows
from mtop.ops.multithreshold import ThresholdNode
from mtop.ops.windows import add_patches
from mtop.transforms.context import axis_of, write_threshold
from mtop.transforms.streamline import labels, matrices
from mtop.transforms.streamline.draft import COUNTS_MATCHES
from mtop.transforms.streamline.layouts import (
    IMAGES,
    LAYOUT,
    Axes,
    Layouts,
    Placed,
    in_order,
    labelled_as,
    mark_channels_last,
    rearranged,
)
from mtop.transforms.streamline.pools import add_max_pool, add_window_sums
from mtop.transforms.streamline.spelling import DEPTHWISE

_SPARSITY = "tensor_sparsity"
_LARGEST_POOL_MATRIX = 1 << 26
_SIZES_AS_INPUT = 13  # the first opset whose Split takes them so


def _shape(value: ir.Value) -> tuple[int, ...]:
    return static_shape(value) or ()


def _places(node: ir.Node) -> tuple[int, ...]:
    """The height and width of what a convolution or pool gives."""
    return (*_shape(node.outputs[0])[2:], 1, 1)[:2]


def with_split_sizes(model: ir.Model, default_axis: int | None) -> ir.Model:
    """FINN needs the sizes of a Split as an input, so a model that has one moves to an opset in which they are."""
    if model.opset_imports[""] >= _SIZES_AS_INPUT or not any(standard_op(node) == "Split" for node in model.graph):
        return model
    try:
        newer = load(onnx.version_converter.convert_version(ir.to_proto(model), _SIZES_AS_INPUT), default_axis)
    except RuntimeError as error:
        raise MtopError(f"FINN needs opset {_SIZES_AS_INPUT} for a Split, and onnx cannot convert to it") from error
    for new, old in zip(newer.graph.inputs, model.graph.inputs, strict=True):
        labelled_as(new, old)
    return newer


class Hardware:
    """Rewrites the `written` nodes of a streamlined model in place. Others read their inputs as they did."""

    def __init__(self, model: ir.Model, written: set[ir.Node], batch_is_free: bool) -> None:
        self._graph, self._written, self._editor = model.graph, written, Editor(model)
        self._layouts = Layouts(self._editor, batch_is_free)
        self._kinds = {node: kind_of(node) for node in model.graph}
        self._names: dict[ir.Node | None, str | None] = {}
        self._done: set[ir.Node] = set()
        self._images: set[ir.Value | None] = set()  # tensors that lead to a window
        self._flattened: dict[ir.Value, Array] = {}  # the old index of each element, where the readers make up for it

    def run(self) -> None:
        nodes = [node for node in self._graph if node in self._written or self._suits_any_layout(node)]
        for node in reversed(nodes):
            kind = self._kinds[node]
            has_windows = isinstance(kind, Pool) or (isinstance(kind, Product) and kind.windows is not None)
            keeps_axes = not isinstance(kind, Product) and not self._is_transpose(node)
            if has_windows or (keeps_axes and not self._images.isdisjoint(node.outputs)):
                self._images.update(node.inputs)
        for node in nodes:
            if node not in self._done and (results := self._convert(node)):
                self._place(node, results)
        for old in self._layouts.placed:
            if old.is_graph_output() or not self._done.issuperset(old.consumers()):
                self._editor.at(None).replace(old, self._layouts.arranged(old, in_order(old)))
        self._graph.sort()
        self._editor.prune()
        for new, name in self._names.items():
            if new is not None:
                new.name = name
        for x in self._graph.inputs:
            if rank(x) == 4 and LAYOUT not in x.meta.get(ANNOTATIONS, {}):
                labels.annotate(x, LAYOUT, list("NCHW"))

    def _suits_any_layout(self, node: ir.Node) -> bool:
        """Whether a node that stays in float gives the same bits channels last."""
        kind = self._kinds[node]
        if not isinstance(kind, Elementwise):
            return self._is_transpose(node)
        is_plain = not node.domain and None not in node.inputs and static_shape(node.outputs[0]) is not None
        return is_plain and kind.broadcasts and kind.function.as_numpy

    def _is_transpose(self, node: ir.Node) -> bool:
        kind = self._kinds[node]
        return isinstance(kind, Move) and kind.perm is not None and static_shape(kind.x) is not None

    def _place(self, node: ir.Node, results: list[Placed]) -> None:
        self._done.add(node)
        for old, new in zip(node.outputs, results, strict=True):
            self._layouts.placed[old] = new
            if label(new.tensor) is None:
                labelled_as(new.tensor, old)

    def _convert(self, node: ir.Node) -> list[Placed] | None:
        kind = self._kinds[node]
        if threshold := ThresholdNode.of(node):
            return [self._standalone(threshold)]
        if isinstance(kind, Move):
            return self._move(kind)
        if isinstance(kind, Join | Elementwise):
            return self._combine(kind)
        if isinstance(kind, Product) and kind.windows is None:
            return [self._dense(kind)]
        if not isinstance(kind, Product | Pool) or rank(kind.x) not in IMAGES:
            return None
        result = self._pool(kind) if isinstance(kind, Pool) else self._convolution(kind)
        return None if result is None else [result]

    def _axes_for(self, *tensors: ir.Value) -> Axes:
        """Those that one of them has already, or else those that a window will need."""
        moved = [axes for x in tensors if (axes := self._layouts[x].axes) != in_order(x)]
        image = IMAGES.get(rank(tensors[0]))
        if image and (image in moved or not self._images.isdisjoint(tensors)):
            return image
        return moved[0] if moved else in_order(tensors[0])

    def _image(self, x: ir.Value) -> ir.Value:
        return self._layouts.arranged(x, IMAGES[rank(x)])

    def _standalone(self, threshold: ThresholdNode) -> Placed:
        x, table = operand(threshold.node, 0), operand(threshold.node, 1)
        placed = self._layouts.placed.get(x)
        is_behind_product = placed and not self._is_transpose(x.producer())  # type: ignore[arg-type]
        axes = placed.axes if placed and is_behind_product else self._axes_for(x)
        if threshold.table_shape[0] != 1 and axes[-1] != (channels := axis_of(threshold)):
            axes = (*(axis for axis in axes if axis != channels), channels)
        return Placed(self._threshold(threshold.node, self._layouts.arranged(x, axes), table), axes)

    def _threshold(self, node: ir.Node, x: ir.Value, table: ir.Value) -> ir.Value:
        y = labelled_as(write_threshold(self._editor, x, table, (rank(x) or 1) - 1, like=node), node.outputs[0])
        self._names[y.producer()] = node.name
        mark_channels_last(x, y)
        return y

    def _combine(self, kind: Join | Elementwise) -> list[Placed] | None:
        node, y = kind.node, kind.node.outputs[0]
        inputs = [x for x in node.inputs if x is not None]
        tensors = [x for x in inputs if x.const_value is None]
        is_arithmetic = isinstance(kind, Join) or (kind.broadcasts and not node.domain)
        if not is_arithmetic or not tensors or any(rank(x) != rank(y) for x in tensors):
            return None
        axes = self._axes_for(*tensors)
        operands = [
            self._layouts.arranged(x, axes)
            if (data := constant(x)) is None
            else labelled_as(self._editor.constant(rearranged(data, axes)), x)
            for x in inputs
        ]
        stated = {"axis": axes.index(kind.axis % (rank(y) or 1))} if isinstance(kind, Join) else {}
        y = self._editor.copy(node, operands, **stated)
        self._names[y.producer()] = node.name
        return [Placed(y, axes)]

    def _move(self, move: Move) -> list[Placed] | None:
        node, (tensor, axes) = move.node, self._layouts[move.x]
        if move.perm is not None:
            return [Placed(tensor, tuple(None if axis is None else move.perm.index(axis) for axis in axes))]
        if move.keeps_order:
            return self._flatten(move)
        if move.patches:
            return None
        if (windows := _as_padding(move)) is not None and not _pads_thin_axis(windows, move.x):
            padded = add_patches(self._editor, self._image(move.x), matrices.as_window(windows))
            return [Placed(padded, IMAGES[rank(move.x)])]
        axes = self._axes_for(move.x)
        changes = _on_other_axes(move, axes, self._editor.opset)
        if changes is None:
            return None
        x, (inputs, stated) = self._layouts.arranged(move.x, axes), changes
        results = self._editor.node(node.op_type, [x, *inputs], stated, outputs=len(node.outputs)).outputs
        if axes == IMAGES.get(rank(move.x)):
            mark_channels_last(x, *results)
        return [Placed(y, axes) for y in results]

    def _flatten(self, move: Move) -> list[Placed] | None:
        """In the order that the tensor has, if that is the same or if weights can make up for it."""
        y, (tensor, axes) = move.node.outputs[0], self._layouts[move.x]
        before, after = _shape(move.x), _shape(y)
        if len(after) != 2 or before[:1] != after[:1] or axes[0] != 0:
            return None
        order = rearranged(np.arange(after[1]).reshape(1, *before[1:]), axes).ravel()
        if (np.diff(order) < 0).any():
            readers = [self._kinds.get(node) for node in y.consumers()]
            if y.is_graph_output() or not all(isinstance(k, Product) and k.node in self._written for k in readers):
                return None
            self._flattened[y] = order
        return [Placed(self._layouts.reshape(tensor, list(after)), (0, 1))]

    def _dense(self, product: Product) -> Placed:
        x, axes = self._layouts[product.x]
        if axes[-1] != in_order(product.x)[-1]:
            x, axes = self._layouts.arranged(product.x, in_order(product.x)), in_order(product.x)
        matrix = product.weights.T
        return Placed(self._multiply(product.node, x, matrix[self._flattened.get(product.x, slice(None))], axes), axes)

    def _multiply(self, node: ir.Node, x: ir.Value, matrix: Array, axes: Axes, is_blocked: bool = False) -> ir.Value:
        editor, reader = self._editor, sole_reader(node.outputs[0])
        # The reader adds the count of negative weights, so each column must hold all of its channel's.
        has_every_weight = matrix.size == math.prod(_shape(operand(node, 1))) and not is_blocked
        if reader is not None and COUNTS_MATCHES in reader.meta and has_every_weight:
            bits = editor.constant(matrix > 0, np.float32)
            set_label(bits, labels.BINARY)
            y = editor.custom(QONNX, "XnorPopcountMatMul", [x, bits], {}, np.float32, [*_shape(x)[:-1], len(matrix.T)])
            self._place(reader, [Placed(y, axes)])
        else:
            weights = editor.constant(matrix)
            set_label(weights, labels.for_products(labels.of_integers(matrix)))
            y, patches = labelled_as(editor.matmul(x, weights), node.outputs[0]), kind_of(x.producer())
            if isinstance(patches, Move) and patches.patches and self._reads_alone(node, x):
                self._mark_if_depthwise(patches.node, patches.patches.kernel, weights)
        self._names[y.producer()] = node.name
        return y

    def _reads_alone(self, node: ir.Node, x: ir.Value) -> bool:
        return len([reader for reader in x.consumers() if reader is not node]) == 1 and not x.is_graph_output()

    def _mark_if_depthwise(self, patches: ir.Node, kernel: tuple[int, ...], weights: ir.Value) -> None:
        if matrices.is_depthwise(np.asarray(constant(weights)), kernel):
            patches.meta[DEPTHWISE] = True
            labels.annotate(weights, _SPARSITY, {"dw": {"kernel_shape": list(kernel)}})

    def _convolution(self, product: Product) -> Placed:
        assert product.windows is not None
        source, windows, weights = product.x, matrices.in_two_dimensions(product.windows), product.weights
        padding = kind_of(source.producer())
        if isinstance(padding, Move) and max(windows.spreads) == 1 and (extra := _as_padding(padding)):
            before, after = (tuple(np.add(a, b).tolist()) for a, b in zip(windows[3:5], extra[3:5], strict=True))
            if label(source) == label(padding.x):
                source, windows = padding.x, windows._replace(before=before, after=after)
        x, axes = self._image(source), IMAGES[rank(source)]
        if (
            weights.shape[:2] == (product.groups, 1)
            and (weights == 1).all()
            and (y := add_window_sums(self._editor, x, windows))
        ):
            return Placed(y, axes)
        taps = matrices.by_taps(weights.reshape(*weights.shape[:2], *windows.kernel), product.groups)
        return Placed(self._convolve(product.node, x, taps, windows, axes), axes)

    def _convolve(self, node: ir.Node, x: ir.Value, taps: Array, windows: Windows, axes: Axes) -> ir.Value:
        """All places of a block are computed and thresholded as channels, and only then set apart."""
        places = _places(node)
        taps, windows = matrices.by_blocks(taps, windows, _shape(x)[1:3], places)
        if windows.padded or max(*windows.kernel, *windows.strides) > 1:
            x = labelled_as(add_patches(self._editor, x, matrices.as_window(windows)), x)
        y = self._multiply(node, x, taps.reshape(math.prod(taps.shape[:3]), -1), axes, taps.shape[3:5] != (1, 1))
        if _shape(y)[1:3] == places:
            return y
        threshold, (rows, columns) = ThresholdNode.of(sole_reader(node.outputs[0])), taps.shape[3:5]
        if not threshold or threshold.table is None or threshold.node not in self._written or axis_of(threshold) != 1:
            return self._set_apart(y, rows, columns, places)
        copies = rows * columns if len(threshold.table) > 1 else 1
        table = labelled_as(self._editor.constant(np.tile(threshold.table, (copies, 1))), operand(threshold.node, 1))
        y = self._set_apart(self._threshold(threshold.node, y, table), rows, columns, places)
        self._place(threshold.node, [Placed(y, axes)])
        return y

    def _set_apart(self, y: ir.Value, rows: int, columns: int, places: tuple[int, ...]) -> ir.Value:
        batch, height, width, block = _shape(y)
        if rows > 1 and width > 1:
            y = self._layouts.reshape(y, [batch, height, width, rows, block // rows])
            y = self._layouts.transpose(y, [0, 1, 3, 2, 4])
        y = self._layouts.reshape(y, [batch, height * rows, width * columns, block // rows // columns])
        for axis, length in enumerate(places, 1):
            if _shape(y)[axis] > length:
                y = labelled_as(self._editor.gather(y, np.arange(length), axis), y)
        return y

    def _pool(self, pool: Pool) -> Placed | None:
        shape = _shape(pool.x)
        if pool.axes != tuple(range(2, len(shape))):
            return None
        windows = matrices.in_two_dimensions(pool.windows or Windows.plain(shape[2:])._replace(strides=shape[2:]))
        x, axes, y = self._image(pool.x), IMAGES[len(shape)], None
        if pool.takes == "max":
            y = add_max_pool(self._editor, x, windows, _places(pool.node), sole_reader(pool.x) is pool.node)
        elif pool.takes == "sum":
            y = add_window_sums(self._editor, x, windows)
            if y is None and math.prod(shape[1:]) * shape[1] <= _LARGEST_POOL_MATRIX:
                ones = np.ones((shape[1], 1, *windows.kernel), np.float32)
                y = self._convolve(pool.node, x, matrices.by_taps(ones, shape[1]), windows, axes)
        if y is None:
            return None
        return Placed(y, axes) if pool.keeps_axes else Placed(self._layouts.reshape(y, list(shape[:2])), (0, 1))


def _as_padding(move: Move) -> Windows | None:
    """A Pad of an image with zeros, as windows of one element."""
    stated, size = optional_operand(move.node, 1), rank(move.x) or 0
    pads = np.asarray(attribute(move.node, "pads") if stated is None else constant(stated)) if move.pads else None
    if pads is None or move.fill != 0 or size not in IMAGES or pads.shape != (2 * size,) or len(move.node.inputs) > 3:
        return None
    before, after = (tuple(side.tolist()) for side in pads.reshape(2, size))
    if any(before[:2] + after[:2]) or pads.min() < 0 or label(move.x) == labels.BIPOLAR:
        return None
    return matrices.in_two_dimensions(Windows.plain((1,) * (size - 2))._replace(before=before[2:], after=after[2:]))


def _pads_thin_axis(windows: Windows, x: ir.Value) -> bool:
    """qonnx's Im2Col refuses that."""
    return any(n == 1 and b + a for n, b, a in zip(_shape(x)[2:], windows.before, windows.after, strict=False))


def _on_other_axes(move: Move, axes: Axes, opset: int) -> tuple[list[Any], dict[str, Any]] | None:
    """The further inputs and the attributes with which a move does the same to a rearranged tensor."""
    node, size = move.node, rank(move.x) or 0
    stated: dict[str, Any] = dict(node.attributes)
    if node.op_type == "Split":
        axis = attribute(node, "axis", 0) % size
        sizes = [_shape(y)[axis] for y in node.outputs]
        return [np.array(sizes, np.int64)], {"axis": axes.index(axis)}
    if move.resizes and "axes" not in stated and len(node.inputs) > 1 and move.is_static:

        def on_axes(data: Array | None) -> Array | None:
            if data is None or len(data) != size:
                return np.zeros(0, np.float32) if opset < 13 else None  # an input may be left out from then on
            return np.array([1 if axis is None else data[axis] for axis in axes], data.dtype)

        inputs = [on_axes(constant(value)) for value in node.inputs[1:]]
        return inputs[: max(k for k, data in enumerate(inputs, 1) if data is not None and data.size)], stated
    return None
