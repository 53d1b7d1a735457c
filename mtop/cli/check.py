"""The check of `mtop transform`: two graphs run one after the other, and only checksums are kept in between."""

import gc
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.batch_axis import keeps_samples_apart
from mtop.cli.progress import progress_bars
from mtop.graph.load import load
from mtop.graph.part import Part
from mtop.graph.shapes import schema
from mtop.graph.values import dims, is_numeric, name_of, operand, standard_op, static_shape
from mtop.kernels.base import Array, MtopError, about
from mtop.kernels.jit.threads import in_order, thread_count
from mtop.ops.kinds.products import CONVOLUTIONS, summed_axes
from mtop.ops.multithreshold import MULTITHRESHOLD
from mtop.ops.quantizers import BIPOLAR_QUANT, FLOAT_QUANT, QUANT, TRUNC
from mtop.runtime.files import files_name, read_arrays
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from mtop.runtime.samples import Samples
from mtop.transforms.quant_to_thresholds import with_nan_as_lowest_level
from mtop.verification.inputs import generated_samples

_QUANTIZERS = (MULTITHRESHOLD, QUANT, BIPOLAR_QUANT, TRUNC, FLOAT_QUANT)
_MOST_SAMPLES, _LARGEST_WHOLE_BATCH = 100, 64
# Work is counted in elements written. Making up an input costs more than that, and a multiplication less.
_MOST_WORK, _WORK_PER_INPUT, _MULTIPLICATIONS_PER_WORK = 1 << 29, 32, 32

Checksums = dict[str, Array]  # by tensor, in the graph's order; one for each sample


class Difference(NamedTuple):
    tensor: str
    sample: int
    only_nan: bool  # whether all that differs follows from NaN entering a quantizer

    def __str__(self) -> str:
        cause = ", because NaN enters a quantizer, and thresholds count it as the lowest level" * self.only_nan
        return f"tensor {self.tensor!r} differs on sample {self.sample}{cause}"


def activations(model: ir.Model) -> dict[str, bool]:
    """The tensors that nodes compute, and whether each is quantized."""
    return {
        name_of(value): any(op.defines(node) for op in _QUANTIZERS)
        for node in model.graph
        for value in node.outputs
        if value.name and value.const_value is None
    }


class Check:
    """Compares results with one original. Without `inputs` or a `count`, the work decides how many samples it gets."""

    def __init__(self, original: str, inputs: Sequence[str], count: int | None, default_axis: int | None) -> None:
        self._original, self._default_axis = original, default_axis
        self.generated, self.count, self.varied = not inputs, count, False
        gc.collect()
        self._samples: Any = (
            _given_samples(load(original, default_axis), original, inputs)
            if inputs
            else generated_samples(original, count or _MOST_SAMPLES, 0, default_axis)
        )
        if inputs:
            self.count = self._samples.count

    def difference(self, result: Callable[[], ir.Model], computed: Mapping[str, bool]) -> Difference | None:
        """The first tensor that differs. `result` loads the other graph, whose `activations` are `computed`."""
        watched, wanted = self._run_original(computed)
        gc.collect()  # graphs are full of cycles, so nothing else frees their weights
        found = self._checksums(result(), f"{self._original}, transformed", watched)
        if (first := _first_difference(wanted, found)) is None:
            return None
        tolerant = self._run_original(computed, with_nan_as_lowest_level)[1]
        # NaN may hide a real fault further on, which is then the one to name.
        other = _first_difference(tolerant, found)
        return Difference(*(other or first), only_nan=other is None)

    def _run_original(
        self, computed: Mapping[str, bool], edit: Callable[[ir.Model], None] | None = None
    ) -> tuple[list[str], Checksums]:
        gc.collect()
        model = load(self._original, self._default_axis)
        own, outputs = activations(model), [name_of(value) for value in model.graph.outputs]
        shared = [name for name, quantized in own.items() if name in computed and (quantized or computed[name])]
        watched = list(dict.fromkeys([*shared, *outputs]))
        if edit:
            edit(model)
        checksums = self._checksums(model, self._original, watched)
        self.varied = any(np.ptp(checksums[name]) for name in outputs)
        return watched, checksums

    def _checksums(self, model: ir.Model, name: str, watched: list[str]) -> Checksums:
        for value, stack in zip(model.graph.inputs, self._samples.take(0, 1), strict=True):
            value.shape = ir.Shape(stack.shape[1:])
        random = _seed_random_ops(model)
        try:
            network = Network(model, name)
            with about(name):
                network.check_names(watched)
                for value in network.outputs:
                    if value.type is not None and not is_numeric(value):
                        raise MtopError(f"output {value.name!r} is not a tensor of numbers")
            program = Program(network, [name_of(value) for value in network.inputs], watched)
            return self._run(program, in_turn=random)
        except MtopError as error:
            hint = "; the check's inputs were generated, so if the model is right, pass real ones (-i)"
            raise MtopError(f"{error}{hint * self.generated}") from error

    def _run(self, program: Program, in_turn: bool) -> Checksums:
        count = self.count = self.count or max(1, min(_MOST_SAMPLES, _MOST_WORK // _work(program.part)))
        threads = 1 if in_turn else thread_count(None)
        stackable = program.inputs and None not in map(static_shape, program.part.outputs)
        size = min(program.chunk, -(-count // threads)) if stackable and not in_turn else 1

        def run(begin: int) -> Array:
            stacks = program.run_stack(self._samples.take(begin, min(begin + size, count)))
            return np.array([_checksums_of(stack) for stack in stacks], np.uint32)

        chunks = []
        with progress_bars() as advance:
            for chunk in in_order(run, range(0, count, size), threads):
                chunks.append(chunk)
                advance(program.network.name, chunk.shape[1], count)
        return dict(zip(program.outputs, np.concatenate(chunks, axis=1), strict=True))


def _given_samples(model: ir.Model, name: str, files: Sequence[str]) -> Samples:
    network, source = Network(model, name), files_name(files) or name
    samples = Samples(network.inputs, read_arrays(files, [name_of(value) for value in network.inputs]), source)
    if any(stack.size == 0 for stack in samples.stacks):
        raise MtopError(f"{source}: the inputs hold no samples")
    if samples.free_rows > _LARGEST_WHOLE_BATCH or keeps_samples_apart(Part(model, network.inputs, network.outputs)):
        samples.split_free_batch()
    # The samples would keep the graph's weights alive.
    samples.inputs = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in samples.inputs]
    return samples


def _seed_random_ops(model: ir.Model) -> bool:
    """Make them draw the same numbers in both graphs, as long as the samples run in turn."""
    found = False
    for node in model.graph.all_nodes():
        known = schema(node.op_type, model.opset_imports[node.domain], node.domain)
        if known is not None and "seed" in known.attributes:
            seed = zlib.crc32(str(node.name).encode()) >> 8  # which a float holds exactly
            whole = known.attributes["seed"].type == known.AttrType.INT
            node.attributes.add(ir.AttrInt64("seed", seed) if whole else ir.AttrFloat32("seed", float(seed)))
            found = True
    return found


def _work(part: Part) -> int:
    """Of one sample."""

    def elements(value: ir.Value, axes: slice = slice(None)) -> int:
        return math.prod(n or 1 for n in (dims(value) or ())[axes])

    work = 1 + _WORK_PER_INPUT * sum(map(elements, part.inputs))
    for node in ir.traversal.RecursiveGraphIterator(part.nodes):  # type: ignore[arg-type]
        terms = 0
        if standard_op(node) in CONVOLUTIONS:
            terms = elements(operand(node, 1), slice(1, None))
        elif summed_axes(node):
            terms = elements(operand(node, 0), slice(-1, None))
        work += sum(map(elements, node.outputs)) * (1 + terms // _MULTIPLICATIONS_PER_WORK)
    return work


def _checksums_of(stack: Array) -> list[int]:
    """For each sample. Both zeros are one value, and so are all NaNs."""
    if stack.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            stack = stack + stack.dtype.type(0)
        stack[np.isnan(stack)] = np.nan
    form = zlib.crc32(f"{stack.dtype} {stack.shape[1:]}".encode())
    return [zlib.crc32(row.data, form) for row in np.ascontiguousarray(stack).reshape(len(stack), -1)]


def _first_difference(wanted: Checksums, found: Checksums) -> tuple[str, int] | None:
    differing = ((name, np.flatnonzero(checksums != found[name])) for name, checksums in wanted.items())
    return next(((name, int(samples[0])) for name, samples in differing if samples.size), None)
