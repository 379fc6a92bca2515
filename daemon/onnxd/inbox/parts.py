"""Which files go with a model: for the inbox, `submit` and `compare` alike."""

import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from onnxd.messages import MODULE_FOLDER, Drop

# For each part: its endings after the model's own name, then its names for a whole folder.
PARTS = {
    "definition": ((".py",), ("model.py",)),
    "options": ((".toml",), ("onnxd.toml",)),
    "samples": (
        (".npz", ".samples"),
        ("samples.npz", "samples", *(f"samples.{end}" for end in ("csv", "tsv", "jsonl"))),
    ),
}
# The last line is formats that we cannot read: their jobs fail with a way to convert them.
_MODEL = re.compile(
    r"(?i)(.+?)\.(onnx|pt|pth|ckpt|bin|safetensors|pt2|torchscript|jit|pth\.tar"
    r"|(?:safetensors|bin)\.index\.json"
    r"|h5|keras|pb|tflite|gguf|joblib|ort|engine|mlmodel|zip|tar|tar\.gz|tgz)$"
)
_ASSET = re.compile(
    r"(?!.*\.py.?$|adapter_config)(modules\.json|config_sentence_transformers\.json|"
    r"(\w+_)?config\.json|tokenizer\.\w+|vocab\.\w+|merges\.txt|special_tokens_map\.json"
    r"|added_tokens\.json|normalizer\.json|[\w.]+\.(model|spm|tiktoken)|chat_template\.jinja)$"
)


def model_stem(path: str) -> str | None:
    match = _MODEL.match(posixpath.basename(path))
    return match[1] if match else None


def with_parts(drop: Drop, folder: str, entries: Callable[[str], Mapping[str, bool]]) -> Drop:
    """Add the parts in `folder` that the drop lacks. A loose file's folder is "", the inbox.

    `entries` gives the names in a folder, and whether each is a file.
    """
    stem = (model_stem(drop.source) if drop.kind == "file" else None) if folder else drop.model
    found: dict[str, Any] = {}
    for part, (endings, shared) in PARTS.items():
        names = [*(stem + end for end in endings if stem), *(shared if folder else ())]
        paths = (posixpath.join(folder, name) for name in names if name in entries(folder))
        found[part] = getattr(drop, part) or next(paths, None)
    if drop.kind != "file" or drop.source.lower().endswith(".onnx"):
        found["definition"] = None
    # Tokenizer and preprocessor files: those beside the model win over those of the whole drop.
    beside = drop.source if drop.kind == "pretrained" else posixpath.dirname(drop.source)
    assets = {
        name: f"{place}/{name}"
        for place in ((drop.base or folder, folder, beside) if folder else ())
        for name, is_file in entries(place).items()
        if is_file and _ASSET.match(name)
    }
    for place in (folder, beside) if folder else ():
        for module in (
            n for n, is_file in entries(place).items() if MODULE_FOLDER.fullmatch(n) and not is_file
        ):
            own = entries(f"{place}/{module}").keys() & {"config.json", "model.safetensors"}
            assets |= {f"{module}/{name}": f"{place}/{module}/{name}" for name in own}
    return replace(drop, assets=tuple(sorted(assets.values())), **found)
