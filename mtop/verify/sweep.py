"""Drive the probes: cut both graphs at every pair, and feed all the pieces the same random levels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtop.graph.values import static_shape
from mtop.kernels.base import Array
from mtop.kernels.threads import in_order
from mtop.verify.binding import for_inputs
from mtop.verify.compare import Comparison
from mtop.verify.inputs import Source
from mtop.verify.outputs import Mismatch, Tolerance, sizes
from mtop.verify.probe import Groups, Probe, Root, probe
from mtop.verify.sites import Site, Subject

_ROUNDS = 32
_FEWEST_ROUNDS = 12
_ELEMENTS = 1 << 25  # over all sites and rounds, past which large models get fewer rounds


class Findings(NamedTuple):
    probes: list[Probe]
    mismatch: Mismatch | None  # of an output, under random levels


def sweep(comparison: Comparison, inputs: Source, seed: int, threads: int) -> Findings:
    a, b, pairs = comparison.a, comparison.b, comparison.pairs
    roots = [(Root(a, pair.a), Root(b, pair.b)) for pair in pairs]
    groups = [Groups(pair) for pair in pairs]
    bounded = {k: value for k, pair in enumerate(pairs) if (value := comparison.allowances.of[pair.a]) is not None}
    ends = [k for k in range(len(comparison.tolerances)) if _follows_pairs(comparison, k)]
    wanted = [*(root.value for root, _ in roots), *(a.network.outputs[k] for k in ends), *bounded.values()]
    ours = a.program(wanted, [pair.a for pair in pairs])
    theirs = b.program(
        [*(root.value for _, root in roots), *(b.network.outputs[k] for k in ends)], [p.b for p in pairs]
    )
    rounds = max(_FEWEST_ROUNDS, min(_ROUNDS, _ELEMENTS // sum(pair.a.size for pair in pairs)))
    size = min(ours.chunk, theirs.chunk, rounds)

    def run(begin: int) -> list[Array]:
        numbers = range(begin, min(begin + size, rounds))
        drawn = [inputs.take(n % inputs.count, n % inputs.count + 1) for n in numbers]
        stacks = [np.concatenate(parts) for parts in zip(*drawn, strict=True)]
        rngs = [np.random.default_rng([seed, n]) for n in numbers]
        levels = [np.stack([root.random_levels(rng) for rng in rngs]) for root, _ in roots]
        x = ours.run_stack([*stacks, *(pair.a.values(n) for pair, n in zip(pairs, levels, strict=True))])
        y = theirs.run_stack(
            [*for_inputs(b.network, stacks), *(p.forced(n) for p, n in zip(pairs, levels, strict=True))]
        )
        first_bound = len(pairs) + len(ends)
        return [
            *(group.take(root) for group, root in zip(groups, x, strict=False)),
            *(group.take(pair.like_a(root)) for group, pair, root in zip(groups, pairs, y, strict=False)),
            *(
                groups[k].take(np.broadcast_to(bound, x[k].shape))
                for k, bound in zip(bounded, x[first_bound:], strict=True)
            ),
            *(end[None] for both in zip(x[len(pairs) : first_bound], y[len(pairs) :], strict=True) for end in both),
        ]

    columns = [
        np.concatenate(parts, axis=1) for parts in zip(*in_order(run, range(0, rounds, size), threads), strict=True)
    ]
    seen_a, seen_b, rest = (
        columns[: len(pairs)],
        columns[len(pairs) : 2 * len(pairs)],
        iter(columns[2 * len(pairs) :]),
    )
    allowed = dict(zip(bounded, rest, strict=False))
    probes = [probe(pair, groups[k], roots[k], (seen_a[k], seen_b[k]), allowed.get(k)) for k, pair in enumerate(pairs)]
    paired = {site for pair in pairs for site in (pair.a, pair.b)}
    for pair, found in zip(pairs, probes, strict=True):
        if not _all_paired([*pair.a.parents, *pair.b.parents], paired):
            found.other_sums[:] = False  # a flip in an unpaired activation changes the sums too
    mismatches = [_check(k, comparison.tolerances[k], next(rest)[0], next(rest)[0]) for k in ends]
    return Findings(probes, next(filter(None, mismatches), None))


def _all_paired(parents: Sequence[Site | int], paired: set[Site]) -> bool:
    return all(isinstance(parent, int) or parent in paired for parent in parents)


def _follows_pairs(comparison: Comparison, output: int) -> bool:
    """Whether an output is made from paired activations alone, so that random levels test it fairly."""
    paired = {site for pair in comparison.pairs for site in (pair.a, pair.b)}

    def follows(subject: Subject) -> bool:
        fixed = static_shape(subject.network.outputs[output]) is not None
        return fixed and paired.issuperset(subject.output_parents[output])

    return follows(comparison.a) and follows(comparison.b)


def _check(output: int, tolerance: Tolerance, ours: Array, theirs: Array) -> Mismatch | None:
    typical = max(tolerance.typical, float(np.median(sizes(ours))))
    return Tolerance(tolerance.exact, typical, tolerance.atol, tolerance.rtol).check(output, 0, ours, theirs)[1]
