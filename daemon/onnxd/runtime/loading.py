"""Read a version's manifest, and load its artifacts."""

import functools
import importlib
import importlib.util
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .engine import UnavailableError
from .engines import engine_class, hardware_name
from .session import Model
from .settings import TaskSettings


@functools.cache
def task_classes(task: str) -> tuple[type[Model], type[TaskSettings] | None]:
    """MODEL and SETTINGS of the module that has the task's name, if there is such a module."""
    if not importlib.util.find_spec(f".{task}", __package__):
        return Model, None
    module = importlib.import_module(f".{task}", __package__)
    return module.MODEL, getattr(module, "SETTINGS", None)


def _read_task(task: Mapping[str, Any]) -> tuple[type[Model], TaskSettings | None]:
    model_class, settings_class = task_classes(task["name"]) if task else (Model, None)
    if settings_class is None:
        return model_class, None
    if not task["serving"]:  # The method was withheld, and the manifest's notes say why.
        return Model, None
    return model_class, settings_class.from_dict(task["serving"])


class Version:
    """A version's folder. Creating one imports every module that its artifacts can need."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._manifest_bytes = (root / "manifest.json").read_bytes()
        self._manifest = json.loads(self._manifest_bytes)
        self._artifacts = self._manifest["artifacts"]
        self._model_class, self._settings = _read_task(self._manifest.get("task"))
        for artifact in self._artifacts.values():
            engine_class(artifact["session"]["provider"])

    def is_at(self, root: Path) -> bool:
        """Whether that folder still holds this version. A copy may be replaced in its place."""
        return root == self.root and (root / "manifest.json").read_bytes() == self._manifest_bytes

    def load(self, artifact: str | None = None, format: str = "onnx") -> Model:
        if artifact is not None:
            return self._load_artifact(artifact, format)
        preference = self._manifest["preference"]
        *faster, last = (name for name in preference if not self._has_better_match(name))
        for name in faster:
            try:
                return self._load_artifact(name, format)
            except UnavailableError as error:
                warnings.warn(f'Not using "{name}": {error}', RuntimeWarning, stacklevel=3)
        return self._load_artifact(last, format)

    def _load_artifact(self, name: str, format: str) -> Model:
        if name not in self._artifacts:
            available = ", ".join(self._artifacts)
            raise UnavailableError(f'No "{name}" artifact here; there is {available}.')
        artifact = self._artifacts[name]
        if format not in artifact["files"]:
            raise UnavailableError(f'The "{name}" artifact has no .{format} file.')
        libraries = [self.root / library for library in artifact["session"]["libraries"]]
        model = self._model_class(
            self.root / artifact["files"][format],
            {**artifact["session"], "libraries": libraries},
            provider=name,
            root=self.root,
            settings=self._settings,
        )
        # Opened now, since retention may remove the folder while the model is in use.
        for graph in artifact.get("graphs", ()):
            model.graph(Path(graph).stem)
        return model

    def _has_better_match(self, name: str) -> bool:
        """Whether another artifact of the same provider, but not this, was built on such hardware
        as this machine's."""
        session = self._artifacts[name]["session"]
        built_on = {}
        for other, hardware in self._manifest.get("hardware", {}).items():
            artifact = self._artifacts.get(other)
            if artifact and artifact["session"]["provider"] == session["provider"]:
                built_on[other] = hardware["name"]
        if name not in built_on or len(set(built_on.values())) < 2:
            return False
        try:
            here = hardware_name(session)
        except UnavailableError:
            return False
        return built_on[name] != here and here in built_on.values()

    def answer(self, words: Sequence[str]) -> str:
        """What `python run.py INPUT...` prints."""
        answer = self.load()._answer_command_line(words)
        if isinstance(answer, str):
            return answer
        return json.dumps(answer, ensure_ascii=False, default=lambda array: array.tolist())

    def describe(self) -> str:
        """What `python run.py` prints."""
        lines = [f"{self._manifest['model']}, version {self._manifest['version']}"]
        for side in ("input", "output"):
            for port in self._manifest[f"{side}s"]:
                lines.append(f"{side:9}{port['name']}: {port['type']} {port['shape']}")
        for name, artifact in self._artifacts.items():
            lines.append(f"artifact {name}: {artifact['variant']}")
        return "\n".join(lines)
