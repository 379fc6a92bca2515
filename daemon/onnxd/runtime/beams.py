"""Beam search, which finds the answer that transformers' beam search finds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .engine import Cache
from .rules import Constraints, log_softmax


class _Beam(NamedTuple):
    score: float
    answer: list[int]


@dataclass(eq=False)
class _Slot:
    """A cache that holds the start and `answer`, once it has been fed."""

    cache: Cache
    answer: list[int]

    def shared_tokens(self, answer: list[int]) -> int:
        """How many tokens of that answer need not be fed again. Its last token always is."""
        count = 0
        for held, wanted in zip(self.answer, answer[:-1], strict=False):
            if held != wanted:
                break
            count += 1
        return count

    def logits_after(self, start: list[int], answer: list[int]) -> Any:
        self.cache.forget(len(self.answer) - self.shared_tokens(answer))
        self.answer = answer
        return self.cache.feed([*start, *answer][self.cache.length :])[0]


def _assign_slots(slots: list[_Slot], beams: list[_Beam]) -> dict[int, _Slot]:
    """For each beam's index, a slot that holds much of the beam. The best matches are made first.

    No cache is copied. Where two beams have one parent, the second takes the cache of a dropped
    beam, and feeds the tokens in which it differs in one run.
    """
    pairs = [(index, slot) for index in range(len(beams)) for slot in slots]
    pairs.sort(key=lambda pair: -pair[1].shared_tokens(beams[pair[0]].answer))
    assigned: dict[int, _Slot] = {}
    for index, slot in pairs:
        if index not in assigned and slot not in assigned.values():
            assigned[index] = slot
    return assigned


def _best_continuations(
    beams: list[_Beam], slots: list[_Slot], constraints: Constraints, count: int
) -> list[_Beam]:
    continuations = []
    for index, slot in sorted(_assign_slots(slots, beams).items()):
        beam = beams[index]
        scores = log_softmax(slot.logits_after(constraints.start, beam.answer))
        constraints.adjust(scores, [*constraints.start, *beam.answer])
        kept = min(count, len(scores))
        for token in sorted(np.argpartition(scores, -kept)[-kept:].tolist()):
            if scores[token] > -np.inf:
                continuations.append(_Beam(beam.score + scores[token], [*beam.answer, token]))
    return sorted(continuations, key=lambda beam: -beam.score)[:count]


def beam_search(open_cache: Callable[[], Cache], constraints: Constraints) -> list[int]:
    """The new tokens of the best answer."""
    rules, width = constraints.rules, constraints.rules.num_beams or 1
    length_penalty = 1.0 if rules.length_penalty is None else rules.length_penalty
    # Enough that `width` continuations go on, even if every beam is continued by every end token.
    considered = width * (1 + max(len(rules.eos_token_id), 1))
    slots = [_Slot(open_cache(), []) for _ in range(width)]
    running, finished = [_Beam(0.0, [])], list[_Beam]()
    for length in range(1, constraints.count + 1):
        continuations = _best_continuations(running, slots, constraints, considered)
        running = []
        for rank, beam in enumerate(continuations):
            if not constraints.is_finished([*constraints.start, *beam.answer]):
                running.append(beam)
            elif rank < width:
                finished.append(_Beam(beam.score / length**length_penalty, beam.answer))
        running = running[:width]
        finished = sorted(finished, key=lambda beam: -beam.score)[:width]
        if not running:
            break
        if len(finished) == width:
            may_grow = rules.early_stopping == "never" and length_penalty > 0
            best_length = constraints.count if may_grow else length
            best_possible = running[0].score / best_length**length_penalty
            if rules.early_stopping is True or best_possible <= finished[-1].score:
                break
    return finished[0].answer if finished else []
