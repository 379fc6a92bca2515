"""Texts and pairs of texts."""

from dataclasses import replace
from typing import Any

from onnxd.messages import TOKENIZER, VERSION
from onnxd.runtime.settings import ItemSettings, TextInput
from onnxd.worker import tasks
from onnxd.worker.export.libraries.base import ItemKind
from onnxd.worker.samples import text
from onnxd.worker.samples.context import has_tokenizer

_TEXTS = [
    "Zoë O'Brien flew from São Paulo to 東京 on 3 May, for $1,200.",
    "Who flew?",
    "A text that is long enough to be cut, whatever it says. " * 45,
]


class Texts(ItemKind):
    def fits(self) -> bool:
        return self.subject.context.inputs[0].type.startswith("int") and has_tokenizer()

    def add_preparation(self, settings: ItemSettings) -> ItemSettings:
        tokenizer = text.load_tokenizer("it")
        fixed = (self.subject.context.inputs[0].shape or ("?",))[-1]
        tokenizer.backend_tokenizer.save(f"{VERSION}/{TOKENIZER}")
        steps = TextInput(
            length=fixed if isinstance(fixed, int) else text.token_limit(tokenizer),
            pad_id=tokenizer.pad_token_id,
            has_type_ids="token_type_ids" in tokenizer("a", "b"),
            special_ids=tuple(sorted({tokenizer.cls_token_id, tokenizer.sep_token_id} - {None})),
        )
        return replace(settings, input="text", text=steps)

    def proof_items(self, settings: ItemSettings) -> Any:
        if tasks.load(self.subject.task).takes_pairs(settings):
            return [[_TEXTS[1], passage] for passage in _TEXTS]
        return _TEXTS
