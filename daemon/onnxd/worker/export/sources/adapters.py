"""A PEFT adapter, merged into the model that it tunes."""

import json
import math
import shutil
import statistics
from pathlib import Path
from typing import Any

import torch

from onnxd.messages import (
    ADAPTER_CONFIG,
    MODEL_CONFIG,
    SNAPSHOT,
    VOCABULARY,
    WORK,
    Export,
    StageError,
    hidden_by,
    is_asset,
    is_model_config,
)
from onnxd.worker.errors import brief, explained, listed, require_trust
from onnxd.worker.export.sources import shown
from onnxd.worker.export.sources.checkpoint import read_checkpoint
from onnxd.worker.export.sources.heads import HAS_HEAD
from onnxd.worker.export.torch.example import Example
from onnxd.worker.export.torch.flat import Flat
from onnxd.worker.reference.tolerance import relative_error
from onnxd.worker.samples import preprocessors
from onnxd.worker.samples.context import ASSETS, model_config

_HEAD_BY_TASK_TYPE = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
    "CAUSAL_LM": "CausalLM",
}
_GENERATION_CONFIG = "generation_config.json"
_SENTENCE_CONFIG = "config_sentence_transformers.json"
_KEY_PREFIX = "base_model.model."
_HEAD_LAYERS = ("classifier.out_proj", "classifier.1", "classifier", "score")
_EMBEDDING_WEIGHTS = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
_TASK_HEADS = {"classifier", "score", "qa_outputs"}
# These settings say how the base's weights are stored, whatever the adapter was trained with.
_DESCRIBE_WEIGHTS = {
    "model_type",
    "architectures",
    "auto_map",
    "dtype",
    "torch_dtype",
    "quantization_config",
    "vocab_size",
}
_DESCRIBE_LABELS = {"id2label", "label2id", "problem_type"}
_MAX_MERGE_ERROR = 1e-4
_MIN_STANDARD_ERRORS = 4


def _assets_in(folder: Path) -> set[str]:
    files = (*folder.glob("*"), *folder.glob("*/*"))
    return set(filter(is_asset, (str(file.relative_to(folder)) for file in files)))


@torch.no_grad()
def _is_already_merged(tuned: Any) -> bool:
    """Whether the weights clearly hold a LoRA's change once. Other weights hold it 0 times."""
    changes = (
        (layer.get_delta_weight(tuned.active_adapter), layer.weight)
        for layer in tuned.modules()
        if getattr(layer, "lora_A", None)
    )
    multiples = [
        float((change * weight).sum() / change.square().sum())
        for change, weight in changes
        if change.shape == weight.shape and change.any()
    ]
    if len(multiples) < 2:
        return False
    # A small change is lost among the weights' own values, and its multiples then scatter.
    low, middle, high = statistics.quantiles(multiples)
    uncertainty = (high - low) / math.sqrt(len(multiples))
    return abs(middle - 1) < 0.5 and middle > _MIN_STANDARD_ERRORS * uncertainty


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, shown(folder)
        with explained("corrupt", f"{self.name}/{ADAPTER_CONFIG} is damaged", "Copy it again."):
            self.config = dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
        weights_file = folder / "adapter_model.safetensors"
        if not weights_file.exists() and weights_file.with_suffix(".bin").exists():
            weights_file = weights_file.with_suffix(".bin")
        self.weights = read_checkpoint(weights_file)
        self._added_pad_id: int | None = None
        self._is_beside_base = self._has_own_tokenizer = False
        # Why no method can be offered.
        self.obstacle: str | None = None

    def refusal(self, reason: str) -> StageError:
        hint = "Drop the tuned model's whole state_dict(), with a model.py that builds it."
        message = f"The adapter in {self.name} cannot be merged: {reason}."
        return StageError("adapter", message, hint)

    def base(self, request: Export) -> Path:
        """A folder of links to the base's files alone: transformers applies any adapter in it."""
        if request.drop.base:
            base_folder = Path(SNAPSHOT, request.drop.base)
        elif request.base and Path(request.base).is_absolute():
            require_trust(request.code, "A drop whose `base` lies outside the inbox")
            base_folder = Path(request.base)
        else:
            base_folder = self.folder
        self._is_beside_base = base_folder == self.folder
        if not self._is_beside_base and (base_folder / ADAPTER_CONFIG).exists():
            raise StageError(
                "adapter",
                f"The base of {self.name} has an adapter of its own, which it may be trained on.",
                "Save the base as it was in training, with merge_and_unload() if that included "
                "its adapter, and without the adapter's files.",
            )
        self._has_own_tokenizer = any(
            VOCABULARY.match(asset.name) and (self._is_beside_base or asset.parent != base_folder)
            for asset in (Path(SNAPSHOT, asset) for asset in request.drop.assets)
        )
        files = [file for file in base_folder.glob("*") if not file.name.startswith("adapter_")]
        has_weights = any(file.name.startswith(("model", "pytorch_model")) for file in files)
        if not (base_folder / MODEL_CONFIG).exists() or not has_weights:
            wanted = request.base or self.config.get("base_model_name_or_path") or "its base"
            raise StageError(
                "missing-part",
                f"{self.name} holds an adapter, and its base model ({wanted}) is not here.",
                'Put its folder into the inbox, and name it in onnxd.toml: base = "NAME". '
                "A folder elsewhere must be in security.readable.",
            )
        links = Path(WORK, "base")
        shutil.rmtree(links, ignore_errors=True)
        links.mkdir()
        for file in files:
            (links / file.name).symlink_to(file.absolute())
        for name in _assets_in(base_folder) - hidden_by(_assets_in(ASSETS)):
            (ASSETS / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(base_folder / name, ASSETS / name)
        if not preprocessors.has_code():
            preprocessors.gather_code([base_folder], request.code)
        return links

    def configure(self, links: Path, of_base: dict[str, Any]) -> dict[str, Any]:
        """Prefer the drop's own settings to the base's: PEFT itself saves no labels."""
        from transformers import GenerationConfig

        if (ASSETS / _GENERATION_CONFIG).exists():
            (links / _GENERATION_CONFIG).unlink(missing_ok=True)
            shutil.copyfile(ASSETS / _GENERATION_CONFIG, links / _GENERATION_CONFIG)
        own, has_one_score = model_config(), len(of_base.get("id2label") or ()) == 1
        is_beside = (self.folder / MODEL_CONFIG).exists() and is_model_config(own)
        is_same_type = own.get("model_type") == of_base.get("model_type")
        is_complete = is_same_type and "transformers_version" in own
        if is_complete:  # The base's may spell one of its settings in an older way.
            # An old base has its generation settings there too, which a new file leaves out.
            kept = _DESCRIBE_WEIGHTS | GenerationConfig().to_dict().keys()
            of_base = {key: of_base[key] for key in of_base.keys() & kept}
        if is_complete or is_beside:
            keys = own.keys() - _DESCRIBE_WEIGHTS
        else:  # The file of a whole run may be a trainer's.
            keys = own.keys() & _DESCRIBE_LABELS
        config = of_base | {key: own[key] for key in keys}
        if has_one_score and (self._num_labels() or 1) > 1:
            self._forget_activation(config)
        if (config.get("pad_token_id") or 0) >= config.get("vocab_size", math.inf):
            self._added_pad_id = config.pop("pad_token_id")
        (links / MODEL_CONFIG).unlink()
        (links / MODEL_CONFIG).write_text(json.dumps(config))
        return config

    def _forget_activation(self, config: dict[str, Any]) -> None:
        """A reranker's sigmoid does not apply to the classes of a new head."""
        if (self.folder / _SENTENCE_CONFIG).exists():  # CrossEncoder has saved the adapter itself.
            return
        for key in ("sentence_transformers", "sbert_ce_default_activation_function"):
            config.pop(key, None)
        if saved := model_config(_SENTENCE_CONFIG):
            (ASSETS / _SENTENCE_CONFIG).write_text(json.dumps(saved | {"activation_fn": None}))

    def head(self, base_class: str) -> tuple[str, dict[str, Any]] | None:
        """The class to load the base as, and its arguments, if the adapter has another head."""
        import transformers

        task_type, num_labels = self.config.get("task_type") or "", self._num_labels()
        arguments = {"num_labels": num_labels} if num_labels else {}
        if base_class.endswith("ForCTC") and self.has_weight("lm_head.weight"):
            return base_class, {"vocab_size": len(self.weights[f"{_KEY_PREFIX}lm_head.weight"])}
        if head := _HEAD_BY_TASK_TYPE.get(task_type):
            is_the_same = not num_labels and base_class.endswith((head, "LMHeadModel"))
            return None if is_the_same else (f"AutoModelFor{head}", arguments)
        has_head = HAS_HEAD.search(base_class) and not base_class.startswith("Auto")
        if task_type == "FEATURE_EXTRACTION" and has_head:
            body = getattr(getattr(transformers, base_class, None), "base_model_prefix", "")
            has_kept_head = any(key.startswith(f"{_KEY_PREFIX}{body}.") for key in self.weights)
            return None if has_kept_head else ("AutoModel", {})
        # Without a task type, PEFT records the class that it was given.
        tuned_class = (self.config.get("auto_mapping") or {}).get("base_model_class", "")
        if hasattr(transformers, tuned_class) and (num_labels or tuned_class != base_class):
            return tuned_class, arguments
        return None

    def _num_labels(self) -> int | None:
        for layer in _HEAD_LAYERS:
            if self.has_weight(f"{layer}.weight"):
                return len(self.weights[f"{_KEY_PREFIX}{layer}.weight"])
        return None

    def has_weight(self, key: str) -> bool:
        return _KEY_PREFIX + key in self.weights

    def fit_vocabulary(self, model: Any) -> None:
        """An adapter that was trained with added tokens holds the whole table of embeddings."""
        for name, layer in list(model.named_modules()):
            keys = (f"{_KEY_PREFIX}{name}.{weight}" for weight in _EMBEDDING_WEIGHTS)
            if isinstance(layer, torch.nn.Embedding):
                for key in self.weights.keys() & keys:
                    if (rows := len(self.weights[key])) != layer.num_embeddings:
                        self._check_tokenizer(rows, layer.num_embeddings)
                        model.resize_token_embeddings(rows, mean_resizing=False)
        if self._added_pad_id:
            model.config.pad_token_id = self._added_pad_id

    def _check_tokenizer(self, rows: int, rows_of_base: int) -> None:
        adds_only_padding = rows - 1 == rows_of_base == self._added_pad_id
        if not self._has_own_tokenizer and not adds_only_padding:
            self.obstacle = (
                f"its adapter was trained with {rows} tokens, and its base's tokenizer would not "
                "know the added ones. Save the adapter's tokenizer beside it"
            )

    def merge(self, model: Any, example: Example, notes: list[str]) -> Any:
        """Merge the adapter into the base's weights, and check that no answer changes."""
        with explained("adapter", f"The adapter in {self.name} does not load", "Check its base."):
            import peft

            config = peft.PeftConfig.from_pretrained(str(self.folder))
            if config.is_prompt_learning:
                raise self.refusal("it adds tokens, and changes no weights")
            # transformers' `add_adapter` saves no head, where PEFT would expect one for the task.
            if not any(_TASK_HEADS.intersection(key.split(".")) for key in self.weights):
                config.task_type = None
            tuned = peft.get_peft_model(model, config).eval()
            expected = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
            # PEFT saves an embedding of `modules_to_save` twice, and reads only the plain key.
            weights = {k: w for k, w in self.weights.items() if ".modules_to_save." not in k}
            report = peft.set_peft_model_state_dict(tuned, weights)
        missing = sorted(expected.keys() - self.weights.keys())
        wrong_keys = {"missing": missing, "unexpected": report.unexpected_keys}
        if problems := [f"{kind}: {listed(keys, 3)}" for kind, keys in wrong_keys.items() if keys]:
            message = f"The adapter in {self.name} does not fit its base: {'; '.join(problems)}."
            raise StageError("weights-mismatch", message, "Give the base that it was trained on.")
        if self._is_beside_base and _is_already_merged(tuned):
            raise StageError(
                "adapter",
                f"The weights in {self.name} seem to have its adapter merged in already.",
                "Remove the adapter_* files. If the weights are its base, move them into base/.",
            )
        before = Flat(tuned, example).run(example.arguments)
        try:
            merged = tuned.merge_and_unload(safe_merge=True)
        except Exception as error:
            raise self.refusal(brief(error)) from error
        after = Flat(merged, example).run(example.arguments)
        change = max(relative_error(before[name], after[name]) for name in before)
        if change > _MAX_MERGE_ERROR:
            raise self.refusal(f"its answers then change by {change:.2g}")
        merged.config.architectures = [type(merged).__name__]
        merged.config.to_json_file(ASSETS / MODEL_CONFIG)  # Task recognition reads this file.
        notes.append(f"Its {config.peft_type.value} adapter was merged into the base's weights.")
        return merged
