"""Resolve the arguments of `compare` to versions and ONNX files, each with its preprocessing."""

import contextlib
import difflib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxd import messages as m
from onnxd.catalog.tasks import TASKS, UNKNOWN
from onnxd.config import Config, ConfigError, Options, for_drop, load_options
from onnxd.inbox.parts import PartFinder
from onnxd.messages import SNAPSHOT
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
    """A version and its artifacts, portable model first; or a single ONNX file."""

    model: str
    version: int | None
    folder: Path
    entries: tuple[Entry, ...]
    options: Options
    samples: Path | None
    # Equal for versions that came with the same samples.
    samples_key: object
    assets: tuple[Path, ...]
    hints: m.SampleHints = field(default_factory=m.SampleHints)
    task: str = "auto"
    judged_rows: tuple[tuple[int, ...], ...] = ()
    # The settings of the version's method.
    serving: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.model}/{self.version}" if self.version else self.model

    @property
    def input_form(self) -> object:
        """None for a subject that takes batches of tensors, which can be adapted to another model.

        A task that writes its own data set gets inputs that suit only models of an equal form.
        """
        if not TASKS.get(self.task, UNKNOWN).dataset_writer:
            return None
        return self.task, [self.serving.get(key) for key in ("start", "context", "vocabulary")]

    @property
    def reading(self) -> object:
        """Equal for subjects that turn samples into the same inputs."""
        digests = [hashlib.sha256(path.read_bytes()).digest() for path in self.assets]
        return digests, self.options.preprocess, self.hints.label_names, self.hints.image_defaults


def find(config: Config, names: Sequence[str], include_old: bool) -> list[Subject]:
    """The subjects that these names stand for. It raises LookupError if a name has none."""
    outbox, subjects = config.paths.outbox, list[Subject]()
    for name in names or [str(outbox)]:
        is_model = not name.startswith((".", "/")) and (outbox / name).is_dir()
        path = outbox / name if is_model else Path(name).absolute()
        if not path.exists():
            near = difflib.get_close_matches(name, [p.name for p in outbox.glob("*/")], n=1)
            hint = f' Did you mean "{near[0]}"?' if near else ""
            raise LookupError(f'there is no model, file or folder "{name}".{hint}')
        shown = outbox if is_model or not names else Path.cwd()
        if not (matches := list(_subjects_under(config, path, shown, include_old, frozenset()))):
            raise LookupError(f"{path} holds no published version and no .onnx file.")
        subjects += matches
    return list({subject.entries[0].runnable.bundle.main: subject for subject in subjects}.values())


def _subjects_under(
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
                yield from _subjects_under(
                    config, inner, shown, include_old, above | {path.resolve()}
                )


def _list_folder(folder: str) -> dict[str, bool]:
    return {path.name: path.is_file() for path in Path(folder).iterdir()}


def _runnable(bundle: m.Bundle, session: m.Session) -> m.Runnable:
    return m.Runnable(bundle, session, "adapted" if len(bundle.graphs) == 1 else "run.py")


def _file(config: Config, path: Path, shown: Path) -> Subject:
    name = str(path.relative_to(shown) if path.is_relative_to(shown) else path)
    drop = m.Drop(name, str(path), "file")
    # A Hugging Face repository keeps its ONNX files in a folder below its tokenizer.
    folders = path.parents[:2] if path.parent.name == "onnx" else [path.parent]
    for folder in folders:
        drop = PartFinder(_list_folder).complete(drop, str(folder))
    config = for_drop(config, drop)
    samples, options = Path(drop.samples) if drop.samples else None, config.model
    try:
        if drop.options:
            options = load_options(config, Path(drop.options), Path(drop.options).name)
    except ConfigError as error:
        raise LookupError(error) from error
    bundle = m.Bundle(str(path.parent), path.name)
    session = m.Session(threads=options.threads or 0)
    entries, assets = (Entry("", "cpu", _runnable(bundle, session)),), tuple(map(Path, drop.assets))
    return Subject(name, None, path.parent, entries, options, samples, samples, assets)


def _version(config: Config, folder: Path) -> Subject:
    try:
        manifest = manifests.read_manifest(folder)
        manifest.options["accuracy"].pop("measure", None)  # Releases before 0.3.0 wrote it.
        options = Options.model_validate(manifest.options)
    except ValueError as error:
        raise LookupError(f"{folder} is not a whole version: {error}") from error
    entries = []
    for name, artifact in manifest.artifacts.items():
        libraries = tuple(str(folder / library) for library in artifact.session.libraries)
        # The plain model is timed as the winner was.
        session = replace(artifact.session, libraries=libraries, threads=options.threads or 0)
        bundle = manifest.bundle(name).at(str(folder / name))
        runnable = _runnable(bundle, session)
        if name == "portable":
            entries.append(Entry(name, "cpu", runnable))
        else:  # A winner lies in <provider>, and the others in variants/<provider>/<variant>.
            provider = Path(name).parent.name or name
            entries.append(Entry(artifact.variant, provider, runnable, provider == name))
    samples = _dropped_samples(config, manifest)
    path = config.paths.job(manifest.job.id) / SNAPSHOT / samples.path if samples else None
    assets = (
        PartFinder(_list_folder).complete(m.Drop("", str(folder), "pretrained"), str(folder)).assets
    )
    return Subject(
        manifest.model,
        manifest.version,
        folder,
        tuple(entries),
        options,
        path,
        samples.digests if samples else None,
        tuple(map(Path, assets)),
        manifest.export.sample_hints,
        manifest.task.name if manifest.task else "auto",
        samples.judged_rows if samples else (),
        manifest.task.serving if manifest.task else {},
    )


def _dropped_samples(config: Config, manifest: m.Manifest) -> reports.DroppedSamples | None:
    """The drop's samples, if its snapshot is still kept and this user may read it."""
    with (
        contextlib.suppress(reading.DatabaseError, OSError),
        contextlib.closing(reading.open_for_reading(config.paths.state)) as db,
    ):
        samples = reports.samples_of(db, manifest.job.id, manifest.source.digest)
        if samples and (config.paths.job(manifest.job.id) / SNAPSHOT / samples.path).exists():
            return samples
    return None
