"""The graph that others are compared with, at fixed input shapes. It is analysed and run once for all of them."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from mtop.analysis.scaled import Scaled
from mtop.analysis.terms import Cut
from mtop.kernels.base import Array, MtopError, about
from mtop.kernels.process import cached
from mtop.runtime.network import Network
from mtop.runtime.samples import Samples
from mtop.verification.binding import fix_random_ops
from mtop.verification.hardware import DeclaredTypes
from mtop.verification.inputs import Generated, Source
from mtop.verification.outputs import Tolerance
from mtop.verification.proof.prover import Lesson, Original
from mtop.verification.proof.variables import Spread
from mtop.verification.runs import Run, Runner
from mtop.verification.subject import Subject

_SAMPLES, _FEWEST_SAMPLES, _SAMPLE_ELEMENTS = 100, 16, 1 << 25  # very large models get fewer samples
_PILOT_SAMPLES, _PILOT_ELEMENTS = 8, 1 << 22
_MOST_CHUNK_SAMPLES, _KEPT_BYTES = 256, 1 << 28

Progress = Callable[[str, int, int], None]  # the model's name, samples just done, and the total


@dataclass(frozen=True)
class Options:
    samples: int | None
    seed: int
    atol: float | None
    rtol: float | None
    strict: bool
    threads: int
    default_axis: int | None
    progress: Progress
    keeps_runs: bool  # whether more than one model will be compared


@contextlib.contextmanager
def on_generated_inputs(generated: bool = True) -> Iterator[None]:
    try:
        yield
    except MtopError as error:
        hint = "; the inputs were generated, so if the model is right, pass real ones (-i)"
        raise MtopError(f"{error}{hint * generated}") from error


class Reference:
    """Takes over a model. Without `given` samples, they are generated."""

    def __init__(
        self,
        model: ir.Model,
        name: str,
        assumed: Sequence[Scaled],
        labels: Sequence[str | None],
        given: Samples | None,
        options: Options,
    ) -> None:
        network = Network(model, name)
        self.has_random_ops, self.assumed, self.options = fix_random_ops(network), assumed, options
        with about(name):
            count = options.samples or _SAMPLES
            self.generated = None if given else Generated(network, assumed, labels, count, options.seed)
        self.subject = Subject(network, assumed)
        self.runner, self._runs, self._room = Runner(self.subject), dict[int, Run](), _KEPT_BYTES * options.keeps_runs
        self._elements = max(1, sum(layer.size for layer in self.subject.stepped))
        if self.generated and not options.samples:
            self.generated.count = max(_FEWEST_SAMPLES, min(_SAMPLES, _SAMPLE_ELEMENTS // self._elements))
        source = given or self.generated
        assert source is not None
        self.source: Source = source
        self.chunk = min(self.runner.chunk, max(1, self.source.count // 4), _MOST_CHUNK_SAMPLES)

    @cached
    def with_pools_in_place(self) -> "Reference":
        other = copy.copy(self)
        for name in ("pilot", "_first_outputs", "_original"):
            vars(other).pop(name, None)
        other.subject = Subject(self.subject.network, self.assumed, canonical=False)
        other.runner, other._runs, other._room = Runner(other.subject), {}, 0
        return other

    @property
    def description(self) -> str:
        return (
            f"generated with seed {self.options.seed}: {self.generated.description}" if self.generated else "as given"
        )

    @cached
    def declared(self) -> DeclaredTypes:
        return DeclaredTypes.of(self.subject.network, self.assumed)

    def is_ordinary(self, numbers: Array) -> Array:
        return self.generated.is_ordinary(numbers) if self.generated else np.ones(len(numbers), bool)

    def run(self, begin: int, inputs: Sequence[Array]) -> Run:
        if (found := self._runs.get(begin)) is None:
            found = self.runner.run(inputs)
            if found.nbytes <= self._room:
                self._runs[begin], self._room = found, self._room - found.nbytes
        return found

    def _first_runs(self) -> Iterator[tuple[list[Array], Run]]:
        count = min(self.source.count, max(2, min(_PILOT_SAMPLES, _PILOT_ELEMENTS // self._elements)))
        step = min(self.runner.chunk, count)
        with on_generated_inputs(self.generated is not None):
            for begin in range(0, count, step):
                inputs = self.source.take(begin, min(begin + step, count))
                yield inputs, self.runner.run(inputs)

    @cached
    def pilot(self) -> list[tuple[list[Array], Run]]:
        """The first few samples, with their inputs."""
        return list(self._first_runs())

    @cached
    def _first_outputs(self) -> list[dict[ir.Value, Array]]:
        """The pilot without its levels, which are large, and which a proof that succeeds never asks for."""
        return [run.tensors for _, run in self._first_runs()]

    def tolerance(self, value: ir.Value, exact: bool) -> Tolerance:
        stacks = [tensors[value] for tensors in self._first_outputs]
        first = np.concatenate([stack for stack in stacks if stack.shape[1:] == stacks[0].shape[1:]])
        return Tolerance.of(first, exact, self.options.atol, self.options.rtol)

    @cached
    def _original(self) -> Original:
        return Original(self.subject, self.options.seed)

    def original(self, bypassed: frozenset[Cut], lessons: Sequence[Lesson], spread: Spread) -> Original:
        own = bypassed.intersection(self.subject.cuts)
        return (
            Original(self.subject, self.options.seed, own, lessons, spread)
            if own or lessons or spread is not Spread.OWN
            else self._original
        )
