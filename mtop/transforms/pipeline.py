"""The list of passes, and running them."""

import itertools
from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir

from mtop.graph.edit import Editor, without_collection
from mtop.graph.load import ModelLike, load, source_name
from mtop.kernels.base import MtopError, about
from mtop.runtime.lowering import annotate
from mtop.transforms import (
    absorb_bias,
    absorb_into_thresholds,
    fold_constants,
    move_transposes,
    quant_to_thresholds,
    set_channel_axis,
    simplify_arithmetic,
)
from mtop.transforms.context import Context, Guarantee, Outcome, Pass

PASSES = {
    "fold-constants": Pass(fold_constants.run, Guarantee.IDENTICAL_VALUES),
    "quant-to-thresholds": Pass(quant_to_thresholds.run, Guarantee.IDENTICAL_VALUES),
    "simplify-arithmetic": Pass(simplify_arithmetic.run, Guarantee.IDENTICAL_VALUES),
    "move-transposes": Pass(move_transposes.run, Guarantee.IDENTICAL_VALUES),
    "absorb-bias": Pass(absorb_bias.run, Guarantee.IDENTICAL_VALUES),
    "absorb-into-thresholds": Pass(absorb_into_thresholds.run, Guarantee.IDENTICAL_VALUES),
    "set-channel-axis": Pass(set_channel_axis.run, Guarantee.IDENTICAL_VALUES),
}
# FINN's own passes would leave `axis` stale, so that pass runs on request only.
DEFAULT_PASSES = tuple(name for name in PASSES if name != "set-channel-axis")


class Pipeline:
    def __init__(
        self,
        model: ModelLike,
        passes: Sequence[str] | None = None,
        *,
        assume_finite: bool = False,
        max_bit_growth: int | None = None,
        default_axis: int | None = None,
    ) -> None:
        self._names = DEFAULT_PASSES if passes is None else (passes,) if isinstance(passes, str) else tuple(passes)
        for name in self._names:
            if name not in PASSES:
                raise MtopError(f"no pass is called {name!r}; the passes are {', '.join(PASSES)}")
        self._repeats, self._source = passes is None, source_name(model)
        loaded = load(model, default_axis)
        with about(self._source):
            annotate(loaded)
        self._context = Context(Editor(loaded), assume_finite, max_bit_growth)
        self.outcomes = {name: Outcome() for name in self._names}

    def steps(self) -> Iterator[str]:
        """Run the passes, and yield the name of each that changed something. The default ones repeat while any does."""
        context, idle = self._context, 0
        context.editor.prune()
        for name in itertools.cycle(self._names) if self._repeats else self._names:
            context.outcome, context.guarantee = self.outcomes[name], PASSES[name].guarantees
            context.outcome.declined.clear()
            before = context.outcome.changes
            with about(self._source), about(name), without_collection():
                PASSES[name].run(context)
            idle += 1
            if context.outcome.changes > before:
                context.editor.prune()
                context.renew_analyses()
                context.stale, idle = name != "fold-constants", 0
                yield name
            elif idle == len(self._names):
                return

    @property
    def model(self) -> ir.Model:
        return self._context.editor.model

    def result(self) -> onnx.ModelProto:
        return ir.to_proto(self.model)

    def run(self) -> onnx.ModelProto:
        for _ in self.steps():
            pass
        return self.result()


def transform(
    model: ModelLike,
    passes: Sequence[str] | None = None,
    *,
    assume_finite: bool = False,
    max_bit_growth: int | None = None,
    default_axis: int | None = None,
) -> onnx.ModelProto:
    """Apply passes that keep every output identical.

    Args:
        model: A path, a ModelProto or a ModelWrapper. It is not changed.
        passes: Their names, as on the command line, in order. None is the default pipeline.
        assume_finite: Let simplify-arithmetic ignore NaN, infinity and the sign of zero.
        max_bit_growth: By how many bits absorb-bias may widen a datatype.
        default_axis: The channel axis, 1 or -1, of a rank-3 MultiThreshold that states none.

    Returns:
        A new model. It is not verified: pass both to `mtop.verify` for that.

    Raises:
        MtopError: If the model is broken, or a pass is unknown.
    """
    return Pipeline(
        model, passes, assume_finite=assume_finite, max_bit_growth=max_bit_growth, default_axis=default_axis
    ).run()
