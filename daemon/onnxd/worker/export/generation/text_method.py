"""Set up generate(), and keep as much of it as gives transformers' answers."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from onnxd.runtime.cache import IN_PLACE, PAST
from onnxd.runtime.settings import GenerateSettings
from onnxd.worker.export.generation import generation_config, text_items
from onnxd.worker.export.generation.language_model import LanguageModel
from onnxd.worker.export.generation.library import Library, cleans_spaces
from onnxd.worker.export.generation.method import configure, publish_tokenizer, reason
from onnxd.worker.export.generation.text_comparison import OtherTokensError, TextComparison
from onnxd.worker.export.generation.text_items import Item

# Of the samples, the first few are answered. For the others only the tokens are compared.
_ANSWERED_SAMPLES, _TOKENIZED_SAMPLES = 3, 100


def set_up(
    source: LanguageModel, model: Any, library: Library, samples: Sequence[Any], notes: list[str]
) -> list[Any]:
    """Give `model` its settings, and return the arguments of a call for the final proof.

    Text or chats that differ from transformers' are withheld with a note. If the method picks
    other tokens, it raises. `samples` are texts and chats.
    """

    @contextlib.contextmanager
    def or_else(lack: str) -> Iterator[None]:
        before = model.settings
        try:
            yield
        except OtherTokensError:
            raise
        except Exception as error:
            notes.append(f"{lack}: {reason(error)}.")
            configure(model, before)

    configure(model, _settings_for_ids(source, model))
    tokenizer = None
    with or_else("Its generate() takes only token ids"):
        tokenizer = library.load_tokenizer()
        publish_tokenizer(tokenizer)
        configure(model, _with_text(model.settings, source, tokenizer))
        comparison = TextComparison(model, library, tokenizer)
        texts = list(text_items.texts(tokenizer))
        comparison.require_same_decoding(texts)
        comparison.require_same([*texts, *_sample_items(samples, str)])
    takes_text = model.settings.input == "prompt"
    if takes_text and tokenizer and tokenizer.chat_template:
        with or_else("Its generate() takes no chat messages"):
            configure(model, _with_chat(model.settings, tokenizer))
            comparison.require_same([*text_items.chats(tokenizer), *_sample_items(samples, list)])
    if model.settings.rules.stop_strings and not takes_text:
        raise ValueError("its stop_strings need a tokenizer that gives transformers' text")
    token_lists = list(text_items.token_lists(source))
    TextComparison(model, library, tokenizer).require_same(token_lists)
    notes += generation_config.notes_on_defaults(source.model)
    return [token_lists[0].prompt, text_items.ANSWER_TOKENS]


def _sample_items(samples: Sequence[Any], kind: type) -> list[Item]:
    prompts = [sample for sample in samples if isinstance(sample, kind)][:_TOKENIZED_SAMPLES]
    return [
        Item("a sample", prompt, answered=index < _ANSWERED_SAMPLES, is_sample=True)
        for index, prompt in enumerate(prompts)
    ]


def _settings_for_ids(source: LanguageModel, model: Any) -> GenerateSettings:
    return GenerateSettings(
        method=source.task,
        input="ids",
        rules=generation_config.read_rules(source.generation, is_speech=False),
        context=source.context,
        start=tuple(source.start),
        vocabulary=source.config.vocab_size,
        genai=_sizes_for_genai(source, model),
    )


def _with_text(
    settings: GenerateSettings, source: LanguageModel, tokenizer: Any
) -> GenerateSettings:
    # Only the pipeline for decoder-only models applies a prefix.
    prefix = None if source.has_encoder else getattr(source.model.config, "prefix", None)
    return replace(
        settings,
        input="prompt",
        cleans_spaces=cleans_spaces(tokenizer),
        prefix=prefix or "",
        splits_special_tokens=bool(tokenizer.split_special_tokens),
    )


def _with_chat(settings: GenerateSettings, tokenizer: Any) -> GenerateSettings:
    template, tool_template = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])
    return replace(
        settings,
        chat_template=template,
        template_reads_parts=_reads_parts(tokenizer),
        tool_template=None if tool_template == template else tool_template,
        marks={name: str(token) for name, token in tokenizer.special_tokens_map.items()},
    )


def _reads_parts(tokenizer: Any) -> bool:
    """A template for strings fails on a list of parts, or prints that list with its keys."""
    word = "onnxd-trial"
    chat = [{"role": "user", "content": [{"type": "text", "text": word}]}]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except Exception:
        return False
    return word in text and f"'{word}'" not in text and f'"{word}"' not in text


def _sizes_for_genai(source: LanguageModel, model: Any) -> dict[str, int]:
    """The sizes that genai_config.json states, if onnxruntime-genai can drive the graph."""
    decoder, config = model.graph("decoder"), source.config
    if source.has_encoder or source.rope_switch or not source.context:
        return {}
    takes_batches = decoder.input_ports[0].shape[0] != 1
    if IN_PLACE not in decoder.metadata or not takes_batches:
        return {}
    pasts = [port.shape for port in decoder.input_ports if port.name.startswith(PAST)]
    return {
        "num_hidden_layers": len(pasts) // 2,
        "num_key_value_heads": pasts[0][1],
        "head_size": pasts[0][3],
        "num_attention_heads": config.num_attention_heads,
        "hidden_size": config.hidden_size,
    }
