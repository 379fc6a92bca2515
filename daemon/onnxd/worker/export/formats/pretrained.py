"""A Hugging Face or timm folder, with the head that its configuration names."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from onnxd.messages import ADAPTER_CONFIG, Export, StageError
from onnxd.worker.errors import explained, listed, require_trust
from onnxd.worker.export.formats import checkpoint, departures, shown, sniff
from onnxd.worker.export.formats.adapters import Adapter
from onnxd.worker.export.formats.model_inputs import Inputs
from onnxd.worker.export.formats.torch_source import TorchSource
from onnxd.worker.reference.source import Strategy
from onnxd.worker.tasks import pooling

_FILES = ("model.safetensors", "pytorch_model.bin")
# Left over from pre-training, or used in training only: no output depends on them.
_IDLE = re.compile(
    r"(^|\.)(pooler\.|seq_relationship|position_ids$|masked_spec_embed$|num_batches_tracked$"
    r"|attn\.(masked_)?bias$|inv_freq$)"
)
_RESAVE = "Save the folder again with save_pretrained(), with a transformers no newer than onnxd's."


class _Transformer(TorchSource):
    def strategies(self) -> Iterator[Strategy]:
        rest = super().strategies()
        name, first = next(rest)
        yield name, first
        # Some models' default attention defeats torch.export, and tracing is the weaker proof.
        yield f"{name}, with eager attention", functools.partial(self._eagerly, first)
        yield from ((name, functools.partial(self._eagerly, write)) for name, write in rest)

    def _eagerly(self, write: Callable[[Path], None], target: Path) -> None:
        parts: list[Any] = [
            p for p in self.flat.model.modules() if hasattr(p, "set_attn_implementation")
        ]
        usual = [part.config._attn_implementation for part in parts]
        try:
            for part in parts:
                part.set_attn_implementation("eager")
            write(target)
        finally:
            for part, own in zip(parts, usual, strict=True):
                part.set_attn_implementation(own)


def open_pretrained(request: Export, folder: Path) -> TorchSource:
    name, notes = shown(folder), list[str]()
    adapter = Adapter(folder) if (folder / ADAPTER_CONFIG).exists() else None
    if adapter:
        folder = adapter.base(request)
    hint = "Save it as UTF-8 without a byte-order mark, which transformers refuses."
    with explained("corrupt", f"The config.json of {name} cannot be read", hint):
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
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
    if "pretrained_cfg" in config and adapter:
        raise adapter.refusal("its base is a timm model")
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

        model = _load(transformers, request, name, folder, config, adapter, notes)
        inputs = Inputs(model)
        if adapter:
            model = adapter.merge(model, inputs.example, notes)
        notes += inputs.settle(model)
    source = _Transformer("huggingface", name, request, model, inputs.example)
    source.notes += notes
    source.hints.sizes |= inputs.sizes
    source.hints.defaults = inputs.defaults
    source.hints.classifier = "Classification" in type(model).__name__
    source.hints.versions["transformers"] = transformers.__version__
    if model.can_generate():
        source.hints.kv_cache = False
        source.generator = model
    return source


def _is_pooled_below(head: str, request: Export) -> bool:
    """An embedder's configuration may still name the head that it was pre-trained with."""
    has_head = re.search("MaskedLM|CausalLM|LMHead|PreTraining|ConditionalGeneration", head)
    return bool(has_head and request.task in ("auto", "embed") and pooling.is_described())


def _load(
    transformers: Any,
    request: Export,
    name: str,
    folder: Path,
    config: dict[str, Any],
    adapter: Adapter | None,
    notes: list[str],
) -> Any:
    head = next(iter(config.get("architectures") or ()), "AutoModel")
    remote = [
        auto for auto, own in config.get("auto_map", {}).items() if str(own).endswith(f".{head}")
    ]
    stored = str(config.get("dtype") or config.get("torch_dtype"))
    dtype = torch.float64 if stored == "float64" else torch.float32
    notes += [departures.widened({stored})] * stored.endswith("float16")
    arguments: dict[str, Any] = {"dtype": dtype, "output_loading_info": True}
    arguments["ignore_mismatched_sizes"] = True  # They are refused below, by name.
    if is_pooled := _is_pooled_below(head, request) and not remote:
        notes.append(f"As in sentence-transformers, the head of {head} was left out.")
        head = "AutoModelForTextEncoding" if config.get("is_encoder_decoder") else "AutoModel"
    if tuned := adapter and adapter.head(head):
        head, arguments = tuned[0], arguments | tuned[1]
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
            "Correct `architectures` in config.json, or upgrade transformers. For a class of your "
            "own, add a model.py that builds it.",
        )
    if "quantization_config" in config:
        message = f"{name} holds weights that are quantized for another runtime."
        raise StageError("huggingface", message, "Drop the model in full precision.")
    arguments.setdefault("trust_remote_code", False)
    model, report = getattr(transformers, head).from_pretrained(folder, **arguments)
    keys = {kind: sorted(report[f"{kind}_keys"]) for kind in ("missing", "unexpected")}
    resized = sorted(own[0] for own in report["mismatched_keys"])
    if adapter:  # It may bring its own head.
        keys["missing"] = [key for key in keys["missing"] if not adapter.holds(key)]
        resized = [key for key in resized if not adapter.holds(key)]
    if tuned or is_pooled:  # The stored head has no use then.
        inside = (model.base_model_prefix, *dict(model.base_model.named_children()))
        keys["unexpected"] = [key for key in keys["unexpected"] if key.split(".")[0] in inside]
    if any(key.startswith("pooler.") for key in keys["missing"]):
        model.pooler = None  # Saved without one; a random pooler must not become an output.
    wrong = {
        kind: [
            key
            for key in found
            if not _IDLE.search(key) or (kind == "missing" and ".pooler." in key)
        ]
        for kind, found in keys.items()
    } | {"of another shape": resized}
    if problems := [f"{kind}: {listed(found)}" for kind, found in wrong.items() if found]:
        raise StageError(
            "weights-mismatch",
            f"The weights in {name} do not fit {type(model).__name__}: {'; '.join(problems)}.",
            "Correct `architectures`, the sizes or the labels in config.json, or save the folder "
            "from the model that you mean.",
        )
    if keys["unexpected"]:
        notes.append(
            f"No output uses these weights, so they were left out: {listed(keys['unexpected'], 3)}."
        )
    return model
