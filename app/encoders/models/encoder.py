"""What the embedder, the reranker and the classifier need of a torch model."""

from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from app.encoders.models.checkpoints import LoadedModule, position_limit, refuse_wrong_tokenizer
from app.encoders.passes import Ids, Rows, Vectors, pad
from app.errors import LoadError


class Encoder(LoadedModule):
    """A subclass's `forward` takes right-padded ids and their mask, and gives a vector for each row."""

    prompt = ""  # goes before every text
    warnings: tuple[str, ...] = ()

    def __init__(self, transformer: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        refuse_wrong_tokenizer(tokenizer, transformer)
        self.transformer = transformer
        self.tokenizer = tokenizer
        self.pad_id: int = tokenizer.pad_token_id or 0
        self.max_length: int = min(filter(None, [tokenizer.model_max_length, position_limit(transformer)]))

    def length_limit(self, configured: int | None) -> int:
        """A model often has positions beyond the length it was trained for, and the config may use them."""
        max_length = configured or self.max_length
        positions = position_limit(self.transformer)
        if positions is not None and max_length > positions:
            raise LoadError(f"`max_length: {max_length}` is more than the model's {positions} positions.")
        return max_length

    @torch.inference_mode()
    def run(self, ids: Ids, mask: Ids, **options: Any) -> Vectors:
        vectors: torch.Tensor = self(self.tensor(ids), self.tensor(mask), **options)
        return vectors.float().cpu().numpy()

    def run_padded(self, rows: Rows, **options: Any) -> Vectors:
        return self.run(*pad(rows, max(map(len, rows)), self.pad_id), **options)

    def tensor(self, ids: Ids) -> torch.Tensor:
        return torch.from_numpy(ids).to(self.transformer.device)
