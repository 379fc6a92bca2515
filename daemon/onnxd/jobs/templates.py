"""Each model's last captured graph, kept for a checkpoint that differs only in its weights."""

import contextlib
import re
import shutil
from collections.abc import Iterator

from onnxd import __version__
from onnxd.config import Options
from onnxd.executors.stages import Stages
from onnxd.files import digest
from onnxd.inbox.parts import model_stem
from onnxd.messages import TEMPLATE

_MAX_BYTES, _KEPT = 100_000_000, 20


@contextlib.contextmanager
def shared(stages: Stages, options: Options) -> Iterator[None]:
    job, own = stages.job, stages.folder / TEMPLATE
    # A checkpoint's folder has a number in its name, and files that the model never reads.
    describes = re.compile(
        r"\.(py|ya?ml|toml|npy|txt)$|config\.json$" + r"|\.json$" * bool(job.drop.definition)
    )
    parts = sorted(
        sha for name, sha in job.files.items() if describes.search(name) and not model_stem(name)
    )
    folder = stages.config.paths.state / "templates"
    kept = folder / digest([__version__, job.drop.model, parts, options.model_dump()])
    own.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        shutil.copyfile(kept, own)
    yield
    if own.is_file() and own.stat().st_size < _MAX_BYTES:
        folder.mkdir(exist_ok=True)
        shutil.move(own, kept)
        for old in sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime)[_KEPT:]:
            old.unlink()
