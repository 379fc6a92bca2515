"""TensorRT's timings of kernels, which jobs share so that each build is quicker than the first."""

import contextlib
import shutil
from collections.abc import Iterator

from onnxd.executors.stages import Stages
from onnxd.messages import TIMING_CACHE

_MAX_BYTES = 200_000_000


@contextlib.contextmanager
def shared(stages: Stages) -> Iterator[None]:
    common, own = stages.config.paths.timing_cache, stages.folder / TIMING_CACHE
    if common.is_dir() and not own.exists():
        shutil.copytree(common, own)
    yield
    common.mkdir(parents=True, exist_ok=True)
    for file in sorted(own.glob("*.timing"))[:4]:  # One for each kind of GPU.
        if file.is_file() and file.stat().st_size < _MAX_BYTES:
            shutil.copyfile(file, own / "draft")
            shutil.move(own / "draft", common / file.name)
