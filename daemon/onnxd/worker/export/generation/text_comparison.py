"""Give the same raw prompt to `generate` and to transformers, and compare their answers."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from onnxd.runtime.answer_text import AnswerText
from onnxd.worker.export.generation.library import Library, TieBreaker, Trial, compare_all
from onnxd.worker.export.generation.method import DifferenceError
from onnxd.worker.export.generation.text_items import Item, random_ids

# A longer sample is compared only up to its tokens, since answering it would take long.
_MAX_SAMPLE_TOKENS = 512


class OtherTokensError(DifferenceError):
    """After the same prompt tokens, the method picks other tokens. So no form of prompt is safe."""


class TextComparison:
    """`model` has the method. Without a `tokenizer` from transformers, prompts are token ids."""

    def __init__(self, model: Any, library: Library, tokenizer: Any) -> None:
        self._model, self._library, self._tokenizer = model, library, tokenizer
        self._has_encoder = bool(library.model.config.is_encoder_decoder)

    def require_same(self, items: Iterable[Item]) -> None:
        """Or raise DifferenceError."""
        items = list(items)
        compare_all([functools.partial(self._compare_tokens, item) for item in items])
        compare_all(
            [functools.partial(self._compare_answers, item) for item in items if item.answered]
        )

    def require_same_decoding(self, items: Iterable[Item]) -> None:
        """On the tokens of these texts, since a model's own answers may hold no awkward ones."""
        trials = [(Trial("random tokens"), random_ids(len(self._tokenizer), 64))]
        for item in items:
            trials.append((Trial(f"the tokens of {item.description}"), item.prompt))
        compare_all([functools.partial(self._compare_decoding, *trial) for trial in trials])

    def _compare_decoding(self, trial: Trial, source: str | list[int]) -> None:
        with trial.asking_library():
            ids = self._tokenizer(source).input_ids[:64] if isinstance(source, str) else source
            theirs = self._tokenizer.decode(ids, skip_special_tokens=True)
        with trial.asking_onnxd():
            text = AnswerText(self._model._tokenizer, self._model.settings.cleans_spaces)
            ours = "".join(text.pieces(ids))
        if ours != theirs:
            raise trial.difference("writes", ours, theirs)

    def _library_ids(self, item: Item) -> list[int]:
        """The prompt's tokens, as transformers' text-generation pipeline makes them."""
        prompt = item.prompt
        if isinstance(prompt, str):
            prefix = (
                None if self._has_encoder else getattr(self._library.model.config, "prefix", None)
            )
            ids = self._tokenizer((prefix or "") + prompt).input_ids
        elif isinstance(prompt[0], dict):
            is_continued = prompt[-1]["role"] == "assistant"
            ids = self._tokenizer.apply_chat_template(
                prompt,
                add_generation_prompt=not is_continued,
                continue_final_message=is_continued,
                tools=item.arguments.get("tools"),
                **item.arguments.get("chat_template_kwargs", {}),
            ).input_ids
        else:
            ids = prompt
        if not ids:
            raise ValueError("it makes no tokens of it")
        return list(ids)

    def _compare_tokens(self, item: Item) -> None:
        trial = Trial(item.description, item.is_sample)
        with trial.asking_library():
            theirs = self._library_ids(item)
        chat_keys = item.arguments.keys() & {"tools", "chat_template_kwargs"}
        with trial.asking_onnxd():
            ours = self._model.token_ids(
                item.prompt, **{key: item.arguments[key] for key in chat_keys}
            )
        if ours != theirs:
            raise trial.difference("reads the tokens", ours, theirs)

    def _compare_answers(self, item: Item) -> None:
        trial = Trial(item.description, item.is_sample)
        with trial.asking_library():
            prompt = self._library_ids(item)
        arguments = self._arguments_that_fit(item, len(prompt))
        if arguments is None:
            return
        untipped = TieBreaker()
        with trial.asking_library():
            their_tokens = self._library_answer(prompt, arguments, untipped)
        with trial.asking_onnxd():
            ours = self._model.generate(item.prompt, **arguments)
        if self._agree(ours, their_tokens):
            return
        with trial.asking_onnxd():
            our_tokens = self._model.generate(prompt, **arguments)
        tipped = TieBreaker([untipped.start + our_tokens], [untipped.start + their_tokens])
        tipped_tokens = self._library_answer(prompt, arguments, tipped)
        if self._agree(ours, tipped_tokens):
            return
        difference = trial.difference("answers", ours, self._in_form_of(ours, their_tokens))
        raise difference if our_tokens == tipped_tokens else OtherTokensError(*difference.args)

    def _arguments_that_fit(self, item: Item, prompt_length: int) -> dict[str, Any] | None:
        """With an answer that ends within the context, or None if the prompt leaves no room."""
        settings = self._model.settings
        context, start_length = settings.context or 2**31, len(settings.start) or prompt_length
        is_too_slow = item.is_sample and prompt_length > _MAX_SAMPLE_TOKENS
        if is_too_slow or prompt_length > context or start_length >= context:
            return None
        generation, room = self._library.model.generation_config, context - start_length
        wanted = item.arguments.get("max_new_tokens", generation.max_new_tokens)
        if wanted is None:
            wanted = generation.max_length - start_length
        return item.arguments | {"max_new_tokens": room} if wanted > room else item.arguments

    def _library_answer(
        self, prompt: list[int], arguments: dict[str, Any], tie_breaker: TieBreaker
    ) -> list[int]:
        ids = torch.tensor([prompt])
        tokens = self._library.generate(
            tie_breaker,
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            tokenizer=self._tokenizer,
            **arguments,
        )
        return tokens[len(tie_breaker.start) :]

    def _in_form_of(self, ours: str | list[int], their_tokens: list[int]) -> Any:
        if isinstance(ours, str):
            return self._tokenizer.decode(their_tokens, skip_special_tokens=True)
        return their_tokens

    def _agree(self, ours: str | list[int], their_tokens: list[int]) -> bool:
        theirs = self._in_form_of(ours, their_tokens)
        # transformers decodes an answer alone, which may drop the space after the prompt.
        return bool(ours == theirs or (not self._has_encoder and ours == f" {theirs}"))
