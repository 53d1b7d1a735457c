"""A model that is loaded and lowered once, for any number of programs to run parts of."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.graph.load import ModelLike, load, source_name
from mtop.graph.part import Part
from mtop.graph.values import name_of, standard_op, values_by_name
from mtop.kernels.base import MtopError, about
from mtop.kernels.process import cached, lock_renewed_by_fork
from mtop.ops.definition import MICROSOFT_DOMAIN
from mtop.ops.kinds.products import CONVOLUTIONS, MATRIX_PRODUCTS
from mtop.runtime.fusion.sweep import fused
from mtop.runtime.lowering import lower

_SUMS = (*MATRIX_PRODUCTS, *CONVOLUTIONS, "Einsum", "ReduceSum", "ReduceMean", "LSTM", "GRU", "RNN")


def is_sum(node: ir.Node) -> bool:
    return standard_op(node) in _SUMS or node.domain == MICROSOFT_DOMAIN


class Network:
    """Takes over a loaded model, and lowers it."""

    def __init__(self, model: ir.Model, name: str) -> None:
        self.model, self.name = model, name
        self.tensor_names = [key for key, value in values_by_name(model).items() if value.graph is model.graph]
        self._first_outputs = {node.name: node.outputs[0].name for node in model.graph if node.outputs}
        with about(name):
            lower(model)
        self.facts = Facts()
        self.lock = lock_renewed_by_fork()  # onnx-ir objects are not thread-safe

    @classmethod
    def of(cls, model: ModelLike, default_axis: int | None = None) -> "Network":
        return cls(load(model, default_axis), source_name(model))

    @property
    def inputs(self) -> list[ir.Value]:
        return list(self.model.graph.inputs)

    @property
    def outputs(self) -> list[ir.Value]:
        return list(self.model.graph.outputs)

    @cached
    def inexact_sums(self) -> set[str]:
        """The results that depend on the order of summation: on packing, batch size or thread count."""
        sums = (node.outputs[0] for node in self.model.graph.all_nodes() if is_sum(node))
        return {name_of(value) for value in sums if not self.facts[value].exact}

    @cached
    def accelerated(self) -> ir.Model:
        """The same tensors under the same names, with one kernel for each layer that is exact."""
        return fused(self.model, self.facts)

    def part(self, inputs: Sequence[str], outputs: Sequence[str], accelerate: bool = False) -> Part:
        model = self.accelerated if accelerate else self.model
        values = values_by_name(model)
        return Part(model, [values[name] for name in inputs], [values[name] for name in outputs])

    def check_names(self, names: Sequence[str]) -> None:
        known = set(self.tensor_names)
        for name in names:
            if not isinstance(name, str) or name not in known:
                hint = f"the outputs are {', '.join(repr(value.name) for value in self.outputs)}"
                if isinstance(name, str) and name in self._first_outputs:  # reports name nodes
                    hint = f"the node of that name gives {self._first_outputs[name]!r}"
                raise MtopError(f"no tensor is called {name!r}; {hint}")


def prepare(model: ModelLike, *, default_axis: int | None = None) -> onnx.ModelProto:
    """Rewrite a model for an `onnxruntime.InferenceSession` whose options went through `mtop.register`.

    Args:
        model: A path, a ModelProto or a ModelWrapper. It is not changed.
        default_axis: The channel axis, 1 or -1, of a rank-3 MultiThreshold that states none.

    Returns:
        A model of standard and native ops, for this release of mtop only.

    Raises:
        MtopError: If the model is broken or has an unsupported op.
    """
    network = Network.of(model, default_axis)
    with about(network.name):
        proto = Part(network.model, network.inputs, network.outputs).proto(keep_names=True)
    onnx.helper.set_model_props(proto, network.model.metadata_props)
    return proto
