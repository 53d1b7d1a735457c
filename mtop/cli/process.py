"""What the surroundings may do to any command: stop reading its output, or end it by a signal."""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO, NoReturn, TextIO


class Terminated(KeyboardInterrupt):
    """Unwinds as Ctrl-C does, so that unfinished files are removed."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


def _terminate(number: int, _: object) -> NoReturn:
    raise Terminated(number)


@contextlib.contextmanager
def orderly_termination() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # what `nohup` ignores stays ignored
                stack.callback(signal.signal, number, signal.signal(number, _terminate))
        yield


class _Closable(io.RawIOBase):
    """Passes bytes on, and drops them once the reader has gone."""

    name = "<output>"

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, data: Any) -> int:
        try:
            self._stream.write(data)
            self._stream.flush()
        except BrokenPipeError:  # Python flushes the stream once more at exit, so it needs somewhere to go
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
        return len(data)


def _closable(stream: TextIO) -> TextIO:
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    stream.flush()
    return io.TextIOWrapper(_Closable(stream.buffer), stream.encoding, "backslashreplace", write_through=True)


@contextlib.contextmanager
def closable_output() -> Iterator[None]:
    """After `| head`, a command still writes its files and ends with its own status."""
    with contextlib.redirect_stdout(_closable(sys.stdout)), contextlib.redirect_stderr(_closable(sys.stderr)):
        yield
