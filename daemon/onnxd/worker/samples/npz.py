"""Open an .npz without loading its large arrays, so that only the rows in use are read."""

import mmap
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from onnxd.messages import SNAPSHOT, WORK, sample_name
from onnxd.worker.errors import explained
from onnxd.worker.values import Array, Values

MAX_LOADED_BYTES = 64 << 20
_BLOCK_BYTES = 16 << 20
# The fixed part of a zip member's header, which ends with the lengths of its two variable parts.
_MEMBER_HEADER = struct.Struct("<26xHH")


def open_arrays(path: Path) -> Values:
    problem = f"{sample_name(path.relative_to(SNAPSHOT))} is not an .npz of plain arrays"
    hint = "Write it with numpy.savez(path, input_name=array), from plain arrays, not objects."
    with explained("samples", problem, hint, reads_samples=True), zipfile.ZipFile(path) as archive:
        return {
            member.filename.removesuffix(".npy"): _open_member(path, archive, member)
            for member in archive.infolist()
        }


def _open_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    if member.file_size <= MAX_LOADED_BYTES:
        with archive.open(member) as file:
            return np.lib.format.read_array(file)
    if member.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as file:
            file.seek(member.header_offset)
            file.seek(sum(_MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size))), 1)
            return _mapped(file)
    with archive.open(member) as packed, tempfile.TemporaryFile(dir=WORK) as unpacked:
        shutil.copyfileobj(packed, unpacked)
        unpacked.seek(0)
        return _mapped(unpacked)


def _mapped(file: IO[bytes]) -> Array:
    """The .npy that starts at the file's position."""
    npy = np.lib.format
    is_first_format = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_format else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    return np.asarray(np.memmap(file, dtype, "r", file.tell(), shape, "F" if is_fortran else "C"))


def release(array: Array) -> None:
    """Give back the pages of a mapped array, which count as this process's memory once read."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap):
        owner.madvise(mmap.MADV_DONTNEED)


def blocks(array: Array) -> Iterator[tuple[int, Array]]:
    """The array's rows, a few megabytes at a time, with the number of each block's first row."""
    step = max(_BLOCK_BYTES * len(array) // max(array.nbytes, 1), 1)
    for start in range(0, len(array), step):
        yield start, array[start : start + step]
        release(array)


def take_rows(array: Array, rows: Array) -> Array:
    """`array[rows]` for ascending `rows`. The result is mapped from a temporary file."""
    shape = (len(rows), *array.shape[1:])
    with tempfile.TemporaryFile(dir=WORK) as file:
        for start, block in blocks(array):
            first, end = np.searchsorted(rows, (start, start + len(block)))
            file.write(block[rows[first:end] - start].tobytes())
        if not file.tell():  # An empty file cannot be mapped.
            return np.empty(shape, array.dtype)
        file.flush()
        return np.asarray(np.memmap(file, array.dtype, "r", 0, shape))
