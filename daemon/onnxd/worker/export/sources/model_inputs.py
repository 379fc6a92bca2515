"""Example inputs for a transformers model, from its processors and its `forward` signature."""

import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from onnxd.messages import StageError
from onnxd.worker.errors import listed
from onnxd.worker.export.torch.example import Example
from onnxd.worker.export.torch.flat import Flat
from onnxd.worker.inputs.dimensions import BATCH
from onnxd.worker.samples import images, preprocessors
from onnxd.worker.samples.context import has_processor, has_tokenizer
from onnxd.worker.samples.text import load_tokenizer
from onnxd.worker.values import same

_AUDIO_INPUTS = ("input_values", "input_features")
# Arguments that may stay unset without a note: other ways to give the same inputs, settings, and
# those that only training or a cache needs.
_UNIMPORTANT_ARGUMENT = re.compile(
    r"labels?$|_embeds$|position|^(output|return|use|past|cache|encoder|decoder|interpolate)_"
    r"|head_mask$|kwargs$|_to_keep$|^(cache|mask_time_indices|bool_masked_pos|token_type_ids)$"
)


class Inputs:
    def __init__(self, model: Any) -> None:
        self._config = model.config
        self._parameters = inspect.signature(model.forward).parameters
        constants = {"use_cache": False} if "use_cache" in self._parameters else {}
        self._axes: dict[str, dict[int, str]] = {}
        self.example = Example({}, 0, self._axes, constants)
        # The usual size of each dynamic axis.
        self.sizes: dict[str, int] = {}
        # The value that fills each optional input.
        self.defaults: dict[str, int] = {}
        # Inputs that a caller may not expect. They stay only if they change the answer.
        self._extras: list[str] = []
        class_name = type(model).__name__
        self._add_main_inputs(model.main_input_name, class_name)
        # A classifier on an encoder-decoder derives the decoder's inputs itself.
        is_classifier = re.search("Classification|Answering", class_name)
        if "decoder_input_ids" in self._parameters and not is_classifier:
            ids = self._token_ids("decoder_sequence", 32)
            self._add("decoder_input_ids", ids, "decoder_sequence")
        if class_name.endswith("SequenceClassification") and self._needs_padding_id(model):
            self._fix_batch_at_one()
        self._config.use_cache = False
        self._config.get_text_config().use_cache = False

    def _needs_padding_id(self, model: Any) -> bool:
        """A decoder finds each text's end by that id. Without one, it refuses a batch."""
        if getattr(self._config.get_text_config(), "pad_token_id", None) is not None:
            return False
        first_rows = {name: tensor[:1] for name, tensor in self.example.arguments.items()}
        return self._answer(model, {}) is None and self._answer(model, first_rows) is not None

    def _fix_batch_at_one(self) -> None:
        for name, tensor in self.example.arguments.items():
            self.example.arguments[name] = tensor[:1]
            del self._axes[name][0]

    def _add_main_inputs(self, main: str, class_name: str) -> None:
        def takes(name: str) -> bool:
            return name == main or (has_processor() and name in self._parameters)

        takes_text_and_images = {"input_ids", "pixel_values"} <= self._parameters.keys()
        is_multimodal = takes_text_and_images and hasattr(self._config, "vision_config")
        audio_input = next(filter(takes, _AUDIO_INPUTS), None)
        if main == "input_ids" or is_multimodal:
            self._add_text(has_choices="MultipleChoice" in class_name)
        if is_multimodal:
            self._add_images("image_batch")  # One image may meet many texts.
        elif takes("pixel_values"):
            self._add_images(BATCH)
        elif audio_input:
            self._add_audio(audio_input)
        elif main != "input_ids":
            message = f"onnxd has no example inputs for a model that takes {main}."
            hint = "Add a model.py with build_model() and example_inputs()."
            raise StageError("huggingface", message, hint)

    def _add(self, name: str, tensor: torch.Tensor, *symbols: str, is_extra: bool = False) -> None:
        """Add an input, if forward() takes it.

        `symbols` name the axes after the batch. An empty symbol stands for a fixed axis.
        """
        if name not in self._parameters:
            return
        self.example.arguments[name] = tensor
        self._axes[name] = {axis: symbol for axis, symbol in enumerate([BATCH, *symbols]) if symbol}
        if is_extra:
            self._extras.append(name)

    def _token_ids(self, symbol: str, usual_length: int) -> torch.Tensor:
        config = self._config.get_text_config()
        length = usual_length
        for name in ("max_position_embeddings", "max_target_positions"):
            limit = getattr(config, name, None)
            # Stay well below a limit that is near, as some models spend two positions on padding.
            if limit and 0 < limit <= usual_length + 1:
                length = min(length, limit // 2)
        self.sizes[symbol] = length
        return torch.randint(3, min(getattr(config, "vocab_size", 100), 100), (2, min(length, 11)))

    def _add_text(self, has_choices: bool) -> None:
        ids, symbols = self._token_ids("sequence", 128), ["sequence"]
        end_id = getattr(self._config, "eos_token_id", None)
        if self._config.is_encoder_decoder and isinstance(end_id, int):
            ids[:, -1] = end_id  # BART's and T5's classifiers read the vector of that token.
        if has_choices:
            ids, symbols = ids[:, None].repeat(1, 3, 1), ["choices", "sequence"]
        self._add("input_ids", ids, *symbols)
        self._add("attention_mask", torch.ones_like(ids), *symbols)
        if getattr(self._config.get_text_config(), "type_vocab_size", 0) > 1:
            self._add("token_type_ids", torch.zeros_like(ids), *symbols)
        elif has_tokenizer() and "token_type_ids" in load_tokenizer("The drop").model_input_names:
            self._add("token_type_ids", torch.zeros_like(ids), *symbols, is_extra=True)
        corners = torch.randint(50, (*ids.shape, 2))
        boxes = torch.cat([corners, corners + torch.randint_like(corners, 50)], -1)
        self._add("bbox", boxes, *symbols, is_extra=True)
        self._add("global_attention_mask", (ids == ids[..., :1]).long(), *symbols, is_extra=True)

    def _add_images(self, batch_symbol: str) -> None:
        earlier_inputs = set(self._axes)
        if has_processor():
            processor = images.image_processor()
            processor.apply_ocr = False
            is_grey = getattr(self._config, "num_channels", 3) == 1
            batches = []
            for height, width in ((300, 300), (300, 400), (400, 300)):
                photo = np.zeros((height, width, 1 if is_grey else 3), np.uint8)
                batches.append(processor(images=[photo, photo], return_tensors="pt"))
            self._add_processed(batches, "pixel_values", ("height", "width"))
        else:
            config = self._config
            config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
            size = getattr(config, "image_size", 224)
            sides = size if isinstance(size, list | tuple) else (size, size)
            frames = [config.num_frames] if hasattr(config, "num_frames") else []
            channels = getattr(config, "num_channels", 3)
            self._add("pixel_values", torch.randn(2, *frames, channels, *sides))
            self._add("pixel_mask", torch.ones(2, *sides, dtype=torch.int64), is_extra=True)
        if batch_symbol != BATCH:
            for name in self._axes.keys() - earlier_inputs:
                self._axes[name][0] = batch_symbol
                self.sizes[batch_symbol] = 1

    def _add_audio(self, name: str) -> None:
        config = self._config
        if has_processor():
            extractor = preprocessors.load("AutoFeatureExtractor")
            rate, rng = extractor.sampling_rate, np.random.default_rng(0)
            batches = []
            for seconds in (1, 2):
                sound = rng.normal(0, 0.1, seconds * rate).astype(np.float32)
                batches.append(extractor([sound, sound], sampling_rate=rate, return_tensors="pt"))
            self._add_processed(batches, name, ["samples" if name == "input_values" else "frames"])
        elif name == "input_features":
            frames = 2 * getattr(config, "max_source_positions", 100)
            bins = getattr(config, "num_mel_bins", None) or config.input_feat_per_channel
            is_whisper = hasattr(config, "num_mel_bins")
            shape = (2, bins, frames) if is_whisper else (2, frames, bins)
            self._add(name, torch.randn(shape))
        elif hasattr(config, "num_mel_bins"):
            self._add(name, torch.randn(2, config.max_length, config.num_mel_bins))
        else:
            self._add(name, torch.randn(2, 16000), "samples")
            if getattr(config, "feat_extract_norm", "") == "layer":
                ones = torch.ones(2, 16000, dtype=torch.int64)
                self._add("attention_mask", ones, "samples", is_extra=True)

    def _add_processed(
        self, batches: Sequence[Any], main: str, usual_symbols: Sequence[str]
    ) -> None:
        """Add the tensors that a processor returned for inputs of several sizes.

        An axis is dynamic if its size differs between the batches. Axes that have the same size in
        every batch share a symbol.
        """
        symbol_by_sizes: dict[tuple[int, ...], str] = {}

        def symbol_for(sizes: tuple[int, ...]) -> str:
            if len(set(sizes)) == 1:
                return ""
            index = len(symbol_by_sizes)
            new_symbol = usual_symbols[index] if index < len(usual_symbols) else f"size_{index}"
            return symbol_by_sizes.setdefault(sizes, new_symbol)

        for name in sorted(batches[0], key=lambda name: name != main):
            tensor = batches[0][name]
            if not isinstance(tensor, torch.Tensor) or name in self._axes:
                continue
            shapes = [batch[name].shape[1:] for batch in batches]
            symbols = [symbol_for(sizes) for sizes in zip(*shapes, strict=True)]
            if name == main:
                tensor = torch.randn(tensor.shape)
            elif tensor.dtype == torch.int32:
                tensor = tensor.long()
            self._add(name, tensor, *symbols, is_extra=name != main)

    def _answer(self, model: Any, changes: dict[str, torch.Tensor | None]) -> Any:
        """The answer to the changed example, or None if the model fails. None omits an input."""
        changed = self.example.arguments | changes
        arguments = {name: tensor for name, tensor in changed.items() if tensor is not None}
        flat = Flat(model, Example(arguments, 0, None, self.example.constants))
        try:
            return flat.run(flat.inputs)
        except Exception:
            return None

    def simplify(self, model: Any) -> Iterator[str]:
        """Drop the extra inputs that change no answer, and yield notes on the rest.

        An extra input becomes optional if a constant gives the same answer as omitting it.
        """
        arguments = self.example.arguments
        for name in self._extras:
            if arguments[name].dtype != torch.int64:
                continue
            without = self._answer(model, {name: None})
            if not without:
                continue
            altered = arguments[name].clone()
            altered[:, altered.shape[1] // 2 :] = 0 if altered.any() else 1
            trials: list[dict[str, torch.Tensor | None]] = [{name: altered}, {}]
            if all(same(without, self._answer(model, changes)) for changes in trials):
                del arguments[name], self._axes[name]
                continue
            for fill in (1, 0):
                if same(without, self._answer(model, {name: torch.full_like(altered, fill)})):
                    self.defaults[name] = fill
                    yield f'"{name}" is optional in run(), where it defaults to {fill}.'
                    break
        considered = {*arguments, *self._extras}
        unset = [
            name
            for name in self._parameters
            if name not in considered and not _UNIMPORTANT_ARGUMENT.search(name)
        ]
        if unset:
            yield f"These arguments of forward() are fixed at their defaults: {listed(unset)}."
