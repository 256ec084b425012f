"""A sentence-transformers model, or a plain transformers encoder with the pooling that library gives it."""

import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Transformer

from app.encoders.micro_batches import FloatArray, normalize
from app.encoders.models.checkpoint import check_no_missing_weights, load_pretrained, missing_weights
from app.encoders.models.encoder import Encoder
from app.encoders.models.prompts import PoolingParams, read_prompts
from app.encoders.models.tokenizer import EncoderTokenizer, copy_backend
from app.errors import LoadError

# Texts of mixed lengths, on which two ways of running a model are compared as it loads.
TEST_TEXTS = [
    "Hi",
    "Trains leave at 7:45.",
    "A longer sentence, so that the other two have to be padded to it.",
]


class SentenceEncoder(Encoder):
    """An encoder that returns sentence embeddings, as they are before any final Normalize module."""

    def __init__(self, model: SentenceTransformer) -> None:
        first, *rest = model
        if not isinstance(first, Transformer):
            raise LoadError(f"The model starts with a {type(first).__name__} module, not a transformer.")
        super().__init__(first.auto_model, model.tokenizer)
        self.first = first
        pooling = rest[:-1] if rest and isinstance(rest[-1], Normalize) else rest
        # This is a copy, because the parity check needs the library's model unchanged.
        self.pooling = copy.deepcopy(torch.nn.Sequential(*pooling)).float()
        modes = [getattr(module, "pooling_mode", None) for module in pooling]
        self.pooling_name = next((mode for mode in modes if isinstance(mode, str)), None)
        self.prompts = read_prompts(model)
        self.prompt = self.prompts[None].text
        self.input_tokenizer = EncoderTokenizer(copy_backend(self.tokenizer), self.max_length)
        self._truncate_dim = model.truncate_dim
        self.eval()

    @classmethod
    def load(cls, folder: Path, device: torch.device, dtype: torch.dtype, trust_remote_code: bool) -> Self:
        model = load_pretrained(SentenceTransformer, folder, device, dtype, trust_remote_code)
        encoder = cls(model)
        unused = "pooler."  # BERT's next-sentence head, which many encoders are saved without
        missing = missing_weights(encoder.transformer, folder)
        check_no_missing_weights(folder, (key for key in missing if not key.startswith(unused)))
        encoder.is_unbatched = not encoder._matches(model)  # it may read its padding, as ConvBERT does
        if encoder.is_unbatched and not encoder._matches(model):
            raise LoadError(
                f"The model in {folder} cannot be served exactly: its vectors are not finite, "
                "or it prepares its input in a way of its own."
            )
        return encoder

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, pooling: PoolingParams | None = None
    ) -> torch.Tensor:
        inputs = {"input_ids": ids, "attention_mask": mask}
        return self.run_rows(lambda rows: self._pool(self.first(rows), pooling), inputs)

    def _pool(self, features: dict[str, Any], pooling: PoolingParams | None) -> torch.Tensor:
        """Run the pooling and dense layers in float32. Without `pooling`, the default prompt's applies."""
        features = {name: _upcast(value) for name, value in features.items()}
        features |= (pooling or self.prompts[None].pooling).features()
        vectors: torch.Tensor = self.pooling(features)["sentence_embedding"]
        return vectors[:, : self._truncate_dim]

    def _test_inputs(self, prompt_name: str | None = None) -> list[list[int]]:
        prompt = self.prompts[prompt_name]
        tokenizer = self.input_tokenizer.with_settings(prompt.max_length or self.max_length, prompt.text)
        return [item.ids for item in tokenizer.encode(TEST_TEXTS, truncate=True)]

    def _matches(self, model: SentenceTransformer) -> bool:
        """Return whether our embeddings are the library's, for each prompt that differs from the default."""
        methods: dict[str | None, Any] = {
            None: model.encode,
            "query": model.encode_query,
            "document": model.encode_document,
        }
        for name, encode in methods.items():
            prompt = self.prompts[name]
            if name and prompt == self.prompts[None]:
                continue
            ours = self.run_padded(self._test_inputs(name), pooling=prompt.pooling)
            theirs = encode(TEST_TEXTS, batch_size=1, show_progress_bar=False)  # so, without padding
            if not same_direction(ours, theirs, self.transformer.dtype):
                return False
        return True


def _upcast(value: object) -> object:
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def same_direction(a: FloatArray, b: FloatArray, dtype: torch.dtype) -> bool:
    """Return whether each pair of rows has a cosine similarity of 1, within the rounding of `dtype`."""
    tolerance = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 1e-2}[dtype]
    return a.shape == b.shape and bool(np.vecdot(normalize(a), normalize(b)).min() > 1 - tolerance)
