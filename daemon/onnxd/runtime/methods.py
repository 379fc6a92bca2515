"""What every task's method does: turn items into batches, run them, and answer for each item."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxd.runtime.session import Model, UnavailableError

# The places of a batch's items in the caller's list, their inputs, and what is known of each.
Prepared = tuple[Sequence[int], dict[str, Any], Sequence[Any]]
_PORT_TYPES = {"float": "float32", "double": "float64", "string": "object"}


def sigmoid(scores: Any) -> Any:
    return np.exp(-np.logaddexp(0, -np.asarray(scores, np.float64)))


def softmax(scores: Any) -> Any:
    raised = np.exp(scores - scores.max(-1, keepdims=True), dtype=np.float64)
    return raised / raised.sum(-1, keepdims=True)


class TaskModel(Model):
    """`serving` is the manifest's account of the labels, and of how items become inputs."""

    def label(self, index: int) -> str:
        names = self.serving.get("labels", ())
        return str(names[index] if index < len(names) else index)

    def batch_size(self, usual: int) -> int:
        return int(self.serving["batch"] or min(usual, self.serving["max_batch"] or usual))

    def answer_each(self, items: Any, decode: Callable[[dict[str, Any], Any], Any]) -> Any:
        """A list of answers for a list of items, and a lone answer for a lone text or image."""
        kind = self.serving.get("input")
        if kind not in READERS:
            raise UnavailableError("This version has only run(). Its manifest's notes say why.")
        lone = isinstance(items, str | Mapping) or not isinstance(items, Iterable)
        if kind == "image" and isinstance(items, np.ndarray):
            lone = items.ndim == 2 or (items.ndim == 3 and items.shape[2] <= 4)
        lone = lone and kind != "rows"
        rows = self.run_batches(READERS[kind](self, [items] if lone else items))
        answers = [decode(outputs, known) for outputs, known in rows]
        return answers[0] if lone else answers

    def run_batches(self, batches: Iterable[Prepared]) -> list[tuple[dict[str, Any], Any]]:
        """In the caller's order, each item's outputs and what its reader knows of it."""
        types = {port.name: port.type[7:-1] for port in self.session.get_inputs()}
        wanted, found = self.serving["outputs"], {}
        for places, feeds, known in batches:
            # A fixed batch is filled with its last row.
            rows = np.minimum(np.arange(self.serving["batch"] or len(places)), len(places) - 1)
            rows = rows[0] if self.serving.get("image", {}).get("lone") else rows
            outputs = self.run(
                {
                    n: feeds[n][rows].astype(_PORT_TYPES.get(t, t), copy=False)
                    for n, t in types.items()
                    if n in feeds
                }
            )
            for row, place in enumerate(places):
                pick = ... if self.serving["unbatched"] else row
                found[place] = {name: outputs[name][pick].copy() for name in wanted}, known[row]
        return [found[place] for place in sorted(found)]

    def command(self, words: Sequence[str]) -> Any:
        """What `python run.py INPUT...` prints. A row is numbers with commas between them."""
        rows = self.serving.get("input") == "rows"
        items = [np.array(word.split(","), float) for word in words] if rows else words
        return getattr(self, self.serving.get("method", "predict"))(items)


def _row_batches(model: TaskModel, items: Any) -> Iterator[Prepared]:
    given = items if isinstance(items, Mapping) else {model.inputs[0]: items}
    arrays = {name: np.asarray(value) for name, value in given.items()}
    count, size = len(arrays[model.inputs[0]]), model.batch_size(64)
    for start in range(0, count, size):
        places = range(start, min(start + size, count))
        yield places, {n: a[start : start + size] for n, a in arrays.items()}, [None] * len(places)


READERS: dict[str, Callable[[Any, Any], Iterator[Prepared]]] = {"rows": _row_batches}
