"""Hold a version's files, so that a loaded model goes on working after they are deleted."""

import contextlib
import mmap
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

# A generator's graphs share this weights file. Any other graph's is named after it.
_SHARED_WEIGHTS = "model.onnx.data"


def _mapped(path: Path) -> Any:
    """A read-only mapping takes no memory until it is read, and outlives the file's name."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == 0:  # An empty file cannot be mapped.
            return b""
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _remove_scratch(folder: str, creator_pid: int) -> None:
    if os.getpid() == creator_pid:  # A forked child leaves the folder to its parent.
        shutil.rmtree(folder, ignore_errors=True)


class GraphFile:
    """A graph with its weights. An engine that opens it after `load` reads these mappings.

    `root` is the version's folder, and `cache` a copy of what a provider has compiled.
    """

    def __init__(self, path: Path, root: Path, has_cache: bool = False) -> None:
        self.path, self.root = path, root
        self.contents = _mapped(path)
        self.weights_files = {
            name: _mapped(path.with_name(name))
            for name in (f"{path.name}.data", _SHARED_WEIGHTS)
            if path.with_name(name).is_file()
        }
        paths = [path, *map(path.with_name, self.weights_files)]
        self._statuses = {file: file.stat() for file in paths}
        self.cache: Path | None = None
        if has_cache:
            # A copy, because a provider may write to its cache, and a version never changes.
            scratch = tempfile.mkdtemp(prefix="onnxd-")
            weakref.finalize(self, _remove_scratch, scratch, os.getpid())
            self.cache = Path(shutil.copytree(path.parent / "cache", Path(scratch, "cache")))

    def _still_on_disk(self) -> dict[Path, os.stat_result]:
        """The mapped files that their paths still name, with their present status."""
        found = {}
        for path, mapped in self._statuses.items():
            with contextlib.suppress(OSError):
                if os.path.samestat(status := path.stat(), mapped):
                    found[path] = status
        return found

    def is_on_disk(self) -> bool:
        return self._still_on_disk().keys() == self._statuses.keys()

    def is_overwritten(self) -> bool:
        """Whether a file was written to, as `cp` over it does. Its mapping then shows that too."""
        return any(
            status.st_mtime_ns != self._statuses[path].st_mtime_ns
            for path, status in self._still_on_disk().items()
        )

    def release_pages(self) -> None:
        """Once an engine has read the mappings, stop counting them as this process's memory."""
        for mapping in (self.contents, *self.weights_files.values()):
            if hasattr(mapping, "madvise"):
                mapping.madvise(mmap.MADV_DONTNEED)


class TokenizerFile:
    """A version's tokenizer.json. It is parsed at first use, since `run` needs no tokenizers."""

    def __init__(self, root: Path) -> None:
        self._json = (root / "portable/tokenizer.json").read_bytes()
        self._tokenizers: dict[tuple[int | None, int, str], Any] = {}

    def get(self, max_length: int | None = None, stride: int = 0, side: str = "right") -> Any:
        """A tokenizer that never pads, and cuts at `max_length` if there is one.

        With a `stride`, what a pair's second text has too much of goes into further windows.
        """
        if (max_length, stride, side) not in self._tokenizers:
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_buffer(self._json)
            tokenizer.no_padding()
            if max_length is None:
                tokenizer.no_truncation()
            else:
                strategy = "only_second" if stride else "longest_first"
                tokenizer.enable_truncation(
                    max_length, stride=stride, strategy=strategy, direction=side
                )
            self._tokenizers[max_length, stride, side] = tokenizer
        return self._tokenizers[max_length, stride, side]
