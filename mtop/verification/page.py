"""The HTML report: geometry for its two plots, and the template's rendering."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

WIDTH, HEIGHT = 640, 200
_MARGIN_STEPS = 4  # boundaries shown on each side of the worst one


def render(report: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    boundaries = report.first.boundaries if report.first else None
    stairs = _stairs(boundaries["original"], boundaries["transformed"], report.first.levels) if boundaries else None
    bars = _bars(report.layers)
    return environment.get_template("report.html").render(
        report=report, stairs=stairs, bars=bars, width=WIDTH, height=HEIGHT
    )


def _bars(layers: Sequence[Any]) -> dict[str, Any]:
    """Three bars a layer, on a logarithmic scale."""
    kinds = ("rounding", "faults", "probe_faults")
    decades = max(
        1,
        math.ceil(math.log10(1 + max((getattr(layer, kind) for layer in layers for kind in kinds), default=0))),
    )
    slot = WIDTH / max(1, len(layers))

    def height(count: int) -> float:
        return HEIGHT * (math.log10(count) + 0.3) / (decades + 0.3) if count else 0

    bars = [
        {
            "x": slot * (k + 0.14 + 0.24 * n),
            "width": 0.24 * slot,
            "height": height(count),
            "kind": kind,
            "title": f"{layer.transformed}: {count}",
        }
        for k, layer in enumerate(layers)
        for n, kind in enumerate(kinds)
        if (count := getattr(layer, kind))
    ]
    across = [(slot * (k + 0.5), k) for k in range(0, len(layers), max(1, len(layers) // 20))]
    return {"bars": bars, "across": across, "up": [(height(10**n), f"{10**n:,}") for n in range(decades + 1)]}


def _stairs(ours: list[float], theirs: list[float], levels: list[int] | None) -> dict[str, Any] | None:
    """Both step functions, around the boundary between the two levels, or else where they are farthest apart."""
    gaps = [abs(a - b) if math.isfinite(a - b) else 0 for a, b in zip(ours, theirs, strict=False)]
    worst = max(0, min(*levels, len(gaps) - 1)) if levels else gaps.index(max(gaps))
    window = slice(max(0, worst - _MARGIN_STEPS), worst + _MARGIN_STEPS + 1)
    shown = [x for x in (*ours[window], *theirs[window]) if abs(x) < 1e30]
    if not shown:
        return None
    margin = 0.08 * (max(shown) - min(shown)) or 1.0
    left, right = min(shown) - margin, max(shown) + margin
    ends = [sum(edge <= x for edge in edges) for edges in (ours, theirs) for x in (left, right)]
    low, high = min(ends), max(*ends, min(ends) + 1)

    def up(level: int) -> float:
        return HEIGHT * (0.06 + 0.88 * (level - low) / (high - low))

    def path(edges: list[float]) -> str:
        level, inside = (
            sum(edge <= left for edge in edges),
            sorted(edge for edge in edges if left < edge <= right),
        )
        steps = (
            f"H{WIDTH * (x - left) / (right - left):.1f}V{HEIGHT - up(level + n):.1f}" for n, x in enumerate(inside, 1)
        )
        return f"M0 {HEIGHT - up(level):.1f}{''.join(steps)}H{WIDTH}"

    between = (ours[worst] + theirs[worst]) / 2
    marked = zip(("original", "transformed"), levels or (), strict=False) if left < between < right else ()
    return {
        "marks": [(kind, WIDTH * (between - left) / (right - left), up(n)) for kind, n in marked if low <= n <= high],
        "original": path(ours),
        "transformed": path(theirs),
        "across": [(WIDTH * k / 4, f"{left + (right - left) * k / 4:.5g}") for k in range(5)],
        "up": [(up(level), level) for level in range(low, high + 1, max(1, (high - low) // 9))],
    }
