"""Tiny generated PyTorch and Hugging Face models."""

import importlib
import textwrap


class _Torch:
    """Imported on first use, since every process of a test run collects every file."""

    def __getattr__(self, name):
        return getattr(importlib.import_module("torch"), name)


torch = _Torch()

PERCEPTRON = "self.layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "plot", "very", "not"]


def definition(
    layers=PERCEPTRON,
    forward="return self.layers(x)",
    example="(torch.randn(2, 16),)",
    arguments="x",
):
    def indented(code):
        return textwrap.indent(textwrap.dedent(code).strip(), " " * 8)

    return (
        "import torch\nfrom torch import nn\n"
        "class Net(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{indented(layers)}\n"
        f"    def forward(self, {arguments}):\n{indented(forward)}\n"
        "def build_model():\n    return Net()\n"
        f"def example_inputs():\n    return {example}\n"
    )


def build(source, seed=1):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    torch.manual_seed(seed)
    return namespace["build_model"]().eval()


def drop(path, source, wrap=lambda state: state, **save):
    """Write weights and their definition, and return the model."""
    model = build(source)
    path.with_suffix(".py").write_text(source)
    torch.save(wrap(model.state_dict()), path, **save)
    return model


def bert(folder, head="BertForSequenceClassification", labels=None, **save):
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=64,
        initializer_range=0.2,
        id2label=labels or {0: "negative", 1: "neutral", 2: "positive"},
    )
    model = getattr(transformers, head)(config).eval()
    model.save_pretrained(folder, **save)
    transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)}).save_pretrained(folder)
    return model
