"""Load the drop's tokenizer and processors, with their own classes where `auto_map` names any."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxd.messages import HUB_WEIGHTS, SNAPSHOT, CodePolicy, StageError
from onnxd.worker.errors import explained, listed, require_trust
from onnxd.worker.samples.context import ASSETS, model_config

_AUTO_CLASSES = ("AutoTokenizer", "AutoImageProcessor", "AutoFeatureExtractor", "AutoProcessor")
_CONFIGS = (
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
# These methods see no item, so a comparison on any items shows all that they do.
_SET_UP = re.compile(
    r"__(init|repr|len|[gs]etstate)__|_?save_\w+|to_dict|get_vocab|update_post_processor"
)
_REMEDY = "If transformers' own class does the same, remove that entry"


def _own_classes() -> dict[str, list[str]]:
    """By Auto class, references such as "tokenization_x.XTokenizer"."""
    classes = {}
    for config in map(model_config, _CONFIGS):
        for part in (config, *config.values()):  # A processor's file may hold those of its parts.
            auto_map = part.get("auto_map") if isinstance(part, dict) else None
            if isinstance(auto_map, list):
                auto_map = {"AutoTokenizer": auto_map}
            for name, target in (auto_map or {}).items():
                if name in _AUTO_CLASSES:
                    classes[name] = [target] if isinstance(target, str) else [*filter(None, target)]
    return classes


def config_folders(assets: Sequence[str]) -> list[Path]:
    """Where the drop's settings lie, the model's own last. A class lies beside its settings."""
    paths = [Path(SNAPSHOT, asset) for asset in assets]
    folders = (path.parent for name in reversed(_CONFIGS) for path in paths if path.name == name)
    return list(dict.fromkeys(folders))


def gather_code(folders: Sequence[Path], policy: CodePolicy) -> None:
    """If those classes may run, copy them and what they mention. The first folder's files win."""
    references = [reference for group in _own_classes().values() for reference in group]
    if not references:
        return
    try:
        require_trust(policy, references[0])
    except StageError:  # `obstacle` reports it.
        return
    modules = {reference.partition(".")[0] for reference in references}
    for folder in folders:
        scripts = {script.stem: script for script in folder.glob("*.py")}
        if modules <= scripts.keys():
            code = b"".join(script.read_bytes() for script in scripts.values())
            for file in filter(Path.is_file, folder.iterdir()):
                is_data = file.name.encode() in code and not HUB_WEIGHTS.match(file.name)
                if (file.suffix == ".py" or is_data) and not (ASSETS / file.name).exists():
                    shutil.copyfile(file, ASSETS / file.name)


def has_code() -> bool:
    return any(ASSETS.glob("*.py"))


def use_saved_tokenizer(saved: Path) -> None:
    """A version holds no code, but its method's tokenizer file has what its own class set up."""
    if "AutoTokenizer" in _own_classes() and saved.exists():
        config = model_config("tokenizer_config.json") | {"tokenizer_class": "TokenizersBackend"}
        (ASSETS / "tokenizer_config.json").write_text(json.dumps(config))
        shutil.copyfile(saved, ASSETS / "tokenizer.json")


def load(auto_class: str, **arguments: Any) -> Any:
    import transformers

    loader = getattr(transformers, auto_class)
    if not has_code():
        return loader.from_pretrained(ASSETS, trust_remote_code=False, **arguments)
    with explained("definition", "A class that auto_map names does not load", f"{_REMEDY}."):
        return loader.from_pretrained(ASSETS, trust_remote_code=True, **arguments)


def obstacle() -> str | None:
    """Why run.py, which runs no code of the drop's, cannot prepare items as these classes do."""
    for auto_class, references in _own_classes().items():
        if not has_code():
            return (
                f"auto_map names {references[0]}, whose code is missing or may not run. {_REMEDY}"
            )
        try:
            own = type(load(auto_class))
        except StageError as error:
            return f"{error.failure.message.rstrip('.')}. {_REMEDY}"
        if methods := _overridden(own):
            return f"{own.__name__} has its own {listed(methods, 3)}, which run.py cannot repeat"
    return None


def _overridden(own: type) -> list[str]:
    dropped = [cls for cls in own.__mro__ if cls.__module__.startswith("transformers_modules")]
    inherited = {name for cls in own.__mro__ if cls not in dropped for name in vars(cls)}
    return [
        f"{name}()"
        for cls in dropped
        for name, value in vars(cls).items()
        if name in inherited and callable(value) and not isinstance(value, type)
        if not _SET_UP.fullmatch(name)
    ]
