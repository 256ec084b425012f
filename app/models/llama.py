"""The Llama family: Llama, with models that share its `model_type` such as SmolLM2, and Mistral."""

from app.models.native import LayerSpec, NativeDecoder


class LlamaModel(NativeDecoder):
    """A Llama model: full attention in every layer, and biases only where the config asks for them."""

    def layer_spec(self, index: int) -> LayerSpec:
        bias = getattr(self.config, "attention_bias", False)
        return LayerSpec(qkv_bias=bias, o_proj_bias=bias, mlp_bias=getattr(self.config, "mlp_bias", False))


class MistralModel(LlamaModel):
    """A Mistral model: Llama with the config's sliding window, if it has one, in every layer."""

    def layer_spec(self, index: int) -> LayerSpec:
        return super().layer_spec(index)._replace(sliding_window=self.config.sliding_window)
