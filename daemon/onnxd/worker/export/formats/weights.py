"""Find a model's weights in a checkpoint, and load them strictly."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from onnxd.messages import StageError
from onnxd.worker.errors import listed

State = dict[str, torch.Tensor]

_USUAL = ("", "state_dict", "model_state_dict", "model", "model_state", "net", "module", "weights")
_NOT_WEIGHTS = re.compile(r"(?i)optim|sched|scaler|rng|callback|loops|hyper_param|^_")
_AVERAGE = re.compile(r"(?i)(^|[._])(ema|swa|averaged?)([._]|$)")


def state_dicts(checkpoint: Any, place: str = "", depth: int = 0) -> Iterator[tuple[str, State]]:
    """Each dictionary of tensors, with the dotted place where it lies."""
    if not isinstance(checkpoint, Mapping) or "_modules" in checkpoint or depth > 3:
        return
    tensors = {
        str(key).replace("_orig_mod.", ""): value
        for key, value in checkpoint.items()
        if isinstance(value, torch.Tensor)
    }
    nested = [
        found
        for key, value in checkpoint.items()
        if not _NOT_WEIGHTS.search(str(key))
        for found in state_dicts(value, f"{place}.{key}".lstrip("."), depth + 1)
    ]
    # A lone tensor beside nested weights is a loss or a score.
    if tensors and (not nested or any("." in key for key in tensors)):
        yield place, tensors
    yield from nested


def _under(state: State, prefix: str) -> State:
    return {
        key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
    }


def choose(checkpoint: Any, wanted: str | None, name: str) -> dict[str, State]:
    """The state dicts that may be the model's, by place: the `weights` option's, or the usual."""
    found = dict(state_dicts(checkpoint))
    if not found:
        hint = "Save the weights with torch.save(model.state_dict(), path)."
        raise StageError("no-weights", f"{name} holds no named tensors.", hint)
    if wanted is not None:
        if wanted in found:
            return {wanted: found[wanted]}
        for place, state in found.items():
            if part := _under(state, f"{wanted.removeprefix(f'{place}.')}."):
                return {wanted: part}
        places = listed([repr(place) for place in found])
        message = f'{name} has nothing under weights = "{wanted}"; it has {places}.'
        raise StageError("options", message, "Correct `weights` in the options file.")
    return dict(sorted(found.items(), key=lambda item: _preference(item[0])))


def _preference(place: str) -> tuple[bool, int]:
    return bool(_AVERAGE.search(place)), _USUAL.index(place) if place in _USUAL else len(_USUAL)


def unwrap(state: State, expected: Mapping[str, Any]) -> tuple[State, list[str]]:
    """Remove the prefix under which most expected keys lie. Also return the keys outside it."""
    prefixes = {
        "".join(key.split(".", depth)[i] + "." for i in range(depth))
        for key in state
        for depth in range(min(key.count("."), 4) + 1)
    }

    def merit(prefix: str) -> tuple[int, bool, int, str]:
        found = sum(prefix + key in state for key in expected)
        return found, not _AVERAGE.search(prefix), -len(prefix), prefix

    prefix = max(prefixes, key=merit)
    outside = [key for key in state if not key.startswith(prefix) and not _AVERAGE.search(key)]
    inside = {
        k: v
        for k, v in _under(state, prefix).items()
        if k in expected or not (_AVERAGE.match(k) or k == "n_averaged")
    }
    return inside, outside


def mismatches(state: State, outside: list[str], expected: State) -> list[str]:
    # safetensors stores a tied weight under one of its names only.
    loaded = {id(tensor) for key, tensor in expected.items() if key in state}
    missing = [
        key
        for key, tensor in expected.items()
        if key not in state and id(tensor) not in loaded and not key.endswith("num_batches_tracked")
    ]
    unexpected = [key for key in state if key not in expected] + outside
    resized = [
        f"{key} ({list(state[key].shape)} for the model's {list(tensor.shape)})"
        for key, tensor in expected.items()
        if key in state
        and not torch.nn.parameter.is_lazy(tensor)
        and state[key].shape != tensor.shape
    ]
    problems = {"missing": missing, "unexpected": unexpected, "of another shape": resized}
    return [f"{kind}: {listed(keys)}" for kind, keys in problems.items() if keys]


def tensors_of(module: torch.nn.Module) -> State:
    return {
        k: v for k, v in module.state_dict(keep_vars=True).items() if isinstance(v, torch.Tensor)
    }


def load_strictly(module: torch.nn.Module, options: dict[str, State], name: str) -> list[str]:
    """Load the one state dict that fits, and return notes on the choice."""
    expected = tensors_of(module)
    fitting, problems = {}, {}
    for place, whole in options.items():
        state, outside = unwrap(whole, expected)
        if found := mismatches(state, outside, expected):
            problems[place] = len(state.keys() & expected.keys()), found
        else:
            fitting[place] = state
    if not fitting:
        _, nearest = max(problems.values(), key=lambda problem: problem[0])
        raise StageError(
            "weights-mismatch",
            f"The weights in {name} do not fit the model: {'; '.join(nearest)}.",
            "Build the model as it was trained. If it is one part of the checkpoint, name that "
            'part in the options file, such as weights = "state_dict.model".',
        )
    place, *others = fitting
    if place not in _USUAL and any(_preference(other) == _preference(place) for other in others):
        message = f"{name} holds several sets of weights that fit: {listed(list(fitting))}."
        raise StageError(
            "ambiguous", message, f'Choose one in the options file: weights = "{place}"'
        )
    # The module's own dictionary carries the versions by which some layers read their weights.
    complete = module.state_dict()
    if extra := [key for key in complete if key not in expected]:
        message = f"The model keeps state that is no tensor, which is not loaded: {listed(extra)}."
        raise StageError(
            "weights-mismatch", message, "Set it in build_model(), or export to ONNX yourself."
        )
    complete.clear()
    complete.update(fitting[place])
    module.load_state_dict(complete, strict=False)
    averaged = [p for p in options if p != place and _AVERAGE.search(p)]
    averaged += [key.split(".")[0] for key in options[place] if _AVERAGE.search(key.split(".")[0])]
    if averaged and not _AVERAGE.search(place):
        return [f'The averaged weights were not used; weights = "{averaged[0]}" chooses them.']
    return []
