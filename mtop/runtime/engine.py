"""One onnxruntime session: mtop's settings, mtop's errors, and safety across fork and exit."""

import atexit
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import onnx
import onnxruntime

from mtop.graph.save import serialize
from mtop.kernels.base import Array, MtopError
from mtop.kernels.jit.cache import immortal
from mtop.native.abi import INTERRUPTED
from mtop.native.register import add_ops

_FATAL_ONLY = 4  # errors reach the user as exceptions, and need no log line too
_inside: dict[int, None] = {}  # the threads that are in onnxruntime
_exiting: list[int] = []  # the thread that ends the process, once it does
_pooled: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    def __init__(self, model: onnx.ModelProto, threads: int = 1, pack_weights: bool = False) -> None:
        self._output_names = [output.name for output in model.graph.output]
        # If nothing reads some node's output, onnxruntime 1.18's memory plan gives wrong values from the second run.
        made, read = _made_and_read(model.graph)
        settings = serialize(model), pack_weights, made <= read
        self._session = _in_onnxruntime(_open, threads, *settings)
        self.input_names = [info.name for info in self._session.get_inputs()]
        if threads > 1:
            self._settings = settings
            _pooled.add(self)

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        if self._session is None:
            self._session = _in_onnxruntime(_open, 1, *self._settings)
        # The public `run` checks the feeds again, which costs a tenth of a small model's time.
        results: list[Array] = _in_onnxruntime(self._session._sess.run, self._output_names, feeds, None)
        return results


def _made_and_read(graph: onnx.GraphProto) -> tuple[set[str], set[str]]:
    made = {name for node in graph.node for name in node.output}
    read = {"", *(name for node in graph.node for name in node.input), *(output.name for output in graph.output)}
    for body in (a.g for node in graph.node for a in node.attribute if a.type == a.GRAPH):
        inner = _made_and_read(body)
        made, read = made | inner[0], read | inner[1]
    return made, read


def _in_onnxruntime(function: Callable[..., Any], *arguments: Any) -> Any:
    thread = threading.get_ident()
    try:
        _inside[thread] = None
        if _exiting and thread not in _exiting:  # a daemon thread, which is about to be stopped anyway
            del _inside[thread]
            threading.Event().wait()
        return function(*arguments)
    except MtopError:
        raise
    except Exception as error:
        raise _as_ours(str(error).strip()) from None
    finally:
        _inside.pop(thread, None)


def _open(threads: int, data: bytes, pack_weights: bool, plan_memory: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    options.enable_mem_pattern = plan_memory
    add_ops(options, pack_weights)
    return onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=0)


def _as_ours(text: str) -> BaseException:
    if text.endswith(INTERRUPTED):
        return KeyboardInterrupt()
    if ours := re.search(r"node ['\"].*?['\"] \(\w+\): .*", text, re.DOTALL):
        return MtopError(ours[0])
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    failed_node = r"Non-zero status code returned while running (\w+) node\. Name:('.*?') Status Message:"
    return MtopError("onnxruntime: " + re.sub(failed_node, r"node \2 (\1):", text))


@atexit.register
def _let_runs_finish() -> None:
    """A daemon thread that returns from onnxruntime into a finalising interpreter aborts the process."""
    _exiting.append(threading.get_ident())
    while any(thread in _inside for thread in (other.ident for other in threading.enumerate() if other.daemon)):
        time.sleep(0.001)


def _forget_threads() -> None:
    """A forked child has none of the pools' threads, so it can neither use those sessions nor free them."""
    _inside.clear()
    for engine in _pooled:
        immortal(engine._session)
        engine._session = None


os.register_at_fork(after_in_child=_forget_threads)
