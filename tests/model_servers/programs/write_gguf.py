"""Writes SmolLM2-135M-Instruct (Hugging Face, Apache 2.0) to the file given, in llama.cpp's format."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=FILES))
config, tokenizer, chat = (json.loads((folder / name).read_bytes()) for name in FILES[:3])
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

out = gguf.GGUFWriter(sys.argv[1], "llama")
out.add_context_length(config["max_position_embeddings"])
out.add_embedding_length(config["hidden_size"])
out.add_feed_forward_length(config["intermediate_size"])
out.add_block_count(config["num_hidden_layers"])
out.add_head_count(heads["q_proj"])
out.add_head_count_kv(heads["k_proj"])
out.add_layer_norm_rms_eps(config["rms_norm_eps"])
out.add_rope_freq_base(config["rope_theta"])

vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
tokens = sorted(vocabulary, key=vocabulary.get)
special = {token["content"] for token in tokenizer["added_tokens"]}
out.add_tokenizer_model("gpt2")
out.add_tokenizer_pre("smollm")
out.add_token_list(tokens)
out.add_token_types(
    [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
)
out.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
out.add_bos_token_id(config["bos_token_id"])
out.add_eos_token_id(config["eos_token_id"])
out.add_add_bos_token(False)
out.add_chat_template(chat["chat_template"])

weights = (folder / FILES[3]).read_bytes()
start = 8 + int.from_bytes(weights[:8], "little")
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, about in json.loads(weights[8:start]).items():
    if name != "__metadata__":
        first, end = about["data_offsets"]
        # A bfloat16 is the upper half of a float32.
        bits = np.frombuffer(weights, "<u2", (end - first) // 2, start + first).astype("<u4") << 16
        values = bits.view("<f4").reshape(about["shape"])
        # llama.cpp rotates neighbouring rows of a head, where the checkpoint rotates its two halves.
        if count := heads.get(name.split(".")[-2]):
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        out.add_tensor(names.get_name(name, [".weight"]), values.astype("<f2") if values.ndim > 1 else values)
out.write_header_to_file()
out.write_kv_data_to_file()
out.write_tensors_to_file()
out.close()
