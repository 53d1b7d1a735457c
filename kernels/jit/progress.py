"""A line in the terminal that says why a first run takes long, and is gone afterwards."""

import contextlib
import itertools
import sys
from collections.abc import Iterator

_numbers = itertools.count(1)
_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    _show(f"mtop: compiling kernel {next(_numbers)}, once for this machine")
    try:
        yield
    finally:
        _show("")


def _show(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed stream
        if (stream := sys.__stderr__) and stream.isatty():  # `sys.stderr` may be a progress bar's stand-in
            stream.write(_CLEAR_LINE + text)
            stream.flush()
