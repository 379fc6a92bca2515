"""Whisper's log-mel features."""

from typing import Any

import numpy as np

from .settings import AudioInput

# A long recording is transformed in blocks, which bounds the memory for its spectrum.
_FRAMES_PER_BLOCK = 3000


def _mel_filters(sound: AudioInput) -> Any:
    """Slaney's mel scale is linear up to 1 kHz, and logarithmic above."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(8) / log_step, sound.feature_size + 2)[:, None]
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * log_step))
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(sound.n_fft, 1 / sound.sampling_rate)
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
    return (triangles * 2 / (high - low)).astype(np.float32)


def log_mel(audio: Any, sound: AudioInput) -> Any:
    """As [1, bands, frames]. Audio that is shorter than the model's window is padded to that."""
    size, hop = sound.n_fft, sound.hop_length
    silence = max(sound.n_samples - len(audio), 0)
    padded = np.pad(np.pad(audio, (0, silence)), size // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::hop][:-1]
    audible = frames[: (len(audio) + size) // hop + 1]  # Later frames hold only padding.
    taper, filters = np.hanning(size + 1)[:-1].astype(np.float32), _mel_filters(sound)
    power = np.zeros((sound.feature_size, len(frames)), np.float32)
    for first in range(0, len(audible), _FRAMES_PER_BLOCK):
        spectrum = np.square(
            np.abs(np.fft.rfft(audible[first : first + _FRAMES_PER_BLOCK] * taper))
        )
        # Not a matrix product, whose idle threads would take the cores from the model.
        for band, weights in enumerate(filters):
            weighted = spectrum[:, weights > 0] * weights[weights > 0]
            power[band, first : first + len(spectrum)] = weighted.sum(1)
    logs = np.log10(np.maximum(power, 1e-10))
    return (np.maximum(logs, logs.max() - 8)[None] + 4) / 4
