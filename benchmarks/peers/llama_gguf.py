"""A Llama's weights as Q8_0, with no vocabulary, which is enough for llama-bench: FOLDER FILE."""

import json
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file

folder, kind = Path(sys.argv[1]), gguf.GGMLQuantizationType.Q8_0
config = json.loads((folder / "config.json").read_bytes())
writer = gguf.GGUFWriter(sys.argv[2], "llama")
for name, key in {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "vocab_size": "vocab_size",
}.items():
    getattr(writer, f"add_{name}")(config[key])
writer.add_tokenizer_model("none")
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, tensor in load_file(folder / "model.safetensors").items():
    name, array = names.get_name(name, [".weight"]), tensor.float().numpy()
    if array.ndim == 2:
        writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
    else:
        writer.add_tensor(name, array)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
