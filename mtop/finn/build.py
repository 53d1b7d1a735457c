"""What the steps of one build share. The builder tells a step neither its place nor the file that it began with."""

import itertools
import os
import re
from pathlib import Path
from typing import Any

from mtop.graph.load import private_proto
from mtop.graph.save import save
from mtop.graph.sources import CHECKPOINTS
from mtop.kernels.base import MtopError, about
from mtop.verification.builds import PARENT, stages

_BEGUN = "_mtop_has_begun"  # an attribute that marks the configuration of a build under way
_DEFAULT_FIRST_STEP = "step_qonnx_to_finn"
_OWN_FILES = re.compile(r"reference\.onnx|verify_\d+(\.onnx|\.json|\.html|_failing\.npz)")


class Build:
    """The folder `mtop/` of a build, as the step called `step` finds it. A new build clears an older one's files."""

    def __init__(self, cfg: Any, step: str) -> None:
        output = getattr(cfg, "output_dir", None)
        if not isinstance(output, str | os.PathLike):
            raise MtopError(f"cfg must be a build's configuration, with an output_dir, not {type(cfg).__name__}")
        self.folder, checkpoints = Path(output, "mtop"), Path(output, CHECKPOINTS)
        self.reference, self.parent = self.folder / "reference.onnx", checkpoints / PARENT
        steps = _first_steps(cfg, checkpoints, step)
        first = _name(steps[0])
        is_first = first == step and _is_ours(steps[0])
        resumes = getattr(cfg, "start_step", None) not in (None, first)
        is_new = not getattr(cfg, _BEGUN, False) or (is_first and step == "step_streamline")
        self.is_at_start = is_first and is_new and not resumes
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for file in list(self.folder.iterdir()) if is_new and not resumes else ():
                if _OWN_FILES.fullmatch(file.name):
                    file.unlink()
        except OSError as error:
            raise MtopError(f"cannot write in {self.folder}: {error.strerror or error}") from error
        setattr(cfg, _BEGUN, True)
        earliest = checkpoints / f"{first}.onnx"
        is_saved = getattr(cfg, "save_intermediate_models", True) and earliest.is_file()
        self.knows_only_this_model = (
            is_new and not resumes and not _is_ours(steps[0]) and step in map(_name, steps[1:2])
        )
        if is_saved and not _is_ours(steps[0]) and not self.reference.exists():
            with about(earliest):
                save(private_proto(earliest), self.reference)

    def next_files(self) -> tuple[Path, Path]:
        """For the model that is checked next, and for an input on which it fails."""
        models = (self.folder / f"verify_{number}.onnx" for number in itertools.count(1))
        model = next(file for file in models if not file.exists())
        return model, model.with_name(f"{model.stem}_failing.npz")


def _first_steps(cfg: Any, checkpoints: Path, step: str) -> list[Any]:
    """As far as they are known. Without a list of steps, the earliest saved model tells which one came first."""
    steps = list(getattr(cfg, "steps", None) or ())
    before, after = (getattr(cfg, f"inject_steps_{side}", None) or {} for side in ("before", "after"))  # finn-plus's
    if not steps and (before or after):
        steps = [_DEFAULT_FIRST_STEP]
    if not steps and step == "step_verify" and any(checkpoints.glob("*.onnx")):
        steps = [Path(stages(checkpoints)[0].name("")).stem]
    if not steps:
        return [f"mtop.finn.{step}"]
    first = _name(steps[0])
    return [*before.get(first, ()), steps[0], *after.get(first, ()), *steps[1:]]


def _name(step: Any) -> str:
    return step.rpartition(".")[2] if isinstance(step, str) else getattr(step, "__name__", "")


def _is_ours(step: Any) -> bool:
    """A step is a function, the name of one of FINN's, or in finn-plus "module.function"."""
    return (step if isinstance(step, str) else getattr(step, "__module__", "")).startswith("mtop.finn")
