"""Match a user's arrays to a graph's inputs: names, types, and how many samples they hold."""

import itertools
import math
import mmap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.analysis import batch_axis
from mtop.graph.values import Dims, dims, dtype_of, name_of, show_shape
from mtop.kernels.base import Array, DType, MtopError, about
from mtop.kernels.threshold.thresholds import as_numbers

_MOST_MAPPED_BYTES = 1 << 24


def fits(shape: Sequence[int], wanted: Dims | None) -> bool:
    if wanted is None:
        return True
    return len(shape) == len(wanted) and all(n in (None, m) for m, n in zip(shape, wanted, strict=True))


def squeezed(shape: Sequence[int | None]) -> Dims:
    return tuple(n for n in shape if n != 1)


def convert(array: Array, dtype: DType) -> Array:
    """The same numbers in another dtype. Only a float may be rounded, and only to a finite float."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if np.can_cast(array.dtype, dtype) and (array.dtype.kind == "f" or array.dtype.itemsize < 8):
            return result
        if array.dtype.kind == dtype.kind == "f":
            lost = np.isinf(result) & np.isfinite(array)
        else:
            lost = (result.astype(array.dtype) != array) | (result != array)
    if lost.any():
        raise MtopError(f"its type, {dtype}, cannot hold the value {array[lost].flat[0]}")
    return result


def by_name(inputs: Sequence[ir.Value], feeds: Mapping[str, Any]) -> list[Any]:
    """The feeds in the order of the inputs. An unknown or missing name is an error."""
    if not isinstance(feeds, Mapping):
        raise MtopError(f"feeds must be a dict of arrays by input name, not {type(feeds).__name__}")
    names = [name_of(value) for value in inputs]
    listed = f"the inputs are {', '.join(map(repr, names))}" if names else "the model has no inputs"
    for name in feeds:
        if name not in names:
            raise MtopError(f"no input is called {name!r}; {listed}")
    for name in names:
        if name not in feeds:
            raise MtopError(f"no value was given for the input {name!r}")
    return [feeds[name] for name in names]


class Samples:
    """Arrays seen as (samples, *one call's shape). They may be memory maps, and are converted a chunk at a time."""

    def __init__(self, inputs: Sequence[ir.Value], arrays: Sequence[Any], source: str) -> None:
        self.inputs, self.source, self.stacks = list(inputs), source, []
        for value, array in zip(inputs, arrays, strict=True):
            with about(self.source), about(f"input {value.name!r}"):
                self.stacks.append(_as_stack(as_numbers(array, "the value"), value))
        self._maps = [array.base for array in arrays if isinstance(array, np.memmap) and array.mode == "r"]
        self._mapped_bytes = 0
        self.count = max((len(stack) for stack in self.stacks), default=1)
        stacked = [k for k, stack in enumerate(self.stacks) if len(stack) == self.count]
        # The input whose first axis is the batch axis: a vector only if there is nothing else.
        self._leader = min(stacked, key=lambda k: self.stacks[k].ndim < 3, default=0)
        for k, stack in enumerate(self.stacks):
            if len(stack) != self.count and (len(stack) > 1 or self._has_batch_axis(k)):
                self.stacks[k] = self._split_like_leader(k)

    @property
    def batch(self) -> tuple[int, ...]:
        """The length of the batch axis in one call, if there is one."""
        return self.stacks[self._leader].shape[1:2] if self.stacks else ()

    def _has_batch_axis(self, k: int) -> bool:
        """Whether an input's first axis is the leader's. The graph decides, never the lengths of the arrays."""
        value, leader = self.inputs[k], self.inputs[self._leader]
        shape = dims(value)
        if k == self._leader or not shape or _is_table(value):
            return k == self._leader
        if shape[0] is not None and (len(shape) == 1 or shape[:1] != (dims(leader) or ())[:1]):
            return False
        met = batch_axis.meet(batch_axis.follow([leader]), batch_axis.follow([value]))
        return len(shape) > 1 if met is None else met

    def _split_like_leader(self, k: int) -> Array:
        """Share out a free batch axis that stands beside a fixed one."""
        stack, found = self.stacks[k], len(self.stacks[k])
        if found == 1 and self.batch and _has_free_first_axis(self.inputs[k]):
            if stack.shape[1] == self.count * self.batch[0]:
                return stack.reshape(self.count, *self.batch, *stack.shape[2:])
            found = stack.shape[1] if self.batch == (1,) else found
        name = self.inputs[k].name
        raise MtopError(f"{self.source}: input {name!r} has {found} samples, but another has {self.count}")

    @property
    def free_rows(self) -> int:
        """How many samples `split_free_batch` makes: 0 unless one free batch axis runs through all the inputs."""
        if self.count > 1 or not all(map(_has_free_first_axis, self.inputs)):
            return 0
        lengths = {stack.shape[1] for stack in self.stacks}
        return lengths.pop() if len(lengths) == 1 and all(map(self._has_batch_axis, range(len(self.inputs)))) else 0

    def split_free_batch(self) -> None:
        """Treat each row of a free batch axis as a sample."""
        if rows := self.free_rows:
            self.stacks, self.count = [stack[0][:, None] for stack in self.stacks], rows

    def take(self, begin: int, end: int) -> list[Array]:
        chunks = []
        for value, stack in zip(self.inputs, self.stacks, strict=True):
            with about(self.source), about(f"input {value.name!r}"):
                part = stack[begin:end] if len(stack) > 1 else np.repeat(stack, min(end, self.count) - begin, axis=0)
                chunks.append(np.require(convert(part, dtype_of(value)), requirements=["C", "A", "E"]))
        self._mapped_bytes += sum(chunk.nbytes for chunk in chunks)
        if self._mapped_bytes > _MOST_MAPPED_BYTES:  # pages that were read count as the process's memory
            self._mapped_bytes = 0
            for file in self._maps:
                if isinstance(file, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
                    file.madvise(mmap.MADV_DONTNEED)
        return chunks

    def spans(self, size: int) -> Iterator[tuple[int, int]]:
        return ((begin, min(begin + size, self.count)) for begin in range(0, self.count, size))

    def tensor(self, name: str) -> ir.Value | None:
        """A tensor of the graph that these are the inputs of."""
        if not self.inputs or (graph := self.inputs[0].graph) is None:
            return None
        computed = (value for node in graph for value in node.outputs)
        values = itertools.chain(graph.outputs, self.inputs, computed, graph.initializers.values())
        return next((value for value in values if value.name == name), None)

    def starts_with_batch(self, shape: tuple[int, ...], name: str = "") -> bool:
        """Whether a tensor's first axis is the batch axis, or always has length 1. `shape` is that of one call."""
        if not shape or shape[0] not in (1, *self.batch):
            return False
        value = self.tensor(name) if name else None
        if value is None:
            return True
        fixed = (dims(value) or (None,))[0]
        if fixed is not None and (fixed == 1 or _has_free_first_axis(self.inputs[self._leader])):
            return fixed == 1
        batched = [given for k, given in enumerate(self.inputs) if self._has_batch_axis(k)]
        return batch_axis.may_lead(batch_axis.follow(batched), value)

    def joined_shape(self, shape: tuple[int, ...], name: str = "") -> tuple[int, ...]:
        """The shape of a tensor over all samples, from that of one call."""
        if self.count == 1:
            return shape
        return (self.count * shape[0], *shape[1:]) if self.starts_with_batch(shape, name) else (self.count, *shape)


def _has_free_first_axis(value: ir.Value) -> bool:
    return (dims(value) or (1,))[0] is None


def _is_table(value: ir.Value) -> bool:
    """Whether an input holds thresholds, whose first axis is no batch axis even if it has length 1."""
    return any(index == 1 and reader.op_type.startswith("MultiThreshold") for reader, index in value.uses())


def _as_stack(array: Array, value: ir.Value) -> Array:
    wanted = dims(value)
    if wanted is None or fits(array.shape, wanted):
        return array[None]
    batch = wanted[0] if wanted else None
    if array.ndim and len(array) == 0:
        raise MtopError(f"the array, of shape {array.shape}, holds no samples")
    if batch and array.ndim and fits(array.shape[1:], wanted[1:]) and len(array) % batch == 0:
        return array.reshape(len(array) // batch, batch, *array.shape[1:])
    if array.ndim and fits(array.shape[1:], wanted):
        return array
    if wanted and batch in (1, None) and fits(array.shape, wanted[1:]):
        return array[None, None]
    if shape := _with_unit_axes_of(wanted, array.shape) or _unflattened(wanted, array.shape):
        return _as_stack(array.reshape(shape), value)
    hint, tail = "", array.shape[-max(1, len(wanted) - 1) :]
    if len(wanted) > 2 and fits(tail[-1:] + tail[:-1], wanted[1:]):
        hint = "; the data looks channels-last (NHWC), and the model channels-first (NCHW)"
    elif len(wanted) > 2 and fits(tail[1:] + tail[:1], wanted[1:]):
        hint = "; the data looks channels-first (NCHW), and the model channels-last (NHWC)"
    elif array.ndim == 2 and None not in wanted[1:]:
        hint = f"; a flat row must hold {math.prod(n for n in wanted[1:] if n is not None)} numbers"
    stacked = ", or samples stacked on its first axis" * bool(batch)
    raise MtopError(f"expected the shape {show_shape(value.shape)}{stacked}, not {show_shape(array.shape)}{hint}")


def _unflattened(wanted: Dims, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The shape that flat rows stand for, if each holds one sample or one whole call."""
    if not wanted or None in wanted[1:] or len(shape) not in (1, 2):
        return None
    count, width = (1, *shape)[-2:]
    batch, row = wanted[0] or 1, tuple(n for n in wanted[1:] if n is not None)
    if width == math.prod(row) and count % batch == 0:
        return (count, *row)
    return (count, batch, *row) if width == batch * math.prod(row) else None


def _with_unit_axes_of(wanted: Dims, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """A shape for the same data that fits, if only axes of length 1 stand in the way.

    Only the first axis counts samples, and it always does in an array of full rank: three grey images are not one
    colour image. A free length may itself be 1, which would leave the match in doubt.
    """
    if None in wanted[1:]:
        return None
    shape = shape or (1,)
    batch, row = wanted[0] if wanted else 1, tuple(n for n in wanted[1:] if n is not None)
    if squeezed(shape[1:]) == squeezed(row) and shape[0] % (batch or 1) == 0:
        return (shape[0], *row)
    if batch and squeezed(shape[1:]) == squeezed(wanted):
        return (shape[0], batch, *row)
    if batch in (1, None) and len(shape) < len(wanted) and squeezed(shape) == squeezed(row):
        return (1, *row)
    return None
