"""Between bytes and 32-bit lanes. x86 does this cheaply only within each 16 bytes of a vector, so the order of the
channels is put right in one separate step.
"""

from collections.abc import Sequence

import numpy as np

from mtop.kernels.jit.code import I8, I16, I32, Code, Term, joined, vector
from mtop.kernels.jit.vectors import VECTOR_BYTES

LANES = VECTOR_BYTES // 4
WORDS = vector(I32, LANES)
# The channel in each lane of the four vectors that `interleaved` gives.
INTERLEAVED_ORDER = np.arange(VECTOR_BYTES).reshape(-1, 4, 4).transpose(1, 0, 2).ravel().tolist()


def split(whole: Term) -> list[Term]:
    return [whole.shuffle(range(at, at + LANES)) for at in range(0, whole.count, LANES)]


def _zipped(a: Term, b: Term) -> list[Term]:
    """Elements of a and b in turn: from the lower half of each 16 bytes, and from the upper half."""
    halves = np.arange(a.count).reshape(VECTOR_BYTES // 16, 2, -1).transpose(1, 0, 2)
    return [a.shuffle([k + side for k in half.ravel().tolist() for side in (0, a.count)], b) for half in halves]


def interleaved(taps: Sequence[Term]) -> list[Term]:
    """Four or two vectors of codes as four vectors of words, each with one channel's codes as bytes or as shorts."""
    pairs = (taps[:2], taps[2:]) if len(taps) == 4 else [(tap, tap.like(0)) for tap in taps]
    halves = zip(*(_zipped(*pair) for pair in pairs), strict=True)
    return [words.view(I32) for a, b in halves for words in _zipped(a.view(I16), b.view(I16))]


def in_channel_order(vectors: Sequence[Term]) -> list[Term]:
    return split(joined(vectors).shuffle(np.argsort(INTERLEAVED_ORDER).tolist()))


def narrowed(code: Code, vectors: Sequence[Term], is_interleaved: bool) -> Term:
    """Up to four vectors of words as one of bytes, saturated and in the channels' order."""
    if VECTOR_BYTES == 16:
        return joined(vectors).at_least(0).at_most(255).convert("trunc", I8)

    def packed(name: str, element: object, a: Term, b: Term) -> Term:
        full_name = f"x86.avx512.{name}.512" if VECTOR_BYTES == 64 else f"x86.avx2.{name}"
        return code.llvm(full_name, vector(element, 2 * a.count), a, b)

    shorts = [
        packed("packssdw", I16, vectors[k], vectors[min(k + 1, len(vectors) - 1)]) for k in range(0, len(vectors), 2)
    ]
    fours = packed("packuswb", I8, shorts[0], shorts[-1]).view(I32)
    order = [k // 4 for k in INTERLEAVED_ORDER[: len(vectors) * LANES : 4]]
    return (fours if is_interleaved else fours.shuffle(order)).view(I8)
