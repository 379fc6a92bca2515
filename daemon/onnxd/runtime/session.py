"""A loaded artifact, which runs its graph with the settings that it was verified with."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .engine import NodeRun, OpenOptions, Port, SessionSettings
from .engines import create_engine
from .files import GraphFile

# The key of the ONNX metadata that names the optional inputs, each with the number that fills it.
DEFAULTS = "onnxd.defaults"
# In a session's config: by input, the outputs whose row is NaN whenever that input's row holds one.
_NAN_REACHES = "onnxd.nan_reaches"
# There too: the inputs in which the source refuses a negative id. ONNX counts one from the end.
_NON_NEGATIVE = "onnxd.non_negative"


def optional_inputs(metadata: Mapping[str, str]) -> dict[str, int]:
    return dict(json.loads(metadata.get(DEFAULTS, "{}")))


def with_defaults(
    inputs: Mapping[str, Any], ports: Sequence[Any], defaults: Mapping[str, int]
) -> dict[str, Any]:
    """An optional input that is left out takes its sizes from the inputs that were given."""
    filled = dict(inputs)
    given = [port for port in ports if port.name in inputs]
    if not given:
        return filled
    sizes: dict[Any, int] = {}
    for port in given:
        sizes.update(zip(port.shape, np.shape(inputs[port.name]), strict=False))
    for port in ports:
        if port.name in defaults and port.name not in inputs:
            shape = [sizes.get(dimension, dimension) for dimension in port.shape]
            filled[port.name] = np.full(shape, defaults[port.name], np.int64)
    return filled


def _holds_negative(ids: Any) -> bool:
    """False for an array on a device. `argmin` starts several times as fast as `min`."""
    if isinstance(ids, list):
        ids = np.asarray(ids)
    return isinstance(ids, np.ndarray) and ids.size > 0 and ids.item(ids.argmin()) < 0


class Model:
    """`provider` is the artifact's name, `root` the version's folder, and `settings` the record
    of what the task's method needs. Subclasses add that method."""

    def __init__(
        self,
        path: Path,
        session: SessionSettings,
        *,
        provider: str = "",
        root: Path | None = None,
        settings: Any = None,
        options: OpenOptions | None = None,
    ) -> None:
        self.provider, self.root, self.settings = provider, root or path.parent.parent, settings
        graph = GraphFile(path, self.root, has_cache=bool(session["cache_option"]))
        self.engine = create_engine(graph, session, options)
        self._nan_reaches = json.loads(session["config"].get(_NAN_REACHES, "{}"))
        self._non_negative = json.loads(session["config"].get(_NON_NEGATIVE, "[]"))
        self._other_graphs: dict[str, Model] = {}
        self._start()

    def _start(self) -> None:
        """Open what the model needs from the version's folder, so that `load` sees any failure."""
        self.engine.start()

    @functools.cached_property
    def input_ports(self) -> list[Port]:
        return self.engine.input_ports()

    @functools.cached_property
    def output_ports(self) -> list[Port]:
        return self.engine.output_ports()

    @functools.cached_property
    def inputs(self) -> list[str]:
        return [port.name for port in self.input_ports]

    @functools.cached_property
    def outputs(self) -> list[str]:
        return [port.name for port in self.output_ports]

    @functools.cached_property
    def metadata(self) -> dict[str, str]:
        return self.engine.metadata()

    @functools.cached_property
    def _defaults(self) -> dict[str, int]:
        return optional_inputs(self.metadata)

    @functools.cached_property
    def _float64_inputs(self) -> list[str]:
        return [port.name for port in self.input_ports if port.type == "tensor(double)"]

    def run(self, inputs: Mapping[str, Any], device_outputs: bool = False) -> dict[str, Any]:
        """Outputs by name. On a GPU, inputs may be device arrays, and on request outputs are."""
        if self._defaults and not self._defaults.keys() <= inputs.keys():
            inputs = with_defaults(inputs, self.input_ports, self._defaults)
        for name, array in inputs.items():
            if not isinstance(array, np.ndarray):
                continue
            if not array.dtype.isnative:  # ONNX Runtime would read its bytes in the wrong order.
                inputs = {**inputs, name: (array := array.astype(array.dtype.newbyteorder()))}
            if name in self._float64_inputs and array.dtype == np.float32:
                inputs = {**inputs, name: array.astype(np.float64)}
        for name in self._non_negative:
            if _holds_negative(inputs.get(name)):
                raise ValueError(f'The input "{name}" holds a negative id, which its table lacks.')
        if device_outputs:
            return self.engine.run_on_device(inputs)
        outputs = self.engine.run(inputs)
        # Some kernels drop NaN, so a row with a gap would get an ordinary answer.
        for name, reached in self._nan_reaches.items():
            if (is_nan := np.isnan(inputs[name])).any():
                rows = is_nan.reshape(len(is_nan), -1).any(1)
                for output in reached:
                    outputs[output][rows] = np.nan
        return outputs

    def graph(self, role: str) -> "Model":
        """A graph of the same artifact, such as "encoder"."""
        main = self.engine.graph.path
        if role == main.stem:
            return self
        if role not in self._other_graphs:
            path = main.with_stem(role)
            if not path.exists():  # A generator has an .ort file only of its main graph.
                path = path.with_suffix(".onnx")
            self._other_graphs[role] = Model(
                path, self.engine.settings, provider=self.provider, root=self.root
            )
        return self._other_graphs[role]

    def pinned(self, shape: Sequence[int], dtype: Any = np.float32) -> Any:
        """An empty array in pinned memory. Filled and passed to `run`, it saves a copy."""
        return self.engine.pinned(shape, dtype)

    def to_device(self, array: Any) -> Any:
        """A copy of a host array on the model's GPU."""
        return self.engine.to_device(array)

    def placement(self) -> dict[str, int]:
        """How many nodes each provider took. It needs `OpenOptions.record_placement`."""
        return self.engine.placement()

    def end_profile(self) -> list[NodeRun]:
        """Every node's runs so far. It needs `OpenOptions.profile_path`."""
        return self.engine.end_profile()

    def _answer_command_line(self, words: Sequence[str]) -> Any:
        """The method's answer to the arguments of `python run.py INPUT...`."""
        raise SystemExit("This version has no method for its inputs. Load it, and call run().")
