"""The base class of the pretrained encoders."""

import json
from collections.abc import Callable
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TokenizersBackend

from app.encoders.micro_batches import FloatArray, IntArray, pad
from app.encoders.models.checkpoint import check_vocabulary
from app.errors import LoadError

Inputs = dict[str, torch.Tensor]  # a transformers model's, each [rows, tokens]


class Encoder(torch.nn.Module):
    """A transformers model with its tokenizer.

    A subclass's `forward` takes right-padded ids and their attention mask, and returns a vector a sequence.
    """

    prompt = ""  # is prepended to every text
    warnings: tuple[str, ...] = ()
    is_unbatched = False  # whether rows run one by one, because padding would change their outputs

    def __init__(self, transformer: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        check_vocabulary(tokenizer)
        if tokenizer.pad_token is None:  # sentence-transformers needs one even for a single text
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        config = transformer.config.get_text_config()
        if len(tokenizer) > config.vocab_size:
            tokenizer = _without_added_tokens_from(tokenizer, config.vocab_size)
        if len(tokenizer) > config.vocab_size:
            raise LoadError(
                f"The tokenizer in {transformer.name_or_path} has {len(tokenizer)} tokens, "
                f"and the model only {config.vocab_size}."
            )
        self.transformer = transformer
        self.tokenizer = tokenizer
        self.pad_id: int = tokenizer.pad_token_id or 0
        # The RoBERTa family counts positions from just above the padding id.
        padding_idx = getattr(getattr(transformer.base_model, "embeddings", None), "padding_idx", None)
        self.position_offset: int = 0 if padding_idx is None else padding_idx + 1
        positions: int = getattr(config, "max_position_embeddings", -1)  # none if relative
        self._max_positions = positions - self.position_offset if positions > 0 else None
        self.max_length: int = min(filter(None, [tokenizer.model_max_length, self._max_positions]))

    def resolve_max_length(self, configured: int | None) -> int:
        """Return the configured length, or else the model's own.

        A model often has positions beyond the length that it was trained for, and the config may use them.
        """
        max_length, positions = configured or self.max_length, self._max_positions
        if positions is not None and max_length > positions:
            raise LoadError(f"`max_length: {max_length}` is more than the model's {positions} positions.")
        return max_length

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


def _without_added_tokens_from(tokenizer: PreTrainedTokenizerBase, first_id: int) -> PreTrainedTokenizerBase:
    """Drop the added tokens that have no embedding, such as Gemma 3's image token. They become plain text."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < first_id]
    return TokenizersBackend(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        pad_token=tokenizer.pad_token if (tokenizer.pad_token_id or 0) < first_id else None,
        model_max_length=tokenizer.model_max_length,
    )
