"""All that the proof and the samples found out about one pair of layers."""

from dataclasses import dataclass

import numpy as np

from mtop.analysis import terms
from mtop.analysis.terms import Input
from mtop.analysis.traces import unmoved
from mtop.kernels.base import Array
from mtop.verification import report
from mtop.verification.noise import noise_of
from mtop.verification.proof.findings import Findings
from mtop.verification.proof.matching import Pairing, Status
from mtop.verification.sampling import Flip, Flips, Tally
from mtop.verification.subject import Levels, flat_rows, has_numbered_levels

_MOST_FLIPS, _FEWEST_FLIPS = (
    0.001,
    10,
)  # the share of a layer's levels that rounding may flip, and a count it always may
_COUNTED_AT_ONCE = 1 << 18


@dataclass
class PairedLayers:
    a: terms.Layer
    b: terms.Layer
    flips: dict[Pairing, Flips]
    findings: Findings
    tally: Tally

    @property
    def elements(self) -> int:
        return sum(len(found.ours) for found in self.flips)

    @property
    def reached(self) -> Array:
        return np.asarray(np.logical_or.reduce([flips.reached for flips in self.flips.values()]))

    @property
    def rounding(self) -> int:
        return sum(flips.rounding for flips in self.flips.values())

    @property
    def first_rounding(self) -> Flip | None:
        found = (flips.first_rounding for flips in self.flips.values() if flips.first_rounding)
        return min(found, key=lambda flip: flip.sample or 0, default=None)

    @property
    def frequent_share(self) -> float:
        """The share of levels that rounding flipped in ordinary samples, or 0 if that is rare."""
        count = sum(flips.ordinary for flips in self.flips.values())
        share = count / max(1, self.elements * self.tally.ordinary)
        return share if share > _MOST_FLIPS and count >= _FEWEST_FLIPS else 0.0

    @staticmethod
    def witness(found: Pairing, index: int) -> Flip:
        """The point at which the proof saw one pair of elements differ."""
        a, b = found.a, found.b
        assert isinstance(a, terms.Layer) and isinstance(b, terms.Layer)
        assert found.comparison is not None and found.group is not None
        own = found.comparison.some(found.group[[index]])
        ours, theirs = (
            a.curve.at(own.groups.rows_a, own.witness[:, :1]),
            b.curve.at(own.groups.rows_b, own.witness[:, 1:]),
        )
        return Flip(None, found, index, ours.item(), found.as_ours(index, theirs.item()), own.witness[0, 0])

    def certain_flip(self) -> Flip | None:
        """One within rounding that some input must give, because both roots are exact."""
        for found in self.flips if self.a.curve.exact and self.b.curve.exact else ():
            if found.comparison is not None and found.comparison.flips.any():
                flipping = (found.comparison.flips > 0)[found.group] & self.findings.live(found)
                if flipping.any():
                    return self.witness(found, int(flipping.argmax()))
        return None

    @property
    def breaks_input_ties(self) -> bool:
        return isinstance(unmoved(self.a.root)[0], Input) and not self.a.curve.whole and self.certain_flip() is not None

    def _near_boundaries(self) -> int:
        """At how many boundaries rounding may set the two apart."""
        compared = [found.comparison for found in self.flips if found.comparison is not None]
        if self.a.curve.exact and self.b.curve.exact:
            return sum(int(found.flips.sum()) for found in compared)
        layer = self.b if self.a.curve.exact else self.a
        rows = np.unique(
            np.concatenate([flat_rows(layer)[found.theirs if layer is self.b else found.ours] for found in self.flips])
        )
        if (stairs := layer.curve.stairs) is None:
            return int(len(rows) * min(Levels.of(layer).steps, 2.0**32))  # float32 has no more numbers
        if not layer.curve.whole:
            return int(stairs.jumps[rows].sum())
        which, edge = np.nonzero(np.isfinite(stairs.edges[rows]))
        count, noise = 0, noise_of(layer.root)
        for begin in range(0, len(which), _COUNTED_AT_ONCE):
            some = rows[which[begin : begin + _COUNTED_AT_ONCE]]
            doubt = layer.curve.doubt(
                some, stairs.edges[some, edge[begin : begin + _COUNTED_AT_ONCE], None] + [-1, 0], noise
            )
            count += int((doubt.low != doubt.high).any(axis=1).sum())
        return max(count, sum(int(found.flips.sum()) for found in compared))

    def row(self) -> report.Layer:
        findings, reached = self.findings, self.reached
        faulty = [found for found in self.flips if findings.is_fault(found)]
        faults = sum(flips.faults for flips in self.flips.values())
        proved = not faults and not any(found in findings.failed for found in self.flips)
        covered = sum(len(found.ours) for found in self.flips if found.status in (Status.PROVED, Status.OTHER_FUNCTION))
        return report.Layer(
            self.a.name,
            self.b.name,
            channels=len(reached),
            levels=int(Levels.of(self.a).steps) + 1 if has_numbered_levels(self.a) else self._most_levels(),
            elements=self.elements * self.tally.samples,
            coverage=float(reached.mean()) if reached.size else 0.0,
            probed=covered / self.elements,
            rounding=self.rounding,
            faults=faults,
            probe_faults=sum(int(one.comparison.faults.sum()) if one.comparison else len(one.ours) for one in faulty),
            proved=proved,
            status="different" if faults or faulty or self.frequent_share else "proved" if proved else "tested",
            near_boundaries=self._near_boundaries(),
        )

    def _most_levels(self) -> int:
        return 0 if self.a.curve.stairs is None else int(self.a.curve.stairs.jumps.max()) + 1


def paired_layers(findings: Findings, tally: Tally) -> list[PairedLayers]:
    """In the second graph's order."""
    pairs: dict[tuple[terms.Cut, terms.Cut], PairedLayers] = {}
    for found, flips in tally.flips.items():
        assert isinstance(found.a, terms.Layer) and isinstance(found.b, terms.Layer)
        pairs.setdefault((found.a, found.b), PairedLayers(found.a, found.b, {}, findings, tally)).flips[found] = flips
    return list(pairs.values())
