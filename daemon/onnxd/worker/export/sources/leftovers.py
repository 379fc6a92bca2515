"""What training leaves in a state dict: masks, factored weights, a loss and counters."""

import re
from collections.abc import Mapping

import torch

from onnxd.worker.errors import listed

State = dict[str, torch.Tensor]
# What pruning, weight norm and other parametrizations make of a weight's name.
_REPARAMETRIZED_NAME = re.compile(r"parametrizations\.(\w+)\.original\d?$|_(orig|mask|g|v)$")
_TRAINING_ONLY_KEYS = {
    "A loss's weights": re.compile(
        r"(?i)(^|\.)(\w+_)?(criteri(on|a)|loss(es)?)(_?(fn|func\w*|module))?\d*\."
    ),
    "A profiler's counters": re.compile(r"(^|\.)total_(ops|params)$"),
}


def plain_name(key: str) -> str:
    """The name that a weight had before it was pruned or normalized."""
    return _REPARAMETRIZED_NAME.sub(lambda match: match[1] or "", key)


def _weight_norm_keys(name: str) -> tuple[list[str], list[str]]:
    """The keys of a weight's magnitude and direction: in PyTorch's old naming, and in its new."""
    layer, dot, weight = name.rpartition(".")
    stem = f"{layer}{dot}parametrizations.{weight}"
    return [f"{name}_g", f"{name}_v"], [f"{stem}.original0", f"{stem}.original1"]


def _from_weight_norm(magnitude: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
    if magnitude.ndim:
        axis = next((axis for axis, size in enumerate(magnitude.shape) if size > 1), 0)
    else:
        axis = -1  # One norm, over the whole weight.
    return direction * (magnitude / torch.norm_except_dim(direction, 2, axis))


def fold(state: State, expected: Mapping[str, object], notes: list[str]) -> State:
    """Bring pruned and weight-normalized weights into the form in which the model holds them."""
    state = dict(state)
    pruned = []
    for name in dict.fromkeys(plain_name(key) for key in state if key not in expected):
        original, mask = f"{name}_orig", f"{name}_mask"
        if name in expected and name not in state and original in state and mask in state:
            state[name] = state.pop(original) * state.pop(mask)
            pruned.append(name)
        old_keys, new_keys = _weight_norm_keys(name)
        for keys in (old_keys, new_keys):
            if not all(key in state for key in keys):
                continue
            if name in expected and name not in state:
                state[name] = _from_weight_norm(state.pop(keys[0]), state.pop(keys[1]))
            elif old_keys[0] in expected:  # PyTorch renames old keys to new, but not the reverse.
                for old_key, key in zip(old_keys, keys, strict=True):
                    state[old_key] = state.pop(key)
    if pruned:
        notes.append(f"Pruning masks were applied to {listed(pruned, 3)}.")
    return state


def without_training_keys(keys: list[str], notes: list[str]) -> list[str]:
    """Remove the keys that only training uses, with a note for each kind."""
    for description, pattern in _TRAINING_ONLY_KEYS.items():
        if unused := list(filter(pattern.search, keys)):
            notes.append(f"{description} were left out: {listed(unused, 3)}.")
            keys = [key for key in keys if key not in unused]
    return keys
