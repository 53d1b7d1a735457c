"""Write every term that has an integer form, and keep the rest of the graph as it is."""

import numpy as np
import onnx_ir as ir

from mtop.analysis.facts import Facts
from mtop.analysis.layers import Form, Terms
from mtop.analysis.terms import Constant, Layer, Multiplied, Term, Total, Weighed, upstream
from mtop.graph.datatypes import bit_width, set_label
from mtop.graph.edit import Editor
from mtop.graph.part import Part
from mtop.graph.values import constant, dtype_of, operand, reads
from mtop.ops.kinds import Elementwise, Rowwise
from mtop.ops.kinds.broadcast import compressed
from mtop.ops.quantizers import add_whole
from mtop.runtime.lowering import freeze_constants
from mtop.transforms.context import Declined
from mtop.transforms.streamline import labels
from mtop.transforms.streamline.coded import Coded, add_line
from mtop.transforms.streamline.draft import Draft
from mtop.transforms.streamline.lengths import Lengths
from mtop.transforms.streamline.levels import TOO_MANY, write_layer
from mtop.transforms.streamline.moves import Mover
from mtop.transforms.streamline.polynomials import is_polynomial, write_polynomial
from mtop.transforms.streamline.restarts import lookup_of, restarts_of
from mtop.transforms.streamline.wishes import wishes_of

_MOST_UNQUANTIZED_LEVELS = 1 << 10  # of a layer that is no step function, such as a Relu of integers


class Writer:
    """Edits the model of `lengths` in place."""

    def __init__(self, lengths: Lengths, facts: Facts, for_hardware: bool) -> None:
        self._model = model = lengths.model
        part = Part(model, list(model.graph.inputs), list(model.graph.outputs))
        self._terms = Terms(part, facts, Form.IN_PLACE)
        if restarts := restarts_of(part, self._terms):
            self._terms = Terms(part, facts, Form.IN_PLACE, restarts=restarts)
        self._old_nodes, self._varying = set(model.graph), {y for node in part.nodes for y in node.outputs if y.name}
        ends = [self._terms[y] for y in model.graph.outputs]
        self._order, editor = upstream(ends), Editor(model)
        mover, wishes = Mover(editor, lengths.are_fixed), wishes_of(self._order, ends)
        self._draft = Draft(editor, mover, facts, lengths, wishes, for_hardware)
        self._written: dict[Term, Coded | None] = {}  # None if the term's own nodes stay
        self._recovered: dict[Term, Coded] = {}
        self.declined: dict[ir.Node, str] = {}

    def run(self) -> set[ir.Node]:
        """Returns the new nodes."""
        editor, graph = self._draft.editor, self._model.graph
        for term in self._order:  # in running order, so that recursion stays shallow
            self._write(term)
        for old, new in self._replacements().items():
            editor.at(None).replace(old, new)
        for value in self._draft.lengths.measures:
            value.const_value = None
        freeze_constants(editor, graph)
        graph.sort()
        editor.prune()
        written, taken = set(graph) - self._old_nodes, {node.name for node in graph}
        for node, name in self._draft.names.items():
            if node in written and name not in taken:
                node.name = name
                taken.add(name)
        labels.label_rest(self._model, self._draft.facts, written)
        return written

    def _write(self, term: Term) -> Coded | None:
        if term not in self._written:
            self._written[term] = self._by_rule(term) if term.held.whole else None
        return self._written[term]

    def _by_rule(self, term: Term) -> Coded | None:
        if isinstance(term, Layer):
            try:
                return self._lookup(term, lookup) if (lookup := lookup_of(term)) else self._layer(term)
            except Declined as reason:
                self.declined[term.bend.node] = str(reason)
                return None
        if not is_polynomial(term):
            return None
        is_arithmetic = isinstance(term, Weighed | Multiplied | Total) and dtype_of(term.value).kind == "f"
        if not is_arithmetic and not any(self._write(operand.term) for operand in term.operands):
            return None
        return self._apply_rule(term)

    def _apply_rule(self, term: Term) -> Coded:
        operands = [self._coded(operand.term).through(operand) for operand in term.operands]
        return write_polynomial(self._draft, term, operands)

    def _coded(self, term: Term) -> Coded:
        """A whole term's numbers, be they written or taken from a tensor that stays."""
        if written := self._write(term):
            return written
        if term not in self._recovered:
            self._recovered[term] = self._apply_rule(term) if is_polynomial(term) else self._recover(term)
        return self._recovered[term]

    def _recover(self, term: Term) -> Coded:
        editor, held = self._draft.editor, term.held
        if isinstance(term, Constant):
            return Coded(editor.constant(term.numbers, np.float32))
        scale = np.where(held.scale == 0, 1, held.scale)
        if labels.of_held(held) != labels.FLOAT and held.exact and np.isin(scale, (1, 2)).all():
            return Coded(editor.cast(term.value, np.float32), 1 / scale, -held.bias / scale)
        x = term.value if dtype_of(term.value) == np.float64 else editor.cast(term.value, np.float32)
        datatype = labels.of_range(held.low.min(), held.high.max())
        numbers, bits = add_line(editor, x, 1 / scale, -held.bias / scale), max(2, bit_width(datatype) or 64)
        rounded = add_whole(editor, numbers, "HALF_EVEN", bits, signed=bool(held.low.min() < 0))
        return Coded(editor.cast(rounded, np.float32))

    def _layer(self, layer: Layer) -> Coded:
        curve, editor = layer.curve, self._draft.editor
        if not curve.is_stepped and not (layer.held.high - layer.held.low).max() <= _MOST_UNQUANTIZED_LEVELS:
            raise Declined("no quantizer follows it")
        if not curve.whole and dtype_of(layer.start) == np.float64:
            raise Declined("it reads float64, and thresholds are float32")
        stairs = (curve if curve.whole else curve.of_start(*self._draft.facts[layer.start].span)).stairs
        if stairs is None or not np.isfinite(stairs.values).all():
            raise Declined(TOO_MANY if stairs is None else "it is not a number for some inputs")
        if curve.whole:
            return write_layer(self._draft, layer, self._coded(layer.root), stairs)
        moves, root = [], layer.root
        while root is not self._terms[layer.start]:
            moves.append(root)
            root = root.operands[0].term
        start = Coded(editor.cast(layer.start, np.float32))
        for moved in reversed(moves):
            start = write_polynomial(self._draft, moved, [start])
        return write_layer(self._draft, layer, start, stairs)

    def _lookup(self, layer: Layer, lookup: Elementwise) -> Coded:
        node, held, curve = lookup.node, layer.held, layer.curve
        entries = np.asarray(constant(node.inputs[0]))
        if layer.value.producer() is node:
            numbers = np.rint((entries - held.bias) / held.scale)
        else:
            rows = np.broadcast_to(layer.rows, layer.shape).reshape(-1, entries[0].size)[0]
            numbers = curve.at(rows, curve.root_at(rows, np.arange(len(entries)))).T.reshape(entries.shape)
        table = self._draft.editor.constant(numbers + 0, np.float32)
        y = self._draft.editor.copy(node, [table, node.inputs[1]])
        for value in (table, y):
            set_label(value, labels.of_integers(numbers))
        return Coded(self._draft.named(y, layer))

    def _replacements(self) -> dict[ir.Value, ir.Value]:
        """For each old tensor that is still read and whose term is written: the same values, from the integers."""
        found, seen, todo = {}, set(), list(self._model.graph.outputs)
        while todo:
            value = todo.pop()
            node = value.producer()
            if value in seen or node is None:
                continue
            seen.add(value)
            if written := self._written_for(value):
                held = self._draft.facts[value]
                gain, offset = held.scale * written.gain, held.scale * written.offset + held.bias
                working = np.promote_types(dtype_of(value), np.float32)
                scaled = add_line(self._draft.editor, self._draft.editor.cast(written.tensor, working), gain, offset)
                found[value] = self._draft.editor.cast(scaled, dtype_of(value))
                todo.append(found[value])
            elif value.const_value is None or value in self._draft.lengths.measures:
                self._skip_scale(node)
                todo += reads(node)
        return found

    def _written_for(self, value: ir.Value) -> Coded | None:
        return self._write(self._terms[value]) if value in self._varying and value.const_value is None else None

    def _skip_scale(self, node: ir.Node) -> None:
        """Let a node read the integers if it ignores their scale: it ranks them, or only takes their shape."""
        kind, x = self._draft.facts.kind(node), node.inputs[0] if node.inputs else None
        if x is None or x not in self._varying or x.const_value is not None:
            return
        if node.outputs[0] in self._draft.lengths.measures:
            term = self._terms[x]
            term = term.root if isinstance(term, Layer) and term not in self._written else term
            node.replace_input_with(0, written.tensor if (written := self._write(term)) else x)
        elif isinstance(kind, Rowwise) and kind.does == "ranking" and (written := self._written_for(x)):
            held = self._draft.facts[x]
            gain, offset = compressed(held.scale * written.gain), compressed(held.scale * written.offset + held.bias)
            values_unread = all(y is kind.y or not (y.uses() or y.is_graph_output()) for y in node.outputs)
            same_type = dtype_of(operand(node, 0)) == np.float32
            if gain.size == offset.size == 1 and gain > 0 and values_unread and same_type:
                node.replace_input_with(0, written.tensor)
