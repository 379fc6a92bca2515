"""Which files go with a model: for the inbox, `submit` and `compare` alike."""

import functools
import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from onnxd.messages import (
    ADAPTER_CONFIG,
    ASSET_FOLDER,
    DISTRIBUTED_INDEX,
    HUB_WEIGHTS,
    Drop,
    hidden_by,
    is_asset,
)

# The names of each part, best first. A star stands for the model file's name without its ending.
# The names without a star serve all models in a folder.
PART_NAMES = {
    "definition": ("*.py", "model.py"),
    "options": ("*.toml", "onnxd.toml"),
    "samples": (
        *("*.npz", "*.samples", "samples.npz", "samples"),
        *("samples.csv", "samples.tsv", "samples.jsonl", "samples.xlsx", "samples.parquet"),
        *("*.csv", "*.tsv", "*.jsonl", "*.xlsx", "*.parquet", "samples.txt"),
    ),
}
# The last line is formats that we cannot read: their jobs fail with a way to convert them.
_MODEL = re.compile(
    r"(?i)(.+?)\.(onnx|pt|pth|ckpt|bin|safetensors|pt2|torchscript|jit|pth\.tar"
    r"|(?:safetensors|bin)\.index\.json|joblib|ubj"
    r"|h5|keras|pb|tflite|gguf|ort|engine|mlmodel|zip|tar|tar\.gz|tgz)$"
)
# Endings that data has too, and rarer formats. Such a file is a drop only if no other model is.
_POSSIBLE_MODEL = re.compile(
    r"(?i)(.+?)\.(pkl|pickle|sav|skops|th|t7|ptl|pte|hdf5|msgpack|ocdbt|ckpt\.index|ckpt-\d+\.index"
    r"|pdmodel|pdparams|caffemodel|params|weights|model|nemo|mar|cbm|xgb|bst|lgb|pmml|plan|trt"
    r"|ggml|llamafile|litertlm|dlc|rknn|mnn|etlt|7z|rar|tar\.(?:xz|bz2|zst)"
    r"|(?:onnx|pth?|ckpt|pkl|joblib|safetensors)\.(?:gz|xz|bz2|zst))$"
)
_DATA_NAME = re.compile(
    r"(?i)data|sample|label|vocab|token|spiece|sentencepiece|spm|scaler|history|config|args"
    r"|result|metric|cache|^(train|test|val|valid)\."
)
_PACKED_SAMPLES = re.compile(r"(?i)(.*[-_.])?samples\.(zip|tar|tar\.gz|tgz)")
_TRAINING_STATE = re.compile(
    r"(.*/)?((optimizer|scheduler|scaler|rng_state(_\d+)?|training_args)\.(?!onnx)\w+"
    r"|optim(izer)?(_\d+)?/([^/]+\.distcp|\.metadata))"
)


def model_stem(path: str) -> str | None:
    """A model file's name without its ending. None for any other file."""
    name = posixpath.basename(path)
    if name == DISTRIBUTED_INDEX:
        return "model"
    if match := _MODEL.match(name):
        return None if _PACKED_SAMPLES.fullmatch(name) else match[1]
    match = _POSSIBLE_MODEL.match(name)
    return match[1] if match and not _DATA_NAME.search(name) else None


def may_be_booster(path: str) -> bool:
    """LightGBM and XGBoost save models under the endings of samples and settings."""
    return path.lower().endswith((".txt", ".json"))


def source_stem(path: str) -> str:
    """As `model_stem`, of a file that is known to be a model."""
    return model_stem(path) or posixpath.splitext(posixpath.basename(path))[0]


def is_surely_model(path: str) -> bool:
    """Of a file that is taken for a model."""
    name = posixpath.basename(path)
    return name == DISTRIBUTED_INDEX or may_be_booster(name) or bool(_MODEL.match(name))


def is_training_state(path: str) -> bool:
    return bool(_TRAINING_STATE.fullmatch(path))


def is_samples_folder(name: str) -> bool:
    return name.lower().endswith(".samples")


def names_for(part: str, stem: str | None, in_folder: bool) -> list[str]:
    names = []
    for name in PART_NAMES[part]:
        if stem and name.startswith("*"):
            names.append(stem + name[1:])
        elif in_folder and not name.startswith("*"):
            names.append(name)
    return names


class PartFinder:
    def __init__(
        self, entries: Callable[[str], Mapping[str, bool]], is_part: Callable[[str], bool] = bool
    ) -> None:
        """`entries` gives the names in a folder, and whether each is a file.

        `is_part` says whether a file in a subfolder is what its name suggests.
        """
        self._entries = entries
        # A folder may hold thousands of models, and is searched once for them all.
        self._by_lower_case = functools.cache(
            lambda folder: {name.casefold(): name for name in sorted(entries(folder))}
        )
        self._assets = functools.cache(self._find_assets)
        self._holds_whole_model = functools.cache(self._find_whole_model)
        self._is_part = functools.cache(is_part)

    def complete(self, drop: Drop, folder: str) -> Drop:
        """Add the parts in `folder` that the drop lacks. A loose file's folder is ""."""
        stem: str | None = drop.model
        places = [folder]
        if folder:
            stem = source_stem(drop.source) if drop.kind == "file" else None
            beside = drop.source if drop.kind == "pretrained" else posixpath.dirname(drop.source)
            for step in beside.removeprefix(folder).split("/")[1:]:
                places.append(f"{places[-1]}/{step}")
        definition = None
        if drop.kind == "file" and not drop.source.lower().endswith(".onnx"):
            definition = drop.definition or self._find_nearest("definition", stem, places)
        return replace(
            drop,
            definition=definition,
            options=drop.options or self._find_nearest("options", stem, places),
            # In a run's own folder, samples/ is often what the model has generated.
            samples=drop.samples or self._find("samples", stem, folder),
            assets=self._nearest_assets(drop, places) if folder else (),
        )

    def _find(self, part: str, stem: str | None, folder: str) -> str | None:
        names, entries = names_for(part, stem, bool(folder)), self._entries(folder)
        found = [name for name in names if name in entries]
        if not found and part != "definition":
            spellings = self._by_lower_case(folder)
            found = [spellings[name] for name in map(str.casefold, names) if name in spellings]
        return posixpath.join(folder, found[0]) if found else None

    def _find_nearest(self, part: str, stem: str | None, places: list[str]) -> str | None:
        top, *inner = places
        paths = filter(None, (self._find(part, stem, place) for place in reversed(inner)))
        return next(filter(self._is_part, paths), None) or self._find(part, stem, top)

    def _nearest_assets(self, drop: Drop, places: list[str]) -> tuple[str, ...]:
        top, beside = places[0], places[-1]
        # Beside other models, as in diffusers' layout, a tokenizer/ may be another one's.
        owns_tokenizer = beside.endswith("/model") or ADAPTER_CONFIG in self._entries(beside)
        layers = [self._assets(drop.base)] if drop.base else []
        for place in places:
            if owns_tokenizer and "tokenizer" in self._entries(place):
                layers.append(self._assets(f"{place}/tokenizer"))
            own = self._assets(place)
            if place in (top, beside):
                layers.append(own)
            elif not self._holds_whole_model(place):
                layers.append({name: path for name, path in own.items() if self._is_part(path)})
        assets: dict[str, str] = {}
        for nearer in layers:
            assets = {name: assets[name] for name in assets.keys() - hidden_by(nearer)} | nearer
        return tuple(sorted(assets.values()))

    def _find_whole_model(self, folder: str) -> bool:
        names = filter(HUB_WEIGHTS.match, self._entries(folder))
        return any(not name.startswith("adapter_") for name in names)

    def _find_assets(self, folder: str) -> dict[str, str]:
        names = []
        for name, is_file in self._entries(folder).items():
            if is_file:
                names.append(name)
            elif ASSET_FOLDER.fullmatch(name):
                names += [f"{name}/{file}" for file in self._entries(f"{folder}/{name}")]
        return {name: f"{folder}/{name}" for name in filter(is_asset, names)}
