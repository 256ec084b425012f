"""The Qwen family: Qwen2, Qwen2.5 and the dense Qwen3 models."""

from app.models.llama import LlamaModel
from app.models.native import LayerSpec


class _QwenModel(LlamaModel):
    """Llama with a sliding window in those layers that the config's `layer_types` marks."""

    def layer_spec(self, index: int) -> LayerSpec:
        window = self.config.sliding_window if self.config.layer_types[index] == "sliding_attention" else None
        return super().layer_spec(index)._replace(sliding_window=window)


class Qwen2Model(_QwenModel):
    """A Qwen2 or Qwen2.5 model, whose query, key and value projections always have biases."""

    def layer_spec(self, index: int) -> LayerSpec:
        return super().layer_spec(index)._replace(qkv_bias=True)


class Qwen3Model(_QwenModel):
    """A Qwen3 model, which applies an RMS norm to each query head and key head."""

    def layer_spec(self, index: int) -> LayerSpec:
        return super().layer_spec(index)._replace(qk_norm=True)
