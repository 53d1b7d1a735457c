"""The inner products. Each multiplies a 32-bit word of codes by a word of weights, in every lane.

| kind | channels in a word | needs |
| --- | --- | --- |
| bytes | 4 | VNNI, or Arm's dot product |
| pairs | 4 | AVX2, and products small enough to add up in 16 bits for a run of words |
| shorts | 2 | nothing |
| planes | 32, one bit of each | a vector popcount, and weights of -1, 0 and 1 |
"""

from collections.abc import Sequence
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from mtop.kernels.base import Array
from mtop.kernels.jit.cache import has
from mtop.kernels.jit.code import I8, I16, I32, Code, Term, vector
from mtop.kernels.jit.vectors import VECTOR_BYTES
from mtop.kernels.product.lanes import LANES, WORDS
from mtop.kernels.product.layer import totals

PLANE_BYTES = VECTOR_BYTES // 8  # of one bit from each of a vector of codes
_HAS_VNNI = has("avx512vnni" if VECTOR_BYTES == 64 else "avxvnni")
_CODE_SHIFT = 128 * has("dotprod")  # Arm multiplies signed bytes
_SHORTEST_RUN = 4  # widening more often than this loses to shorts
_MOST_PLANES = 3  # a fourth is no faster than bytes


class Inner(NamedTuple):
    kind: str
    planes: int = 1

    @property
    def channels(self) -> int:
        """How many codes a word stands for."""
        return {"shorts": 2, "planes": 32}.get(self.kind, 4)

    @property
    def weight_type(self) -> type:
        return np.int16 if self.kind == "shorts" else np.int8

    @property
    def weight_words(self) -> int:
        return 2 if self.kind == "planes" else 1

    @property
    def cycles(self) -> float:
        """Roughly, for one word in each lane."""
        return {"planes": 0.95 * self.planes, "pairs": 0.6, "shorts": 0.55}.get(self.kind, 0.5)

    def pack(self, weights: Array) -> tuple[Array, Array]:
        """(..., whole words of channels) as (..., words, `weight_words`) int32, and what each sum must start from."""
        if self.kind != "planes":
            packed: Array = np.ascontiguousarray(weights, self.weight_type)
            shifts = _CODE_SHIFT and self.kind == "bytes"
            starts = _CODE_SHIFT * totals(weights) if shifts else np.zeros(weights.shape[:-1], np.int64)
            return packed.view(np.int32)[..., None], starts
        # Flipping a code's bits under a weight of -1 gives `2 ** planes - 1 - code`.
        masks = weights < 0, weights != 0
        words = [np.ascontiguousarray(np.packbits(mask, axis=-1, bitorder="little")).view(np.int32) for mask in masks]
        return np.stack(words, axis=-1), totals(masks[0]) * (1 - (1 << self.planes))

    def add(self, code: Code, total: Term, codes: Term, weights: Sequence[Term]) -> Term:
        """One more word in each lane's total. For pairs, a lane holds two totals of 16 bits."""
        if self.kind == "planes":
            return total + ((codes ^ weights[0]) & weights[1]).intrinsic("ctpop")
        if self.kind == "bytes" and _CODE_SHIFT:
            signed = codes.view(I8) ^ -_CODE_SHIFT
            return code.llvm("aarch64.neon.sdot.v4i32.v16i8", WORDS, total, signed, weights[0].view(I8))
        if self.kind == "bytes":
            operands = (term.view(I8 if llvm.llvm_version_info[0] >= 22 else I32) for term in (codes, weights[0]))
            return code.llvm(f"x86.avx512.vpdpbusd.{8 * VECTOR_BYTES}", WORDS, total, *operands)
        if self.kind == "pairs":
            name = "x86.avx512.pmaddubs.w.512" if VECTOR_BYTES == 64 else "x86.avx2.pmadd.ub.sw"
            pairs = code.llvm(name, vector(I16, 2 * LANES), codes.view(I8), weights[0].view(I8))
            return (total.view(I16) + pairs).view(I32)
        return total + _dot_shorts(code, codes.view(I16), weights[0].view(I16))


def _dot_shorts(code: Code, a: Term, b: Term) -> Term:
    if VECTOR_BYTES > 16:
        return code.llvm("x86.avx512.pmaddw.d.512" if VECTOR_BYTES == 64 else "x86.avx2.pmadd.wd", WORDS, a, b)
    products = a.convert("sext", I32) * b.convert("sext", I32)
    return products.shuffle(range(0, 2 * LANES, 2)) + products.shuffle(range(1, 2 * LANES, 2))


def widened(code: Code, pairs: Term) -> Term:
    """The sum of each lane's two 16-bit totals."""
    return _dot_shorts(code, pairs.view(I16), pairs.view(I16).like(1))


def run_length(top: int, heaviest: int) -> int:
    """How many words of pairs add up within 16 bits."""
    return 32767 // max(1, 2 * top * heaviest)


def usable(top: int, least: int, most: int) -> list[Inner]:
    """The inner products that this processor has for codes up to `top`, and weights from `least` to `most`."""
    found, in_bytes = [Inner("shorts")], top < 256 and least >= -128 and most < 128
    if in_bytes and (_HAS_VNNI or has("dotprod")):
        found.append(Inner("bytes"))
    elif in_bytes and VECTOR_BYTES > 16 and run_length(top, max(most, -least)) >= _SHORTEST_RUN:
        found.append(Inner("pairs"))
    if has("avx512vpopcntdq") and VECTOR_BYTES == 64 and max(most, -least) <= 1 and top < 1 << _MOST_PLANES:
        found.append(Inner("planes", max(1, top.bit_length())))
    return found
