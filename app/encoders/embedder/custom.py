"""An embedder's model when it is the user's own module, called as `module(ids, mask)`."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from app.config import EmbedderConfig
from app.devices import dtype_name
from app.encoders.custom import build_module
from app.encoders.models.checkpoints import describe, refuse_empty_tokenizer
from app.encoders.models.prompts import NO_PROMPTS, Readout
from app.encoders.models.sentence_encoder import PROBES, aligned
from app.encoders.models.tokens import InputTokenizer
from app.encoders.passes import Rows, Vectors, pad
from app.errors import LoadError, ModelFault
from app.sources import fingerprint

DEFAULT_MAX_LENGTH = 512  # a tokenizer's own limit may be far above this module's, or absent


class CustomEmbedding:
    prompts = NO_PROMPTS

    def __init__(
        self, config: EmbedderConfig, folder: Path, device: torch.device, dtype: torch.dtype
    ) -> None:
        source = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
        refuse_empty_tokenizer(source)
        module, content = build_module(config)
        self._module = module.to(device, dtype)
        self._factory = config.factory
        self._device = device
        self._pad_id: int = source.pad_token_id or 0
        self.max_length: int = config.max_length or min(source.model_max_length, DEFAULT_MAX_LENGTH)
        self.tokenizer = InputTokenizer(source, self.max_length)
        self.fingerprint = fingerprint(
            [], content, source.backend_tokenizer.to_str(), self._pad_id, dtype_name(dtype), self.max_length
        )

        probes = [tokens.ids for tokens in self.tokenizer.encode(PROBES, truncate=True)]
        alone = np.concatenate([self._probe([row], "a short text") for row in probes])
        last_id = len(source) - 1
        self._probe([[last_id]], f"the tokenizer's last id, {last_id} (is `source` its tokenizer?)")
        self._probe([probes[0][-1:] * self.max_length], f"{self.max_length} tokens (lower `max_length`)")
        batches = aligned(self._probe(probes, "a padded batch"), alone, dtype)
        self.runtime = "padded" if batches else "unbatched"
        self.warnings: tuple[str, ...] = (
            () if batches else ("Texts run one by one, because padding changes the module's vectors.",)
        )

    def run(self, rows: Rows, readout: Readout) -> Vectors:
        if self.runtime == "padded":
            return self._run_padded(rows)
        return np.concatenate([self._run_padded([row]) for row in rows])

    def _probe(self, rows: Rows, what: str) -> Vectors:
        try:
            vectors = self._run_padded(rows)
        except ModelFault as fault:
            raise LoadError(f"Given {what}: {fault.message}") from fault
        if not np.isfinite(vectors).all():
            raise LoadError(f"Given {what}: The module of {self._factory} gave NaN or infinity.")
        return vectors

    @torch.inference_mode()
    def _run_padded(self, rows: Rows) -> Vectors:
        padded = pad(rows, max(map(len, rows)), self._pad_id)
        ids, mask = (torch.from_numpy(part).to(self._device) for part in padded)
        try:
            return _row_vectors(self._module(ids, mask), mask).cpu().numpy()
        except torch.OutOfMemoryError:
            raise  # a smaller pass may fit
        except Exception as error:
            raise ModelFault(f"The module of {self._factory} failed with {describe(error)}") from error


def _row_vectors(output: object, mask: torch.Tensor) -> torch.Tensor:
    """A vector for each row is taken as it is. One for each token is averaged over the real tokens."""
    if not isinstance(output, torch.Tensor):
        raise TypeError(f"it must return a tensor, not a {type(output).__name__}.")
    if output.ndim == 2 and len(output) == len(mask):
        return output.float()
    if output.ndim == 3 and output.shape[:2] == mask.shape:
        return output.float().masked_fill(mask[..., None] == 0, 0).sum(dim=1) / mask.sum(dim=1, keepdim=True)
    raise ValueError(
        f"for ids of shape {list(mask.shape)} it must return [rows, dim] or [rows, tokens, dim], "
        f"not {list(output.shape)}."
    )
