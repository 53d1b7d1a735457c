"""One onnxruntime session: mtop's settings, mtop's errors, and safety across fork and exit."""

import atexit
import os
import re
import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import onnx
import onnxruntime
from google.protobuf.message import EncodeError

from mtop.kernels.base import Array, MtopError
from mtop.kernels.cache import immortal
from mtop.runtime import nodes
from mtop.runtime.register import add_ops

_FATAL_ONLY = 4  # errors reach the user as exceptions, and need no log line too
_running: list[None] = []
_exiting: list[None] = []
_pooled: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    def __init__(self, model: onnx.ModelProto, threads: int = 1, pack_weights: bool = False) -> None:
        self._pack_weights = pack_weights
        self._output_names = [output.name for output in model.graph.output]
        try:
            data = model.SerializeToString()
        except (ValueError, EncodeError) as error:
            raise MtopError("the model is larger than the 2 GiB that protobuf can pass to onnxruntime") from error
        self._session = _open(data, threads, pack_weights)
        self.input_names = [info.name for info in self._session.get_inputs()]
        self._data = data if threads > 1 else b""
        if threads > 1:
            _pooled.add(self)

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        _running.append(None)
        try:
            if _exiting and threading.current_thread() is not threading.main_thread():
                _stop_for_good()
            if self._session is None:
                self._session = _open(self._data, 1, self._pack_weights)
            return self._session.run(self._output_names, feeds)  # type: ignore[no-any-return]
        except Exception as error:
            _raise_as_ours(error)
        finally:
            del _running[-1:]


def _open(data: bytes, threads: int, pack_weights: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    add_ops(options, pack_weights)
    try:
        return onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:
        _raise_as_ours(error)


def _raise_as_ours(error: Exception) -> NoReturn:
    if interrupt := nodes.interruption.__dict__.pop("error", None):
        raise interrupt from None
    if isinstance(error, MtopError):
        raise error
    text = str(error).strip()
    if ours := re.search(r"node ['\"].*?['\"] \(\w+\): .*", text, re.DOTALL):
        raise MtopError(ours[0]) from None
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(
        r"Non-zero status code returned while running (\w+) node\. Name:('.*?') Status Message:",
        r"node \2 (\1):",
        text,
    )
    raise MtopError(f"onnxruntime: {text}") from error


def _stop_for_good() -> NoReturn:
    del _running[-1:]
    while True:
        time.sleep(60)


@atexit.register
def _let_runs_finish() -> None:
    """A daemon thread that returns from onnxruntime into a finalising interpreter aborts the process."""
    _exiting.append(None)
    while _running:
        time.sleep(0.001)


def _forget_threads() -> None:
    """A forked child has none of the pools' threads, so it can neither use those sessions nor free them."""
    _running.clear()
    for engine in _pooled:
        immortal(engine._session)
        engine._session = None


os.register_at_fork(after_in_child=_forget_threads)
