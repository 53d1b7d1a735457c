"""Verify a model against a saved run: every tensor by name, as FINN's `verify_save_full_context` writes it.

Each node runs on its saved inputs, so a fault shows in the node that made it, and not in those behind it.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from mtop.analysis.stairs import differ
from mtop.graph.load import ModelLike, load
from mtop.graph.values import constant, describe, is_numeric, name_of, reads, show_shape, values_by_name
from mtop.kernels.base import Array, MtopError, about
from mtop.kernels.threshold.thresholds import as_numbers
from mtop.runtime.files import ArraysLike, files_name, read_arrays, read_named
from mtop.runtime.network import Network
from mtop.runtime.program import Program
from mtop.runtime.samples import Samples, convert, squeezed
from mtop.verification.causes import Cause
from mtop.verification.goldens import by_sample
from mtop.verification.hardware import DeclaredTypes
from mtop.verification.outputs import Mismatch, OutputTally, Tolerance, same_shape, top1_changes
from mtop.verification.reference import Options
from mtop.verification.report import Difference, Report, Tensor
from mtop.verification.verdict import output_rows

_EXACT_IN_FLOAT32 = 1 << 24
_UNFILLED = "only zeros are saved for {} inner tensors, as after a simulation of a whole partition; they were left out"


class _Node(NamedTuple):
    """A node as the user knows it, from before lowering."""

    text: str
    reads: list[str]
    writes: list[str]
    constants: Sequence[str] = ()  # the results that follow from weights alone


class _Finding(NamedTuple):
    row: Tensor
    node: _Node
    failing: Array  # for each sample
    mismatch: Mismatch | None  # `ours` is the saved tensor


def verify_context(
    forms: Sequence[ModelLike], name: str, inputs: ArraysLike, expected: ArraysLike, options: Options
) -> Report | None:
    """None if `expected` holds no more than outputs. Of the model's `forms`, the one that fits its names is used."""
    saved = read_named(expected)
    if saved is None or len(saved) < 2:
        return None
    models = [load(form, options.default_axis, name) for form in forms]
    model = max(models, key=lambda one: len(saved.keys() & values_by_name(one).keys()))
    if not saved.keys() & (values_by_name(model).keys() - set(map(name_of, model.graph.outputs))):
        return None
    return _Replay(model, name, inputs, saved, files_name(expected) or "the saved run", options).report()


class _Replay:
    def __init__(
        self, model: ir.Model, name: str, inputs: ArraysLike, saved: Mapping[str, Any], source: str, options: Options
    ) -> None:
        self._saved, self._source, self._options = saved, source, options
        nodes = [_Node(describe(n), [*map(name_of, reads(n))], [*map(name_of, n.outputs)]) for n in model.graph]
        self._network = Network(model, name)
        self._values = values_by_name(model)
        self._nodes = [
            _Node(text, read, [*filter(self._is_computed, written)], [*filter(self._is_folded, written)])
            for text, read, written, _ in nodes
        ]
        self._inputs, self._outputs = ([*map(name_of, ends)] for ends in (model.graph.inputs, model.graph.outputs))
        self._has_inputs = inputs is None
        for role, names in (("input", self._inputs * self._has_inputs), ("output", self._outputs)):
            if missing := [key for key in names if key not in saved]:
                raise MtopError(f"{source}: it holds tensors of {name}, but not the {role} {missing[0]!r}")
        arrays = [saved[key] for key in self._inputs] if inputs is None else read_arrays(inputs, self._inputs)
        self._samples = Samples(self._network.inputs, arrays, files_name(inputs) or source)
        self._feeds = dict(zip(self._inputs, self._samples.take(0, self._samples.count), strict=True))

    def _is_computed(self, name: str) -> bool:
        value = self._values.get(name)
        return value is not None and value.const_value is None and is_numeric(value)

    def _is_folded(self, name: str) -> bool:
        """And saved, with no axis for samples."""
        data = constant(self._values.get(name))
        return data is not None and data.dtype.kind in "biuf" and np.size(self._saved.get(name, ())) == data.size > 0

    def _stack(self, name: str, like: Array) -> Array:
        with about(self._source), about(f"tensor {name!r}"):
            return by_sample(as_numbers(self._saved[name], "the value"), self._samples.count, like.shape[1:])

    def _run(self, names: Sequence[str], known: Mapping[str, Array]) -> list[Array]:
        """From the nearest known tensors."""
        needed, seen, todo = [], set(), [self._values[name] for name in names]
        while todo:
            value = todo.pop()
            if value not in seen and (value.const_value is None or value.name in known):
                seen.add(value)
                if value.name in known:
                    needed.append(name_of(value))
                elif node := value.producer():
                    todo += reads(node)
        needed = needed or self._inputs  # they tell how many samples there are
        return Program(self._network, needed, names).run_stack([known[name] for name in needed])

    def _judge(self, names: Collection[str]) -> list[_Finding]:
        known, findings = dict(self._feeds), []
        for node in self._nodes:
            for name in node.constants:
                data = np.asarray(constant(self._values[name]))
                with about(self._source), about(f"tensor {name!r}"):
                    saved = as_numbers(self._saved[name], "the value").reshape(1, *data.shape)
                finding = self._compare(name, node, saved, data[None])
                findings.append(finding._replace(failing=finding.failing.repeat(self._samples.count)))
                if finding.mismatch:
                    known[name] = _in_place_of(data[None], saved).repeat(self._samples.count, axis=0)
            own = [name for name in node.writes if name in names]
            for name, found in zip(own, self._run(own, known) if own else (), strict=True):
                saved = self._stack(name, found)
                findings.append(self._compare(name, node, saved, found))
                known[name] = _in_place_of(found, saved)
        return findings

    def _check(self, saved: Array, found: Array) -> tuple[Array, Mismatch | None]:
        exact = _is_whole(saved) and _is_whole(found)
        return Tolerance.of(saved[:8], exact, self._options.atol, self._options.rtol).check(0, 0, saved, found)

    def _compare(self, name: str, node: _Node, saved: Array, found: Array) -> _Finding:
        failing, mismatch = self._check(saved, found) if found.size else (np.zeros(len(found), bool), None)
        unequal = int(differ(saved.ravel(), found.ravel()).sum()) if same_shape(saved, found) else found.size
        largest = OutputTally.of(saved, found, mismatch).largest if unequal else 0.0
        return _Finding(Tensor(name, node.text, found.size, unequal, largest, not mismatch), node, failing, mismatch)

    def _findings(self) -> tuple[list[_Finding], list[str]]:
        """FINN fills every tensor with zeros before a run, so those that it never computed are zero."""
        computed = [name for node in self._nodes for name in node.writes]
        names = {name for name in computed if name in self._saved}
        findings, notes = self._judge(names), []
        if missing := [name for name in computed if name not in names]:
            notes.append(
                f"{len(missing)} of {len(computed)} tensors are not in the saved run, the first being {missing[0]!r}; "
                "their nodes were judged together with the next"
            )
        zeros = {name for name in names - set(self._outputs) if not np.any(self._saved[name])}
        if _faults(findings) > 1 and zeros:
            without = self._judge(names - zeros)
            if _faults(without) < _faults(findings):
                return without, [*notes, _UNFILLED.format(len(zeros))]
        return findings, notes

    def report(self) -> Report:
        findings, notes = self._findings()
        count, faults = self._samples.count, [finding for finding in findings if finding.mismatch]
        inputs = "from the saved run" if self._has_inputs else "as given"
        report = Report("identical", self._source, self._network.name, count, inputs, strict=self._options.strict)
        report.tested, report.notes, report.tensors = ["a saved run"], notes, [finding.row for finding in findings]
        failing = self._run_freely(report)
        if faults:
            failing = np.any([failing, *(fault.failing for fault in faults)], axis=0)
            report.fail(first := self._difference(faults[0]))
            report.failing_input = {key: stack[first.sample or 0, ...] for key, stack in self._feeds.items()}
        elif failing.any():
            report.verdict = "rounding"
            report.notes.append("each node agrees on its saved inputs, but rounding adds up to other outputs")
        elif any(row.differing for row in report.tensors):
            report.verdict = "close"
        report.differing_samples = int(failing.sum())
        DeclaredTypes.of(self._network).add_faults_to(report)
        return report

    def _run_freely(self, report: Report) -> Array:
        """Fill in how the outputs compare in a run from the inputs alone, and say which samples fail."""
        failing, tallies = np.zeros(self._samples.count, bool), list[OutputTally]()
        results = Program(self._network, self._inputs, self._outputs).run_stack(list(self._feeds.values()))
        for name, found in zip(self._outputs, results, strict=True):
            saved = self._stack(name, found)
            bad, mismatch = self._check(saved, found)
            if not tallies and (changed := top1_changes(saved, found)) is not None:
                report.top1_changed = int((changed & bad).sum())
            if mismatch and not self._is_computed(name):  # no node answers for a constant or an input
                why = "no node computes this output, and the saved run has other values for it"
                report.fail(Difference(f"output {name}", None, f"sample {mismatch.sample}", "unknown", why))
            tallies.append(OutputTally.of(saved, found, mismatch))
            failing |= bad
        report.outputs = output_rows(self._outputs, self._outputs, tallies)
        return failing

    def _difference(self, fault: _Finding) -> Difference:
        assert fault.mismatch is not None
        _, sample, saved, found, k, _ = fault.mismatch
        detail = f"from {fault.node.text}, sample {sample}"
        if k is not None:
            place = show_shape([int(n) for n in np.unravel_index(k, found.shape)])
            detail += f", element {place}: {saved.flat[k]:.7g} is saved, and the model gives {found.flat[k]:.7g}"
        why = self._cause(fault.node, saved, found)
        return Difference(f"tensor {fault.row.name}", None, detail, why.kind, why.text, sample=sample)

    def _cause(self, node: _Node, saved: Array, found: Array) -> Cause:
        if not same_shape(saved, found):
            return Cause("shape", f"the saved shape is {show_shape(saved.shape)}, not {show_shape(found.shape)}")
        for name in node.reads:
            data = constant(self._values.get(name))
            if data is not None and data.size and data.dtype.kind in "biuf" and name in self._saved:
                with about(self._source), about(f"tensor {name!r}"):
                    theirs = as_numbers(self._saved[name], "the value")
                if squeezed(theirs.shape) != squeezed(data.shape) or self._check(theirs[None], data[None])[1]:
                    return Cause("weights", f"the run was made with other values for the constant {name!r}")
        if not saved.any():
            return Cause("unknown", "the saved tensor is all zeros, as if the node never ran")
        if np.array_equal(np.sort(saved, axis=None), np.sort(found, axis=None)):
            return Cause("order", "the saved tensor holds the right values, but in another order")
        return Cause("unknown", "the saved tensor does not follow from the saved tensors before it")


def _faults(findings: Sequence[_Finding]) -> int:
    return sum(not finding.row.ok for finding in findings)


def _is_whole(array: Array) -> bool:
    """Integers get no tolerance: a large sum that is off by one is wrong."""
    return array.dtype.kind != "f" or bool(
        ((array == np.rint(array)) & (np.abs(array) < float(_EXACT_IN_FLOAT32))).all()
    )


def _in_place_of(found: Array, saved: Array) -> Array:
    """The saved tensor, unless the nodes that read it could not take it."""
    if same_shape(saved, found):
        with contextlib.suppress(MtopError):
            return np.require(convert(saved.reshape(found.shape), found.dtype), requirements=["C", "A", "E"])
    return found
