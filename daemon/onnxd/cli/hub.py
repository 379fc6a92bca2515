"""Download a model from the Hugging Face hub. The daemon itself never uses the network."""

import glob
import json
import os
import re
from pathlib import Path

from onnxd.messages import ADAPTER_CONFIG, StageError

PREFIX = "hf://"
_SUPPORT_FILES = [
    "*.json",
    "*.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "*.jinja",
    "additional_chat_templates/*.jinja",
    "?_Dense/*.safetensors",
    "?_LayerNorm/*.safetensors",
    "model_head.pkl",
]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]
_INDEX_ENDING = ".index.json"
# Only the first format that the repository has is downloaded. An index stands for its shards too.
_WEIGHT_FORMATS = (
    "model.safetensors",
    f"model.safetensors{_INDEX_ENDING}",
    "pytorch_model.bin",
    f"pytorch_model.bin{_INDEX_ENDING}",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.onnx*",
    "onnx/model.onnx*",
)
_MAX_REASON_LENGTH = 400


def download(address: str, folder: Path) -> tuple[Path, str]:
    """Return a drop in `folder`, made of links into the hub's cache, and "org/name@commit".

    For an adapter, "+org/base@commit" follows.
    """
    parsed = re.fullmatch(r"((?:\w[\w.-]*/)?(\w[\w.-]*))/?(?:@(.+))?", address.removeprefix(PREFIX))
    if not parsed:
        raise StageError("hub", f"{address} names no model.", "Write hf://org/name[@revision].")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    repository, name, revision = parsed.groups()
    try:
        cached, weights = _fetch(repository, revision)
    except ModuleNotFoundError as error:
        hint = 'Install onnxd\'s "huggingface" extra.'
        raise StageError("hub", f"{PREFIX} needs {error.name}.", hint) from error
    except Exception as error:
        raise _download_error(address, repository, error) from error
    if not weights:
        message = f"{address} has no weights under a name that transformers or timm loads."
        raise StageError("hub", message, "Download the model's file yourself, and submit that.")
    # Link only these files, since the cache may hold more from earlier downloads.
    patterns = (*_SUPPORT_FILES, "?_*/config.json")
    support = {file for pattern in patterns for file in cached.glob(pattern)}
    for file in {*weights, *(file for file in support if not file.name.endswith(_INDEX_ENDING))}:
        link = folder / name / file.relative_to(cached)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    origin = f"{repository}@{cached.name}"
    if weights[0].name.startswith("adapter") and (cached / ADAPTER_CONFIG).exists():
        adapter = json.loads((cached / ADAPTER_CONFIG).read_bytes())
        base = adapter["base_model_name_or_path"]
        if adapter.get("revision"):
            base += f"@{adapter['revision']}"
        base_folder, base_origin = download(base, folder / ".base")
        base_folder.rename(folder / name / "base")
        origin += f"+{base_origin}"
    return folder / name, origin


def _fetch(repository: str, revision: str | None) -> tuple[Path, list[Path]]:
    """The revision's folder in the cache, and its files of weights."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    if not os.isatty(2):
        disable_progress_bars()
    filters = {"allow_patterns": _SUPPORT_FILES, "ignore_patterns": _OTHER_RUNTIMES}
    cached = Path(snapshot_download(repository, revision=revision, **filters))
    for pattern in _WEIGHT_FORMATS:
        patterns = [pattern]
        if pattern.endswith(_INDEX_ENDING):
            if not (cached / pattern).exists():
                continue
            shards = json.loads((cached / pattern).read_bytes())["weight_map"].values()
            patterns += sorted({glob.escape(Path(shard).name) for shard in shards})
        snapshot_download(repository, revision=revision, allow_patterns=patterns)
        matches = [sorted(cached.glob(wanted)) for wanted in patterns]
        if all(matches):  # Some repositories keep the index of shards that they no longer have.
            return cached, [file for files in matches for file in files]
    return cached, []


def _download_error(address: str, repository: str, error: Exception) -> StageError:
    from huggingface_hub.errors import GatedRepoError

    # The first line of an HTTP error has only its status. The reason comes after it.
    reason = " ".join(str(error).split())[:_MAX_REASON_LENGTH]
    hint = "Check its name and the network; a private model needs `hf auth login`."
    if isinstance(error, GatedRepoError):
        hint = (
            f"The model is gated. Ask for access at https://huggingface.co/{repository}, and once "
            "that is granted, run `hf auth login` with the same account."
        )
    return StageError("hub", f"{address} cannot be downloaded: {reason}", hint)
