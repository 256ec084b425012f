"""The frequencies of rotary position embeddings (RoPE)."""

from typing import Any, NamedTuple, Self

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# Dynamic RoPE changes with the sequence's length. So does LongRoPE, but `max_model_len` ends before that.
_STATIC_TYPES = ("default", "linear", "llama3", "longrope", "proportional", "yarn")


class Rope(NamedTuple):
    """A rotary embedding, which rotates the first `2 * len(inv_freq)` features of each head."""

    inv_freq: tuple[float, ...]
    scale: float
    # Multi-axis RoPE: how many frequencies turn with an image token's time, its row and its column.
    mrope_section: tuple[int, ...] = ()

    @classmethod
    def from_config(cls, config: PreTrainedConfig, head_dim: int, layer_type: str | None = None) -> Self:
        """Read the config's `rope_parameters`, or with a `layer_type` those that it has for such layers."""
        rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        if rope["rope_type"] == "default":
            dim = int(head_dim * rope.get("partial_rotary_factor", 1))
            inv_freq, scale = 1 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim), 1.0
        else:
            inv_freq, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
        return cls(tuple(inv_freq.tolist()), scale)

    def cos_sin(self, max_model_len: int) -> torch.Tensor:
        angles = torch.arange(max_model_len)[:, None] * torch.tensor(self.inv_freq, dtype=torch.float32)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.scale

    def with_axes(self, config: PreTrainedConfig, default: list[int]) -> Self:
        return self._replace(mrope_section=tuple(config.rope_parameters.get("mrope_section", default)))

    def multi_axis_cos_sin(self, table: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Return each token's row, given the `cos_sin` table and `[3, num_tokens]` positions.

        The frequencies take turns among the axes. Time gets those that the other two have no use for.
        """
        indices = range(len(self.inv_freq))
        axes = [index % 3 if index // 3 < self.mrope_section[index % 3] else 0 for index in indices]
        return table.gather(0, positions[axes * 2].T.to(table.device))


def rope_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """Return the config's RoPE parameters: one set, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [each for each in (rope, *rope.values()) if isinstance(each, dict) and "rope_type" in each]


def is_static(config: PreTrainedConfig) -> bool:
    return all(rope["rope_type"] in _STATIC_TYPES for rope in rope_settings(config))
