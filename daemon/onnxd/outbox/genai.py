"""genai_config.json, with which onnxruntime-genai loads a version's decoder."""

import json
from pathlib import Path

from onnxd.messages import DECODER, Manifest

_SIZES = (
    "num_hidden_layers",
    "num_key_value_heads",
    "head_size",
    "num_attention_heads",
    "hidden_size",
)


def write_config(folder: Path, manifest: Manifest) -> None:
    """It lies beside the tokenizer's files, which that library reads too."""
    serving = manifest.task.serving if manifest.task else {}
    if not serving.get("genai"):
        return
    ends, context = serving["rules"]["eos_token_id"] or [0], serving["context"]
    decoder = {key: serving["genai"][key] for key in _SIZES} | {
        "filename": f"{'cpu' if 'cpu' in manifest.artifacts else 'portable'}/{DECODER}",
        "session_options": {"provider_options": []},
        "inputs": {f"past_{own}_names": f"past_key_values.%d.{own}" for own in ("key", "value")},
        "outputs": {f"present_{own}_names": f"present.%d.{own}" for own in ("key", "value")},
    }
    model = {"type": "decoder", "vocab_size": serving["vocabulary"], "context_length": context}
    model |= {
        "bos_token_id": ends[0],
        "eos_token_id": ends,
        "pad_token_id": ends[0],
        "decoder": decoder,
    }
    search = {"max_length": context, "past_present_share_buffer": True}
    (folder / "genai_config.json").write_text(
        json.dumps({"model": model, "search": search}, indent=2)
    )
