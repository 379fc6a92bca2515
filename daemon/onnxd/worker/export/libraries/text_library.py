"""What the text libraries share: comparing tokens, and running the source in a model's place."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.utils import ModelOutput

from onnxd.messages import ADAPTER_CONFIG
from onnxd.runtime.session import with_defaults
from onnxd.runtime.settings import ItemSettings
from onnxd.runtime.text import ids_input
from onnxd.worker.export.libraries.base import Library, Subject
from onnxd.worker.samples.sentence_models import load_config
from onnxd.worker.values import Values

_AROUND_SOURCE = ", around the source's graph"


def weights_folder(subject: Subject) -> Path | None:
    """The folder, if a library can load the model from it. An adapter's base lies elsewhere."""
    folder = subject.folder
    is_whole = folder and not (folder / ADAPTER_CONFIG).exists()
    return folder if is_whole and subject.source.format == "huggingface" else None


class SourceNetwork(torch.nn.Module):
    """The source where a library expects a model of transformers. It takes one text at a time.

    `outputs` maps the names that the library reads to the source's.
    """

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, subject: Subject, settings: ItemSettings, outputs: dict[str, str]) -> None:
        super().__init__()
        self.config = load_config()
        self._subject, self._settings, self._outputs = subject, settings, outputs
        # The library's own, by which a text is padded for a graph of fixed length.
        self.tokenizer: Any = None

    def can_generate(self) -> bool:
        return False

    def forward(self, input_ids: Any, token_type_ids: Any = None, **_: Any) -> Any:
        ports, count = self._subject.context.inputs, input_ids.shape[1]
        fixed = (ports[0].shape or ("?",))[-1]
        padding = fixed - count if isinstance(fixed, int) else 0
        pads_left = self._settings.text and self._settings.text.pads_left
        before, after = (padding, 0) if pads_left else (0, padding)

        def row(values: Any, fill: int = 0) -> Any:
            filled = np.pad(np.ravel(values), (before, after), constant_values=fill)
            return np.tile(filled, (self._settings.batch or 1, 1))

        known = {
            "attention_mask": row(np.ones(count)),
            "position_ids": row(np.arange(count), 0 if pads_left else count - 1),
            "token_type_ids": row(np.zeros(count) if token_type_ids is None else token_type_ids),
            ids_input([port.name for port in ports]): row(input_ids, self._pad_id()),
        }
        feeds = {
            port.name: known[port.name].astype(port.type) for port in ports if port.name in known
        }
        results = self._subject.run(with_defaults(feeds, ports, self._subject.context.defaults))
        outputs = {}
        for name, source_name in self._outputs.items():
            array = np.asarray(results[source_name], np.float32)
            array = array[None] if self._settings.unbatched else array[:1]
            if array.ndim == 3 or name.endswith("_logits"):  # It has an entry for each token.
                array = array[:, before : before + count]
            outputs[name] = torch.from_numpy(array[:, None] if array.ndim == 1 else array)
        return ModelOutput(outputs)

    def _pad_id(self) -> int:
        candidates = (getattr(self.config, "pad_token_id", None), self.tokenizer.pad_token_id)
        return next((pad_id for pad_id in candidates if pad_id is not None), 0)


class TextLibrary(Library):
    def __init__(self, tokenizer: Any, subject: Subject, settings: ItemSettings) -> None:
        assert settings.text
        self.tokenizer, self.settings = tokenizer, settings
        self._length, self._pads_left = settings.text.length, settings.text.pads_left
        self._ids_input = ids_input([port.name for port in subject.context.inputs])

    @abstractmethod
    def tokens(self, item: Any, **options: Any) -> Mapping[str, Any]:
        """The inputs that the library gives its model for this item."""

    @abstractmethod
    def decoded(self, item: Any, **options: Any) -> Any:
        """The library's answer."""

    def around(self, network: SourceNetwork, subject: Subject) -> None:
        """Note that the library runs this network. Its graph may fix the length of a text."""
        network.tokenizer = self.tokenizer
        self.name += _AROUND_SOURCE
        is_fixed = isinstance((subject.context.inputs[0].shape or ("?",))[-1], int)
        is_unlimited = (
            self.tokenizer.model_max_length > transformers.tokenization_utils_base.LARGE_INTEGER
        )
        if is_fixed or is_unlimited:
            self.tokenizer.model_max_length = self._length

    def answer(self, item: Any, **options: Any) -> Any:
        try:
            return self.decoded(item, **options)
        except Exception:
            if np.size(np.asarray(self.tokens(item, **options)["input_ids"])) <= self._length:
                raise
        # The model has fewer positions than its tokenizer allows. A user would lower the limit too.
        self.tokenizer.model_max_length = self._length
        return self.decoded(item, **options)

    def input_difference(self, item: Any, feeds: Values, **options: Any) -> str | None:
        wanted, ids = self.tokens(item, **options), feeds[self._ids_input][0]
        wanted_ids = np.asarray(wanted["input_ids"])[0]
        kept = np.ones(len(wanted_ids), bool)
        if "attention_mask" in wanted:
            kept = np.asarray(wanted["attention_mask"])[0] > 0
        if not kept.any():
            return None
        if "attention_mask" in feeds:
            unpadded = feeds["attention_mask"][0] > 0
        else:
            unpadded = np.arange(len(ids)) < kept.sum()
            if self._pads_left:
                unpadded = unpadded[::-1]
        if unpadded.sum() != kept.sum():
            return f"it makes {unpadded.sum()} tokens, not {kept.sum()}"
        if not np.array_equal(ids[unpadded], wanted_ids[kept]):
            return "it makes other tokens"
        if "token_type_ids" in feeds:
            wanted_types = np.asarray(wanted.get("token_type_ids", [wanted_ids * 0]))[0]
            if not np.array_equal(feeds["token_type_ids"][0][unpadded], wanted_types[kept]):
                return "it makes other token type ids"
        return None
