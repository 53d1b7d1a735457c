"""A step is a function `(model, cfg) -> model`. The builder logs what it prints, and stops if it raises."""

import warnings
from pathlib import Path
from typing import Any

from qonnx.core.modelwrapper import ModelWrapper
from qonnx.transformation.base import Transformation
from qonnx.transformation.general import GiveReadableTensorNames, GiveUniqueNodeNames

from mtop.finn.build import Build
from mtop.graph.datatypes import integer_range
from mtop.graph.save import save
from mtop.kernels.base import MtopError, printable
from mtop.transforms.streamline.api import streamlined
from mtop.transforms.streamline.leftovers import Leftover
from mtop.verification import builds
from mtop.verification.api import verify
from mtop.verification.report import Report
from mtop.verification.saving import save_failing_input, save_report

_ONLY_ITSELF = (
    "this is the earliest model that the build kept, so the first step was not checked: put step_verify before it too"
)
_NO_PARENT = (
    f"if this is only the hardware part of the network, the rest is needed from {builds.PARENT}: "
    "set save_intermediate_models"
)


class Streamline(Transformation):  # type: ignore[misc]
    """`mtop.streamline` for `ModelWrapper.transform`, with the same arguments and errors.

    Attributes:
        left_in_float: After it has run, each node that has no integer form, and the reason.
    """

    def __init__(self, *, lower: bool = False, input_type: str | None = None, default_axis: int | None = None) -> None:
        super().__init__()
        self.lower, self.input_type, self.default_axis = lower, input_type, default_axis
        self.left_in_float: list[Leftover] = []

    def apply(self, model: ModelWrapper) -> tuple[ModelWrapper, bool]:
        proto, self.left_in_float = streamlined(
            model, lower=self.lower, input_type=self.input_type, default_axis=self.default_axis
        )
        return ModelWrapper(proto), False


def step_streamline(model: ModelWrapper, cfg: Any) -> ModelWrapper:
    """Replace FINN's `step_qonnx_to_finn`, `step_tidy_up` and `step_streamline`. Follow it with `step_verify`.

    Args:
        model: An export, or a model at any stage before the hardware layers. It is not changed.
        cfg: The build's `DataflowBuildConfig`.

    Returns:
        The form that `step_convert_to_hw` takes, with FINN's names for nodes and tensors.

    Raises:
        MtopError: If the model cannot be streamlined, or the output folder cannot be written.
    """
    build = Build(cfg, "step_streamline")
    streamline = Streamline(lower=True)
    result, _ = streamline.apply(model)
    if not build.reference.exists():
        save(model.model, build.reference)
    for node, reason in streamline.left_in_float:
        print(printable(f"in float   {node}: {reason}"))
    for naming in (GiveUniqueNodeNames(), GiveReadableTensorNames()):
        result = result.transform(naming, make_deepcopy=False)
    return result


def step_verify(model: ModelWrapper, cfg: Any) -> ModelWrapper:
    """Check the model so far against the build's first, and write the report into `mtop/` in the output folder.

    As the first step of a build, it only keeps the model for later checks. The verdict `inconclusive` is a warning.

    Args:
        model: The result of any step. A hardware partition is checked inside its saved parent.
        cfg: The build's `DataflowBuildConfig`.

    Returns:
        The same model.

    Raises:
        MtopError: If the models differ, if either cannot run, or if the build has kept no earlier model.
    """
    build = Build(cfg, "step_verify")
    if not build.reference.exists():
        if not build.is_at_start:
            raise MtopError(
                "step_verify has no earlier model to compare with: "
                "put it first in the build's steps too, or set save_intermediate_models"
            )
        save(model.model, build.reference)
        print(f"kept the model for later checks, as {build.reference}")
        return model
    checked, failing = build.next_files()
    save(model.model, checked)
    report, is_whole = _compare(build, checked, builds.is_all_hardware(model.graph))
    report.transformed, page = str(checked), checked.with_suffix(".html")
    report.notes += [_ONLY_ITSELF] * build.knows_only_this_model
    if not report.ok:
        save_failing_input(report, failing)
    save_report(report, checked.with_suffix(".json"), page)
    print(report)
    if report.verdict == "different":
        raise MtopError(f"the model is no longer the same network; see {page}\n{report}")
    if not report.ok:
        warnings.warn(f"mtop could not tell whether this is the same network; see {page}", stacklevel=2)
    elif is_whole and (report.changes or _has_new_input_types(model, build.reference)):
        save(model.model, build.reference)
    return model


def _compare(build: Build, checked: Path, is_hardware: bool) -> tuple[Report, bool]:
    """Also says whether the model stood alone. One that is all hardware may be the whole network, or a part of it."""
    if not is_hardware:
        return verify(build.reference, checked), True
    has_parent = build.parent.is_file()
    outcomes: list[tuple[Report, bool]] = []
    errors: list[MtopError] = []
    for is_whole in (False, True) if has_parent else (True,):  # the parent may be left from an earlier build
        try:
            report = verify(build.reference, checked if is_whole else builds.inside(build.parent, checked))
        except MtopError as error:
            errors.append(error)
            continue
        if report.ok:
            return report, is_whole
        report.notes += [] if has_parent else [_NO_PARENT]
        outcomes.append((report, is_whole))
    if outcomes:
        return outcomes[0]
    raise errors[0] if has_parent else MtopError(f"{errors[0]}; {_NO_PARENT}")


def _has_new_input_types(model: ModelWrapper, reference: Path) -> bool:
    """Later steps may rely on an integer label, so they can be compared only with a model that has it too."""

    def ranges(wrapper: ModelWrapper) -> list[object]:
        weights = {tensor.name for tensor in wrapper.graph.initializer}
        names = [info.name for info in wrapper.graph.input if info.name not in weights]
        return [integer_range(wrapper.get_tensor_datatype(name).name) for name in names]

    ours = ranges(model)
    return any(ours) and ours != ranges(ModelWrapper(str(reference)))
