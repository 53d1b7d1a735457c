"""A model that later ones are compared with, through whatever they change of its interface that can be seen."""

import copy
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from mtop.analysis.scaled import Scaled
from mtop.graph.digest import graph_digest
from mtop.graph.values import Dims, dims, dtype_of, is_numeric, name_of, show_shape
from mtop.kernels.base import MtopError, about
from mtop.runtime.files import ArraysLike
from mtop.runtime.network import Network
from mtop.runtime.samples import Samples
from mtop.verification import binding
from mtop.verification.binding import FIRST_LENGTHS, OTHER_LENGTHS, Binding, Lengths
from mtop.verification.hardware import DeclaredTypes
from mtop.verification.pair import verify_pair
from mtop.verification.reference import Options, Reference, on_generated_inputs
from mtop.verification.report import Difference, Report, worst
from mtop.verification.subject import assumption


class Baseline:
    """`inputs` are the user's. If they were meant for an earlier interface and do not fit, inputs are generated.

    With `takes_labels`, an input without an integer label takes that of the other model.
    """

    def __init__(
        self,
        model: ir.Model,
        name: str,
        inputs: ArraysLike,
        options: Options,
        is_later: bool = False,
        takes_labels: bool = False,
    ) -> None:
        self.model, self.name, self.inputs, self.options = model, name, inputs, options
        self._is_later, self.takes_labels, self.is_broken = is_later, takes_labels, False
        self._references: dict[Any, Reference] = {}
        self._reports: dict[tuple[Reference, bytes], Report] = {}

    def compare(self, model: ir.Model, name: str) -> Report:
        ours, theirs = list(self.model.graph.inputs), list(model.graph.inputs)
        if len(ours) != len(theirs):
            raise MtopError(f"{name}: it has {len(theirs)} inputs, but the original has {len(ours)}")
        shapes = tuple(binding.shared_dims(dims(a), dims(b)) for a, b in zip(ours, theirs, strict=True))
        is_free = any(shape is None or None in shape for shape in shapes)
        reference = self._reference(shapes, theirs, None)
        with on_generated_inputs(is_free and reference.generated is not None):
            report = self._compare_at(reference, model, name)
        if is_free and report.verdict != "different":
            return self._at_other_lengths(report, shapes, reference, model, name)
        return report

    def _at_other_lengths(
        self, first: Report, shapes: Sequence[Dims | None], used: Reference, model: ir.Model, name: str
    ) -> Report:
        """A free length may have been taken for the one that was tried."""
        tried = _shapes(used)
        for lengths in (FIRST_LENGTHS, *OTHER_LENGTHS):
            try:
                reference = self._reference(shapes, list(model.graph.inputs), lengths)
                if _shapes(reference) == tried or not reference.pilot:
                    continue
            except MtopError:
                continue
            try:
                second = self._compare_at(reference, model, name)
            except MtopError as error:
                second = _copy(first)
                second.fail(
                    Difference(self.name, name, f"with inputs of shape {_shapes(reference)}", "shape", str(error))
                )
            decisive = worst([second, first] if first.ok else [first, second])
            decisive.proved = first.proved and second.proved
            decisive.tested = list(dict.fromkeys([*first.tested, *second.tested]))
            decisive.notes.append(f"free axes were tried with inputs of shape {tried} and {_shapes(reference)}")
            return decisive
        first.notes.append(f"free axes were tried only with inputs of shape {tried}")
        return first

    def _reference(
        self, shapes: Sequence[Dims | None], theirs: Sequence[ir.Value], lengths: Lengths | None
    ) -> Reference:
        """At the shapes of the user's inputs, or at invented `lengths`."""
        labels = [binding.integer_label(value) for value in self.model.graph.inputs]
        if self.takes_labels:
            labels = [own or binding.integer_label(value) for own, value in zip(labels, theirs, strict=True)]
        key = tuple(shapes), tuple(labels), tuple(value.dtype for value in theirs), lengths
        if key in self._references:
            return self._references[key]
        if lengths == FIRST_LENGTHS and self.inputs is None:
            return self._reference(shapes, theirs, None)
        model = self.model.clone()
        inputs = list(model.graph.inputs)
        for value, shape in zip(inputs, shapes, strict=True):
            value.shape = None if shape is None else ir.Shape(shape)
        given = None if self.inputs is None or lengths else self._given(model, theirs, labels)
        for k, value in enumerate(inputs):
            with about(self.name):
                value.shape = ir.Shape(
                    (lengths or FIRST_LENGTHS).shape_for(value) if given is None else given.stacks[k].shape[1:]
                )
        assumed = [_assumed(*parts) for parts in zip(inputs, theirs, labels, strict=True)]
        with on_generated_inputs(given is None and any(None in (shape or ()) for shape in shapes)):
            self._references[key] = Reference.of(model, self.name, assumed, labels, given, self.options)
        return self._references[key]

    def _given(self, model: ir.Model, theirs: Sequence[ir.Value], labels: list[str | None]) -> Samples | None:
        """The user's inputs. A label that they belie is dropped."""
        try:
            samples = binding.user_samples(model, self.name, self.inputs, [name_of(value) for value in theirs])
            belied = [k for k, label in enumerate(labels) if not binding.bears_out(samples, k, label)]
        except MtopError:
            if self._is_later:
                return None
            raise
        for k in () if self._is_later else belied:
            labels[k] = None
        return None if self._is_later and belied else samples

    def _compare_at(self, reference: Reference, model: ir.Model, name: str) -> Report:
        model, ours = model.clone(), reference.subject.network.inputs
        with about(name):
            bindings = [Binding.of(*values) for values in zip(ours, model.graph.inputs, strict=True)]
        for value, bound in zip(model.graph.inputs, bindings, strict=True):
            value.shape = ir.Shape(bound.shape)
        network = Network(model, name)
        binding.fix_random_ops(network)
        # Most steps of a build change only how the hardware is folded, which the lowered graph does not show.
        key = reference, graph_digest(model.graph) + repr(bindings).encode() if self.options.keeps_runs else b""
        declared = DeclaredTypes.of(network, reference.assumed)
        if key not in self._reports or not self.options.keeps_runs:
            self._reports[key] = verify_pair(reference, network, bindings)
        report = _copy(self._reports[key])
        report.strict, report.transformed = self.options.strict, name
        declared.add_to(report)
        if not self._is_later and not declared.faults:  # a later baseline has had its own report
            reference.declared.add_faults_to(report, of_original=True)
        for a, b, bound in zip(ours, network.inputs, bindings, strict=True):
            report.changes += _changes(a, b, bound)
            if report.verdict != "different" and (lost := _lost_inputs(a, b)):
                report.fail(lost)
        if self.inputs is not None and self._is_later and reference.generated:
            report.notes.append("the given inputs do not fit this interface, so inputs were generated")
        return report


def _copy(report: Report) -> Report:
    """It shares the boundaries, which nothing changes, and which may be millions of numbers."""
    boundaries = report.first and report.first.boundaries
    return copy.deepcopy(report, {id(boundaries): boundaries})


def _shapes(reference: Reference) -> str:
    return ", ".join(show_shape(value.shape) for value in reference.subject.network.inputs)


def _assumed(ours: ir.Value, theirs: ir.Value, label: str | None) -> Scaled:
    """Only the original's label counts, but an integer tensor can hold nothing else."""
    own = assumption(ours, label)
    if not is_numeric(theirs) or dtype_of(theirs).kind == "f":
        return own
    other = assumption(theirs, label)
    if not own.whole or other.scale != 1:
        return other
    return Scaled.integers(int(max(own.span[0], other.span[0])), int(min(own.span[1], other.span[1])))


def _lost_inputs(ours: ir.Value, theirs: ir.Value) -> Difference | None:
    """A tensor of integers may be narrower than a float, but not than the original's label."""
    label = binding.integer_label(ours)
    if label is None or not is_numeric(theirs) or dtype_of(theirs).kind == "f":
        return None
    if assumption(ours, label).span == _assumed(ours, theirs, label).span:
        return None
    cause = f"the original's input is labelled {label}, but a tensor of {dtype_of(theirs)} cannot hold all of that"
    return Difference(f"input {ours.name}", theirs.name, "at numbers that it cannot be given", "type", cause)


def _changes(ours: ir.Value, theirs: ir.Value, bound: Binding) -> list[str]:
    changes = []
    if bound.perm is not None:
        changes.append(
            f"input {theirs.name!r} has another layout, {show_shape(bound.shape)}, and gets the data transposed"
        )
    elif bound.shape != dims(ours):
        changes.append(f"input {theirs.name!r} has the shape {show_shape(bound.shape)}, and gets the same data")
    if is_numeric(theirs) and dtype_of(ours).kind == "f" != dtype_of(theirs).kind:
        changes.append(f"input {theirs.name!r} is a tensor of {dtype_of(theirs)}, so only such numbers were compared")
    return changes
