"""What `compare` is given, as versions and lone files with what each needs to read samples."""

from __future__ import annotations

import contextlib
import difflib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxd import messages as m
from onnxd.config import Config, ConfigError, Options, load_options
from onnxd.inbox.group import ASSET
from onnxd.messages import SNAPSHOT, wire
from onnxd.outbox import manifest as manifests
from onnxd.store import reading, reports


@dataclass(frozen=True)
class Entry:
    """One model file. `provider` is the table of config.toml in whose environment it runs."""

    variant: str
    provider: str
    runnable: m.Runnable
    is_winner: bool = False


@dataclass(frozen=True)
class Subject:
    """A version with its artifacts, the portable one first; or a lone file."""

    model: str
    version: int | None
    folder: Path
    entries: tuple[Entry, ...]
    options: Options
    samples: Path | None
    # Equal for versions that came with the same samples.
    samples_key: object
    hints: m.SampleHints = field(default_factory=m.SampleHints)

    @property
    def name(self) -> str:
        return f"{self.model}/{self.version}" if self.version else self.model

    @property
    def assets(self) -> list[Path]:
        # A Hugging Face repository keeps its ONNX files in a folder below its tokenizer.
        folders = [self.folder.parent] * (self.folder.name == "onnx") + [self.folder]
        found = {p.name: p for f in folders for p in sorted(f.iterdir()) if ASSET.match(p.name)}
        return [path for path in found.values() if path.is_file()]

    @property
    def reading(self) -> object:
        """Equal for subjects that turn samples into the same inputs."""
        digests = [hashlib.sha256(path.read_bytes()).digest() for path in self.assets]
        return digests, self.options.preprocess, self.hints.label_names, self.hints.image_defaults


def find(config: Config, names: Sequence[str], include_old: bool) -> list[Subject]:
    """Or raise LookupError."""
    outbox, subjects = config.paths.outbox, list[Subject]()
    for name in names or [str(outbox)]:
        is_model = not name.startswith((".", "/")) and (outbox / name).is_dir()
        path = outbox / name if is_model else Path(name).absolute()
        if not path.exists():
            near = difflib.get_close_matches(name, [p.name for p in outbox.glob("*/")], n=1)
            hint = f' Did you mean "{near[0]}"?' if near else ""
            raise LookupError(f'there is no model, file or folder "{name}".{hint}')
        shown = outbox if is_model or not names else Path.cwd()
        if not (found := list(_under(config, path, shown, include_old, frozenset()))):
            raise LookupError(f"{path} holds no published version and no .onnx file.")
        subjects += found
    return list({subject.entries[0].runnable.graph: subject for subject in subjects}.values())


def _under(
    config: Config, path: Path, shown: Path, include_old: bool, above: frozenset[Path]
) -> Iterator[Subject]:
    if not path.is_dir():
        yield _file(config, path, shown)
    elif (path / "latest" / "run.py").is_file():
        yield _version(config, (path / "latest").resolve())
    elif (path / manifests.FILE).is_file() and (path / "run.py").is_file():
        yield _version(config, path.resolve())
    elif path.resolve() not in above:
        for inner in sorted(path.iterdir()):
            old = inner.name.startswith("old_") and inner.is_dir() and not include_old
            wanted = inner.is_dir() or inner.suffix.lower() == ".onnx"
            if wanted and not old and not inner.name.startswith("."):
                yield from _under(config, inner, shown, include_old, above | {path.resolve()})


def _file(config: Config, path: Path, shown: Path) -> Subject:
    def beside(*names: str) -> Path | None:
        return next((path.with_name(name) for name in names if path.with_name(name).exists()), None)

    name = str(path.relative_to(shown) if path.is_relative_to(shown) else path)
    written = beside(f"{path.stem}.toml", "onnxd.toml")
    try:
        options = load_options(config, written, written.name) if written else config.model
    except ConfigError as error:
        raise LookupError(error) from error
    samples = beside(f"{path.stem}.npz", f"{path.stem}.samples", "samples.npz", "samples")
    entry = Entry("", "cpu", m.Runnable(str(path), m.Session(threads=options.threads or 0)))
    return Subject(name, None, path.parent, (entry,), options, samples, samples)


def _version(config: Config, folder: Path) -> Subject:
    try:
        manifest = manifests.read_manifest(folder)
        entries = [_entry(folder, name, entry) for name, entry in manifest["artifacts"].items()]
        options = Options.model_validate(manifest["options"])
        hints = wire.decode(m.SampleHints, manifest["export"]["sample_hints"])
    except (KeyError, ValueError) as error:
        raise LookupError(f"{folder} is not a whole version: {error}") from error
    # The plain model is timed as the winner was.
    plain = entries[0].runnable
    plain = replace(plain, session=replace(plain.session, threads=options.threads or 0))
    entries[0] = replace(entries[0], runnable=plain)
    samples = _dropped_samples(config, manifest)
    name = samples and samples.as_posix().rpartition(f"/{SNAPSHOT}/")[2]
    key = [
        sha
        for file, sha in manifest["source"]["files"].items()
        if f"{file}/".startswith(f"{name}/")
    ]
    return Subject(
        manifest["model"],
        manifest["version"],
        folder,
        tuple(entries),
        options,
        samples,
        key or None,
        hints,
    )


def _entry(folder: Path, name: str, entry: dict[str, Any]) -> Entry:
    session = wire.decode(m.Session, entry["session"])
    session = replace(session, libraries=tuple(str(folder / lib) for lib in session.libraries))
    runnable = m.Runnable(str(folder / entry["files"]["onnx"]), session)
    if name == "portable":
        return Entry("portable", "cpu", runnable)
    is_winner = not name.startswith("variants/")
    return Entry(entry["variant"], name if is_winner else name.split("/")[1], runnable, is_winner)


def _dropped_samples(config: Config, manifest: dict[str, Any]) -> Path | None:
    """Those that came with the drop, while its snapshot is kept and this user may read it."""
    job_id = manifest["job"]["id"]
    with (
        contextlib.suppress(reading.DatabaseError, OSError),
        contextlib.closing(reading.open_for_reading(config.paths.state)) as db,
    ):
        name = reports.samples_of(db, job_id, manifest["source"]["digest"])
        if name and (path := config.paths.job(job_id) / SNAPSHOT / name).exists():
            return path
    return None
