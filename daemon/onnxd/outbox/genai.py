"""genai_config.json, with which onnxruntime-genai loads a version's decoder."""

import json
from pathlib import Path
from typing import Any

from onnxd.messages import DECODER, Manifest

_SIZES = (
    "num_hidden_layers",
    "num_key_value_heads",
    "head_size",
    "num_attention_heads",
    "hidden_size",
)
# The rules that its `search` has too, under the same names.
_SEARCH_RULES = (
    "repetition_penalty",
    "no_repeat_ngram_size",
    "min_length",
    "num_beams",
    "length_penalty",
)
# These only set defaults that its caller chooses anyway, or are written elsewhere in the file.
_OTHER_KNOWN_RULES = ("eos_token_id", "max_length", "max_new_tokens", "early_stopping")
# It allocates the cache for `max_length` tokens at once. A caller can ask for more.
_MAX_DEFAULT_TOKENS = 2048


def write_config(folder: Path, manifest: Manifest) -> None:
    """It lies beside the tokenizer's files, which that library reads too.

    A model with a rule that the library lacks gets no such file, since its answers would differ.
    """
    serving = manifest.task.serving if manifest.task else {}
    if not serving.get("genai"):
        return
    rules = serving["rules"]
    if any(rules[name] for name in rules.keys() - {*_SEARCH_RULES, *_OTHER_KNOWN_RULES}):
        return
    artifact = "cpu" if "cpu" in manifest.artifacts else "portable"
    config = {"model": _model(serving, artifact), "search": _search(rules, serving["context"])}
    (folder / "genai_config.json").write_text(json.dumps(config, indent=2))


def _model(serving: dict[str, Any], artifact: str) -> dict[str, Any]:
    end_tokens = serving["rules"]["eos_token_id"] or [0]
    decoder = {key: serving["genai"][key] for key in _SIZES} | {
        "filename": f"{artifact}/{DECODER}",
        "session_options": {"provider_options": []},
        "inputs": {
            "past_key_names": "past_key_values.%d.key",
            "past_value_names": "past_key_values.%d.value",
        },
        "outputs": {
            "present_key_names": "present.%d.key",
            "present_value_names": "present.%d.value",
        },
    }
    return {
        "type": "decoder",
        "vocab_size": serving["vocabulary"],
        "context_length": serving["context"],
        "bos_token_id": end_tokens[0],
        "eos_token_id": end_tokens,
        "pad_token_id": end_tokens[0],
        "decoder": decoder,
    }


def _search(rules: dict[str, Any], context: int) -> dict[str, Any]:
    search = {name: rules[name] for name in _SEARCH_RULES if name in rules}
    search["early_stopping"] = rules.get("early_stopping") is True
    search["max_length"] = min(rules.get("max_length") or context, context, _MAX_DEFAULT_TOKENS)
    # Beams exchange their caches, so each step must copy them.
    search["past_present_share_buffer"] = rules.get("num_beams", 1) == 1
    return search
