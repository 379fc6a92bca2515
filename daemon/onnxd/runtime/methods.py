"""What every task's method does: turn items into batches, run them, and answer for each item."""

import csv
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .batches import Batch, row_batches
from .dtypes import DTYPES
from .files import TokenizerFile
from .image_files import is_one_image
from .images import image_batches
from .rows import RowReader, is_one_row
from .session import Model
from .settings import ItemSettings, ScoreSettings
from .sound import is_one_sound, sound_batches
from .text import TextReader, choose_prompt

# From one item's outputs and its entry in `Batch.details` to its answer.
Decode = Callable[[dict[str, Any], Any], Any]
# From a batch of each of the method's outputs to the answer of each item.
DecodeBatch = Callable[..., list[Any]]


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
    # In tokens, for a batch of texts. On a processor, another run costs about as much.
    _max_cpu_padding: float = 32

    def _start(self) -> None:
        super()._start()
        if self.settings.input == "text":
            self._tokenizer_file = TokenizerFile(self.root)
        if self.settings.table:
            self._row_reader = RowReader(self.settings.table, self.input_ports)

    def _is_single_item(self, items: Any) -> bool:
        if self.settings.input == "rows":
            return bool(self.settings.table) and is_one_row(items)
        if self.settings.image:
            return is_one_image(items, self.settings.image.channels)
        if self.settings.sound:
            return is_one_sound(items)
        return isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable)

    def _text_reader(self) -> TextReader:
        return TextReader(self, self._tokenizer_file, self._max_cpu_padding)

    def _batches(self, items: Any, prompt: str | None = None) -> Iterator[Batch]:
        if self.settings.text:
            prompt = choose_prompt(self.settings.text, prompt=prompt)
            return self._text_reader().batches(items, prompt)
        if self.settings.input == "image":
            return image_batches(self, items)
        if self.settings.input == "sound":
            return sound_batches(self, items)
        return row_batches(self._row_arrays(items), self.settings)

    def _row_arrays(self, rows: Any) -> dict[str, Any]:
        if self.settings.table:
            return self._row_reader.read(rows)
        given = rows if isinstance(rows, Mapping) else {self.inputs[0]: rows}
        return {name: np.asarray(given[name]) for name in self.inputs if name in given}

    def _answer_each(self, items: Any, decode: Decode, prompt: str | None = None) -> Any:
        """A list of answers for a list of items, and a lone answer for a lone item."""
        is_single = self._is_single_item(items)
        answers = self._run_batches(self._batches([items] if is_single else items, prompt), decode)
        return answers[0] if is_single else answers

    def _answer_by_batch(self, items: Any, decode: DecodeBatch) -> Any:
        """As `_answer_each`, but faster where decoding an item takes as long as running it."""
        is_single = self._is_single_item(items)
        answers: dict[int, Any] = {}
        for batch in self._batches([items] if is_single else items):
            outputs = self._run_batch(batch).values()
            answers.update(zip(batch.positions, decode(*outputs), strict=False))
        return answers[0] if is_single else [answers[position] for position in range(len(answers))]

    def _run_batches(self, batches: Iterable[Batch], decode: Decode) -> list[Any]:
        """The answers in the caller's order. Each batch is decoded at once, and then freed."""
        answers = {}
        for batch in batches:
            outputs = self._run_batch(batch)
            for row, position in enumerate(batch.positions):
                item_outputs = {name: array[row].copy() for name, array in outputs.items()}
                answers[position] = decode(item_outputs, batch.details[row])
        return [answers[position] for position in sorted(answers)]

    def _run_batch(self, batch: Batch) -> dict[str, Any]:
        """The outputs that the method reads, each with a batch axis."""
        outputs = self.run(self._feeds(batch))
        if self.settings.unbatched:
            return {name: outputs[name][None] for name in self.settings.outputs}
        return {name: outputs[name] for name in self.settings.outputs}

    @functools.cached_property
    def _input_types(self) -> dict[str, Any]:
        types = {port.name: np.dtype(port.dtype) for port in self.input_ports}
        if self.settings.table and self.settings.table.reads_dtypes:
            types[DTYPES] = np.dtype(np.int32)
        return types

    def _feeds(self, batch: Batch) -> dict[str, Any]:
        """The arrays that the graph takes, in its types and at its batch size."""
        rows: Any = ...
        if self.settings.image and self.settings.image.lone:
            rows = 0
        elif self.settings.batch:  # A batch of fixed size is filled up with its last row.
            rows = np.minimum(np.arange(self.settings.batch), len(batch.positions) - 1)
        return {
            name: np.asarray(batch.arrays[name][rows], dtype, order="C")
            for name, dtype in self._input_types.items()
            if name in batch.arrays
        }

    def _answer_command_line(self, words: Sequence[str]) -> Any:
        items: Any = words
        # A row is cells with commas between them.
        if self.settings.table:
            items = [[cell or None for cell in row] for row in csv.reader(words)]
        elif self.settings.input == "rows":
            items = [np.array(word.split(","), float) for word in words]
        return getattr(self, self.settings.method)(items)


class LabelledModel(TaskModel):
    settings: ScoreSettings

    def label(self, index: int) -> Any:
        labels = self.settings.labels
        return labels[index] if index < len(labels) else str(index)
