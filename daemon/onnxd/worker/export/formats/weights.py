"""Find a model's weights in a checkpoint, and load them strictly."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from onnxd.messages import StageError
from onnxd.worker.errors import listed
from onnxd.worker.export.formats import departures, leftovers

State = dict[str, torch.Tensor]

_USUAL = ("", "state_dict", "model_state_dict", "model", "model_state", "net", "module", "weights")
_NOT_WEIGHTS = re.compile(r"(?i)optim|sched|scaler|rng|callback|loops|hyper_param|^_")
_QUANTIZED = re.compile(r"(zero_point|qweight|SCB|absmax)$")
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
        places = listed([repr(place) if place else "weights at its top" for place in found])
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

    have, wanted = ({*map(leftovers.plain_name, keys)} for keys in (state, expected))

    def merit(prefix: str) -> tuple[int, bool, int, str]:
        found = sum(prefix + key in have for key in wanted)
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
    """By names and shapes alone."""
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


def _load(module: torch.nn.Module, whole: State, notes: list[str]) -> list[str]:
    """Load it through the module's own hooks, and return what does not fit."""
    expected = tensors_of(module)
    state, outside = unwrap(whole, expected)
    state = leftovers.fold(state, expected, notes)
    # Layers rename or resize by the version that saved them: first today's, then the oldest.
    for versions in (getattr(module.state_dict(), "_metadata", None), None):
        given: Any = OrderedDict(state)
        given._metadata = versions
        try:
            missing, unexpected = module.load_state_dict(given, strict=False)
        except (RuntimeError, KeyError):
            continue
        loaded = {key: own for key, own in tensors_of(module).items() if key not in missing}
        idle: list[str] = []
        if not mismatches(loaded, leftovers.without_idle(unexpected + outside, idle), expected):
            notes += [*idle, *_casts(state, expected)]
            return []
    spare = leftovers.without_idle([key for key in state if key not in expected], [])
    state = {key: own for key, own in state.items() if key in expected or key in spare}
    problems = mismatches(state, leftovers.without_idle(outside, []), expected)
    return problems or ["its layers refuse them"]


def _casts(state: State, expected: State) -> Iterator[str]:
    shared = (key for key in state if key in expected and state[key].is_floating_point())
    pairs = {(state[key].dtype, expected[key].dtype) for key in shared}
    if narrow := {str(a) for a, b in pairs if a.itemsize < b.itemsize}:
        yield departures.widened(narrow)
    for a, b in sorted((str(a), str(b)) for a, b in pairs if a.itemsize > b.itemsize):
        yield f"Its {a} weights were rounded to {b}, the type that its definition builds."


def _refuse_quantized(whole: State, expected: State, name: str) -> None:
    state, _ = unwrap(whole, expected)
    floats = [key for key, own in expected.items() if own.is_floating_point()]
    keys = [k for k in floats if k in state and state[k].dtype in (torch.int8, torch.uint8)]
    if any(key not in state for key in floats) and len(state) < 2 * len(expected):
        keys += [key for key in state if key not in expected and _QUANTIZED.search(key)]
    if keys:
        raise departures.quantized(name, keys)


def load_strictly(module: torch.nn.Module, options: dict[str, State], name: str) -> list[str]:
    """Load the one state dict that fits, and return notes on it."""
    expected = tensors_of(module)
    if extra := [key for key in module.state_dict() if key not in expected]:
        if any("_packed_params" in key for key in extra):
            raise departures.quantized(name, extra)
        message = f"The model keeps state that is no tensor, which is not loaded: {listed(extra)}."
        raise StageError(
            "weights-mismatch", message, "Set it in build_model(), or export to ONNX yourself."
        )
    fitting: dict[str, list[str]] = {}
    problems = {}
    for place, whole in reversed(options.items()):  # The likeliest is loaded last.
        if found := _load(module, whole, notes := list[str]()):
            problems[place] = len(unwrap(whole, expected)[0].keys() & expected.keys()), found
        else:
            fitting = {place: notes} | fitting
    _refuse_quantized(options[next(iter(fitting or options))], expected, name)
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
    if place != next(iter(options)):
        _load(module, options[place], [])
    averaged = [p for p in options if p != place and _AVERAGE.search(p)]
    averaged += [key.split(".")[0] for key in options[place] if _AVERAGE.search(key.split(".")[0])]
    if averaged and not _AVERAGE.search(place):
        fitting[place].append(
            f'The averaged weights were not used; weights = "{averaged[0]}" chooses them.'
        )
    return fitting[place]
