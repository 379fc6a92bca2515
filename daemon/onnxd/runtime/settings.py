"""What each task's method needs, as typed records of the manifest's `task.serving`.

`from_dict` reads the stored form, and `to_dict` gives it back with the same keys.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

# A field's metadata. An `optional` field has no key while it is None, and a `record` is stored as a
# dict of its own.
_OPTIONAL = {"optional": True}


@dataclass(frozen=True, kw_only=True)
class Record:
    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Keys that are not the record's are ignored."""
        return cls(**cls._read_fields(stored))

    @classmethod
    def _read_fields(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for member in fields(cls):
            if member.name not in stored:
                continue
            value = stored[member.name]
            if "record" in member.metadata:
                value = member.metadata["record"].from_dict(value)
            values[member.name] = tuple(value) if isinstance(value, list) else value
        return values

    def to_dict(self) -> dict[str, Any]:
        stored: dict[str, Any] = {}
        for member in fields(self):
            value = getattr(self, member.name)
            if isinstance(value, Record):
                stored[member.name] = value.to_dict()
            elif isinstance(value, tuple):
                stored[member.name] = list(value)
            elif value is not None or not member.metadata.get("optional"):
                stored[member.name] = value
        return stored


@dataclass(frozen=True, kw_only=True)
class TextInput(Record):
    # Texts are cut to this many tokens.
    length: int
    pad_id: int
    has_type_ids: bool
    # The tokens that mark a text's start and end.
    special_ids: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ImageInput(Record):
    """The steps from an image to the model's pixels, in their order."""

    # Height and width; or only the shorter side; or nothing, to keep the size.
    resize: tuple[int, ...]
    # With only the shorter side in `resize`: the most that the longer side may be.
    longest: int | None = None
    # Fit the image inside `resize` with its proportions kept, and fill the rest with grey.
    letterbox: bool = False
    # Pillow's filter: 2 is bilinear, and 3 is bicubic.
    resample: int
    # Height and width, or the side of a square.
    crop: tuple[int, ...] | None
    # Place the crop as torchvision does, and not as transformers does.
    rounds_crop: bool = False
    # A pixel from 0 to 255 becomes (pixel * scale - mean) / std.
    scale: float
    mean: float | tuple[float, ...]
    std: float | tuple[float, ...]
    # The model takes whole numbers.
    integers: bool = False
    channels: int
    channels_last: bool
    # The model takes one image, without a batch axis.
    lone: bool = False

    @property
    def has_fixed_size(self) -> bool:
        return bool(self.crop) or len(self.resize) == 2

    def to_dict(self) -> dict[str, Any]:
        stored = super().to_dict()
        # Steps that come from a Hugging Face preprocessor have neither, and store other keys.
        if self.letterbox or self.rounds_crop:
            unused = ["longest"]
        else:
            unused = ["letterbox", "rounds_crop", "integers"]
        for key in [*unused, "lone"]:
            if not stored[key]:
                del stored[key]
        return stored


@dataclass(frozen=True, kw_only=True)
class AudioInput(Record):
    """Named as in Whisper's preprocessor_config.json."""

    sampling_rate: int
    n_samples: int
    n_fft: int
    hop_length: int
    feature_size: int


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Record):
    method: str = ""
    # What the method takes.
    input: Literal["rows", "text", "image", "ids", "prompt", "audio"] = "rows"


@dataclass(frozen=True, kw_only=True)
class ItemSettings(TaskSettings):
    """Of a method that answers each text, image or row by itself."""

    # The outputs that the method reads.
    outputs: tuple[str, ...]
    # The rows that the graph fixes, or else the most that it takes.
    batch: int | None = None
    max_batch: int | None = None
    # The outputs have no batch axis.
    unbatched: bool = False
    # Its keys are stored among the task's own.
    text: TextInput | None = field(default=None, metadata=_OPTIONAL)
    image: ImageInput | None = field(default=None, metadata={"record": ImageInput, **_OPTIONAL})

    @classmethod
    def _read_fields(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        values = super()._read_fields(stored)
        if stored.get("input") == "text":
            values["text"] = TextInput.from_dict(stored)
        return values

    def to_dict(self) -> dict[str, Any]:
        stored = super().to_dict()
        text = stored.pop("text", {})
        return {**stored, **text}


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(ItemSettings):
    """Of classify, tag, regress and tokens."""

    labels: tuple[str, ...] = ()
    # The outputs are probabilities already, and not logits.
    probabilities: bool = False


@dataclass(frozen=True, kw_only=True)
class RankSettings(ScoreSettings):
    # A score is the sigmoid of the output.
    sigmoid: bool


@dataclass(frozen=True, kw_only=True)
class DetectSettings(ScoreSettings):
    layout: Literal["detr", "detr-sigmoid", "yolo", "rows"]
    threshold: float
    # Equally good models may give the same boxes in another order.
    unordered: bool = True


@dataclass(frozen=True, kw_only=True)
class SegmentSettings(ScoreSettings):
    # In one image's output.
    class_axis: int


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(ItemSettings):
    """As sentence-transformers has them."""

    prompts: Mapping[str, str]
    default_prompt: str | None
    # Whether a prompt's tokens count in the pooling.
    pools_prompt: bool
    lower_case: bool


@dataclass(frozen=True, kw_only=True)
class GenerationRules(Record):
    """Named as in generation_config.json."""

    eos_token_id: tuple[int, ...]
    repetition_penalty: float | None = field(default=None, metadata=_OPTIONAL)
    no_repeat_ngram_size: int | None = field(default=None, metadata=_OPTIONAL)
    suppress_tokens: tuple[int, ...] | None = field(default=None, metadata=_OPTIONAL)
    begin_suppress_tokens: tuple[int, ...] | None = field(default=None, metadata=_OPTIONAL)
    min_length: int | None = field(default=None, metadata=_OPTIONAL)
    min_new_tokens: int | None = field(default=None, metadata=_OPTIONAL)
    forced_bos_token_id: int | None = field(default=None, metadata=_OPTIONAL)
    forced_eos_token_id: int | tuple[int, ...] | None = field(default=None, metadata=_OPTIONAL)
    max_length: int | None = field(default=None, metadata=_OPTIONAL)
    max_new_tokens: int | None = field(default=None, metadata=_OPTIONAL)
    stop_strings: tuple[str, ...] | None = field(default=None, metadata=_OPTIONAL)
    bad_words_ids: tuple[list[int], ...] | None = field(default=None, metadata=_OPTIONAL)
    # Pairs of a list of tokens and what is added to the score of the last.
    sequence_bias: tuple[list[Any], ...] | None = field(default=None, metadata=_OPTIONAL)
    encoder_repetition_penalty: float | None = field(default=None, metadata=_OPTIONAL)
    encoder_no_repeat_ngram_size: int | None = field(default=None, metadata=_OPTIONAL)
    # The new tokens after which an end grows likelier, and the factor for each further token.
    exponential_decay_length_penalty: tuple[int, float] | None = field(
        default=None, metadata=_OPTIONAL
    )
    renormalize_logits: bool | None = field(default=None, metadata=_OPTIONAL)
    num_beams: int | None = field(default=None, metadata=_OPTIONAL)
    length_penalty: float | None = field(default=None, metadata=_OPTIONAL)
    early_stopping: bool | Literal["never"] | None = field(default=None, metadata=_OPTIONAL)


@dataclass(frozen=True, kw_only=True)
class DecoderSettings(TaskSettings):
    rules: GenerationRules = field(metadata={"record": GenerationRules})
    # The most tokens of a sequence, or None if there is no limit.
    context: int | None
    # The tokens that an encoder-decoder's answer starts from. Empty for other models.
    start: tuple[int, ...]
    # Whether decoding removes the space before punctuation and contractions.
    cleans_spaces: bool = False


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(DecoderSettings):
    vocabulary: int
    # The sizes for genai_config.json. Empty if onnxruntime-genai cannot drive the graph.
    genai: Mapping[str, int]
    chat_template: str | None = field(default=None, metadata=_OPTIONAL)
    # The special tokens that the template may name, such as eos_token.
    marks: Mapping[str, str] | None = field(default=None, metadata=_OPTIONAL)
    # The template for chats with tools, if the model has a second template for those.
    tool_template: str | None = field(default=None, metadata=_OPTIONAL)
    # The text that goes before each prompt that is a string.
    prefix: str = ""
    # Whether the name of a special token in a prompt is read as ordinary text.
    splits_special_tokens: bool = False


@dataclass(frozen=True, kw_only=True)
class TranscribeSettings(DecoderSettings):
    context: int
    audio: AudioInput = field(metadata={"record": AudioInput})
    # The token of each language, by code and by name. Empty if the model knows only English.
    languages: Mapping[str, int]
    # Tokens from this id on are special, and spell no words.
    first_mark: int
    # Whether `start` names the language already. If not, the language is detected.
    has_fixed_language: bool = False
    # What takes the place of `start` when the caller names a language.
    start_with_language: tuple[int, ...] = ()
    # The token that turns timestamps off. Every later token is a timestamp.
    no_timestamps_token_id: int | None = None
    # These two are named as in generation_config.json.
    return_timestamps: bool = False
    max_initial_timestamp_index: int | None = None
