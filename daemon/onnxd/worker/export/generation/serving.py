"""Set up generate() or transcribe(), and check that it does what transformers does."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from onnxd.messages import PORTABLE, TOKENIZER, VERSION, Bundle, Session
from onnxd.runtime.cache import IN_PLACE, PAST, encode_prompt
from onnxd.runtime.files import TokenizerFile
from onnxd.runtime.transcribe import log_mel, spoken
from onnxd.worker import sessions
from onnxd.worker.errors import listed, reason_to_withhold
from onnxd.worker.export.generation.language_model import LanguageModel
from onnxd.worker.reference.probes import Reference
from onnxd.worker.samples.context import ASSETS, has_tokenizer
from onnxd.worker.samples.text import load_tokenizer
from onnxd.worker.values import Values

_TEXT = "Zoë O'Brien flew from São Paulo to 東京."
_TURNS = ("user", "assistant", "user")
_AUDIO = ("sampling_rate", "n_samples", "n_fft", "hop_length", "feature_size")
_CHECKED_TOKENS = 12


def open_method(bundle: Bundle, task: str) -> Any:
    model = sessions.open_draft(task, bundle.main, sessions.without_spinning(Session()))
    Path(PORTABLE).mkdir(parents=True, exist_ok=True)  # For its tokenizer.
    return model


def serve(source: LanguageModel, model: Any, reference: Reference, notes: list[str]) -> Values:
    """Set up the method of `model`, and return its settings. `reference` gets a call to prove."""
    model.serving = {"method": source.task, "input": "ids", "rules": source.rules}
    model.serving |= {"context": source.context, "start": source.start}

    @contextlib.contextmanager
    def or_else(lack: str) -> Any:
        before = dict(model.serving)
        try:
            yield
        except Exception as error:
            notes.append(f"{lack}: {reason_to_withhold(error)}.")
            model.serving = before

    if source.task == "generate":
        model.serving |= {
            "vocabulary": source.config.vocab_size,
            "genai": _for_genai(source, model),
        }
        with or_else("Its generate() takes only token ids"):
            tokenizer = _add_text(model)
        if model.serving["input"] == "prompt" and tokenizer.chat_template:
            with or_else("Its generate() takes no chat messages"):
                _add_chat(model, tokenizer)
    with or_else(f"Its run.py has no {source.task}()"):
        arguments = (_generated if source.task == "generate" else _transcribed)(source, model)
        answer = getattr(model, source.task)(*arguments)
        reference.call = {"method": source.task, "arguments": arguments, "answer": answer}
    model.serving = reference.rules.settings = model.serving if reference.call else {}
    if source.ignored:
        notes.append(
            f"Its {source.task}() does not apply these settings: {listed(source.ignored)}."
        )
    return dict(model.serving)


def _add_text(model: Any) -> Any:
    if not has_tokenizer():
        raise ValueError("the drop has no tokenizer")
    tokenizer = load_tokenizer("it")
    tokenizer.backend_tokenizer.save(f"{VERSION}/{TOKENIZER}")
    model.serving["input"] = "prompt"
    if TokenizerFile(Path(VERSION)).get().encode(_TEXT).ids != tokenizer(_TEXT).input_ids:
        raise ValueError("its tokenizer does more than a tokenizer.json can")
    return tokenizer


def _add_chat(model: Any, tokenizer: Any) -> None:
    marks = {name: str(own) for name, own in tokenizer.special_tokens_map.items()}
    model.serving |= {"chat_template": tokenizer.get_chat_template(), "marks": marks}
    chat = [{"role": role, "content": _TEXT} for role in _TURNS]
    if (
        model.token_ids(chat)
        != tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    ):
        raise ValueError("its chat template needs more than jinja2")


def _generated(source: LanguageModel, model: Any) -> list[Any]:
    room = (source.context or 2**31) // 2
    ids = model.token_ids(_TEXT) if model.serving["input"] == "prompt" else []
    ids = ([own for own in ids if own < source.config.vocab_size] or [3, 4, 5])[:room]
    count = min(_CHECKED_TOKENS, room)
    if model.generate(ids, count) != source.answer(np.array([ids]), count):
        raise ValueError("it picks other tokens than transformers does")
    return [ids, count]


def _transcribed(source: LanguageModel, model: Any) -> list[Any]:
    tokenizer, generation = _add_text(model), source.generation
    if not any(ASSETS.glob("*processor_config.json")):
        raise ValueError("the drop has no preprocessor_config.json")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(ASSETS, trust_remote_code=False)
    how = {name: getattr(extractor, name) for name in _AUDIO}
    codes = getattr(generation, "is_multilingual", True) and getattr(generation, "lang_to_id", None)
    languages = {mark.strip("<|>"): token for mark, token in (codes or {}).items()}
    names = transformers.models.whisper.tokenization_whisper.TO_LANGUAGE_CODE
    languages |= {name: languages[code] for name, code in names.items() if code in languages}
    # The first of these stands for the language.
    marks = [0, generation.task_to_id["transcribe"]] if languages else []
    untimed = getattr(generation, "no_timestamps_token_id", None)
    start = [*source.start, *marks, *([] if untimed is None else [untimed])]
    model.serving |= {"input": "audio", "audio": how, "languages": languages, "start": start}
    model.serving["first_mark"] = tokenizer.eos_token_id or len(tokenizer)

    times = np.arange(min(how["sampling_rate"], how["n_samples"])) / how["sampling_rate"]
    sweep = (0.1 * np.sin(20_000 * times**2)).astype(np.float32)
    features = log_mel(sweep, model.settings.audio)
    theirs = extractor(
        sweep, sampling_rate=how["sampling_rate"], return_tensors="np"
    ).input_features
    if features.shape != theirs.shape or np.abs(features - theirs).mean() > 1e-4:
        raise ValueError(f"onnxd cannot repeat what {type(extractor).__name__} does")
    tokens = spoken(model, model.settings, encode_prompt(model, features), None)
    start, new = tokens[: len(start)], tokens[len(start) :][:_CHECKED_TOKENS]
    if new != source.answer(features, len(new), start):
        raise ValueError("it picks other tokens than transformers does")
    return [sweep]


def _for_genai(source: LanguageModel, model: Any) -> dict[str, int]:
    """The sizes that genai_config.json states, if onnxruntime-genai can drive the graph."""
    decoder, config = model.graph("decoder"), source.config
    if source.has_encoder or IN_PLACE not in decoder.metadata or not source.context:
        return {}
    pasts = [port.shape for port in decoder.input_ports if port.name.startswith(PAST)]
    return {
        "num_hidden_layers": len(pasts) // 2,
        "num_key_value_heads": pasts[0][1],
        "head_size": pasts[0][3],
        "num_attention_heads": config.num_attention_heads,
        "hidden_size": config.hidden_size,
    }
