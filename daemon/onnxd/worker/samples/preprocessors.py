"""Load the drop's tokenizer and processors, with their own classes where `auto_map` names any."""

import contextlib
import re
import shutil
from pathlib import Path
from typing import Any

from onnxd.messages import CodePolicy, StageError
from onnxd.worker.errors import listed, require_trust
from onnxd.worker.samples.context import ASSETS, model_config

_AUTO_CLASSES = ("AutoTokenizer", "AutoImageProcessor", "AutoFeatureExtractor", "AutoProcessor")
_CONFIGS = (
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
# These methods see no item, so a comparison on any items shows all that they do.
_SET_UP = re.compile(r"__init__|_?save_\w+|update_post_processor")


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


def gather_code(folder: Path, policy: CodePolicy) -> None:
    """Copy the folder's scripts to the assets, if it has those classes and they may run."""
    references = [reference for group in _own_classes().values() for reference in group]
    scripts = {script.stem: script for script in folder.glob("*.py")}
    if references and {reference.partition(".")[0] for reference in references} <= scripts.keys():
        with contextlib.suppress(StageError):  # `obstacle` reports it.
            require_trust(policy, references[0])
            for script in scripts.values():
                shutil.copyfile(script, ASSETS / script.name)


def has_code() -> bool:
    return any(ASSETS.glob("*.py"))


def load(auto_class: str, **arguments: Any) -> Any:
    import transformers

    loader = getattr(transformers, auto_class)
    return loader.from_pretrained(ASSETS, trust_remote_code=has_code(), **arguments)


def obstacle() -> str | None:
    """Why run.py, which runs no code of the drop's, cannot prepare items as these classes do."""
    for auto_class, references in _own_classes().items():
        if not has_code():
            return (
                f"auto_map names {references[0]}, whose code is missing or may not run. If "
                "transformers' own class does the same, remove that entry"
            )
        try:
            own = type(load(auto_class))
        except Exception:
            return f"{references[0]} does not load"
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
