"""How a model's texts become tokens: for its samples, and for its method in run.py."""

from dataclasses import dataclass
from typing import Any

from onnxd.messages import Port, is_model_config
from onnxd.runtime.settings import TextInput
from onnxd.runtime.text import Texts, with_prompt
from onnxd.worker.errors import brief
from onnxd.worker.samples import sentence_models
from onnxd.worker.samples.context import model_config

# transformers says that a tokenizer has no limit with a number far above this.
_MAX_STATED_TOKENS = 10**8
# Where nothing sets a limit, texts are still cut, so that memory stays bounded. Without a
# configuration, nothing says that the graph takes more than most encoders do.
_MAX_UNLIMITED_TOKENS, _MAX_UNCONFIGURED_TOKENS = 8192, 512
# These number their positions from one past the padding id, so the first ones hold no token.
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
    # One of transformers', as the model's library has set it up.
    tokenizer: Any
    steps: TextInput
    # Where the library cuts a text; None if it does not. It may be more than the model takes.
    library_limit: int | None
    # The model of sentence-transformers, without weights, if that library prepares the texts.
    sentence_model: Any = None

    def encode(self, texts: Texts, max_tokens: int) -> tuple[list[int], list[int]]:
        """The token ids and type ids of one item, with the default prompt."""
        steps = self.steps
        encoded = self.tokenizer(
            *with_prompt(steps, texts, steps.prompts.get(steps.default_prompt or "", "")),
            truncation=True,
            max_length=max_tokens,
            add_special_tokens=steps.adds_special_tokens,
        )
        ids = encoded["input_ids"]
        return ids, encoded.get("token_type_ids", [0] * len(ids))


def tokenization(tokenizer: Any, task: str, first_input: Port) -> Tokenization:
    """`task` may still be "auto". `tokenizer` is the drop's, as transformers loads it."""
    config, model = model_config(), _sentence_model(task)
    if model is not None:
        tokenizer = model.tokenizer
    stated = tokenizer.model_max_length if model is None else sentence_models.token_limit(model)
    library_limit = int(stated) if 0 < stated < _MAX_STATED_TOKENS else None
    fixed = (first_input.shape or ("?",))[-1]
    saved_side = model_config("tokenizer_config.json").get("padding_side")
    steps = TextInput(
        length=fixed if isinstance(fixed, int) else _length(library_limit, config),
        truncates_left=tokenizer.truncation_side == "left",
        pad_id=_pad_id(tokenizer, config),
        pads_left=_reads_last_position(config) if is_model_config(config) else saved_side == "left",
        has_type_ids="token_type_ids" in tokenizer("a", "b"),
        special_ids=tuple(sorted({tokenizer.cls_token_id, tokenizer.sep_token_id} - {None})),
        splits_special_tokens=bool(tokenizer.split_special_tokens),
    )
    if model is not None:
        steps = sentence_models.with_settings(steps, model)
    return Tokenization(tokenizer, steps, library_limit, model)


def _head(config: dict[str, Any]) -> str:
    return str(next(iter(config.get("architectures") or ()), ""))


def _sentence_model(task: str) -> Any:
    config, saved_as = model_config(), sentence_models.saved_as()
    class_name = _CLASS_BY_TASK.get(task)
    if task == "auto" or (saved_as == sentence_models.CROSS_ENCODER and not class_name):
        class_name = saved_as
    is_bare = _head(config).endswith("Model") and "LMHead" not in _head(config)
    if task == "auto" and not saved_as and is_bare:
        class_name = sentence_models.EMBEDDER
    if class_name not in _CLASS_BY_TASK.values() or not is_model_config(config):
        return None
    try:
        return sentence_models.load_without_weights(str(class_name))
    except Exception as error:  # Its samples can still be read. Its method will be compared.
        print(f"{class_name} does not load the drop: {brief(error)}")
        return None


def _length(library_limit: int | None, config: dict[str, Any]) -> int:
    """The library's limit, unless the model has too few positions for it."""
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    computes_positions = (
        any(config.get(key) for key in ("rope_parameters", "rope_theta", "alibi"))
        or config.get("position_embedding_type") in ("rotary", "alibi")
        or config.get("position_biased_input") is False
    )
    if positions > 0 and not computes_positions:
        if config.get("model_type") in _OFFSET_POSITIONS:
            positions -= 1 + (1 if config.get("pad_token_id") is None else config["pad_token_id"])
        return int(min(positions, library_limit or positions))
    if library_limit:
        return library_limit
    if not is_model_config(config):
        return _MAX_UNCONFIGURED_TOKENS
    return int(max(positions, _MAX_UNLIMITED_TOKENS))


def _pad_id(tokenizer: Any, config: dict[str, Any]) -> int:
    """The model's comes first: by that id a decoder finds a text's end, and RoBERTa its places."""
    vocabulary = config.get("vocab_size") or len(tokenizer)
    for pad_id in (config.get("pad_token_id"), tokenizer.pad_token_id):
        if isinstance(pad_id, int) and 0 <= pad_id < vocabulary:
            return pad_id
    return 0


def _reads_last_position(config: dict[str, Any]) -> bool:
    """As XLNet does. Other models give a text's own answer only if it is padded on the right."""
    return config.get("summary_type") == "last" and _head(config).endswith("SequenceClassification")
