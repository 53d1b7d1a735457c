"""Refuse, before any work, an output that would destroy a file that the user still needs."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

Command = Callable[..., None]


def guard(
    *,
    models: Sequence[str] = (),
    arrays: Sequence[str] = (),
    results: Sequence[str] = (),
    archives: Sequence[str] = (),
    new_models: Sequence[str] = (),
) -> Callable[[Command], Command]:
    """Decorate a command, naming its parameters that hold paths.

    It reads `models`, or folders of them, and `arrays`. It writes `results`, which are reports, `archives` of arrays,
    and `new_models`, which alone may take the place of a model.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def guarded(**options: Any) -> None:
            from mtop.runtime.files import check_archive_name  # slow to import, and `--help` passes through here

            _check(*(_paths(options, names) for names in (models, arrays, (*results, *archives), new_models)))
            for path in _paths(options, archives):
                check_archive_name(path)
            command(**options)

        return guarded

    return decorate


def _paths(options: dict[str, Any], names: Sequence[str]) -> list[str]:
    values = (options[name] for name in names if options[name])
    return [path for value in values for path in ([value] if isinstance(value, str) else value)]


def _check(models: list[str], arrays: list[str], results: list[str], new_models: list[str]) -> None:
    from mtop.graph.sources import is_model
    from mtop.kernels.base import MtopError, destination

    outputs = [*results, *new_models]
    for k, path in enumerate(outputs):
        final = destination(path)
        if any(final == destination(other) or _same_file(path, other) for other in outputs[:k]):
            raise MtopError(f"cannot write {path}: another output goes to the same file")
        if not final.exists():
            continue
        for needed, role in _needed(models, arrays, in_place=path in new_models):
            if _same_file(path, needed):
                raise MtopError(f"cannot write {path}: it would overwrite {role}")
        if path in results and is_model(final):
            raise MtopError(f"cannot write {path}: it would overwrite a model")


def _needed(models: list[str], arrays: list[str], in_place: bool) -> Iterator[tuple[str | Path, str]]:
    """Each file that must stay, and what to call it."""
    from mtop.graph.sources import CHECKPOINTS, companions

    for path in arrays if in_place else (*arrays, *models):
        yield path, f"the input {path}"
    for given in map(Path, models):
        in_folder = sorted((*given.glob("*.onnx"), *given.glob(f"{CHECKPOINTS}/*.onnx")))
        for model in in_folder if os.path.isdir(given) else [given]:
            for file in companions(model):
                yield file, f"{file}, which is part of the model {model}"


def _same_file(a: str | Path, b: str | Path) -> bool:
    return os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)
