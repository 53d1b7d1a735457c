"""Match the elements of a cut with those of earlier cuts that provably give the same."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mtop.analysis.channels import channels_of_pairs
from mtop.analysis.terms import Cut, Layer, OfRows, Term
from mtop.graph.digest import same_op
from mtop.kernels.base import Array
from mtop.verification.proof.fingerprints import EXACT, ROUNDS, Fingerprints, Relation
from mtop.verification.proof.functions import Comparison, Groups, compare
from mtop.verification.proof.variables import Variables
from mtop.verification.subject import Subject, flat_rows

ROUNDED_CONSTANTS = 2.0**-18  # how far float32 may turn the fingerprint of a real polynomial
_COARSE_ULPS = 4  # and how far a coarser type may
_MOST_RELATIONS = 128  # between two rows; past that each element is compared on its own


class Status(enum.IntEnum):
    PROVED = 0
    SAME_ROOT = 1  # but the functions could be compared only at some points
    OTHER_FUNCTION = 2  # of the same root
    OTHER_ROOT = 3  # they were paired by their place in the graph


@dataclass(eq=False)
class Pairing:
    """Element `theirs[k]` of cut b stands for element `ours[k]` of cut a, by group `group[k]` of the comparison."""

    a: Cut
    b: Cut
    ours: Array
    theirs: Array
    status: Status
    group: Array | None = None
    comparison: Comparison | None = None
    factor: float = 1.0  # without a comparison: `b's numbers = factor * a's + offset`
    offset: float = 0.0
    # For another root, the evidence that these are counterparts, from 0 to 1: by fingerprints, and by sampled levels.
    likeness: float = 1.0
    agreeing: float = 0.0

    def some(self, chosen: Array, status: Status) -> "Pairing":
        if self.comparison is None or self.group is None:
            return Pairing(self.a, self.b, self.ours[chosen], self.theirs[chosen], status)
        used = np.bincount(self.group[chosen], minlength=len(self.comparison.factor)) > 0
        group = (np.cumsum(used, dtype=np.int32) - 1)[self.group[chosen]]
        return Pairing(
            self.a, self.b, self.ours[chosen], self.theirs[chosen], status, group, self.comparison.some(used)
        )

    def in_order(self) -> "Pairing":
        """By b's elements, so that samples are read in the order of memory."""
        order = np.argsort(self.theirs, kind="stable")  # which is quick if they are in order already
        group = None if self.group is None else self.group[order]
        return dataclasses.replace(self, ours=self.ours[order], theirs=self.theirs[order], group=group)

    def line(self) -> tuple[Array, Array]:
        """The factor and offset of each pair, or one for all."""
        if self.comparison is None:
            return np.asarray(self.factor), np.asarray(self.offset)
        factors, offsets = self.comparison.factor, self.comparison.offset
        factor, offset = (np.asarray(x[0]) if (x == x[0]).all() else x[self.group] for x in (factors, offsets))
        return factor, offset

    def channels(self, index: Array) -> Array:
        return channels_of_pairs(self.a, self.ours[index], self.b, self.theirs[index])

    @property
    def faults(self) -> Array:
        """For each pair: on how many stretches of the root the functions are known to differ."""
        return np.zeros(len(self.ours)) if self.comparison is None else self.comparison.faults[self.group]

    @property
    def rescales(self) -> bool:
        return bool((np.abs(self.line()[0]) != 1).any())

    def taken(self, numbers: Array) -> Array:
        """From all of a's numbers, as (any, elements), to those of its paired elements."""
        return numbers.take(self.ours, axis=1)

    def found(self, numbers: Array) -> Array:
        """Likewise for b's."""
        return numbers.take(self.theirs, axis=1)

    def as_theirs(self, taken: Array) -> Array:
        factor, offset = self.line()
        return taken if (factor == 1).all() and not offset.any() else np.asarray(factor * taken + offset)

    def as_ours(self, index: int, number: float) -> float:
        factor, offset = (float(x[index] if x.ndim else x) for x in self.line())
        return (number - offset) / factor

    def carried_over(self, numbers: Array) -> Array:
        return self.as_theirs(self.taken(numbers))


@dataclass
class Side:
    subject: Subject
    variables: Variables


def tolerance(old: Side, ours: Term, new: Side, theirs: Term, whole: bool) -> float:
    """How far apart the fingerprints of one polynomial may be."""
    if whole:
        return EXACT
    return max(ROUNDED_CONSTANTS, _COARSE_ULPS * max(old.subject.roundoff_in(ours), new.subject.roundoff_in(theirs)))


def is_elementwise(cut: Cut) -> bool:
    """Whether its elements are matched one by one, through any rearrangement."""
    return isinstance(cut, Layer) or (isinstance(cut, OfRows) and cut.op.does != "ranking")


def comparable(a: Cut, b: Cut) -> bool:
    if isinstance(a, OfRows) and isinstance(b, OfRows):
        return a.op.does == b.op.does
    return type(a) is type(b)


def pairings(old: Side, a: Cut, new: Side, b: Cut, is_open: Array) -> Iterator[Pairing]:
    """Yield those of two comparable cuts, and clear `is_open` for each element of b that is settled by one."""
    if not isinstance(a, Layer | OfRows) or not isinstance(b, Layer | OfRows) or not is_elementwise(a):
        if a is not b and _same_as_a_whole(old, a, new, b):
            is_open[:] = False
            yield Pairing(a, b, np.arange(a.size), np.arange(b.size), Status.PROVED)
        return
    ours, theirs = old.variables.fingerprints(a), new.variables.fingerprints(b)
    whole = isinstance(a, Layer) and isinstance(b, Layer) and a.curve.whole and b.curve.whole
    slack = tolerance(old, a.operands[0].term, new, b.operands[0].term, whole)
    in_place = ours.in_place(theirs, is_open, slack, () if a is b else _usual_layouts(a.shape, b.shape))
    for left, right in itertools.chain(in_place, ours.candidates(theirs, is_open, slack)):
        if a is b:  # a partner that has a partner would not have its own numbers yet
            left, right = left[is_open[left]], right[is_open[left]]
        if not len(left):
            continue
        for found in _by_status(a, b, left, right, ours.relation(left, theirs, right), ours, slack):
            is_open[found.theirs] &= found.status > Status.SAME_ROOT
            yield found


def _usual_layouts(ours: tuple[int, ...], theirs: tuple[int, ...]) -> Iterator[Array]:
    """The same order, or the channels on the other side."""
    if math.prod(ours) == math.prod(theirs):
        places = np.arange(math.prod(ours), dtype=np.int32)
        yield places
        for source, target in ((1, -1), (-1, 1)) if len(ours) > 2 else ():
            yield np.moveaxis(places.reshape(ours), source, target).ravel()


def _by_status(
    a: Cut, b: Cut, ours: Array, theirs: Array, relation: Relation, prints: Fingerprints, slack: float
) -> Iterator[Pairing]:
    if isinstance(a, Layer) and isinstance(b, Layer):
        group, groups = _grouped(a, b, ours, theirs, relation, prints, slack)
        found = Pairing(a, b, ours, theirs, Status.PROVED, group, comparison := compare(a, b, groups))
        certain = np.where(comparison.complete, Status.PROVED, Status.SAME_ROOT)
        statuses = np.where(comparison.faults > 0, Status.OTHER_FUNCTION, certain)[group]
    else:
        found = Pairing(a, b, ours, theirs, Status.PROVED)
        same = (np.abs(relation.gain - 1) <= slack) & (
            np.abs(relation.shift) <= slack * (1 + np.abs(prints.origins[ours]))
        )
        statuses = np.where(same, Status.PROVED, Status.OTHER_FUNCTION)
    for status in (Status.PROVED, Status.SAME_ROOT, Status.OTHER_FUNCTION):
        if (chosen := statuses == status).any():
            yield found.some(chosen, status)


def _grouped(
    a: Layer, b: Layer, ours: Array, theirs: Array, relation: Relation, prints: Fingerprints, slack: float
) -> tuple[Array, Groups]:
    """Pairs of elements fall into groups by their two rows and their relation, which borders may change."""
    rows_a, rows_b = flat_rows(a)[ours], flat_rows(b)[theirs]
    pairs = np.unique(rows_a * len(b.curve.rows) + rows_b, return_inverse=True)[1]
    group, leaders, rest = np.empty(len(ours), np.int32), np.zeros(0, np.intp), np.arange(len(ours))
    for _ in range(_MOST_RELATIONS):
        leader = np.full(pairs.max() + 1, -1)
        leader[pairs[rest]] = rest
        led = leader[pairs[rest]]
        alike = np.logical_and(*(np.abs(x[rest] - x[led]) <= slack / 8 * np.abs(x[led]) for x in relation)) | (
            led == rest
        )
        group[rest[alike]] = len(leaders) + (np.cumsum(leader >= 0) - 1)[pairs[rest[alike]]]
        leaders, rest = np.append(leaders, leader[leader >= 0]), rest[~alike]
        if not len(rest):
            break
    group[rest], leaders = len(leaders) + np.arange(len(rest)), np.append(leaders, rest)
    spreads = prints.spreads[ours[leaders]]
    return group, Groups(rows_a[leaders], rows_b[leaders], relation.gain[leaders], relation.shift[leaders], spreads)


def _same_as_a_whole(old: Side, a: Cut, new: Side, b: Cut) -> bool:
    """An opaque op agrees when its type, its attributes and its inputs do."""
    nodes = a.value.producer(), b.value.producer()
    shapes = [[operand.term.shape for operand in cut.operands] for cut in (a, b)]
    if None in nodes or a.value.index() != b.value.index() or shapes[0] != shapes[1] or not same_op(*nodes):
        return False
    for left, right in zip(a.operands, b.operands, strict=True):
        x, y = old.variables.of(left).reshape(ROUNDS, -1), new.variables.of(right).reshape(ROUNDS, -1)
        rounded = tolerance(old, left.term, new, right.term, whole=False)
        slack = EXACT if left.term.held.whole and right.term.held.whole else rounded
        with np.errstate(invalid="ignore"):
            # Round 0 shows the biases, so it is held to its own size. Scales may round even where sums are whole.
            sizes = np.vstack([np.abs(x[:1]), np.broadcast_to(np.abs(x).max(axis=0), x[1:].shape)])
            ours, theirs = Fingerprints(x), Fingerprints(y)
            varying = np.flatnonzero(ours.varies & theirs.varies)
            close = (x == y) | (np.abs(x - y) <= rounded * sizes + EXACT * sizes.max(axis=0))
        if not close.all() or not ours.agree(varying, theirs, varying, slack).all():
            return False
    return True
