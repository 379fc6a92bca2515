"""Heads of a Hugging Face folder that its class does not tell: left out, replaced or added."""

import re
from pathlib import Path
from typing import Any

import torch

from onnxd.messages import HEAD_FILE, Export, StageError
from onnxd.worker.errors import listed
from onnxd.worker.export.source import Source
from onnxd.worker.samples.context import has_processor, has_tokenizer, model_config
from onnxd.worker.samples.text import load_tokenizer
from onnxd.worker.tasks import modules

_SETFIT_HEAD = "model_head.pkl"
HAS_HEAD = re.compile("For[A-Z]|LMHead")


def note_head_files(source: Source, folder: Path) -> None:
    names = sorted(file.name for file in folder.iterdir() if HEAD_FILE.match(file.name))
    if _SETFIT_HEAD in names:
        names.remove(_SETFIT_HEAD)
        source.hints.obstacle = (
            f"it is a SetFit classifier, and its head, {_SETFIT_HEAD}, was left out. Drop the "
            "folder without that file to publish its embedder"
        )
    if names:
        source.notes.append(
            f"These weights are no part of the model's class, and were left out: {listed(names)}."
        )


def encoder_class(class_name: str, config: dict[str, Any], request: Export) -> str | None:
    """The class that sentence-transformers loads in place of this one, for a model that it pools.

    An embedder's configuration may still name the head that it was pre-trained with.
    """
    from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES

    takes_only_text = has_tokenizer() and not has_processor()
    is_pooled = modules.describes_pooling() and request.task in ("auto", "embed", "rank")
    if not is_pooled and not (request.task == "embed" and takes_only_text):
        return None
    has_encoder_class = config.get("model_type") in MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
    if config.get("is_encoder_decoder") and has_encoder_class and "Encoder" not in class_name:
        return "AutoModelForTextEncoding"
    return "AutoModel" if HAS_HEAD.search(class_name) else None


def scoring_tokens(class_name: str, request: Export) -> list[int] | None:
    """Of a language model that ranks: the token for "relevant", and any for "not relevant"."""
    if not class_name.endswith("ForCausalLM") or request.task not in ("auto", "rank"):
        return None
    if folder := dict(modules.listed_modules()).get("LogitScore"):
        config = model_config(f"{folder}/config.json")
        if "true_token_id" not in config:
            message = f"The drop lacks {folder}/config.json, which modules.json names."
            raise StageError("missing-part", message, "Copy the whole folder.")
        tokens = (config["true_token_id"], config.get("false_token_id"))
        return [token for token in tokens if token is not None]
    if request.task == "rank":  # CrossEncoder's choice for a plain language model.
        return list(load_tokenizer("The drop").convert_tokens_to_ids(["yes", "no"]))
    return None


class TokenScorer(torch.nn.Module):
    """A language model as a cross-encoder: the logit of one next token, less that of another."""

    main_input_name = "input_ids"

    def __init__(self, model: Any, tokens: list[int]) -> None:
        super().__init__()
        whole = model.get_output_embeddings()
        # Logits for the whole vocabulary would cost more than the rest of the model.
        head = torch.nn.Linear(whole.in_features, len(tokens), bias=whole.bias is not None)
        head.load_state_dict({name: rows[tokens] for name, rows in whole.state_dict().items()})
        model.set_output_embeddings(head)
        self.model, self.config = model, model.config
        self.eval()

    def can_generate(self) -> bool:
        return False

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, Any]:
        logits = self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits
        counts = attention_mask.cumsum(1)
        is_last = (counts == counts[:, -1:]) & (attention_mask > 0)
        last = (logits * is_last[..., None]).sum(1)
        return {"logits": last[:, :1] - last[:, 1:] if last.shape[1] > 1 else last}
