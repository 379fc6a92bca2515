"""What every task's method does: turn items into batches, run them, and answer for each item."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .batches import Batch, row_batches
from .files import TokenizerFile
from .image_files import is_one_image
from .images import image_batches
from .session import Model
from .settings import ItemSettings, ScoreSettings
from .sound import is_one_sound, sound_batches
from .text import TextReader, choose_prompt

# From one item's outputs and its entry in `Batch.details` to its answer.
Decode = Callable[[dict[str, Any], Any], Any]


def sigmoid(scores: Any) -> Any:
    return np.exp(-np.logaddexp(0, -np.asarray(scores, np.float64)))


def softmax(scores: Any) -> Any:
    raised = np.exp(scores - scores.max(-1, keepdims=True), dtype=np.float64)
    return raised / raised.sum(-1, keepdims=True)


def only_output(outputs: Mapping[str, Any]) -> Any:
    (array,) = outputs.values()
    return array


class TaskModel(Model):
    """A model whose method answers each text, image or row by itself."""

    settings: ItemSettings

    def _start(self) -> None:
        super()._start()
        if self.settings.input == "text":
            self._tokenizer_file = TokenizerFile(self.root)

    def _is_single_item(self, items: Any) -> bool:
        if self.settings.input == "rows":
            return False
        if self.settings.image:
            return is_one_image(items, self.settings.image.channels)
        if self.settings.sound:
            return is_one_sound(items)
        return isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable)

    def _text_reader(self) -> TextReader:
        return TextReader(self, self._tokenizer_file)

    def _batches(self, items: Any, prompt: str | None = None) -> Iterator[Batch]:
        if self.settings.text:
            prompt = choose_prompt(self.settings.text, prompt=prompt)
            return self._text_reader().batches(items, prompt)
        if self.settings.input == "image":
            return image_batches(self, items)
        if self.settings.input == "sound":
            return sound_batches(self, items)
        return row_batches(items, self.inputs[0], self.settings)

    def _answer_each(self, items: Any, decode: Decode, prompt: str | None = None) -> Any:
        """A list of answers for a list of items, and a lone answer for a lone text or image."""
        is_single = self._is_single_item(items)
        answers = self._run_batches(self._batches([items] if is_single else items, prompt), decode)
        return answers[0] if is_single else answers

    def _run_batches(self, batches: Iterable[Batch], decode: Decode) -> list[Any]:
        """The answers in the caller's order. Each batch is decoded at once, and then freed."""
        settings, answers = self.settings, {}
        for batch in batches:
            outputs = self.run(self._feeds(batch))
            for row, position in enumerate(batch.positions):
                index = ... if settings.unbatched else row
                item_outputs = {name: outputs[name][index].copy() for name in settings.outputs}
                answers[position] = decode(item_outputs, batch.details[row])
        return [answers[position] for position in sorted(answers)]

    def _feeds(self, batch: Batch) -> dict[str, Any]:
        """The arrays that the graph takes, in its types and at its batch size."""
        count = len(batch.positions)
        # A batch of fixed size is filled up with its last row.
        rows = np.minimum(np.arange(self.settings.batch or count), count - 1)
        if self.settings.image and self.settings.image.lone:
            rows = rows[0]
        return {
            port.name: batch.arrays[port.name][rows].astype(port.dtype, copy=False)
            for port in self.input_ports
            if port.name in batch.arrays
        }

    def _answer_command_line(self, words: Sequence[str]) -> Any:
        items: Any = words
        if self.settings.input == "rows":  # A row is numbers with commas between them.
            items = [np.array(word.split(","), float) for word in words]
        return getattr(self, self.settings.method)(items)


class LabelledModel(TaskModel):
    settings: ScoreSettings

    def label(self, index: int) -> str:
        names = self.settings.labels
        return str(names[index] if index < len(names) else index)
