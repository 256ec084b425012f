"""Loads a checkpoint as a transformers model, moves its heavy layers onto our kernels, and runs it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from app.errors import LoadError
from app.kernels.devices import upload
from app.kernels.interface import Activations, Kernels, Span
from app.models.checkpoint import max_model_len
from app.models.interface import Decoder, LoadOptions, ModelInput, NamedModules
from app.models.steering import Hooks
from app.models.tensors import CheckpointTensors
from app.models.transformers.attention import trace_attention
from app.models.transformers.layers import PAGED_ATTENTION, ForwardContext, UnsupportedModel, replace_layers
from app.models.transformers.parameters import TorchParameters
from app.models.transformers.steering import attach_hooks
from app.models.transformers.weights import load_weights

_LAYER_TYPES = {"full_attention", "sliding_attention"}


class TransformersModel(Decoder):
    """A decoder that runs transformers' own model code, with our linear layers, embedding and attention.

    The model sees a step as a batch of one sequence, in which each token has its own position id. Attention
    should be the only layer that mixes tokens, and ours keeps the sequences apart. Loading checks this.
    """

    def __init__(
        self, config: PreTrainedConfig, folder: Path, kernels: Kernels, options: LoadOptions
    ) -> None:
        self.kernels = kernels
        self._context = ForwardContext(kernels)
        self.states = []
        check_architecture(config)
        if options.mtp:
            raise LoadError(f"`speculation.mtp` needs a native model, and '{config.model_type}' has none.")
        try:
            self._load(config, CheckpointTensors(folder, options))
        except LoadError:
            raise
        except Exception as error:  # any architecture may arrive here, and each can fail in its own way
            is_known = isinstance(error, UnsupportedModel)
            reason = error if is_known else f"its code fails on our kernels with {error!r}"
            raise LoadError(f"Cannot serve the architecture '{config.model_type}': {reason}.") from error

    def add_hooks(self, hooks: Hooks, num_directions: int) -> None:
        self._model.set_attn_implementation("eager")  # finding the sites must need no KV cache
        attach_hooks(self._model, self._context, hooks)
        self._model.set_attn_implementation(PAGED_ATTENTION)

    def allocate_kv_cache(
        self, max_model_len: int, num_blocks: int, num_window_blocks: int = 0, num_states: int = 0
    ) -> None:
        self.kv_caches = [
            self.kernels.allocate_kv_cache(spec, (spec.sliding_window and num_window_blocks) or num_blocks)
            for spec in self.attention_specs
        ]

    @torch.inference_mode()
    def forward_on_device(self, inputs: ModelInput) -> Activations:
        token_ids, spans, logits_indices, _ = inputs
        context, positions = self._context, [span.start + i for span in spans for i in range(span.length)]
        with (
            context.set_batch(spans, logits_indices, self.kv_caches),
            self._parameters.with_adapters(context.batch),
        ):
            output = self._model(
                input_ids=self._upload(token_ids)[None],
                position_ids=self._upload(positions)[None],
                logits_to_keep=self._upload(logits_indices),
                use_cache=False,
                forward_context=context,
            )
        return self.kernels.from_torch(output.logits[0])

    def _load(self, config: PreTrainedConfig, tensors: CheckpointTensors) -> None:
        self._model = model = _build_model(config, self.kernels.activation_dtype)
        self.max_model_len = max_model_len(config.get_text_config())
        self.layer_indices = range(config.get_text_config().num_hidden_layers)
        embedding, lm_head, projections = replace_layers(
            model, load_weights(model, tensors), tensors.matrices, self._context
        )
        self.vocab_size = lm_head.out_features
        in_torch = sum(parameter.numel() for parameter in model.parameters())
        self.num_parameters = in_torch + sum(each.num_parameters for each in [lm_head, *projections])

        self.attention_specs = trace_attention(model, self._context, self.max_model_len)
        model.set_attn_implementation("eager")
        self._parameters = others = TorchParameters(model, self._context)
        tied = embedding.weight is lm_head.weight
        self.modules = NamedModules(embedding, lm_head, tied, projections, others.by_name, others.shared)
        self._check_against_eager_attention()

    def _check_against_eager_attention(self) -> None:
        """Check that a text gives the same logits alone as when it is chunked and batched with another."""
        text = np.random.default_rng(0).integers(self.vocab_size, size=12).tolist()
        with torch.inference_mode(), self._context.set_batch([Span(0, 12, [0])]):
            alone = self._model(self._upload(text)[None], use_cache=False).logits[0, 7:].float().cpu().numpy()

        self._model.set_attn_implementation(PAGED_ATTENTION)
        self.allocate_kv_cache(max_model_len=12, num_blocks=2)
        self.forward(ModelInput(text[:7], [Span(0, 7, [0])]))
        packed = self.forward(
            ModelInput(text[:3] + text[7:], [Span(0, 3, [1]), Span(7, 5, [0])], range(3, 8))
        )

        error = np.linalg.norm(packed - alone) / np.linalg.norm(alone)
        if not error < self.kernels.eps**0.5:  # half of the digits must agree
            raise UnsupportedModel(
                f"in a packed batch its logits are {error:.2%} off those of its own attention"
            )

    def _upload(self, values: Sequence[int]) -> torch.Tensor:
        return upload(values, torch.long, self.kernels.device)


def _build_model(config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """Return the model without weights. Constants, such as Gemma's embedding scale, are `dtype`."""
    with init_empty_weights():
        model: Any = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="eager", trust_remote_code=False
        )
    return model.eval().requires_grad_(False)


def check_architecture(config: PreTrainedConfig) -> None:
    """Raise a `LoadError` if a config alone shows that this backend cannot run its model."""
    other_layers = sorted(set(getattr(config.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES)
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if config.is_encoder_decoder:
        reason = "it is an encoder-decoder"
    elif model_class is None:
        reason = "it is not a causal language model"
    elif other_layers:
        reason = f"it has '{other_layers[0]}' layers, and no native model"
    elif not model_class.is_backend_compatible():
        reason = "transformers does not let its attention be replaced"
    else:
        return
    raise LoadError(f"Cannot serve the architecture '{config.model_type}': {reason}.")
