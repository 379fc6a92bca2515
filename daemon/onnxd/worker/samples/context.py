"""What a reader of samples knows about the model: its inputs, label names and assets."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.messages import SNAPSHOT, WORK, Port
from onnxd.worker.errors import listed
from onnxd.worker.values import Array

ASSETS = Path(WORK, "assets")


def gather_assets(assets: Sequence[str]) -> None:
    """Bring the tokenizer and preprocessor files, which may lie at two depths, into one folder."""
    ASSETS.mkdir(parents=True, exist_ok=True)
    for asset in assets:
        shutil.copyfile(Path(SNAPSHOT, asset), ASSETS / Path(asset).name)


def model_config() -> dict[str, Any]:
    path = ASSETS / "config.json"
    config = json.loads(path.read_bytes()) if path.exists() else {}
    return config if isinstance(config, dict) else {}


def npz_hint(inputs: Sequence[Port]) -> str:
    def shape(port: Port) -> str:
        dims = ["rows", *map(str, port.shape[1:])] if port.shape else []
        return f"[{', '.join(dims)}]" if port.shape is not None else "[any shape]"

    arrays = "; ".join(f"{port.name}: {port.type} {shape(port)}" for port in inputs)
    return f"Give real inputs in <name>.npz (samples.npz in a folder), with these arrays: {arrays}."


@dataclass
class Context:
    name: str
    inputs: Sequence[Port]
    classes: int | None
    # For images, the preprocessing that the architecture was trained with, if it is known.
    image_defaults: dict[str, Any] = field(default_factory=dict)
    label_names: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)

    def npz_hint(self) -> str:
        return npz_hint(self.inputs)

    def labels(self, given: Sequence[object]) -> Array | None:
        """Class indices from indices or the model's label names; None if they are of no use."""
        if self.classes is None or not len(given):
            return None
        config = model_config()
        known = config.get("id2label") or dict(
            enumerate(config.get("label_names") or self.label_names)
        )
        indices = {str(index): int(index) for index in range(self.classes)}
        indices |= {f"{index}.0": index for index in range(self.classes)}
        indices |= {"false": 0, "true": 1} if self.classes == 2 else {}
        # ImageNet's names are lists, such as "tench, Tinca tinca".
        for index, name in known.items():
            indices.setdefault(_plain(str(name).split(",")[0]), int(index))
        indices |= {_plain(name): int(index) for index, name in known.items()}
        if unknown := sorted({str(label) for label in given if _plain(label) not in indices}):
            self.notes.append(
                "The labels were ignored, as the model has no class "
                f"{listed([repr(u) for u in unknown], 3)}: "
                f"use its label names, or indices below {self.classes}."
            )
            return None
        return np.array([indices[_plain(label)] for label in given])


def _plain(label: object) -> str:
    text = str(label).strip().casefold().replace("_", " ")
    return str(int(text)) if text.isdecimal() else text
