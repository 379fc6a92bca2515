"""Ask a method and a library about the same items, and find where they differ."""

import copy
import math
from typing import Any

import numpy as np

from onnxd.messages import private
from onnxd.worker.errors import brief
from onnxd.worker.export.libraries.base import Item, Library
from onnxd.worker.tasks import differences
from onnxd.worker.tasks.base import BaseTask
from onnxd.worker.values import Values


class DifferenceError(Exception):
    """The message completes the sentence "Its run.py has no predict(): …"."""


class _InterceptedError(Exception):
    def __init__(self, feeds: Values) -> None:
        self.feeds = feeds


def _intercept(feeds: Values) -> Values:
    raise _InterceptedError(feeds)


class Comparison:
    """The library answers each item by itself, so that no padding can touch its answers."""

    def __init__(self, task: BaseTask, model: Any, library: Library, tolerance: float) -> None:
        self._task, self._model, self._library = task, model, library
        self._tolerance = tolerance
        self._answered: list[tuple[Item, Any]] = []

    def check_each(self, items: list[Item]) -> None:
        """Compare each item alone. An item that the library itself refuses proves nothing."""
        refusal = "there are none"
        for item in items:
            # If either side fails to prepare it, the library's answer decides whether it counts.
            if item.inputs_only and self._could_check_inputs(item):
                continue
            try:
                wanted = self._library.answer(copy.deepcopy(item.value), **item.options)
            except Exception as error:
                refusal = private(brief(error, 150))
                print(f"{self._library.name} does not answer {item.about}: {refusal}")
                continue
            self._refuse(item.about, self._input_difference(item))
            self._check_answers(self._model, [(item, wanted)], "")
            self._answered.append((item, wanted))
        if not self._answered:
            raise DifferenceError(f"{self._library.name} answers no item: {refusal}")

    def check_list(self) -> None:
        """Compare the same items again, given to the method in one list."""
        plain = [(item, wanted) for item, wanted in self._answered if not item.options]
        if not plain:
            return
        runs: list[tuple[Values, Values]] = []

        def run(feeds: Values) -> Values:
            runs.append((feeds, self._model.run(feeds)))
            return runs[-1][1]

        padding_freely = copy.copy(self._model)  # As it does on a GPU.
        padding_freely._max_cpu_padding, padding_freely.run = math.inf, run
        self._check_answers(padding_freely, plain, " in a list")
        if self._model.settings.text:
            for feeds, outputs in runs:
                self._check_padding(feeds, outputs)

    def _check_padding(self, feeds: Values, outputs: Values) -> None:
        """A model may be so sure of these texts that its scores hide what padding does."""
        model, mask = self._model, feeds.get("attention_mask")
        if mask is None or isinstance(model.input_ports[0].shape[-1], int):
            return
        for row in np.flatnonzero(mask.any(1) & ~mask.all(1)):
            rows, kept = [row] * (model.settings.batch or 1), mask[row] > 0
            unpadded = model.run({name: array[rows][:, kept] for name, array in feeds.items()})
            for name in model.settings.outputs:
                wanted, got = unpadded[name][0], outputs[name][row]
                if got.shape != wanted.shape:  # It has an entry for each token.
                    got = got[kept]
                noun = f'the values of "{name}" for a padded text'
                if problem := differences.in_numbers(noun, wanted, got, self._tolerance, scale=1):
                    raise DifferenceError(problem)

    def _could_check_inputs(self, item: Item) -> bool:
        try:
            difference = self._input_difference(item)
        except Exception:
            return False
        self._refuse(item.about, difference)
        return True

    def _input_difference(self, item: Item) -> str | None:
        twin = copy.copy(self._model)
        twin.run = _intercept
        try:
            self._ask(twin, [item], item.about)
        except _InterceptedError as run:
            feeds = run.feeds
        else:
            return "it does not run the model"
        try:
            return self._library.input_difference(item.value, feeds, **item.options)
        except Exception as error:  # Its words may quote a sample.
            raise DifferenceError(f"on {item.about}: {private(brief(error, 120))}") from error

    def _check_answers(self, model: Any, answered: list[tuple[Item, Any]], where: str) -> None:
        items = [item for item, _ in answered]
        answers = self._ask(model, items, "a list" if where else items[0].about)
        for (item, wanted), got in zip(answered, answers, strict=True):
            tolerance = max(self._tolerance, self._library.tolerance(item.value))
            self._refuse(item.about + where, self._task.difference(wanted, got, tolerance))

    def _ask(self, model: Any, items: list[Item], about: str) -> list[Any]:
        values = [copy.deepcopy(item.value) for item in items]
        try:
            return self._task.ask(model, values, **items[0].options)
        except _InterceptedError:
            raise
        except Exception as error:  # Its words may quote a sample.
            raise DifferenceError(f"it fails on {about}: {private(brief(error, 120))}") from error

    def _refuse(self, about: str, difference: str | None) -> None:
        if difference:
            raise DifferenceError(f"on {about}, {difference} (against {self._library.name})")
