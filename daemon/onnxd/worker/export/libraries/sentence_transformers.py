"""sentence-transformers' `SentenceTransformer.encode` and `CrossEncoder.predict`."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any

import torch

from onnxd.runtime.settings import ItemSettings
from onnxd.worker.errors import brief
from onnxd.worker.export.libraries.base import Library, Subject
from onnxd.worker.export.libraries.text_library import (
    SourceNetwork,
    TextLibrary,
    own_weights,
    runs_dropped_code,
)
from onnxd.worker.samples import sentence_models
from onnxd.worker.tasks import pooling


class _SentenceLibrary(TextLibrary):
    def __init__(self, model: Any, subject: Subject, settings: ItemSettings) -> None:
        super().__init__(model.tokenizer, settings, subject.context.inputs[0].name)
        self.model, self._ranks = model, subject.task == "rank"
        call = "CrossEncoder.predict" if self._ranks else "SentenceTransformer.encode"
        self.name = (
            f"sentence-transformers {importlib.metadata.version('sentence-transformers')}, {call}"
        )

    def tokens(self, item: Any, **options: Any) -> Mapping[str, Any]:
        prompt_name = options.get("prompt_name", self.model.default_prompt_name)
        prompt = options.get("prompt", self.model.prompts.get(prompt_name))
        return dict(self.model.preprocess([item], prompt=prompt))

    def decoded(self, item: Any, **options: Any) -> Any:
        options["show_progress_bar"] = False
        if not self._ranks:
            return self.model.encode([item], **options)[0]
        if self.model.num_labels == 1:
            return self.model.predict([item], **options)[0]
        # Of two classes, the second one's probability.
        options |= {"activation_fn": torch.nn.Identity(), "apply_softmax": True}
        return self.model.predict([item], **options)[0][-1]


class _AroundPooledGraph(_SentenceLibrary):
    """The graph gives each text's vector itself, so the library only prepares the texts."""

    network: SourceNetwork

    def decoded(self, item: Any, **options: Any) -> Any:
        return self.network(**self.tokens(item, **options))["last_hidden_state"][0].numpy()


def open_library(subject: Subject, settings: ItemSettings) -> Library:
    ranks = subject.task == "rank"
    class_name = sentence_models.CROSS_ENCODER if ranks else sentence_models.EMBEDDER
    try:
        if folder := own_weights(subject):
            model = sentence_models.load(class_name, folder, runs_dropped_code(subject))
            return _SentenceLibrary(model, subject, settings)
        return _around_source(class_name, subject, settings)
    except Exception as error:
        raise ValueError(f"{class_name} does not load it: {brief(error, 200)}") from error


def _around_source(class_name: str, subject: Subject, settings: ItemSettings) -> Library:
    source_outputs = subject.source.run(subject.example)
    (output,) = settings.outputs
    is_added = output in (pooling.EMBEDDING, pooling.SCORES) and output not in source_outputs
    if is_added:  # The library then does the pooling, from the source's vector for each token.
        outputs = {"last_hidden_state": next(iter(source_outputs))}
    else:
        outputs = {"logits" if subject.task == "rank" else "last_hidden_state": output}
    network = SourceNetwork(subject, settings, outputs)
    if "logits" in outputs:
        network.config.num_labels = source_outputs[output][:1].size
        network.config.architectures = ["AutoModelForSequenceClassification"]
    model = sentence_models.load_around(class_name, network)
    library: _SentenceLibrary
    if is_added or subject.task == "rank":
        library = _SentenceLibrary(model, subject, settings)
    else:
        library = _AroundPooledGraph(model, subject, settings)
        library.network = network
    library.around(network, subject)
    return library
