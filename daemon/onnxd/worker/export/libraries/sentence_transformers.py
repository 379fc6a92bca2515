"""sentence-transformers' `SentenceTransformer.encode` and `CrossEncoder.predict`."""

import importlib.metadata
import importlib.util
from collections.abc import Mapping
from typing import Any

import torch

from onnxd.messages import is_model_config
from onnxd.runtime.settings import ItemSettings
from onnxd.worker.errors import brief
from onnxd.worker.export.libraries.base import Library, Subject
from onnxd.worker.export.libraries.text_library import SourceNetwork, TextLibrary, weights_folder
from onnxd.worker.samples import sentence_models
from onnxd.worker.samples.context import model_config
from onnxd.worker.tasks import modules, pooling


class _SentenceLibrary(TextLibrary):
    def __init__(self, model: Any, subject: Subject, settings: ItemSettings) -> None:
        super().__init__(model.tokenizer, subject, settings)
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

    def decoded(self, item: Any, **options: Any) -> Any:
        return self.model[0].model(**self.tokens(item, **options))["logits"][0].numpy()


def defines_answers(subject: Subject, settings: ItemSettings) -> bool:
    """Whether this library saved the model, or the method follows its defaults for a plain one."""
    config = model_config()
    if subject.task not in ("embed", "rank") or not is_model_config(config):
        return False
    if sentence_models.saved_as():
        return True
    if subject.task == "rank":
        return bool(config.get("architectures"))
    return settings.outputs == (pooling.EMBEDDING,)


def open_library(subject: Subject, settings: ItemSettings) -> Library:
    ranks = subject.task == "rank"
    class_name = sentence_models.CROSS_ENCODER if ranks else sentence_models.EMBEDDER
    if not importlib.util.find_spec("sentence_transformers"):
        raise ValueError('sentence-transformers is missing. Install onnxd\'s "huggingface" extra')
    try:
        if folder := weights_folder(subject):
            model = sentence_models.load(class_name, folder, subject.source.hints.has_own_class)
            return _SentenceLibrary(model, subject, settings)
        return _around_source(class_name, subject, settings)
    except Exception as error:
        raise ValueError(f"{class_name} does not load it: {brief(error, 200)}") from error


def _around_source(class_name: str, subject: Subject, settings: ItemSettings) -> Library:
    source_outputs = subject.source.run(subject.example)
    (output,), first = settings.outputs, next(iter(source_outputs))
    # A graph that pools by itself is still held to the drop's modules, if it has them.
    has_pooling = output not in source_outputs or modules.describes_pooling()
    library_pools = has_pooling and source_outputs[first].ndim == 3 and not pooling.unsupported()
    if library_pools:
        network = SourceNetwork(subject, settings, {"last_hidden_state": first})
    else:
        network = SourceNetwork(subject, settings, {"logits": output})
        network.config.num_labels = source_outputs[output][:1].size
        # Without such a class, CrossEncoder takes any model to have one score.
        network.config.architectures = ["AutoModelForSequenceClassification"]
    model = sentence_models.load_around(class_name, network)
    only_prepares = subject.task == "embed" and not library_pools
    library = (_AroundPooledGraph if only_prepares else _SentenceLibrary)(model, subject, settings)
    library.around(network, subject)
    return library
