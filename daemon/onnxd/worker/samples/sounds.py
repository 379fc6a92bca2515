"""Sound files, perhaps in class folders, for a classifier or a CTC model."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.messages import StageError
from onnxd.runtime.audio import read_audio
from onnxd.runtime.settings import AudioInput, SoundInput
from onnxd.runtime.sound import prepare_sound
from onnxd.worker.errors import brief, explained
from onnxd.worker.samples import preprocessors
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context, file_name, has_tokenizer, model_config
from onnxd.worker.samples.labels import read_labels
from onnxd.worker.values import Array, Values

SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".mp3")
# Only the start of a longer sample is used, since every candidate runs on it.
_MAX_SAMPLE_SECONDS = 30


def has_extractor() -> bool:
    """Whether the drop says how sound is prepared."""
    processor = model_config("processor_config.json")
    parts = [processor.get("feature_extractor"), processor.get("audio_processor")]
    parts.append(model_config("preprocessor_config.json"))
    return any(isinstance(part, dict) and "sampling_rate" in part for part in parts)


def feature_extractor() -> Any:
    hint = "Save it again with feature_extractor.save_pretrained()."
    with explained("samples", "The feature extractor does not load", hint):
        return preprocessors.load("AutoFeatureExtractor")


def ctc_tokenizer() -> Any:
    """None unless the drop has a tokenizer of wav2vec 2.0's kind, and it loads."""
    if not has_tokenizer():
        return None
    try:
        # A tokenizer of phonemes needs its phonemizer only to encode.
        tokenizer = preprocessors.load("AutoTokenizer", do_phonemize=False)
    except Exception as error:
        print(f"The tokenizer does not load: {brief(error)}")
        return None
    return tokenizer if hasattr(tokenizer, "word_delimiter_token") else None


def extractor_steps(extractor: Any) -> SoundInput | None:
    """What a feature extractor does, for run.py. None for a kind that run.py cannot repeat."""
    steps = functools.partial(SoundInput, sampling_rate=extractor.sampling_rate)
    match type(extractor).__name__:
        case "Wav2Vec2FeatureExtractor":
            return steps(features="waveform", normalize=extractor.do_normalize)
        case "WhisperFeatureExtractor":
            return steps(features="whisper", whisper=AudioInput.from_dict(vars(extractor)))
        case "ASTFeatureExtractor":
            mean, std = (extractor.mean, 2 * extractor.std) if extractor.do_normalize else (0, 1)
            bands, frames = extractor.num_mel_bins, extractor.max_length
            return steps(features="ast", mel_bands=bands, frames=frames, mean=mean, std=std)
        case "SeamlessM4TFeatureExtractor":
            bands, padding = extractor.num_mel_bins, extractor.padding_value
            return steps(features="w2v-bert", mel_bands=bands, padding_value=padding)
    return None


def extracted(extractor: Any, audio: Array) -> Values:
    """The extractor's own inputs for one recording, each with a batch axis."""
    rate = extractor.sampling_rate
    made = extractor(audio, sampling_rate=rate, return_tensors="np", return_attention_mask=True)
    return {name: np.asarray(array) for name, array in made.items()}


def read_file(path: Path, rate: int) -> Array:
    problem = f"{file_name(path)} cannot be read as sound"
    with explained("samples", problem, "Save it again, or remove it.", reads_samples=True):
        return np.asarray(read_audio(path, rate))


def read_sounds(root: Path, files: list[Path], context: Context) -> Samples:
    if not has_extractor():
        message = f"{context.name} holds sound, but nothing says how the model's sound is prepared."
        hint = f"Add its preprocessor_config.json. Or: {context.npz_hint()}"
        raise StageError("samples", message, hint)
    extractor, main_input = feature_extractor(), context.inputs[0].name
    steps, rate = extractor_steps(extractor), extractor.sampling_rate

    def prepare(path: Path) -> Values:
        audio = read_file(path, rate)[: _MAX_SAMPLE_SECONDS * rate]
        problem = f"{file_name(path)} does not suit the model"
        with explained("samples", problem, "Remove it.", reads_samples=True):
            if not steps:  # There will be no method, so users will call the extractor too.
                return {name: array[0] for name, array in extracted(extractor, audio).items()}
            features, mask = prepare_sound(audio, steps)
        return {main_input: features, "attention_mask": mask.astype(np.int64)}

    def feeds(picked: list[int]) -> Values:
        rows = [prepare(files[index]) for index in picked]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    in_folders = all(file.parent != root for file in files)
    labels = read_labels([file.parent.name for file in files], context) if in_folders else None
    identities = [hashlib.sha256(file.read_bytes()).digest() for file in files]
    is_batched = bool(steps and steps.has_fixed_size)
    return Samples(identities, feeds, labels, one_at_a_time=not is_batched, items=files)
