"""The model class, pipeline or decoding loop that a Hugging Face folder brings with it."""

from pathlib import Path
from typing import Any

from onnxd.messages import CUSTOM_GENERATE, StageError
from onnxd.worker.errors import listed


def loader(class_name: str, config: dict[str, Any]) -> str | None:
    """The Auto class that loads the folder's own code as this class, or in its place."""
    import transformers

    auto_map = config.get("auto_map") or {}
    for auto_class, target in auto_map.items():
        if str(target).endswith(f".{class_name}"):
            return str(auto_class)
    for auto_class in auto_map:
        mapping = getattr(getattr(transformers, auto_class, None), "_model_mapping", None)
        # Of every model type, since the folder's type may be its own.
        for stock in (auto_class, *(mapping._model_mapping.values() if mapping else ())):
            if class_name in ([stock] if isinstance(stock, str) else stock):
                return str(auto_class)
    return None


def require_script(folder: Path, name: str, reference: str) -> None:
    if not (folder / f"{reference.rpartition('.')[0]}.py").exists():
        raise StageError(
            "missing-part",
            f"The auto_map of {name} names {reference}, whose code is not in the folder.",
            "Copy that code beside config.json, and remove any `owner/name--` before its name. "
            "If transformers' own class is the right one, remove auto_map.",
        )


def is_in(model: Any) -> bool:
    layers = model.modules()
    return any(type(layer).__module__.startswith("transformers_modules") for layer in layers)


def obstacle(folder: Path, config: dict[str, Any]) -> str | None:
    """Why run.py, which runs no code of the drop's, cannot answer as the folder means it to."""
    if pipelines := config.get("custom_pipelines"):
        own, part = f"a pipeline of its own, {listed(list(pipelines))}", "custom_pipelines"
    elif (folder / CUSTOM_GENERATE).exists():
        own, part = "a generate() of its own", CUSTOM_GENERATE
    else:
        return None
    return f"it has {own}, which run.py cannot repeat. For transformers' own, remove {part}"
