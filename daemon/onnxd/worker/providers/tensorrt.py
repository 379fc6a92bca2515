"""Build a TensorRT engine, with a profile for every dynamic input of every subgraph."""

import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path

from onnxd import runtime
from onnxd.catalog.providers import provider_of
from onnxd.messages import TIMING_CACHE, Compile, Session, ShapeRange, StageError
from onnxd.runtime.tensorrt import tensorrt_version
from onnxd.worker.errors import brief, listed
from onnxd.worker.providers import probe
from onnxd.worker.providers.compile import stamps
from onnxd.worker.providers.engines import FillCache
from onnxd.worker.providers.profiles import Profile

_MISSING_PROFILES = re.compile(
    r"Following input\(s\) has no associated shape profiles provided: (.*)"
)
_PROFILE_OPTIONS = {limit: f"trt_profile_{limit}_shapes" for limit in ("min", "opt", "max")}


def profile_options(ranges: dict[str, ShapeRange], given: dict[str, str]) -> dict[str, str]:
    """The min, opt and max options. A shape that the administrator has `given` is kept."""
    options: dict[str, str] = {}
    for limit, option in _PROFILE_OPTIONS.items():
        entries = [entry for entry in given.get(option, "").split(",") if entry]
        named = {entry.partition(":")[0] for entry in entries}
        for name, shapes in ranges.items():
            if name not in named:
                entries.append(f"{name}:{'x'.join(map(str, getattr(shapes, limit)))}")
        if entries:
            options[option] = ",".join(entries)
    return options


def _uncovered(names: list[str], why: str) -> StageError:
    return StageError(
        "profile",
        f"TensorRT needs the shapes of {listed(names)}, but {why}.",
        f"Give them in {', '.join(_PROFILE_OPTIONS.values())} under [providers.tensorrt.options], "
        "or keep their operators out of TensorRT with trt_op_types_to_exclude.",
    )


def cover(
    profile: Profile, given: dict[str, str], build: Callable[[dict[str, str]], None]
) -> dict[str, ShapeRange]:
    """Build until no input lacks a profile. Each failure names those of only one subgraph."""
    ranges = dict(profile.inputs)
    while True:
        if unnameable := [name for name in ranges if re.search("[:,]", name)]:
            message = (
                f"TensorRT's profiles cannot name {listed(unnameable)}, for the colon or comma."
            )
            raise StageError("profile", message, "Rename them in the model.")
        print(f"Building the engine, with profiles for {listed(list(ranges))}", flush=True)
        try:
            build(profile_options(ranges, given))
            return ranges
        except Exception as error:
            if not (found := _MISSING_PROFILES.search(str(error))):
                raise
        names = [name.strip() for name in found[1].split(",")]
        if ranges.keys() >= set(names):
            raise _uncovered(names, "it does not accept those that the model gives")
        try:
            ranges |= profile.inner(names)
        except Exception as error:
            raise _uncovered(names, f"they cannot be measured: {brief(error, 150)}") from error


def describe(session: Session) -> probe.Description:
    try:
        version = tensorrt_version()
    except runtime.UnavailableError as error:
        raise StageError("provider-unavailable", str(error), provider_of(session).hint) from None
    return probe.describe_gpu(session)[0], {"tensorrt": str(version)}


def build_engine(request: Compile, cache: Path, build: FillCache) -> Session:
    given, key = request.model.session.provider_options, cache.parent.name
    options = given | {"trt_engine_cache_enable": "True", "trt_engine_cache_prefix": key}
    session = replace(request.model.session, provider_options=options)
    Path(TIMING_CACHE).mkdir(exist_ok=True)
    while_building = {
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": str(Path(TIMING_CACHE).absolute()),
        "trt_detailed_build_log": "True",
    }
    profile = Profile(request.model.bundle.main, request.shapes, session.libraries)
    ranges = cover(profile, given, lambda shapes: build(session, shapes | while_building))
    profiles = profile_options(ranges, given)
    # A subgraph is built again if these options name other tensors than its cached profile does.
    # Without the options it takes the cached profile, so they are kept only if nothing is rebuilt.
    cached = stamps(cache)
    build(session, profiles | while_building)
    options = {name: value for name, value in options.items() if name not in profiles}
    if stamps(cache) == cached:
        options |= profiles
    requires = {
        "gpu": runtime.hardware_name(asdict(session)),
        "tensorrt": tensorrt_version(),
        "onnxruntime": probe.describe(session)[1]["onnxruntime"],
        "shapes": limits(profiles, profile.inputs),
    }
    return replace(session, provider_options=options, requires=requires)


def limits(profiles: dict[str, str], inputs: Iterable[str]) -> dict[str, list[list[int]]]:
    """The least and the greatest shape of each input, as the engine was really built."""

    def shapes_in(option: str) -> dict[str, str]:
        return dict(entry.split(":") for entry in profiles.get(option, "").split(",") if entry)

    def sizes(shape: str) -> list[int]:
        return [int(size) for size in shape.split("x")]

    least, greatest = shapes_in(_PROFILE_OPTIONS["min"]), shapes_in(_PROFILE_OPTIONS["max"])
    return {name: [sizes(least[name]), sizes(greatest[name])] for name in inputs}
