"""Speech as text, from a score for each token at each frame, as wav2vec 2.0 gives."""

import difflib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from onnxd.messages import Port
from onnxd.runtime.ctc import spell
from onnxd.runtime.settings import CtcSettings
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples import sounds
from onnxd.worker.samples.batches import Batch
from onnxd.worker.samples.context import has_tokenizer, model_config
from onnxd.worker.tasks.answers import Answer
from onnxd.worker.tasks.base import BaseTask, Clues
from onnxd.worker.values import Values

# Of a model without convolutions on the waveform: two hops of its filter bank.
_SAMPLES_PER_FEATURE_FRAME = 320
# Where two tokens tie at a frame, rounding may pick either. This share of characters may differ.
_MAX_TIED_SHARE = 0.005
_PHONEME_TOKENIZER = "Wav2Vec2PhonemeCTCTokenizer"


def _samples_per_frame(config: dict[str, Any]) -> int:
    samples: int = math.prod(config.get("conv_stride") or [_SAMPLES_PER_FEATURE_FRAME])
    if config.get("add_adapter"):
        samples *= config["adapter_stride"] ** config["num_adapter_layers"]
    return samples


def _with_spellings(settings: CtcSettings, tokenizer: Any, count: int) -> CtcSettings:
    is_phonemes = type(tokenizer).__name__ == _PHONEME_TOKENIZER
    special = {tokenizer.word_delimiter_token: "" if is_phonemes else " ", tokenizer.pad_token: ""}
    tokens = tokenizer.convert_ids_to_tokens(list(range(count)))
    spellings = [special.get(token, token) for token in tokens]
    if getattr(tokenizer, "do_lower_case", False):
        spellings = [spelling.lower() for spelling in spellings]
    return replace(
        settings,
        spellings=tuple(spellings),
        separator=" " if is_phonemes else "",
        cleans_spaces=bool(tokenizer.clean_up_tokenization_spaces),
    )


class Task(BaseTask):
    needs = "sound as its input, and a first output with a score for each frame and token"

    def outputs(self, clues: Clues) -> list[Port]:
        port = clues.first(3)
        hears = clues.head.endswith("ForCTC") or sounds.has_extractor()
        is_encoder_decoder = clues.config.get("is_encoder_decoder")
        return [port] if port and hears and not is_encoder_decoder else []

    def recognize(self, clues: Clues) -> str | None:
        return f"it is a {clues.head}" if clues.head.endswith("ForCTC") else None

    def settings(self, clues: Clues) -> CtcSettings:
        (port,) = self.outputs(clues)
        count, blank = clues.shape(port)[-1], clues.config.get("pad_token_id")
        # Without a vocabulary, the gate counts each token as a word.
        settings = CtcSettings(
            outputs=(port.name,),
            spellings=tuple("" if token == blank else str(token) for token in range(count)),
            separator=" ",
            samples_per_frame=_samples_per_frame(clues.config),
        )
        tokenizer = sounds.ctc_tokenizer()
        return _with_spellings(settings, tokenizer, count) if tokenizer else settings

    def obstacle(self, clues: Clues) -> str | None:
        if not sounds.has_extractor():
            return "the drop has no preprocessor_config.json to say how sound is prepared"
        if not has_tokenizer():
            return "the drop has no vocab.json to spell its tokens"
        if not sounds.ctc_tokenizer():
            return "its tokenizer does not load as one of wav2vec 2.0's"
        for name in ("preprocessor_config.json", "processor_config.json", "tokenizer_config.json"):
            if str(model_config(name).get("processor_class")).endswith("WithLM"):
                return (
                    f"{name} asks for decoding with an n-gram language model, which onnxd lacks. "
                    "Remove processor_class from that file to have the best token of each frame"
                )
        return None

    def difference(self, wanted: Any, got: Any, tolerance: float) -> str | None:
        if wanted == got:
            return None
        changed = 1 - difflib.SequenceMatcher(None, wanted, got, autojunk=False).ratio()
        return None if changed <= _MAX_TIED_SHARE else f"{changed:.1%} of the transcript differs"

    def answers(
        self, rules: Rules, batch: Batch, source: Values, candidate: Values
    ) -> Iterator[Answer]:
        yield from super().answers(rules, batch, source, candidate)
        settings = rules.read_settings(CtcSettings)
        (name,) = settings.outputs
        for both_scores in zip(source[name], candidate[name], strict=True):
            wanted, got = (spell(scores.argmax(-1), settings).split() for scores in both_scores)
            yield Answer(name, "words", wanted, got)
