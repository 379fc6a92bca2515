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

_MAX_TEMPLATE_BYTES = 100_000_000
_MAX_TEMPLATES = 20
_CODE_OR_CONFIG = re.compile(r"\.(py|ya?ml|toml|npy|txt)$|config\.json$")


@contextlib.contextmanager
def shared(stages: Stages, options: Options) -> Iterator[None]:
    """Give the export the model's last template, and keep the template that the export leaves.

    The template is only an offer: the worker checks that it fits the new checkpoint.
    """
    folder = stages.config.paths.state / "templates"
    stored = folder / _template_name(stages, options)
    job_copy = stages.folder / TEMPLATE
    job_copy.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        shutil.copyfile(stored, job_copy)
    yield
    if job_copy.is_file() and job_copy.stat().st_size < _MAX_TEMPLATE_BYTES:
        folder.mkdir(exist_ok=True)
        shutil.move(job_copy, stored)
        newest_first = sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime)
        for old in newest_first[_MAX_TEMPLATES:]:
            old.unlink()


def _template_name(stages: Stages, options: Options) -> str:
    """The same for the jobs of one model that have the same code, configuration and options."""
    job = stages.job
    # Paths are left out, since a checkpoint's folder has a number in its name. So are files that
    # the model never reads, such as a trainer's state. A definition may read any JSON file.
    digests = []
    for name, sha in job.files.items():
        definition_may_read = job.drop.definition and name.endswith(".json")
        if (_CODE_OR_CONFIG.search(name) or definition_may_read) and not model_stem(name):
            digests.append(sha)
    return digest([__version__, job.drop.model, sorted(digests), options.model_dump()])
