"""What custom ops give, for passes, which work on graphs that are not lowered."""

import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.analysis.scaled import Scaled
from mtop.graph.values import values_by_name
from mtop.kernels.process import cached
from mtop.ops import table
from mtop.runtime.lowering import lowered_copy


class Expansions:
    """Asks a lowered copy of the model, which is made at the first question."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._facts = model, Facts()

    @cached
    def _counterparts(self) -> dict[ir.Value, ir.Value]:
        lowered = values_by_name(lowered_copy(self._model))
        return {value: lowered[name] for name, value in values_by_name(self._model).items() if name in lowered}

    def facts_of(self, value: ir.Value) -> Scaled | None:
        """None unless a custom op makes the value."""
        node = value.producer()
        if node is None or table.definition(node) is None or value not in self._counterparts:
            return None
        return self._facts[self._counterparts[value]]
