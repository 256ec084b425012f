"""The two embedding models that run in torch: a pretrained checkpoint, and the user's own module."""

from pathlib import Path

import numpy as np
import torch

from app.config import EmbedderConfig
from app.encoders.micro_batches import FloatArray, pad
from app.encoders.models.checkpoint import copy_mapped_weights
from app.encoders.models.custom_module import build_module
from app.encoders.models.files import describe_error, model_files
from app.encoders.models.prompts import NO_PROMPTS, PoolingParams
from app.encoders.models.quantized import quantize_linear_layers
from app.encoders.models.sentence_encoder import TEST_TEXTS, SentenceEncoder, same_direction
from app.encoders.models.tokenizer import EncoderTokenizer, copy_backend
from app.encoders.models.vocabulary import load_tokenizer
from app.errors import LoadError, ModelFault
from app.quantization.formats import dtype_name
from app.sources import fingerprint

DEFAULT_MAX_LENGTH = 512  # a tokenizer's own limit may be far above a custom module's, or absent


class PretrainedEmbeddingModel:
    """A sentence-transformers or transformers checkpoint, as that library runs it."""

    warnings: tuple[str, ...] = ()

    def __init__(
        self, config: EmbedderConfig, folder: Path, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.encoder = encoder = SentenceEncoder.load(folder, device, dtype, config.trust_remote_code)
        copy_mapped_weights(encoder)
        self.tokenizer = encoder.input_tokenizer
        self.prompts = encoder.prompts
        self.pooling = encoder.pooling_name
        self.max_length = encoder.resolve_max_length(config.max_length)
        self.runtime = "unbatched" if encoder.is_unbatched else "padded"
        quantize_linear_layers(encoder.transformer, config, device)
        self.fingerprint = fingerprint(
            model_files(folder), dtype_name(dtype), self.max_length, config.quantization
        )

    def run(self, sequences: list[list[int]], pooling: PoolingParams) -> FloatArray:
        return self.encoder.run_padded(sequences, pooling=pooling)


class CustomEmbeddingModel:
    """The user's own torch module, which is called as `module(ids, mask)`.

    It gets padded batches, unless a test at load shows that padding changes its vectors.
    """

    prompts = NO_PROMPTS
    pooling = "mean"

    def __init__(
        self, config: EmbedderConfig, folder: Path, device: torch.device, dtype: torch.dtype
    ) -> None:
        tokenizer = load_tokenizer(folder, config.trust_remote_code)
        module, module_fingerprint = build_module(config)
        self._module = module.to(device, dtype)
        self._factory = config.factory
        self._device = device
        self._pad_id: int = tokenizer.pad_token_id or 0
        self.max_length: int = config.max_length or min(tokenizer.model_max_length, DEFAULT_MAX_LENGTH)
        self.tokenizer = EncoderTokenizer(copy_backend(tokenizer), self.max_length)
        settings = tokenizer.backend_tokenizer.to_str(), self._pad_id, dtype_name(dtype), self.max_length
        self.fingerprint = fingerprint([], module_fingerprint, *settings)

        sequences = [item.ids for item in self.tokenizer.encode(TEST_TEXTS, truncate=True)]
        unbatched = np.concatenate([self._test([ids], "a short text") for ids in sequences])
        last_id = len(tokenizer) - 1
        self._test([[last_id]], f"the tokenizer's last id, {last_id} (is `source` its tokenizer?)")
        self._test([sequences[0][-1:] * self.max_length], f"{self.max_length} tokens (lower `max_length`)")
        can_batch = same_direction(self._test(sequences, "a padded batch"), unbatched, dtype)
        self.runtime = "padded" if can_batch else "unbatched"
        self.warnings: tuple[str, ...] = (
            () if can_batch else ("Texts run one by one, because padding changes the module's vectors.",)
        )

    def run(self, sequences: list[list[int]], pooling: PoolingParams) -> FloatArray:
        if self.runtime == "padded":
            return self._run_padded(sequences)
        return np.concatenate([self._run_padded([ids]) for ids in sequences])

    def _test(self, sequences: list[list[int]], description: str) -> FloatArray:
        """Run a test input, and raise a LoadError that describes it if the module fails."""
        try:
            vectors = self._run_padded(sequences)
        except ModelFault as fault:
            raise LoadError(f"Given {description}: {fault.message}") from fault
        if not np.isfinite(vectors).all():
            raise LoadError(f"Given {description}: The module of {self._factory} gave NaN or infinity.")
        return vectors

    @torch.inference_mode()
    def _run_padded(self, sequences: list[list[int]]) -> FloatArray:
        ids, mask = (torch.from_numpy(array).to(self._device) for array in pad(sequences, self._pad_id))
        try:
            return _pool(self._module(ids, mask), mask).cpu().numpy()
        except torch.OutOfMemoryError:
            raise  # a smaller micro-batch may fit
        except Exception as error:
            raise ModelFault(f"The module of {self._factory} failed with {describe_error(error)}") from error


def _pool(output: object, mask: torch.Tensor) -> torch.Tensor:
    """Return a vector for each sequence. Per-token outputs are mean-pooled over the unmasked tokens."""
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
