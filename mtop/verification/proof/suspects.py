"""Which differences may be half of a correct rewrite, whose other half lies in the layers behind them.

Behind a fault on its own, the graphs match again. Where they do not, only samples can tell a fault from a rewrite.
"""

import dataclasses

from mtop.analysis.terms import Cut, Layer, Maximum, Moved, OfRows, Opaque, is_cut, upstream
from mtop.verification.proof.findings import Findings, roots_of
from mtop.verification.proof.fingerprints import Fingerprints
from mtop.verification.proof.matching import ROUNDED_CONSTANTS, Status, is_elementwise
from mtop.verification.subject import cuts_before, read_by


def without_suspects(findings: Findings, plain: Findings) -> Findings | None:
    """The findings with every such difference left open, or None if there is none. `plain` bypasses no layer."""
    misread, suspects = _misread(plain), set[Cut]()
    if findings.departure and any(isinstance(cut, Opaque) for cut in read_by(findings.departure.layer)):
        suspects.add(findings.departure.layer)  # nothing says how far an unknown op's results reach
    elif findings.departure and _departs_for_certain(findings, plain):
        return None
    for found in (found for found in plain.failed if found.status > Status.SAME_ROOT and is_elementwise(found.a)):
        is_behind_one = not suspects.isdisjoint(read_by(found.b))
        has_same_root = found.status == Status.OTHER_FUNCTION
        # Nothing makes up for a layer whose sums differ for certain.
        may_be_undone = (
            has_same_root or is_behind_one or isinstance(found.a, OfRows) or not plain.is_sure_of(*roots_of(found))
        )
        if (may_be_undone and {found.a, found.b} & misread) or (has_same_root and is_behind_one):
            suspects.add(found.b)
    return dataclasses.replace(plain, distrusted=frozenset(suspects)) if suspects or findings is not plain else None


def _misread(findings: Findings) -> set[Cut]:
    """The cuts behind which the graphs do not match again."""
    lost = {cut for found in findings.failed if found.status > Status.SAME_ROOT for cut in (found.a, found.b)}
    # A ranking gives the same for numbers that differ, so its match shows nothing.
    lost.update(cut for cut in findings.compared if isinstance(cut, OfRows) and cut.op.does == "ranking")
    scores = [term for k, output in enumerate(findings.outputs) if output.fails for term in findings.scores(k)]
    return {source for cut in lost | findings.unpaired for source in read_by(cut)}.union(cuts_before(*scores))


def _departs_for_certain(findings: Findings, plain: Findings) -> bool:
    """Whether all else matches, and no activation takes the lone layer's elements one by one or through a pool.

    The other graph could have fused such an activation with that layer.
    """
    assert findings.departure is not None
    lone = findings.departure.layer
    if findings.failed or any(output.fails for output in findings.outputs) or lone in _misread(findings):
        return False
    side = plain.proof.original.side if findings.departure.in_original else plain.proof.side
    own = Fingerprints(side.variables[lone])
    for reader in (cut for cut in side.subject.cuts if isinstance(cut, Layer) and lone in read_by(cut)):
        roots = side.variables.fingerprints(reader)
        only_picks = all(isinstance(term, Moved | Maximum | Cut) for term in upstream([reader.root], is_cut))
        if only_picks or next(own.candidates(roots, roots.varies, ROUNDED_CONSTANTS), None):
            return False
    return True
