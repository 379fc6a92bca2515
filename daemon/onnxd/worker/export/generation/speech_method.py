"""Set up Whisper's transcribe(), from the settings that its own `generate` reads."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from onnxd.runtime.settings import AudioInput, TranscribeSettings
from onnxd.runtime.transcribe import LANGUAGE_POSITION
from onnxd.worker.export.generation import generation_config
from onnxd.worker.export.generation.language_model import LanguageModel
from onnxd.worker.export.generation.library import Library, cleans_spaces
from onnxd.worker.export.generation.method import configure, publish_tokenizer
from onnxd.worker.export.generation.speech_comparison import SpeechComparison, sweep

# In `start`, this stands for a language that is detected or named at each call.
_ANY_LANGUAGE = 0


def set_up(
    source: LanguageModel, model: Any, library: Library, samples: Sequence[Path], notes: list[str]
) -> list[Any]:
    """Give `model` its settings, and return the arguments of a call for the final proof.

    It raises if a transcript differs from transformers'. `samples` are sound files.
    """
    tokenizer, extractor = library.load_tokenizer(), library.load_extractor()
    publish_tokenizer(tokenizer)
    configure(model, _read_settings(source, tokenizer, extractor))
    notes += SpeechComparison(model, library, tokenizer, extractor).require_same(samples)
    return [sweep(min(extractor.sampling_rate, extractor.n_samples), extractor.sampling_rate)]


def _read_settings(source: LanguageModel, tokenizer: Any, extractor: Any) -> TranscribeSettings:
    generation, languages = source.generation, _languages(source.generation)
    sizes = {field.name: getattr(extractor, field.name) for field in fields(AudioInput)}
    has_tasks = getattr(generation, "task", None) or hasattr(generation, "task_to_id")
    start_with_language = []
    if languages:
        start_with_language = [*source.start, _ANY_LANGUAGE]
        if has_tasks:
            task = getattr(generation, "task", None) or "transcribe"
            start_with_language.append(generation.task_to_id[task])
    start, has_fixed_language = _default_start(source, languages, start_with_language)
    is_multilingual = languages and getattr(generation, "is_multilingual", True)
    assert source.context
    return TranscribeSettings(
        method=source.task,
        input="audio",
        rules=generation_config.read_rules(generation, is_speech=True),
        context=source.context,
        cleans_spaces=cleans_spaces(tokenizer),
        audio=AudioInput(**sizes),
        languages=languages,
        first_mark=tokenizer.eos_token_id or len(tokenizer),
        start=_with_timing(start, generation),
        has_fixed_language=has_fixed_language,
        start_with_language=_with_timing(start_with_language, generation)
        if is_multilingual
        else (),
        no_timestamps_token_id=getattr(generation, "no_timestamps_token_id", None),
        return_timestamps=bool(getattr(generation, "return_timestamps", False)),
        max_initial_timestamp_index=getattr(generation, "max_initial_timestamp_index", None),
    )


def _languages(generation: Any) -> dict[str, int]:
    """The token of each language, by code and by name."""
    tokens = getattr(generation, "lang_to_id", None) or {}
    by_code = {name.strip("<|>"): token for name, token in tokens.items()}
    by_name = {name: by_code[code] for name, code in TO_LANGUAGE_CODE.items() if code in by_code}
    return by_code | by_name


def _default_start(
    source: LanguageModel, languages: dict[str, int], start_with_language: list[int]
) -> tuple[list[int], bool]:
    """The first tokens when the caller names no language, and whether they fix the language."""
    generation = source.generation
    language, task = (getattr(generation, name, None) for name in ("language", "task"))
    if language is not None:
        name = str(language).lower().strip("<|>")
        if name not in languages:
            raise ValueError(f'its language "{language}" is not in its lang_to_id')
        start = list(start_with_language)
        start[LANGUAGE_POSITION] = languages[name]
        return start, True
    if task is not None:
        return start_with_language or [*source.start, generation.task_to_id[task]], False
    # The older way to fix both: pairs of a position and a token, with None for "detect it".
    pairs = getattr(generation, "forced_decoder_ids", None)
    if pairs is None:
        pairs = getattr(source.config, "forced_decoder_ids", None)
    forced = [token for _, token in pairs] if pairs and pairs[0][0] == LANGUAGE_POSITION else []
    has_fixed_language = bool(forced) and forced[0] is not None
    if languages and not has_fixed_language:
        forced = [_ANY_LANGUAGE, *forced[1:]]
    return [*source.start, *(token for token in forced if token is not None)], has_fixed_language


def _with_timing(start: list[int], generation: Any) -> tuple[int, ...]:
    """Ending in the token that turns timestamps off, unless the model wants timestamps."""
    no_timestamps = getattr(generation, "no_timestamps_token_id", None)
    if no_timestamps is None:
        return tuple(start)
    if start[-1] == no_timestamps:
        start = start[:-1]
    wants_timestamps = getattr(generation, "return_timestamps", False)
    return tuple(start) if wants_timestamps else (*start, no_timestamps)
