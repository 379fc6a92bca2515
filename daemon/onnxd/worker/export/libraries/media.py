"""What the libraries for images and for sound share: pipelines, and reading a model's outputs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.messages import ADAPTER_CONFIG
from onnxd.runtime.settings import ItemSettings, ScoreSettings
from onnxd.worker.export.libraries.base import Subject
from onnxd.worker.tasks.differences import scores_by_label
from onnxd.worker.values import Array, Values

# How many of the drop's samples are compared, beside the made-up items.
_MAX_SAMPLES = 3


def some_samples(subject: Subject) -> list[Path]:
    """A few sample files, evenly spaced, since samples are often sorted by class."""
    files = [item for item in subject.samples if isinstance(item, Path)]
    return files[:: max(len(files) // _MAX_SAMPLES, 1)][:_MAX_SAMPLES]


def transformers_model(subject: Subject) -> Any:
    """The source's module, if it was loaded from a Hugging Face folder."""
    source: Any = subject.source
    return source.flat.model if source.format == "huggingface" else None


def with_labels(subject: Subject, settings: ItemSettings) -> ItemSettings:
    """Fill in missing class labels from the loaded model.

    config.json omits the labels of a two-class model if they are transformers' defaults.
    """
    model = transformers_model(subject)
    if model is None or not isinstance(settings, ScoreSettings) or settings.labels:
        return settings
    return replace(
        settings, labels=tuple(name for _, name in sorted(model.config.id2label.items()))
    )


def has_head(subject: Subject, *words: str) -> bool:
    """Whether the source is a transformers model with one of these words in its class name."""
    return any(word in type(transformers_model(subject)).__name__ for word in words)


def open_pipeline(subject: Subject, task: str, **processors: Any) -> Any:
    """Make a transformers pipeline for the source, on the CPU.

    The model is reloaded from the dropped folder, unless export has merged an adapter into it.
    """
    import transformers

    model, folder = transformers_model(subject), subject.folder
    if folder and not (folder / ADAPTER_CONFIG).exists():
        model = type(model).from_pretrained(folder, dtype=model.dtype)
    make_pipeline: Any = transformers.pipeline
    return make_pipeline(task, model, device="cpu", **processors)


def transformers_name(part: str) -> str:
    import transformers

    return f"transformers {transformers.__version__}, {part}"


def pipeline_scores(pipeline: Any, subject: Subject, item: Any) -> dict[str, float]:
    """The pipeline's score for each label.

    The pipeline chooses softmax or sigmoid, unless the options or the samples have set the task.
    """
    options: dict[str, Any] = {"top_k": pipeline.model.config.num_labels}
    if subject.task == "tag":
        options["function_to_apply"] = "sigmoid"
    elif subject.request.task == "classify" and options["top_k"] > 1:
        options["function_to_apply"] = "softmax"
    return scores_by_label(pipeline(item, **options))


def label(settings: ScoreSettings, index: int) -> str:
    return settings.labels[index] if index < len(settings.labels) else str(index)


def run_source(subject: Subject, settings: ItemSettings, arrays: Values) -> Values:
    """The source's outputs for one item. Neither they nor `arrays` have a batch axis."""
    has_no_batch_axis = settings.image and settings.image.lone
    feeds = {}
    for port in subject.context.inputs:
        array = arrays[port.name].astype(port.type)
        feeds[port.name] = array if has_no_batch_axis else np.stack([array] * (settings.batch or 1))
    outputs = subject.run(feeds)
    return {
        name: outputs[name] if settings.unbatched else outputs[name][0] for name in settings.outputs
    }


def read_plainly(task: str, settings: ItemSettings, output: Array) -> Any:
    """The reference answer for a library that has no pipeline.

    For `classify` and `tag`, that is each label's score after softmax or sigmoid. For any other
    task it is the raw output.
    """
    import torch

    if task not in ("classify", "tag") or not isinstance(settings, ScoreSettings):
        return output
    scores = torch.tensor(output, dtype=torch.float64).flatten()
    if not settings.probabilities:
        scores = scores.softmax(0) if task == "classify" and len(scores) > 1 else scores.sigmoid()
    # A binary classifier with a single output gives the score of class 1.
    is_binary = task == "classify" and len(scores) == 1 and len(settings.labels) != 1
    numbered = enumerate(scores.tolist(), 1 if is_binary else 0)
    return scores_by_label(
        [{"label": label(settings, index), "score": score} for index, score in numbered]
    )
