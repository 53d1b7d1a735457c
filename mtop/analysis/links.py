"""The links of a chain of elementwise ops, each with a row of constants for each channel."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mtop.graph.values import dtype_of
from mtop.kernels.base import Array, DType
from mtop.ops.kinds import Elementwise, elementwise
from mtop.ops.kinds.broadcast import compressed


@dataclass(frozen=True, eq=False)
class Start:
    """The tensor that a chain starts at is `scale * root + bias`. The arrays have a number for each row."""

    scale: Array
    bias: Array
    low: Array
    high: Array
    dtype: DType
    whole: bool
    exact: bool


class Earlier(NamedTuple):
    """An operand that the chain itself made. `rows` maps a link's rows to that one's, unless they are the same."""

    link: "Link | Start"
    rows: Array | None = None

    def in_rows(self, rows: Array) -> tuple["Link | Start", Array]:
        return self.link, rows if self.rows is None else self.rows[rows]


@dataclass(frozen=True, eq=False)
class Link:
    op: Elementwise
    operands: Sequence[Earlier | Array]  # a constant is one number, or one for each row


class Ordered(NamedTuple):
    """A link in running order. An integer operand is an earlier link, where 0 is the start."""

    op: Elementwise
    operands: list[int | Array]

    @property
    def sources(self) -> list[int]:
        return list(dict.fromkeys(item for item in self.operands if isinstance(item, int)))

    def given(self, results: Sequence[Any], rows: Array) -> list[Any]:
        return [results[item] if isinstance(item, int) else column(item, rows) for item in self.operands]

    def in_all_sources(self, masks: Sequence[Array]) -> Array:
        return functools.reduce(np.logical_and, (masks[k] for k in self.sources))

    def stored(self, y: Any) -> Array:
        dtype = dtype_of(self.op.node.outputs[0])
        return np.asarray(np.asarray(y, dtype) if dtype.kind == "f" else y, np.float64)

    def is_plateau(self, rows: Array, y: Array) -> Array:
        """Which of these results are a constant that the op clips to, whatever was rounded before it."""
        function = self.op.function
        choices = self.operands[1:] if function is elementwise.CHOOSE else self.operands if function.picks else ()
        heights = [*function.plateaus, *(column(item, rows) for item in choices if not isinstance(item, int))]
        found = (y == height for height in heights if self.op.line is None)
        return functools.reduce(np.logical_or, found, np.asarray(False))

    def as_run_at(self, chosen: Array, operands: Sequence[Array], y: Array) -> Array:
        """The results `y`, but at the chosen points with the bits that the graph gives."""
        if not chosen.any():
            return y
        y = np.array(y, np.float64)
        some = [np.broadcast_to(x, y.shape)[chosen, None] if x.ndim else x for x in operands]
        y[chosen] = self.stored(self.op.as_run(some))[:, 0]
        return y


def column(numbers: Array, rows: Array) -> Array:
    return numbers[rows, None] if numbers.ndim else numbers


def _in_rows(numbers: Array, rows: Array) -> Array:
    return compressed(numbers[rows] if numbers.ndim else numbers)


def in_running_order(last: Link | Start, rows: Array) -> tuple[Start, Array, list[Ordered]]:
    """The start, its row for each of these, and the links with their constants in these rows."""
    numbers: dict[tuple[Link | Start, bytes], int] = {}
    links: list[Ordered] = []
    todo = [(last, rows)]

    def key(link: Link | Start, own: Array) -> tuple[Link | Start, bytes]:
        return link, own.tobytes()

    while todo:  # no recursion: chains may be long
        link, own = todo[-1]
        if isinstance(link, Start):
            start, start_rows, numbers[key(*todo.pop())] = link, own, 0
            continue
        earlier = [item.in_rows(own) for item in link.operands if isinstance(item, Earlier)]
        if missing := [item for item in earlier if key(*item) not in numbers]:
            todo += missing
        elif key(*todo.pop()) not in numbers:
            operands = [
                numbers[key(*item.in_rows(own))] if isinstance(item, Earlier) else _in_rows(item, own)
                for item in link.operands
            ]
            links.append(Ordered(link.op, operands))
            numbers[key(link, own)] = len(links)
    return start, start_rows, links
