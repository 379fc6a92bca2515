"""The files beside a model that a loader reads, which are the only ones that a version copies."""

import re
from collections.abc import Collection
from pathlib import Path

ADAPTER_CONFIG = "adapter_config.json"
MODEL_CONFIG = "config.json"
# Beside the .distcp files of a sharded checkpoint, it says where each tensor lies.
DISTRIBUTED_INDEX = ".metadata"
# The modules of sentence-transformers, and the files in each.
MODULE_FOLDER = re.compile(r"\d+_(Pooling|Dense|Normalize|LayerNorm|Dropout|LogitScore)(_\d+)?")
MODULE_FILES = frozenset([MODEL_CONFIG, "model.safetensors"])
ASSET_FOLDER = re.compile(f"{MODULE_FOLDER.pattern}|additional_chat_templates")
HUB_WEIGHTS = re.compile(
    r"(pytorch_|adapter_)?model(-\d{5}-of-\d{5})?(\.\w+)?\.(safetensors|bin)(\.index\.json)?$"
)
# With trust_remote_code, transformers runs this in place of its own generate().
CUSTOM_GENERATE = "custom_generate/generate.py"
# Weights of a further head beside a Hugging Face model, which the export names in its notes.
HEAD_FILE = re.compile(
    r"(?i).*(head|linear|classifier|projection|dense)\w*\.(pkl|joblib|pt|pth|bin|safetensors)$"
)

_SETTINGS = """
    config.json generation_config.json video_preprocessor_config.json
    modules.json config_sentence_transformers.json sentence_bert_config.json
    sentence_roberta_config.json sentence_distilbert_config.json sentence_camembert_config.json
    sentence_albert_config.json sentence_xlm-roberta_config.json sentence_xlnet_config.json
"""
_TOKENIZER_FILES = """
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json normalizer.json
    vocab.txt vocab.json merges.txt bpe.codes dict.txt emoji.json entity_vocab.json byte_maps.json
    tokenizer.model spiece.model sentencepiece.model sentencepiece.bpe.model spm.model
    spm_char.model source.spm target.spm target_vocab.json vocab-src.json vocab-tgt.json
    prophetnet.tokenizer word_pronunciation.json word_shape.json tekken.json tiktoken.model
    qwen.tiktoken cl100k_base.tiktoken o200k_base.tiktoken chat_template.jinja chat_template.json
    additional_chat_templates/tool_use.jinja
"""
_PROCESSOR_FILES = frozenset(["preprocessor_config.json", "processor_config.json"])
ASSET_NAMES = frozenset([*_SETTINGS.split(), *_TOKENIZER_FILES.split(), *_PROCESSOR_FILES])
VOCABULARY = re.compile(r"(tokenizer\.json|vocab\..*|.*\.(model|spm|tiktoken))$")


def is_asset(name: str) -> bool:
    """`name` is a path from the model's folder."""
    folder, _, file = name.rpartition("/")
    return name in ASSET_NAMES or bool(MODULE_FOLDER.fullmatch(folder) and file in MODULE_FILES)


def hidden_by(nearer: Collection[str]) -> set[str]:
    """The assets of a base or an outer folder that must not be read beside these nearer ones.

    Releases of transformers save one setting in different files, so a stray file can override it.
    """
    hidden = set(nearer)
    if "tokenizer_config.json" in nearer and any(map(VOCABULARY.match, nearer)):
        hidden.update(_TOKENIZER_FILES.split())
    if hidden & _PROCESSOR_FILES:
        hidden |= _PROCESSOR_FILES
    for folder in filter(MODULE_FOLDER.fullmatch, (name.partition("/")[0] for name in nearer)):
        hidden.update(f"{folder}/{file}" for file in MODULE_FILES)
    return hidden


def asset_name(path: str | Path) -> Path:
    """An asset's path in a version. Those in a subfolder keep it."""
    folder, name = Path(path).parent.name, Path(path).name
    return Path(folder, name) if ASSET_FOLDER.fullmatch(folder) else Path(name)


def is_model_config(config: object) -> bool:
    """Whether a config.json is that of a Hugging Face or timm model, and not a trainer's."""
    keys = {"model_type", "architectures", "pretrained_cfg"}
    return isinstance(config, dict) and not keys.isdisjoint(config)


def booster_format(head: bytes) -> str | None:
    """From a file's first bytes: "lightgbm" or "xgboost", if that library saved a model there."""
    if re.match(rb"(\xef\xbb\xbf)?tree\r?\nversion=", head):
        return "lightgbm"
    is_json = re.match(rb'\s*\{\s*"learner"\s*:\s*\{\s*"attributes"', head)
    is_ubjson = head.startswith(b"{L\0\0\0\0\0\0\0\x07learner")
    return "xgboost" if is_json or is_ubjson else None


def is_torch_pickle(head: bytes) -> bool:
    """Whether these first bytes hold the magic number of torch.save before zip archives."""
    return head[:1] == b"\x80" and b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19" in head[:32]
