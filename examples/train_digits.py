"""A training script for the inbox: copy it there, and onnxd publishes the model that it trains.

As a folder's train.py it may read the files beside it.
This one teaches a small network to read noisy, shifted digits, which it draws itself.
"""

from pathlib import Path

import torch
from torch import nn

# Five rows of three pixels for each digit.
GLYPHS = (
    "111101101101111 010110010010111 111001111100111 111001111001111 101101111001001 "
    "111100111001111 111100111101111 111001001001001 111101111101111 111101111001111"
)


def draw(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Replace this with your own data: 16×16 images and their labels."""
    glyphs = torch.tensor([[float(pixel) for pixel in glyph] for glyph in GLYPHS.split()])
    glyphs = glyphs.view(10, 5, 3).repeat_interleave(2, 1).repeat_interleave(2, 2)
    labels = torch.randint(10, (count,))
    images = torch.randn(count, 1, 16, 16) * 0.3
    for image, label in zip(images, labels, strict=True):
        top, left = int(torch.randint(7, ())), int(torch.randint(11, ()))
        image[0, top : top + 10, left : left + 6] += glyphs[label]
    return images, labels


def build_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 64, 5), nn.ReLU(), nn.MaxPool2d(4)),
        *(nn.Flatten(), nn.Linear(64, 10)),
    )


def example_inputs() -> dict[str, torch.Tensor]:
    return {"input": draw(2)[0]}  # Two rows: an axis of size one would be taken for fixed.


def train(model: nn.Module, steps: int, rate: float = 3e-3) -> None:
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        images, labels = draw(64)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()


def train_and_export(output_dir: str, temp_models_dir: str) -> str:
    """Write an ONNX file under `output_dir` and return its path. The other folder is scratch."""
    torch.manual_seed(0)
    train(model := build_model(), 300)
    torch.save(model.state_dict(), Path(temp_models_dir, "last.pt"))

    images, labels = draw(500)
    print(f"accuracy: {(model.eval()(images).argmax(1) == labels).float().mean():.1%}")
    path = Path(output_dir, "digits.onnx")
    torch.onnx.export(
        model,
        tuple(example_inputs().values()),
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
    )
    return str(path)
