"""A generator's decoder used as an encoder, as in Qwen3-Embedding, EmbeddingGemma and Llama classifiers."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from app.encoders.native.backbone import Backbone, HeadLayer, named_modules, prepare_attention
from app.encoders.native.batch import EncoderBatch
from app.kernels.encoder import EncoderKernels
from app.kernels.interface import Activations
from app.models import rope
from app.models.interface import LoadOptions, Projection
from app.models.layers.loader import Inventory
from app.models.native import NativeDecoder
from app.models.registry import NATIVE_MODELS
from app.models.tensors import CheckpointTensors

MODEL_TYPES = ("gemma3_text", "llama", "mistral", "qwen2", "qwen3")


class Headless(NativeDecoder):
    """A mixin that leaves out a decoder's LM head, so that the checkpoint may have any head or none."""

    @property
    def loaded(self) -> Inventory:
        return self._inventory

    def hidden_states(self, batch: EncoderBatch) -> Activations:
        assert self._norm
        return batch.rms_norm(batch.run(self._sublayers, self.embed(batch.token_ids, batch)), self._norm)

    def _load_embeddings(self, tensors: CheckpointTensors, tied: bool) -> tuple[Projection, Projection, bool]:
        self._inventory.unused.update(("lm_head", "score"))
        name, rows, width = "model.embed_tokens", self.vocab_size, self.config.hidden_size
        stored = tensors.matrices.stored(
            name, width, tensors.take_matrix(f"{name}.weight", rows, width), False
        )
        embedding = Projection(name, self.kernels.load_weight([stored]), width, rows)
        return embedding, embedding, True


class DecoderBackbone(Backbone):
    """The layers of one of the generator's families. They attend both ways if the config says so."""

    prefix = "model."
    classifier, classifier_pooling = (HeadLayer("score", has_bias=False),), "lasttoken"
    language_head = (HeadLayer("lm_head", has_bias=False),)

    @classmethod
    def supports(cls, config: Any) -> bool:
        if config.model_type == "gemma3_text":
            is_gelu = config.hidden_activation == "gelu_pytorch_tanh"
            return is_gelu and rope.is_static(config) and not config.attn_logit_softcapping
        has_window = bool(getattr(config, "sliding_window", None))
        return NATIVE_MODELS[config.model_type].supports(config) and (_is_causal(config) or not has_window)

    def __init__(self, config: Any, folder: Path, kernels: EncoderKernels, options: LoadOptions) -> None:
        super().__init__(config, folder, kernels, options)
        family = NATIVE_MODELS[config.model_type]
        self._decoder: Headless = type(family.__name__, (Headless, family), {})(
            config, folder, kernels, options
        )
        self.eps, self.max_positions = config.rms_norm_eps, self._decoder.max_model_len
        loaded, is_causal = self._decoder.loaded, _is_causal(config)
        for attention in loaded.attention:
            if (radius := attention.spec.sliding_window) and not is_causal:
                attention.spec = replace(attention.spec, sliding_window=radius + 1)
        prepare_attention(self, loaded, is_causal)
        self.modules = named_modules(self._decoder.modules.embedding, loaded)

    def hidden_states(self, batch: EncoderBatch) -> Activations:
        return self._decoder.hidden_states(batch)


def _is_causal(config: Any) -> bool:
    if config.model_type == "gemma3_text" and config.use_bidirectional_attention:
        return False
    return bool(getattr(config, "is_causal", True))
