"""The base class of the pretrained encoders that transformers runs."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from app.encoders.micro_batches import FloatArray, IntArray, pad
from app.encoders.models.vocabulary import fit_vocabulary, resolve_max_length

Inputs = dict[str, torch.Tensor]  # a transformers model's, each [rows, tokens]


class Encoder(torch.nn.Module):
    """A transformers model with its tokenizer.

    A subclass's `forward` takes right-padded ids and their attention mask, and returns a vector a sequence.
    """

    prompt = ""  # is prepended to every text
    is_unbatched = False  # whether rows run one by one, because padding would change their outputs

    def __init__(self, transformer: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        if tokenizer.pad_token is None:  # sentence-transformers needs one even for a single text
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        config = transformer.config.get_text_config()
        self.transformer = transformer
        self.tokenizer = tokenizer = fit_vocabulary(tokenizer, config.vocab_size)
        self.pad_id: int = tokenizer.pad_token_id or 0
        # The RoBERTa family counts positions from just above the padding id.
        padding_idx = getattr(getattr(transformer.base_model, "embeddings", None), "padding_idx", None)
        offset: int = 0 if padding_idx is None else padding_idx + 1
        positions: int = getattr(config, "max_position_embeddings", -1)  # none if relative
        self._max_positions = positions - offset if positions > 0 else None
        self.max_length: int = min(filter(None, [tokenizer.model_max_length, self._max_positions]))

    def resolve_max_length(self, configured: int | None) -> int:
        return resolve_max_length(configured, self.max_length, self._max_positions)

    @torch.inference_mode()
    def run_padded(self, sequences: list[list[int]], **options: Any) -> FloatArray:
        outputs: torch.Tensor = self(*map(self.to_tensor, pad(sequences, self.pad_id)), **options)
        return outputs.float().cpu().numpy()

    def run_rows(self, run: Callable[[Inputs], torch.Tensor], inputs: Inputs) -> torch.Tensor:
        """Call `run` on a padded batch, or on each row without its padding if the model needs that."""
        if not self.is_unbatched:
            return run(inputs)
        rows = enumerate(inputs["attention_mask"].sum(dim=1).tolist())
        return torch.cat([run({name: x[i : i + 1, :end] for name, x in inputs.items()}) for i, end in rows])

    def to_tensor(self, array: IntArray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.transformer.device)
