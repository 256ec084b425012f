"""Builds a model's config from the metadata of a GGUF file.

transformers would make one, but without the file's rotary scaling, soft caps or attention scale. Such a model
loads and is silently wrong, so the config is made here, for the architectures whose metadata we know in full.
"""

from transformers import AutoConfig, PreTrainedConfig

from app.sources.gguf_families import ARCHITECTURES
from app.sources.gguf_header import GgufHeader


def model_config(header: GgufHeader) -> PreTrainedConfig:
    if header.metadata.get("general.type") == "adapter":
        raise ValueError("it is an adapter: list it under `adapters`")
    if (count := header.metadata.get("split.count") or 1) != len(header.files):
        raise ValueError(f"it is one of {count} parts, whose names must end like `-00001-of-{count:05}.gguf`")
    if header.architecture not in ARCHITECTURES:
        raise ValueError(f"its architecture '{header.architecture}' is not one of {', '.join(ARCHITECTURES)}")
    if not header.tokenizer("tokens"):
        raise ValueError("it has no vocabulary")
    config: PreTrainedConfig = AutoConfig.for_model(
        vocab_size=len(header.tokenizer("tokens")),
        bos_token_id=header.tokenizer("bos_token_id"),
        eos_token_id=header.tokenizer("eos_token_id"),
        pad_token_id=None,
        tie_word_embeddings="output.weight" not in header.tensors,
        max_position_embeddings=header["context_length"],
        num_hidden_layers=header.num_layers,
        hidden_size=header["embedding_length"],
        num_attention_heads=header["attention.head_count"],
        **ARCHITECTURES[header.architecture](header),
    )
    if count := header["block_count"] - header.num_layers:
        config.num_nextn_predict_layers = count
    return config
