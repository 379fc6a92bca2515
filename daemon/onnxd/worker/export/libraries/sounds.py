"""Recordings, prepared as the drop's feature extractor says."""

from dataclasses import replace
from typing import Any

import numpy as np

from onnxd.runtime.settings import CtcSettings, ItemSettings
from onnxd.worker.export.libraries import media
from onnxd.worker.export.libraries.base import Item, ItemKind, Library, Subject
from onnxd.worker.samples import sounds
from onnxd.worker.samples.context import model_config
from onnxd.worker.tasks import differences
from onnxd.worker.values import Array, Values

# Relative. The libraries compute their spectrograms in float32.
_MAX_FEATURE_ERROR = 1e-3
# The model hears no longer recording, and none with more frames, since attention is costly.
_MAX_SECONDS, _MAX_FRAMES = 8, 2_000
# Past Whisper's 30 seconds and the AST's 10, where their extractors cut.
_VERY_LONG_SECONDS = 35
_SYLLABLES_PER_SECOND = 4


def made_up_sound(seconds: float, level: float, rate: int) -> Array:
    """Syllables of gliding harmonics, with some noise. Speech models spell letters for these."""
    count = int(seconds * rate)
    rng, times = np.random.default_rng(count), np.arange(count) / rate
    syllables = np.arange(seconds * _SYLLABLES_PER_SECOND + 2) / _SYLLABLES_PER_SECOND

    def gliding(low: float, high: float) -> Array:
        return np.interp(times, syllables, rng.uniform(low, high, len(syllables)))

    pitch, formants = gliding(100, 180), (gliding(300, 800), gliding(900, 2400))
    phase, voice = 2 * np.pi * pitch.cumsum() / rate, np.zeros(count)
    for harmonic in range(1, 20):
        gain = sum(1 / (1 + np.square((harmonic * pitch - formant) / 120)) for formant in formants)
        voice += gain * np.sin(harmonic * phase)
    voice *= np.square(np.sin(np.pi * _SYLLABLES_PER_SECOND * times))
    sound = voice / np.abs(voice).max() + rng.normal(0, 0.02, count)
    return np.asarray(level * sound, np.float32)


class Extractor(Library):
    """A feature extractor of transformers, for a model that no pipeline takes."""

    def __init__(self, subject: Subject, settings: ItemSettings, name: str = "") -> None:
        self._subject, self._settings = subject, settings
        self._extractor = sounds.feature_extractor()
        self._tokenizer = sounds.ctc_tokenizer() if subject.task == "ctc" else None
        self.name = media.transformers_name(name or type(self._extractor).__name__)

    def _prepare(self, audio: Array) -> Values:
        arrays = {
            name: array[0] for name, array in sounds.extracted(self._extractor, audio).items()
        }
        features = arrays[self._extractor.model_input_names[0]]
        return arrays | {self._subject.context.inputs[0].name: features}

    def input_difference(self, item: Any, feeds: Values, **options: Any) -> str | None:
        if options:  # The method is cutting the recording into chunks.
            return None
        wanted = self._prepare(item)
        for name in feeds.keys() & wanted.keys():
            noun = f'the values of "{name}"'
            if difference := differences.in_numbers(
                noun, wanted[name], feeds[name][0], _MAX_FEATURE_ERROR
            ):
                return difference
        return None

    def answer(self, item: Any, **options: Any) -> Any:
        (output,) = media.run_source(self._subject, self._settings, self._prepare(item)).values()
        if self._tokenizer:
            return self._tokenizer.decode(output.argmax(-1))
        return media.read_plainly(self._subject.task, self._settings, output)


class Pipeline(Extractor):
    def __init__(self, subject: Subject, settings: ItemSettings, task: str) -> None:
        super().__init__(subject, settings, f"the {task} pipeline")
        parts = {"feature_extractor": self._extractor, "tokenizer": self._tokenizer}
        self._pipeline = media.open_pipeline(subject, task, **parts)

    def answer(self, item: Any, **options: Any) -> Any:
        if self._tokenizer:
            return self._pipeline(item, chunk_length_s=options.get("chunk_seconds", 0))["text"]
        return media.pipeline_scores(self._pipeline, self._subject, item)


class Sounds(ItemKind):
    def fits(self) -> bool:
        return self.subject.context.inputs[0].type.startswith("float") and sounds.has_extractor()

    def add_preparation(self, settings: ItemSettings) -> ItemSettings:
        extractor = sounds.feature_extractor()
        if not (steps := sounds.extractor_steps(extractor)):
            raise ValueError(f"onnxd cannot repeat what {type(extractor).__name__} does")
        return replace(media.with_labels(self.subject, settings), input="sound", sound=steps)

    def proof_items(self, settings: ItemSettings) -> Any:
        assert settings.sound
        return [made_up_sound(1, 0.3, settings.sound.sampling_rate)]

    def open_library(self, settings: ItemSettings) -> Library:
        subject = self.subject
        if subject.task == "ctc" and media.has_head(subject, "ForCTC"):
            return Pipeline(subject, settings, "automatic-speech-recognition")
        is_classifier = media.has_head(
            subject, "ForSequenceClassification", "ForAudioClassification"
        )
        if subject.task in ("classify", "tag") and is_classifier:
            return Pipeline(subject, settings, "audio-classification")
        return Extractor(subject, settings)

    def items(self, settings: ItemSettings) -> list[Item]:
        assert settings.sound
        rate = settings.sound.sampling_rate
        samples_per_frame = np.prod(model_config().get("conv_stride") or [rate])
        seconds = min(_MAX_SECONDS, _MAX_FRAMES * samples_per_frame / rate)
        items = [
            Item(made_up_sound(1.01, 0.004, rate) + np.float32(0.002), "a quiet recording"),
            Item(made_up_sound(1.32, 3, rate).clip(-1, 1), "a loud recording"),
            Item(made_up_sound(0.25, 0.3, rate), "a short recording"),
            Item(made_up_sound(seconds, 0.3, rate), "a long recording"),
            Item(np.zeros(rate, np.float32), "silence", inputs_only=True),
        ]
        very_long = np.resize(items[3].value, _VERY_LONG_SECONDS * rate)
        items.append(Item(very_long, "a very long recording", inputs_only=True))
        if self._pipeline_can_chunk(settings):
            options = {"chunk_seconds": seconds / 4}
            items.append(Item(made_up_sound(seconds / 2, 0.3, rate), "sound in chunks", options))
        for path in media.some_samples(self.subject):
            # The pipelines read files through ffmpeg, which need not be installed.
            items.append(Item(sounds.read_file(path, rate)[: int(seconds * rate)], "a sample"))
        return items

    def _pipeline_can_chunk(self, settings: ItemSettings) -> bool:
        """The pipeline misplaces chunks if the configuration misstates the length of a frame."""
        if not isinstance(settings, CtcSettings) or not media.has_head(self.subject, "ForCTC"):
            return False
        config = media.transformers_model(self.subject).config
        return getattr(config, "inputs_to_logits_ratio", None) == settings.samples_per_frame
