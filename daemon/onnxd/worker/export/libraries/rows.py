"""Rows of numbers, which go to the graph as they are. No library prepares them."""

from dataclasses import replace
from typing import Any

from onnxd.runtime.settings import ItemSettings
from onnxd.worker.export.libraries.base import ItemKind


class Rows(ItemKind):
    def fits(self) -> bool:
        return True

    def add_preparation(self, settings: ItemSettings) -> ItemSettings:
        return replace(settings, input="rows")

    def proof_items(self, settings: ItemSettings) -> Any:
        return self.subject.example
