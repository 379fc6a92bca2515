"""Find a model's weights in a checkpoint, and load them strictly."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from onnxd.messages import StageError
from onnxd.worker.errors import listed
from onnxd.worker.export.sources import leftovers
from onnxd.worker.export.sources.leftovers import AVERAGED, NOT_WEIGHTS
from onnxd.worker.export.torch import departures

State = leftovers.State

# A place is the dotted path of keys at which a checkpoint holds a state dict. The likeliest first:
_USUAL_PLACES = (
    "",
    "state_dict",
    "model_state_dict",
    "model",
    "model_state",
    "net",
    "module",
    "weights",
)
_QUANTIZATION_KEY = re.compile(r"(zero_point|qweight|SCB|absmax)$")
_MAX_NESTING_DEPTH = 3
_MAX_PREFIX_PARTS = 4


def state_dicts(checkpoint: Any, place: str = "", depth: int = 0) -> Iterator[tuple[str, State]]:
    """Each dictionary of tensors in the checkpoint, with its place."""
    if (
        not isinstance(checkpoint, Mapping)
        or "_modules" in checkpoint
        or depth > _MAX_NESTING_DEPTH
    ):
        return
    tensors = {
        str(key).replace("_orig_mod.", ""): value
        for key, value in checkpoint.items()
        if isinstance(value, torch.Tensor)
    }
    nested: list[tuple[str, State]] = []
    for key, value in checkpoint.items():
        if not NOT_WEIGHTS.search(str(key)):
            nested += state_dicts(value, f"{place}.{key}".lstrip("."), depth + 1)
    # Beside nested weights, a tensor with an undotted name is a loss or a score.
    if tensors and (not nested or any("." in key for key in tensors)):
        yield place, tensors
    yield from nested


def _under_prefix(state: State, prefix: str) -> State:
    return {
        key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
    }


def choose(checkpoint: Any, wanted: str | None, name: str) -> dict[str, State]:
    """The state dicts that may be the model's, by place, the likeliest first.

    If the `weights` option is set, as `wanted`, only the state dict that it names is returned.
    """
    states = dict(state_dicts(checkpoint))
    if not states:
        hint = "Save the weights with torch.save(model.state_dict(), path)."
        raise StageError("no-weights", f"{name} holds no named tensors.", hint)
    if wanted is None:
        return {place: states[place] for place in sorted(states, key=_place_rank)}
    if wanted in states:
        return {
            wanted: _averaged_half(states[wanted]) if AVERAGED.search(wanted) else states[wanted]
        }
    for place, state in states.items():
        prefix = wanted.removeprefix(f"{place}.")
        if part := _under_prefix(state, f"{prefix}."):
            return {wanted: part}
    places = listed([repr(place) if place else "weights at its top" for place in states])
    raise not_found(name, wanted, places)


def not_found(name: str, wanted: str, held: str) -> StageError:
    message = f'{name} has nothing under weights = "{wanted}"; it has {held}.'
    return StageError("options", message, "Correct `weights` in the options file, or remove it.")


def _averaged_half(state: State) -> State:
    """A wrapper that averages weights may hold both: ema_model and online_model in ema-pytorch."""
    in_layers = [key for key in state if "." in key]
    averaged = {key: state[key] for key in in_layers if AVERAGED.search(key.partition(".")[0])}
    return averaged if averaged and 2 * len(averaged) >= len(in_layers) else state


def _place_rank(place: str) -> tuple[bool, int]:
    """The usual places sort first, and averaged weights last."""
    rank = _USUAL_PLACES.index(place) if place in _USUAL_PLACES else len(_USUAL_PLACES)
    return bool(AVERAGED.search(place)), rank


def unwrap(state: State, expected: Mapping[str, Any]) -> tuple[State, list[str]]:
    """Remove the prefix under which most expected keys lie. Also return the keys that lack it."""
    prefixes = set()
    for key in state:
        parents = key.split(".")[:-1]
        for depth in range(min(len(parents), _MAX_PREFIX_PARTS) + 1):
            prefixes.add("".join(f"{parent}." for parent in parents[:depth]))
    stored_names = {leftovers.plain_name(key) for key in state}
    expected_names = {leftovers.plain_name(key) for key in expected}

    def score(prefix: str) -> tuple[int, bool, int, str]:
        matches = sum(prefix + key in stored_names for key in expected_names)
        return matches, not AVERAGED.search(prefix), -len(prefix), prefix

    prefix = max(prefixes, key=score)
    outside = [key for key in state if not key.startswith(prefix) and not AVERAGED.search(key)]
    inside = {}
    for key, tensor in _under_prefix(state, prefix).items():
        is_averaged = AVERAGED.match(key) or key == "n_averaged"
        if key in expected or not is_averaged:
            inside[key] = tensor
    return inside, outside


def mismatches(state: State, outside: list[str], expected: State) -> list[str]:
    """The ways in which the keys and shapes of `state` differ from those expected, in words."""
    # safetensors stores a tied weight under one of its names only.
    loaded = {id(tensor) for key, tensor in expected.items() if key in state}
    missing, resized = [], []
    for key, tensor in expected.items():
        if key not in state:
            if id(tensor) not in loaded and not key.endswith("num_batches_tracked"):
                missing.append(key)
        elif not torch.nn.parameter.is_lazy(tensor) and state[key].shape != tensor.shape:
            resized.append(f"{key} ({list(state[key].shape)} for the model's {list(tensor.shape)})")
    unexpected = [key for key in state if key not in expected] + outside
    problems = {"missing": missing, "unexpected": unexpected, "of another shape": resized}
    return [f"{kind}: {listed(keys)}" for kind, keys in problems.items() if keys]


def tensors_of(module: torch.nn.Module) -> State:
    state = module.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}


def _load(module: torch.nn.Module, stored: State, notes: list[str]) -> list[str]:
    """Load the weights through the module's hooks, and return the mismatches, if any."""
    expected = tensors_of(module)
    state, outside = unwrap(stored, expected)
    state = leftovers.fold(state, expected, notes)
    # Layers rename or resize their weights according to the version that saved them. Claim the
    # current versions first, then none, which stands for the oldest.
    for versions in (getattr(module.state_dict(), "_metadata", None), None):
        versioned: Any = OrderedDict(state)
        versioned._metadata = versions
        try:
            missing, unexpected = module.load_state_dict(versioned, strict=False)
        except (RuntimeError, KeyError):
            continue
        loaded = {key: tensor for key, tensor in tensors_of(module).items() if key not in missing}
        unused_notes: list[str] = []
        unexpected = leftovers.without_training_keys(unexpected + outside, unused_notes)
        if not mismatches(loaded, unexpected, expected):
            notes += [*unused_notes, *_cast_notes(state, expected)]
            return []
    unexpected = leftovers.without_training_keys([key for key in state if key not in expected], [])
    state = {key: tensor for key, tensor in state.items() if key in expected or key in unexpected}
    problems = mismatches(state, leftovers.without_training_keys(outside, []), expected)
    return problems or ["its layers refuse them"]


def _cast_notes(state: State, expected: State) -> Iterator[str]:
    widened, rounded = set(), set()
    for key in state.keys() & expected.keys():
        stored, built = state[key].dtype, expected[key].dtype
        if not stored.is_floating_point:
            continue
        if stored.itemsize < built.itemsize:
            widened.add(str(stored))
        elif stored.itemsize > built.itemsize:
            rounded.add((str(stored), str(built)))
    if widened:
        yield departures.widened_note(widened)
    for wide, narrow in sorted(rounded):
        yield f"Its {wide} weights were rounded to {narrow}, the type that its definition builds."


def _refuse_quantized(stored: State, expected: State, name: str) -> None:
    state, _ = unwrap(stored, expected)
    float_keys = [key for key, tensor in expected.items() if tensor.is_floating_point()]
    quantized = [
        key for key in float_keys if key in state and state[key].dtype in (torch.int8, torch.uint8)
    ]
    if any(key not in state for key in float_keys) and len(state) < 2 * len(expected):
        quantized += [key for key in state if key not in expected and _QUANTIZATION_KEY.search(key)]
    if quantized:
        raise departures.quantized_error(name, quantized)


def _refuse_extra_state(module: torch.nn.Module, expected: State, name: str) -> None:
    extra = [key for key in module.state_dict() if key not in expected]
    if any("_packed_params" in key for key in extra):
        raise departures.quantized_error(name, extra)
    if extra:
        message = f"The model keeps state that is no tensor, which is not loaded: {listed(extra)}."
        raise StageError(
            "weights-mismatch", message, "Set it in build_model(), or export to ONNX yourself."
        )


def load_strictly(
    module: torch.nn.Module, states: dict[str, State], name: str
) -> tuple[str, list[str]]:
    """Load the likeliest of `states` that fits the module. Return its place, and notes."""
    expected = tensors_of(module)
    _refuse_extra_state(module, expected, name)
    notes_by_place: dict[str, list[str]] = {}
    # For each state dict that does not fit: how many keys it shares with the module, and why not.
    failures: list[tuple[int, list[str]]] = []
    for place, stored in reversed(states.items()):  # The likeliest is loaded last.
        notes: list[str] = []
        if problems := _load(module, stored, notes):
            state, _ = unwrap(stored, expected)
            failures.append((len(state.keys() & expected.keys()), problems))
        else:
            notes_by_place[place] = notes
    fitting = [place for place in states if place in notes_by_place]
    likeliest = next(iter(states))
    chosen = fitting[0] if fitting else likeliest
    _refuse_quantized(states[chosen], expected, name)
    if not fitting:
        _, problems = max(failures, key=lambda failure: failure[0])
        raise StageError(
            "weights-mismatch",
            f"The weights in {name} do not fit the model: {'; '.join(problems)}.",
            "Build the model as it was trained. If it is one part of the checkpoint, name that "
            'part in the options file, such as weights = "state_dict.model".',
        )
    has_equal = any(_place_rank(place) == _place_rank(chosen) for place in fitting[1:])
    if chosen not in _USUAL_PLACES and has_equal:
        message = f"{name} holds several sets of weights that fit: {listed(fitting)}."
        raise StageError(
            "ambiguous", message, f'Choose one in the options file: weights = "{chosen}"'
        )
    if chosen != likeliest:  # The attempts that came after it have overwritten some weights.
        _load(module, states[chosen], [])
    return chosen, [
        *notes_by_place[chosen],
        *_averaged_prefix_note(states[chosen], chosen, expected),
    ]


def _averaged_prefix_note(state: State, place: str, expected: State) -> Iterator[str]:
    """For averaged weights that lie among the plain ones, under a prefix such as "ema."."""
    if AVERAGED.search(place):
        return
    prefixes = [key.split(".")[0] for key in state if key not in expected and "." in key]
    if prefix := next(filter(AVERAGED.search, prefixes), None):
        yield f'The averaged weights were not used; weights = "{prefix}" chooses them.'
