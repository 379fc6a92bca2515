"""genai_config.json, with which onnxruntime-genai loads a version's decoder."""

import json
from pathlib import Path

from onnxd.messages import Manifest

_SIZES = (
    "num_hidden_layers",
    "num_key_value_heads",
    "head_size",
    "num_attention_heads",
    "hidden_size",
)


def write_config(folder: Path, manifest: Manifest) -> None:
    """The file lies beside the tokenizer's files, which onnxruntime-genai reads too."""
    serving = manifest.task.serving if manifest.task else {}
    if not serving.get("genai"):
        return
    artifact = "cpu" if "cpu" in manifest.artifacts else "portable"
    decoder = {size: serving["genai"][size] for size in _SIZES} | {
        "filename": f"{artifact}/{manifest.bundle(artifact).entry}",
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
    end_tokens = serving["rules"]["eos_token_id"] or [0]
    config = {
        "model": {
            "type": "decoder",
            "vocab_size": serving["vocabulary"],
            "context_length": serving["context"],
            "bos_token_id": end_tokens[0],
            "eos_token_id": end_tokens,
            "pad_token_id": end_tokens[0],
            "decoder": decoder,
        },
        "search": {"max_length": serving["context"], "past_present_share_buffer": True},
    }
    (folder / "genai_config.json").write_text(json.dumps(config, indent=2))
