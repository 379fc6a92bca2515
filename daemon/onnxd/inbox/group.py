"""Decide which files belong to which model. docs/drops.md states these rules for users."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from onnxd.inbox import bases, code_files, nested, order, references
from onnxd.inbox.listing import CLOSED_FOLDER, OUTSIDE_FOLDER, TOO_MANY, Listing
from onnxd.inbox.parts import (
    PartFinder,
    is_samples_folder,
    is_surely_model,
    is_training_state,
    may_be_booster,
    model_stem,
    source_stem,
)
from onnxd.inbox.unused import Leftovers
from onnxd.messages import (
    ADAPTER_CONFIG,
    DISTRIBUTED_INDEX,
    HEAD_FILE,
    HUB_WEIGHTS,
    MODULE_FOLDER,
    Drop,
)

# Each of a folder's models is matched against each of its files, at every scan.
MAX_MODELS_BY_FILES = 10_000_000
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}\.(safetensors|bin)$")
_NUMBERED = re.compile(r"(?i)(epoch|step|checkpoint|ckpt|iter)[-_=]?\d+")
_GENERIC = re.compile(
    r"(?i)|(best.)?(model|checkpoint|ckpt|weight|output)s?(\.\w+)?|lightning_logs|version_\d+"
)
# A subfolder that is named by words holds a model of its own, unless one names a stage or a form.
_WORDS = re.compile(r"[^\W\d]+(-[^\W\d]+)*")
_STAGE = re.compile(
    r"(?i)(?<![a-z])(best|last|latest|final|prev(ious)?|old|backup|onnx|export(ed)?|runs?)(?![a-z])"
)
_LOGS = re.compile(
    r"(?i)\.(log|out|csv|jsonl|txt)$|tfevents|(^|/)(runs|logs|wandb|checkpoint-\d+)/"
)
_SETTINGS = re.compile(
    r"(?i)(?!.*((?<![a-z])logs?(?![a-z])|metric|history|result)).*\.(json|ya?ml|txt|toml|npy)$"
)


@dataclass(frozen=True)
class Group:
    """A drop, its files, the parts that it lacks, and transfers that may yet join it."""

    drop: Drop
    files: frozenset[str]
    missing: tuple[str, ...] = ()
    arriving: tuple[str, ...] = ()
    # No part of the drop, but while these files change, its folder is still being copied.
    nearby: tuple[str, ...] = ()
    # The group stands for a whole folder that holds too much to be grouped.
    crowded: bool = False
    # The files that the run's next checkpoint will need too, such as model.py and the samples.
    lasting: frozenset[str] = frozenset()


def find_drops(listing: Listing) -> list[Group]:
    """Every drop in the inbox. Versions of one model come in the order of training."""
    tops: dict[str, list[str]] = defaultdict(list)
    for path in listing.files:
        tops[path.partition("/")[0]].append(path)
    loose = [path for path in listing.files if "/" not in path]
    finder = PartFinder(listing.entries, functools.partial(nested.is_part, listing))
    groups = list(_loose(listing, finder, loose, tops))
    claimed = {path for group in groups for path in group.files}
    for name, paths in tops.items():
        closed = listing.files.get(name) in (CLOSED_FOLDER, OUTSIDE_FOLDER, TOO_MANY)
        if closed and name not in claimed:
            groups.append(Group(Drop(name, name, "file"), frozenset([name])))
        elif name not in listing.files and not is_samples_folder(name):
            models = sum(bool(model_stem(path)) or path.endswith("/config.json") for path in paths)
            if models * len(paths) > MAX_MODELS_BY_FILES:
                groups.append(Group(Drop(name, name, "file"), frozenset(paths), crowded=True))
            else:
                unclaimed = [path for path in paths if path not in claimed]
                groups += _Folder(listing, finder, name, unclaimed).drops()
    leftovers = Leftovers(listing, {path for group in groups for path in group.files})
    groups = [
        replace(group, drop=replace(group.drop, unused=leftovers.around(group.drop)))
        for group in groups
    ]
    return sorted(groups, key=lambda group: _order(listing, group))


def _order(listing: Listing, group: Group) -> tuple[object, ...]:
    source = group.drop.source
    counted, numbers = order.progress(source)
    return (
        group.drop.model,
        not counted,
        numbers,
        order.written(listing, source, group.files),
        source,
    )


def _beside(path: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), name))


def _is_settings(path: str, weights: str) -> bool:
    """Logs are none. The folders above the weights, such as lightning_logs/, do not tell."""
    return bool(_SETTINGS.match(posixpath.relpath(path, posixpath.dirname(weights))))


def _role(path: str) -> str:
    """The "encoder" of "m/encoder/best.onnx" or "m/encoder/2/model.onnx", and else ""."""
    folder = "".join(path.split("/")[1:-1][:1])
    is_role = _WORDS.fullmatch(folder) and not (_GENERIC.fullmatch(folder) or _STAGE.search(folder))
    return folder if is_role else ""


def _telling_roles(paths: list[str]) -> dict[str, str]:
    """The role of each file that shares its name with one in another role."""
    by_stem: dict[str, set[str]] = defaultdict(set)
    for path in filter(_role, paths):
        by_stem[source_stem(path)].add(_role(path))
    return {path: _role(path) for path in paths if len(by_stem[source_stem(path)]) > 1}


def _models(listing: Listing, paths: Iterable[str]) -> dict[str, set[str]]:
    """Each model file among `paths` with the files it refers to, which are no models themselves."""
    models: dict[str, set[str]] = {}
    for path in paths:
        if shard := _SHARD.match(path):  # The index is written last, so it may not be there yet.
            index = f"{shard[1]}.{shard[2]}.index.json"
            models.setdefault(index, {index}).add(path)
        elif path.endswith(".distcp"):
            index = _beside(path, DISTRIBUTED_INDEX)
            models.setdefault(index, {index}).add(path)
        elif model_stem(path) and posixpath.basename(path) != DISTRIBUTED_INDEX:
            parts = {_beside(path, name) for name in references.referred_files(listing, path)}
            models.setdefault(path, {path}).update(parts)
        elif may_be_booster(path) and references.is_booster(listing, path):
            models[path] = {path}
    referred = {part for path, parts in models.items() for part in parts - {path}}
    return {path: parts for path, parts in models.items() if path not in referred}


def _group(listing: Listing, drop: Drop, parts: Iterable[str], arriving: Iterable[str]) -> Group:
    options = references.options(listing, drop.options or "")
    wanted = {*parts, *drop.assets, *filter(None, (drop.definition, drop.options))}
    library = options.get("custom_ops")
    if drop.options and isinstance(library, str):
        wanted.add(_beside(drop.options, library))
    missing = sorted(wanted - listing.files.keys()) if len(wanted) > 1 else []
    defined = drop.definition or "architecture" in options
    if drop.kind == "file" and not defined and references.needs_definition(listing, drop.source):
        missing.append("a definition")
    files = frozenset(path for path in wanted if path in listing.files)
    return Group(drop, files, tuple(missing), tuple(arriving))


def _loose(
    listing: Listing, finder: PartFinder, loose: list[str], tops: dict[str, list[str]]
) -> Iterator[Group]:
    models = _models(listing, loose)
    sure_names = {source_stem(path) for path in models if is_surely_model(path)}
    drops = [
        (Drop(source_stem(path), path, "file"), parts)
        for path, parts in models.items()
        if is_surely_model(path) or model_stem(path) not in sure_names
    ]
    named = {drop.model for drop, _ in drops}
    for path in loose:
        if path.endswith(".py") and path[:-3] not in named and references.trains(listing, path):
            drops.append((Drop(path[:-3], path, "script"), {path}))
    for drop, parts in drops:
        drop, prefix = finder.complete(drop, ""), f"{drop.model}."
        arriving = [path for path in listing.partial if path.lstrip(".").startswith(prefix)]
        yield _group(listing, drop, [*parts, *tops.get(drop.samples or "", ())], arriving)


class _Folder:
    def __init__(self, listing: Listing, finder: PartFinder, name: str, paths: list[str]) -> None:
        self.listing, self._finder, self.name = listing, finder, name
        self._all = paths
        samples_prefix = f"{name.lower()}/samples/"
        self.paths = [path for path in paths if not path.lower().startswith(samples_prefix)]
        self.whole = self._drop(name, "pretrained")
        self.samples = self._under(self.whole.samples)
        self.scripts = [path for path in self.paths if path.endswith(".py")]

    def _has(self, name: str) -> str | None:
        path = f"{self.name}/{name}"
        return path if path in self.listing.files else None

    def _inside(self, folder: str, pattern: re.Pattern[str]) -> list[str]:
        split = (posixpath.split(path) for path in self.paths)
        return [f"{head}/{tail}" for head, tail in split if head == folder and pattern.match(tail)]

    def _under(self, part: str | None) -> list[str]:
        return [path for path in self._all if f"{path}/".startswith(f"{part}/")]

    def _drop(self, source: str, kind: Literal["file", "pretrained", "script"]) -> Drop:
        return self._finder.complete(Drop(self.name, source, kind), self.name)

    def _group(self, drop: Drop, parts: Iterable[str], watched: str) -> Group:
        samples = (f"{self.name.lower()}/samples", f"{self.name.lower()}/.samples")
        arriving = [
            path
            for path in self.listing.partial
            if path.startswith(watched) or path.lower().startswith(samples)
        ]
        nearby = [
            path
            for path in self.paths
            if path.startswith(watched) and not _LOGS.search(path.removeprefix(watched))
        ]
        homes = set(map(posixpath.dirname, drop.assets))
        if drop.kind == "pretrained":
            homes.add(drop.base or drop.source)
        code = (path for home in homes for path in code_files.of_hub_folder(self.listing, home))
        group = _group(self.listing, drop, [*parts, *code, *self.samples], arriving)
        lasting = frozenset(path for path in group.files if not path.startswith(watched))
        return replace(group, nearby=tuple(nearby), lasting=lasting)

    def _version_of(self, path: str) -> str:
        """The model of a numbered path: "run/bert/checkpoint-5" is a version of "run-bert"."""
        words = (_NUMBERED.split(part)[0].strip("-_. ") for part in path.split("/")[1:])
        return "-".join([self.name, *(word for word in words if not _GENERIC.fullmatch(word))])

    def _described_folders(self) -> list[str]:
        """The folders with the configuration of a Hugging Face model or an adapter."""
        folders = [
            posixpath.dirname(path)
            for path in self.paths
            if path.endswith("/config.json") and references.describes_model(self.listing, path)
        ]
        for folder, name in map(posixpath.split, self.paths):
            if name == ADAPTER_CONFIG and folder not in folders:
                folders.append(folder)
        return folders

    def _is_module(self, folder: str, described: list[str]) -> bool:
        """Whether it is a part of a sentence-transformers model, such as its 2_Dense."""
        parent, name = posixpath.split(folder)
        is_in_model = parent in described or f"{parent}/modules.json" in self.listing.files
        return is_in_model and bool(MODULE_FOLDER.fullmatch(name))

    def drops(self) -> list[Group]:
        script = self._has("train.py")
        if script and references.trains(self.listing, script):
            return [self._group(self._drop(script, "script"), self.paths, f"{self.name}/")]
        folders = self._described_folders()
        if (
            self.name in folders
            and self._inside(self.name, HUB_WEIGHTS)
            and not code_files.has_definition(self.listing, self.name)
        ):
            return [self._pretrained(self.name)]
        # A subfolder without weights may be a checkpoint that is still being written.
        pretrained = [
            folder
            for folder in folders
            if folder != self.name
            and (self._inside(folder, HUB_WEIGHTS) or _NUMBERED.search(folder))
            if not self._drop(f"{folder}/model.safetensors", "file").definition
        ]
        taken = tuple(f"{folder}/" for folder in pretrained)
        rest = [
            path
            for path in self.paths
            if not path.startswith(taken) and not is_training_state(path)
            if not self._is_module(posixpath.dirname(path), folders)
        ]
        options = references.options(self.listing, self.whole.options or "")
        has_adapters = "base" in options or any(
            path.endswith(ADAPTER_CONFIG) for path in self.paths
        )
        if has_adapters:
            drops = [self.whole, *(self._drop(folder, "pretrained") for folder in pretrained)]
            mere_bases = bases.mere_bases(self.listing, drops)
            pretrained = [folder for folder in pretrained if folder not in mere_bases]
            rest = [path for path in rest if posixpath.dirname(path) not in mere_bases]
        groups = [self._pretrained(folder) for folder in pretrained]
        models = _models(self.listing, rest)
        sure = [path for path in models if is_surely_model(path)]
        roles = _telling_roles(sure)
        groups += [self._file(path, models[path], roles.get(path, "")) for path in sure]
        if not groups and self.name in folders:
            return [self._pretrained(self.name)]
        return groups or [self._file(path, parts) for path, parts in models.items()]

    def _pretrained(self, folder: str) -> Group:
        weights = _models(self.listing, self._inside(folder, HUB_WEIGHTS))
        parts = {part for parts in weights.values() for part in parts}
        parts.update(self._inside(folder, HEAD_FILE))
        inner = folder.removeprefix(self.name)
        model = self.name if "/snapshots/" in inner else self._version_of(folder)
        drop = replace(self._drop(folder, "pretrained"), model=model)
        expected = [] if weights else [f"{folder}/model.safetensors"]
        if any(posixpath.basename(path).startswith("adapter_") for path in weights):
            parts.add(f"{folder}/{ADAPTER_CONFIG}")
        if f"{folder}/{ADAPTER_CONFIG}" in self.listing.files:
            parts.add(f"{folder}/{ADAPTER_CONFIG}")
            if base := bases.find(self.listing, drop):
                drop = self._finder.complete(replace(drop, base=base), self.name)
                names = filter(HUB_WEIGHTS.match, self.listing.entries(base))
                base_weights = _models(self.listing, (f"{base}/{name}" for name in names))
                parts = parts.union(*base_weights.values())
                parts.add(f"{base}/config.json")
                parts.update(self.listing.files.keys() & {f"{base}/{ADAPTER_CONFIG}"})
        return self._group(drop, [*parts, *expected], f"{folder}/")

    def _file(self, path: str, parts: set[str], role: str = "") -> Group:
        drop, stem = self._drop(path, "file"), source_stem(path)
        shared = nested.is_same(self.listing, drop.definition or "", f"{self.name}/model.py") or (
            not path.lower().endswith(".onnx")
            and "architecture" in references.options(self.listing, self.whole.options or "")
        )
        numbered = _NUMBERED.search(path.removeprefix(self.name))
        if role and stem == "model" and not shared:
            model = f"{self.name}-{role}"
        elif shared or (stem == "model" and not numbered):
            model = self.name
        elif numbered:
            model = self._version_of(f"{posixpath.dirname(path)}/{stem}")
        else:
            model = "-".join(filter(None, (self.name, role, stem)))
        if drop.definition:
            imported = code_files.imported_by(self.listing, [drop.definition], self.scripts)
            scripts = {drop.definition, *imported}
            quoted = code_files.mentioned_names(self.listing, scripts)
            mentioned = (file for file in self.paths if posixpath.basename(file) in quoted)
            settings = (file for file in mentioned if _is_settings(file, path))
            parts = parts | {*scripts, *settings}
        if drop.samples != self.whole.samples:
            parts = parts | {*self._under(drop.samples)}
        # A training run is never quiet, so its checkpoints do not wait for the whole folder.
        watched = path if numbered or shared else f"{self.name}/"
        return self._group(replace(drop, model=model), parts, watched)
