"""Whisper's timestamps, which tell where in a long recording the next window starts."""

from typing import Any

import numpy as np

from .settings import TranscribeSettings

_FRAMES_PER_TIMESTAMP = 2


def apply_timestamp_rules(settings: TranscribeSettings, scores: Any, answer: list[int]) -> None:
    """Make each phrase lie between two timestamps, and let time only move forward."""
    assert settings.no_timestamps_token_id is not None
    scores[settings.no_timestamps_token_id] = -np.inf
    zero = settings.no_timestamps_token_id + 1
    word_scores, time_scores = scores[:zero], scores[zero:]
    times = [token - zero for token in answer if token >= zero]
    if not answer:
        word_scores[:] = -np.inf
        if settings.max_initial_timestamp_index is not None:
            time_scores[settings.max_initial_timestamp_index + 1 :] = -np.inf
    elif answer[-1] < zero:  # Within a phrase, which must last some time.
        if times:
            time_scores[: times[-1] + 1] = -np.inf
    elif len(answer) == 1 or answer[-2] >= zero:  # A phrase has just begun.
        time_scores[:] = -np.inf
    else:  # A phrase has just ended. Another begins, or the transcript ends.
        word_scores[: min(settings.rules.eos_token_id, default=0)] = -np.inf
        time_scores[: times[-1]] = -np.inf
    likeliest_time = time_scores.max(initial=-np.inf)
    if likeliest_time > -np.inf:
        any_time = likeliest_time + np.log(np.exp(time_scores - likeliest_time).sum())
        if any_time > word_scores.max():
            word_scores[:] = -np.inf


def finished_phrases(
    settings: TranscribeSettings, answer: list[int]
) -> tuple[list[int], int | None]:
    """The tokens of a window without a last phrase that was cut off, and the frames they cover.

    The frames are None if the tokens cover the whole window.
    """
    if settings.no_timestamps_token_id is None:
        return answer, None
    zero = settings.no_timestamps_token_id + 1
    is_time = [token >= zero for token in answer]
    # Of two adjacent timestamps, the first ends a phrase and the second begins the next.
    ends = [index for index in range(len(answer) - 1) if is_time[index] and is_time[index + 1]]
    if not ends or is_time[-2:] == [False, True]:
        return answer, None
    return answer[: ends[-1] + 2], (answer[ends[-1]] - zero) * _FRAMES_PER_TIMESTAMP
