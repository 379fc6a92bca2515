"""An ONNX file from any producer. It is converted only as far as the runtime needs."""

import ast
import contextlib
import functools
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort
from google.protobuf.message import DecodeError
from onnx.reference import ReferenceEvaluator

from onnxd.messages import SNAPSHOT, Export, Session, StageError
from onnxd.worker import sessions
from onnxd.worker.errors import explained, listed, require_trust
from onnxd.worker.export.source import Source, Strategy, ultralytics_images
from onnxd.worker.export.sources import shown
from onnxd.worker.graph import editing, protos, scatters
from onnxd.worker.graph.narrow import narrow_doubles
from onnxd.worker.reference.probes import Run
from onnxd.worker.samples.labels import names_by_index
from onnxd.worker.sessions import runtime_limits
from onnxd.worker.values import Values

_KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
_YOLOV5_USUAL_SIDE = 640


class OnnxFile(Source):
    def __init__(self, request: Export, path: Path) -> None:
        super().__init__("onnx", shown(path))
        self.path, self.wanted_opset = path, request.opset
        model = self._read()
        self.opset, self.ir_version = protos.default_opset(model), model.ir_version
        local = {function.domain for function in model.functions}
        self.foreign = sorted(
            {
                f"{node.op_type} of domain {node.domain}"
                for node in protos.all_nodes(model.graph)
                if node.domain not in (*_KNOWN_DOMAINS, *local)
            }
        )
        self._has_race = scatters.has_racing_scatter(model)
        self.external = self._external_files(model)
        if request.custom_ops and self._needs_library():
            self.hints.libraries = (self._load_library(request, request.custom_ops),)
        names = [value.name for value in model.graph.input]
        if any(re.search(r"(?i)past_?key|^past[_.]|cache", name) for name in names):
            self.hints.kv_cache = True
        self._read_metadata(model)
        self._written: Run | None = None
        self._source: Run | None = None

    def _needs_library(self) -> bool:
        try:
            sessions.open_plain(self.path)
        except Exception as error:
            return bool(self.foreign) or "registered" in str(error)
        return False

    def _load_library(self, request: Export, name: str) -> str:
        require_trust(request.code, f"The operator library {name}")
        library = Path(SNAPSHOT, request.drop.options or request.drop.source).parent / name
        if not library.is_file() or not library.resolve().is_relative_to(Path(SNAPSHOT).resolve()):
            message = f"custom_ops names {name}, which is not in the drop."
            raise StageError("missing-part", message, "Put it beside the options file.")
        hint = "Build it for this machine, against the ONNX Runtime that `onnxd doctor` names."
        with explained("custom-operator", f"{name} does not load", hint):
            ort.SessionOptions().register_custom_ops_library(str(library.absolute()))
        return str(library)

    def _read_metadata(self, model: onnx.ModelProto) -> None:
        """As Ultralytics and YOLOv5 write it: Python's literals, under these keys."""
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        stride = int(metadata["stride"]) if metadata.get("stride", "").isdecimal() else None
        hints = self.hints
        with contextlib.suppress(KeyError, TypeError, ValueError, SyntaxError):
            names = ast.literal_eval(metadata["names"])
            numbered = names if isinstance(names, dict) else dict(enumerate(names))
            hints.label_names = names_by_index(numbered)
        with contextlib.suppress(KeyError, TypeError, ValueError, SyntaxError):
            height, width = map(int, ast.literal_eval(metadata["imgsz"]))
            hints.task, hints.sizes = metadata["task"], {"height": height, "width": width}
            hints.image_defaults = ultralytics_images(hints.task, height, width, stride)
        if stride and hints.label_names and not hints.task:
            self._recognize_yolov5(model.graph, stride)

    def _recognize_yolov5(self, graph: onnx.GraphProto, stride: int) -> None:
        """Its metadata has no task and no size. It reads arrays as RGB."""
        rows = graph.output[0].type.tensor_type.shape.dim
        image = graph.input[0].type.tensor_type.shape.dim if graph.input else ()
        if len(graph.output) == 1 and len(rows) == 3 and len(image) == 4:
            height, width = (side.dim_value or _YOLOV5_USUAL_SIDE for side in image[2:])
            self.hints.task, self.hints.sizes = "detect", {"height": height, "width": width}
            letterbox = ultralytics_images("detect", height, width, stride)
            self.hints.image_defaults = letterbox | {"bgr_arrays": False}

    def _read(self) -> onnx.ModelProto:
        again = "Export or copy it again, and compare its size with the original's."
        try:
            model = onnx.load(self.path, format="protobuf", load_external_data=False)
        except DecodeError as error:
            message = f"{self.name} is truncated or damaged: it cannot be read as ONNX."
            raise StageError("corrupt", message, again) from error
        if not model.graph.output or (not model.opset_import and model.ir_version >= 3):
            message = f"{self.name} is truncated or not ONNX: it has no graph or no opset."
            raise StageError("corrupt", message, again)
        if model.ir_version > onnx.IR_VERSION:
            raise StageError(
                "too-new",
                f"{self.name} has IR version {model.ir_version}, and the newest that this "
                f"runtime reads is {runtime_limits()[1]}.",
                "Export it with an older onnx package, or upgrade onnx and ONNX Runtime.",
            )
        return model

    def _external_files(self, model: onnx.ModelProto) -> set[str]:
        needed: dict[str, int] = {}
        for _, tensor in protos.all_tensors(model.graph):
            if onnx.external_data_helper.uses_external_data(tensor):
                entry = {item.key: item.value for item in tensor.external_data}
                end = int(entry.get("offset", 0)) + int(entry.get("length", 0))
                needed[entry["location"]] = max(end, needed.get(entry["location"], 0))
        for location, size in needed.items():
            file = self.path.parent / location
            if not file.resolve().is_relative_to(self.path.parent.resolve()):
                message = f"{self.name} keeps its weights in {location}, outside its own folder."
                raise StageError("outside-drop", message, "Save it with the data file beside it.")
            if not file.is_file():
                message = f"{self.name} keeps its weights in {location}, which is missing."
                raise StageError("missing-part", message, f"Drop {location} beside it.")
            if file.stat().st_size < size:
                message = f"{location} is truncated: {file.stat().st_size:,} of {size:,} bytes."
                raise StageError("corrupt", message, "Copy it again.")
        return set(needed)

    def strategies(self) -> Iterator[Strategy]:
        if self.wanted_opset in (None, self.opset):
            yield "as dropped", functools.partial(self._write, None)
        newest, ir_version = runtime_limits()
        if self.wanted_opset:
            targets = [self.wanted_opset]
        elif self.opset > newest:
            targets = [newest, newest - 1]
        else:
            # The same opset lowers only the IR version; others may have the kernel that it lacks.
            targets = [self.opset] if self.ir_version > ir_version else []
            targets += [opset for opset in (13, 21, newest) if opset != self.opset]
        if not self.opset:  # It uses no operator of the default domain, so has none to convert.
            targets = [0]
        for opset in targets:
            yield f"converted to opset {opset}", functools.partial(self._write, opset)
        yield "with float32 where there is no float64 kernel", self._narrow

    def _narrow(self, target: Path) -> None:
        model = ir.load(self.path, format="protobuf")
        model.ir_version = max(min(model.ir_version, runtime_limits()[1]), 4)
        if not (notes := narrow_doubles(model)):
            raise ValueError("it has no such operator")
        editing.save(model, target)
        notes += self._remove_race(target)
        self._written = sessions.open_plain(target, self.hints.libraries).run
        self._source = self._reference()
        self.export_notes = [*notes, "It was compared with the original on onnx.reference."]

    def _write(self, opset: int | None, target: Path) -> None:
        self._written = self._source = None
        if opset is None and not self.external:
            shutil.copyfile(self.path, target)
        elif opset is None:
            editing.save(ir.load(self.path, format="protobuf"), target)
        else:
            model = onnx.load(self.path, format="protobuf", load_external_data=False)
            if opset != self.opset:
                model = onnx.version_converter.convert_version(model, opset)
            model.ir_version = max(min(model.ir_version, runtime_limits()[1]), 4)
            if self.external:
                converted = ir.from_proto(model)
                ir.external_data.set_base_dir(converted.graph, self.path.parent)
                editing.save(converted, target)
            else:
                onnx.save(model, target)
        self.export_notes = self._remove_race(target)
        written = sessions.open_plain(target, self.hints.libraries).run
        try:
            self._source = self._open_dropped(sessions.plain_session(self.hints.libraries))
        except Exception:
            self._source, self._written = self._reference(), written
            self.export_notes.append(
                f"The runtime cannot load the file as it is (opset {self.opset}, IR version "
                f"{self.ir_version}), so it was converted to opset {opset} and compared with the "
                "original on onnx.reference."
            )

    def _remove_race(self, target: Path) -> list[str]:
        if not self._has_race:
            return []
        model = ir.external_data.load_to_model(ir.load(target, format="protobuf"))
        editing.save(scatters.replace_racing_scatters(model), target)
        return [
            "Its ScatterND was rewritten, since the runtime's loses updates on several threads."
        ]

    def _open_dropped(self, session: Session) -> Run:
        if self._has_race:
            session = replace(session, threads=1)
        return sessions.open_model(self.path, session).run

    def _reference(self) -> Run:
        evaluator = ReferenceEvaluator(onnx.load(self.path, format="protobuf"))

        def run(feeds: Values) -> Values:
            outputs: Any = evaluator.run(None, feeds)
            return dict(zip(evaluator.output_names, outputs, strict=True))

        return run

    def run(self, feeds: Values) -> Values:
        assert self._source
        return self._source(feeds)

    def try_inputs(self, feeds: Values) -> Values:
        if self._written:  # The reference evaluator accepts inputs that no runtime would.
            self._written(feeds)
        return self.run(feeds)

    def harmless_variant(self) -> tuple[str, Run] | None:
        is_large = protos.size_with_data(self.path) > protos.MAX_SINGLE_FILE_BYTES / 2
        # Either the runtime cannot load the file, or a second copy would double the job's memory.
        if self._written or is_large:
            return None
        packed = Session(optimization="disabled", libraries=self.hints.libraries)
        run = self._open_dropped(sessions.without_spinning(packed))
        return "when the runtime prepacks its weights", run

    def failure(self, errors: dict[str, str]) -> StageError:
        first, *_ = errors.values()
        if self.foreign and not self.hints.libraries:
            return StageError(
                "custom-operator",
                f"{self.name} uses operators that the runtime does not have: "
                f"{listed(self.foreign)}.",
                "Export the model with standard operators. Or drop their library with it, and set "
                'custom_ops = "libNAME.so" in the options file; that needs security.libraries.',
            )
        if locale := re.search(r"locale with name:? ?([\w.@-]+?):", first):
            return StageError(
                "missing-locale",
                f"{self.name} needs the locale {locale[1]}, which is not installed.",
                f"Install it (on Debian: the locales package, then `localedef -i "
                f"{locale[1].partition('.')[0]} -f UTF-8 {locale[1]}`).",
            )
        newest = runtime_limits()[0]
        if self.opset > newest or self.wanted_opset:
            wanted = self.wanted_opset or newest
            return StageError(
                "opset",
                f"{self.name} has opset {self.opset}, and cannot be converted to {wanted}: "
                f"{errors[f'converted to opset {wanted}']}",
                f"Export it with an opset up to {newest}."
                if self.opset > newest
                else "Leave `opset` out of the options, and it keeps its own.",
            )
        return StageError(
            "does-not-run",
            f"ONNX Runtime cannot run {self.name}: {first}",
            "Export it again with operators and types that the runtime's CPU provider has. "
            "The log has each conversion that was tried.",
        )
