"""The engine on OpenVINO's own runtime."""

import contextlib
import functools
import json
import threading
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import numpy as np

from .engine import Engine, NodeRun, OpenOptions, Port, SessionSettings, UnavailableError
from .files import GraphFile
from .forking import PerProcess
from .hardware import thread_limit, unmet_cpu_requirement
from .openvino_library import cause_of, import_openvino, read_graph, table_rows
from .openvino_threads import may_run_in_parallel, turns
from .signature import Signature, read_signature

# The provider option that names the device. Every other option is a property of OpenVINO's.
_DEVICE = "device_type"
_CPU_PROPERTIES = {
    # By default it rounds the inputs of products whose weights are integers.
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    # By default every process pins its threads to the same first cores.
    "ENABLE_CPU_PINNING": "NO",
}
_INT32_BOUND = 1 << 31


def _device(settings: SessionSettings) -> str:
    return str(settings["provider_options"].get(_DEVICE, "CPU"))


def _bound(port: Any, dtype: Any) -> int | None:
    """An integer input's values must lie from minus this up to just below it. None for any value.

    OpenVINO raises no error for a row past a table's end, or for an integer beyond 32 bits.
    """
    if dtype.kind != "i":
        return None
    return table_rows(port) or (_INT32_BOUND if dtype == np.int64 else None)


def _require_within(bound: int, name: str, array: Any) -> None:
    # One quick pass clears an array of small numbers that are not negative.
    if 0 <= int(np.bitwise_or.reduce(array, axis=None)) < bound:
        return
    if -bound <= int(array.min()) and int(array.max()) < bound:
        return
    if bound < _INT32_BOUND:
        raise ValueError(f'The input "{name}" has an index outside its table of {bound} rows.')
    raise ValueError(
        f'The input "{name}" has an integer beyond 32 bits, which OpenVINO cannot compute with. '
        'Use load("cpu") or load("portable").'
    )


class _CompiledGraph:
    """A compiled model, with the requests that no thread is using."""

    def __init__(self, openvino: Any, graph: Any, model: Any, signature: Signature) -> None:
        """`graph` is what `model` was compiled from."""
        self.model, self._tensor_class = model, openvino.Tensor
        # The compiled classes. Their Python subclasses inspect and convert every value again.
        self._create_request = functools.partial(
            openvino._pyopenvino.CompiledModel.create_infer_request, model
        )
        self._idle_requests, self._turns = [self._create_request()], turns()
        index_of = {name: index for index, port in enumerate(model.inputs) for name in port.names}
        self._inputs = []
        for port in signature.inputs:
            index, dtype = index_of[port.name], np.dtype(port.dtype)
            self._inputs.append((port.name, index, dtype, _bound(graph.input(index), dtype)))
        self._input_names = {port.name for port in signature.inputs}
        # On one thread, `infer` swallows an error and returns the outputs of the call before.
        on_cpu = "CPU" in model.get_property("EXECUTION_DEVICES")
        self._hides_errors = on_cpu and model.get_property("INFERENCE_NUM_THREADS") == 1
        # One stream takes its calls in turn anyway. Queued here, they learn of a failure in time.
        has_one_stream = on_cpu and int(model.get_property("NUM_STREAMS")) == 1
        self._queue = threading.Lock() if has_one_stream else contextlib.nullcontext()
        self._has_failed = False
        # Called with the request after each run.
        self.observer: Callable[[Any], None] | None = None

    def _tensors(self, inputs: Mapping[str, Any]) -> dict[int, Any]:
        # A request would answer a missing input with the value from its last run.
        if inputs.keys() != self._input_names:
            expected = ", ".join(name for name, *_ in self._inputs)
            raise ValueError(f"The model's inputs are {expected}. It got {', '.join(inputs)}.")
        tensors = {}
        for name, index, dtype, bound in self._inputs:
            array = inputs[name]
            if not isinstance(array, np.ndarray):
                array = np.array(array, dtype)
            elif array.dtype != dtype:
                raise ValueError(f'The input "{name}" must be {dtype}, and is {array.dtype}.')
            elif not array.flags.carray:  # Only aligned, writable, contiguous memory is shared.
                array = array.copy()
            if bound:
                _require_within(bound, name, array)
            tensors[index] = self._tensor_class(array, array.size > 0)
        return tensors

    def _infer(self, request: Any, tensors: dict[int, Any]) -> list[Any]:
        if self._hides_errors:
            request.start_async(tensors, None)
            request.wait()
            return list(request.results.values())
        # The flags ask for copies of the outputs, and no decoding of strings.
        return list(request.infer(tensors, False, False).values())

    def run(self, inputs: Mapping[str, Any]) -> list[Any] | None:
        """None once a run has failed, since later ones may then raise its error again."""
        tensors = self._tensors(inputs)
        try:
            request = self._idle_requests.pop()
        except IndexError:
            request = self._create_request()
        with self._queue, self._turns:
            if self._has_failed:
                return None
            try:
                outputs = self._infer(request, tensors)
            except Exception:
                self._has_failed = True
                raise
        if self.observer:
            self.observer(request)
        self._idle_requests.append(request)
        return outputs


class OpenVinoEngine(Engine):
    def __init__(
        self, graph: GraphFile, settings: SessionSettings, options: OpenOptions | None = None
    ) -> None:
        super().__init__(graph, settings, options)
        self.on_cpu = _device(settings) == "CPU"
        # A compiled model's threads are lost in a fork, so a forked process compiles its own.
        self._compiled: PerProcess[_CompiledGraph] = PerProcess()
        self._node_runs: list[NodeRun] = []

    @classmethod
    def hardware_name(cls, settings: SessionSettings) -> str:
        if (device := _device(settings)) == "CPU":
            return super().hardware_name(settings)
        try:
            return str(import_openvino().Core().get_property(device, "FULL_DEVICE_NAME"))
        except RuntimeError as error:
            raise UnavailableError(f"OpenVINO has no {device}: {cause_of(error)}") from error

    def for_pieces(self, cores: int) -> Engine:
        if not may_run_in_parallel():
            return self
        # One stream runs one request at a time, however many threads call it.
        streams = {"NUM_STREAMS": str(cores), "ENABLE_HYPER_THREADING": "YES"}
        options = {**self.settings["provider_options"], **streams}
        return type(self)(
            self.graph, {**self.settings, "threads": cores, "provider_options": options}
        )

    def start(self) -> None:
        self._compiled.get(self._compile)

    @functools.cached_property
    def _signature(self) -> Signature:
        signature = read_signature(self.graph.contents)
        self.graph.release_pages()
        return signature

    @functools.cached_property
    def _output_names(self) -> list[str]:
        return [port.name for port in self._signature.outputs]

    def _properties(self) -> dict[str, str]:
        # By default it computes in bfloat16 or float16 wherever the hardware has them.
        properties = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        if self.on_cpu:
            properties |= _CPU_PROPERTIES
            if threads := thread_limit(self.settings["threads"]):
                properties["INFERENCE_NUM_THREADS"] = str(threads)
        if self.options.profile_path:
            properties["PERF_COUNT"] = "YES"
        properties |= self.settings["provider_options"]
        properties.pop(_DEVICE, None)
        return properties

    def _compile(self) -> _CompiledGraph:
        if built_for := unmet_cpu_requirement(self.settings["requires"]):
            advice = 'Run onnxd on this hardware, or use load("portable").'
            raise UnavailableError(f"The artifact is for {built_for}. {advice}")
        openvino = import_openvino()
        # A core for each model. A shared core would keep the threads of freed models for reuse,
        # and a forked process would wait for those threads forever.
        core = openvino.Core()
        # With mapped weights, a copy over the version's files would change a loaded model.
        core.set_property({"ENABLE_MMAP": False})
        try:
            graph = read_graph(core, self.graph)
            with turns():
                model = core.compile_model(graph, _device(self.settings), self._properties())
        except UnavailableError:
            raise
        except Exception as error:
            raise UnavailableError(f"OpenVINO cannot run the graph: {cause_of(error)}") from error
        compiled = _CompiledGraph(openvino, graph, model, self._signature)
        if self.options.profile_path:
            provider = self.settings["provider"]
            compiled.observer = functools.partial(_record_nodes, self._node_runs, provider)
        return compiled

    @property
    def compiled_model(self) -> Any:
        """This process's CompiledModel."""
        return self._compiled.get(self._compile).model

    def input_ports(self) -> list[Port]:
        return self._signature.inputs

    def output_ports(self) -> list[Port]:
        return self._signature.outputs

    def metadata(self) -> dict[str, str]:
        return self._signature.metadata

    def _run(self, inputs: Mapping[str, Any]) -> list[Any]:
        while True:
            compiled = self._compiled.get(self._compile)
            if (outputs := compiled.run(inputs)) is not None:
                return outputs
            self._compiled.discard(compiled)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self._output_names, self._run(inputs), strict=True))

    def bare_call(self) -> Callable[[Mapping[str, Any]], Any]:
        self.start()
        return self._run

    def placement(self) -> dict[str, int]:
        return {self.settings["provider"]: len(self.compiled_model.get_runtime_model().get_ops())}

    def end_profile(self) -> list[NodeRun]:
        assert self.options.profile_path
        # As ONNX Runtime writes it: a trace that Perfetto opens. The nodes are laid end to end.
        events, elapsed = [], 0
        for run in self._node_runs:
            span = {"ph": "X", "pid": 0, "tid": 0, "ts": elapsed, "dur": run.microseconds}
            details = {"op_name": run.operator, "provider": run.provider}
            events.append({"cat": "Node", "name": run.node, **span, "args": details})
            elapsed += run.microseconds
        self.options.profile_path.write_text(json.dumps(events))
        return self._node_runs


def _record_nodes(runs: list[NodeRun], provider: str, request: Any) -> None:
    for node in request.profiling_info:
        if node.status == node.Status.EXECUTED:
            microseconds = node.real_time // timedelta(microseconds=1)
            runs.append(NodeRun(node.node_type, provider, node.node_name, microseconds))
