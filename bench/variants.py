"""The kernels' variants: one list for the tests and the benchmark."""

from typing import NamedTuple

import numpy as np

from mtop.kernels.product.layer import Layer, Shortcut
from mtop.kernels.product.windows import Window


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
EVEN_STEPS = (255, 4095, 65535)
DTYPES = ("float32", "float64", "float16", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")

# Settings of NUMBA_CPU_NAME and NUMBA_CPU_FEATURES, and the host feature that each needs. Arm runs the portable code.
PROCESSORS = {
    "avx512": ("skylake-avx512", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx2", "avx512vl"),
    "avx2-vnni": ("alderlake", "+avx2,+avxvnni", "avxvnni"),
    "avx2": ("haswell", "+avx2", "avx2"),
    "portable": ("generic", "", None),
}


def quantizer_rows(rng, channels, steps):
    """The thresholds of quantizers that span about six standard deviations, each with its own scale and shift."""
    scale, shift = rng.uniform(4, 8, (channels, 1)) / steps, rng.normal(0, 0.5, (channels, 1))
    return np.float32((np.arange(steps) - steps // 2 - 0.5) * scale + shift)


def environment(processor):
    name, features, _ = PROCESSORS[processor]
    return {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}


def target(layout, steps):
    """The most time that the kernel should take, as a multiple of a copy's."""
    first, last = (1.3, 1.5) if steps <= 3 else (1.3, 2) if steps <= 15 else (3, 4)
    nearer = last if layout.inner == 1 else first
    return 2 * nearer if layout.kind == "awkward" else nearer


class Shape(NamedTuple):
    """A kind of layer. Weights run from `-most` to `most`, and codes from 0 to `top`."""

    name: str
    size: tuple[int, int]
    inputs: int
    outputs: int
    window: Window
    top: int = 15
    most: int = 7
    steps: int = 15  # 0 for float32 sums
    even: bool = True
    depthwise: bool = False
    shortcut: str = ""  # added to the "sums", or to their "levels"
    pool: Window | None = None
    count: int = 1


def square(kernel, stride=1, pad=0):
    return Window((kernel,) * 2, (stride,) * 2, pads=(pad,) * 4)


SAME, ONE = square(3, 1, 1), square(1)
SHAPES = (
    Shape("3x3, 4 bits", (28, 28), 128, 128, SAME),
    Shape("3x3, 4 bits, uneven rows", (28, 28), 64, 64, SAME, even=False),
    Shape("3x3, 4 bits, shortcut", (56, 56), 64, 64, SAME, shortcut="levels"),
    Shape("3x3, 4 bits, small image", (7, 7), 512, 512, SAME),
    Shape("3x3, 4 bits, stride 2", (28, 28), 128, 256, square(3, 2, 1)),
    Shape("3x3, 8 bits, shortcut", (14, 14), 256, 256, SAME, 255, 127, 255, shortcut="levels"),
    Shape("3x3, 3 bits, odd widths", (27, 27), 40, 136, SAME, 7, 3, 7),
    Shape("3x3, 2 bits, pool", (30, 30), 64, 64, square(3), 3, 1, 3, pool=square(2, 2)),
    Shape("3x3, 1 bit", (14, 14), 128, 128, square(3), 1, 1, 1),
    Shape("3x3 of an image", (224, 224), 3, 32, square(3, 2, 1), 255),
    Shape("7x7 of an image, pool", (224, 224), 3, 64, square(7, 2, 3), 255, pool=square(3, 2, 1)),
    Shape("5x3, dilated", (33, 31), 24, 40, Window((5, 3), (1, 2), (2, 3), (4, 1, 0, 3)), shortcut="sums"),
    Shape("1x1, narrow", (112, 112), 32, 64, ONE),
    Shape("1x1, shortcut", (56, 56), 64, 256, ONE, shortcut="levels"),
    Shape("1x1, wide", (14, 14), 512, 512, ONE),
    Shape("depthwise, narrow", (112, 112), 32, 32, SAME, depthwise=True),
    Shape("depthwise, 5x5, few channels", (61, 61), 12, 12, square(5, 1, 2), depthwise=True, pool=square(2, 2)),
    Shape("depthwise, wide", (14, 14), 512, 512, SAME, depthwise=True),
    Shape("depthwise, stride 2, 8 bits", (56, 56), 72, 72, square(3, 2, 1), 255, 127, 255, depthwise=True),
    Shape("one row, 2 bits", (1, 1), 1000, 1000, ONE, 3, 1, 3),
    Shape("many rows, float32 sums", (1, 1), 600, 100, ONE, steps=0, count=200),
)


def draw_layer(shape, rng):
    """A layer whose thresholds lie where its sums do, its input, and its shortcut's codes."""
    outputs, taps = shape.outputs, (*shape.window.kernel, 1 if shape.depthwise else shape.inputs)
    weights = rng.integers(-shape.most, shape.most + 1, (outputs, *taps)).astype(
        np.int8 if shape.most < 128 else np.int16
    )
    flat = weights.reshape(outputs, -1).astype(float)
    mean, spread = flat.sum(axis=1) * shape.top / 2, np.linalg.norm(flat, axis=1) * shape.top / 3 + 1

    def rows(mean, spread):
        places = np.linspace(-2, 2, shape.steps + 2)[1:-1] if shape.even else rng.normal(size=(outputs, shape.steps))
        return np.ceil((mean + rng.normal(size=outputs) * spread / 2)[:, None] + spread[:, None] * places).astype(int)

    shortcut, gains = None, rng.integers(1, 4, (2, outputs))
    if shape.shortcut:
        shortcut = Shortcut(gains, shape.top, rows(mean, spread) if shape.shortcut == "levels" else None)
        if shape.shortcut == "levels":
            mean, spread = shape.steps / 2, shape.steps / 4
        mean, spread = gains[0] * mean + gains[1] * shape.top / 2, np.hypot(gains[0] * spread, gains[1] * shape.top / 3)
    layer = Layer(weights, shape.window, shape.depthwise, shape.top, shape.top // 2, shortcut, pool=shape.pool)
    if shape.steps:
        layer = layer._replace(thresholds=rows(mean, spread))
    else:
        layer = layer._replace(scaling=np.vstack([-np.rint(mean), rng.normal(size=(2, outputs))]))
    sums = [shape.window.steps(axis, length) for axis, length in enumerate(shape.size)]
    images = (shape.count, *shape.size, shape.inputs), (shape.count, *sums, outputs)
    return layer, *(rng.integers(0, shape.top + 1, image, np.uint8) for image in images)
