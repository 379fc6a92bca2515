"""Tiny random language models and Whispers, saved as Hugging Face folders."""

import numpy as np

from torch_models import torch

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "mat", "far", "very", "user", "assistant"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }}\n{% endfor %}assistant"
SIZES = {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "initializer_range": 0.1,
}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 200}
PAIR = {"d_model": 32, "init_std": 0.3, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
FAMILIES = {
    "llama": ("LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True}),
    "windowed": ("MistralForCausalLM", LLAMA | {"sliding_window": 9}),
    # Its heads are too narrow for the fused attention, so its cache is copied.
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 1, "n_head": 4, "n_positions": 70}),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "d_model": 32,
            "d_ff": 64,
            "d_kv": 16,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 1,
        },
    ),
    "bart": ("BartForConditionalGeneration", PAIR | {"max_position_embeddings": 100}),
}
WHISPER = PAIR | {
    "vocab_size": 345,
    "max_source_positions": 50,
    "max_target_positions": 24,
    "begin_suppress_tokens": None,
}
# The tokens from 294 on are timestamps.
WHISPER_SETTINGS = {
    "lang_to_id": {"<|en|>": 290, "<|de|>": 291},
    "task_to_id": {"transcribe": 292, "translate": 289},
    "no_timestamps_token_id": 293,
    "forced_decoder_ids": [[1, None], [2, 292]],
    "max_length": 24,
    "return_timestamps": False,
}


def write(folder, head, settings, **generation):
    import tokenizers
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, head)
    model = kind(kind.config_class(**SIZES | settings)).eval()
    for name, value in generation.items():
        setattr(model.generation_config, name, value)
    model.generation_config._from_model_config = False
    model.save_pretrained(folder)
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train_from_iterator([" ".join(WORDS)], 300, 1, False, ["<end>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pairs, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def tone(seconds, hertz=300, rate=16_000):
    times = np.arange(int(seconds * rate)) / rate
    return (np.sin(2 * np.pi * hertz * times) * np.sin(np.pi * times / seconds) / 2).astype("f")
