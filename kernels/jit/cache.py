"""Compile functions once per machine and keep their object code on disk.

numba's own cache has no lock, misses edits to helpers and needs a writable folder. Here a file holds one
function, is named by a hash of everything that went into it, appears atomically and carries a checksum.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import os
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import llvmlite.binding as llvm
import numba
import numpy as np
import platformdirs
from numba.core.registry import cpu_target

from mtop.kernels.base import MtopError, replacing
from mtop.kernels.jit.progress import compiling
from mtop.kernels.process import lock_delaying_fork

T = TypeVar("T")

TRIPLE, CPU, FEATURES = cpu_target.target_context.codegen().magic_tuple()
if TRIPLE.startswith(("aarch64", "arm64")) and "NUMBA_CPU_FEATURES" not in os.environ:
    # LLVM does not report this feature, and numpy does.
    _found = importlib.import_module(f"numpy.{'core' if np.__version__ < '2' else '_core'}._multiarray_umath")
    FEATURES += ",+dotprod" * _found.__cpu_features__["ASIMDDP"]
# No exceptions and no allocation: a cfunc that raised would return 0, which reads as success.
JIT_OPTIONS = {"error_model": "numpy", "_nrt": False, "boundscheck": False}

_DIGEST_BYTES = 32
_lock = lock_delaying_fork()


def has(feature: str) -> bool:
    """Whether kernels may use this feature of the processor, by LLVM's name for it."""
    return f"+{feature}" in FEATURES.split(",")


def immortal(thing: T) -> T:
    """Keep `thing` past interpreter shutdown, when other threads may still run native code that uses it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


@functools.cache
def compile_function(factory: Callable[..., Callable[..., int]], *options: Hashable) -> int:
    """Return the address of `factory(*options)` as a C function from 64-bit integers to one."""
    return compile_module(factory, options, lambda name: _through_numba(factory(*options), name))


def compile_module(origin: Callable[..., Any], options: Hashable, module: Callable[[str], Any]) -> int:
    """The address of a function that only `origin` and `options` decide. `module(name)` gives its LLVM IR."""
    key = repr((_source_digest(origin.__module__), origin.__module__, origin.__name__, options, numba.__version__))
    name = "mtop_" + hashlib.sha256(f"{key} {TRIPLE} {CPU} {FEATURES}".encode()).hexdigest()[:32]
    folder = os.environ.get("MTOP_CACHE_DIR") or platformdirs.user_cache_dir("mtop")
    path = Path(folder, f"{name}.o")
    with _lock:
        code = _read(path)
        if code is None:
            with compiling():
                code = _object_code(str(module(name)))
            _write(path, code)
        engine = immortal(llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine()))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return int(engine.get_function_address(name))


@functools.cache
def _source_digest(module: str) -> str:
    folders = Path(__file__).parents[1], Path(str(sys.modules[module].__file__)).parent
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _target_machine() -> Any:
    target = llvm.Target.from_triple(TRIPLE)
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(CPU, FEATURES, opt=3, reloc=relocation, jit=True)


def _through_numba(function: Callable[..., int], name: str) -> Any:
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    compiled = numba.cfunc(signature, **JIT_OPTIONS)(function)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = name
    return module


def _object_code(text: str) -> bytes:
    machine, module = _target_machine(), llvm.parse_assembly(text)
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    module.verify()
    return bytes(machine.emit_object(module))


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError, MtopError):  # without a cache, each process compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_bytes(hashlib.sha256(code).digest() + code)
