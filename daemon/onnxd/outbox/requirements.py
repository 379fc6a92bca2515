"""requirements.txt: the packages with which a version loads, and gives its proven answers."""

from pathlib import Path

from onnxd.catalog.providers import provider_of
from onnxd.messages import OPENVINO, Manifest

# Version 1 has another interface than the one that the methods are proven with.
_TOKENIZERS = "tokenizers<1"
# A template can escape the sandbox of an older jinja2.
_JINJA = "jinja2>=3.1.6"
# By what the task's method takes.
_PACKAGES = {
    "text": (_TOKENIZERS,),
    "image": ("pillow",),
    "prompt": (_TOKENIZERS, _JINJA),
    "audio": (_TOKENIZERS, "soundfile"),
    "sound": ("soundfile",),
}


def write_requirements(folder: Path, manifest: Manifest) -> None:
    serving = manifest.task.serving if manifest.task else {}
    lines = ["numpy", *_runtime(manifest), *_openvino(manifest)]
    lines += _PACKAGES.get(serving.get("input", ""), ())
    if "template" in serving:
        lines.append(_JINJA)
    (folder / "requirements.txt").write_text("\n".join([*lines, ""]))


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def _providers(manifest: Manifest) -> set[str]:
    """A kept variant is named "variants/<provider>/<name>"."""
    return {name.removeprefix("variants/").partition("/")[0] for name in manifest.artifacts}


def _openvino(manifest: Manifest) -> list[str]:
    releases = [
        _release(versions["openvino"])
        for provider, versions in manifest.provider_versions.items()
        if "openvino" in versions and provider in _providers(manifest)
    ]
    return ["openvino>={}.{}".format(*max(releases))] if releases else []


def _runtime(manifest: Manifest) -> list[str]:
    sessions = [artifact.session for artifact in manifest.artifacts.values()]
    if all(session.provider == OPENVINO for session in sessions):  # As in a pack.
        return []
    requires = {key: value for session in sessions for key, value in session.requires.items()}
    # A graph that a runtime has optimized may hold operators that an older one lacks.
    built_with = [versions["onnxruntime"] for versions in manifest.provider_versions.values()]
    oldest = max(map(_release, [*built_with, requires.get("min_onnxruntime", "1.0")]))
    version = ">={}.{}".format(*oldest)
    if "onnxruntime" in requires:
        version = f"=={requires['onnxruntime']}"
    if not any(provider_of(session).on_gpu for session in sessions):
        return [f"onnxruntime{version}"]
    lines = [f"onnxruntime-gpu[cuda,cudnn]{version}"]
    if "tensorrt" in requires:
        major, minor, patch = (requires["tensorrt"] // unit % 100 for unit in (10_000, 100, 1))
        lines.append(f"tensorrt-cu13-libs=={major}.{minor}.{patch}.*")
    return lines
