"""Write a layer as thresholds on its root."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.stairs import MOST_JUMPS, Stairs
from mtop.analysis.terms import Layer, Operand
from mtop.graph.datatypes import bit_width, integer_range, set_label
from mtop.graph.edit import Editor
from mtop.graph.values import attribute, inverse, operand, rank, static_shape
from mtop.kernels.base import Array
from mtop.ops.kinds import Join, Move, Pool, Product
from mtop.ops.kinds.broadcast import combinations, compressed, varying_axes, with_rank
from mtop.transforms.context import Declined, write_threshold
from mtop.transforms.streamline import labels
from mtop.transforms.streamline.coded import Coded, add_line
from mtop.transforms.streamline.draft import COUNTS_MATCHES, Draft
from mtop.transforms.streamline.moves import carried_back, shared_out
from mtop.transforms.streamline.tables import Jumps, straight_line
from mtop.transforms.streamline.wishes import Wish, shift_of

TOO_MANY = "it would take too many thresholds"


class _Site(NamedTuple):
    """Where thresholds go: the tensor, each of its elements' row, and the results of the moves that then follow."""

    x: ir.Value
    rows: Array
    moves: list[ir.Value]


class _Coding(NamedTuple):
    """The tensor holds `factor * (numbers + shift)`, which are `step` apart."""

    factor: float
    shift: float
    step: float = 1


def write_layer(draft: Draft, layer: Layer, root: Coded, stairs: Stairs) -> Coded:
    """`stairs` are functions of the numbers of `root`: integers, or the floats that the layer starts at."""
    whole = layer.curve.whole
    if whole and (line := straight_line(stairs, layer.curve.low, layer.curve.high)):
        gain, offset = (compressed(array[layer.rows]) for array in line)
        if not draft.lengths.vary(layer.value, gain, offset):
            return root.through(Operand(layer.root, gain, offset))
    (curve_rows, gains, offsets), rows = combinations(layer.rows, root.gain, root.offset)
    jumps = Jumps.of(stairs).take(curve_rows).of_coded(gains[:, None], offsets[:, None], whole)
    site = _site(draft, root.tensor, compressed(rows), jumps.is_monotonic)
    if not site.moves and draft.lengths.vary(layer.value, site.rows):
        raise Declined("its thresholds would depend on the length of a free axis")
    is_behind_product = site.x in draft.unshared_sums or bool(site.moves)
    spares_float_mul = not whole and draft.wishes[layer].shift is None and draft.wishes[layer].meets_weights
    if (jumps.signs < 0).any() and not (is_behind_product or spares_float_mul):
        signs = jumps.signs
        site = site._replace(x=add_line(draft.editor, site.x, signs[site.rows, 0]))
        jumps = jumps.of_coded(signs, np.zeros(()), whole)

    # A row that still falls is counted from the top, and its readers make up for that.
    low, high, signs = float(stairs.values.min()), float(stairs.values.max()), jumps.signs
    mirror = np.where(signs < 0, low + high, 0)
    coding = _coding(draft, layer, site.x, low, high)
    jumps = jumps.scaled(signs, mirror).scaled(coding.factor, coding.factor * coding.shift)
    y = _at_site(draft, layer, site, jumps, coding.step)
    gain, offset = signs / coding.factor, mirror - signs * coding.shift
    return Coded(y, compressed(gain[rows, 0]), compressed(offset[rows, 0]))


def _site(draft: Draft, x: ir.Value, rows: Array, through_pools: bool) -> _Site:
    """Directly behind the product, if only moves and pools stand between. Also wherever rows need one axis only."""
    best = site = _Site(x, rows, [])
    while True:
        kind = draft.facts.kind(site.x.producer())
        pools = through_pools and isinstance(kind, Pool) and kind.picks_one
        if not (pools or (isinstance(kind, Move) and kind.fill is None)):
            return best
        if (earlier := carried_back(site.rows, site.x)) is None:
            return best
        assert kind is not None
        site = _Site(operand(kind.node, 0), earlier.astype(np.intp), [site.x, *site.moves])
        if _axis_count(site) <= 1 and (site.x in draft.unshared_sums or _axis_count(best) > 1):
            best = site


def _at_site(draft: Draft, layer: Layer, site: _Site, jumps: Jumps, step: float) -> ir.Value:
    """The levels in the root's shape. In a join of products, each part gets its own thresholds."""
    join = draft.facts.kind(site.x.producer())
    if isinstance(join, Join) and site.x in draft.unshared_sums:
        shares = zip(join.parts, shared_out(site.rows, join), strict=True)
        sites = (_site(draft, part, rows, jumps.is_monotonic) for part, rows in shares)
        y = draft.editor.copy(join.node, [_at_site(draft, layer, part, jumps, step) for part in sites])
    else:
        y = _thresholds(draft, layer, site, jumps, step)
    for moved in site.moves:
        y = draft.mover.repeat(moved, y)
    return y


def _axis_count(site: _Site) -> int:
    return len(varying_axes(site.rows, rank(site.x) or 0))


def _coding(draft: Draft, layer: Layer, x: ir.Value, low: float, high: float) -> _Coding:
    """A multiple of the graph's own values, unless that takes more bits and no reader asks for it."""
    wish, own = draft.wishes[layer], shift_of(Operand(layer, layer.held.scale, layer.held.bias))
    shift = wish.shift if wish.shift is not None else own or 0.0
    factor = 1.0 if shift.is_integer() else 2.0
    is_bipolar = (factor * (low + shift), factor * (high + shift)) == (-1, 1) and factor == 2
    if is_bipolar and (not draft.for_hardware or _takes_bipolar(draft, x, wish)):
        return _Coding(2, shift, step=2)
    if draft.for_hardware and high - low <= 1 and wish.shift is None and not wish.meets_weights:
        return _Coding(1, -low)
    wanted, plain = labels.of_range(factor * (low + shift), factor * (high + shift)), labels.of_range(low, high)
    is_wider = (bit_width(wanted) or math.inf) > (bit_width(plain) or math.inf)
    return _Coding(1, 0) if is_wider and wish.shift is None else _Coding(factor, shift)


def _takes_bipolar(draft: Draft, x: ir.Value, wish: Wish) -> bool:
    """Of FINN's layers, only an MVAU gives BIPOLAR."""
    kind = draft.facts.kind(x.producer())
    is_dense = _counts_matches(x) or (isinstance(kind, Product) and kind.groups == 1)
    return is_dense and x in draft.unshared_sums and not (wish.refuses_bipolar or wish.meets_signs)


def _counts_matches(x: ir.Value) -> bool:
    node = x.producer()
    return node is not None and COUNTS_MATCHES in node.meta


def _thresholds(draft: Draft, layer: Layer, site: _Site, jumps: Jumps, step: float) -> ir.Value:
    """One node if all rows rise, and otherwise one for their rises less one for their falls."""
    editor, feeds_product = draft.editor, draft.wishes[layer].meets_weights
    x, axis, rows = _on_one_axis(editor, site)
    if len(rows) * np.abs(jumps.sizes).sum(axis=1).max() > MOST_JUMPS:
        raise Declined(TOO_MANY)
    jumps = jumps.take(rows)
    if (jumps.sizes >= 0).all():
        y = _threshold(draft, x, axis, jumps, step, layer.curve.whole, feeds_product)
    else:
        y = editor.sub(*(_threshold(draft, x, axis, jumps.part(sign), 1, layer.curve.whole) for sign in (1, -1)))
    draft.names[y.producer()] = layer.name
    return y if x is site.x else _restored(editor, y, site)


def _threshold(
    draft: Draft, x: ir.Value, axis: int, jumps: Jumps, step: float, whole: bool, feeds_product: bool = False
) -> ir.Value:
    low, high = float(jumps.first.min()), float(jumps.last.max())
    low, high = (-1.0, 1.0) if step == 2 else (low, high)
    datatype = labels.BIPOLAR if step == 2 else labels.of_range(low, high)
    if draft.for_hardware and step == 1:
        datatype = labels.for_products(datatype) if feeds_product or low < 0 else datatype
        low, high = _as_in_hardware(low, high, datatype, _counts_matches(x))
    always, most = draft.span(x) if whole else (-math.inf, math.inf)
    table = jumps.table(low, step, max(1, round((high - low) / step)), always, most + 1)
    stored = draft.editor.constant(table[:1] if (table == table[:1]).all() else table)
    set_label(stored, labels.of_range(table.min(), table.max()) if whole else labels.FLOAT)
    y = write_threshold(draft.editor, x, stored, axis, out_scale=float(step), out_bias=low)
    node = draft.editor.created[-1]
    if attribute(node, "out_dtype") != datatype:
        node.attributes.add(ir.AttrString("out_dtype", datatype))
        set_label(y, datatype)
    return y


def _as_in_hardware(low: float, high: float, datatype: str, starts_at_least: bool) -> tuple[float, float]:
    """FINN's thresholds count through a whole datatype, or one level fewer."""
    limits = integer_range(datatype)
    if limits is None:
        raise Declined(TOO_MANY)
    least, most, _ = limits
    if least < 0:
        return float(least + (low > least and not starts_at_least)), most
    return 0.0, most - (high < most and most > 1)


def _order(site: _Site) -> tuple[list[int], int]:
    """The axes with those last along which the rows differ, and how many others there are."""
    varying = varying_axes(site.rows, rank(site.x) or 0)
    others = [axis for axis in range(rank(site.x) or 0) if axis not in varying]
    return [*others, *sorted(varying)], len(others)


def _on_one_axis(editor: Editor, site: _Site) -> tuple[ir.Value, int, Array]:
    """A MultiThreshold needs two axes, and has rows along one. Returns its input, that axis and the rows."""
    (perm, others), size = _order(site), rank(site.x) or 0
    if size >= 2 and size - others <= 1:
        return site.x, perm[-1] if others < size else 1, site.rows.ravel()
    rows = with_rank(site.rows, size).transpose(perm).ravel()
    leading = [0] * others + [1] * (not others)  # 0 keeps a length, which may be free
    return editor.reshape(editor.transpose(site.x, perm), [*leading, len(rows)]), len(leading), rows


def _restored(editor: Editor, y: ir.Value, site: _Site) -> ir.Value:
    (perm, others), shape = _order(site), static_shape(site.x) or ()
    return editor.transpose(editor.reshape(y, [0] * others + [shape[axis] for axis in perm[others:]]), inverse(perm))
