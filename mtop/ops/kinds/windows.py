"""The geometry that convolutions, pools and patches share, in any number of dimensions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.graph.values import attribute, dims, operand
from mtop.kernels.base import Array


class Windows(NamedTuple):
    """Windows over the last axes of a tensor. `spreads` sets its elements apart first, for a transposed convolution."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]  # padding; a negative number crops
    after: tuple[int, ...]
    spreads: tuple[int, ...]
    overhangs: bool = False  # whether the last window may pass the padding's end

    @classmethod
    def plain(cls, kernel: Sequence[int]) -> "Windows":
        ones, zeros = (1,) * len(kernel), (0,) * len(kernel)
        return cls(tuple(kernel), ones, ones, zeros, zeros, ones)

    @classmethod
    def as_stated(cls, node: ir.Node, kernel: Sequence[int]) -> "Windows | None":
        """From the attributes that ONNX's convolutions and pools share, with no padding that `auto_pad` adds."""
        size, plain = len(kernel), cls.plain(kernel)
        strides, dilations = (tuple(attribute(node, name) or plain.strides) for name in ("strides", "dilations"))
        mode, pads = attribute(node, "auto_pad") or "NOTSET", attribute(node, "pads") or (0,) * 2 * size
        suits_kernel = (len(strides), len(dilations), len(pads)) == (size, size, 2 * size)
        if not suits_kernel or min(*strides, *dilations, 1) < 1 or (mode != "NOTSET" and any(pads)):
            return None
        overhangs = bool(attribute(node, "ceil_mode"))
        return cls(plain.kernel, strides, dilations, tuple(pads[:size]), tuple(pads[size:]), plain.spreads, overhangs)

    @classmethod
    def of(cls, node: ir.Node, kernel: Sequence[int]) -> "Windows | None":
        """Of a convolution or a pool. None if the padding is not known."""
        stated, mode = cls.as_stated(node, kernel), attribute(node, "auto_pad", "")
        if stated is None or not mode.startswith("SAME"):
            return stated
        lengths = [n for n in (dims(operand(node, 0)) or ())[2:] if n is not None]
        if len(lengths) != len(kernel) or max(stated.dilations) > 1:
            return None
        last_starts = [(n - 1) // stride * stride for n, stride in zip(lengths, stated.strides, strict=True)]
        totals = [start + k - n for start, k, n in zip(last_starts, kernel, lengths, strict=True)]
        if min(totals) < 0:  # releases of onnxruntime differ on whether that crops
            return None
        before = tuple((total + (mode == "SAME_LOWER")) // 2 for total in totals)
        return stated._replace(before=before, after=tuple(total - n for total, n in zip(totals, before, strict=True)))

    @property
    def reaches(self) -> tuple[int, ...]:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @property
    def padded(self) -> bool:
        """Whether a window may cover something that is no element of the tensor."""
        return self.overhangs or max(*self.before, *self.after, 0) > 0 or max(*self.spreads, 1) > 1

    def view(self, x: Array, places: Sequence[int], fill: float) -> Array:
        """x as (*leading axes, *places, *kernel)."""
        size, lead = len(self.kernel), x.ndim - len(self.kernel)
        leading = [slice(None)] * lead
        needed = [(n - 1) * s + reach for n, s, reach in zip(places, self.strides, self.reaches, strict=True)]
        if self.padded or any(self.before):
            canvas, source, target = np.full((*x.shape[:lead], *needed), fill, x.dtype), [*leading], [*leading]
            for length, room, start, spread in zip(x.shape[lead:], needed, self.before, self.spreads, strict=True):
                first = max(0, -(start // spread))
                count = max(0, min(length, (room - 1 - start) // spread + 1) - first)
                source.append(slice(first, first + count))
                target.append(slice(start + first * spread, start + (first + count) * spread, spread))
            canvas[tuple(target)] = x[tuple(source)]
            x = canvas
        whole = np.lib.stride_tricks.sliding_window_view(x, self.reaches, tuple(range(lead, lead + size)))
        steps = [slice(0, n * s, s) for n, s in zip(places, self.strides, strict=True)]
        return np.asarray(whole[(*leading, *steps, *(slice(None, None, d) for d in self.dilations))])
