"""The inputs of a transformers model: what its processors return, and its `forward` accepts."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from onnxd.messages import StageError
from onnxd.worker.errors import listed
from onnxd.worker.export.formats.examples import Example
from onnxd.worker.export.formats.flat import Flat
from onnxd.worker.inputs.dimensions import BATCH
from onnxd.worker.samples import images
from onnxd.worker.samples.context import ASSETS, has_tokenizer
from onnxd.worker.samples.text import load_tokenizer
from onnxd.worker.values import same

_AUDIO = ("input_values", "input_features")
# Other ways to give the same inputs, settings, and what only training or a cache needs.
_ORDINARY = re.compile(
    r"labels?$|_embeds$|position|^(output|return|use|past|cache|encoder|decoder|interpolate)_"
    r"|head_mask$|kwargs$|_to_keep$|^(cache|mask_time_indices|bool_masked_pos|token_type_ids)$"
)


class Inputs:
    def __init__(self, model: Any) -> None:
        self._config = config = model.config
        self._takes = takes = inspect.signature(model.forward).parameters
        constants = {"use_cache": False} if "use_cache" in takes else {}
        self._axes: dict[str, dict[int, str]] = {}
        self.example = Example({}, 0, self._axes, constants)
        # The usual size of each dynamic axis, and what fills each optional input.
        self.sizes: dict[str, int] = {}
        self.defaults: dict[str, int] = {}
        # Those that a caller may not expect. They stay only if they change the answer.
        self._extras: list[str] = []
        main, kind = model.main_input_name, type(model).__name__
        has_processor = any(ASSETS.glob("*processor_config.json"))
        both = {"input_ids", "pixel_values"} <= takes.keys() and hasattr(config, "vision_config")
        if main == "input_ids" or both:
            self._text("MultipleChoice" in kind)
        if main == "pixel_values" or both or ("pixel_values" in takes and has_processor):
            self._images(has_processor, "image_batch" if both else BATCH)
        elif audio := next(
            (n for n in _AUDIO if n == main or (n in takes and has_processor)), None
        ):
            self._audio(audio, has_processor)
        elif main != "input_ids":
            message = f"onnxd has no example inputs for a model that takes {main}."
            hint = "Add a model.py with build_model() and example_inputs()."
            raise StageError("huggingface", message, hint)
        # A classifier on an encoder-decoder makes its own decoder inputs.
        if "decoder_input_ids" in takes and not re.search("Classification|Answering", kind):
            self._add("decoder_input_ids", self._ids("decoder_sequence", 32), "decoder_sequence")
        config.use_cache = config.get_text_config().use_cache = False

    def _add(self, name: str, tensor: torch.Tensor, *symbols: str, is_extra: bool = False) -> None:
        if name in self._takes:
            self.example.arguments[name] = tensor
            self._axes[name] = {axis: own for axis, own in enumerate([BATCH, *symbols]) if own}
            self._extras += [name] * is_extra

    def _ids(self, symbol: str, usual: int) -> torch.Tensor:
        text = self._config.get_text_config()
        limits = (getattr(text, f"max_{n}", 0) for n in ("position_embeddings", "target_positions"))
        # Some models spend two positions on padding.
        fitting = (n if n > usual + 1 else n // 2 for n in limits if n and n > 0)
        self.sizes[symbol] = size = min([usual, *fitting])
        return torch.randint(3, min(getattr(text, "vocab_size", 100), 100), (2, min(size, 11)))

    def _text(self, has_choices: bool) -> None:
        ids, symbols = self._ids("sequence", 128), ["sequence"]
        if has_choices:
            ids, symbols = ids[:, None].repeat(1, 3, 1), ["choices", "sequence"]
        self._add("input_ids", ids, *symbols)
        self._add("attention_mask", torch.ones_like(ids), *symbols)
        if getattr(self._config.get_text_config(), "type_vocab_size", 0) > 1:
            self._add("token_type_ids", torch.zeros_like(ids), *symbols)
        elif has_tokenizer() and "token_type_ids" in load_tokenizer("it").model_input_names:
            self._add("token_type_ids", torch.zeros_like(ids), *symbols, is_extra=True)
        corners = torch.randint(50, (*ids.shape, 2))
        boxes = torch.cat([corners, corners + torch.randint_like(corners, 50)], -1)
        self._add("bbox", boxes, *symbols, is_extra=True)
        self._add("global_attention_mask", (ids == ids[..., :1]).long(), *symbols, is_extra=True)

    def _images(self, has_processor: bool, batch: str) -> None:
        before = set(self._axes)
        if has_processor:
            processor = images.image_processor()
            processor.apply_ocr = False
            photos = (np.zeros((*s, 3), np.uint8) for s in ((300, 300), (300, 400), (400, 300)))
            calls = [processor(images=[own] * 2, return_tensors="pt") for own in photos]
            self._processed(calls, "pixel_values", ("height", "width"))
        else:
            config = self._config
            config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
            size = getattr(config, "image_size", 224)
            sides = size if isinstance(size, list | tuple) else (size, size)
            frames = [config.num_frames] if hasattr(config, "num_frames") else []
            channels = getattr(config, "num_channels", 3)
            self._add("pixel_values", torch.randn(2, *frames, channels, *sides))
            self._add("pixel_mask", torch.ones(2, *sides, dtype=torch.int64), is_extra=True)
        for name in self._axes.keys() - before if batch != BATCH else ():
            self._axes[name][0], self.sizes[batch] = batch, 1  # One image may meet many texts.

    def _audio(self, name: str, has_processor: bool) -> None:
        config = self._config
        if has_processor:
            from transformers import AutoFeatureExtractor

            extractor = AutoFeatureExtractor.from_pretrained(ASSETS, trust_remote_code=False)
            rate, rng = extractor.sampling_rate, np.random.default_rng(0)
            sounds = (rng.normal(0, 0.1, n * rate).astype(np.float32) for n in (1, 2))
            calls = [
                extractor([own] * 2, sampling_rate=rate, return_tensors="pt") for own in sounds
            ]
            self._processed(calls, name, ("samples" if name == "input_values" else "frames",))
        elif name == "input_features":
            frames = 2 * getattr(config, "max_source_positions", 100)
            bins = getattr(config, "num_mel_bins", None) or config.input_feat_per_channel
            is_whisper = hasattr(config, "num_mel_bins")
            self._add(name, torch.randn(2, *((bins, frames) if is_whisper else (frames, bins))))
        elif hasattr(config, "num_mel_bins"):
            self._add(name, torch.randn(2, config.max_length, config.num_mel_bins))
        else:
            self._add(name, torch.randn(2, 16000), "samples")
            if getattr(config, "feat_extract_norm", "") == "layer":
                ones = torch.ones(2, 16000, dtype=torch.int64)
                self._add("attention_mask", ones, "samples", is_extra=True)

    def _processed(self, calls: Sequence[Any], main: str, names: Sequence[str]) -> None:
        """An axis is dynamic if it differs between calls. Those that go together share a name."""
        symbols: dict[tuple[int, ...], str] = {}
        for name in sorted(calls[0], key=lambda name: name != main):
            if isinstance(tensor := calls[0][name], torch.Tensor) and name not in self._axes:
                sizes = list(zip(*(call[name].shape[1:] for call in calls), strict=True))
                for own in (own for own in sizes if len({*own}) > 1):
                    symbols.setdefault(own, [*names[len(symbols) :], f"size_{len(symbols)}"][0])
                tensor = torch.randn(tensor.shape) if name == main else tensor
                tensor = tensor.long() if tensor.dtype == torch.int32 else tensor
                axes = (symbols.get(own, "") for own in sizes)
                self._add(name, tensor, *axes, is_extra=name != main)

    def settle(self, model: Any) -> Iterator[str]:
        """Drop the extras that change nothing, and make optional those that have a default."""
        given = self.example.arguments

        def answers(**changed: Any) -> Any:
            arguments = {n: own for n, own in (given | changed).items() if own is not None}
            flat = Flat(model, Example(arguments, 0, None, self.example.constants))
            with contextlib.suppress(Exception):
                return flat.run(flat.inputs)
            return None

        for name in self._extras:
            if given[name].dtype != torch.int64 or not (without := answers(**{name: None})):
                continue
            changed = given[name].clone()
            changed[:, changed.shape[1] // 2 :] = int(not changed.any())
            if same(without, answers(**{name: changed})) and same(without, answers()):
                del given[name], self._axes[name]
                continue
            for fill in (1, 0):
                if same(without, answers(**{name: torch.full_like(changed, fill)})):
                    self.defaults[name] = fill
                    yield f'"{name}" is optional in run(), where it defaults to {fill}.'
                    break
        unset = [
            n for n in self._takes if n not in [*given, *self._extras] and not _ORDINARY.search(n)
        ]
        if unset:
            yield f"These arguments of forward() are fixed at their defaults: {listed(unset)}."
