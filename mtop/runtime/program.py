"""Computes chosen tensors of a network from chosen others, for one sample or for a stack of them.

The bits never depend on the thread count or on how samples are grouped: a float sum that may round is done for
one sample at a time, on one thread, with unpacked weights.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from mtop.graph.values import dims, dtype_of, is_numeric, name_of
from mtop.kernels.base import Array, MtopError, about
from mtop.ops.ranges import RESHAPES
from mtop.runtime import batching
from mtop.runtime.engine import Engine
from mtop.runtime.network import Network

# Limits on a chunk of samples: a real batch's largest tensor, a Loop's work, and the inputs and outputs of either.
_BATCH_BYTES, _LOOP_WORK_BYTES, _END_BYTES = 1 << 21, 1 << 25, 1 << 24
_SMALLEST_BATCH = 16
_MOST_CHUNK_SAMPLES = 4096


def _bytes(value: ir.Value) -> int:
    return math.prod(n or 1 for n in dims(value) or ()) * (dtype_of(value).itemsize if is_numeric(value) else 1)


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
    def _batch(self) -> int:
        """How many samples to run as one real batch, or 0 to run them one at a time in a Loop."""
        made = (node.outputs[0] for node in self.part.nodes if node.op_type not in RESHAPES)
        fitting = _BATCH_BYTES // max(map(_bytes, (*self.part.outputs, *made)))
        return fitting if self.separable and not self._inexact and fitting >= _SMALLEST_BATCH else 0

    @functools.cached_property
    def chunk(self) -> int:
        """How many samples to pass to `run_stack` at once."""
        ends = sum(map(_bytes, (*self.part.inputs, *self.part.outputs)))
        work = ends + sum(_bytes(node.outputs[0]) for node in self.part.nodes)
        return max(1, min(self._batch or _LOOP_WORK_BYTES // work, _END_BYTES // ends, _MOST_CHUNK_SAMPLES))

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
                results = self._run_stack(stacks)
                for name, y in zip(self.outputs, results, strict=True):
                    if stacks and len(y) != len(stacks[0]):  # callers would leave rows unwritten
                        raise MtopError(f"{name!r} has {len(y)} results for {len(stacks[0])} samples")
                return results
        except MtopError:
            if self.accelerate:
                return self._as_written.run_stack(stacks)
            raise

    def _run_stack(self, stacks: Sequence[Array]) -> list[Array]:
        count = len(stacks[0]) if stacks else 1
        if count == 1:
            feeds = {name: stack[0, ...] for name, stack in zip(self.inputs, stacks, strict=True)}
            return [np.asarray(y)[None] for y in self.engine(threads=1).run(feeds)]
        if self._batch and all(stack.shape[1] == 1 for stack in stacks):
            feeds = {name: stack[:, 0] for name, stack in zip(self.inputs, stacks, strict=True)}
            return [y[:, None] for y in self.engine("wide", 1).run(feeds)]
        engine = self.engine("loop", 1)
        return engine.run(dict(zip(engine.input_names, (np.array(count, np.int64), *stacks), strict=True)))[:-1]
