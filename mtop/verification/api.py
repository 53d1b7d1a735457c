"""`mtop.verify`: one graph, a chain of them, a build folder, or saved outputs."""

import contextlib
import math
import os
from collections.abc import Sequence

from mtop.graph.load import ModelLike
from mtop.kernels.base import MtopError
from mtop.kernels.jit.threads import thread_count
from mtop.runtime.files import ArraysLike
from mtop.verification import builds
from mtop.verification.builds import Stage
from mtop.verification.chain import Chain, as_whole, summarised, with_pre
from mtop.verification.contexts import verify_context
from mtop.verification.goldens import verify_goldens
from mtop.verification.reference import Options, Progress
from mtop.verification.report import Report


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
    """Prove that a transformed graph is the same network as its original, and run both on samples.

    Args:
        original: A path, a ModelProto or a ModelWrapper, or a folder whose first model is the original.
        transformed: One model, or a chain of them: a list, or a folder such as FINN's `intermediate_models`.
        inputs: Samples, as an array, a list or dict of arrays, or a file. By default they are generated.
        expected: Saved outputs for `inputs`. Each model is then compared with those, and nothing is proved.
            A dict or `.npz` of all tensors by name brings its own inputs, and each node is judged on its own.
        pre: Preprocessing that goes before the original, and that the other models have folded in.
        samples: How many inputs to generate. By default 100, and fewer for a very large model.
        seed: For the generated inputs, and the random points of the proof.
        atol: An absolute tolerance for the outputs, in place of the default.
        rtol: A relative tolerance for the outputs, in place of the default.
        strict: Whether the verdict `rounding` fails too.
        threads: At most this many. By default, every core that the process may use.
        default_axis: The channel axis, 1 or -1, of a rank-3 MultiThreshold that states none.
        progress: Is called with a model's name, the samples just done, and their total.

    Returns:
        The report. For a chain it is that of the first step that is worst, and `steps` lists them all.

    Raises:
        MtopError: If an argument, the original or the inputs are wrong, or the only other model cannot run.
    """
    for name, number, least in (("samples", samples, 1), ("seed", seed, 0)):
        if not (number is None and name == "samples") and not (isinstance(number, int) and number >= least):
            raise MtopError(f"{name} must be an integer of at least {least}, not {number!r}")
    for name, bound in (("atol", atol), ("rtol", rtol)):
        if bound is not None and not 0 <= bound < math.inf:
            raise MtopError(f"{name} must be a finite number of at least 0, not {bound!r}")
    later = [] if transformed is None else transformed if isinstance(transformed, list | tuple) else [transformed]
    first, *others = (stage for item in (original, *later) for stage in builds.stages(item))
    advance = progress or (lambda *_: None)
    options = Options(samples, seed, atol, rtol, strict, thread_count(threads), default_axis, advance, len(others) > 1)
    if expected is not None:
        return _against_saved_outputs([first, *others], pre, inputs, expected, options)
    if not others:
        raise MtopError("nothing to compare: give a second model, or expected outputs")
    if len(later) == len(others) == 1 and others[0].model is not later[0] and _is_same_file(first, others[0]):
        raise MtopError(f"{later[0]}: the folder holds no model but the original")
    return summarised(others, Chain(first, pre, inputs, options).check, first.name("original"))


def _is_same_file(*stages: Stage) -> bool:
    paths = [stage.name("") for stage in stages]
    return all(map(os.path.isfile, paths)) and os.path.samefile(*paths)


def _against_saved_outputs(
    stages: Sequence[Stage], pre: ModelLike | None, inputs: ArraysLike, expected: ArraysLike, options: Options
) -> Report:
    in_parents = builds.parent_of(stages[0].model) is None

    def check(stage: Stage) -> Report:
        model = with_pre(pre, stage.model) if pre is not None and stage is stages[0] else as_whole(stage, in_parents)
        name, forms = stage.name("model"), [model]
        if not in_parents and pre is None:  # FINN saves the run of a hardware part inside its parent
            with contextlib.suppress(MtopError):
                forms.append(as_whole(stage, True))
        report = verify_context(forms, name, inputs, expected, options)
        return verify_goldens(model, name, inputs, expected, options) if report is None else report

    return summarised(stages, check, "the expected outputs")
