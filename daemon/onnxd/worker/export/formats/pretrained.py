"""A Hugging Face or timm folder, with the head that its configuration names."""

import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onnxd.messages import Export, StageError
from onnxd.worker.errors import explained, listed, require_trust
from onnxd.worker.export.formats import checkpoint, shown, sniff
from onnxd.worker.export.formats.examples import Example
from onnxd.worker.export.formats.torch_source import TorchSource
from onnxd.worker.inputs.dimensions import BATCH
from onnxd.worker.reference.source import Strategy
from onnxd.worker.samples import images
from onnxd.worker.samples.context import ASSETS

_FILES = ("model.safetensors", "pytorch_model.bin")
# Left over from pre-training, or used in training only: no output depends on them.
_IDLE = re.compile(
    r"(^|\.)(pooler\.|seq_relationship|position_ids$|masked_spec_embed$|num_batches_tracked$"
    r"|attn\.(masked_)?bias$|inv_freq$)"
)
_RESAVE = "Save the folder again with save_pretrained(), with a transformers no newer than onnxd's."


class _Transformer(TorchSource):
    def strategies(self) -> Iterator[Strategy]:
        (name, first), *rest = super().strategies()
        yield name, first
        # Some models' default attention defeats torch.export, and tracing is the weaker proof.
        model: Any = self.flat.model
        for part in model.modules():
            if hasattr(part, "set_attn_implementation"):
                part.set_attn_implementation("eager")
        yield f"{name}, with eager attention", first
        yield from rest


def open_pretrained(request: Export, folder: Path) -> TorchSource:
    name = shown(folder)
    config = json.loads((folder / "config.json").read_bytes())
    files = [folder / f"{file}{index}" for file in _FILES for index in ("", ".index.json")]
    weights = next((file for file in files if file.exists()), None)
    if weights is None:
        sharded = any(folder.glob("*-of-*"))
        lacks = "the index of its shards" if sharded else "its weights"
        message = f"{name} lacks {lacks}, {_FILES[0]}{'.index.json' * sharded}."
        raise StageError("missing-part", message, "Copy the whole folder.")
    sniff(weights)
    if weights.suffix == ".json":
        for shard in set(json.loads(weights.read_bytes())["weight_map"].values()):
            sniff(folder / shard)
    if "pretrained_cfg" in config:
        arguments = config.get("model_args", {}) | {
            "pretrained_cfg_overlay": config["pretrained_cfg"]
        }
        arguments |= {
            key: config[key]
            for key in ("num_classes", "global_pool")
            if config.get(key) is not None
        }
        state = checkpoint.read_checkpoint(weights)
        source = checkpoint.from_weights(
            request, name, state, f"timm:{config['architecture']}", **arguments
        )
        source.format = "timm"
        return source
    with explained("huggingface", f"{name} does not load", _RESAVE):
        import transformers

        model = _load(transformers, request, folder, config)
        example, sizes = _example(model)
    source = _Transformer("huggingface", name, request, model, example)
    source.hints.sizes |= sizes
    source.hints.classifier = "Classification" in type(model).__name__
    source.hints.versions["transformers"] = transformers.__version__
    if model.can_generate():
        source.hints.kv_cache = False
        source.notes.append("This is the full forward pass, with no key-value cache.")
    return source


def _load(transformers: Any, request: Export, folder: Path, config: dict[str, Any]) -> Any:
    name = shown(folder)
    head = next(iter(config.get("architectures") or ()), "AutoModel")
    remote = [
        auto for auto, own in config.get("auto_map", {}).items() if str(own).endswith(f".{head}")
    ]
    arguments: dict[str, Any] = {"dtype": torch.float32, "output_loading_info": True}
    if remote:
        require_trust(request.code, f"{name}, whose model class is its own,")
        head, arguments["trust_remote_code"] = remote[0], True
    elif not hasattr(transformers, head):
        message = (
            f"{name} is a {head}, which transformers {transformers.__version__} does not have."
        )
        raise StageError(
            "huggingface",
            message,
            "Correct `architectures` in config.json, or upgrade transformers.",
        )
    if "quantization_config" in config:
        message = f"{name} holds weights that are quantized for another runtime."
        raise StageError("huggingface", message, "Drop the model in full precision.")
    arguments.setdefault("trust_remote_code", False)
    model, report = getattr(transformers, head).from_pretrained(folder, **arguments)
    keys = {kind: sorted(report[f"{kind}_keys"]) for kind in ("missing", "unexpected")}
    if any(key.startswith("pooler.") for key in keys["missing"]):
        model.pooler = None  # Saved without one; a random pooler must not become an output.
    wrong = {
        kind: [
            key
            for key in found
            if not _IDLE.search(key) or (kind == "missing" and ".pooler." in key)
        ]
        for kind, found in keys.items()
    }
    if problems := [f"{kind}: {listed(found)}" for kind, found in wrong.items() if found]:
        raise StageError(
            "weights-mismatch",
            f"The weights in {name} do not fit {type(model).__name__}: {'; '.join(problems)}.",
            "Correct `architectures` in config.json, or save the folder from the "
            "model that you mean.",
        )
    return model


def _example(model: Any) -> tuple[Example, dict[str, int]]:
    """Inputs for the modalities that `forward` takes, and the usual size of each dynamic axis."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    text = config.get_text_config()
    inputs: dict[str, tuple[torch.Tensor, dict[int, str]]] = {}
    sizes: dict[str, int] = {}

    def tokens(symbol: str, usual: int) -> tuple[torch.Tensor, dict[int, str]]:
        limits = (
            getattr(text, key, None) for key in ("max_position_embeddings", "max_target_positions")
        )
        # Some models spend two positions on padding.
        sizes[symbol] = min(
            [usual, *(n if n > usual + 1 else n // 2 for n in limits if n and n > 0)]
        )
        return torch.randint(3, min(text.vocab_size, 100), (2, min(sizes[symbol], 11))), {1: symbol}

    main = model.main_input_name
    both = {"input_ids", "pixel_values"} <= takes.keys() and hasattr(config, "vision_config")
    if main == "input_ids" or both:
        inputs["input_ids"] = ids, axes = tokens("sequence", 128)
        if "attention_mask" in takes:
            inputs["attention_mask"] = torch.ones_like(ids), axes
        if "token_type_ids" in takes and getattr(text, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = torch.zeros_like(ids), axes
        if "MultipleChoice" in type(model).__name__:
            choices = {1: "choices", 2: "sequence"}
            inputs = {k: (v[:, None].repeat(1, 3, 1), choices) for k, (v, _) in inputs.items()}
    if main == "pixel_values" or both:
        inputs["pixel_values"] = _pixels(
            getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        )
    elif main == "input_values":
        inputs[main] = torch.randn(2, 16000), {1: "samples"}
    elif main == "input_features":
        frames = 2 * getattr(config, "max_source_positions", 100)
        bins = getattr(config, "num_mel_bins", None) or config.input_feat_per_channel
        whisper = hasattr(config, "num_mel_bins")
        inputs[main] = torch.randn(2, *((bins, frames) if whisper else (frames, bins))), {}
    elif main != "input_ids":
        message = f"onnxd has no example inputs for a model that takes {main}."
        raise StageError(
            "huggingface", message, "Add a model.py with build_model() and example_inputs()."
        )
    # A classifier on an encoder-decoder makes its own decoder inputs.
    if "decoder_input_ids" in takes and not re.search(
        "Classification|Answering", type(model).__name__
    ):
        inputs["decoder_input_ids"] = tokens("decoder_sequence", 32)
    config.use_cache = text.use_cache = False
    arguments = {name: tensor for name, (tensor, _) in inputs.items()}
    dynamic = {name: {0: BATCH, **axes} for name, (_, axes) in inputs.items()}
    if both:  # One image may be scored against many texts.
        dynamic["pixel_values"][0], sizes["image_batch"] = "image_batch", 1
    constants = {"use_cache": False} if "use_cache" in takes else {}
    return Example(arguments, 0, dynamic, constants), sizes


def _pixels(config: Any) -> tuple[torch.Tensor, dict[int, str]]:
    """The size that the preprocessor gives; dynamic if that depends on the photo."""
    channels = getattr(config, "num_channels", 3)
    if not any(ASSETS.glob("*processor_config.json")):
        size = getattr(config, "image_size", 224)
        return torch.randn(
            2, channels, *(size if isinstance(size, list | tuple) else (size, size))
        ), {}
    processor = images.image_processor()
    square, wide = (
        processor(images=np.zeros((300, width, channels), np.uint8), return_tensors="pt")[
            "pixel_values"
        ].shape
        for width in (300, 400)
    )
    return torch.randn(2, *square[1:]), {} if square == wide else {2: "height", 3: "width"}
