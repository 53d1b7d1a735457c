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

from mtop.graph.part import Part
from mtop.graph.save import serialize
from mtop.graph.values import name_of
from mtop.kernels.base import Array, MtopError
from mtop.kernels.jit.cache import immortal
from mtop.kernels.jit.interrupts import stoppable
from mtop.native.abi import INTERRUPTED
from mtop.native.register import add_ops

_FATAL_ONLY = 4  # errors reach the user as exceptions, and need no log line too
_inside: dict[int, None] = {}  # the threads that are in onnxruntime
_exiting: list[int] = []  # the thread that ends the process, once it does
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    def __init__(
        self,
        model: onnx.ModelProto,
        threads: int = 1,
        pack_weights: bool = False,
        weights: Mapping[str, Array] = {},
        unbounded: bool = False,
        keeps_memory: bool = True,
    ) -> None:
        """`weights` are the data of hollow initializers, and stay shared. Ctrl-C can stop an `unbounded` graph.

        It is a little faster if it `keeps_memory` between runs.
        """
        self._output_names = [output.name for output in model.graph.output]
        self._threads, self._unbounded = threads, unbounded
        self._weights = {name: onnxruntime.OrtValue.ortvalue_from_numpy(data) for name, data in weights.items()}
        # If nothing reads some node's output, onnxruntime 1.18's memory plan gives wrong values from the second run.
        made, read = _made_and_read(model.graph)
        self._settings = serialize(model), self._weights, pack_weights, made <= read, keeps_memory
        self._session = _in_onnxruntime(_open, threads, *self._settings)
        self.input_names = [info.name for info in self._session.get_inputs()]
        _engines.add(self)

    @classmethod
    def once(cls, part: Part) -> list[Array]:
        """The results of a part without inputs. Its weights are fed, which copies nothing."""
        weights = part.weights()
        fed = Part(part.model, list(weights), part.outputs)
        return cls(fed.proto()).run({name_of(value): data for value, data in weights.items()})

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        if self._session is None:
            self._session = _in_onnxruntime(_open, 1, *self._settings)
        if self._unbounded:
            return self._run_stoppably(feeds)
        # The public `run` checks the feeds again, which costs a tenth of a small model's time.
        results: list[Array] = _in_onnxruntime(self._session._sess.run, self._output_names, feeds, None)
        return results

    def _run_stoppably(self, feeds: Mapping[str, Array]) -> list[Array]:
        options = onnxruntime.RunOptions()
        try:
            results: list[Array] = stoppable(
                lambda: _in_onnxruntime(self._session._sess.run, self._output_names, feeds, options),
                lambda: setattr(options, "terminate", True),
            )
            return results
        except MtopError:
            if not options.terminate:
                raise
        if threading.current_thread() is not threading.main_thread():
            raise KeyboardInterrupt
        return self._run_stoppably(feeds)  # the signal's handler chose to go on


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


def _open(
    threads: int, data: bytes, weights: Mapping[str, Any], pack_weights: bool, plan_memory: bool, keeps_memory: bool
) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    options.enable_mem_pattern, options.enable_cpu_mem_arena = plan_memory, keeps_memory
    add_ops(options, pack_weights)
    if weights:  # the first call gets them past the model's checks, and the second replaces the copies that it makes
        options.add_external_initializers(list(weights), list(weights.values()))
        for name, value in weights.items():
            options.add_initializer(name, value)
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
    """A forked child can neither use nor free a session that has a pool, or whose locks a lost thread may hold."""
    for engine in _engines:
        if engine._session is not None and (engine._threads > 1 or _inside):
            immortal(engine._session)
            engine._session = None
    _inside.clear()


os.register_at_fork(after_in_child=_forget_threads)
