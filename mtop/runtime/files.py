"""Read arrays from `.npy`, `.npz`, ONNX `.pb` and text files, and write results as they come."""

import contextlib
import math
import os
import re
import shutil
import struct
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from mtop.kernels.base import Array, DType, MtopError, about, replacing

ArraysLike = Any  # an array, a list or dict of arrays, a path, or a list of paths

_DELIMITERS = {".csv": ",", ".dat": None, ".txt": None}  # None is any white space
_LARGEST_UNMAPPED_BYTES = 1 << 20
_ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the two fields between it and a member's data


def read_arrays(
    source: ArraysLike, names: Sequence[str], role: str = "input", aliases: Sequence[str] = ()
) -> list[Any]:
    """One array for each name. Keys are those names, their `aliases`, positions, or numpy's `arr_0`.

    A file's only array needs no particular key.
    """
    if isinstance(source, str | os.PathLike):
        with about(os.fspath(source)):
            found = _read(Path(source))
            if isinstance(found, dict) and len(found) == len(names) == 1:
                return list(found.values())
            return read_arrays(found, names, role, aliases)
    if files_name(source):
        if len(source) == 1:
            return read_arrays(source[0], names, role, aliases)
        source = [read_one_array(path) for path in source]
    listed = f"the model has {len(names)} {role}{'s' * (len(names) != 1)}: {', '.join(map(repr, names))}"
    if isinstance(source, Mapping):
        keys = {str(key): key for key in source}
        positions = range(len(names))
        for wanted in (names, aliases, [str(k) for k in positions], [f"arr_{k}" for k in positions]):
            if keys.keys() == set(wanted) and len(wanted) == len(names):
                return [source[keys[key]] for key in wanted]
        raise MtopError(f"found arrays called {', '.join(map(repr, keys)) or 'nothing'}, but {listed}")
    is_list = isinstance(source, list | tuple) and all(isinstance(item, np.ndarray | np.generic) for item in source)
    arrays = list(source) if is_list and len(source) == len(names) else [source]
    if len(arrays) != len(names):
        raise MtopError(f"got {len(source) if is_list else 1} array(s), but {listed}")
    return arrays


def read_one_array(path: str | os.PathLike[str]) -> Any:
    """The only array in a file, whatever it is called."""
    with about(os.fspath(path)):
        found = _read(Path(path))
        if isinstance(found, dict) and len(found) != 1:
            raise MtopError(f"expected one array, but found {len(found)}")
        return next(iter(found.values())) if isinstance(found, dict) else found


def read_named(source: ArraysLike) -> Mapping[str, Any] | None:
    """The arrays of a dict or of one `.npz`, by name. None for any other source."""
    paths = source if isinstance(source, list | tuple) else [source]
    if len(paths) == 1 and files_name(paths) and Path(paths[0]).suffix.lower() == ".npz":
        with about(os.fspath(paths[0])):
            source = _read(Path(paths[0]))
    return source if isinstance(source, Mapping) else None


def files_name(source: ArraysLike) -> str | None:
    """What to call the file or files that arrays came from, if they did."""
    paths = source if isinstance(source, list | tuple) else [source]
    return ", ".join(map(os.fspath, paths)) if all(isinstance(path, str | os.PathLike) for path in paths) else None


def _read(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".pb":
            return onnx.numpy_helper.to_array(_tensor_without_external_data(path))
        if path.suffix.lower() in _DELIMITERS:
            return _text_rows(path)
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            members = {member.filename.removesuffix(".npy"): member for member in loaded.zip.infolist()}
            return {
                key: _mapped(path, loaded.zip, member) if member.file_size > _LARGEST_UNMAPPED_BYTES else loaded[key]
                for key, member in members.items()
                if not _is_placeholder(key, loaded.zip, member)
            }
    except OSError as error:
        raise MtopError(f"cannot read the file: {error.strerror or error}") from error
    except (
        ValueError,
        EOFError,
        TypeError,
        KeyError,
        RuntimeError,
        DecodeError,
        zipfile.BadZipFile,
        zlib.error,
        TokenError,
    ) as error:
        if re.search("pickle|Python objects", str(error)):
            text = "text must be named .csv, .dat or .txt"
            cause = "pickles are never loaded" if path.suffix.lower() in (".npy", ".npz", ".pkl") else text
            raise MtopError(f"not a whole .npy or .npz file of plain numbers; {cause}") from error
        raise MtopError(f"not a whole .npy, .npz or ONNX .pb file: {error}") from error


def _text_rows(path: Path) -> Array:
    """A row of numbers for each line that is not empty. There are no comments, since `#N/A` would pass for one."""
    delimiter, number = _DELIMITERS[path.suffix.lower()], 0

    def counted(lines: IO[str]) -> Iterator[str]:  # numpy's own count leaves out the lines that it skips
        nonlocal number
        for line in lines:
            number += 1
            yield line.strip()

    with path.open(encoding="utf-8-sig", errors="replace") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about an empty file
        try:
            rows = np.loadtxt(counted(file), comments=None, delimiter=delimiter, quotechar='"', ndmin=2)
        except ValueError as error:
            cause = re.sub(r" at row \d+(; use .*)?|\.$", "", str(error))
            form = f"UTF-8 text with one sample a line, no header, and {'commas' if delimiter else 'spaces'}"
            raise MtopError(f"line {number}: {cause}; a {path.suffix} file must be {form} between numbers") from error
    if not rows.size:
        raise MtopError("it holds no numbers")
    # Two columns are let through, since 0,1 is also a one-hot label.
    if delimiter and len(rows) > 1 and rows.shape[1] > 2 and np.array_equal(rows[0], np.arange(rows.shape[1])):
        advice = "remove it, or if it is a sample, save the file as .dat or .npy"
        raise MtopError(f"its first row is 0,1,2,..., like the header that pandas writes; {advice}")
    return rows


def _header(entry: IO[bytes]) -> tuple[tuple[int, ...], bool, DType]:
    first_version = np.lib.format.read_magic(entry) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0)(entry)


def _is_placeholder(key: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    """A context that FINN saved holds a pickled None under the empty name, and under `<partition>_`."""
    if key and not key.endswith("_"):
        return False
    with archive.open(member) as entry:
        shape, _, dtype = _header(entry)
    return dtype.hasobject and not shape


def _mapped(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    """Map an array of an `.npz`: in place if it is stored, else from an unpacked copy in a nameless file."""
    with archive.open(member) as entry, contextlib.ExitStack() as stack:
        shape, fortran, dtype = _header(entry)
        if dtype.hasobject:
            raise ValueError("it holds Python objects")
        if entry.tell() + math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename!r} is cut short")
        file: IO[bytes]
        if member.compress_type == zipfile.ZIP_STORED:
            file = stack.enter_context(path.open("rb"))
            file.seek(member.header_offset)
            offset = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))) + file.tell() + entry.tell()
            while entry.read(_LARGEST_UNMAPPED_BYTES):  # zipfile tests the checksum at the end
                pass
        else:
            file, offset = stack.enter_context(tempfile.TemporaryFile()), 0
            try:
                shutil.copyfileobj(entry, file)
                file.flush()
            except OSError as error:
                raise MtopError(f"cannot unpack it in {tempfile.gettempdir()}: {error.strerror or error}") from error
        return np.memmap(file, dtype, "r", offset, shape, "F" if fortran else "C")


def _tensor_without_external_data(path: Path) -> onnx.TensorProto:
    tensor = onnx.load_tensor_from_string(path.read_bytes())
    if tensor.external_data:
        raise MtopError("its data is in another file")
    return tensor


def check_archive_name(path: str) -> None:
    """Under the name of another format, an archive could not be read again."""
    if (suffix := Path(path).suffix.lower()) in (*_DELIMITERS, ".pb"):
        raise MtopError(f"cannot write {path}: arrays are saved as .npz, and not as {suffix}")


@contextlib.contextmanager
def writing_npz(
    path: str | os.PathLike[str], stored_shape: Callable[[tuple[int, ...], str], tuple[int, ...]]
) -> Iterator[Callable[[Mapping[str, Array]], None]]:
    """Yield a function that takes each array's next stack of samples. They wait on disk until all have come.

    `stored_shape` gives an array's final shape from that of one sample, and its name.
    """
    parts: dict[str, tuple[IO[bytes], Array]] = {}
    with replacing(path) as scratch, contextlib.ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(scratch, "w"))

        def append(chunks: Mapping[str, Array]) -> None:
            for name, chunk in chunks.items():
                if chunk.dtype.hasobject:
                    raise MtopError(f"cannot save {name!r}: it does not hold numbers")
                if name not in parts:
                    parts[name] = (
                        stack.enter_context(tempfile.TemporaryFile(dir=scratch.parent)),
                        chunk[:0].copy(),
                    )
                parts[name][0].write(chunk.tobytes())

        yield append
        for name, (file, like) in parts.items():
            header = {"descr": like.dtype.str, "fortran_order": False, "shape": stored_shape(like.shape[1:], name)}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array_header_1_0(entry, header)
                file.seek(0)
                shutil.copyfileobj(file, entry)
