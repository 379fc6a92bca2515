"""How a model's texts become tokens: for its samples, and for its method in run.py."""

import functools
from dataclasses import dataclass
from typing import Any

from onnxd.messages import Port, is_model_config
from onnxd.runtime.settings import TextInput
from onnxd.runtime.text import Texts, with_prompt
from onnxd.runtime.text_template import with_end
from onnxd.worker.errors import brief
from onnxd.worker.samples import sentence_models
from onnxd.worker.samples.context import lone_tokenizer_setting, model_config

# A tokenizer with no limit has a `model_max_length` far above this.
_MAX_STATED_TOKENS = 10**8
# If nothing sets a limit, texts are still truncated, to bound memory. A model without a config.json
# is assumed to take 512 tokens, as most encoders do.
_MAX_UNLIMITED_TOKENS, _MAX_UNCONFIGURED_TOKENS = 8192, 512
# These model types start their position ids at the padding id + 1, which leaves fewer for tokens.
_OFFSET_POSITIONS = frozenset(
    [
        "roberta",
        "roberta-prelayernorm",
        "xlm-roberta",
        "xlm-roberta-xl",
        "camembert",
        "longformer",
        "mpnet",
        "luke",
        "data2vec-text",
        "ibert",
        "xmod",
        "esm",
        "markuplm",
        "lilt",
        "layoutlmv3",
    ]
)
_CLASS_BY_TASK = {"embed": sentence_models.EMBEDDER, "rank": sentence_models.CROSS_ENCODER}


@dataclass(frozen=True)
class Tokenization:
    # A transformers tokenizer, as the model's library has configured it.
    tokenizer: Any
    steps: TextInput
    # The length at which the library truncates, or None. It may exceed what the model takes.
    library_limit: int | None
    # An embedder's chat template may have no place for the two texts of a pair.
    reads_pairs: bool = True

    def encode(self, texts: Texts, max_tokens: int) -> tuple[list[int], list[int]]:
        """The token ids and type ids of one item, with the default prompt."""
        steps, texts = self.steps, texts if self.reads_pairs else texts[:1]
        prompt = steps.prompts.get(steps.default_prompt or "", "")
        encoded = self.tokenizer(
            *with_prompt(steps, texts, prompt),
            truncation=True,
            max_length=max_tokens,
            add_special_tokens=steps.adds_special_tokens,
        )
        ids = encoded["input_ids"]
        if steps.template and len(ids) >= max_tokens:
            encode = functools.partial(self.tokenizer.encode, add_special_tokens=False)
            ids = with_end(ids, steps.template, len(texts), prompt, encode)
        return ids, encoded.get("token_type_ids", [0] * len(ids))


def tokenization(tokenizer: Any, task: str, first_input: Port) -> Tokenization:
    """Work out how the model's library truncates, pads and prompts a text.

    `task` may still be "auto". `tokenizer` is the drop's, as transformers loads it.
    """
    config, model = model_config(), _sentence_model(task)
    if model is not None:
        tokenizer = model.tokenizer
    stated_limit = (
        tokenizer.model_max_length if model is None else sentence_models.token_limit(model)
    )
    library_limit = int(stated_limit) if 0 < stated_limit < _MAX_STATED_TOKENS else None
    sequence_dim = (first_input.shape or ("?",))[-1]
    saved_side = model_config("tokenizer_config.json").get("padding_side")
    saved_side = saved_side or lone_tokenizer_setting("padding").get("direction", "").lower()
    steps = TextInput(
        length=sequence_dim if isinstance(sequence_dim, int) else _length(library_limit, config),
        truncates_left=tokenizer.truncation_side == "left",
        pad_id=_pad_id(tokenizer, config),
        pads_left=_reads_last_position(config) if is_model_config(config) else saved_side == "left",
        has_type_ids="token_type_ids" in tokenizer("a", "b"),
        special_ids=tuple(sorted({tokenizer.cls_token_id, tokenizer.sep_token_id} - {None})),
        splits_special_tokens=bool(tokenizer.split_special_tokens),
    )
    if model is not None:
        steps = sentence_models.with_settings(steps, model)
    reads_pairs = not steps.template or type(model).__name__ == sentence_models.CROSS_ENCODER
    return Tokenization(tokenizer, steps, library_limit, reads_pairs)


def _head(config: dict[str, Any]) -> str:
    return str(next(iter(config.get("architectures") or ()), ""))


def _sentence_class(task: str, config: dict[str, Any]) -> str | None:
    saved_as = sentence_models.saved_as()
    if task in _CLASS_BY_TASK:
        return _CLASS_BY_TASK[task]
    if task != "auto":  # A cross-encoder may classify too.
        return saved_as if saved_as == sentence_models.CROSS_ENCODER else None
    if saved_as:
        return saved_as
    # The samples are read before the task is known, and a model without a head will embed.
    head = _head(config)
    return sentence_models.EMBEDDER if head.endswith("Model") and "LMHead" not in head else None


def _sentence_model(task: str) -> Any:
    """The drop as a sentence-transformers model without weights; None if that does not apply."""
    config = model_config()
    class_name = _sentence_class(task, config)
    if class_name not in _CLASS_BY_TASK.values() or not is_model_config(config):
        return None
    try:
        return sentence_models.load_without_weights(str(class_name))
    # Not fatal: the samples can be read without sentence-transformers, and run.py's method is still
    # compared with the model's library.
    except Exception as error:
        print(f"{class_name} does not load the drop: {brief(error)}")
        return None


def _length(library_limit: int | None, config: dict[str, Any]) -> int:
    """The most tokens for one text: the library's limit, capped by the model's positions."""
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    has_no_position_table = (
        any(config.get(key) for key in ("rope_parameters", "rope_theta", "alibi"))
        or config.get("position_embedding_type") in ("rotary", "alibi")
        or config.get("position_biased_input") is False
    )
    if positions > 0 and not has_no_position_table:
        if config.get("model_type") in _OFFSET_POSITIONS:
            positions -= 1 + (1 if config.get("pad_token_id") is None else config["pad_token_id"])
        return int(min(positions, library_limit or positions))
    if library_limit:
        return library_limit
    if not is_model_config(config):
        return _MAX_UNCONFIGURED_TOKENS
    return int(max(positions, _MAX_UNLIMITED_TOKENS))


def _pad_id(tokenizer: Any, config: dict[str, Any]) -> int:
    """The padding id from config.json, else the tokenizer's, else 0.

    config.json comes first, because the model itself uses that id: a decoder to find the end of a
    text, and RoBERTa to compute position ids.
    """
    vocabulary = config.get("vocab_size") or len(tokenizer)
    for pad_id in (config.get("pad_token_id"), tokenizer.pad_token_id):
        if isinstance(pad_id, int) and 0 <= pad_id < vocabulary:
            return pad_id
    return 0


def _reads_last_position(config: dict[str, Any]) -> bool:
    """Whether the model classifies from the last position, as XLNet does.

    Such a model needs padding on the left. Any other needs it on the right, or the padding would
    change its answer.
    """
    return config.get("summary_type") == "last" and _head(config).endswith("SequenceClassification")
