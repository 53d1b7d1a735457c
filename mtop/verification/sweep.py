"""Drive the probes: cut both graphs at every pair, and feed all the pieces the same random levels."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.graph.values import static_shape
from mtop.kernels.base import Array
from mtop.kernels.jit.threads import in_order
from mtop.verification.align import Pair
from mtop.verification.binding import for_inputs
from mtop.verification.compare import Comparison
from mtop.verification.inputs import Source
from mtop.verification.outputs import Mismatch, Tolerance
from mtop.verification.probe import Probe, probe
from mtop.verification.roots import Groups, Root
from mtop.verification.sites import Site

_ROUNDS = 32
_FEWEST_ROUNDS = 12
_ELEMENTS = 1 << 25  # over all sites and rounds, past which large models get fewer rounds


class Findings(NamedTuple):
    probes: list[Probe]
    mismatch: Mismatch | None  # of an output, under random levels


class _Seen(NamedTuple):
    """Roots and allowances as (groups, picks), and outputs with the rounds on their last axis."""

    our_roots: list[Array]
    their_roots: list[Array]
    allowances: list[Array]
    our_outputs: list[Array]
    their_outputs: list[Array]


def sweep(comparison: Comparison, inputs: Source, seed: int, threads: int, flipped: bool) -> Findings:
    """`flipped` says that samples showed level differences. If not, the costly allowances are rarely needed."""
    if not comparison.pairs:
        return Findings([], None)
    if not flipped:
        findings = _sweep(comparison, inputs, seed, threads, {})
        if not any(found.fault for found in findings.probes):
            return findings
    return _sweep(comparison, inputs, seed, threads, comparison.allowances.of)


def _sweep(
    comparison: Comparison, inputs: Source, seed: int, threads: int, allowances: Mapping[Site, ir.Value | None]
) -> Findings:
    a, b, pairs = comparison.a, comparison.b, comparison.pairs
    known = {*range(len(a.network.inputs)), *(site for pair in pairs for site in (pair.a, pair.b))}
    our_roots, their_roots = [Root(a, pair.a) for pair in pairs], [Root(b, pair.b) for pair in pairs]
    groups = [Groups(pair) for pair in pairs]
    bounds = {k: value for k, pair in enumerate(pairs) if (value := allowances.get(pair.a)) is not None}
    ends = [k for k in range(len(comparison.tolerances)) if _follows_pairs(comparison, k)]
    ours = a.program(
        [*(root.value for root in our_roots), *bounds.values(), *(a.network.outputs[k] for k in ends)],
        cut=[pair.a for pair in pairs],
    )
    theirs = b.program(
        [*(root.value for root in their_roots), *(b.network.outputs[k] for k in ends)], cut=[pair.b for pair in pairs]
    )
    rounds = max(_FEWEST_ROUNDS, min(_ROUNDS, _ELEMENTS // sum(pair.a.size for pair in pairs)))
    size = min(ours.chunk, theirs.chunk, rounds)

    def run(begin: int) -> _Seen:
        numbers = range(begin, min(begin + size, rounds))
        drawn = [inputs.take(n % inputs.count, n % inputs.count + 1) for n in numbers]
        stacks = [np.concatenate(parts) for parts in zip(*drawn, strict=True)]
        rngs = [np.random.default_rng([seed, n]) for n in numbers]
        levels = {pair: _levels(pair, root, rngs) for pair, root in zip(pairs, our_roots, strict=True)}
        x = iter(ours.run_stack([*stacks, *(pair.a.values(levels[pair]) for pair in pairs)]))
        y = iter(theirs.run_stack([*for_inputs(b.network, stacks), *(pair.forced(levels[pair]) for pair in pairs)]))
        return _Seen(
            [group.take(next(x)) for group in groups],
            [group.take(pair.like_a(next(y))) for group, pair in zip(groups, pairs, strict=True)],
            [groups[k].take(next(x)) for k in bounds],
            *([np.moveaxis(output, 0, -1) for output in rest] for rest in (x, y)),
        )

    seen = _Seen(*_joined(list(in_order(run, range(0, rounds, size), threads))))
    allowed, probes = dict(zip(bounds, seen.allowances, strict=True)), []
    for k, pair in enumerate(pairs):
        values = seen.our_roots[k], seen.their_roots[k]
        probes.append(probe(pair, groups[k], (our_roots[k], their_roots[k]), values, allowed.get(k)))
        # A flip in an unpaired activation changes the sums too, and so does a wrongly guessed layout.
        if pair.safe_levels is not None or not known.issuperset(pair.a.parents | pair.b.parents):
            probes[-1].other_sums[:] = False
    tolerances = (comparison.tolerances[k] for k in ends)
    mismatches = itertools.starmap(_check, zip(ends, tolerances, seen.our_outputs, seen.their_outputs, strict=True))
    return Findings(probes, next(filter(None, mismatches), None))


def _levels(pair: Pair, root: Root, rngs: Sequence[np.random.Generator]) -> Array:
    """Random levels that both sites have."""
    drawn = [root.random_levels(rng) if pair.safe_levels is None else pair.safe_levels for rng in rngs]
    return np.asarray(np.clip(drawn, -pair.offset, pair.b.steps - pair.offset))


def _joined(chunks: Sequence[_Seen]) -> Iterator[list[Array]]:
    for field in zip(*chunks, strict=True):
        yield [np.concatenate(parts, axis=-1) for parts in zip(*field, strict=True)]


def _follows_pairs(comparison: Comparison, output: int) -> bool:
    """Whether an output is made from paired activations alone, so that random levels test it fairly."""
    paired = {site for pair in comparison.pairs for site in (pair.a, pair.b)}
    return all(
        static_shape(subject.network.outputs[output]) is not None and paired.issuperset(subject.output_parents[output])
        for subject in (comparison.a, comparison.b)
    )


def _check(output: int, tolerance: Tolerance, ours: Array, theirs: Array) -> Mismatch | None:
    ours, theirs = np.moveaxis(ours, -1, 0), np.moveaxis(theirs, -1, 0)
    return Tolerance.of(ours, tolerance.exact, tolerance.atol, tolerance.rtol).check(output, 0, ours, theirs)[1]
