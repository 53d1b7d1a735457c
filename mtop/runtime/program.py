"""Computes chosen tensors of a network from chosen others, for one sample or for a stack of them.

The bits never depend on the thread count or on how samples are grouped: a float sum that may round is done for
one sample at a time, on one thread, with unpacked weights.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from mtop.graph.values import dims, name_of, static_shape
from mtop.kernels.base import Array, MtopError, about
from mtop.runtime import batching
from mtop.runtime.engine import Engine
from mtop.runtime.network import Network

_CHUNK_ELEMENTS = 1 << 18  # in the largest tensor of a chunk of samples, so that it stays in cache
_MOST_CHUNK_SAMPLES = 2048


class Program:
    def __init__(
        self,
        network: Network,
        inputs: Sequence[str],
        outputs: Sequence[str],
        threads: int = 1,
        accelerate: bool = False,
    ) -> None:
        self.network, self.inputs, self.outputs, self.accelerate = (
            network,
            list(inputs),
            list(outputs),
            accelerate,
        )
        with network.lock, about(network.name):
            self.part = network.part(inputs, outputs, accelerate)
            self._inexact = [n for n in self.part.nodes if name_of(n.outputs[0]) in network.inexact_sums]
        branches = any(node.op_type in ("If", "Loop", "Scan") for node in self.part.nodes)
        self._threads = 1 if self._inexact or (branches and network.inexact_sums) else threads
        self._packs = not (branches and network.inexact_sums)
        self._engines: dict[tuple[str, int], Engine] = {}

    @functools.cached_property
    def separable(self) -> bool:
        return batching.keeps_samples_apart(self.part)

    @functools.cached_property
    def takes_batches(self) -> bool:
        """Whether the graph has a free batch axis. Its sums are then done a whole chunk at a time."""
        return self.separable and all(static_shape(value) is None for value in self.part.inputs)

    @functools.cached_property
    def chunk(self) -> int:
        """How many samples to pass to `run_stack` at once."""
        tensors = [*self.part.inputs, *self.part.outputs, *(node.outputs[0] for node in self.part.nodes)]
        largest = max(math.prod(n or 1 for n in dims(value) or ()) for value in tensors)
        return max(1, min(_MOST_CHUNK_SAMPLES, _CHUNK_ELEMENTS // largest))

    def _proto(self, mode: str) -> onnx.ModelProto:
        proto = self.part.proto(
            {v for node in self._inexact for v in node.inputs[1:] if v is not None and node.op_type != "Conv"}
        )
        if mode == "wide":
            batching.widen(self.part, proto)
        elif mode == "loop":
            batching.loop(proto)
        return proto

    def engine(self, mode: str = "plain", threads: int | None = None) -> Engine:
        key = mode, threads or self._threads
        if key not in self._engines:
            with self.network.lock, about(self.network.name):
                if key not in self._engines:
                    self._engines[key] = Engine(self._proto(mode), key[1], self._packs)
        return self._engines[key]

    @functools.cached_property
    def _plain(self) -> Engine:
        return self.engine()

    @functools.cached_property
    def _as_written(self) -> "Program":
        """For what 8-bit codes cannot carry, which is NaN, and for errors in terms of the user's own nodes."""
        return Program(self.network, self.inputs, self.outputs)

    def load(self) -> None:
        """Build the engine for `run` now, so that a bad model fails early."""
        try:
            self.engine()
        except MtopError:
            if self.accelerate:
                self._as_written.load()
            raise

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        """One call of the graph, on arrays of the inputs' own types and shapes."""
        try:
            return self._plain.run(feeds)
        except MtopError:
            if self.accelerate:
                return self._as_written.run(feeds)
            with about(self.network.name):
                raise

    def run_stack(self, stacks: Sequence[Array]) -> list[Array]:
        """The inputs, and so the outputs, have one more axis in front. Runs on the calling thread."""
        try:
            with about(self.network.name):
                return self._run_stack(stacks)
        except MtopError:
            if self.accelerate:
                return self._as_written.run_stack(stacks)
            raise

    def _run_stack(self, stacks: Sequence[Array]) -> list[Array]:
        count = len(stacks[0]) if stacks else 1
        if count == 1:
            feeds = {name: stack[0, ...] for name, stack in zip(self.inputs, stacks, strict=True)}
            return [np.asarray(y)[None] for y in self.engine(threads=1).run(feeds)]
        if (self.takes_batches or (self.separable and not self._inexact)) and all(
            stack.shape[1] == 1 for stack in stacks
        ):
            feeds = {name: stack[:, 0] for name, stack in zip(self.inputs, stacks, strict=True)}
            return [y[:, None] for y in self.engine("wide", 1).run(feeds)]
        engine = self.engine("loop", 1)
        return engine.run(dict(zip(engine.input_names, (np.array(count, np.int64), *stacks), strict=True)))
