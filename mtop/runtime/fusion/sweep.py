"""One sweep over a lowered graph, that gathers products, shortcuts, step functions and pools into layers.

The layers are added beside the nodes that they stand for. So every name still has its value, and `Part` leaves out
whichever of the two forms nobody needs. Facts come from the original, and new nodes go into a copy.
"""

import collections
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.graph.edit import Editor, without_collection
from mtop.graph.part import Part
from mtop.graph.values import dims, inverse, name_of, operand, rank, reads, static_shape, values_by_name
from mtop.kernels.base import Array
from mtop.kernels.product.layer import POINT
from mtop.ops.fused import can_pool
from mtop.ops.kinds import Elementwise, Join, Move, Pool, Product, elementwise
from mtop.ops.multithreshold import ThresholdNode
from mtop.runtime.fusion.codes import Codes, Encoding, encode, encoding_of
from mtop.runtime.fusion.pending import Pending
from mtop.runtime.fusion.products import as_layer, as_window, read_back


@without_collection()
def fused(model: ir.Model, facts: Facts) -> ir.Model:
    """The same tensors under the same names."""
    products = (kind for node in model.graph if isinstance(kind := facts.kind(node), Product))
    if not any(facts[product.x].exact for product in products):
        return model
    sweep = _Sweep(model, facts)
    for node, copy in zip(model.graph, list(sweep.editor.model.graph), strict=True):
        sweep.editor.at(copy)
        sweep.visit(node)
    return sweep.editor.model


class _Sweep:
    def __init__(self, model: ir.Model, facts: Facts) -> None:
        self.facts, self.editor = facts, Editor(model.clone())
        self.copies = values_by_name(self.editor.model)
        live = Part(model, list(model.graph.inputs), list(model.graph.outputs))
        self.readers = collections.Counter([*live.outputs, *(value for node in live.nodes for value in reads(node))])
        self.pending: dict[ir.Value, Pending] = {}
        self.written: dict[tuple[ir.Value, Encoding], Codes] = {}
        self.ends: set[ir.Value] = set()  # where a layer has been written for all readers
        self.from_floats: set[ir.Value] = set()  # whose codes are made from the tensor as written

    def visit(self, node: ir.Node) -> None:
        y, found = node.outputs[0], None
        if len(node.outputs) > 1 or y.const_value is not None or (rank(y) or 0) < 2 or 0 in (dims(y) or ()):
            return
        kind = self.facts.explanation(y)
        if isinstance(kind, Product):
            found = self.product(kind, y)
        elif isinstance(kind, Elementwise):
            found = self.shortcut(kind, y) if len(kind.data) == 2 else self.elementwise(kind, y)
        elif isinstance(kind, Pool):
            found = self.pool(kind)
        elif isinstance(kind, Move):
            found = self.move(kind, y)
        elif isinstance(kind, Join):
            found = self.join(kind, y)
        if found:
            self.note(y, found)

    def note(self, y: ir.Value, found: Pending) -> None:
        """A layer ends where its result has several readers, or each of them would compute it again."""
        self.pending[y], threshold = found, ThresholdNode.of(y.producer())
        # Sums past 2^24 reach their thresholds exactly only within the layer.
        after_wide_sums = threshold and not found.ops and not self.facts[operand(threshold.node, 0)].exact
        forks = self.readers[y] > 1
        stored = self.stored(y) if forks or after_wide_sums else None
        if stored and threshold and threshold.scale > 0 and y not in self.from_floats:  # so codes lose no -0
            self.replace(y, stored)
        if forks and stored:
            self.pending[y] = stored
            self.ends.add(y)
        elif forks:
            del self.pending[y]

    def replace(self, y: ir.Value, found: Pending) -> None:
        name = name_of(y)
        self.copies[name] = self.editor.replace(self.copies[name], found.write_floats(self.editor), keep_name=True)

    def codes(self, x: ir.Value, encoding: Encoding) -> Codes:
        if (x, encoding) not in self.written:
            counted = self.pending[x].as_codes(encoding) if x in self.pending else None
            if counted:
                self.written[x, encoding] = counted.write_codes(self.editor)
            else:
                self.written[x, encoding] = encode(self.editor, self.copies[name_of(x)], encoding)
                self.from_floats.add(x)
        return self.written[x, encoding]

    def ordered(self, x: ir.Value, encoding: Encoding, order: Sequence[int]) -> ir.Value:
        """The codes of `transpose(x, order)`."""
        codes = self.codes(x, encoding)
        return self.editor.transpose(codes.stored, codes.axes(order))

    def stored(self, x: ir.Value, order: Sequence[int] | None = None) -> Pending | None:
        """x as codes in memory, from which a new layer can start."""
        if (encoding := encoding_of(self.facts, x)) is None:
            return None
        codes = self.codes(x, encoding) if order is None else Codes(self.ordered(x, encoding, order), inverse(order))
        return Pending.of(codes, encoding)

    def product(self, product: Product, y: ir.Value) -> Pending | None:
        window, size = as_window(product.windows, product.x) if product.windows else POINT, rank(y) or 0
        order = _channels_last(y) if product.windows else list(range(size))
        if window is None or rank(product.x) != size or not self.facts[product.x].exact:
            return None
        reading = read_back(self.facts, product.x, order, window, self.ends)
        encoding = encoding_of(self.facts, reading.x, reading.padding)
        found = encoding and as_layer(self.facts, product, reading, encoding)
        if not encoding or not found:
            return None
        (layer, gain, offset), codes = found, self.codes(reading.x, encoding)
        axes = codes.axes(reading.order)
        if reading.flattened and axes[0] == 0:  # reorder the weights, and not each sample
            lengths = [(dims(reading.x) or ())[axis] or 0 for axis in reading.order[1:]]
            weights = layer.weights.reshape(-1, *lengths).transpose(inverse(axes))
            layer, axes = layer._replace(weights=weights.reshape(layer.weights.shape)), sorted(axes)
        source = self.editor.transpose(codes.stored, axes)
        source = self.editor.reshape(source, [0, layer.inputs]) if reading.flattened else source
        pending = Pending(layer, source, inverse(order), gain, offset)
        self.replace(y, pending)
        return pending

    def elementwise(self, op: Elementwise, y: ir.Value) -> Pending | None:
        tensors = [item for item in op.operands if isinstance(item, ir.Value)]
        if len(tensors) != 1 or (before := self.pending.get(tensors[0])) is None or dims(tensors[0]) != dims(y):
            return None
        if before.pool and not _rises(op):  # only a rising function may go ahead of the pool
            before = self.stored(tensors[0])
        if before is None or not (op.function.as_numpy or op.function is elementwise.BATCH_NORM):
            return None
        constants = [None if isinstance(item, ir.Value) else before.by_channel(item) for item in op.operands]
        if sum(item is None for item in constants) > 1 or op.trailing:
            return None
        if not before.ops and op.line and op.line[0].all() and self.facts[y].exact:
            gain, offset = (np.broadcast_to(part.ravel(), before.gain.shape) for part in op.line)
            return replace(before, gain=gain * before.gain, offset=gain * before.offset + offset)
        if threshold := ThresholdNode.of(op.node):
            if not encoding_of(self.facts, y) or not threshold.scale:
                return None
            if not before.ops:
                return before.thresholded(np.asarray(threshold.table), threshold.scale, threshold.bias)
        return replace(before, ops=(*before.ops, (op, constants)))

    def shortcut(self, op: Elementwise, y: ir.Value) -> Pending | None:
        if op.function not in (elementwise.ADD, elementwise.SUBTRACT) or not self.facts[y].exact:
            return None
        terms = list(zip(op.data, (1, 1 if op.function is elementwise.ADD else -1), strict=True))
        if any(dims(x) != dims(y) for x in op.data) or not any(x in self.pending for x in op.data):
            return None
        # Prefer to join a layer that is still open.
        terms.sort(key=lambda term: term[0] not in self.pending or self.pending[term[0]].only_copies)
        for (x, sign), (other, its_sign) in (terms, terms[::-1]):
            if (encoding := encoding_of(self.facts, other)) is None:
                continue
            for own in filter(None, (start(x) for start in (self.open_to_shortcut, self.stored))):
                if joined := own.plus(sign, self.ordered(other, encoding, inverse(own.perm)), encoding, its_sign):
                    return joined
        return None

    def open_to_shortcut(self, x: ir.Value) -> Pending | None:
        own = self.pending.get(x)
        if own is None or own.pool or own.layer.shortcut:
            return None
        if not own.ops:
            return own
        encoding = encoding_of(self.facts, x)
        return own.as_codes(encoding) if encoding else None

    def pool(self, pool: Pool) -> Pending | None:
        window = as_window(pool.windows, pool.x) if pool.windows and pool.takes == "max" else None
        if window is None or window == POINT or not can_pool(window):
            return None
        x, order = pool.x, _channels_last(pool.x)
        reading = read_back(self.facts, x, order, window, self.ends)
        padding_loses = reading.padding is not None and reading.padding <= self.facts[reading.x].span[0]
        if padding_loses and can_pool(reading.window) and (reading.gain, reading.offset) == (1, 0):
            x, order, window = reading.x, reading.order, reading.window
        before = self.pending.get(x)
        if before is None or before.pool or list(before.perm) != inverse(order):
            before = self.stored(x, order)
        return before and replace(before, pool=window, perm=inverse(_channels_last(pool.x)))

    def move(self, move: Move, y: ir.Value) -> Pending | None:
        if move.is_copy or move.perm:
            before = self.pending.get(move.x)
            return before and replace(before, perm=[before.perm[k] for k in move.perm or range(len(before.perm))])
        encoding, shape = encoding_of(self.facts, move.x), dims(y) or ()
        if not encoding or move.fill is not None or move.patches or None in shape[1:]:
            return None
        if move.keeps_order:
            stored = self.ordered(move.x, encoding, range(rank(move.x) or 0))
            stored = self.editor.reshape(stored, [shape[0] or -1, *(n or 0 for n in shape[1:])])
            return Pending.of(Codes(stored, list(range(len(shape)))), encoding)
        if move.x not in self.pending or not move.is_static or rank(move.x) != len(shape):
            return None
        codes = self.codes(move.x, encoding)
        if (pixels := _pixel_picks(move.picks(y), codes)) is None:
            return None
        rows = self.editor.reshape(codes.stored, [0, -1, (dims(codes.stored) or ())[-1] or 0])
        return Pending.of(Codes(self.editor.gather(rows, pixels, 1), codes.perm), encoding)

    def join(self, join: Join, y: ir.Value) -> Pending | None:
        encoding = encoding_of(self.facts, y)
        first = next((self.pending[x] for x in join.parts if x in self.pending), None)
        if not encoding or not first or any(x.const_value is not None for x in join.parts):
            return None
        parts = [self.ordered(x, encoding, inverse(first.perm)) for x in join.parts]
        return Pending.of(Codes(self.editor.concat(parts, first.perm[join.axis]), first.perm), encoding)


def _channels_last(x: ir.Value) -> list[int]:
    return [0, *range(2, rank(x) or 0), 1]


def _rises(op: Elementwise) -> bool:
    if op.line:
        return bool((op.line[0] > 0).all())
    lattice = op.function.lattice(*op.operands) if op.function.quantizes and op.function.lattice else None
    scale = op.operands[1] if lattice and op.function.position else 1  # what a quantizer divides by
    is_positive = lattice is not None and all((np.asarray(x) > 0).all() for x in (lattice[0], scale))
    return op.function is elementwise.CLAMP or is_positive


def _pixel_picks(picks: Array, codes: Codes) -> Array | None:
    """Which stored pixel goes where, if a move takes whole pixels of one sample, as upsampling does."""
    shape = static_shape(codes.stored) or (0,)
    places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape).transpose(codes.perm).ravel()
    stored = places[picks].transpose(inverse(codes.perm))
    if (shape[0], len(stored), stored.shape[-1]) != (1, 1, shape[-1]):
        return None
    pixels = stored[0, ..., 0] // shape[-1]
    return pixels if (stored == pixels[..., None] * shape[-1] + np.arange(shape[-1])).all() else None
