"""Apply the rules of generation_config.json to the scores of the next token."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .settings import GenerationRules

_LEAST_ARGUMENTS = {
    "max_new_tokens": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
}


def with_arguments(rules: GenerationRules, **arguments: Any) -> GenerationRules:
    """The model's rules, with the caller's value in place of each that the caller gave."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name, value in given.items():
        least = _LEAST_ARGUMENTS.get(name)
        if least is not None and not (isinstance(value, int | np.integer) and value >= least):
            raise ValueError(f"{name} must be a whole number of at least {least}.")
    if not given.get("repetition_penalty", 1) > 0:
        raise ValueError("repetition_penalty must be above 0.")
    return dataclasses.replace(rules, **given)


def log_softmax(scores: Any) -> Any:
    shifted = scores - scores.max()
    return shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))


def _penalize(scores: Any, tokens: list[int], penalty: float) -> None:
    chosen = scores[tokens]
    scores[tokens] = np.where(chosen < 0, chosen * penalty, chosen / penalty)


def _ends_with(tokens: list[int], ending: list[int]) -> bool:
    return not ending or tokens[-len(ending) :] == ending


def _ngram_endings(source: list[int], tokens: list[int], size: int) -> list[int]:
    """The tokens that, after `tokens`, would repeat `size` adjacent tokens of `source`."""
    if len(tokens) < size - 1:
        return []
    beginning = tokens[len(tokens) - size + 1 :]
    return [
        source[first + size - 1]
        for first in range(len(source) - size + 1)
        if source[first : first + size - 1] == beginning
    ]


def _ban(scores: Any, tokens: Sequence[int]) -> None:
    if tokens:
        scores[[token for token in tokens if token < len(scores)]] = -np.inf


def _force(scores: Any, token_ids: int | tuple[int, ...]) -> None:
    scores[:] = -np.inf
    scores[np.ravel(token_ids)] = 0


@dataclass(frozen=True)
class Constraints:
    """What one answer must obey. Its sequence is `start` and at most `count` new tokens."""

    rules: GenerationRules
    start: list[int]
    count: int
    # The tokens that an encoder has read.
    encoded_prompt: list[int] | None = None
    # A task's own rule, which is given the scores and the new tokens.
    task_rule: Callable[[Any, list[int]], None] | None = None
    # Whether a sequence's last token completes a stop string.
    completes_stop: Callable[[list[int]], bool] | None = None
    # The caller's function, which ends the work by raising.
    before_token: Callable[[], object] | None = None

    def is_finished(self, tokens: list[int]) -> bool:
        if tokens[-1] in self.rules.eos_token_id or len(tokens) >= len(self.start) + self.count:
            return True
        return self.completes_stop is not None and self.completes_stop(tokens)

    def is_cut(self, answer: list[int]) -> bool:
        """Whether a finished answer has run out of tokens, and has not ended by itself."""
        if len(answer) < self.count:
            return False
        if not answer or self.rules.forced_eos_token_id is not None:
            return True
        is_stopped = self.completes_stop and self.completes_stop([*self.start, *answer])
        return not is_stopped and answer[-1] not in self.rules.eos_token_id

    def adjust(self, scores: Any, tokens: list[int]) -> None:
        """Change the scores of the token that follows `tokens`, in transformers' order."""
        if self.before_token:
            self.before_token()
        rules, generated = self.rules, len(tokens) - len(self.start)
        for sequence, bias in rules.sequence_bias or ():
            if _ends_with(tokens, sequence[:-1]):
                scores[sequence[-1]] += bias
        if rules.encoder_repetition_penalty:
            _penalize(scores, self._prompt, 1 / rules.encoder_repetition_penalty)
        if rules.repetition_penalty not in (None, 1):
            _penalize(scores, tokens, rules.repetition_penalty)
        _ban(scores, self._banned_tokens(tokens, generated))
        if len(tokens) == 1 and rules.forced_bos_token_id is not None:
            _force(scores, rules.forced_bos_token_id)
        if generated == self.count - 1 and rules.forced_eos_token_id is not None:
            _force(scores, rules.forced_eos_token_id)
        if rules.exponential_decay_length_penalty:
            self._favour_ending(scores, generated, *rules.exponential_decay_length_penalty)
        _ban(scores, rules.suppress_tokens or ())
        if generated == self._first_free_position:
            _ban(scores, rules.begin_suppress_tokens or ())
        if self.task_rule:
            self.task_rule(scores, tokens[len(self.start) :])
        if rules.renormalize_logits:
            scores[:] = log_softmax(scores)

    @property
    def _prompt(self) -> list[int]:
        return self.encoded_prompt or self.start

    @property
    def _first_free_position(self) -> int:
        """In the answer, the position of the first token that is not forced."""
        is_forced = len(self.start) == 1 and self.rules.forced_bos_token_id is not None
        return 1 if is_forced else 0

    def _banned_tokens(self, tokens: list[int], generated: int) -> list[int]:
        rules, banned = self.rules, []
        if rules.no_repeat_ngram_size:
            banned += _ngram_endings(tokens, tokens, rules.no_repeat_ngram_size)
        if rules.encoder_no_repeat_ngram_size:
            banned += _ngram_endings(self._prompt, tokens, rules.encoder_no_repeat_ngram_size)
        for word in rules.bad_words_ids or ():
            is_end_token = len(word) == 1 and word[0] in rules.eos_token_id
            if not is_end_token and _ends_with(tokens, word[:-1]):
                banned.append(word[-1])
        if rules.min_new_tokens is None:
            is_too_short = len(tokens) < (rules.min_length or 0)
        else:
            is_too_short = generated < rules.min_new_tokens
        if is_too_short:
            banned += rules.eos_token_id
        return banned

    def _favour_ending(self, scores: Any, generated: int, after: int, factor: float) -> None:
        if generated <= after:
            return
        for token in set(self.rules.eos_token_id):
            if np.isfinite(scores[token]):
                scores[token] += abs(scores[token]) * (factor ** (generated - after) - 1)
