"""Why two sums differ, from the weight that each gives to each element of the layers before."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtop.analysis.terms import (
    Cut,
    Maximum,
    Moved,
    Multiplied,
    Operand,
    Term,
    Total,
    Weighed,
    is_cut,
    pull_back,
    upstream,
)
from mtop.graph.values import describe
from mtop.kernels.base import Array
from mtop.ops.kinds import Join, Move, kind_of
from mtop.verification.causes import Cause
from mtop.verification.proof.matching import Pairing

_EQUAL = 2e-5  # of the largest weight


class Element(NamedTuple):
    """One element of a polynomial, with how it weighs the elements of each term before it."""

    weights: dict[Term, Array]

    @classmethod
    def of(cls, operand: Operand, element: int) -> "Element":
        chosen = np.zeros(operand.term.size)
        chosen[element] = 1
        found = pull_back({operand.term: chosen.reshape(operand.term.shape) * operand.factor}, False, is_cut)
        return cls({term: np.broadcast_to(w, term.shape) for term, w in found.items() if np.any(w)})

    def rows(self) -> list[tuple[Weighed, int, Array]]:
        """Each output channel of a product that takes part, with its weights."""
        rows = []
        for term, weights in self.weights.items():
            if isinstance(term, Weighed):
                used, own = np.unique(np.nonzero(weights)[term.product.axis]), term.weights()
                rows += [(term, int(channel), own[channel]) for channel in used if own[channel].any()]
        return rows

    def stated_rows(self) -> list[Array]:
        """The same as the nodes have them, without the scales of their inputs."""
        return [term.product.weights[channel].astype(np.float64) for term, channel, _ in self.rows()]

    def pooling(self) -> tuple[int, int, set[tuple[int, ...]]]:
        """How many maximums and totals it passes, and at which places it reads its products."""
        places = set()
        for term, weights in self.weights.items():
            if isinstance(term, Weighed):
                places.add(tuple(np.flatnonzero(weights.any(axis=term.product.axis)).tolist()))
        maximums, totals = (sum(isinstance(term, kind) for term in self.weights) for kind in (Maximum, Total))
        return maximums, totals, places

    def extremes(self) -> list[float]:
        """For each maximum that it passes: 1, or -1 if that takes the least."""
        pools = ((term, weights != 0) for term, weights in self.weights.items() if isinstance(term, Maximum))
        return [float(np.broadcast_to(term.signs, term.shape)[read][0]) for term, read in pools]

    def on_cuts(self, pairings: Sequence[Pairing] | None = None) -> dict[Term, Array]:
        """The weights of the cuts' elements. With pairings, of the original's that those stand for."""
        own: dict[Term, Array] = {
            term: weights.ravel() for term, weights in self.weights.items() if isinstance(term, Cut)
        }
        if pairings is None:
            return own
        carried: dict[Term, Array] = {}
        for found in (found for found in pairings if found.b in own):
            part = np.bincount(found.ours, own[found.b][found.theirs] * found.line()[0], found.a.size)
            carried[found.a] = carried.get(found.a, 0) + part
        return carried

    def nodes(self, *kinds: type) -> list[str]:
        terms = (term for term in self.weights if isinstance(term, kinds) and not _only_turns(term))
        return list(dict.fromkeys(describe(node) for term in terms if (node := term.value.producer())))


def _only_turns(term: Term) -> bool:
    kind = kind_of(term.value.producer())
    return isinstance(term, Moved) and isinstance(kind, Move) and (kind.keeps_order or kind.perm is not None)


def _same_numbers(ours: Array, theirs: Array) -> bool:
    """Whether two rows hold the same weights up to a factor, in any order."""
    a, b = (row[row != 0] / np.abs(row).max() for row in (ours, theirs))
    return len(a) == len(b) and any(np.allclose(np.sort(a), np.sort(sign * b), 0, _EQUAL) for sign in (1, -1))


def _ratio(ours: Array, theirs: Array) -> float:
    """The factor that most of the weights share."""
    both = (ours != 0) & (theirs != 0)
    return float(np.median(theirs[both] / ours[both])) if both.any() else 0.0


def _factor_between(ours: Array, theirs: Array) -> float:
    """Or 0 if there is none. Rows may be as a convolution lists them, or as its lowered form does."""
    for a, b in itertools.product(*((row.ravel(), np.moveaxis(row, 0, -1).ravel()) for row in (ours, theirs))):
        if a.shape == b.shape and np.allclose(a * (ratio := _ratio(a, b)), b, 0, _EQUAL * np.abs(b).max()):
            return ratio
    return 0.0


def _in_same_order(ours: Array, theirs: Array) -> bool:
    return _factor_between(ours, theirs) != 0


def has_other_sign(ours: Element, theirs: Element) -> bool:
    """Whether each reads one product, and the nodes state opposite weights."""
    a, b = ours.stated_rows(), theirs.stated_rows()
    return len(a) == len(b) == 1 and _factor_between(a[0], b[0]) < 0


def _has_taps_elsewhere(ours: Array, theirs: Array) -> bool:
    """Whether each input channel of a convolution has the same weights, as in a kernel that was turned."""
    if ours.ndim < 2 or ours.size != theirs.size:
        return False
    a, *spellings = (
        np.sort(taps / np.abs(taps).max(), axis=1)
        for taps in (ours.reshape(len(ours), -1), theirs.reshape(len(ours), -1), theirs.reshape(-1, len(ours)).T)
    )
    return any(np.allclose(a, signed, 0, _EQUAL) for b in spellings for signed in (b, -b[:, ::-1]))


def _same_rows(ours: Sequence[Array], theirs: Sequence[Array]) -> bool:
    return len(ours) == len(theirs) and all(any(_in_same_order(a, b) for a in ours) for b in theirs)


def why_sums_differ(ours: Element, theirs: Element, pairings: Sequence[Pairing], is_exception: bool) -> Cause:
    """`pairings` include those of the inputs. If this channel `is_exception`, the wiring must be right."""
    rows_a, rows_b = ours.rows(), theirs.rows()
    on_a, on_b = ours.on_cuts(), theirs.on_cuts(pairings)
    cuts = list(dict.fromkeys([*on_a, *on_b]))
    a, b = (np.concatenate([np.zeros(0), *(on.get(cut, np.zeros(cut.size)) for cut in cuts)]) for on in (on_a, on_b))
    ratio = _ratio(a, b) or 1.0
    wrong = np.flatnonzero(np.abs(b / ratio - a) > _EQUAL * np.abs(a).max(initial=0))
    is_linear = not any(isinstance(term, Maximum | Multiplied) for one in (ours, theirs) for term in one.weights)
    few = 0 < 4 * len(wrong) <= np.count_nonzero(a) + 4

    strange = [row for row in rows_b if not any(_same_numbers(own, row[2]) for _, _, own in rows_a)]
    lost = [row for row in rows_a if not any(_same_numbers(row[2], other) for _, _, other in rows_b)]
    reordered = [row for row in rows_b if not any(_in_same_order(own, row[2]) for _, _, own in rows_a)]
    products = [sum(isinstance(term, Weighed) for term in one.weights) for one in (ours, theirs)]
    turned = any(_has_taps_elsewhere(own, row[2]) for _, _, own in rows_a for row in reordered)
    if (strange or lost or turned or ((few or is_exception) and reordered)) and products[0] == products[1]:
        term, channel, _ = (strange or reordered or lost)[0]
        kind, text = "weights", f"the weights of {describe(term.product.node)} differ in its channel {channel}"
        if _same_rows(ours.stated_rows(), theirs.stated_rows()):
            kind, text = "scale", f"a scale differs between the channels that {describe(term.product.node)} reads"
        if few and is_linear:
            k = int(np.searchsorted(ends := np.cumsum([cut.size for cut in cuts]), wrong[0], "right"))
            place = tuple(map(int, np.unravel_index(wrong[0] - ends[k] + cuts[k].size, cuts[k].shape)))
            others = f", and {len(wrong) - 1} more differ" * (len(wrong) > 1)
            found, wanted = b[wrong[0]] / ratio, a[wrong[0]]
            text += f": element {place} of {cuts[k].name} counts {found:.6g} times, not {wanted:.6g}{others}"
        return Cause(kind, text)
    if branch := _rescaled_branch(on_a, on_b):
        return branch
    if products[0] != products[1]:
        return Cause("wiring", f"the sum takes in {products[1]} products, and the original's {products[0]}")
    if len(wrong):
        return _other_elements(ours, theirs, bool(rows_a))
    if ours.extremes() != [np.sign(ratio) * sign for sign in theirs.extremes()]:
        pool = (theirs.nodes(Maximum) or ours.nodes(Maximum))[0]
        return Cause("pool", f"the same elements reach the pool {pool}, but it makes something else of them")
    return Cause("unknown", "the sums before it differ")


def has_weights_of(element: Element, terms: Sequence[Term]) -> bool:
    """Whether some of these terms are products with the weights of that element."""
    products = [term.product.weights for term in terms if isinstance(term, Weighed)]
    return all(
        any(channel < len(weights) and _in_same_order(weights[channel].astype(np.float64), row) for weights in products)
        for (_, channel, _), row in zip(element.rows(), element.stated_rows(), strict=True)
    )


def _rescaled_branch(on_a: dict[Term, Array], on_b: dict[Term, Array]) -> Cause | None:
    if on_a.keys() != on_b.keys() or len(on_a) < 2:
        return None
    ratios = {cut: _ratio(on_a[cut], on_b[cut]) for cut in on_a}
    if not all(
        r and np.allclose(on_a[cut] * r, on_b[cut], 0, _EQUAL * np.abs(on_b[cut]).max()) for cut, r in ratios.items()
    ):
        return None
    (first, least), *_, (last, most) = sorted(ratios.items(), key=lambda item: item[1])
    text = f"a scale differs between branches: {last.name} counts {most / least:.5g} times too much beside {first.name}"
    return Cause("scale", text) if abs(most / least - 1) > _EQUAL else None


def _other_elements(ours: Element, theirs: Element, has_weights: bool) -> Cause:
    moved = theirs.nodes(Moved) or ours.nodes(Moved)
    joins = [term for one in (theirs, ours) for term in one.weights if isinstance(kind_of(term.value.producer()), Join)]
    start = "the same weights meet other elements" if has_weights else "it reads other elements"
    if joins:
        return Cause("join", f"{start}, which come through the join {describe(joins[0].value.producer())}")  # type: ignore[arg-type]
    pools = theirs.nodes(Maximum, Total) or ours.nodes(Maximum, Total)
    if pools and (not has_weights or ours.pooling() != theirs.pooling() or not _pools_its_sums(theirs)):
        return Cause("pool", f"{start}, which come through the pool {pools[0]}")
    return Cause("wiring", f"{start}, which come through {' and '.join(moved[:2])}" if moved else start)


def _pools_its_sums(element: Element) -> bool:
    """Whether no pool stands in front of a product, where the places that it reads cannot be compared."""
    operands = [term.operands[0].term for term in element.weights if isinstance(term, Weighed)]
    return not any(isinstance(term, Maximum | Total) for term in upstream(operands, is_cut))
