"""Trains a steering direction: the difference between a model's mean activations on two sets of prompts."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from app.config import GeneratorConfig
from app.engine.model_runner import checkpoint_kernels
from app.engine.steering import direction_shape
from app.errors import InvalidRequest, LoadError
from app.kernels.devices import pick_device
from app.kernels.interface import NO_STATE, Activations, BatchMetadata, Span
from app.messages import ChatPrompt, TextPrompt
from app.models.interface import LoadOptions, ModelInput
from app.models.registry import load_decoder
from app.sources.steering_files import Direction, Site, Vectors
from app.text.loading import TokenizerLoader


class ActivationRecorder:
    """A model that gives each layer's activation at one site, for the last token of a prompt."""

    def __init__(self, config: GeneratorConfig, folder: Path, site: Site) -> None:
        threads = config.threads or torch.get_num_threads()
        if pick_device(config).type == "cpu":  # a direction is a small difference, which rounding would blur
            config = config.model_copy(update={"arithmetic": "exact"})
        kernels = checkpoint_kernels(config, folder, threads)
        self._decoder = decoder = load_decoder(folder, kernels, LoadOptions.from_config(config))
        self._tokenizer = TokenizerLoader(folder, decoder.vocab_size).base
        self._latest = np.zeros(direction_shape(folder), np.float32)
        hooks = {(layer, site): partial(self._record, layer) for layer in decoder.layer_indices}
        decoder.add_hooks(hooks, num_directions=0)

    def encode(self, text: str, as_chat: bool) -> list[int]:
        """Return the token ids of a text, or of a chat in which the user has said it."""
        prompt = ChatPrompt([{"role": "user", "content": text}]) if as_chat else TextPrompt(text)
        limit = self._decoder.max_model_len
        try:
            tokens = self._tokenizer.encode(prompt, limit)
        except InvalidRequest as error:
            hint = " With --raw, no chat template is applied." if as_chat else ""
            raise LoadError(f"Cannot encode the prompt {text[:60]!r}. {error.message}{hint}") from None
        if len(tokens) > limit:
            raise LoadError(
                f"The prompt {text[:60]!r} has {len(tokens)} tokens, and the model takes {limit}."
            )
        return tokens

    def mean(self, prompts: Sequence[list[int]], on_prompt: Callable[[], object]) -> Vectors:
        """Return the mean activations of some prompts."""
        longest, total = max(map(len, prompts)), np.zeros_like(self._latest)
        blocks = range(-(-longest // self._decoder.kernels.block_size))
        self._decoder.allocate_kv_cache(longest, len(blocks), num_states=1)
        for tokens in prompts:
            state_slots = [NO_STATE, *[0] * len(tokens)] if self._decoder.state_bytes else []
            # Hooks run only in a steered batch.
            span = Span(0, len(tokens), blocks, state_slots=state_slots, steering=[0.0])
            self._decoder.forward_on_device(ModelInput(tokens, [span], []))
            total += self._latest
            on_prompt()
        return total / np.float32(len(prompts))

    def _record(self, layer: int, y: Activations, metadata: BatchMetadata) -> None:
        self._latest[layer] = self._decoder.kernels.to_numpy(y[-1:])[0]


def fit_direction(positive: Vectors, negative: Vectors, site: Site, layers: range) -> Direction:
    """Return the direction from one mean to the other, with zeros outside `layers`.

    In the residual stream the layers' vectors add up, so each is that layer's share of its difference. At
    another site, each has length 1 and is orthogonal to the negative mean, as in ds4. Projecting it out then
    leaves what both sets have in common.
    """
    vectors = np.zeros_like(positive)
    vectors[layers] = (positive - negative)[layers]
    if site == "residual":
        vectors /= len(layers)
    else:
        common = _normalize(negative)
        vectors = _normalize(vectors - common * (vectors * common).sum(axis=1, keepdims=True))
    if not np.isfinite(vectors).all():
        raise LoadError("The model's activations are not finite. Its weights are damaged or overflow.")
    if not vectors.any():
        raise LoadError("The model's activations are the same for both files, so there is no direction.")
    return Direction(vectors, (site,))


def _normalize(vectors: Vectors) -> Vectors:
    normalized: Vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-30)
    return normalized
