"""Computes chosen tensors of a network from chosen others, for one sample or for a stack of them.

The bits never depend on the thread count or on how samples are grouped: a float sum that may round is done for
one sample at a time, on one thread, with unpacked weights.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from mtop.analysis.batch_axis import keeps_samples_apart
from mtop.graph.values import is_loop, name_of, subgraphs
from mtop.kernels.base import Array, MtopError, about
from mtop.kernels.process import cached
from mtop.ops.definition import NATIVE_DOMAIN
from mtop.ops.fused import LAYER, THREADS
from mtop.ops.kinds import only_reshapes
from mtop.ops.kinds.products import CONVOLUTIONS
from mtop.runtime import batching
from mtop.runtime.engine import Engine
from mtop.runtime.network import Network, is_sum
from mtop.runtime.sizes import least_bytes, refuse_huge_tensors

# Limits on a chunk of samples: a real batch's largest tensor, a Loop's work, and the inputs and outputs of either.
_BATCH_BYTES, _LOOP_WORK_BYTES, _END_BYTES = 1 << 21, 1 << 25, 1 << 24
_SMALLEST_BATCH = 16
_MOST_CHUNK_SAMPLES = 4096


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
            refuse_huge_tensors(self.part)
            self._inexact = [n for n in self.part.nodes if is_sum(n) and name_of(n.outputs[0]) in network.inexact_sums]
        branches = any(subgraphs(node) for node in self.part.nodes)
        self._loops = branches and any(map(is_loop, self.part.model.graph.all_nodes()))
        self._threads = 1 if self._inexact or (branches and network.inexact_sums) else threads
        self._packs = not (branches and network.inexact_sums)
        self._engines: dict[tuple[str, int], Engine] = {}

    @cached
    def separable(self) -> bool:
        return keeps_samples_apart(self.part)

    @cached
    def _batch(self) -> int:
        """How many samples to run as one real batch, or 0 to run them one at a time in a Loop."""
        made = (node.outputs[0] for node in self.part.nodes if not only_reshapes(node))
        fitting = _BATCH_BYTES // max(map(least_bytes, (*self.part.outputs, *made)))
        return fitting if self.separable and not self._inexact and fitting >= _SMALLEST_BATCH else 0

    @cached
    def chunk(self) -> int:
        """How many samples to pass to `run_stack` at once."""
        ends = sum(map(least_bytes, (*self.part.inputs, *self.part.outputs)))
        work = ends + sum(least_bytes(node.outputs[0]) for node in self.part.nodes)
        return max(1, min(self._batch or _LOOP_WORK_BYTES // work, _END_BYTES // ends, _MOST_CHUNK_SAMPLES))

    def _new_engine(self, mode: str, threads: int) -> Engine:
        packers = (node for node in self._inexact if node.op_type != CONVOLUTIONS[0])
        unpacked = {value for node in packers for value in node.inputs[1:] if value is not None}
        weights = self.part.weights()
        if mode == "loop":  # a native op prepares its table once only if that lies in its own graph
            tables = {v for node in self.part.nodes if node.domain == NATIVE_DOMAIN for v in node.inputs[1:]}
            weights = {value: data for value, data in weights.items() if value not in tables}
        proto = self.part.proto(unpacked, hollow=weights)
        for node, stated in zip(self.part.nodes, proto.graph.node, strict=False):
            if self.accelerate and LAYER.defines(node):
                stated.attribute.append(onnx.helper.make_attribute(THREADS, threads))
        if mode == "wide":
            batching.widen(self.part, proto)
        elif mode == "loop":
            batching.loop(proto)
        named = {name_of(value): data for value, data in weights.items()}
        # Verifying a large model keeps several of its programs open.
        return Engine(proto, threads, self._packs, named, self._loops, keeps_memory=self.accelerate or not weights)

    def engine(self, mode: str = "plain", threads: int | None = None) -> Engine:
        key = mode, threads or self._threads
        if key not in self._engines:
            with self.network.lock, about(self.network.name):
                if key not in self._engines:
                    self._engines[key] = self._new_engine(*key)
        return self._engines[key]

    @cached
    def _plain(self) -> Engine:
        return self.engine()

    @cached
    def _as_written(self) -> "Program":
        """For what codes cannot carry, which is NaN, and for errors in terms of the user's own nodes."""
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
