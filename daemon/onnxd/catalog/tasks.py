"""Tasks. Each is the class `Task` in the module of its name under worker/tasks/."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from onnxd.messages import DECODER, ENCODER, MAIN

# How a call uses the graphs: as one run on a batch of rows, or as many steps that keep a cache.
Workload = Literal["batches", "steps"]


@dataclass(frozen=True)
class Task:
    name: str
    # The first that has a verdict leads its results.
    metrics: tuple[str, ...]
    # Those that it may have, with the one that is driven first.
    graphs: tuple[str, ...] = (MAIN,)
    # The method that is proven. The module of the task's name under runtime/ has it.
    method: str = ""
    # Toward min_samples, a sample that holds many answers counts as this many.
    sample_weight: int = 1
    # The class under worker/export/ that exports its graphs, if the forward pass is not enough.
    entry_point: str = ""
    # With an entry point: the function under worker/export/ that prepares inputs for `compare`.
    dataset_writer: str = ""
    # The search tries only the recipes that suit this workload.
    workload: Workload = "batches"
    # Multiplies the effort's time for the search.
    search_time_factor: float = 1
    # What makes a row a close call, which is then run again in float32: the lead of its top class,
    # the distance of a score from its threshold, or a score that may rank first.
    margin: Literal["classes", "tags", "contenders"] | None = None

    def samples_needed(self, min_samples: int) -> int:
        return math.ceil(min_samples / self.sample_weight)


def _served(name: str, metrics: str, method: str = "predict", **more: Any) -> Task:
    return Task(name, tuple(metrics.split()), method=method, **more)


def _decoded(name: str, *metrics: str) -> Task:
    return Task(
        name,
        metrics,
        (DECODER, ENCODER, MAIN),
        method=name,
        sample_weight=10,
        entry_point="generation.steps:Stepwise",
        dataset_writer="generation.dataset:prepare_dataset",
        workload="steps",
        search_time_factor=2,  # One call is 64 runs, and takes seconds.
    )


# A model has the first task that recognizes it, and the last recognizes any. The last one's metrics
# also judge whatever outputs another task does not read.
_ROWS = (
    _decoded("generate", "token_agreement", "kl"),
    _decoded("transcribe", "word_error", "kl"),
    Task("ctc", ("word_error",), method="transcribe", sample_weight=10),
    _served("rank", "top_agreement rank_correlation mrr", "rank", margin="contenders"),
    _served("tag", "tag_f1 class_recall f1", margin="tags"),
    _served("tokens", "span_f1", margin="classes"),
    _served("detect", "detection_f1"),
    _served("segment", "mask_iou"),
    _served("regress", "spread_error mae mae_rise"),
    _served("classify", "agreement class_recall", margin="classes"),
    _served("embed", "cosine neighbour_recall", "embed"),
    Task(
        "tensors",
        (
            *("spread_error", "agreement", "cosine", "class_recall", "tag_f1", "order_agreement"),
            *("neighbour_recall", "relative_error", "accuracy"),
        ),
    ),
)
TASKS = {row.name: row for row in _ROWS}
UNKNOWN = TASKS["tensors"]
