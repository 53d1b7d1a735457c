"""`Session`: onnxruntime's interface, for files as QONNX and FINN write them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.graph.edit import without_collection
from mtop.graph.load import ModelLike, Source, source_name
from mtop.graph.values import dtype_of, name_of, static_shape
from mtop.kernels.base import Array, MtopError, about
from mtop.kernels.jit.threads import in_order, thread_count
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from mtop.runtime.samples import Samples, by_name

_MOST_PROGRAMS, _MOST_SHAPES = 16, 256


class TensorInfo(NamedTuple):
    """An input or output, with the fields of onnxruntime's `NodeArg`."""

    name: str
    shape: list[int | str | None]
    type: str

    @classmethod
    def of(cls, value: ir.Value) -> "TensorInfo":
        shape = [n if isinstance(n, int) else n.value for n in value.shape or ()]
        kind = f"tensor({(value.dtype or ir.DataType.UNDEFINED).name.lower()})"
        return cls(name_of(value), shape, f"seq({kind})" if isinstance(value.type, ir.SequenceType) else kind)


class Session:
    """Runs a model as written. Safe to share between threads, and to pickle.

    Args:
        model: A path, a ModelProto or a ModelWrapper. It is not changed.
        threads: At most this many. By default, every core that the process may use.
        default_axis: The channel axis, 1 or -1, of a rank-3 MultiThreshold that states none.

    Raises:
        MtopError: If the model is broken or has an unsupported op.
    """

    @without_collection()
    def __init__(self, model: ModelLike, *, threads: int | None = None, default_axis: int | None = None) -> None:
        self._threads, self._options = thread_count(threads), (threads, default_axis)
        with about(source_name(model)):
            self._source = Source.of(model)  # kept for pickling
            self.network = Network(self._source.load(default_axis), source_name(model))
        # Each input's dtype, and the shapes that are known to need no further checks.
        self._expected = [(name_of(v), {static_shape(v)}, dtype_of(v)) for v in self.network.inputs]
        self._programs: dict[tuple[str, ...], Program] = {}
        self._main: Program = self._program([name_of(value) for value in self.network.outputs])
        self._main.load()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._source, *self._options)

    def get_inputs(self) -> list[TensorInfo]:
        """The name, shape and type of each input that `run` needs."""
        return [TensorInfo.of(value) for value in self.network.inputs]

    def get_outputs(self) -> list[TensorInfo]:
        """The name, shape and type of each output."""
        return [TensorInfo.of(value) for value in self.network.outputs]

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Array]:
        """Compute the model's outputs, or any of its tensors.

        Args:
            output_names: The tensors to compute, inner ones too. None means the model's outputs.
            feeds: An array for each input, by name. It may hold N samples stacked in place of its batch axis.

        Returns:
            An array for each name, with the samples stacked as in the feeds.

        Raises:
            MtopError: If a name is unknown, an input is missing, or an array does not fit its input's shape or type.
        """
        program = self._program(output_names)
        if type(feeds) is dict and len(feeds) == len(self._expected):
            for name, shapes, dtype in self._expected:
                array = feeds.get(name)
                if type(array) is not np.ndarray or array.shape not in shapes or array.dtype != dtype:
                    break
            else:
                return program.run(feeds)
        with about(self.network.name):
            samples = self.samples(by_name(self.network.inputs, feeds), output_names, None)
            if samples.count == 1:
                arrays = [stack[0, ...] for stack in samples.take(0, 1)]
                for (_, shapes, _), array in zip(self._expected, arrays, strict=True):
                    if len(shapes) < _MOST_SHAPES:
                        shapes.add(array.shape)
                return program.run(dict(zip(program.inputs, arrays, strict=True)))
            results: list[Array] = []
            for begin, stacks in self.stream(samples, output_names):
                results = results or [np.empty((samples.count, *y.shape[1:]), y.dtype) for y in stacks]
                for result, y in zip(results, stacks, strict=True):
                    result[begin : begin + len(y)] = y
            named = zip(program.outputs, results, strict=True)
            return [y.reshape(samples.joined_shape(y.shape[1:], name)) for name, y in named]

    def samples(self, arrays: Sequence[Any], output_names: Sequence[str] | None, source: str | None) -> Samples:
        """Check arrays, one for each input, for `stream`. Errors name their `source`."""
        program = self._program(output_names)
        samples = Samples(self.network.inputs, arrays, source or self.network.name)
        most = 1 if self.network.inexact_sums else program.chunk  # sums that round would depend on the batch
        if samples.free_rows > most and program.separable:
            samples.split_free_batch()
        return samples

    def stream(self, samples: Samples, output_names: Sequence[str] | None = None) -> Iterator[tuple[int, list[Array]]]:
        """Yield each chunk's first sample number and its results, in order and in bounded memory."""
        program = self._program(output_names)
        size = min(program.chunk, -(-samples.count // self._threads))
        for value in program.part.outputs if samples.count > 1 else ():
            if value.type is not None and not isinstance(value.type, ir.TensorType):
                raise MtopError(f"{value.name!r} is not a tensor, so its samples cannot be stacked")
        shapes = None

        def run(span: tuple[int, int]) -> tuple[int, list[Array]]:
            return span[0], program.run_stack(samples.take(*span))

        for begin, stacks in in_order(run, samples.spans(size), self._threads if samples.count > size else 1):
            shapes = shapes or [y.shape[1:] for y in stacks]
            for name, y, shape in zip(program.outputs, stacks, shapes, strict=True):
                if y.shape[1:] != shape:
                    raise MtopError(f"the shape of {name!r} differs between samples; run them one at a time")
            yield begin, stacks

    def _program(self, names: Sequence[str] | None) -> Program:
        if not names:
            return self._main
        program = self._programs.get(tuple(names))
        if program is None:
            with about(self.network.name):
                if isinstance(names, str):
                    raise MtopError(f"output_names must be a list, such as [{names!r}]")
                self.network.check_names(names)
            if len(self._programs) >= _MOST_PROGRAMS:
                self._programs.clear()
            inputs = [name for name, _, _ in self._expected]
            program = self._programs[tuple(names)] = Program(self.network, inputs, names, self._threads, True)
        return program


def _restore(source: Any, threads: int | None, default_axis: int | None) -> Session:
    return Session(source, threads=threads, default_axis=default_axis)
