"""A sharded checkpoint of torch.distributed.checkpoint, as FSDP saves one.

PyTorch's reader unpickles the index in full. This reader runs nothing that the index names.
"""

import io
import math
from pathlib import Path
from typing import Any

import torch

from onnxd.messages import StageError
from onnxd.worker.errors import explained
from onnxd.worker.export.sources import leftovers, shown, unpickle

_CONVERT_HINT = (
    "Copy the whole folder again, or make one file of it with "
    "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`."
)


def read_distributed(index: Path) -> Any:
    """The checkpoint as it was given to `save`, with whole tensors, and without an optimizer's."""
    problem = f"The .distcp checkpoint in {shown(index.parent)} cannot be read"
    with explained("corrupt", problem, _CONVERT_HINT):
        metadata = unpickle.load_inert_pickle(index)
        locations = {}
        for chunk, location in metadata["storage_data"].items():
            locations[chunk["fqn"], tuple(chunk.get("offset") or ())] = location
        # For each flattened name, the keys that led to it in the nested checkpoint.
        key_paths = metadata.get("planner_data") or {}
        checkpoint: dict[Any, Any] = {}
        for name, entry in metadata["state_dict_metadata"].items():
            *parents, key = key_paths.get(name, (name,))
            if "chunks" not in entry or leftovers.is_training_state(parents):
                continue
            holder = checkpoint
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[key] = _join_chunks(index.parent, name, entry, locations)
        return _restore_lists(checkpoint)


def _join_chunks(folder: Path, name: str, entry: Any, locations: dict[Any, Any]) -> torch.Tensor:
    if sum(math.prod(chunk["sizes"]) for chunk in entry["chunks"]) != math.prod(entry["size"]):
        raise ValueError(f"its shards do not add up to {name}")
    whole = None
    for chunk in entry["chunks"]:
        part = _read_chunk(folder, locations[name, tuple(chunk["offsets"])])
        if whole is None:
            whole = torch.zeros(entry["size"], dtype=part.dtype)
        spans = zip(chunk["offsets"], chunk["sizes"], strict=True)
        whole[tuple(slice(start, start + size) for start, size in spans)] = part
    return torch.zeros(entry["size"]) if whole is None else whole


def _read_chunk(folder: Path, location: Any) -> Any:
    shard = folder / Path(location["relative_path"]).name
    if not shard.is_file():
        raise StageError("missing-part", f"{shown(shard)} is missing.", "Add it to the drop.")
    if location.get("transform_descriptors"):
        raise ValueError("its shards are compressed or encrypted")
    with shard.open("rb") as file:
        file.seek(location["offset"])
        return unpickle.load_inert(io.BytesIO(file.read(location["length"])))


def _restore_lists(value: Any) -> Any:
    """The items of a list have their positions as keys."""
    if not isinstance(value, dict):
        return value
    if value and all(isinstance(key, int) for key in value):
        return [_restore_lists(value[key]) for key in sorted(value)]
    return {key: _restore_lists(item) for key, item in value.items()}
