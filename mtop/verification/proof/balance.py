"""Draw the variables so that no term of a sum is lost beside a far larger one, such as a mask times -1e9."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mtop.analysis.terms import Cut, Term, is_cut, pull_back
from mtop.verification.proof.matching import ROUNDED_CONSTANTS, Side
from mtop.verification.proof.prover import Outcome, Proof
from mtop.verification.proof.variables import Narrowing, Spread, widths
from mtop.verification.subject import cuts_before

_LIKE_SIZES = 64  # how many times as large one term of a sum may be as another
_RESOLVED_RANGE = 2.0**24  # of an integer sum, in which a fingerprint shows every unit
_NEGLIGIBLE = 2.0**-12  # a term this small, beside one that it is a rounding of, counts as that


class _Uneven(NamedTuple):
    """A polynomial with terms of unlike sizes, by the original's cuts whose variables it reads."""

    sizes: dict[Cut, float]
    centres: dict[Cut, float]


def balanced_spreads(proof: Proof) -> Iterator[Spread]:
    """As few as give each uneven polynomial of either graph one in which all its terms are of like size."""
    pending = [
        found
        for walk in (proof.original, proof)
        for root in dict.fromkeys(walk.side.subject.polynomials)
        if (found := _uneven(walk.side, root, walk.outcomes))
    ]
    while pending:
        chosen, later = dict[Term, Narrowing](), []
        for one in pending:
            sizes = {cut: size * chosen.get(cut, Narrowing()).factor for cut, size in one.sizes.items()}
            least = min(sizes.values())
            if any(size > _LIKE_SIZES * least for cut, size in sizes.items() if cut in chosen):
                later.append(one)
                continue
            for cut, size in sizes.items():
                chosen.setdefault(cut, Narrowing(2.0 ** round(math.log2(least / size)), one.centres[cut]))
        yield Spread(narrowed=chosen)
        pending = later


def _uneven(side: Side, root: Term, outcomes: Mapping[Cut, Outcome]) -> _Uneven | None:
    cuts = cuts_before(root)
    if len(cuts) < 2 or (root.held.whole and (root.held.high - root.held.low).max() < _RESOLVED_RANGE):
        return None
    sizes = _sizes(root, cuts)
    largest = max(sizes.values(), default=0.0)
    sizes = {cut: size for cut, size in sizes.items() if size > min(_NEGLIGIBLE, ROUNDED_CONSTANTS * largest)}
    if not sizes or largest <= _LIKE_SIZES * min(sizes.values()):
        return None
    found = _Uneven({}, {})
    for cut in sorted(sizes, key=sizes.__getitem__):
        centre = _quietest_value(side, root, cut) if sizes[cut] > _LIKE_SIZES * min(sizes.values()) else 0.0
        for source in outcomes[cut].stands_for:
            found.sizes[source], found.centres[source] = sizes[cut], centre
    return found if found.sizes else None


def _sizes(root: Term, cuts: list[Cut]) -> dict[Cut, float]:
    """How far each cut's variables move an element's value, as a root mean square."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], root.shape)
    with np.errstate(all="ignore"):
        weights = pull_back({root: signs * root.held.scale}, False, is_cut)
        sizes = {cut: float(np.linalg.norm(weights[cut] * widths(cut.held))) / math.sqrt(root.size) for cut in cuts}
    return {cut: size for cut, size in sizes.items() if math.isfinite(size)}


def _quietest_value(side: Side, root: Term, cut: Cut) -> float:
    """A mask's term vanishes at 0 or at 1. Elsewhere, float64 has no digits left for the others."""
    return min((0.0, 1.0), key=lambda value: float(np.abs(side.variables.with_one_at(root, cut, value)).max()))
