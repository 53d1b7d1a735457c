"""Pair what could not be matched, so that a fault is placed and what follows it is still compared."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from mtop.analysis.channels import channels_in
from mtop.analysis.terms import Cut, Layer, OfRows
from mtop.kernels.base import Array
from mtop.verification.proof.matching import Pairing, Side, Status, is_elementwise
from mtop.verification.subject import Levels, has_numbered_levels

CONVINCING = 0.9  # a likeness
_MOST_PERMUTED_AXES = 5
_SCORED_ELEMENTS, _MOST_COSINES = 2000, 1 << 30
_CHANNEL_WEIGHT = 0.3  # enough to decide where the sums are alike in no layout

Agreement = Callable[[Pairing], float]  # the share of a pairing's numbers that agree on a few samples


def _orders(shape: tuple[int, ...]) -> Iterator[Array]:
    """The flat indices in each order of the axes, the plainest first."""
    lengths = [n for n in shape if n != 1]
    perms = list(itertools.permutations(range(len(lengths)))) if len(lengths) <= _MOST_PERMUTED_AXES else [()]
    places = np.arange(int(np.prod(lengths)), dtype=np.int32).reshape(lengths)
    for perm in sorted(perms, key=lambda perm: sum(m + 1 != n for m, n in itertools.pairwise(perm))):
        yield places.transpose(perm or None).ravel()


def _layouts(a: Cut, free: Array, b: Cut, wanting: Array) -> Iterator[tuple[Array, Array]]:
    """Ways to give each element of b that is `wanting` one of a: in the same place, or the next that is `free`."""
    plain_a, plain_b = next(_orders(a.shape)), next(_orders(b.shape))
    turned_a = ((order, plain_b) for order in _orders(a.shape))
    turned_b = ((plain_a, order) for order in itertools.islice(_orders(b.shape), 1, None))
    for ours, theirs in itertools.chain(turned_a, turned_b):
        if a.size == b.size:
            yield ours[wanting[theirs]], theirs[wanting[theirs]]
        if free.sum() == wanting.sum() and not (a.size == b.size and np.array_equal(free[ours], wanting[theirs])):
            yield ours[free[ours]], theirs[wanting[theirs]]


def counterpart(
    old: Side, a: Cut, free: Array, new: Side, b: Cut, wanting: Array, agreement: Agreement
) -> Pairing | None:
    """The best way to pair those elements: by their fingerprints if those are alike, else by their levels."""
    if not is_elementwise(a):
        if a.size != b.size:
            return None
        found = Pairing(a, b, np.arange(a.size), np.arange(b.size), Status.OTHER_ROOT, likeness=0)
        found.agreeing = agreement(found) if a.shape else 0.0
        return found
    assert isinstance(a, Layer | OfRows) and isinstance(b, Layer | OfRows)
    ours, theirs = old.variables.fingerprints(a), new.variables.fingerprints(b)
    has_levels = isinstance(a, Layer) and isinstance(b, Layer) and a.curve.is_stepped and b.curve.is_stepped
    best, best_score = None, -1.0
    for left, right in _layouts(a, free, b, wanting):
        some = np.random.default_rng(0).permutation(len(left))[:_SCORED_ELEMENTS]
        cosines = ours.cosines(left[some], theirs, right[some])
        likeness = float(np.median(np.abs(cosines)))
        found = Pairing(a, b, left, right, Status.OTHER_ROOT, offset=_offset(a, b), likeness=likeness)
        agreeing = agreement(found) if has_levels or isinstance(a, OfRows) else 0.0
        same_channel = (channels_in(a, left[some]) == channels_in(b, right[some])).mean()
        score = found.likeness + agreeing + free[left].mean() + _CHANNEL_WEIGHT * same_channel
        if score > best_score:
            best, best_score, found.agreeing = found, score, agreeing
    return best


def nearest(old: Side, a: Cut, free: Array, new: Side, b: Cut, wanting: Array) -> Pairing | None:
    """Give each element of b that is `wanting` the `free` one of a whose fingerprint is most like its own."""
    left, right = np.flatnonzero(free), np.flatnonzero(wanting)
    if not (isinstance(a, Layer) and isinstance(b, Layer) and 0 < len(left) * len(right) <= _MOST_COSINES):
        return None
    ours, theirs = old.variables.fingerprints(a).directions[:, left], new.variables.fingerprints(b).directions[:, right]
    best = [np.abs(some.T @ ours).argmax(axis=1) for some in np.array_split(theirs, len(right) // 256 + 1, axis=1)]
    return Pairing(a, b, left[np.concatenate(best)], right, Status.OTHER_ROOT, offset=_offset(a, b))


def _offset(a: Cut, b: Cut) -> float:
    """Between the numbers of the same level."""
    if isinstance(a, Layer) and isinstance(b, Layer) and has_numbered_levels(a) and has_numbered_levels(b):
        return Levels.of(b).lowest - Levels.of(a).lowest
    return 0.0
