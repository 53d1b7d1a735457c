"""Bind two graphs' inputs by position, and fix their free lengths."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.batch_axis import keeps_samples_apart
from mtop.graph.datatypes import ANNOTATIONS, holds, integer_range, label
from mtop.graph.part import Part
from mtop.graph.values import Dims, dims, dtype_of, name_of, show_shape, standard_op, static_shape
from mtop.kernels.base import Array, MtopError, about
from mtop.runtime.files import ArraysLike, files_name, read_arrays
from mtop.runtime.network import Network
from mtop.runtime.samples import Samples, convert, fits, squeezed

_LARGEST_WHOLE_BATCH = 64
_DISTRIBUTION = ("mean", "scale", "low", "high")
_SCAN_ELEMENTS = 1 << 22


class Lengths(NamedTuple):
    """What free axes get: the first, any other, and how much longer each is than the one before."""

    batch: int
    other: int
    growth: int = 0

    def shape_for(self, value: ir.Value) -> tuple[int, ...]:
        shape = dims(value)
        if shape is None:
            raise MtopError(f"input {value.name!r} has no stated shape, so inputs must be given")
        invented = (self.other + self.growth * (axis - 1) if axis else self.batch for axis in range(len(shape)))
        return tuple(free if n is None else n for n, free in zip(shape, invented, strict=True))


FIRST_LENGTHS = Lengths(2, 32)  # a batch of 1 would hide a free length that was taken for 1
# The first of these that the original takes: some networks need equal lengths, or multiples of a power of two.
OTHER_LENGTHS = (Lengths(3, 19, 4), Lengths(3, 19), Lengths(3, 48), Lengths(3, 96), Lengths(3, 32))


def shared_dims(ours: Dims | None, theirs: Dims | None) -> Dims | None:
    """The original's lengths, with those that only the other graph fixes."""
    if ours is None or theirs is None:
        return theirs if ours is None else ours
    if len(ours) == len(theirs) and all(None in (m, n) or m == n for m, n in zip(ours, theirs, strict=True)):
        return tuple(n if m is None else m for m, n in zip(ours, theirs, strict=True))
    return (theirs[0], *ours[1:]) if theirs and ours and ours[0] is None else ours


def user_samples(model: ir.Model, name: str, inputs: ArraysLike, aliases: Sequence[str]) -> Samples:
    """`aliases` are the other graph's names for the inputs."""
    values = list(model.graph.inputs)
    arrays = read_arrays(inputs, [name_of(value) for value in values], aliases=aliases)
    is_plain = len(values) == 1 and static_shape(values[0]) is not None
    network = None if is_plain else Network(model.clone(), name)  # the graph says which axes count samples
    samples = Samples(network.inputs if network else values, arrays, files_name(inputs) or name)
    if any(stack.size == 0 for stack in samples.stacks):
        raise MtopError(f"{samples.source}: the inputs hold no samples")
    if network and samples.free_rows:
        whole = Part(network.model, network.inputs, network.outputs)
        if samples.free_rows > _LARGEST_WHOLE_BATCH or keeps_samples_apart(whole):
            samples.split_free_batch()
    return samples


def integer_label(value: ir.Value) -> str | None:
    return label(value) if integer_range(label(value)) else None


def bears_out(samples: Samples, position: int, datatype: str | None) -> bool:
    """Whether the user's data fits an input's label."""
    step = max(1, _SCAN_ELEMENTS // samples.stacks[position][0].size)
    return datatype is None or all(holds(datatype, samples.take(*span)[position]) for span in samples.spans(step))


def belied_labels(model: ir.Model, samples: Samples) -> list[str]:
    """A sentence for each input whose data does not fit its label."""
    labelled = ((value, integer_label(value)) for value in model.graph.inputs)
    return [
        f"input {value.name!r} is labelled {datatype}, but the samples hold other numbers"
        for k, (value, datatype) in enumerate(labelled)
        if not bears_out(samples, k, datatype)
    ]


class Binding(NamedTuple):
    """How the second graph takes the data of one of the original's inputs."""

    shape: tuple[int, ...]
    perm: tuple[int, ...] | None = None  # if it takes another layout

    @classmethod
    def of(cls, ours: ir.Value, theirs: ir.Value) -> "Binding":
        """As it is, flattened, with other axes of length 1, or with the channels on the other side."""
        shape, wanted = static_shape(ours) or (), dims(theirs)
        last = (0, *range(2, len(shape)), 1)
        turns = [last, tuple(np.argsort(last).tolist())] if len(shape) > 2 else []
        layouts = _channels_last(ours), _channels_last(theirs)
        turns = turns[::-1] if layouts[0] or layouts[1] is False else turns
        perms = [*turns, None] if None not in layouts and layouts[0] != layouts[1] else [None, *turns]
        for perm in perms:
            if (found := _same_data(shape if perm is None else tuple(shape[k] for k in perm), wanted)) is not None:
                moves = perm is not None and [k for k in perm if shape[k] > 1] != sorted(
                    k for k in perm if shape[k] > 1
                )
                return cls(found, perm if moves else None)
        stated = show_shape(theirs.shape)
        raise MtopError(f"input {theirs.name!r} has the shape {stated}, but the original's has {show_shape(shape)}")

    def arranged(self, stack: Array) -> Array:
        turned = stack if self.perm is None else stack.transpose(0, *(k + 1 for k in self.perm))
        return turned.reshape(len(stack), *self.shape)


def _channels_last(value: ir.Value) -> bool | None:
    """By FINN's layout annotation, which reads like ['N', 'H', 'W', 'C']."""
    letters = [c for c in value.meta.get(ANNOTATIONS, {}).get("tensor_layout", "") if c.isalpha()]
    return letters[-1] == "C" if len(letters) == len(dims(value) or ()) > 3 and "C" in letters else None


def _same_data(shape: tuple[int, ...], wanted: Dims | None) -> tuple[int, ...] | None:
    if wanted is None or fits(shape, wanted):
        return shape
    free = math.prod(shape) // max(1, math.prod(n for n in wanted if n is not None))
    fixed = tuple(free if n is None else n for n in wanted)
    batch = int(bool(shape) and fixed[:1] == shape[:1])
    flat = min(len(squeezed(fixed[batch:])), len(squeezed(shape[batch:]))) <= 1
    return fixed if squeezed(fixed) == squeezed(shape) or (flat and math.prod(fixed) == math.prod(shape)) else None


def for_inputs(network: Network, bindings: Sequence[Binding], stacks: Sequence[Array]) -> list[Array]:
    """The original's stacked inputs, in the other graph's shapes and types."""
    results = []
    for value, binding, stack in zip(network.inputs, bindings, stacks, strict=True):
        with about(network.name), about(f"input {value.name!r}"):
            results.append(np.ascontiguousarray(binding.arranged(np.asarray(convert(stack, dtype_of(value))))))
    return results


def fix_random_ops(network: Network) -> bool:
    """Give random ops fixed values, by their order and distribution, so that the rest can be compared."""
    nodes = [node for node in network.model.graph if standard_op(node).startswith(("RandomNormal", "RandomUniform"))]
    for k, node in enumerate(nodes):
        y, stated = node.outputs[0], [(n, a.value) for n, a in sorted(node.attributes.items()) if n in _DISTRIBUTION]
        if (shape := static_shape(y)) is not None:
            rng = np.random.default_rng([k, *repr((node.op_type.removesuffix("Like"), stated)).encode()])
            y.const_value = ir.Tensor(np.asarray(rng.random(shape), dtype_of(y)), name=y.name)
    return bool(nodes)
