"""Keep a Triton model repository at each model's `latest`."""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import structlog

from onnxd.catalog.providers import provider_of
from onnxd.files import replace_text, sync, sync_tree
from onnxd.messages import Manifest, Port, StageError
from onnxd.outbox.publish import ModelFolder

log = structlog.get_logger()

_CONFIG = "config.pbtxt"
_HEADER = "# Written by onnxd, which replaces this folder's contents at each new version."
_TYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"}
# How Triton's ONNX Runtime backend numbers the runtime's levels.
_LEVELS = {"basic": -1, "all": 0, "extended": 1, "disabled": 2}
# The oldest ONNX Runtime in a current Triton, and what that loads.
_OLD_RUNTIME = "1.24"
_OLD_OPSET, _OLD_IR = 25, 13


def _refusal(message: str) -> StageError:
    return StageError("triton", message, "The version is published; serve it with its run.py.")


def _quoted(text: str) -> str:
    plain = re.sub(rb"[^\w ./:+-]", lambda found: b"\\%03o" % found[0][0], text.encode())
    return f'"{plain.decode()}"'


def _port(side: str, port: Port) -> str:
    kind, shape = port.type, port.shape
    known = kind in _TYPES or re.fullmatch(r"bool|string|u?int(8|16|32|64)", kind)
    if not known or shape is None or 0 in shape:
        described = f"{kind} of shape {'unknown' if shape is None else list(shape)}"
        raise _refusal(f'Triton cannot declare the {side} "{port.name}", which is {described}.')
    dims = [dim if isinstance(dim, int) else -1 for dim in shape] or [1]
    data_type = f"TYPE_{_TYPES.get(kind, kind.upper())}"
    return f"{side} {{ name: {_quoted(port.name)} data_type: {data_type} dims: {dims} }}"


def _artifact(manifest: Manifest, wanted: str | None, runtime: str) -> str:
    """The first artifact that a Triton with ONNX Runtime `runtime` runs as it was verified."""

    def release(version: str) -> list[int]:
        return [int(part) for part in version.split(".")[:2]]

    def suits(name: str) -> bool:
        session, export = manifest.artifacts[name].session, manifest.export
        # Only run.py brings a compiled cache, or looks at the mask that a graph needs.
        if provider_of(session).compiles or "right_padded" in session.requires:
            return False
        # Triton does not check its processor, so such an artifact must be asked for by name.
        if "vnni" in session.requires.get("cpu_features", {}) and name != wanted:
            return False
        built_with = manifest.provider_versions.get(name, manifest.versions)["onnxruntime"]
        is_old = name == "portable" and export.opset <= _OLD_OPSET and export.ir_version <= _OLD_IR
        return is_old or release(built_with) <= release(runtime)

    names = [wanted, "portable"] if wanted else manifest.preference
    for name in names:
        if name in manifest.artifacts and suits(name):
            return name
    raise _refusal(
        f"Its opset is too new for ONNX Runtime {runtime}. If Triton has a newer one, set "
        "`onnxruntime` under [triton]; else add a provider with that one."
    )


def _served(folder: Path, manifest: Manifest) -> str | None:
    """The artifact of this version that Triton's folder holds already, if any."""
    config = folder / _CONFIG
    lines = config.read_text(errors="replace").splitlines() if config.exists() else []
    return next((name for name in manifest.artifacts if _origin(manifest, name) in lines), None)


def _origin(manifest: Manifest, name: str) -> str:
    variant = manifest.artifacts[name].variant
    return f"# The {name} artifact, {variant}, published at {manifest.published_at}."


def _lines(manifest: Manifest, name: str) -> Iterator[str]:
    entry = manifest.artifacts[name]
    session = entry.session
    if session.libraries:
        raise _refusal("It needs an operator library, which Triton would run unconfined.")
    yield _HEADER
    yield _origin(manifest, name)
    yield f"name: {_quoted(manifest.model)}"
    yield 'backend: "onnxruntime"'
    yield "max_batch_size: 0"
    yield f"version_policy {{ specific {{ versions: {manifest.version} }} }}"
    yield from (_port("input", port) for port in manifest.inputs)
    for port in manifest.outputs:  # Triton demands the very sizes that its session infers.
        yield _port("output", replace(port, shape=entry.output_sizes.get(port.name) or port.shape))
    yield f"instance_group {{ kind: KIND_{'GPU' if provider_of(session).on_gpu else 'CPU'} }}"
    yield f"optimization {{ graph {{ level: {_LEVELS[session.optimization]} }} }}"
    if threads := session.threads:
        yield f'parameters {{ key: "intra_op_thread_count" value {{ string_value: "{threads}" }} }}'


def update(
    repository: Path,
    outbox: ModelFolder,
    provider: str | None,
    runtime: str | None,
    heartbeat: Callable[[], object],
) -> None:
    """The files arrive first, and one rename of the configuration then switches Triton to them."""
    repository.mkdir(parents=True, exist_ok=True)
    lock = os.open(repository, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Against `rollback`, so `latest` is read only now.
        if not (manifest := outbox.manifest()):
            return
        # What Triton already serves has loaded there, and is not replaced on an assumption.
        artifact = None if runtime else _served(repository / outbox.path.name, manifest)
        if not artifact or provider not in (None, artifact):
            artifact = _artifact(manifest, provider, runtime or _OLD_RUNTIME)
        if not runtime and artifact != (provider or manifest.preference[0]):
            next_step = "set `onnxruntime` under [triton] to the version in your Triton"
            log.info("Triton gets a slower artifact", artifact=artifact, next_step=next_step)
        _update(repository, outbox, manifest, artifact, heartbeat)
    finally:
        os.close(lock)


def _update(
    repository: Path,
    outbox: ModelFolder,
    manifest: Manifest,
    artifact: str,
    heartbeat: Callable[[], object],
) -> None:
    folder, version = repository / outbox.path.name, str(manifest.version)
    # Stage inside the model's folder if it exists: Triton takes each folder beside it for a model.
    staging = (folder if folder.exists() else repository) / ".staging"
    current = folder / _CONFIG
    # Other bytes get another name, so that they never take the place of files that are in use.
    files = manifest.files_of(manifest.bundle(artifact))
    name = f"{artifact}-{''.join(sha[:8] for sha in files.values())}.onnx"
    text = "\n".join([*_lines(manifest, artifact), f"default_model_filename: {_quoted(name)}", ""])
    old = current.read_text(errors="replace") if current.exists() else ""
    if folder.exists() and not old.startswith(_HEADER):
        message = f"{folder} was not written by onnxd, so it is left as it is."
        raise StageError("triton", message, "Move it away, and run `onnxd reload`.")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        if old != text or not (folder / version / name).exists():
            # As a folder, the one form in which Triton keeps a model's data file with it.
            (staging / version / name).mkdir(parents=True)
            for file in (outbox.path / version / file for file in files):
                heartbeat()
                shutil.copyfile(file, staging / version / name / file.name)
            (staging / _CONFIG).write_text(text, encoding="utf-8")
            sync_tree(staging)
            _switch(staging, folder, Path(version, name), text)
        for path in [*folder.glob("[0-9]*"), *folder.glob(f"{version}/*")]:
            if path not in (folder / version, folder / version / name):
                shutil.rmtree(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _switch(staging: Path, folder: Path, model: Path, config: str) -> None:
    if not folder.exists():
        staging.rename(folder)
    else:
        for part in (model.parent, model):
            if not (folder / part).exists():
                (staging / part).rename(folder / part)
                break
        replace_text(folder / _CONFIG, config)
    sync(folder)
