"""Turn an answer's tokens into text: whole, or in pieces that later tokens cannot change."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# A byte that UTF-8 has only after the first of a character.
_LATER_BYTE_TOKEN = re.compile(r"<0x[89AB][0-9A-F]>")
# What transformers' clean_up_tokenization_spaces closes up, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# A later token may close up a space among this many last characters.
_UNSETTLED_CHARACTERS = 4
# Whether a token begins with a space depends on those before it, so these are decoded with it.
_TOKENS_OF_CONTEXT = 4
# What a tokenizer gives for a part of a character.
_BROKEN = "\ufffd"


def clean_spaces(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


def completes_stop(tokenizer: Any, stops: Sequence[str], tokens: list[int]) -> bool:
    """Whether one of the strings ends in the last token. Special tokens count as their names."""
    tail = tokens[-max(len(stop.encode()) for stop in stops) - _TOKENS_OF_CONTEXT :]
    # A part of a character would spoil its whole run of byte tokens, so cut between characters.
    names = (tokenizer.id_to_token(token) or "" for token in tail)
    cuts = [index for index, name in enumerate(names) if not _LATER_BYTE_TOKEN.fullmatch(name)]
    if not cuts:
        return False
    text = tokenizer.decode(tail[cuts[0] :], skip_special_tokens=False)
    earlier = tokenizer.decode(tail[cuts[0] : cuts[-1]], skip_special_tokens=False).rstrip(_BROKEN)
    return any(stop in text[max(len(earlier) - len(stop) + 1, 0) :] for stop in stops)


class AnswerText:
    """The text of one answer, which ends before the first of the `stops`.

    The answer is decoded by itself, as transformers does. If it continues the tokens `continued`,
    it keeps the space that joins it to those.
    """

    def __init__(
        self,
        tokenizer: Any,
        cleans_spaces: bool,
        stops: Sequence[str] = (),
        continued: Sequence[int] = (),
    ) -> None:
        self._tokenizer, self._cleans_spaces, self._stops = tokenizer, cleans_spaces, stops
        self._context = list(continued[-_TOKENS_OF_CONTEXT:])
        self._joining_space: str | None = None if continued else ""
        # A stop may name special tokens, which the text leaves out.
        added = tokenizer.get_added_tokens_decoder().values() if stops else ()
        special_names = [token.content for token in added if token.special]
        self._special_stops, self._stop_beginnings = list[str](), set[str]()
        for stop in stops:
            shown = stop
            for name in special_names:
                shown = shown.replace(name, "")
            if shown != stop:
                self._special_stops.append(stop)
            for form in (stop, shown):
                self._stop_beginnings.update(form[:size] for size in range(1, len(form) + 1))

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """What the text gains with each token, as soon as that is settled."""
        answer, text, sent = [], "", 0
        is_in_bytes = False
        for token in tokens:
            answer.append(token)
            previous, text = text, self._decode(answer)
            if (stopped := self._before_stop(answer, text)) is not None:
                text = stopped
                break
            # A run of byte tokens is decoded as a whole, so a later byte can spoil all of it.
            is_byte = bool(_BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or ""))
            is_in_bytes = is_byte or (is_in_bytes and text == previous)
            settled = self._settled_length(text)
            if settled > sent and not is_in_bytes:
                yield text[sent:settled]
                sent = settled
        if text[sent:]:
            yield text[sent:]

    def _decode(self, answer: list[int]) -> str:
        text: str = self._tokenizer.decode(answer)
        space = self._joining_space
        if space is None:
            context = self._tokenizer.decode(self._context)
            joined = self._tokenizer.decode([*self._context, *answer])
            space = " " if joined == f"{context} {text}" else ""
            if joined != context:
                self._joining_space = space
        return space + (clean_spaces(text) if self._cleans_spaces else text)

    def _before_stop(self, answer: list[int], text: str) -> str | None:
        """The text before the first stop, or None if there is no stop in the answer."""
        positions = [text.index(stop) for stop in self._stops if stop in text]
        if positions:
            return text[: min(positions)]
        if not self._special_stops:
            return None
        spelt = self._spell(answer)
        positions = [spelt.index(stop) for stop in self._special_stops if stop in spelt]
        if not positions:
            return None
        whole_tokens = list(answer)
        while len(self._spell(whole_tokens)) > min(positions):
            whole_tokens.pop()
        return self._decode(whole_tokens) + spelt[len(self._spell(whole_tokens)) : min(positions)]

    def _spell(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def _settled_length(self, text: str) -> int:
        """An ending that may be half a character, or the start of a stop, is not settled."""
        complete = text.rstrip(_BROKEN)
        unsettled = max(
            (len(beginning) for beginning in self._stop_beginnings if complete.endswith(beginning)),
            default=0,
        )
        if self._cleans_spaces:
            unsettled += _UNSETTLED_CHARACTERS
        return len(complete) - unsettled
