"""Timing and tables. The machine is taken to be noisy: rivals take turns, and each one's best time counts."""

import platform
import time
from pathlib import Path


def race(*functions, seconds=0.3, rounds=3, turn=0.003):
    """The best time of each function."""
    for function in functions:
        function()
    best, done, end = [float("inf")] * len(functions), 0, time.perf_counter() + seconds
    while done < rounds or time.perf_counter() < end:
        for k, function in enumerate(functions):
            over = time.perf_counter() + turn  # quick functions repeat, to warm the caches that rivals cooled
            while (start := time.perf_counter()) < over:
                function()
                best[k] = min(best[k], time.perf_counter() - start)
        done += 1
    return best


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.processor())


def table(title, *headers):
    """Start a Markdown table."""
    print(f"\n{title}\n")
    row(*headers)
    row(*["---"] * len(headers))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def bar_chart(path, title, groups, series, limits=None):
    """Horizontal bars: `series` maps a name to one value for each group."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.11 * len(groups) * (len(series) + 1)), layout="constrained")
    height = 1 / (len(series) + 1)
    for k, (name, values) in enumerate(series.items()):
        places = [group + (k - (len(series) - 1) / 2) * height for group in range(len(groups))]
        axes.barh(places, values, height, label=name)
        if limits:
            axes.scatter(limits[name], places, marker="|", color="black", s=30, label=None if k else "target")
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(yticks=range(len(groups)), yticklabels=groups, xlabel=title, xscale="linear" if limits else "log")
    axes.set_ylim(len(groups) - 0.5, -0.5)
    figure.legend(loc="outside upper center", ncols=len(series) + 1, frameon=False)
    figure.savefig(path, dpi=100)
