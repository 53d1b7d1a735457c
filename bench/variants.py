"""The kernel's variants: one list for the tests and the benchmark."""

from typing import NamedTuple


class Layout(NamedTuple):
    name: str
    channels: int
    inner: int
    kind: str  # which targets apply: "first", "last", or "awkward" for twice the nearer of those
    shared: bool = False  # one row for all channels


LAYOUTS = (
    Layout("first, 64 x 56x56", 64, 56 * 56, "first"),
    Layout("first, 48 x 53x53", 48, 53 * 53, "first"),
    Layout("first, 88 x 14x14", 88, 14 * 14, "first"),
    Layout("one shared row", 64, 56 * 56, "first", shared=True),
    Layout("last, 64", 64, 1, "last"),
    Layout("last, 48", 48, 1, "last"),
    Layout("last, 88", 88, 1, "last"),
    Layout("last, 512", 512, 1, "last"),
    Layout("first, 256 x 7x7", 256, 49, "awkward"),
    Layout("first, 256 x 5x5", 256, 25, "awkward"),
    Layout("first, 256 x 3x3", 256, 9, "awkward"),
    Layout("first, 256 x 2x2", 256, 4, "awkward"),
    Layout("last, 3", 3, 1, "awkward"),
)
STEPS = (1, 2, 3, 15, 254, 255)
DTYPES = ("float32", "float64", "float16", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")

# Settings of NUMBA_CPU_NAME and NUMBA_CPU_FEATURES, and the host feature that each needs. Arm runs the portable code.
PROCESSORS = {
    "avx512": ("skylake-avx512", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx2", "avx512vl"),
    "avx2": ("haswell", "+avx2", "avx2"),
    "portable": ("generic", "", None),
}


def environment(processor):
    name, features, _ = PROCESSORS[processor]
    return {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}


def target(layout, steps):
    """The most time that the kernel should take, as a multiple of a copy's."""
    first, last = (1.3, 1.5) if steps <= 3 else (1.3, 2) if steps <= 15 else (3, 4)
    nearer = last if layout.inner == 1 else first
    return 2 * nearer if layout.kind == "awkward" else nearer
