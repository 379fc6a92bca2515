"""transformers as the reference for a method: its own tokenizer, extractor and `generate`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from onnxd.messages import private
from onnxd.worker.errors import reason_to_withhold
from onnxd.worker.export.generation.method import DifferenceError
from onnxd.worker.samples import preprocessors
from onnxd.worker.samples.context import has_processor, has_tokenizer

# One likeliest answer, found in the plain way. No other setting of the model is overridden.
_PLAIN_DECODING = {
    "do_sample": False,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "use_cache": True,
    "cache_implementation": None,
    "prompt_lookup_num_tokens": None,
    "assistant_early_exit": None,
    "use_mtp": None,
}
# Two scores are tied if they differ by less than this share of the deviation of all scores. It is
# ten times the error that a float32 graph may have by default.
_TIE_MARGIN = 1e-3
_MAX_QUOTED_CHARACTERS = 60


class RefusedError(DifferenceError):
    """transformers gives no answer for an item, so there is nothing to compare."""


def tie_margin(scores: torch.Tensor) -> float:
    finite = scores[scores.abs() < 1e30]
    return _TIE_MARGIN * float(finite.std()) if len(finite) > 1 else 0.0


class TieBreaker:
    """A logits processor that tips near ties toward the `favoured` sequences, against `opposed`.

    If that is enough for transformers to give the method's answer, then the two differ only by
    rounding. With no sequences it changes nothing, and only notes where decoding started.
    """

    def __init__(
        self, favoured: Sequence[list[int]] = (), opposed: Sequence[list[int]] = ()
    ) -> None:
        self._tips = [(tokens, 1) for tokens in favoured] + [(tokens, -1) for tokens in opposed]
        self.start: list[int] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.start = self.start or input_ids[0].tolist()
        for row, so_far in zip(scores, input_ids.tolist(), strict=True):
            tips = {
                (tokens[len(so_far)], sign)
                for tokens, sign in self._tips
                if len(tokens) > len(so_far) and tokens[: len(so_far)] == so_far
            }
            for token, sign in tips:
                row[token] += sign * tie_margin(row)
        return scores


class Library:
    """`model` is as transformers loaded it from the drop."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.name = f"transformers {transformers.__version__}: {type(model).__name__}.generate"

    def load_tokenizer(self) -> Any:
        if not has_tokenizer():
            raise ValueError("the drop has no tokenizer")
        tokenizer = preprocessors.load("AutoTokenizer", config=self.model.config)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"its {type(tokenizer).__name__} cannot be saved as a tokenizer.json")
        return tokenizer

    def load_extractor(self) -> Any:
        if not has_processor():
            raise ValueError("the drop has no preprocessor_config.json")
        return preprocessors.load("AutoFeatureExtractor")

    def generate(self, tie_breaker: TieBreaker, **arguments: Any) -> list[int]:
        processors = transformers.LogitsProcessorList([tie_breaker])
        tokens = self.model.generate(**_PLAIN_DECODING, **arguments, logits_processor=processors)
        return list(tokens[0].tolist())


def cleans_spaces(tokenizer: Any) -> bool:
    """Whether its `decode` removes the space before punctuation. transformers exempts BPE."""
    is_bpe = type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    is_exempt = is_bpe and not getattr(tokenizer, insists, False)
    return bool(tokenizer.clean_up_tokenization_spaces) and not is_exempt


class Trial:
    """The comparison on one item, with the words for a difference. A sample's stay private."""

    def __init__(self, subject: str, is_sample: bool = False) -> None:
        self._subject, self._is_sample = subject, is_sample

    def _shown(self, text: str) -> str:
        return private(text) if self._is_sample else text

    def difference(self, action: str, ours: Any, theirs: Any) -> DifferenceError:
        """`action` is what onnxd does, such as "answers". Both values are texts or lists."""
        shared = 0
        while shared < min(len(ours), len(theirs)) and ours[shared] == theirs[shared]:
            shared += 1
        quotes = []
        for value in (ours, theirs):
            first = max(shared - (20 if isinstance(value, str) else 3), 0)
            quote = repr(value[first:])
            if len(quote) > _MAX_QUOTED_CHARACTERS:
                quote = quote[:_MAX_QUOTED_CHARACTERS] + "…"
            quotes.append(self._shown(f"…{quote}" if first else quote))
        return DifferenceError(
            f"for {self._subject}, onnxd {action} {quotes[0]}, and transformers {quotes[1]}"
        )

    @contextmanager
    def asking_onnxd(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = self._shown(reason_to_withhold(error))
            raise DifferenceError(f"onnxd fails on {self._subject}: {cause}") from error

    @contextmanager
    def asking_library(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = self._shown(reason_to_withhold(error))
            raise RefusedError(f"transformers fails on {self._subject}: {cause}") from error


def compare_all(comparisons: Sequence[Callable[[], None]]) -> None:
    """Items that transformers refuses are passed over, unless it refuses them all."""
    refusals = []
    for compare in comparisons:
        try:
            compare()
        except RefusedError as error:
            print(f"Not compared: {error}")
            refusals.append(error)
    if refusals and len(refusals) == len(comparisons):
        raise refusals[0]
