"""transformers' pipelines for text, and its tokenizer alone where it has no pipeline."""

from collections.abc import Mapping
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from onnxd.runtime.settings import ItemSettings, RankSettings, ScoreSettings
from onnxd.runtime.tokens import MAX_ANSWER_TOKENS, MAX_WINDOW_TOKENS, whole_words, window_stride
from onnxd.worker.export.libraries.base import Library, Subject
from onnxd.worker.export.libraries.text_library import SourceNetwork, TextLibrary, weights_folder
from onnxd.worker.samples.context import model_config
from onnxd.worker.samples.text import open_tokenizer
from onnxd.worker.tasks.differences import scores_by_label

_LIBRARY = f"transformers {transformers.__version__}"


class _WithModel(TextLibrary):
    """The drop's tokenizer, with the drop's model if that has this head, or else the source."""

    head, call = "", ""
    output_names: tuple[str, ...] = ("logits",)

    def __init__(self, subject: Subject, settings: ItemSettings) -> None:
        super().__init__(open_tokenizer(), subject, settings)
        self.name, self.task = f"{_LIBRARY}, {self.call}", subject.task
        folder = weights_folder(subject)
        classes = model_config().get("architectures") or [""]
        if folder and self.head and classes[0].endswith(self.head):
            self.model = getattr(transformers, f"AutoModelFor{self.head}").from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=subject.source.hints.has_own_class
            )
            return
        outputs = dict(zip(self.output_names, settings.outputs, strict=True))
        self.model = SourceNetwork(subject, settings, outputs)
        self.around(self.model, subject)

    def open_pipeline(self, pipeline_class: Any, **arguments: Any) -> Any:
        self._name_classes()
        # That check only logs a long list of classes, of which the source is none.
        with mock.patch.object(pipeline_class, "check_model_type"):
            return pipeline_class(
                model=self.model, tokenizer=self.tokenizer, device="cpu", **arguments
            )

    def _name_classes(self) -> None:
        """A graph may have other classes than any config.json beside it, or names of its own."""
        if not isinstance(self.model, SourceNetwork):
            return
        assert isinstance(self.settings, ScoreSettings)
        width = self.model(torch.zeros(1, 2, dtype=torch.int64))["logits"].shape[-1]
        if len(model_config().get("id2label") or ()) == width:
            return
        labels = self.settings.labels
        names = [labels[index] if index < len(labels) else str(index) for index in range(width + 1)]
        # A lone score without a name of its own is that of the second of two classes.
        is_second = width == 1 and len(labels) != 1 and self.task == "classify"
        self.model.config.id2label = dict(enumerate(names[1:] if is_second else names[:width]))


class _Classifier(_WithModel):
    head, call = "SequenceClassification", 'pipeline("text-classification")'

    def __init__(self, subject: Subject, settings: ItemSettings) -> None:
        super().__init__(subject, settings)
        self._pipeline = self.open_pipeline(transformers.TextClassificationPipeline)

    def _function(self) -> str:
        """The task decides, since options or samples may have set it against `problem_type`."""
        assert isinstance(self.settings, ScoreSettings)
        is_applied = isinstance(self.model, SourceNetwork) and self.settings.probabilities
        if self.task == "regress" or is_applied:
            return "none"
        return "sigmoid" if self.task == "tag" or self.model.config.num_labels == 1 else "softmax"

    @staticmethod
    def _as_input(item: Any) -> Any:
        return item if isinstance(item, str) else {"text": item[0], "text_pair": item[1]}

    def tokens(self, item: Any, **options: Any) -> Mapping[str, Any]:
        return dict(self._pipeline.preprocess(self._as_input(item), truncation=True))

    def decoded(self, item: Any, **options: Any) -> Any:
        (answer,) = self._pipeline(
            [self._as_input(item)], top_k=None, truncation=True, function_to_apply=self._function()
        )
        scores, names = scores_by_label(answer), self.model.config.id2label
        if self.task == "regress":
            return [scores[names[index]] for index in sorted(names)]
        assert isinstance(self.settings, ScoreSettings)
        if self.settings.labels:
            return scores
        # transformers makes up LABEL_0 and so on, where the method gives only the number.
        return {name.removeprefix("LABEL_"): score for name, score in scores.items()}


class _EntityFinder(_WithModel):
    head = "TokenClassification"
    call = 'pipeline("token-classification", aggregation_strategy="simple")'

    def __init__(self, subject: Subject, settings: ItemSettings) -> None:
        super().__init__(subject, settings)
        self._pipeline = self.open_pipeline(
            transformers.TokenClassificationPipeline, aggregation_strategy="simple"
        )

    def tokens(self, item: Any, **options: Any) -> Mapping[str, Any]:
        return dict(next(self._pipeline.preprocess(item, is_split_into_words=False)))

    def decoded(self, item: Any, **options: Any) -> Any:
        entities = self._pipeline(item)
        return [{**entity, "label": entity["entity_group"]} for entity in entities]


class _QuestionAnswerer(_WithModel):
    """transformers has no pipeline for this, so every span's logits are tried here."""

    head, call = "QuestionAnswering", "its tokenizer and a model for question answering"
    output_names = ("start_logits", "end_logits")

    def tokens(self, item: Any, **options: Any) -> Mapping[str, Any]:
        """Of the first window, which the method runs first."""
        return {name: rows[:1] for name, rows in self._windows(item).items()}

    def _windows(self, item: Any) -> Any:
        self.tokenizer.truncation_side = "right"  # Every part of the context is read anyway.
        length = min(self.tokenizer.model_max_length, self._length, MAX_WINDOW_TOKENS)
        return self.tokenizer(
            [item[0]],
            [item[1]],
            truncation="only_second",
            max_length=length,
            stride=window_stride(length),
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )

    def decoded(self, item: Any, **options: Any) -> Any:
        windows, best_logit, best = self._windows(item), -np.inf, []
        for index, offsets in enumerate(windows["offset_mapping"]):
            context, starts, ends = self._context_logits(windows, index)
            for first in range(len(context)):
                after = min(first + MAX_ANSWER_TOKENS, len(context))
                last = first + int(ends[first:after].argmax())
                logit = float(starts[first] + ends[last])
                if logit <= best_logit:
                    continue
                score = float(starts.softmax(0)[first] * ends.softmax(0)[last])
                start, end = whole_words(
                    item[1], offsets[context[first]][0], offsets[context[last]][1]
                )
                best_logit = logit
                best = [{"label": "answer", "score": score, "start": start, "end": end}]
        return best

    def _context_logits(self, windows: Any, index: int) -> tuple[list[int], Any, Any]:
        """The places of a window's context, and the start and end logits of those and of [CLS]."""
        names = [name for name in self.tokenizer.model_input_names if name in windows]
        with torch.no_grad():
            outputs = self.model(**{name: torch.tensor([windows[name][index]]) for name in names})
        sequences = windows.sequence_ids(index)
        context = [token for token, sequence in enumerate(sequences) if sequence == 1]
        no_answer = [token for token in (0, -1) if sequences[token] is None][:1]
        starts, ends = (
            outputs[name][0, [*context, *no_answer]].double() for name in self.output_names
        )
        return context, starts, ends


class _TokenizerAlone(_WithModel):
    """For a graph that gives a text's vector or a pair's score, with no library to read it."""

    call = "its tokenizer"

    def tokens(self, item: Any, **options: Any) -> Mapping[str, Any]:
        first, *rest = [item] if isinstance(item, str) else item
        first = options.get("prompt", "") + first
        return dict(self.tokenizer(first, *rest, truncation=True, return_tensors="pt"))

    def decoded(self, item: Any, **options: Any) -> Any:
        output = self.model(**self.tokens(item, **options))["logits"][0]
        if not isinstance(self.settings, RankSettings):
            return output.numpy()
        score = output[-1] - output[0] if len(output) > 1 else output[0]
        return float(score.sigmoid() if self.settings.sigmoid else score)


def open_library(subject: Subject, settings: ItemSettings) -> Library:
    if subject.task == "tokens":
        is_question = len(settings.outputs) == len(_QuestionAnswerer.output_names)
        return (_QuestionAnswerer if is_question else _EntityFinder)(subject, settings)
    if subject.task in ("classify", "tag", "regress"):
        return _Classifier(subject, settings)
    return _TokenizerAlone(subject, settings)
