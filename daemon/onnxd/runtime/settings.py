"""What each task's method needs, as typed records of the manifest's `task.serving`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .records import OPTIONAL, Record
from .table import Table


@dataclass(frozen=True, kw_only=True)
class TextTemplate(Record):
    """A chat template that each text is written into."""

    source: str
    # The special tokens that it may name, and its saved switches.
    variables: Mapping[str, Any]
    # A message's content is a list of parts, and not a string.
    has_parts: bool
    # A text that is cut still ends as the template does.
    keeps_end: bool


@dataclass(frozen=True, kw_only=True)
class TextInput(Record):
    # Texts are cut to this many tokens.
    length: int
    # A long text loses its start, and not its end.
    truncates_left: bool = False
    pad_id: int
    pads_left: bool = False
    has_type_ids: bool
    # The tokens that mark a text's start and end, and whether the tokenizer adds them.
    special_ids: tuple[int, ...] = ()
    adds_special_tokens: bool = True
    # A special token's spelling inside a text is read as ordinary characters.
    splits_special_tokens: bool = False
    # transformers' pipeline reads a pair whose second text is empty as one text.
    ignores_empty_pair: bool = True
    # By name, the prompts that sentence-transformers puts before a text.
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    # Whether a prompt's tokens count in the pooling.
    pools_prompt: bool = True
    template: TextTemplate | None = field(
        default=None, metadata={"record": TextTemplate, **OPTIONAL}
    )


@dataclass(frozen=True, kw_only=True)
class ImageInput(Record):
    """The steps from an image to the model's pixels, in their order."""

    # Height and width; or only the shorter side; or nothing, to keep the size.
    resize: tuple[int, ...]
    # With only the shorter side in `resize`: the most that the longer side may be.
    longest: int | None = None
    # With height and width in `resize`: how the image is fitted to them. All but "stretch" keep
    # its proportions, each with one library's rounding. `_resized_size` has the formulas.
    fit: Literal["stretch", "letterbox", "inside", "within", "cover", "closest"] = "stretch"
    # Each side is then rounded to a multiple of this many pixels.
    multiple: int = 1
    rounding: Literal["down", "up", "nearest"] = "nearest"
    # Pillow's filter: 0 is nearest, 2 is bilinear, and 3 is bicubic.
    resample: int
    # Average the pixels that a smaller image merges. OpenCV only interpolates.
    antialias: bool = True
    # Each library rounds a filter's weights and sums in its own way. "none" keeps floats.
    pixel_rounding: Literal["pillow", "pytorch", "opencv", "none"] = "pillow"
    # Height and width, or the side of a square. The image lies in its middle.
    crop: tuple[int, ...] | None
    # Place the crop as torchvision does, and not as transformers does.
    rounds_crop: bool = False
    # Pad each side, evenly, only until it differs from the crop's by a multiple of this.
    stride: int | None = None
    # The colour, from 0 to 255, where the image does not fill the crop.
    fill: float | tuple[float, ...] = 0
    # The model takes blue first. `fill`, `mean` and `std` are in the model's order.
    bgr: bool = False
    # A pixel from 0 to 255 becomes (pixel * scale - mean) / std.
    scale: float
    mean: float | tuple[float, ...]
    std: float | tuple[float, ...]
    # Height and width, which zeros at the bottom and the right then make up.
    pad_to: tuple[int, ...] | None = None
    # The model takes whole numbers.
    integers: bool = False
    channels: int
    channels_last: bool
    # The model takes one image, without a batch axis.
    lone: bool = False
    # A caller's arrays have blue first, as OpenCV reads them.
    bgr_arrays: bool = False
    # The colour that a GIF or a PNG marks as transparent becomes white. Alpha is just dropped.
    whitens_transparent_colour: bool = False
    # Boxes and masks are stretched over the whole image, whatever was cropped or padded.
    spans_image: bool = False

    @property
    def has_fixed_size(self) -> bool:
        if self.pad_to:
            return True
        if self.stride:
            return False
        return bool(self.crop) or (len(self.resize) == 2 and self.fit == "stretch")


@dataclass(frozen=True, kw_only=True)
class AudioInput(Record):
    """Named as in Whisper's preprocessor_config.json."""

    sampling_rate: int
    n_samples: int
    n_fft: int
    hop_length: int
    feature_size: int


@dataclass(frozen=True, kw_only=True)
class SoundInput(Record):
    """The steps from a recording to the input of a classifier or of a CTC model."""

    sampling_rate: int
    # The waveform itself, or the spectrogram of Whisper, of the AST or of w2v-BERT.
    features: Literal["waveform", "whisper", "ast", "w2v-bert"]
    # A waveform is scaled to a mean of 0 and a variance of 1.
    normalize: bool = False
    whisper: AudioInput | None = field(default=None, metadata={"record": AudioInput, **OPTIONAL})
    mel_bands: int = 0
    # The AST's spectrogram is cut or padded to this many frames, and becomes (value - mean) / std.
    frames: int = 0
    mean: float = 0
    std: float = 1
    # w2v-BERT joins frames in pairs, and this fills up the last pair.
    padding_value: float = 0

    @property
    def has_fixed_size(self) -> bool:
        return self.features in ("whisper", "ast")


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Record):
    method: str = ""
    # What the method takes.
    input: Literal["rows", "text", "image", "ids", "prompt", "audio", "sound"] = "rows"


@dataclass(frozen=True, kw_only=True)
class ItemSettings(TaskSettings):
    """Of a method that answers each text, image or row by itself."""

    # The outputs that the method reads.
    outputs: tuple[str, ...]
    # The rows that the graph fixes, or else the most that it takes.
    batch: int | None = None
    max_batch: int | None = None
    # A call's rows run together, since a row's answer may depend on the others.
    whole: bool = False
    # The outputs have no batch axis.
    unbatched: bool = False
    # Its keys are stored among the task's own.
    text: TextInput | None = field(default=None, metadata=OPTIONAL)
    image: ImageInput | None = field(default=None, metadata={"record": ImageInput, **OPTIONAL})
    sound: SoundInput | None = field(default=None, metadata={"record": SoundInput, **OPTIONAL})
    table: Table | None = field(default=None, metadata={"record": Table, **OPTIONAL})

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

    # Strings, except that a model of tables keeps the numbers or booleans that it was fitted on.
    labels: tuple[Any, ...] = ()
    # The outputs are probabilities already, and not logits.
    probabilities: bool = False


@dataclass(frozen=True, kw_only=True)
class RankSettings(ScoreSettings):
    # A score is the sigmoid of the output.
    sigmoid: bool


@dataclass(frozen=True, kw_only=True)
class DetectSettings(ScoreSettings):
    layout: Literal["detr", "detr-sigmoid", "yolo", "yolov5", "rows"]
    threshold: float
    # Of "detr-sigmoid": only so many of the best pairs of a box and a class count.
    max_boxes: int | None = field(default=None, metadata=OPTIONAL)
    # Equally good models may give the same boxes in another order.
    unordered: bool = True


@dataclass(frozen=True, kw_only=True)
class SegmentSettings(ScoreSettings):
    # In one image's output.
    class_axis: int


@dataclass(frozen=True, kw_only=True)
class CtcSettings(ItemSettings):
    # The text of each token. The blank's is empty.
    spellings: tuple[str, ...]
    # What stands between two tokens: nothing for letters, and a space for phonemes.
    separator: str = ""
    # Remove the space before punctuation and in contractions.
    cleans_spaces: bool = False
    samples_per_frame: int


@dataclass(frozen=True, kw_only=True)
class GenerationRules(Record):
    """Named as in generation_config.json."""

    eos_token_id: tuple[int, ...]
    repetition_penalty: float | None = field(default=None, metadata=OPTIONAL)
    no_repeat_ngram_size: int | None = field(default=None, metadata=OPTIONAL)
    suppress_tokens: tuple[int, ...] | None = field(default=None, metadata=OPTIONAL)
    begin_suppress_tokens: tuple[int, ...] | None = field(default=None, metadata=OPTIONAL)
    min_length: int | None = field(default=None, metadata=OPTIONAL)
    min_new_tokens: int | None = field(default=None, metadata=OPTIONAL)
    forced_bos_token_id: int | None = field(default=None, metadata=OPTIONAL)
    forced_eos_token_id: int | tuple[int, ...] | None = field(default=None, metadata=OPTIONAL)
    max_length: int | None = field(default=None, metadata=OPTIONAL)
    max_new_tokens: int | None = field(default=None, metadata=OPTIONAL)
    stop_strings: tuple[str, ...] | None = field(default=None, metadata=OPTIONAL)
    bad_words_ids: tuple[list[int], ...] | None = field(default=None, metadata=OPTIONAL)
    # Pairs of a list of tokens and what is added to the score of the last.
    sequence_bias: tuple[list[Any], ...] | None = field(default=None, metadata=OPTIONAL)
    encoder_repetition_penalty: float | None = field(default=None, metadata=OPTIONAL)
    encoder_no_repeat_ngram_size: int | None = field(default=None, metadata=OPTIONAL)
    # The new tokens after which an end grows likelier, and the factor for each further token.
    exponential_decay_length_penalty: tuple[int, float] | None = field(
        default=None, metadata=OPTIONAL
    )
    renormalize_logits: bool | None = field(default=None, metadata=OPTIONAL)
    num_beams: int | None = field(default=None, metadata=OPTIONAL)
    length_penalty: float | None = field(default=None, metadata=OPTIONAL)
    early_stopping: bool | Literal["never"] | None = field(default=None, metadata=OPTIONAL)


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
    chat_template: str | None = field(default=None, metadata=OPTIONAL)
    # The special tokens that the template may name, such as eos_token.
    marks: Mapping[str, str] | None = field(default=None, metadata=OPTIONAL)
    # A message's content may be a list of parts.
    template_reads_parts: bool | None = field(default=None, metadata=OPTIONAL)
    # The template for chats with tools, if the model has a second template for those.
    tool_template: str | None = field(default=None, metadata=OPTIONAL)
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
