"""Match a user's arrays to a graph's inputs: names, types, and how many samples they hold."""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mtop.graph.values import Dims, dims, dtype_of, name_of, show_shape
from mtop.kernels.base import Array, DType, MtopError, about
from mtop.kernels.threshold.thresholds import as_numbers

_MOST_MAPPED_BYTES = 1 << 24


def fits(shape: Sequence[int], wanted: Dims | None) -> bool:
    if wanted is None:
        return True
    return len(shape) == len(wanted) and all(n in (None, m) for m, n in zip(shape, wanted, strict=True))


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
        # The batch length that the stacked inputs have, by which outputs are joined again.
        self.batch = next((stack.shape[1:2] for stack in self.stacks if len(stack) == self.count), ())
        for k, (value, stack) in enumerate(zip(inputs, self.stacks, strict=True)):
            if len(stack) == self.count or (len(stack) == 1 and _is_table(value)):
                continue
            if self.batch == (1,) and stack.shape[:2] == (1, self.count) and (dims(value) or (0,))[0] is None:
                self.stacks[k] = stack[0][:, None]  # a free batch axis beside fixed ones
            elif len(stack) > 1 or (stack.shape[1:2] == self.batch and stack.ndim > 2):
                raise MtopError(
                    f"{source}: input {value.name!r} has {len(stack)} samples, but another has {self.count}"
                )

    def split_free_batch(self) -> None:
        """Treat each row of a free first axis as a sample."""
        lengths = {stack.shape[1] for stack in self.stacks}
        if self.count == 1 and len(lengths) == 1 and 0 not in lengths:
            self.stacks = [stack[0][:, None] for stack in self.stacks]
            self.count, self.batch = lengths.pop(), (1,)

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

    def joined_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of an output over all samples, from that of one call: stacked as the inputs were."""
        if self.count == 1:
            return shape
        return (self.count * shape[0], *shape[1:]) if shape and shape[0] in (1, *self.batch) else (self.count, *shape)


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
    hint, tail = "", array.shape[-max(1, len(wanted) - 1) :]
    if len(wanted) > 2 and fits(tail[-1:] + tail[:-1], wanted[1:]):
        hint = "; the data looks channels-last (NHWC), and the model channels-first (NCHW)"
    elif len(wanted) > 2 and fits(tail[1:] + tail[:1], wanted[1:]):
        hint = "; the data looks channels-first (NCHW), and the model channels-last (NHWC)"
    stacked = ", or samples stacked on its first axis" * bool(batch)
    raise MtopError(f"expected the shape {show_shape(value.shape)}{stacked}, not {show_shape(array.shape)}{hint}")
