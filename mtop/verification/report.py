"""The result of a verification, as data, text, JSON and HTML."""

import dataclasses
import json
import math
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


@dataclass
class Output:
    original: str
    transformed: str | None
    differing_samples: int
    largest_difference: float
    ok: bool


@dataclass
class Difference:
    """The first fault or, without one, the first rounding flip. `sample` is None if only a probe found it."""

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


@dataclass
class Report:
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
    steps: list[Step] = field(default_factory=list)  # of a chain; those after the first that breaks are "not run"
    strict: bool = False
    saved_input: str | None = None  # where the command line put `failing_input`
    failing_input: dict[str, Array] | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        return self.verdict in ("identical", "close") or (self.verdict == "rounding" and not self.strict)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def headline(self) -> str:
        total = f"{self.samples} sample{'s' * (self.samples != 1)}"
        if self.verdict == "inconclusive":
            return f"the outputs never varied over {total}, so nothing was shown; pass real inputs"
        if self.verdict == "identical":
            return f"{total}, every level and output equal" if self.layers else f"{total}, every output equal"
        if self.verdict == "close":
            largest = max(output.largest_difference for output in self.outputs)
            return f"{total}, {'no level differs, ' * bool(self.layers)}outputs within {largest:.2g}"
        if not self.differing_samples:
            return f"in none of {total}, but at a probed input"
        changed = self.top1_changed
        top1 = "" if changed is None else f", top-1 changed in {changed}" if changed else ", top-1 unchanged"
        return f"{self.differing_samples} of {total}{top1}"

    def rows(self) -> list[tuple[str, str]]:
        """The lines below the headline."""
        rows = []
        if len(self.steps) > 1 and not self.ok:
            rows.append(("breaks at", self.transformed))
        if first := self.first:
            place = first.original if first.transformed is None else f"{first.original} ↔ {first.transformed}"
            rows += [("first at", f"{place}, {first.detail}"), ("cause", first.cause)]
        if self.saved_input:
            rows.append(("replay", f"-i {self.saved_input}"))
        if self.layers:
            probed = sum(layer.probed == 1 for layer in self.layers)
            reached = f"samples reached {self.coverage:.0%} of their levels"
            rows.append(("layers", f"{len(self.layers)} paired, {probed} probed in every channel; {reached}"))
        for side, names in self.unpaired.items():
            if names:
                more = f" and {len(names) - 4} more" if len(names) > 4 else ""
                rows.append(("unpaired", f"{', '.join(names[:4])}{more} in the {side} graph"))
        return [*rows, ("inputs", self.inputs), *(("note", note) for note in self.notes)]

    def __str__(self) -> str:
        steps = [(step.verdict, step.transformed) for step in self.steps if len(self.steps) > 1]
        rows = [*steps, (self.verdict.upper(), self.headline), *self.rows()]
        width = max(9, *(len(label) for label, _ in rows))
        return "\n".join(f"{label:<{width}}  {printable(text)}" for label, text in rows)

    def to_dict(self) -> dict[str, Any]:
        """Plain data. A number that is not finite becomes None."""
        data = dataclasses.asdict(dataclasses.replace(self, failing_input=None))
        del data["failing_input"]
        return {"version": FORMAT_VERSION, "ok": self.ok, **_finite(data)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    def to_html(self) -> str:
        from mtop.verification.page import render  # jinja2 is slow to import, and rarely needed

        return render(self)


def _finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _finite(item) for key, item in data.items()}
    if isinstance(data, list):
        return [_finite(item) for item in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
