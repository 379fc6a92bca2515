"""Sort the settings of a model's generation_config.json: followed, harmless, or not understood."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import transformers

from onnxd.runtime.settings import GenerationRules

_FOLLOWED = frozenset(field.name for field in dataclasses.fields(GenerationRules))
# These apply only when the model samples, which `generate` does only with a caller's temperature.
_SAMPLING = "do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff"
# These name tokens that are read elsewhere, or change only the speed or the form of the result.
_HARMLESS = """
    bos_token_id pad_token_id decoder_start_token_id transformers_version remove_invalid_values
    num_return_sequences return_dict_in_generate output_attentions output_hidden_states
    output_scores output_logits use_cache cache_implementation cache_config max_cache_len
    compile_config disable_compile continuous_batching_config prefill_chunk_size low_memory
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
    assistant_confidence_threshold assistant_early_exit assistant_lookbehind target_lookbehind
    assistant_ensemble_weight prompt_lookup_num_tokens max_matching_ngram_size diversity_penalty
"""
# For these, the value that changes nothing is 1. For all others it is false or empty.
_OFF_AT_ONE = ("guidance_scale", "num_beam_groups")
# Whisper's `generate` reads these too, and `transcribe` does not.
_UNFOLLOWED_BY_WHISPER = (
    "condition_on_prev_tokens",
    "no_speech_threshold",
    "force_unique_generate_call",
    "stop_strings",
)
# transformers' length for a Whisper that sets none.
_WHISPER_MAX_LENGTH = 20


def read_rules(generation: Any, is_speech: bool) -> GenerationRules:
    values = {name: getattr(generation, name, None) for name in _FOLLOWED}
    end_tokens = values["eos_token_id"]
    values["eos_token_id"] = [] if end_tokens is None else np.ravel(end_tokens).tolist()
    if isinstance(values["stop_strings"], str):
        values["stop_strings"] = [values["stop_strings"]]
    if (biases := values["sequence_bias"]) is not None:
        if not isinstance(biases, dict):  # Of a sequence that is listed twice, the last counts.
            biases = {tuple(ids): bias for ids, bias in biases}
        values["sequence_bias"] = [[list(ids), bias] for ids, bias in biases.items()]
    if is_speech:
        values["max_length"] = values["max_length"] or _WHISPER_MAX_LENGTH
        # The encoder reads no tokens.
        values["encoder_repetition_penalty"] = values["encoder_no_repeat_ngram_size"] = None
    return GenerationRules.from_dict(values)


def unfollowed_settings(generation: Any, is_speech: bool) -> list[str]:
    """Those that may change an answer. A setting that a later transformers adds is among them."""
    understood = _FOLLOWED | {*_SAMPLING.split(), *_HARMLESS.split()}
    names = [name for name in vars(transformers.GenerationConfig()) if name not in understood]
    if is_speech:
        names += _UNFOLLOWED_BY_WHISPER
    found = []
    for name in names:
        value = getattr(generation, name, None)
        is_off = value in (None, 1) if name in _OFF_AT_ONE else not value
        if not is_off and not name.startswith("_"):
            found.append(name)
    if generation.cache_implementation == "quantized":
        found.append("cache_implementation")
    return found


def notes_on_defaults(model: Any) -> Iterator[str]:
    """Where a user who knows the model might expect another answer from `generate`."""
    generation = model.generation_config
    if generation.do_sample:
        yield (
            "Its generation_config.json sets do_sample. generate() picks the likeliest token "
            "unless you give it a temperature, and takes no sampling settings from that file."
        )
    if not model.config.is_encoder_decoder:
        return
    task_settings = getattr(model.config, "task_specific_params", None) or {}
    prefixes = [getattr(model.config, "prefix", None)]
    prefixes += [task.get("prefix") for task in task_settings.values() if isinstance(task, dict)]
    prefix = next((prefix for prefix in prefixes if isinstance(prefix, str) and prefix.strip()), "")
    if prefix:
        yield (
            f'Its config.json names a task prefix, such as "{prefix}". As in transformers, '
            "generate() adds no prefix and reads no task_specific_params, so put it in the prompt."
        )
