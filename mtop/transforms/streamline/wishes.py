"""What a term's readers would like of its coding. A wish only saves nodes or bits: any coding gives the same values."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mtop.analysis.terms import Layer, Maximum, Moved, Multiplied, Operand, Term, Total, Weighed
from mtop.kernels.base import Array
from mtop.ops.kinds import Join, Move, kind_of
from mtop.ops.kinds.broadcast import compressed
from mtop.transforms.streamline.moves import carried_back, shared_out


@dataclass
class Wish:
    readers: int = 0
    shift: float | None = None  # the tensor should be a multiple of the numbers plus this
    signs: Array | None = None  # those that the gain should have
    is_pooled: bool = False  # whether a pool takes the largest, so that other signs cost a node
    refuses_bipolar: bool = False  # FINN cannot pad that type, or multiply two such tensors
    meets_signs: bool = False  # whether a product weighs it by -1 and +1 alone, with no padding
    meets_weights: bool = False  # whether any other product reads it


def is_padded(term: Term) -> bool:
    """Whether a term reads padding as the number 0."""
    if isinstance(term, Weighed):
        return term.product.windows is not None and term.product.windows.padded
    if isinstance(term, Moved):
        kind = kind_of(term.value.producer())
        return isinstance(kind, Move) and kind.fill is not None
    return isinstance(term, Total) and term.pool.padded


def refuses_bipolar(term: Term) -> bool:
    return is_padded(term) or isinstance(term, Multiplied | Total)


def counts_matches(term: Weighed, weights: Array) -> bool:
    """Whether, with these weights and an input of two values, a product is a count of equal bits."""
    return term.product.groups == 1 and not is_padded(term) and bool((np.abs(weights) == 1).all())


def shift_of(operand: Operand) -> float | None:
    """The one whole number or half, if any, that makes a term's numbers proportional to an operand's."""
    with np.errstate(all="ignore"):
        shifts = compressed(operand.offset / operand.factor)
    if shifts.size > 1 or not np.isfinite(shifts) or abs(2 * shifts - np.rint(2 * shifts)) > 1e-4:
        return None
    return float(np.rint(2 * shifts) / 2)


def wishes_of(terms: Sequence[Term], ends: Sequence[Term]) -> dict[Term, Wish]:
    """`terms` are in running order."""
    wishes: dict[Term, Wish] = defaultdict(Wish)
    for end in ends:
        wishes[end].readers += 1
    for term in reversed(terms):
        own, kind = wishes[term], kind_of(term.value.producer()) if isinstance(term, Moved) else None
        for operand in term.operands:
            _add_wishes(term, own, operand, wishes[operand.term])
        if isinstance(kind, Join) and own.signs is not None:
            for operand, signs in zip(term.operands, shared_out(own.signs, kind), strict=True):
                wishes[operand.term].signs, wishes[operand.term].is_pooled = signs, own.is_pooled
    return wishes


def _add_wishes(reader: Term, own: Wish, operand: Operand, wish: Wish) -> None:
    wish.readers += 1
    if isinstance(reader, Moved | Maximum):
        wish.refuses_bipolar |= own.refuses_bipolar
        wish.meets_signs |= own.meets_signs
        wish.meets_weights |= own.meets_weights
        wish.shift = own.shift if wish.shift is None and operand.is_plain else wish.shift
    if is_padded(reader) or isinstance(reader, Multiplied) or not reader.held.whole:
        wish.shift = shift if (shift := shift_of(operand)) is not None else wish.shift
    if not reader.held.whole:
        return
    wish.refuses_bipolar |= refuses_bipolar(reader)
    if isinstance(reader, Weighed):
        held = operand.term.held
        as_bits = bool((held.high - held.low <= 1).all()) and counts_matches(reader, reader.weights(np.float32))
        wish.meets_signs, wish.meets_weights = wish.meets_signs or as_bits, wish.meets_weights or not as_bits
    elif isinstance(reader, Multiplied | Total):
        wish.meets_weights = True
    elif isinstance(reader, Maximum):
        wish.signs, wish.is_pooled = reader.signs * (1 if reader.pool.takes == "max" else -1), True
    elif isinstance(reader, Moved) and own.signs is not None and len(reader.operands) == 1:
        wish.signs, wish.is_pooled = carried_back(own.signs, reader.value), own.is_pooled
    elif isinstance(reader, Layer) and reader.curve.whole:
        wish.signs = compressed(reader.curve.directions[reader.rows])
