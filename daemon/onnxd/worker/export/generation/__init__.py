"""Graphs with a key-value cache, for the transformers models that generate."""

from typing import Any

from onnxd.worker.export.source import Source

NO_CACHE = "This is the full forward pass, with no key-value cache."


def state_task(source: Source, model: Any) -> None:
    """Tell the export which task such a model has. Until that is verified, it has no cache."""
    if not model.can_generate():
        return
    source.hints.kv_cache = False
    source.notes.append(NO_CACHE)
    if str(model.dtype) != "torch.float32":
        return
    if model.config.model_type == "whisper" and model.config.is_encoder_decoder:
        source.hints.task = "transcribe"
    elif model.main_input_name == "input_ids":
        source.hints.task = "generate"
