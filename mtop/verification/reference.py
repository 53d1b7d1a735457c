"""The graph that others are compared with, at fixed input shapes. It is analysed and run once for all of them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from mtop.analysis.layers import Form
from mtop.analysis.scaled import Scaled
from mtop.analysis.terms import Cut
from mtop.kernels.base import Array, MtopError, about
from mtop.kernels.process import cached
from mtop.runtime.network import Network
from mtop.runtime.samples import Samples
from mtop.verification.binding import fix_random_ops
from mtop.verification.hardware import DeclaredTypes
from mtop.verification.inputs import Generated, Source, check_can_generate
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
    """Without `given` samples, they are generated to suit the inputs' `labels`."""

    def __init__(
        self, subject: Subject, labels: Sequence[str | None], given: Samples | None, options: Options, is_random: bool
    ) -> None:
        self.subject, self.assumed, self.options, self.has_random_ops = subject, subject.assumed, options, is_random
        self._labels, self._given, self._forms = labels, given, dict[Form, Reference]()
        self.runner, self._runs, self._room = Runner(subject), dict[int, Run](), _KEPT_BYTES * options.keeps_runs
        self._elements = max(1, sum(layer.size for layer in subject.stepped))
        count = options.samples or max(_FEWEST_SAMPLES, min(_SAMPLES, _SAMPLE_ELEMENTS // self._elements))
        with about(subject.name):
            self.generated = None if given else Generated(subject.network, self.assumed, labels, count, options.seed)
        source = given or self.generated
        assert source is not None
        self.source: Source = source
        self.chunk = min(self.runner.chunk, max(1, self.source.count // 4), _MOST_CHUNK_SAMPLES)

    @classmethod
    def of(
        cls,
        model: ir.Model,
        name: str,
        assumed: Sequence[Scaled],
        labels: Sequence[str | None],
        given: Samples | None,
        options: Options,
    ) -> "Reference":
        """Takes over the model."""
        network = Network(model, name)
        is_random = fix_random_ops(network)
        with about(name):  # before the analysis, whose error for a huge input would say less
            for value in () if given else network.inputs:
                check_can_generate(value)
        return cls(Subject(network, assumed), labels, given, options, is_random)

    def in_form(self, form: Form) -> "Reference":
        if form not in self._forms:
            subject, options = (
                Subject(self.subject.network, self.assumed, form),
                replace(self.options, keeps_runs=False),
            )
            self._forms[form] = Reference(subject, self._labels, self._given, options, self.has_random_ops)
        return self._forms[form]

    @cached
    def with_default_samples(self) -> "Reference":
        options = replace(self.options, samples=None, keeps_runs=False)
        return Reference(self.subject, self._labels, None, options, self.has_random_ops)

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
        return Original(self.subject, self.options.seed, Spread())

    def original(self, bypassed: frozenset[Cut], lessons: Sequence[Lesson], spread: Spread) -> Original:
        own = bypassed.intersection(self.subject.cuts)
        return (
            Original(self.subject, self.options.seed, spread, own, lessons)
            if own or lessons or spread != Spread()
            else self._original
        )
