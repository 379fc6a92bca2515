"""The engine on ONNX Runtime, for any of its providers that takes host arrays."""

import functools
import json
import os
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from .engine import Cache, Engine, NodeRun, OpenOptions, Port, SessionSettings, UnavailableError
from .files import GraphFile
from .forking import PerProcess
from .hardware import default_threads, unmet_cpu_requirement
from .ort_cache import OrtCache

_OPTIMIZATION_LEVELS = {
    "disabled": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
# An error is raised anyway, and logging it would put a caller's inputs into the log.
_LOG_FATAL_ONLY = 4
_WEIGHTS_FOLDER_KEY = "session.model_external_initializers_file_folder_path"
# Each provider's name with its options.
Providers = list[tuple[str, dict[str, str]]]


def _release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]


class OrtEngine(Engine):
    def __init__(
        self, graph: GraphFile, settings: SessionSettings, options: OpenOptions | None = None
    ) -> None:
        super().__init__(graph, settings, options)
        self._requires = settings["requires"]
        # A session's thread pool is lost in a fork, so a forked process opens its own session.
        self._session: PerProcess[Any] = PerProcess()
        self._output_names: list[str] = []
        self._libraries = [str(Path(library).absolute()) for library in settings["libraries"]]

    def start(self) -> None:
        self._session.get(lambda: self._open(from_path=True))

    @property
    def session(self) -> Any:
        """This process's InferenceSession."""
        return self._session.get(self._open)

    def _unmet_requirement(self) -> str | None:
        """What the artifact was built for, in words, if this machine is not that."""
        installed = ort.__version__
        oldest = self._requires.get("min_onnxruntime", "0")
        if _release(installed) < _release(oldest):
            return f"ONNX Runtime {oldest} or later"
        if self._requires.get("onnxruntime", installed) != installed:
            return f"ONNX Runtime {self._requires['onnxruntime']}"
        return unmet_cpu_requirement(self._requires)

    def _providers(self) -> Providers:
        """All of them must start."""
        options = dict(self.settings["provider_options"])
        if self.graph.cache and self.settings["cache_option"]:
            options[self.settings["cache_option"]] = str(self.graph.cache)
        return [(self.settings["provider"], options)]

    def _session_options(self) -> Any:
        settings, asked = self.settings, self.options
        options = asked.native or ort.SessionOptions()
        options.log_severity_level = _LOG_FATAL_ONLY
        options.graph_optimization_level = _OPTIMIZATION_LEVELS[settings["optimization"]]
        options.intra_op_num_threads = settings["threads"] or default_threads()
        for key, value in settings["config"].items():
            options.add_session_config_entry(key, value)
        # Once the first session has loaded a library, the path finds it even if the file is gone.
        for library in self._libraries:
            options.register_custom_ops_library(library)
        if asked.record_placement:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if asked.profile_path:
            options.enable_profiling = True
            options.profile_file_prefix = str(asked.profile_path.with_suffix(""))
        return options

    def _open(self, from_path: bool = False) -> Any:
        if built_for := self._unmet_requirement():
            advice = 'Run onnxd on this hardware, or use load("portable").'
            raise UnavailableError(f"The artifact is for {built_for}. {advice}")
        if (provider := self.settings["provider"]) not in ort.get_available_providers():
            raise UnavailableError(f"This build of ONNX Runtime has no {provider}.")
        providers = self._providers()
        session = self._open_path(providers) if from_path else self._open_later(providers)
        # A provider whose libraries are missing is dropped with only a log line.
        for name, _ in providers:
            if name not in session.get_providers():
                raise UnavailableError(
                    f"{name} did not start: its libraries or device are missing."
                )
        self._output_names = [port.name for port in session.get_outputs()]
        return session

    def _open_path(self, providers: Providers) -> Any:
        path, options = str(self.graph.path), self._session_options()
        return ort.InferenceSession(path, options, providers, enable_fallback=False)

    def _open_later(self, providers: Providers) -> Any:
        """After `load`, when the version may have been deleted or replaced."""
        if self.graph.is_overwritten():
            raise UnavailableError(f"{self.graph.path} was overwritten. Load the model again.")
        try:
            return self._open_mappings(providers)
        except Exception:
            # The runtime takes the external weights of a subgraph only from a file.
            if not (self.graph.weights_files and self.graph.is_on_disk()):
                raise
        finally:
            self.graph.release_pages()
        return self._open_path(providers)

    def _open_mappings(self, providers: Providers) -> Any:
        options = self._session_options()
        if weights := self.graph.weights_files:
            options.add_external_initializers_from_files_in_memory(
                list(weights), list(weights.values()), [len(file) for file in weights.values()]
            )
        # Without this, it would look for any other weights in the working directory.
        options.add_session_config_entry(_WEIGHTS_FOLDER_KEY, os.devnull)
        session = ort.InferenceSession(
            bytes(self.graph.contents), options, providers, enable_fallback=False
        )
        # The session would keep these bytes, another copy of the weights, only for a fallback.
        session._model_bytes = None
        return session

    def input_ports(self) -> list[Port]:
        return [Port(port.name, port.type, port.shape) for port in self.session.get_inputs()]

    def output_ports(self) -> list[Port]:
        return [Port(port.name, port.type, port.shape) for port in self.session.get_outputs()]

    def metadata(self) -> dict[str, str]:
        return dict(self.session.get_modelmeta().custom_metadata_map)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        session = self._session.get(self._open)
        outputs = session.run(self._output_names, inputs)
        return dict(zip(self._output_names, outputs, strict=True))

    def bare_call(self) -> Callable[[Mapping[str, Any]], Any]:
        return functools.partial(self.session.run, None)

    def memory_place(self) -> tuple[str, int]:
        """The kind and the index of the device that holds its arrays, as the runtime names them."""
        return "cpu", 0

    def open_cache(self, capacity: int, encoded: Mapping[str, Any]) -> Cache:
        return OrtCache(self.session, self.memory_place(), capacity, encoded)

    def placement(self) -> dict[str, int]:
        nodes: Counter[str] = Counter()
        for part in self.session.get_provider_graph_assignment_info():
            nodes[part.ep_name] += len(part.get_nodes())
        return dict(nodes)

    def end_profile(self) -> list[NodeRun]:
        assert self.options.profile_path
        profile = Path(self.session.end_profiling()).replace(self.options.profile_path)
        # Not strict, since the runtime writes the names of nodes unescaped.
        events = json.loads(profile.read_bytes(), strict=False)
        runs = []
        for event in events:
            if event["name"].endswith("_kernel_time"):
                operator, provider = event["args"]["op_name"], event["args"]["provider"]
                runs.append(NodeRun(operator, provider, event["name"], event["dur"]))
        return runs
