"""From tallies and probes to a verdict and its first difference."""

from collections.abc import Sequence

import numpy as np

from mtop.graph.values import name_of
from mtop.verification import cause
from mtop.verification.align import Pair
from mtop.verification.compare import Comparison, Flip, Flips, OutputTally, Tally
from mtop.verification.outputs import Mismatch
from mtop.verification.probe import Probe
from mtop.verification.report import Difference, Layer, Output, Report
from mtop.verification.sweep import Findings

_MOST_INPUT_TIES = 0.01  # the share of a user's own values that may land on a tie


def conclude(report: Report, comparison: Comparison, tally: Tally, findings: Findings, own_data: bool) -> None:
    """Fill in a report."""
    a, b, pairs, probes = comparison.a, comparison.b, comparison.pairs, findings.probes
    if own_data and not _first_fault(comparison, tally, findings):  # a replayed input is often full of ties
        _count_frequent_input_ties(report, pairs, tally)
    report.layers = [_layer(*parts, tally.samples) for parts in zip(pairs, tally.flips, probes, strict=True)]
    if pairs:
        report.coverage = sum(int(f.reached.sum()) for f in tally.flips) / sum(f.reached.size for f in tally.flips)
    paired = {site for pair in pairs for site in (pair.a, pair.b)}
    for side, subject in (("original", a), ("transformed", b)):
        report.unpaired[side] = [
            *(site.name for site in subject.sites if site not in paired),
            *subject.others,
        ]
    report.outputs = output_rows(a.output_names, b.output_names, tally.outputs)
    report.top1_changed = tally.top1_changed

    if first := _first_fault(comparison, tally, findings):
        report.verdict, report.first = "different", first
        report.differing_samples = tally.samples if first.kind == "outputs" else tally.failing
        return
    for k, (pair, flips, found) in enumerate(zip(pairs, tally.flips, probes, strict=True)):
        if flip := flips.first_rounding or found.tie:
            if report.first is None:
                why = cause.tie(pair, flip) or cause.Cause(
                    "rounding", "the input is within float rounding of a boundary"
                )
                report.first = _at_pair(pairs, k, flip, why, found)
            if pair.a.at_input and not (own_data and flips.rounding):
                report.notes.append(
                    f"{pair.b.name} breaks the input's ties differently; only generated inputs or probes hit them"
                )
    report.differing_samples = tally.flipping
    report.verdict = "rounding" if report.first else plain_verdict(tally.outputs)
    if unread := [pair.b.name for pair, flips in zip(pairs, tally.flips, strict=True) if flips.unread]:
        report.notes.append(
            f"levels differ in {', '.join(unread)}, but only in channels that meet nothing but zero weights"
        )
        report.verdict = "close" if report.verdict == "identical" else report.verdict
    thorough = pairs and not any(report.unpaired.values()) and all(found.probed.all() for found in probes)
    if not thorough and not any(output.varies for output in tally.outputs) and (tally.samples > 1 or not own_data):
        report.verdict = "inconclusive"


def _count_frequent_input_ties(report: Report, pairs: Sequence[Pair], tally: Tally) -> None:
    """Ties that real data keeps landing on are faults."""
    for pair, flips in zip(pairs, tally.flips, strict=True):
        share = flips.rounding / (pair.a.size * tally.samples)
        if pair.a.at_input and share > _MOST_INPUT_TIES:
            report.notes.append(f"{share:.1%} of the given values land on ties of {pair.a.name}, which is over 1%")
            flips.faults, flips.first_fault = flips.rounding, flips.first_rounding
            flips.rounding, tally.failing = 0, tally.flipping


def plain_verdict(outputs: Sequence[OutputTally]) -> str:
    return "close" if any(output.differing for output in outputs) else "identical"


def output_rows(ours: Sequence[str], theirs: Sequence[str | None], tallies: Sequence[OutputTally]) -> list[Output]:
    rows = zip(ours, theirs, tallies, strict=False)
    return [Output(a, b, t.differing, t.largest, t.mismatch is None) for a, b, t in rows]


def _layer(pair: Pair, flips: Flips, found: Probe, samples: int) -> Layer:
    channels, levels = flips.reached.shape
    return Layer(
        pair.a.name,
        pair.b.name,
        channels,
        levels,
        elements=pair.a.size * samples,
        coverage=float(flips.reached.mean()),
        probed=float(found.probed.mean()),
        rounding=flips.rounding,
        faults=flips.faults,
        probe_faults=int(found.wrong.sum() + found.other_sums.sum()),
    )


def _first_fault(comparison: Comparison, tally: Tally, findings: Findings) -> Difference | None:
    a, b, pairs = comparison.a, comparison.b, comparison.pairs
    for k, (pair, flips, found) in enumerate(zip(pairs, tally.flips, findings.probes, strict=True)):
        flip = flips.first_fault or found.fault
        if flip or found.other_sums.any():
            why = cause.at_pair(pair, flip, found, pairs)
            at_tie = flip and why.kind in ("unknown", "inexact") and cause.tie(pair, flip)
            return _at_pair(pairs, k, flip, at_tie or why, found)
    sampled = next(filter(None, (output.mismatch for output in tally.outputs)), None)
    if mismatch := sampled or findings.mismatch:
        k = mismatch.output
        why = cause.at_output(mismatch, a.output_parents[k], pairs)
        first = at_output(a.output_names[k], b.output_names[k], mismatch, why, bool(sampled))
        return first if why.pair is None else _blamed_on(why.pair, pairs, first)
    if len(a.network.outputs) != len(b.network.outputs):
        ours, theirs = len(a.network.outputs), len(b.network.outputs)
        name = name_of((a if ours > theirs else b).network.outputs[min(ours, theirs)])
        text = f"the original has {ours} output{'s' * (ours > 1)}, and the transformed graph {theirs}"
        return Difference(f"output {name}", None, "which has no counterpart", "outputs", text)
    return None


def at_output(ours: str, theirs: str | None, mismatch: Mismatch, why: cause.Cause, sampled: bool = True) -> Difference:
    detail, k = f"sample {mismatch.sample}" if sampled else "under probing", mismatch.element
    if k is not None:
        detail += f", element {k}: {mismatch.ours.flat[k]:.7g} against {mismatch.theirs.flat[k]:.7g}"
    return Difference(f"output {ours}", theirs, detail, why.kind, why.text, sample=mismatch.sample if sampled else None)


def _at_pair(pairs: Sequence[Pair], k: int, flip: Flip | None, why: cause.Cause, found: Probe) -> Difference:
    channel = flip.channel if flip else int(found.groups.channel[found.other_sums.argmax()])
    sample = flip.sample if flip else None
    detail = f"{'probing' if sample is None else f'sample {sample},'} channel {channel}"
    detail += f": level {flip.ours} against {flip.theirs}" if flip else ": the sums differ"
    candidates = found.groups.channel == channel
    group = int(np.argmax(candidates * (1 + found.wrong.any(axis=1))))
    boundaries = {"original": found.ours[group].tolist(), "transformed": found.theirs[group].tolist()}
    first = Difference(pairs[k].a.name, pairs[k].b.name, detail, why.kind, why.text, k, sample, channel, boundaries)
    first.levels = [flip.ours, flip.theirs] if flip else None
    return first if why.pair is None else _blamed_on(why.pair, pairs, first)


def _blamed_on(pair: Pair, pairs: Sequence[Pair], seen: Difference) -> Difference:
    detail = f"seen at {seen.transformed}, {seen.detail}"
    return Difference(
        pair.a.name,
        pair.b.name,
        detail,
        seen.kind,
        seen.cause,
        pairs.index(pair),
        seen.sample,
        None,
        seen.boundaries,
    )
