"""What a reader of samples knows about the model: its inputs, label names and assets."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxd.messages import SNAPSHOT, VOCABULARY, WORK, Port, asset_name, sample_name
from onnxd.runtime.table import Table
from onnxd.worker.errors import explained

ASSETS = Path(WORK, "assets")


def gather_assets(assets: Sequence[str]) -> None:
    """Bring the tokenizer and preprocessor files, which may lie at two depths, into one folder."""
    ASSETS.mkdir(parents=True, exist_ok=True)
    for asset in assets:
        target = ASSETS / asset_name(asset)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(Path(SNAPSHOT, asset), target)


def file_name(path: Path) -> str:
    """How a message names a file of samples."""
    return sample_name(path.relative_to(SNAPSHOT))


def has_tokenizer() -> bool:
    return any(VOCABULARY.match(file.name) for file in ASSETS.glob("*"))


def has_processor() -> bool:
    return any(ASSETS.glob("*processor_config.json"))


def read_json(name: str) -> Any:
    """None if the drop has no such file."""
    with explained("corrupt", f"{name} is not valid JSON", "Correct it, or copy it again."):
        path = ASSETS / name
        return json.loads(path.read_bytes()) if path.exists() else None


def model_config(name: str = "config.json") -> dict[str, Any]:
    config = read_json(name)
    return config if isinstance(config, dict) else {}


def lone_tokenizer_setting(name: str) -> dict[str, Any]:
    """The "truncation" or "padding" of a tokenizer.json that came with no configuration."""
    is_lone = not any(ASSETS.glob("*config.json"))
    return (is_lone and model_config("tokenizer.json").get(name)) or {}


def npz_hint(inputs: Sequence[Port]) -> str:
    def shape(port: Port) -> str:
        dims = ["rows", *map(str, port.shape[1:])] if port.shape else []
        return f"[{', '.join(dims)}]" if port.shape is not None else "[any shape]"

    arrays = "; ".join(f"{port.name}: {port.type} {shape(port)}" for port in inputs)
    return f"Give real inputs in <name>.npz (samples.npz in a folder), with these arrays: {arrays}."


@dataclass
class Context:
    # The samples' path in the snapshot.
    path: str
    inputs: Sequence[Port]
    classes: int | None
    # For images, the preprocessing that the architecture was trained with, if it is known.
    image_defaults: dict[str, Any] = field(default_factory=dict)
    label_names: Sequence[str] = ()
    # How many numbers the model's first output has for each sample, and the `task` option.
    width: int | None = None
    task: str = "auto"
    # Of a longer table, only about so many rows are kept.
    max_rows: int | None = None
    notes: list[str] = field(default_factory=list)
    # What fills each optional input that the samples lack.
    defaults: dict[str, int] = field(default_factory=dict)
    # The columns of its inputs, if a row of a table can fill those.
    table: Table | None = None

    @property
    def name(self) -> str:
        return sample_name(self.path)

    def npz_hint(self) -> str:
        return npz_hint(self.inputs)
