"""Find the files around a drop that look meant for onnxd, and that no drop has taken."""

import difflib
import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from onnxd.inbox.listing import Listing
from onnxd.inbox.parts import is_training_state, model_stem
from onnxd.messages import DISTRIBUTED_INDEX, Drop, private

_DATA_OR_SETTINGS = re.compile(
    r"(?i)\.(np[yz]|csv|tsv|txt|jsonl?|xlsx?|ods|parquet|feather|arrow|toml|ya?ml|ini|cfg|conf)\b"
)
_ONLY_FOR_ONNXD = re.compile(r"(?i)onnxd\b.*|.*\.npz|(?!pyproject\.).*\.toml(\.txt)?")
_USUAL_ENDING = re.compile(rf"{_DATA_OR_SETTINGS.pattern}|\.(samples?|onnx|pth?|zip|tar|t?gz|pkl)")
# How like "samples" a word must be, by difflib's ratio, to count as a misspelling of it.
_MIN_LIKENESS = 0.85
_MAX_FILES_NAMED = 20
# Any other file with a model's ending may be data, such as an archive or a pickle.
_PLAINLY_WEIGHTS = re.compile(
    r"(?i).*(\.(onnx|pth?|ckpt|bin|safetensors|distcp)|(model|head)\.\w+)"
)


@functools.lru_cache(maxsize=20_000)
def _looks_like_a_part(name: str) -> bool:
    if name.endswith(".py") or model_stem(name):
        return False
    words = re.findall(r"[a-z]+", name.lower())
    says_samples = bool(difflib.get_close_matches("samples", words, 1, _MIN_LIKENESS))
    return says_samples or bool(_ONLY_FOR_ONNXD.fullmatch(name))


def _is_model_file(path: str) -> bool:
    if is_training_state(path) or posixpath.basename(path) == DISTRIBUTED_INDEX:
        return False
    return bool(model_stem(path)) or path.endswith("_0_0.distcp")


def _first_word(name: str) -> str:
    return name.partition(".")[0].casefold()


class Leftovers:
    def __init__(self, listing: Listing, taken: Collection[str]) -> None:
        self._listing, self._taken = listing, set(taken)
        for folder in {posixpath.dirname(path) for path in taken}:
            while folder:
                self._taken.add(folder)
                folder = posixpath.dirname(folder)
        self._unused_in = functools.cache(self._candidates)
        # The model files that are no drop themselves, by the nearest folder that a drop uses.
        self._models_in: dict[str, list[str]] = defaultdict(list)
        for path in sorted(filter(_is_model_file, listing.files.keys() - self._taken)):
            folder = posixpath.dirname(path)
            while folder and folder not in self._taken:
                folder = posixpath.dirname(folder)
            self._models_in[folder].append(path)

    def _candidates(self, folder: str) -> list[str]:
        return [
            name
            for name in sorted(self._listing.entries(folder))
            if posixpath.join(folder, name) not in self._taken
            if _looks_like_a_part(name) or _DATA_OR_SETTINGS.search(name)
        ]

    def around(self, drop: Drop) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._around(drop)))[:_MAX_FILES_NAMED]

    def _around(self, drop: Drop) -> Iterator[str]:
        top, is_inside, _ = drop.source.partition("/")
        stems = {_first_word(top), _first_word(posixpath.basename(drop.source))}
        # In the inbox itself, a name such as other.npz is for a model that has yet to come.
        for name in self._unused_in(""):
            named_after = re.sub(r"[-_ ]samples?$", "", _first_word(name))
            if named_after in (_first_word(top), "samples", "sample", "onnxd"):
                yield name
        yield from (
            path
            for path in self._models_in[""]
            if model_stem(path) == drop.model and "/" not in path
        )
        if not is_inside and drop.kind != "pretrained":
            return
        beside = drop.source if drop.kind == "pretrained" else posixpath.dirname(drop.source)
        for folder in (top, beside):
            for name in self._unused_in(folder):
                if _looks_like_a_part(name) or _first_word(name) in stems:
                    yield f"{folder}/{name}"
            yield from self._models_in[folder]
        for name, is_file in self._listing.entries(beside).items():
            if drop.kind == "pretrained" and not is_file:  # Such as 2_Dense.
                yield from self._models_in[f"{beside}/{name}"]


def note(drop: Drop, path: str) -> str:
    """A version's note on an unused file. An unusual name may identify a person, so is private."""
    folder, name = posixpath.split(path)
    if _is_model_file(path) and not _looks_like_a_part(name):
        shown = path if _PLAINLY_WEIGHTS.fullmatch(name) else private(path)
        return (
            f"{shown} was left out: it looks like a model or a part of one, and the published "
            "model does not include it. To have it built too, drop it by itself."
        )
    usual = {"samples", "sample", "onnxd", *map(_first_word, drop.source.split("/"))}
    endings = name.casefold().split(".")[1:]
    are_endings_usual = all(_USUAL_ENDING.fullmatch(f".{ending}") for ending in endings)
    if _first_word(name) not in usual or not are_endings_usual:
        path = posixpath.join(folder, private(name))
    return (
        f"{path} was not used. A model takes one set of samples and one options file, by the "
        "names under Samples and Options in docs/drops.md."
    )
