"""What training leaves in a state dict: masks, factored weights, a loss and counters."""

import re
from collections.abc import Mapping

import torch

from onnxd.worker.errors import listed

State = dict[str, torch.Tensor]
_FORMS = re.compile(r"parametrizations\.(\w+)\.original\d?$|_(orig|mask|g|v)$")
# The names of a weight's magnitude and direction, as PyTorch has had them.
_NORMED = (
    ("{}{}_g", "{}{}_v"),
    ("{}parametrizations.{}.original0", "{}parametrizations.{}.original1"),
)
_IDLE = {
    "A loss's weights": re.compile(
        r"(?i)(^|\.)(\w+_)?(criteri(on|a)|loss(es)?)(_?(fn|func\w*|module))?\d*\."
    ),
    "A profiler's counters": re.compile(r"(^|\.)total_(ops|params)$"),
}


def plain_name(key: str) -> str:
    return _FORMS.sub(lambda found: found[1] or "", key)


def fold(state: State, expected: Mapping[str, object], notes: list[str]) -> State:
    """Bring pruned and normed weights into the form in which the model holds them."""
    state, pruned = dict(state), []
    for name in dict.fromkeys(plain_name(key) for key in state if key not in expected):
        pair = f"{name}_orig", f"{name}_mask"
        if name in expected and name not in state and all(key in state for key in pair):
            state[name] = state.pop(pair[0]) * state.pop(pair[1])
            pruned.append(name)
        owner, dot, own = name.rpartition(".")
        old, new = ([form.format(owner + dot, own) for form in forms] for forms in _NORMED)
        for keys in (keys for keys in (old, new) if all(key in state for key in keys)):
            if name in expected and name not in state:
                g, v = map(state.pop, keys)
                axis = next((axis for axis, size in enumerate(g.shape) if size > 1), 0)
                state[name] = v * (g / torch.norm_except_dim(v, 2, axis if g.ndim else -1))
            elif old[0] in expected:  # PyTorch's own hook only reads old names into new ones.
                state |= dict(zip(old, map(state.pop, keys), strict=True))
    if pruned:
        notes.append(f"Pruning masks were applied to {listed(pruned, 3)}.")
    return state


def without_idle(keys: list[str], notes: list[str]) -> list[str]:
    """Of keys that the model has no place for, those that may matter."""
    for what, pattern in _IDLE.items():
        if idle := list(filter(pattern.search, keys)):
            notes.append(f"{what} were left out: {listed(idle, 3)}.")
            keys = [key for key in keys if key not in idle]
    return keys
