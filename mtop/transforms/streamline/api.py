"""`mtop.streamline`."""

from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.analysis.summary import labelled_inputs
from mtop.graph.datatypes import integer_range, set_label
from mtop.graph.edit import without_collection
from mtop.graph.load import ModelLike, load, source_name
from mtop.graph.values import dims, show_shape
from mtop.kernels.base import MtopError, about
from mtop.transforms.streamline import labels
from mtop.transforms.streamline.hardware import Hardware, with_split_sizes
from mtop.transforms.streamline.leftovers import Leftover, leftovers, reasons_to_stay
from mtop.transforms.streamline.lengths import Lengths
from mtop.transforms.streamline.spelling import spell_out
from mtop.transforms.streamline.writer import Writer


class Streamlined(NamedTuple):
    model: onnx.ModelProto
    left_in_float: list[Leftover]


def streamline(
    model: ModelLike, *, lower: bool = False, input_type: str | None = None, default_axis: int | None = None
) -> onnx.ModelProto:
    """Rewrite a quantized network with integer weights and thresholds. A layer with no integer form stays float.

    Args:
        model: A path, a ModelProto or a ModelWrapper, at any stage of FINN's flow. It is not changed.
        lower: Give the channels-last form of Im2Col and MatMul that FINN converts to hardware layers.
        input_type: An integer datatype, such as "UINT8", that the float inputs hold. By default their labels say.
        default_axis: The channel axis, 1 or -1, of a rank-3 MultiThreshold that states none.

    Returns:
        A model with the same inputs and outputs. It is not verified: pass both to `mtop.verify` for that.

    Raises:
        MtopError: If the model is broken or has an unsupported op, if `input_type` is no integer datatype, or if
            `lower` meets a free axis other than the batch.
    """
    return streamlined(model, lower=lower, input_type=input_type, default_axis=default_axis).model


@without_collection()
def streamlined(
    model: ModelLike, *, lower: bool = False, input_type: str | None = None, default_axis: int | None = None
) -> Streamlined:
    """As `streamline`, with the nodes that stay in float."""
    loaded = with_input_type(model, input_type, default_axis)
    with about(source_name(model)), np.errstate(all="ignore"):
        if lower:
            _require_fixed_samples(loaded)
            loaded = with_split_sizes(loaded, default_axis)
        lengths = Lengths(loaded)
        result = lengths.model
        labels.forget(result)
        facts = Facts(labelled_inputs(result), accepts=lengths.accepts)
        reasons = reasons_to_stay(facts, lengths)
        writer = Writer(lengths, facts, for_hardware=lower)
        written = writer.run()
        left = leftovers(result, reasons | writer.declined)
        if lower:
            Hardware(result, written, batch_is_free=not lengths.are_fixed).run()
        spell_out(result)
        lengths.release()
        return Streamlined(ir.to_proto(result), left)


def with_input_type(model: ModelLike, input_type: str | None, default_axis: int | None = None) -> ir.Model:
    """The loaded model, with that label on each input whose own type is a float."""
    if input_type is not None and not (isinstance(input_type, str) and integer_range(input_type)):
        raise MtopError(
            f"the input type must be an integer datatype such as UINT8, INT4 or BIPOLAR, not {input_type!r}"
        )
    loaded = load(model, default_axis)
    if input_type is not None:
        floats = [x for x in loaded.graph.inputs if x.dtype is not None and x.dtype.is_floating_point()]
        for value in floats or loaded.graph.inputs:
            set_label(value, input_type)
    return loaded


def _require_fixed_samples(model: ir.Model) -> None:
    for x in model.graph.inputs:
        if None in (dims(x) or ())[1:]:
            raise MtopError(
                f"input {x.name!r} has the shape {show_shape(x.shape)}, but hardware needs all lengths after the batch"
            )
