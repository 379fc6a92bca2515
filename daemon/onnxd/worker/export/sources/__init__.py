"""Tell formats apart by content, and open each as a `Source`."""

import pkgutil
import zipfile
from pathlib import Path

from onnxd.messages import (
    DISTRIBUTED_INDEX,
    SNAPSHOT,
    Export,
    StageError,
    booster_format,
    is_torch_pickle,
)
from onnxd.worker.errors import explained
from onnxd.worker.export.source import Source
from onnxd.worker.samples.context import has_processor, model_config

# Named, not imported: an ONNX file must not pay for importing torch.
OPENERS = {
    "onnx": "onnx_file:OnnxFile",
    "checkpoint": "checkpoint:open_checkpoint",
    "safetensors": "checkpoint:open_checkpoint",
    "distributed": "checkpoint:open_checkpoint",
    "torchscript": "programs:open_torchscript",
    "pt2": "programs:open_program",
    "pretrained": "pretrained:open_pretrained",
    "pickle": "table_models:open_pickle",
    "lightgbm": "table_models:open_lightgbm",
    "xgboost": "table_models:open_xgboost",
}
# These formats have their own architecture, and say nothing of how images are prepared.
_COMPLETE_MODELS = ("pickled module", "torchscript", "pt2", "onnx")
_ACCEPTED = (
    "Drop an ONNX file, a PyTorch checkpoint, a Hugging Face or timm folder, or a model of "
    "scikit-learn, LightGBM or XGBoost."
)
# joblib may compress a pickle, which then has the mark of an archive.
_PICKLE_SUFFIXES = {".joblib", ".pkl", ".pickle", ".sav"}
_COMPRESSED = (b"\x78", b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x5d\0", b"\x04\x22\x4d\x18")
_AGAIN = "Copy or download it again, and compare its size with the original's."
_TF2ONNX = "Convert it to ONNX, for example with tf2onnx."
_UNPACK = "Unpack it, and drop what it holds."
_FOREIGN = {
    b"\x89HDF": ("a Keras or HDF5 file", _TF2ONNX),
    b"GGUF": ("a GGUF file", "Drop the Hugging Face folder that it was made from."),
    b"TFL3": ("a TensorFlow Lite file", _TF2ONNX),
    b"ORTM": ("in the .ort format, which cannot be changed", "Drop the .onnx file behind it."),
    b"\x1f\x8b": ("a compressed archive", _UNPACK),
    b"\xfd7zXZ": ("a compressed archive", _UNPACK),
    b"7z\xbc\xaf": ("a compressed archive", _UNPACK),
    b"Rar!": ("a compressed archive", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("a compressed archive", _UNPACK),
    b"<!DO": ("a web page", "The download gave a page in place of the model: use the raw link."),
    b"<htm": ("a web page", "The download gave a page in place of the model: use the raw link."),
}
# These have no mark of their own, so the name counts once the content has proved no use.
_FOREIGN_SUFFIXES = {
    ".keras": ("a Keras model", 'Convert it with model.export("model.onnx", format="onnx").'),
    ".pb": ("a TensorFlow graph", _TF2ONNX),
    ".mlmodel": ("a Core ML model", "Drop the model that it was converted from."),
    ".engine": ("a TensorRT engine", "Drop the .onnx file that it was built from."),
    ".tar": ("an archive", _UNPACK),
    ".bz2": ("an archive", _UNPACK),
    ".index": ("a TensorFlow checkpoint", _TF2ONNX),
    ".msgpack": ("a Flax checkpoint", "Drop the model's PyTorch weights, or convert it to ONNX."),
    ".ocdbt": ("an Orbax checkpoint", "Drop the model's PyTorch weights, or convert it to ONNX."),
    ".pdmodel": ("a Paddle model", "Convert it to ONNX with paddle2onnx."),
    ".pdparams": ("a Paddle checkpoint", "Convert it to ONNX with paddle2onnx."),
    ".nemo": ("a NeMo model", 'Convert it with model.export("model.onnx").'),
    ".cbm": ("a CatBoost model", 'Convert it with save_model("model.onnx", format="onnx").'),
    ".skops": ("a skops file", "Save the model with joblib.dump."),
    ".plan": ("a TensorRT engine", "Drop the .onnx file that it was built from."),
    ".trt": ("a TensorRT engine", "Drop the .onnx file that it was built from."),
    ".pte": ("an ExecuTorch program", "Drop the model that it was converted from."),
}


class _RecognizedError(StageError):
    """The content has the mark of a format that onnxd does not read."""


def open_source(request: Export) -> Source:
    name = request.drop.source
    path = Path(request.trained) if request.trained else Path(SNAPSHOT, name)
    if request.drop.kind == "pretrained":
        return _open("pretrained", request, path)
    try:
        return _open(sniff(path), request, path)
    except _RecognizedError:
        raise
    except StageError as error:
        suffix = "" if name.lower().endswith(".pth.tar") else path.suffix.lower()
        is_unread = error.failure.kind in ("unknown-format", "corrupt")
        if not is_unread or suffix not in _FOREIGN_SUFFIXES:
            raise
        description, hint = _FOREIGN_SUFFIXES[suffix]
        message = f"{name} seems to be {description}, which onnxd does not read."
        raise StageError("unknown-format", message, hint) from error


def _open(kind: str, request: Export, path: Path) -> Source:
    source: Source = pkgutil.resolve_name(f"{__name__}.{OPENERS[kind]}")(request, path)
    steps = request.preprocess
    if (steps.resize or steps.crop) and steps.mean is None and steps.std is None:
        _refuse_unused_colours(request, source)
    return source


def _refuse_unused_colours(request: Export, source: Source) -> None:
    """The drop names a mean and std, and only its user knows if the model applies them itself."""
    if request.architecture and source.format in _COMPLETE_MODELS:
        raise StageError(
            "options",
            f"{source.name} is a whole model, so [preprocess] gets no mean and std from "
            "`architecture`, which is for a state dict.",
            "Add `mean` and `std` to [preprocess], or remove `architecture` if it needs none.",
        )
    if "pretrained_cfg" in model_config() and not (source.hints.image_defaults or has_processor()):
        raise StageError(
            "options",
            f"timm did not build {source.name}, so [preprocess] gets no mean and std from timm's "
            "config.json.",
            "Add `mean` and `std` to [preprocess]. If the model needs none, write 0 and 1.",
        )


def shown(path: Path) -> str:
    """The name by which the user knows a file."""
    return str(path.relative_to(SNAPSHOT)) if path.is_relative_to(SNAPSHOT) else path.name


def sniff(path: Path) -> str:
    name = shown(path)
    if path.name == DISTRIBUTED_INDEX and not path.is_file():
        message = f"{name}, the index of the .distcp files beside it, is missing."
        hint = "Copy the whole folder: a pattern such as * leaves out names that start with a dot."
        raise StageError("missing-part", message, hint)
    if not path.is_file():
        raise StageError("missing-part", f"{name} is missing.", "Add it to the drop.")
    with path.open("rb") as file:
        head = file.read(512)
    if not head:
        raise StageError("empty", f"{name} is empty.", _AGAIN)
    if head.startswith(b"version https://git-lfs"):
        message = f"{name} is a Git LFS pointer, not the model itself."
        raise StageError("lfs-pointer", message, "Run `git lfs pull`, and drop the real file.")
    if head.startswith(b"PK\x03\x04"):
        return _sniff_archive(path, name)
    if path.name == DISTRIBUTED_INDEX:
        return "distributed"
    if path.name.endswith(".index.json"):
        return "safetensors"
    if head[8:9] == b"{" and not any(head[4:8]):
        from safetensors import safe_open

        # Its header gives its size.
        with explained("corrupt", f"{name} is truncated or damaged", _AGAIN), safe_open(path, "np"):
            return "safetensors"
    if is_torch_pickle(head):
        return "checkpoint"
    if booster := booster_format(head):
        return booster
    has_pickle_name = not _PICKLE_SUFFIXES.isdisjoint(map(str.lower, path.suffixes))
    if head[:1] == b"\x80" or (has_pickle_name and head.startswith(_COMPRESSED)):
        return "pickle"
    for magic, (description, hint) in _FOREIGN.items():
        if head.startswith(magic) or head[4:8] == magic:
            raise _RecognizedError("unknown-format", f"{name} is {description}.", hint)
    if head[:1] in b"\x08\x12\x3a\x42":  # The fields with which a ModelProto can start.
        return "onnx"
    raise StageError("unknown-format", f"{name} is not a model that onnxd knows.", _ACCEPTED)


def _sniff_archive(path: Path, name: str) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.rpartition("/")[2] for member in archive.namelist()}
    except (zipfile.BadZipFile, OSError) as error:
        raise StageError("corrupt", f"{name} is truncated or damaged.", _AGAIN) from error
    markers = {"archive_format": "pt2", "constants.pkl": "torchscript", "data.pkl": "checkpoint"}
    for marker, kind in markers.items():
        if marker in members:
            return kind
    message = f"{name} is a zip archive, but not one that PyTorch wrote."
    raise StageError("unknown-format", message, f"Unpack it if it holds a model. {_ACCEPTED}")
