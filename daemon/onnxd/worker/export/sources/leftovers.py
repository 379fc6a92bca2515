"""What training leaves in a checkpoint: masks, factored weights, counters, and other weights."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from onnxd.worker.errors import listed

State = dict[str, torch.Tensor]
# What pruning, weight norm and other parametrizations make of a weight's name.
_REPARAMETRIZED_NAME = re.compile(r"parametrizations\.(\w+)\.original\d?$|_(orig|mask|g|v)$")
AVERAGED = re.compile(r"(?i)(^|[._])(ema|swa|averaged?)([._]|$)")
# Also the names of lists and of trainers' callbacks, such as "shadow_params" and "EMACallback".
_HOLDS_AVERAGE = re.compile(rf"{AVERAGED.pattern}|shadow_param|(?-i:EMA|Averag)")
NOT_WEIGHTS = re.compile(r"(?i)optim|sched|scaler|rng|callback|loops|hyper_param|^_")
_MAX_SEARCH_DEPTH = 5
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


def is_training_state(keys: Sequence[Any]) -> bool:
    """Whether these keys lead into the state of an optimizer or its kin, and not to an average."""
    names = [str(key) for key in keys]
    return any(map(NOT_WEIGHTS.search, names)) and not any(map(_HOLDS_AVERAGE.search, names))


def _is_weight(value: Any) -> bool:
    """A single number is a loss or a score."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() > 1


def _weight_sets(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The keys of each pickled module, and of each dictionary or list that holds weights."""
    if isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, list | tuple):
        children = dict(enumerate(value)).items()
    else:
        return
    is_module = isinstance(value, Mapping) and "_modules" in value
    holds_weights = is_module or any(_is_weight(child) for _, child in children)
    if holds_weights and not is_training_state(keys):
        yield keys
    if not is_module and len(keys) < _MAX_SEARCH_DEPTH:
        for key, child in children:
            yield from _weight_sets(child, (*keys, str(key)))


def unused_weights_notes(checkpoint: Any, used: str, choices: Sequence[str]) -> list[str]:
    """Name the checkpoint's weights other than those at the place `used`.

    `choices` are the places that the `weights` option can name.
    """
    averaged, others = [], []
    for keys in _weight_sets(checkpoint):
        place = ".".join(keys)
        if place == used or (place and used.startswith(f"{place}.")):
            continue
        if not place:  # Lone tensors beside the state dict, such as a mean to subtract.
            if "" not in choices:
                others += [str(key) for key in checkpoint if _is_weight(checkpoint[key])]
        elif _HOLDS_AVERAGE.search(place):
            averaged.append(place)
        else:
            others.append(place)
    notes = []
    for place in averaged[:1]:
        if place in choices:
            notes.append(f'The averaged weights were not used; weights = "{place}" chooses them.')
        else:
            notes.append(
                f'The averaged weights under "{place}" were not used. To publish them, copy them '
                "into the model and drop its state dict."
            )
    if others := others + averaged[1:]:
        notes.append(f"The checkpoint's other weights were left out: {listed(others)}.")
    return notes
