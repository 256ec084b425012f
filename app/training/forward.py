"""Runs a model on training sequences, and scores the tokens that are learned."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from app.models.vision_families import VISION_FAMILIES
from app.training.sequences import TrainingSequence, shared_length

MICRO_BATCH_TOKENS = {"cpu": 512, "mps": 1024, "cuda": 2048}  # with padding; a longer sequence runs alone
_MIN_SAVED_TOKENS = 64  # a shared prefix must save more than its own forward pass costs
_ATTENTION = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class Score:
    """How well a model predicts some answers."""

    loss: float  # in nats a token
    exact_match: float  # the percentage of answers in which every token is the likeliest


class AnswerScorer:
    """Computes the loss of the answers in some sequences. No logits are computed for other tokens."""

    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config.get_text_config()
        self._has_only_attention = set(getattr(config, "layer_types", None) or ()) <= _ATTENTION

    def backward(self, sequences: Sequence[TrainingSequence]) -> Tensor:
        """Add the gradients of the mean loss of a batch's learned tokens, and return that loss."""
        num_tokens = sum(len(each.learned) for each in sequences)
        total = torch.zeros((), device=self._model.device)
        for batch in self._micro_batches(sequences):
            loss = cross_entropy(*self._forward(batch), reduction="sum") / num_tokens
            loss.backward()
            total += loss.detach()
        return total

    @torch.no_grad()
    def score(self, sequences: Sequence[TrainingSequence]) -> Score:
        self._model.eval()
        total, matches = 0.0, 0
        for batch in self._micro_batches(sequences):
            logits, targets = self._forward(batch)
            total += cross_entropy(logits, targets, reduction="sum").item()
            hits = (logits.argmax(1) == targets).split([len(each.learned) for each in batch])
            matches += sum(bool(each.all()) for each in hits)
        return Score(total / sum(len(each.learned) for each in sequences), 100 * matches / len(sequences))

    def _micro_batches(self, sequences: Sequence[TrainingSequence]) -> Iterator[list[TrainingSequence]]:
        """Group sequences of similar length. One with images runs alone."""
        yield from ([each] for each in sequences if each.tiles)
        texts = sorted((each for each in sequences if not each.tiles), key=lambda each: -len(each.token_ids))
        budget, shared = MICRO_BATCH_TOKENS[self._model.device.type], self._shared_prefix(texts)
        while texts:
            size = max(1, budget // (len(texts[0].token_ids) - shared))
            yield texts[:size]
            del texts[:size]

    def _forward(self, batch: list[TrainingSequence]) -> tuple[Tensor, Tensor]:
        """Return the logits of the learned tokens, and those tokens."""
        device, start = self._model.device, self._shared_prefix(batch)
        # Padding is on the right, where causal attention needs no mask for it.
        ids = pad_sequence([torch.tensor(each.token_ids) for each in batch], batch_first=True).to(device)
        places = [(row, position) for row, each in enumerate(batch) for position in each.learned]
        rows, positions = torch.tensor(places, device=device).T
        inputs: dict[str, Any] = self._image_inputs(batch[0], ids[:, :-1]) if batch[0].tiles else {}
        if start:
            inputs["cache"] = cache = DynamicCache(config=self._model.config)
            self._model(input_ids=ids[:1, :start], cache=cache, use_cache=True, logits_to_keep=1)
            cache.batch_repeat_interleave(len(batch))

        def select(_: object, arguments: tuple[Tensor]) -> Tensor:
            return arguments[0][None, rows, positions - 1 - start]

        with self._model.get_output_embeddings().register_forward_pre_hook(select):
            logits = self._model(input_ids=ids[:, start:-1], use_cache=bool(start), **inputs).logits
        return logits[0].float(), ids[rows, positions]

    def _shared_prefix(self, batch: list[TrainingSequence]) -> int:
        """Return how many first tokens to run only once for a batch, such as those of a system prompt."""
        if len(batch) < 2 or not self._has_only_attention or self._model.is_activation_checkpointing:
            return 0
        length = min(shared_length(*(each.token_ids for each in batch)), *(e.learned[0] - 1 for e in batch))
        return length if length * (len(batch) - 1) >= _MIN_SAVED_TOKENS else 0

    def _image_inputs(self, sequence: TrainingSequence, ids: Tensor) -> dict[str, Tensor]:
        """Join a sequence's tiles into the inputs that transformers' processor would have made."""
        config, tiles = self._model.config, [tile.load() for tile in sequence.tiles]
        if any("pixel_attention_mask" in tile for tile in tiles):  # it is left out where it hides nothing
            for index, tile in enumerate(tiles):
                whole = torch.ones_like(tile["pixel_values"][:, :, 0], dtype=torch.long)
                tiles[index] = {"pixel_attention_mask": whole} | tile
        dim = VISION_FAMILIES[config.model_type].tile_dim or 0
        inputs = {name: _join([tile[name] for tile in tiles], dim) for name in tiles[0]}
        is_image = (ids == config.image_token_id).long()
        inputs["token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"] = is_image
        return {
            name: each.to(ids.device, self._model.dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }


def _join(tensors: list[Tensor], dim: int) -> Tensor:
    """Concatenate tensors. Pictures of several sizes are first padded to the largest."""
    if tensors[0].ndim > 3:
        height, width = (max(each.shape[axis] for each in tensors) for axis in (-2, -1))
        tensors = [pad(each, (0, width - each.shape[-1], 0, height - each.shape[-2])) for each in tensors]
    return torch.cat(tensors, dim)
