"""A Hugging Face or timm folder, with the head that its configuration names."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onnxd.messages import ADAPTER_CONFIG, Export, StageError
from onnxd.worker.errors import explained, listed, require_trust
from onnxd.worker.export import generation
from onnxd.worker.export.source import Strategy
from onnxd.worker.export.sources import checkpoint, features, heads, own_code, shown, sniff
from onnxd.worker.export.sources.adapters import Adapter
from onnxd.worker.export.sources.model_inputs import Inputs
from onnxd.worker.export.sources.weights import not_found
from onnxd.worker.export.torch import departures
from onnxd.worker.export.torch.attention import attending_with
from onnxd.worker.export.torch.first_call import UncalledModel
from onnxd.worker.export.torch.flat import Flat
from onnxd.worker.export.torch.torch_source import TorchSource
from onnxd.worker.samples.context import model_config
from onnxd.worker.values import is_float

# Weights that are left over from pre-training, or used in training only. No output needs them.
_UNUSED_WEIGHT = re.compile(
    r"(^|\.)(pooler\.|seq_relationship|position_ids$|masked_spec_embed$|num_batches_tracked$"
    r"|attn\.(masked_)?bias$|inv_freq$)"
)
_RESAVE_HINT = (
    "Save the folder again with save_pretrained(), with a transformers no newer than onnxd's."
)


class _Transformer(TorchSource):
    def strategies(self) -> Iterator[Strategy]:
        strategies = super().strategies()
        name, write = next(strategies)
        yield name, write
        # Some models' default attention defeats torch.export. Try eager attention before tracing,
        # since a trace can hide more mistakes.
        yield f"{name}, with eager attention", functools.partial(self._with_eager_attention, write)
        for name, write in strategies:
            yield name, functools.partial(self._with_eager_attention, write)

    def _with_eager_attention(self, write: Callable[[Path], None], target: Path) -> None:
        with attending_with(self.flat.model, "eager"):
            write(target)


def open_pretrained(request: Export, folder: Path) -> TorchSource:
    name = shown(folder)
    notes: list[str] = []
    adapter = Adapter(folder) if (folder / ADAPTER_CONFIG).exists() else None
    if adapter:
        folder = adapter.base(request)
    hint = "Save it as UTF-8 without a byte-order mark, which transformers refuses."
    with explained("corrupt", f"The config.json of {name} cannot be read", hint):
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if adapter:
        config = adapter.configure(folder, config)
    weights = _find_weights(folder, name)
    if request.weights:
        raise not_found(name, request.weights, "the one model that its library loads")
    if "pretrained_cfg" in config:
        if adapter:
            raise adapter.refusal("its base is a timm model")
        return _open_timm(request, name, config, weights)
    with explained("huggingface", f"{name} does not load", _RESAVE_HINT):
        import transformers

        model = _load(transformers, request, name, folder, config, adapter, notes)
        if adapter:
            adapter.fit_vocabulary(model)
        departures.refuse_sparse_attention(model, name)  # Before its first run hides that.
        inputs = _first_inputs(request, model, notes)
        if adapter:
            model = adapter.merge(model, inputs.example, notes)
        if tokens := heads.scoring_tokens(type(model).__name__, request):
            model = heads.TokenScorer(model, tokens)
            inputs = Inputs(model)
            notes.append("As in CrossEncoder, its score comes from the logits of its next token.")
        notes += inputs.simplify(model)
        is_classifier = "Classification" in type(model).__name__
        if is_classifier and request.task == "embed":
            notes.append(features.leave_out_classifier(model, inputs.example))
    source = _Transformer("huggingface", name, request, model, inputs.example)
    source.notes += notes
    heads.note_head_files(source, folder)
    source.hints.obstacle = source.hints.obstacle or own_code.obstacle(folder, config)
    source.hints.has_own_class = own_code.is_in(model)
    source.hints.sizes |= inputs.sizes
    source.hints.defaults = inputs.defaults
    source.hints.classifier = is_classifier and request.task != "embed"
    source.hints.versions["transformers"] = transformers.__version__
    if adapter:
        source.hints.model_config = model_config()  # The drop has only the base's.
        source.hints.obstacle = source.hints.obstacle or adapter.obstacle
    generation.state_task(source, model)
    return source


def _first_inputs(request: Export, model: Any, notes: list[str]) -> Inputs:
    """A class of the folder's own may keep what it sees, and finding its inputs may run it."""
    if not own_code.is_in(model):
        return Inputs(model)
    with contextlib.closing(UncalledModel(model)) as uncalled:
        inputs = Inputs(model)
        flat = Flat(model, inputs.example)
        flat.run(flat.inputs)
        notes += uncalled.require_same_answers(flat, inputs.example.axes or {}, request.shapes)
    return inputs


def _find_weights(folder: Path, name: str) -> Path:
    """The file of weights, or the index of their shards. `sniff` refuses a damaged file."""
    paths = [
        folder / f"{file}{suffix}"
        for file in checkpoint.HUB_WEIGHT_FILES
        for suffix in ("", ".index.json")
    ]
    weights = next(filter(Path.exists, paths), None)
    if weights is None:
        usual_file = checkpoint.HUB_WEIGHT_FILES[0]
        if any(folder.glob("*-of-*")):
            message = f"{name} lacks the index of its shards, {usual_file}.index.json."
        else:
            message = f"{name} lacks its weights, {usual_file}."
        raise StageError("missing-part", message, "Copy the whole folder.")
    sniff(weights)
    if weights.suffix == ".json":
        for shard in set(json.loads(weights.read_bytes())["weight_map"].values()):
            sniff(folder / shard)
    return weights


def _open_timm(request: Export, name: str, config: dict[str, Any], weights: Path) -> TorchSource:
    arguments = (config.get("model_args") or {}) | {
        "pretrained_cfg_overlay": config["pretrained_cfg"]
    }
    if config.get("num_classes") is not None:
        arguments["num_classes"] = config["num_classes"]
    # Older releases of timm record it only here. transformers keeps its base's, and never reads it.
    if config.get("global_pool") is not None and "model_type" not in config:
        arguments.setdefault("global_pool", config["global_pool"])
    state = checkpoint.read_checkpoint(weights)
    architecture = f"timm:{config['architecture']}"
    source = checkpoint.from_weights(request, name, state, architecture, **arguments)
    source.format = "timm"
    return source


def _load(
    transformers: Any,
    request: Export,
    name: str,
    folder: Path,
    config: dict[str, Any],
    adapter: Adapter | None,
    notes: list[str],
) -> Any:
    class_name = next(iter(config.get("architectures") or ()), "AutoModel")
    stored_dtype = str(config.get("dtype") or config.get("torch_dtype"))
    if stored_dtype.endswith("float16"):
        notes.append(departures.widened_note({stored_dtype}))
    arguments: dict[str, Any] = {
        "dtype": torch.float64 if stored_dtype == "float64" else torch.float32,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # _check_weights refuses such weights, and names them.
        "trust_remote_code": False,
    }
    replaces_head = False
    encoder_class = heads.encoder_class(class_name, config, request)
    # The folder's own class stays, unless the folder has an encoder of its own too.
    if encoder_class and (
        own_code.loader(encoder_class, config) or not own_code.loader(class_name, config)
    ):
        notes.append(f"As in sentence-transformers, the head of {class_name} was left out.")
        class_name = encoder_class
        replaces_head = True
    adapter_head = adapter.head(class_name) if adapter else None
    if adapter_head:
        class_name, head_arguments = adapter_head
        arguments |= head_arguments
        replaces_head = True
    if own_loader := own_code.loader(class_name, config):
        own_code.require_script(folder, name, config["auto_map"][own_loader])
        require_trust(request.code, f"{name}, whose model class is its own,")
        class_name = own_loader
        arguments["trust_remote_code"] = True
    elif not hasattr(transformers, class_name):
        raise StageError(
            "huggingface",
            f"{name} is a {class_name}, which transformers {transformers.__version__} "
            "does not have.",
            "Correct `architectures` in config.json, or upgrade transformers. For a class of your "
            "own, add a model.py that builds it.",
        )
    if config.get("quantization_config"):
        message = f"{name} holds weights that are quantized for another runtime."
        raise StageError("huggingface", message, "Drop the model in full precision.")
    model, report = getattr(transformers, class_name).from_pretrained(folder, **arguments)
    notes += _check_weights(model, report, name, adapter, replaces_head)
    return model


def _reads_weights(model: Any, keys: list[str]) -> bool:
    """Whether NaN in these weights, which the drop lacks, reaches an output. It leaves zeros."""
    weights = [model.get_parameter(key).data for key in keys]
    for weight in weights:
        weight.fill_(torch.nan)
    flat = Flat(model, Inputs(model).example)
    outputs = flat.run(flat.inputs).values()
    for weight in weights:
        weight.zero_()
    return any(is_float(output) and np.isnan(output).any() for output in outputs)


def _check_weights(
    model: Any, report: dict[str, Any], name: str, adapter: Adapter | None, replaces_head: bool
) -> list[str]:
    """Refuse weights that do not fit, remove a pooler that has none, and return notes."""
    missing = sorted(report["missing_keys"])
    unexpected = sorted(report["unexpected_keys"])
    resized = sorted(key for key, *_ in report["mismatched_keys"])
    if adapter:  # An adapter may bring the weights of a head.
        missing = [key for key in missing if not adapter.has_weight(key)]
        resized = [key for key in resized if not adapter.has_weight(key)]
    if replaces_head:  # The stored head is not needed then.
        base_prefixes = (model.base_model_prefix, *dict(model.base_model.named_children()))
        unexpected = [key for key in unexpected if key.split(".")[0] in base_prefixes]
    if any(key.startswith("pooler.") for key in missing):
        model.pooler = None  # A pooler with random weights must not become an output.
    # A pooler below a classifier's head feeds an output, and that of TrOCR's encoder does not.
    inner_poolers = [key for key in missing if ".pooler." in key]
    needed = inner_poolers if inner_poolers and _reads_weights(model, inner_poolers) else []
    wrong_keys = {
        "missing": [key for key in missing if key in needed or not _UNUSED_WEIGHT.search(key)],
        "unexpected": [key for key in unexpected if not _UNUSED_WEIGHT.search(key)],
        "of another shape": resized,
    }
    if problems := [f"{kind}: {listed(keys)}" for kind, keys in wrong_keys.items() if keys]:
        raise StageError(
            "weights-mismatch",
            f"The weights in {name} do not fit {type(model).__name__}: {'; '.join(problems)}.",
            "Correct `architectures`, the sizes or the labels in config.json, or save the folder "
            "from the model that you mean.",
        )
    if left_out := [key for key in unexpected if not key.endswith("num_batches_tracked")]:
        return [f"No output uses these weights, so they were left out: {listed(left_out, 3)}."]
    return []
