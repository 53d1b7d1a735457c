"""Draw the variables so that no term of a sum is lost beside a far larger one, such as a mask times -1e9."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mtop.analysis.terms import Cut, Operand, Term, is_cut, pull_back
from mtop.verification.proof.matching import ROUNDED_CONSTANTS
from mtop.verification.proof.prover import Outcome, Proof
from mtop.verification.proof.variables import Narrowing, Spread
from mtop.verification.subject import cuts_before, widths

_LIKE_SIZES = 64  # how many times as large one term of a sum may be as another
_RESOLVED_RANGE = 2.0**24  # of an integer sum, in which a fingerprint shows every unit
_SWAMPING = 2.0**10  # times a term: a value beside it that may be a mask
_BLINDING = 2.0**26  # and one that leaves it too few digits
_NEGLIGIBLE = 2.0**-12  # a term this small is ignored if it is also within the rounding of the largest


class _Uneven(NamedTuple):
    """A polynomial with terms of unlike sizes, by the original's cuts whose variables it reads."""

    root: Operand
    in_original: bool
    sizes: dict[Cut, float]

    def is_swamped(self, proof: Proof, ratio: float) -> bool:
        """Whether every element starts from a value that is so many times its smallest term."""
        side = proof.original.side if self.in_original else proof.side
        with np.errstate(all="ignore"):
            origins = side.variables.of(self.root)[0]
        return not (np.abs(origins) < ratio * min(self.sizes.values())).any()


class Balance(NamedTuple):
    """A way to draw the variables in which some uneven polynomials have terms of like size."""

    narrowed: dict[Term, Narrowing]
    polynomials: list[_Uneven]

    @property
    def spread(self) -> Spread:
        return Spread(narrowed=self.narrowed)

    def recentred(self, proof: Proof) -> "Balance | None":
        """A mask's term vanishes at 0 or at 1. If a proof with this spread shows that 0 is wrong, one that tries 1."""
        swamped = [one for one in self.polynomials if one.is_swamped(proof, _SWAMPING)]
        masks = {cut for one in swamped for cut in one.sizes if self.narrowed[cut].factor < 1 / _SWAMPING}
        moved: dict[Term, Narrowing] = {cut: self.narrowed[cut]._replace(centre=1.0) for cut in masks}
        return self._replace(narrowed={**self.narrowed, **moved}) if moved else None

    def is_blind(self, proof: Proof) -> bool:
        """Whether float64 had no digits left for the small terms."""
        return any(one.is_swamped(proof, _BLINDING) for one in self.polynomials)


def balances(proof: Proof) -> Iterator[Balance]:
    """As few as cover each uneven polynomial of either graph."""
    pending = [
        _Uneven(root, walk is proof.original, sizes)
        for walk in (proof.original, proof)
        for root in walk.side.subject.polynomials
        if (sizes := _uneven_sizes(root, walk.outcomes))
    ]
    while pending:
        balance, later = Balance({}, []), []
        for one in pending:
            sizes = {cut: size * balance.narrowed.get(cut, Narrowing()).factor for cut, size in one.sizes.items()}
            least = min(sizes.values())
            if any(size > _LIKE_SIZES * least for cut, size in sizes.items() if cut in balance.narrowed):
                later.append(one)
                continue
            balance.polynomials.append(one)
            for cut, size in sizes.items():
                balance.narrowed.setdefault(cut, Narrowing(2.0 ** round(math.log2(least / size))))
        yield balance
        pending = later


def _uneven_sizes(root: Operand, outcomes: Mapping[Cut, Outcome]) -> dict[Cut, float]:
    """Empty if they are alike."""
    cuts, held = cuts_before(root.term), root.term.held
    if len(cuts) < 2 or (held.whole and (held.high - held.low).max() < _RESOLVED_RANGE):
        return {}
    sizes = _sizes(root, cuts)
    largest = max(sizes.values(), default=0.0)
    counted = sorted(
        (cut for cut in sizes if sizes[cut] > min(_NEGLIGIBLE, ROUNDED_CONSTANTS * largest)), key=sizes.__getitem__
    )
    if not counted or largest <= _LIKE_SIZES * sizes[counted[0]]:
        return {}
    return {source: sizes[cut] for cut in counted for source in outcomes[cut].stands_for}


def _sizes(root: Operand, cuts: list[Cut]) -> dict[Cut, float]:
    """How far each cut's variables move an element's value, as a root mean square."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], root.term.shape)
    with np.errstate(all="ignore"):
        weights = pull_back({root.term: signs * root.factor}, False, is_cut)
        sizes = {cut: float(np.linalg.norm(weights[cut] * widths(cut.held))) / math.sqrt(signs.size) for cut in cuts}
    return {cut: size for cut, size in sizes.items() if math.isfinite(size)}
