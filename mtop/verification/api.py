"""`mtop.verify`: one graph, a chain of them, a folder, or saved outputs."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from mtop.graph.load import ModelLike, source_name
from mtop.kernels.base import MtopError
from mtop.kernels.jit.threads import thread_count
from mtop.runtime.files import ArraysLike
from mtop.verification.goldens import verify_goldens
from mtop.verification.models import Options, Progress, verify_models
from mtop.verification.report import VERDICTS, Report, Step

# The order of FINN's default build, whose files are named after these steps.
_FINN_STEPS = (
    *(
        "qonnx_to_finn",
        "tidy_up",
        "streamline",
        "convert_to_hw",
        "convert_to_hls",
        "create_dataflow_partition",
    ),
    *("specialize_layers", "target_fps_parallelization", "apply_folding_config", "minimize_bit_width"),
    *("generate_estimate_reports", "hw_codegen", "hw_ipgen", "set_fifo_depths", "create_stitched_ip"),
)


def verify(
    original: ModelLike,
    transformed: ModelLike | Sequence[ModelLike] | None = None,
    inputs: ArraysLike = None,
    *,
    expected: ArraysLike = None,
    pre: ModelLike | None = None,
    samples: int | None = None,
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
    strict: bool = False,
    threads: int | None = None,
    default_axis: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Compare a transformed graph with its original, activation by activation and output by output.

    A list or a folder is a chain: each model is compared with the first, up to the first that breaks. With
    `expected`, each model is compared with those saved outputs instead. Without `inputs`, `samples` of them
    are generated from `seed`. `strict` makes the verdict `rounding` fail too.
    """
    for name, number, least in (("samples", samples, 1), ("seed", seed, 0)):
        if not (number is None and name == "samples") and not (isinstance(number, int) and number >= least):
            raise MtopError(f"{name} must be an integer of at least {least}, not {number!r}")
    for name, bound in (("atol", atol), ("rtol", rtol)):
        if bound is not None and not 0 <= bound < math.inf:
            raise MtopError(f"{name} must be a finite number of at least 0, not {bound!r}")
    options = Options(samples, seed, atol, rtol, thread_count(threads), default_axis, progress or (lambda *_: None))
    later = [] if transformed is None else transformed if isinstance(transformed, list | tuple) else [transformed]
    models = [model for item in (original, *later) for model in _stages(item)]
    if expected is None and len(models) < 2:
        raise MtopError("nothing to compare: give a second model, or expected outputs")
    reports: list[Report] = []
    for model in models[expected is None :]:
        if expected is None:
            reports.append(verify_models(models[0], model, inputs, options))
        else:
            reports.append(verify_goldens(model, inputs, expected, options))
        reports[-1].strict = strict
        if not reports[-1].ok and reports[-1].verdict != "inconclusive":
            break
    decisive = max(reversed(reports), key=lambda report: VERDICTS.index(report.verdict))
    unrun = [Step(source_name(model, "transformed"), "not run") for model in models[expected is None :][len(reports) :]]
    decisive.steps = [*(Step(report.transformed, report.verdict) for report in reports), *unrun]
    return decisive


def _stages(item: ModelLike) -> Sequence[ModelLike]:
    """A model, or those in a folder: by their numbers, else by FINN's order of steps, else by age."""
    if not isinstance(item, str | os.PathLike) or not os.path.isdir(item):
        return [item]
    files = sorted(Path(item).glob("*.onnx"))
    if not files:
        raise MtopError(f"{os.fspath(item)}: the folder holds no .onnx file")
    numbers = [re.match(r"(?:step|stage|model)?_?(\d+)", file.stem) for file in files]
    if all(numbers):
        return [file for _, file in sorted((int(n[1]), file) for n, file in zip(numbers, files, strict=True) if n)]
    steps = [file for file in files if file.stem.startswith("step_")]  # FINN keeps other models there too
    if steps and all(file.stem[5:] in _FINN_STEPS for file in steps):
        return sorted(steps, key=lambda file: _FINN_STEPS.index(file.stem[5:]))
    return sorted(steps or files, key=lambda file: file.stat().st_mtime_ns)
