"""Reads and checks a checkpoint's config, and finds its files."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from app.errors import LoadError
from app.kernels.interface import DEFAULT_ATTENTION_SPEC, AttentionSpec
from app.models.rope import rope_settings
from app.models.vision_families import VISION_FAMILIES, vision_family
from app.quantization.gguf_index import reader_versions
from app.sources import fingerprint
from app.sources.model_config import (
    GGUF_INDEX,
    TOWER_FOLDER,
    check_generator_config,
    check_not_adapter,
    check_not_trainer_output,
)

_MULTIMODAL = (*VISION_FAMILIES, "lfm2_vl", "llava")


def read_config(folder: Path) -> PreTrainedConfig:
    """Read `config.json`. A checkpoint that cannot be a generator is a `LoadError`."""
    if not (folder / "config.json").is_file():
        check_not_trainer_output(folder)
        check_not_adapter(folder, "generator")
        raise LoadError(f"{folder} has no config.json.")
    check_generator_config(folder / "config.json")
    try:
        # Remote code would describe an architecture that we do not run, so it is never needed.
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {folder / 'config.json'}: {error}") from error
    return config


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return the config of a multimodal checkpoint's text model, if that runs alone on a prompt of text."""
    return config.get_text_config() if config.model_type in _MULTIMODAL else config


def tower_folder(folder: Path) -> Path:
    """Return where a checkpoint's vision tower is. A converted GGUF model has it in a folder of its own."""
    return folder / TOWER_FOLDER if (folder / TOWER_FOLDER).is_dir() else folder


def vision_config(folder: Path) -> Any:
    """Return the config of a checkpoint with its vision tower, or None if it has no tower that we run."""
    config = read_config(tower_folder(folder))
    return config if vision_family(config) else None


def attention_spec(config: PreTrainedConfig) -> AttentionSpec:
    """Return the model's head counts and head size, or a default if it lacks the usual config keys."""
    text = config.get_text_config()
    if text.is_heterogeneous:
        text = text.per_layer_config[0]
    num_heads = getattr(text, "num_attention_heads", None)
    if not isinstance(num_heads, int):
        return DEFAULT_ATTENTION_SPEC
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // num_heads
    return AttentionSpec(num_heads, getattr(text, "num_key_value_heads", None) or num_heads, head_dim)


def weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers would load, and the files that a converted GGUF model links to."""
    if (folder / GGUF_INDEX).is_file():
        return [folder / "model.safetensors", folder / GGUF_INDEX, *folder.glob("*.gguf")]
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [
                folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            ]
    raise LoadError(f"{folder} has no model.safetensors or pytorch_model.bin, nor an index of either.")


def max_model_len(config: PreTrainedConfig) -> int:
    """Return the longest sequence that a text model computes exactly.

    YaRN is often added to a config without raising its stated positions. Past LongRoPE's original length,
    and past the stated one with dynamic RoPE, the frequencies would change for the cached tokens too.
    """
    rope, positions = getattr(config, "rope_parameters", None) or {}, config.max_position_embeddings
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        positions = max(
            positions, (rope.get("original_max_position_embeddings") or positions) * rope["factor"]
        )
    long_ropes = [each for each in rope_settings(config) if each["rope_type"] == "longrope"]
    return int(min([positions, *(each["original_max_position_embeddings"] for each in long_ropes)]))


def checkpoint_fingerprint(folder: Path, *settings: object) -> str:
    """Return a hash of the config, the weights and any `settings` that change the model's output."""
    if (tower := tower_folder(folder)) != folder:
        settings = (*settings, checkpoint_fingerprint(tower))
    return fingerprint([folder / "config.json", *weight_files(folder)], *settings, *reader_versions(folder))
