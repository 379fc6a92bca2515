"""Texts and pairs of texts as inputs, through the model's own tokenizer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .batches import Batch, batch_size
from .engine import UnavailableError
from .files import TokenizerFile
from .session import Model
from .settings import TextInput
from .text_template import with_end, written

# One text, or the two of a pair.
Texts = tuple[str, ...]

# A processor is fastest while a batch fits its caches. A GPU needs far more tokens to be busy.
_CPU_TOKENS_PER_BATCH, _GPU_TOKENS_PER_BATCH = 512, 16_384
# Tokens take a hundred times the memory of their text, so a long list is tokenized in parts.
_MAX_CHARACTERS_AT_ONCE, _MAX_TEXTS_AT_ONCE = 200_000, 4096
# A text with more characters than this for each token that is kept is shortened beforehand.
_MAX_CHARACTERS_PER_TOKEN = 32
# Shortening a text may change its tokens near the cut, so this many must lie beyond those kept.
_SPARE_TOKENS = 256


def ids_input(names: Sequence[str]) -> str:
    """Of a graph's inputs, the one for token ids. Some converters sort inputs by name."""
    return "input_ids" if "input_ids" in names else names[0]


def as_texts(item: Any) -> Texts:
    if isinstance(item, Mapping) and "text" in item:  # As transformers' pipelines take a pair.
        item = [item[key] for key in ("text", "text_pair") if item.get(key) is not None]
    texts = tuple(item) if isinstance(item, list | tuple | np.ndarray) else (item,)
    if len(texts) not in (1, 2):
        raise ValueError(f"An item is a text or a pair of texts, not a list of {len(texts)}.")
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"A text must be a str, not {type(text).__name__}.")
    return texts


def choose_prompt(steps: TextInput, name: str | None = None, prompt: str | None = None) -> str:
    """The given prompt, else the named one, else the model's default."""
    if prompt is None:
        name = name or steps.default_prompt
        if name and name not in steps.prompts:
            raise ValueError(f'There is no prompt "{name}"; the model has {list(steps.prompts)}.')
        prompt = steps.prompts[name] if name else ""
    if prompt and not steps.pools_prompt:
        raise UnavailableError("This model pools without its prompt; its graph cannot.")
    return prompt


def with_prompt(steps: TextInput, texts: Texts, prompt: str) -> Texts:
    """What the tokenizer gets: the texts behind their prompt, or written into the template."""
    if steps.template:
        return (written(steps.template, texts, prompt),)
    return (prompt + texts[0], *texts[1:])


def padded(
    rows: Sequence[tuple[Sequence[int], Sequence[int]]], length: int, steps: TextInput
) -> tuple[Any, dict[str, Any]]:
    """From each row's token ids and type ids: the ids, and by name a model's other inputs."""
    ids, mask, type_ids = np.zeros((3, len(rows), length), np.int64)
    ids += steps.pad_id
    for row, (row_ids, row_type_ids) in enumerate(rows):
        start = length - len(row_ids) if steps.pads_left else 0
        end = start + len(row_ids)
        ids[row, start:end] = row_ids
        mask[row, start:end] = 1
        if steps.has_type_ids:
            type_ids[row, start:end] = row_type_ids
    position_ids = np.maximum(mask.cumsum(1) - 1, 0)
    return ids, {"attention_mask": mask, "position_ids": position_ids, "token_type_ids": type_ids}


def _longest_first_in_parts(items: Sequence[Texts]) -> Iterator[list[int]]:
    """The positions of the items, in parts that are small enough to tokenize at once."""
    sizes = [sum(map(len, texts)) for texts in items]
    part: list[int] = []
    characters = 0
    for position in sorted(range(len(items)), key=lambda position: -sizes[position]):
        part.append(position)
        characters += sizes[position]
        if characters >= _MAX_CHARACTERS_AT_ONCE or len(part) == _MAX_TEXTS_AT_ONCE:
            yield part
            part, characters = [], 0
    if part:
        yield part


class TextReader:
    """Turns a model's texts into batches. `Batch.details` holds each text's `Encoding`."""

    def __init__(self, model: Model, file: TokenizerFile, max_cpu_padding: float) -> None:
        self._model, self._file, self._max_cpu_padding = model, file, max_cpu_padding
        self._steps: TextInput = model.settings.text

    def batches(
        self, items: Iterable[Any], prompt: str = "", keeps_offsets: bool = False
    ) -> Iterator[Batch]:
        """With `keeps_offsets`, the tokens' offsets count from the start of the whole text."""
        steps, every_text = self._steps, [as_texts(item) for item in items]
        if self._model.settings.method == "predict" and steps.ignores_empty_pair:
            every_text = [texts if texts[-1] else texts[:1] for texts in every_text]
        tokenizer = self._tokenizer(steps.length, side="left" if steps.truncates_left else "right")

        def ids_of(position: int, encoding: Any) -> Any:
            if not steps.template or len(encoding) < steps.length:
                return encoding.ids
            text_count = len(every_text[position])
            return with_end(encoding.ids, steps.template, text_count, prompt, self._uncut_ids)

        for positions in _longest_first_in_parts(every_text):
            part = [with_prompt(steps, every_text[position], prompt) for position in positions]
            if not (keeps_offsets and steps.truncates_left):
                part = [self._shortened(texts, tokenizer) for texts in part]
            encodings = tokenizer.encode_batch(
                [texts[0] if len(texts) == 1 else texts for texts in part],
                add_special_tokens=steps.adds_special_tokens,
            )
            yield from self._padded_batches(dict(zip(positions, encodings, strict=True)), ids_of)

    def windows(self, question: str, context: str, length: int, stride: int) -> Iterator[Batch]:
        """The question with each part of the context. The parts overlap by `stride` tokens."""
        uncut = self._tokenizer(None)
        # Each window must move on by a fair part of its length.
        is_long = len(uncut.encode(question, "")) >= length - stride - length // 8
        if is_long and len(uncut.encode(question, context)) > length:
            raise ValueError(f"The question leaves too few of {length} tokens for the context.")
        first = self._tokenizer(length, stride).encode(question, context)
        return self._padded_batches(dict(enumerate([first, *first.overflowing])))

    def _uncut_ids(self, text: str) -> Any:
        return self._tokenizer(None).encode(text, add_special_tokens=False).ids

    def _tokenizer(self, length: int | None, stride: int = 0, side: str = "right") -> Any:
        tokenizer = self._file.get(length, stride, side)
        # tokenizer.json does not store this setting.
        if tokenizer.encode_special_tokens != self._steps.splits_special_tokens:
            tokenizer.encode_special_tokens = self._steps.splits_special_tokens
        return tokenizer

    def _shortened(self, texts: Texts, tokenizer: Any) -> Texts:
        """The same tokens from fewer characters, since the tokenizer reads all before it cuts."""
        longest = max(texts, key=len)
        size = _MAX_CHARACTERS_PER_TOKEN * self._steps.length
        if len(longest) <= size:
            return texts
        # How a pair is cut depends on which text is longer. A token takes at least a byte.
        other_bytes = sum(len(text.encode()) for text in texts if text is not longest)
        needed = self._steps.length + _SPARE_TOKENS + other_bytes
        while size < len(longest):
            part = longest[-size:] if self._steps.truncates_left else longest[:size]
            encoding = tokenizer.encode(part, add_special_tokens=False)
            if len(encoding) + sum(map(len, encoding.overflowing)) >= needed:
                return tuple(part if text is longest else text for text in texts)
            size *= 2
        return texts

    def _padded_batches(
        self,
        encodings: Mapping[int, Any],
        ids_of: Callable[[int, Any], Any] = lambda _, encoding: encoding.ids,
    ) -> Iterator[Batch]:
        """Texts of similar length go together, so that little is spent on padding."""
        model = self._model
        longest_first = sorted(encodings, key=lambda position: -len(encodings[position]))
        budget = _CPU_TOKENS_PER_BATCH if model.engine.on_cpu else _GPU_TOKENS_PER_BATCH
        graph_length = model.input_ports[0].shape[-1]
        start = 0
        while start < len(longest_first):
            if isinstance(graph_length, int):
                length = graph_length
            else:
                length = max(len(encodings[longest_first[start]]), 1)
            # Without a mask, padding would change the answers.
            preferred = max(budget // length, 1) if "attention_mask" in model.inputs else 1
            positions = longest_first[start : start + batch_size(model.settings, preferred)]
            if model.engine.on_cpu and not model.settings.batch:
                lengths = np.array([len(encodings[position]) for position in positions])
                padding = (lengths[0] - lengths).cumsum()
                positions = positions[: (padding <= self._max_cpu_padding).sum()]
            start += len(positions)
            chosen = [encodings[position] for position in positions]
            rows = [
                (ids_of(position, encoding), encoding.type_ids)
                for position, encoding in zip(positions, chosen, strict=True)
            ]
            ids, others = padded(rows, length, self._steps)
            yield Batch(positions, {**others, ids_input(model.inputs): ids}, chosen)
