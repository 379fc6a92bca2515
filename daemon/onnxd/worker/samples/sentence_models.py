"""Load a drop with sentence-transformers, and read how that library prepares its texts."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from onnxd.runtime.settings import TextInput, TextTemplate
from onnxd.worker.samples import preprocessors
from onnxd.worker.samples.context import ASSETS, model_config, read_json

CROSS_ENCODER, EMBEDDER = "CrossEncoder", "SentenceTransformer"
# Where old releases saved the first module. The drop's assets have its files at the top.
_ENCODER_FOLDER = re.compile(r"0_\w+")
# Arguments of `apply_chat_template` that are for the tokenizer, or for sentence-transformers.
_NOT_FOR_TEMPLATE = ("max_length", "truncation", "padding", "return_tensors", "restore_suffix")


def saved_as() -> str | None:
    """The class of sentence-transformers that saved the drop, if one did."""
    if not read_json("modules.json"):
        return None
    return str(model_config("config_sentence_transformers.json").get("model_type", EMBEDDER))


@contextlib.contextmanager
def linked_folder(weights: Path | None = None) -> Iterator[str]:
    """One folder with the files of `weights` and the drop's assets, which may lie higher up."""
    files = {file.name: file for file in ASSETS.iterdir()}
    if weights:
        files = {file.name: file for file in weights.iterdir()} | files
    with tempfile.TemporaryDirectory() as folder:
        for name, file in files.items():
            Path(folder, name).symlink_to(file.absolute())
        for module in read_json("modules.json") or ():
            if _ENCODER_FOLDER.fullmatch(module["path"]) and module["path"] not in files:
                Path(folder, module["path"]).symlink_to(folder)
        yield folder


def load(class_name: str, weights: Path | None = None, trusts_code: bool = False) -> Any:
    import sentence_transformers

    # All weights are loaded as float32, so none needs keeping so.
    arguments: dict[str, Any] = {"keep_in_fp32_modules": []} if class_name == CROSS_ENCODER else {}
    with linked_folder(weights) as folder:
        model = getattr(sentence_transformers, class_name)(
            folder,
            device="cpu",
            local_files_only=True,
            trust_remote_code=trusts_code or preprocessors.has_code(),
            model_kwargs={"dtype": "float32"},
            **arguments,
        )
    if model.tokenizer.pad_token is None:  # The library demands one, even to pad nothing.
        model.tokenizer.pad_token = model.tokenizer.eos_token or model.tokenizer.unk_token
    return model


def load_around(class_name: str, network: Any) -> Any:
    """The same, with this torch module in place of the transformer, whose weights are not read."""
    from sentence_transformers.base.modules import Transformer

    # The library has no argument by which to pass it a loaded model.
    with (
        mock.patch.object(Transformer, "_load_config", return_value=(network.config, False)),
        mock.patch.object(Transformer, "_load_model", return_value=network),
    ):
        return load(class_name)


def load_config() -> Any:
    """The drop's config.json as transformers reads it, without running any code of the drop's."""
    import transformers

    if model_config().get("model_type") in transformers.CONFIG_MAPPING:
        return transformers.AutoConfig.from_pretrained(ASSETS, trust_remote_code=False)
    return transformers.PretrainedConfig.from_dict(model_config())


def load_without_weights(class_name: str) -> Any:
    import torch

    network: Any = torch.nn.Identity()
    network.config = load_config()
    return load_around(class_name, network)


def _text_arguments(model: Any) -> dict[str, Any]:
    """What the model's `processing_kwargs` pass to the tokenizer."""
    saved = model[0].processing_kwargs
    return {**saved.get("common", {}), **saved.get("text", {}), **saved.get("chat_template", {})}


def token_limit(model: Any) -> int:
    return int(_text_arguments(model).get("max_length") or model.max_seq_length)


def with_settings(steps: TextInput, model: Any) -> TextInput:
    """The steps, with the model's prompts, chat template and arguments for its tokenizer."""
    steps = replace(
        steps,
        ignores_empty_pair=False,
        prompts=dict(model.prompts),
        default_prompt=model.default_prompt_name,
        pools_prompt=all(getattr(module, "include_prompt", True) for module in model),
        adds_special_tokens=bool(_text_arguments(model).get("add_special_tokens", True)),
    )
    if "message" not in model[0].modality_config:
        return steps
    # A chat template writes the special tokens itself. The library then pools any prompt too.
    return replace(steps, template=_template(model), adds_special_tokens=False, pools_prompt=True)


def _template(model: Any) -> TextTemplate:
    encoder = model[0]
    saved = encoder.processing_kwargs.get("chat_template", {})
    switches = {name: value for name, value in saved.items() if name not in _NOT_FOR_TEMPLATE}
    marks = {name: str(token) for name, token in model.tokenizer.special_tokens_map.items()}
    # A processor for several kinds of input has a template of its own.
    source = encoder.processor.chat_template
    if encoder.processor is model.tokenizer:
        source = model.tokenizer.get_chat_template(
            switches.get("chat_template"), switches.get("tools")
        )
    return TextTemplate(
        source=source["default"] if isinstance(source, dict) else source,
        variables=marks | switches,
        has_parts=encoder.input_formatter.message_format != "flat",
        keeps_end=bool(saved.get("restore_suffix", True)),
    )
