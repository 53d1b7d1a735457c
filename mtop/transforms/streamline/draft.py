"""What the rules that write terms share. New nodes stand beside the old ones until the very end."""

from dataclasses import dataclass, field

import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.analysis.terms import Term
from mtop.graph.datatypes import label
from mtop.graph.edit import Editor
from mtop.graph.values import static_shape
from mtop.transforms.streamline import labels
from mtop.transforms.streamline.lengths import Lengths
from mtop.transforms.streamline.moves import Mover
from mtop.transforms.streamline.wishes import Wish

# A key in `node.meta`: this node adds the number of negative weights to a product of bits, to count equal bits.
COUNTS_MATCHES = "mtop.counts_matches"


@dataclass
class Draft:
    editor: Editor
    mover: Mover
    facts: Facts  # of old and new tensors alike
    lengths: Lengths
    wishes: dict[Term, Wish]
    for_hardware: bool
    unshared_sums: set[ir.Value] = field(
        default_factory=set
    )  # results of products, or their joins, that one term reads
    names: dict[ir.Node | None, str] = field(default_factory=dict)  # of the old nodes that new ones stand for

    def named(self, y: ir.Value, term: Term) -> ir.Value:
        self.names[y.producer()] = term.name
        y.shape = ir.Shape(term.shape)
        return y

    def span(self, tensor: ir.Value) -> tuple[float, float]:
        low, high = self.facts[tensor].ideal
        return float(low.min()), float(high.max())

    def datatype(self, tensor: ir.Value) -> str:
        return label(tensor) or labels.of_held(self.facts[tensor])

    def is_bipolar_in_hardware(self, tensor: ir.Value) -> bool:
        return self.for_hardware and self.datatype(tensor) == labels.BIPOLAR

    def broadcast(self, x: ir.Value, term: Term) -> ir.Value:
        """To a term's shape, without naming any length that x has already."""
        shape = static_shape(x) or ()
        if shape == term.shape:
            return x
        shape = (1,) * (len(term.shape) - len(shape)) + shape
        grown = [wanted if wanted != length else 1 for length, wanted in zip(shape, term.shape, strict=True)]
        return self.editor.expand(x, grown)
