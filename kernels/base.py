"""What every layer shares: the error class, array aliases and whole-file writes."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
DType = np.dtype[Any]


class MtopError(Exception):
    """Base of every error that bad input raises."""


def printable(text: str) -> str:
    """Names come from the model, and must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@contextlib.contextmanager
def about(subject: object) -> Iterator[None]:
    """Put a file, node or tensor in front of any MtopError raised in the block."""
    try:
        yield
    except MtopError as error:
        if not str(error).startswith(f"{subject}: "):
            error.args = (f"{subject}: {error}",)
        raise


def destination(path: str | os.PathLike[str]) -> Path:
    """The file that writing to `path` replaces, behind any links."""
    final = Path(os.path.realpath(path))
    if os.path.exists(final) and not os.path.isfile(final):
        raise MtopError(f"cannot write {path}: it is not a regular file")
    if not os.path.isdir(final.parent):
        raise MtopError(f"cannot write {path}: its folder does not exist")
    return final


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that takes the place and the permissions of `path` if the block succeeds."""
    final = destination(path)
    scratch = final.parent / f".mtop-{uuid.uuid4().hex}.part"
    try:
        if final.exists():
            scratch.touch(0o600)  # the old file may be private
        yield scratch
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(final, scratch)
        scratch.replace(final)
    except OSError as error:
        raise MtopError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()
