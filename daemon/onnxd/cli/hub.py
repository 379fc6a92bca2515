"""Download a model from the Hugging Face hub. The daemon itself never uses the network."""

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
    "?_Dense/*.safetensors",
    "?_LayerNorm/*.safetensors",
    "model_head.pkl",
]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]
# Only the first format that the repository has is downloaded.
_WEIGHT_FORMATS = (
    ["model.safetensors", "model-*-of-*.safetensors"],
    ["pytorch_model.bin", "pytorch_model-*-of-*.bin"],
    ["adapter_model.safetensors", "adapter_model.bin"],
    ["model.onnx*"],
    ["onnx/model.onnx*"],
)


def download(address: str, folder: Path) -> tuple[Path, str]:
    """Return a drop in `folder`, made of links into the hub's cache, and "org/name@commit"."""
    found = re.fullmatch(r"((?:\w[\w.-]*/)?(\w[\w.-]*))/?(?:@(.+))?", address.removeprefix(PREFIX))
    if not found:
        raise StageError("hub", f"{address} names no model.", "Write hf://org/name[@revision].")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    repository, name, revision = found.groups()
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        if not os.isatty(2):
            disable_progress_bars()
        filters = {"allow_patterns": _SUPPORT_FILES, "ignore_patterns": _OTHER_RUNTIMES}
        cached = Path(snapshot_download(repository, revision=revision, **filters))
        for weights in _WEIGHT_FORMATS:
            snapshot_download(repository, revision=revision, allow_patterns=weights)
            if any(any(cached.glob(pattern)) for pattern in weights):
                break
    except ModuleNotFoundError as error:
        hint = 'Install onnxd\'s "huggingface" extra.'
        raise StageError("hub", f"{PREFIX} needs {error.name}.", hint) from error
    except Exception as error:
        message = f"{address} cannot be downloaded: {str(error).strip().splitlines()[0][:200]}"
        hint = "Check its name and the network; a private model needs `hf auth login`."
        raise StageError("hub", message, hint) from error
    # Link only these files, since the cache may hold more from earlier downloads.
    for pattern in (*_SUPPORT_FILES, "?_*/config.json", *weights):
        for file in cached.glob(pattern):
            link = folder / name / file.relative_to(cached)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    if weights[0].startswith("adapter") and (cached / ADAPTER_CONFIG).exists():
        base = json.loads((cached / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
        base_folder, _ = download(base, folder / ".base")
        base_folder.rename(folder / name / "base")
    return folder / name, f"{repository}@{cached.name}"
