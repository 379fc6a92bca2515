"""Runs that saved their own settings or helpers, below a definition that reads others."""

import json

import pytest

from sites import assert_close, normal
from torch_models import torch

DEFINITION = """
import json
from pathlib import Path

import torch

from parts.layers import Scale

settings = json.loads((Path(__file__).resolve().parent / "settings.json").read_text())


def build_model():
    activation = getattr(torch.nn, settings["activation"])()
    head = torch.nn.Linear(4, settings["classes"])
    return torch.nn.Sequential(activation, Scale(), torch.nn.Dropout(settings["dropout"]), head)


def example_inputs():
    return (torch.zeros(settings["batch"], 4),)
"""
LAYERS = """
import torch


class Scale(torch.nn.Module):
    def forward(self, x):
        return x * {}
"""
RUN = "lightning_logs/version_1"
SETTINGS = {"activation": "ReLU", "classes": 3, "dropout": 0.1, "batch": 2}
# By name: the file that the run has of its own, and its text.
REFUSED = {
    "activation": ("settings.json", json.dumps(SETTINGS | {"activation": "Tanh"})),
    "helper": ("layers.py", LAYERS.format(3)),
    "classes": ("settings.json", json.dumps(SETTINGS | {"classes": 5})),
}
PUBLISHED = {
    "training": ("settings.json", json.dumps(SETTINGS | {"dropout": 0.5, "batch": 8})),
    "unrelated": ("settings.json", json.dumps({"seed": 1})),
}


@pytest.fixture(scope="module")
def done(shared_site):
    site, site.heads = shared_site, {}
    for name, (file, text) in (REFUSED | PUBLISHED).items():
        files = {
            "model.py": DEFINITION,
            "settings.json": json.dumps(SETTINGS),
            "parts/layers.py": LAYERS.format(2),
            f"{RUN}/{file}": text,
        }
        for path, contents in files.items():
            (site.inbox / name / path).parent.mkdir(parents=True, exist_ok=True)
            (site.inbox / name / path).write_text(contents)
        site.heads[name] = head = torch.nn.Linear(4, 5 if name == "classes" else 3)
        torch.save(head.state_dict(prefix="3."), site.inbox / name / RUN / "best.pt")
    site.run_once()
    return site


@pytest.mark.parametrize("name", REFUSED)
def test_a_run_whose_files_make_another_model_is_refused(done, name):
    assert f"the run's own {name}/{RUN}/{REFUSED[name][0]}" in done.failure(name)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_run_whose_files_change_no_answer_is_published(done, name):
    x = normal(5, 4)
    expected = done.heads[name](torch.from_numpy(x).relu() * 2).detach()
    assert_close(done.answer(name, input=x)["output"], expected)
