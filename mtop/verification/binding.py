"""Bind two graphs' inputs by position, and fix their free lengths."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.analysis.batch_axis import keeps_samples_apart
from mtop.graph.datatypes import holds, integer_range, label
from mtop.graph.part import Part
from mtop.graph.values import Dims, dims, dtype_of, name_of, show_shape, standard_op, static_shape
from mtop.kernels.base import Array, MtopError, about
from mtop.runtime.files import ArraysLike, files_name, read_arrays
from mtop.runtime.network import Network
from mtop.runtime.samples import Samples, convert

# For generated inputs. A batch of 1 would hide a free length that was taken for 1.
_FREE_BATCH, _FREE_LENGTH = 2, 32
_LARGEST_WHOLE_BATCH = 64
_DISTRIBUTION = ("mean", "scale", "low", "high")
_SCAN_ELEMENTS = 1 << 22


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)


def bind(models: Sequence[ir.Model], names: Sequence[str], inputs: ArraysLike) -> Samples | None:
    """Give the inputs of the original and the other model static shapes: those of the user's data, if any."""
    ours, theirs = (list(model.graph.inputs) for model in models)
    if len(ours) != len(theirs):
        raise MtopError(f"{names[1]}: it has {len(theirs)} inputs, but the original has {len(ours)}")
    for a, b in zip(ours, theirs, strict=True):
        _share_lengths(a, b)
    samples = None if inputs is None else _user_samples(models, names, inputs)
    for k, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        with about(names[0]):
            shape = _invented_shape(a) if samples is None else samples.stacks[k].shape[1:]
        with about(names[1]):
            a.shape, b.shape = ir.Shape(shape), ir.Shape(_same_data(shape, b))
    return samples


def _share_lengths(a: ir.Value, b: ir.Value) -> None:
    ours, theirs = dims(a), dims(b)
    if ours is None:
        a.shape = b.shape
    elif theirs is not None and len(ours) == len(theirs):
        a.shape = ir.Shape([n if m is None else m for m, n in zip(ours, theirs, strict=True)])
    elif theirs and ours and ours[0] is None:
        a.shape = ir.Shape([theirs[0], *ours[1:]])


def _user_samples(models: Sequence[ir.Model], names: Sequence[str], inputs: ArraysLike) -> Samples:
    keys, aliases = ([name_of(value) for value in model.graph.inputs] for model in models)
    values, arrays = models[0].graph.inputs, read_arrays(inputs, keys, aliases=aliases)
    samples = Samples(values, arrays, files_name(inputs) or names[0])
    if any(stack.size == 0 for stack in samples.stacks):
        raise MtopError(f"{samples.source}: the inputs hold no samples")
    if keys and all((dims(value) or (1,))[0] is None for value in values):
        many = samples.stacks[0].shape[1] > _LARGEST_WHOLE_BATCH
        if many or all(map(_rows_are_samples, models, names)):
            samples.split_free_batch()
    return samples


def _rows_are_samples(model: ir.Model, name: str) -> bool:
    network = Network(model.clone(), name)
    return keeps_samples_apart(Part(network.model, network.inputs, network.outputs))


def _invented_shape(value: ir.Value) -> tuple[int, ...]:
    shape = dims(value)
    if shape is None:
        raise MtopError(f"input {value.name!r} has no stated shape, so inputs must be given")
    return tuple((_FREE_LENGTH if k else _FREE_BATCH) if n is None else n for k, n in enumerate(shape))


def _same_data(shape: tuple[int, ...], value: ir.Value) -> tuple[int, ...]:
    """The shape in which another input takes the same data: as it is, flattened, or but for axes of length 1."""
    wanted: Dims | None = dims(value)
    if wanted is None or (
        len(wanted) == len(shape) and all(n in (m, None) for m, n in zip(shape, wanted, strict=True))
    ):
        return shape
    free = math.prod(shape) // max(1, math.prod(n for n in wanted if n is not None))
    fixed = tuple(free if n is None else n for n in wanted)
    batch = int(bool(shape) and fixed[:1] == shape[:1])
    flat = min(len(squeezed(fixed[batch:])), len(squeezed(shape[batch:]))) <= 1
    if squeezed(fixed) == squeezed(shape) or (flat and math.prod(fixed) == math.prod(shape)):
        return fixed
    raise MtopError(
        f"input {value.name!r} has the shape {show_shape(value.shape)}, but the original's has {show_shape(shape)}"
    )


def fix_random_ops(network: Network) -> bool:
    """Give random ops fixed values, by their order and distribution, so that the rest can be compared."""
    nodes = [node for node in network.model.graph if standard_op(node).startswith(("RandomNormal", "RandomUniform"))]
    for k, node in enumerate(nodes):
        y, stated = (
            node.outputs[0],
            [(name, a.value) for name, a in sorted(node.attributes.items()) if name in _DISTRIBUTION],
        )
        if (shape := static_shape(y)) is not None:
            rng = np.random.default_rng([k, *repr((node.op_type.removesuffix("Like"), stated)).encode()])
            y.const_value = ir.Tensor(np.asarray(rng.random(shape), dtype_of(y)), name=y.name)
    return bool(nodes)


def input_labels(original: Network, samples: Samples | None) -> list[str | None]:
    """Each input's integer datatype label, unless the user's data shows it to be false.

    Only the original's count: a transformed graph must not narrow what it is tested on.
    """
    labels = [label(value) if integer_range(label(value)) else None for value in original.inputs]
    for k, stack in enumerate(samples.stacks if samples else ()):
        step = max(1, _SCAN_ELEMENTS // stack[0].size)
        if not all(holds(labels[k], stack[at : at + step]) for at in range(0, len(stack), step)):
            labels[k] = None
    return labels


def for_inputs(network: Network, stacks: Sequence[Array]) -> list[Array]:
    """The original's stacked inputs, in the other graph's shapes and types."""
    results = []
    for value, stack in zip(network.inputs, stacks, strict=True):
        shape: Any = static_shape(value)
        with about(network.name), about(f"input {value.name!r}"):
            results.append(np.asarray(convert(stack, dtype_of(value))).reshape(len(stack), *shape))
    return results
