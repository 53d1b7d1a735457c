"""The result of a verification, as data, text, JSON and HTML."""

import dataclasses
import html
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mtop.kernels.base import Array, printable

FORMAT_VERSION = 1
VERDICTS = ("identical", "close", "rounding", "inconclusive", "different")  # from best to worst


@dataclass
class Layer:
    """A pair of activations. `rounding` and `faults` count the elements whose level differs in the samples."""

    original: str
    transformed: str
    channels: int
    levels: int
    elements: int
    coverage: float
    probed: float
    rounding: int
    faults: int
    probe_faults: int
    proved: bool
    status: str  # proved, tested or different
    near_boundaries: int


@dataclass
class Output:
    original: str
    transformed: str | None
    differing_samples: int
    largest_difference: float
    ok: bool


@dataclass
class Tensor:
    """A tensor of a saved run, against what its node makes of its saved inputs."""

    name: str
    node: str
    elements: int
    differing: int
    largest_difference: float
    ok: bool

    def summary(self) -> str:
        amount = f"{self.differing:,} of {_counted(self.elements, 'element')}, by up to {self.largest_difference:.3g}"
        return f"{self.name} from {self.node}: {amount}"


@dataclass
class Difference:
    """The first fault or, without one, the first rounding flip. `sample` is None if only analysis found it."""

    original: str
    transformed: str | None
    detail: str
    kind: str
    cause: str
    layer: int | None = None  # an index into `Report.layers`; None at an output
    sample: int | None = None
    channel: int | None = None
    boundaries: dict[str, list[float]] | None = None  # of that channel in both graphs
    levels: list[int] | None = None  # in the original and in the transformed graph


@dataclass
class Step:
    transformed: str
    verdict: str
    proved: bool = False
    original: str | None = None  # what it was compared with
    reason: str | None = None  # why it was not run
    changes: list[str] = field(default_factory=list)

    def summary(self, original: str | None) -> str:
        """`original` is what the step before was compared with."""
        if self.reason is not None:
            return f"{self.transformed}: {self.reason}"
        how = ["proved" if self.proved else "only tested"] * (self.verdict in VERDICTS[:3])
        how += [f"against {self.original}"] * (original not in (None, self.original))
        return f"{self.transformed}  ({'; '.join([*how, *self.changes])})".removesuffix("  ()")


@dataclass(repr=False)
class Report:
    """What `mtop.verify` found. It is true if `ok`, and its fields are those of the JSON report."""

    verdict: str
    original: str
    transformed: str
    samples: int
    inputs: str
    differing_samples: int = 0
    top1_changed: int | None = None
    coverage: float | None = None
    first: Difference | None = None
    layers: list[Layer] = field(default_factory=list)
    unpaired: dict[str, list[str]] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # of a chain
    proved: bool = False
    tested: list[str] = field(default_factory=list)  # what could not be proved
    near_boundaries: int = 0
    changes: list[str] = field(default_factory=list)  # of the interface
    tensors: list[Tensor] = field(default_factory=list)  # of a saved run
    strict: bool = False
    saved_input: str | None = None  # where the command line put `failing_input`
    failing_input: dict[str, Array] | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        return self.verdict in ("identical", "close") or (self.verdict == "rounding" and not self.strict)

    def __bool__(self) -> bool:
        return self.ok

    def fail(self, first: Difference) -> None:
        self.verdict, self.first, self.proved = "different", first, False

    @property
    def headline(self) -> str:
        total = _counted(self.samples, "sample")
        if self.verdict == "inconclusive":
            return self._why_inconclusive(total)
        if self.verdict == "different":
            exactly = "; proved only in exact arithmetic" * self.proved
            return self._differences(total) + exactly
        if self.verdict == "identical":
            found = f"{total}, every level and output equal" if self.layers else f"{total}, every output equal"
        elif self.verdict == "close":
            largest = max(output.largest_difference for output in self.outputs)
            found = f"{total}, {'no level differs, ' * bool(self.layers)}outputs within {largest:.2g}"
        else:
            found = f"flips in {self._differences(total)}" if self.differing_samples else f"flips in none of {total}"
        if not self.proved:
            return f"only tested, not proved ({_some(self.tested)}); {found}"
        near = f", but for float rounding at {_counted(self.near_boundaries, 'boundary', 'boundaries')}"
        return f"proved for every input{near * bool(self.near_boundaries)}; {found}"

    def _differences(self, total: str) -> str:
        if not self.differing_samples:
            in_hardware = self.first is not None and self.first.kind in ("type", "unsorted")
            return f"in none of {total}, but {'in the hardware' if in_hardware else 'at other inputs'}"
        changed = self.top1_changed
        top1 = "" if changed is None else f", top-1 changed in {changed}" if changed else ", top-1 unchanged"
        return f"{self.differing_samples} of {total}{top1}"

    def _why_inconclusive(self, total: str) -> str:
        if unrun := sum(step.reason is not None for step in self.steps):
            return f"{unrun} of {_counted(len(self.steps), 'step')} could not run, and no other differs"
        if unpaired := [name for names in self.unpaired.values() for name in names]:
            return f"not proved: {_some(unpaired)} could not be matched, though no difference shows in {total}"
        return f"not proved, and the outputs never varied over {total}, so nothing was shown; pass real inputs"

    def rows(self) -> list[tuple[str, str]]:
        """The lines below the headline."""
        rows = []
        if len(self.steps) > 1 and not self.ok and self.first:
            rows.append(("breaks at", self.transformed))
        if first := self.first:
            place = (
                first.original
                if first.transformed in (None, first.original)
                else f"{first.original} ↔ {first.transformed}"
            )
            rows += [("first at", f"{place}, {first.detail}"), ("cause", first.cause)]
        if self.saved_input:
            rows.append(("replay", f"-i {self.saved_input}"))
        if self.layers:
            reached = "" if self.coverage is None else f"; samples reached {self.coverage:.0%} of their levels"
            rows.append(
                ("layers", f"{len(self.layers)} paired, {sum(layer.proved for layer in self.layers)} proved{reached}")
            )
        rows += self._tensor_rows()
        rows += [("unpaired", f"{_some(names)} in the {side} graph") for side, names in self.unpaired.items() if names]
        rows += [("interface", change) for change in self.changes if len(self.steps) < 2]
        return [*rows, ("inputs", self.inputs), *(("note", note) for note in self.notes)]

    def _tensor_rows(self) -> list[tuple[str, str]]:
        unequal = [tensor for tensor in self.tensors if tensor.differing]
        total = f"{len(self.tensors)} compared on their nodes' saved inputs, {len(self.tensors) - len(unequal)} equal"
        rows = [("close" if tensor.ok else "differs", tensor.summary()) for tensor in unequal]
        return [("tensors", total), *rows] if self.tensors else []

    def step_rows(self) -> list[tuple[str, str]]:
        """A line for each step of a chain."""
        rows, original = [], None
        for step in self.steps if len(self.steps) > 1 else ():
            rows.append((step.verdict, step.summary(original)))
            original = step.original or original
        return rows

    def __repr__(self) -> str:
        return f"<Report {self.verdict}: {printable(self.headline)}>"

    def _repr_html_(self) -> str:
        """For notebooks. A frame keeps the page's style to itself."""
        height = 330 + 30 * (len(self.step_rows()) + min(len(self.layers), 12)) + 250 * bool(self.layers)
        page = html.escape(self.to_html())
        return f'<iframe srcdoc="{page}" sandbox width="100%" height="{height}" style="border: 0"></iframe>'

    def __str__(self) -> str:
        rows = [*self.step_rows(), (self.verdict.upper(), self.headline), *self.rows()]
        width = max(9, *(len(label) for label, _ in rows))
        return "\n".join(f"{label:<{width}}  {printable(text)}" for label, text in rows)

    def to_dict(self) -> dict[str, Any]:
        """Plain data. A number that is not finite becomes None."""
        data = dataclasses.asdict(dataclasses.replace(self, failing_input=None))
        del data["failing_input"]
        return {"version": FORMAT_VERSION, "ok": self.ok, **as_plain_data(data)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    def to_html(self) -> str:
        from mtop.verification.page import render  # jinja2 is slow to import, and rarely needed

        return render(self)


def worst(reports: Sequence[Report]) -> Report:
    """The first that is worst or, if all pass, the last."""
    passing = all(report.ok for report in reports)
    return max(
        reversed(reports) if passing else reports, key=lambda report: (not report.ok, VERDICTS.index(report.verdict))
    )


def _counted(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + f" and {len(names) - 4} more" * (len(names) > 4)


def as_plain_data(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: as_plain_data(item) for key, item in data.items()}
    if isinstance(data, list):
        return [as_plain_data(item) for item in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
