"""`_to_gguf.py MODEL FILE`: a SmolLM2 from Hugging Face, in the format that llama.cpp reads.

llama.cpp's own converter needs PyTorch, and is not in its conda-forge package.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy
from huggingface_hub import hf_hub_download
from safetensors import deserialize

model, target = sys.argv[1:]
files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
*settings, weights = (Path(hf_hub_download(model, name)) for name in files)
config, tokenizer, _ = (json.loads(path.read_text()) for path in settings)
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

writer = gguf.GGUFWriter(target, "llama")
writer.add_block_count(config["num_hidden_layers"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(heads["q_proj"])
writer.add_head_count_kv(heads["k_proj"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])

vocabulary = tokenizer["model"]["vocab"]
tokens = sorted(vocabulary, key=vocabulary.get)
special = {token["content"] for token in tokenizer["added_tokens"]}
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokens)
writer.add_token_types([gguf.TokenType["CONTROL" if t in special else "NORMAL"] for t in tokens])
gguf.SpecialVocab(weights.parent, load_merges=True).add_to_gguf(writer)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, stored in deserialize(weights.read_bytes()):
    assert stored["dtype"] == "BF16"  # The upper half of a float32.
    bits = numpy.frombuffer(stored["data"], numpy.uint16).astype(numpy.uint32) << 16
    tensor = bits.view(numpy.float32).reshape(stored["shape"])
    if count := heads.get(name.split(".")[-2]):  # The two lay out rotary pairs differently.
        tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
    kind = numpy.float16 if tensor.ndim == 2 else numpy.float32
    writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.astype(kind))

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
