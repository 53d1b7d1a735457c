"""What real data reaches in each layer of a network."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mtop.analysis.activations import Activation
from mtop.analysis.summary import Gauge
from mtop.graph.values import name_of
from mtop.kernels.base import Array
from mtop.kernels.jit.threads import in_order, thread_count
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from mtop.runtime.samples import Samples


class Usage(NamedTuple):
    """Of one activation. Dead and saturated channels are None if each channel was seen only once."""

    used: list[int]  # its levels, counted from 0
    channels: int
    at_top: float  # the share of the elements
    dead: list[int] | None  # the channels that stay at one level, other than the top
    saturated: list[int] | None  # those that stay at the top


class Reach(NamedTuple):
    samples: int
    sums: list[tuple[float, float] | None]  # the least and the greatest, for each gauge
    usages: list[Usage]


class _Levels:
    """Gathers an activation's levels, a stack of samples at a time."""

    def __init__(self, activation: Activation) -> None:
        self._activation, self._top = activation, activation.level(activation.highest)
        self._used, self._low, self._high = np.zeros(0), np.asarray(np.inf), np.asarray(-np.inf)
        self._at_top, self._each = np.zeros((), int), 0  # by channel, and of how many elements in each

    def add(self, stack: Array) -> None:
        levels = self._activation.level(stack if stack.ndim > 1 else stack[:, None])
        others = tuple(np.delete(np.arange(levels.ndim), self._activation.axis))
        self._used = np.union1d(self._used, np.unique(levels))
        self._low = np.fmin(self._low, np.fmin.reduce(levels, others, initial=np.inf))
        self._high = np.fmax(self._high, np.fmax.reduce(levels, others, initial=-np.inf))
        self._at_top = self._at_top + ((levels == self._top) & (self._top > 0)).sum(others)
        self._each += levels.size // max(1, len(self._at_top))

    def usage(self) -> Usage:
        used, channels = [int(n) for n in self._used[np.isfinite(self._used)]], len(self._at_top)
        share = float(self._at_top.sum() / max(1, self._each * channels))
        if self._each < 2:
            return Usage(used, channels, share, None, None)
        saturated = self._at_top == self._each
        dead = (self._low == self._high) & ~saturated
        return Usage(used, channels, share, np.flatnonzero(dead).tolist(), np.flatnonzero(saturated).tolist())


def reach(
    network: Network,
    samples: Samples,
    gauges: Sequence[Gauge | None],
    activations: Sequence[Activation],
    progress: Callable[[str, int, int], None],
) -> Reach:
    """Run the samples in bounded memory."""
    input_names = [name_of(value) for value in network.inputs]
    wanted = [item.tensor for item in (*gauges, *activations) if item] or map(name_of, network.outputs)
    program = Program(network, input_names, list(dict.fromkeys(wanted)))
    if samples.free_rows > 1 and program.separable:
        samples.split_free_batch()
    ends, tallies = np.tile([np.inf, -np.inf], (len(gauges), 1)), [_Levels(one) for one in activations]

    def run(span: tuple[int, int]) -> list[Array]:
        return program.run_stack(samples.take(*span))

    for stacks in in_order(run, samples.spans(program.chunk), thread_count(None)):
        found = dict(zip(program.outputs, stacks, strict=True))
        for own, gauge in zip(ends, gauges, strict=True):
            if gauge:
                sums = gauge.sums(found[gauge.tensor])
                own[:] = np.fmin.reduce(sums, None, initial=own[0]), np.fmax.reduce(sums, None, initial=own[1])
        for activation, tally in zip(activations, tallies, strict=True):
            tally.add(found[activation.tensor])
        progress(network.name, len(stacks[0]), samples.count)
    spans = [(low + 0.0, high + 0.0) if low <= high else None for low, high in ends.tolist()]
    return Reach(samples.count, spans, [tally.usage() for tally in tallies])
