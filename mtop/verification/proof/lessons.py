"""What one proof teaches about the original's variables, for another try.

The other graph may know tighter ranges. On those, an element can be constant, a line of its root or the same as
another, and that graph is free to rely on it. The original's element then must lose its variable too.
"""

from collections.abc import Iterator

import numpy as np

from mtop.analysis.terms import Layer
from mtop.kernels.base import Array
from mtop.verification.proof.fingerprints import ROUNDS
from mtop.verification.proof.matching import Pairing, Status, pairings
from mtop.verification.proof.prover import Lesson, Proof

_OWN = -1  # the place of the other graph's own element, which goes before the original's


def lessons_of(proof: Proof) -> Iterator[Lesson]:
    """Only up to the first cut that is not proved: behind it, equal roots are a guess."""
    for cut in proof.side.subject.cuts:
        if isinstance(cut, Layer):
            yield from _lessons_at(proof, cut)
        if any(found.status > Status.PROVED for found in proof.outcomes[cut].pairings):
            return


def _every_match(proof: Proof, cut: Layer) -> Iterator[Pairing]:
    varies = proof.side.variables.fingerprints(cut).varies
    for other in dict.fromkeys(found.a for found in proof.outcomes[cut].pairings):
        is_open = varies.copy()
        for found in pairings(proof.original.side, other, proof.side, cut, is_open):
            is_open[:] = varies
            if found.status == Status.PROVED:
                yield found


def _ranks(numbers: Array, settled: Array, places: Array | int) -> Array:
    """Constants go before lines, and those before variables."""
    return np.asarray(np.where((numbers == numbers[0]).all(axis=0), 0, 2 - settled) * 2**60 + places)


def _lessons_at(proof: Proof, cut: Layer) -> Iterator[Lesson]:
    original, matches = proof.original, list(_every_match(proof, cut))
    plainest, best = np.zeros((ROUNDS, cut.size)), np.full(cut.size, np.iinfo(np.int64).max)
    settled, numbers = proof.side.variables.settled(cut)
    plainest[:, settled], best[settled] = numbers, _ranks(numbers, np.ones(len(settled), bool), _OWN)
    ranks = []
    for found in matches:
        numbers = found.carried_over(original.side.variables[found.a])
        places = original.order[found.a] * 2**36 + found.ours.astype(np.int64)
        ranks.append(_ranks(numbers, original.outcomes[found.a].settled[found.ours], places))
        better = ranks[-1] < best[found.theirs]
        plainest[:, found.theirs[better]], best[found.theirs[better]] = numbers[:, better], ranks[-1][better]
    outcome = proof.outcomes[cut]
    for found, rank in zip(matches, ranks, strict=True):
        if (outranked := rank > best[found.theirs]).any():
            factor, offset = found.line()
            wanted = (found.found(plainest) - offset) / factor
            outranked &= ~np.isclose(wanted, found.taken(original.side.variables[found.a]), 1e-9, 0, True).all(axis=0)
        if outranked.any():
            yield Lesson(found.a, found.ours[outranked], wanted[:, outranked], outcome.stands_for | outcome.sources)
