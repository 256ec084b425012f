"""The multimodal models whose vision towers we run, and how they differ."""

from typing import Any, NamedTuple

_MAX_GEMMA4_TOKENS = 1120  # the most that its processor can be set to give an image


class VisionFamily(NamedTuple):
    """The names of a model's processors in transformers, and how its images become tokens."""

    processor: str | None  # None for Pixtral's, which cannot be imported without torchvision
    image_processor: str  # the one built on Pillow, which needs no torchvision
    tile_dim: int | None = None  # of `pixel_values`, if the tower encodes an image in separate tiles
    has_mrope: bool = False  # whether an image token's rotary position is its row and its column


_QWEN = VisionFamily("Qwen3VLProcessor", "Qwen2VLImageProcessorPil", has_mrope=True)
VISION_FAMILIES = {
    "gemma3": VisionFamily("Gemma3Processor", "Gemma3ImageProcessorPil", tile_dim=0),
    "gemma4": VisionFamily("Gemma4Processor", "Gemma4ImageProcessorPil"),
    "idefics3": VisionFamily("Idefics3Processor", "Idefics3ImageProcessorPil", tile_dim=1),
    "mistral3": VisionFamily(None, "PixtralImageProcessorPil"),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    # SmolVLM2's own processor differs only for videos, and needs a further package.
    "smolvlm": VisionFamily("Idefics3Processor", "SmolVLMImageProcessorPil", tile_dim=1),
}


def vision_family(config: Any) -> VisionFamily | None:
    return VISION_FAMILIES.get(config.model_type) if getattr(config, "vision_config", None) else None


def max_bidirectional_tokens(config: Any) -> int:
    """Return the most tokens of an image that all attend to each other, or 0 if attention is causal."""
    if config is None:
        return 0
    if config.model_type == "gemma3":
        return int(config.mm_tokens_per_image)
    if config.model_type == "gemma4" and config.text_config.use_bidirectional_attention == "vision":
        return _MAX_GEMMA4_TOKENS
    return 0
