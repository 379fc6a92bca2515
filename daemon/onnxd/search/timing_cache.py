"""TensorRT's timings of kernels, which jobs share so that each build is quicker than the first."""

import contextlib
import shutil
from collections.abc import Iterator

from onnxd.executors.stages import Stages
from onnxd.messages import TIMING_CACHE

_MAX_FILES = 4  # There is one for each kind of GPU.
_MAX_FILE_BYTES = 200_000_000


@contextlib.contextmanager
def shared(stages: Stages) -> Iterator[None]:
    """Lend the daemon's cache to the job, and take back what the job's build has added."""
    daemon_cache, job_cache = stages.config.paths.timing_cache, stages.folder / TIMING_CACHE
    if daemon_cache.is_dir() and not job_cache.exists():
        shutil.copytree(daemon_cache, job_cache)
    yield
    daemon_cache.mkdir(parents=True, exist_ok=True)
    for file in sorted(job_cache.glob("*.timing"))[:_MAX_FILES]:
        if file.is_file() and file.stat().st_size < _MAX_FILE_BYTES:
            shutil.copyfile(file, job_cache / "draft")
            shutil.move(job_cache / "draft", daemon_cache / file.name)
