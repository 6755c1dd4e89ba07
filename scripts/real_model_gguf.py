"""Downloads SmolLM2-135M-Instruct and writes it as a GGUF file, for real_model_check.py.

pip install gguf huggingface_hub && python scripts/real_model_gguf.py /tmp/smollm2.gguf
"""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
import numpy
from gguf.utility import SafetensorsLocal
from huggingface_hub import hf_hub_download

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(name: str) -> Path:
    return Path(hf_hub_download(REPOSITORY, name))


def add_shape(writer: Any, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: Any, config: dict[str, Any]) -> None:
    tokenizer = json.loads(download("tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def add_weights(writer: Any, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    with SafetensorsLocal(download("model.safetensors")) as tensors:
        for name, tensor in tensors.items():
            bfloat16 = tensor.mmap_bytes().view(numpy.uint16).reshape(tensor.shape)
            weights = (bfloat16.astype(numpy.uint32) << 16).view(numpy.float32)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # Rotary embedding pairs a head's two halves there, and neighbouring rows in llama.cpp.
                halves = weights.reshape(-1, 2, head_size // 2, weights.shape[1])
                weights = halves.swapaxes(1, 2).reshape(weights.shape)
            kind = gguf.GGMLQuantizationType.Q8_0 if weights.ndim == 2 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weights, kind), raw_dtype=kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    writer = gguf.GGUFWriter(parser.parse_args().output, "llama")
    config = json.loads(download("config.json").read_bytes())
    add_shape(writer, config)
    add_tokenizer(writer, config)
    add_weights(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
