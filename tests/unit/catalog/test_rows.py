"""Rows name code without importing it, so nothing else would notice a wrong name."""

import pkgutil

import pytest

from onnxd.catalog.metrics import METRICS
from onnxd.catalog.providers import PROVIDERS
from onnxd.catalog.recipes import RECIPES
from onnxd.catalog.tasks import TASKS
from onnxd.worker import tasks
from onnxd.worker.tasks.base import BaseTask

FUNCTIONS = [
    *(f"recipes.{row.rewrite}" for row in RECIPES.values() if row.rewrite),
    *(f"recipes.{row.quantizer}" for row in RECIPES.values() if row.loss == "quantized"),
    *(f"providers.{name}" for row in PROVIDERS.values() for name in (row.probe, row.build)),
    *(f"evaluate.metrics:{name}" for name, row in METRICS.items() if row.reads),
    *(
        f"evaluate.summaries:{n}"
        for row in METRICS.values()
        for n in (row.summary, row.forecast)
        if n
    ),
]


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS)))
def test_the_function_exists(name):
    assert callable(pkgutil.resolve_name(f"onnxd.worker.{name}"))


@pytest.mark.parametrize("row", TASKS.values(), ids=TASKS)
def test_a_task_has_its_class_and_a_metric_that_can_refuse(row):
    assert isinstance(tasks.load(row.name), BaseTask)
    assert [name for name in row.metrics if METRICS[name].bound and METRICS[name].verdict]
