"""A sentence-transformers model, or a plain transformers encoder with the pooling that library gives it."""

import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Transformer

from app.encoders.models.checkpoints import load_with, missing_weights, refuse_missing_weights
from app.encoders.models.encoder import Encoder
from app.encoders.models.prompts import Readout, read_prompts
from app.encoders.models.tokens import InputTokenizer
from app.encoders.passes import Rows, Vectors
from app.errors import LoadError

PROBES = ["Hi", "Trains leave at 7:45.", "A longer sentence, so that the other two have to be padded to it."]


class SentenceEncoder(Encoder):
    """Gives sentence vectors as they are before any final Normalize module."""

    def __init__(self, model: SentenceTransformer) -> None:
        first, *rest = model
        if not isinstance(first, Transformer):
            raise LoadError(f"The model starts with a {type(first).__name__} module, not a transformer.")
        super().__init__(first.auto_model, model.tokenizer)
        self.first = first
        pooling = rest[:-1] if rest and isinstance(rest[-1], Normalize) else rest
        # A copy, so that the library's model stays as it was, to be compared with.
        self.pooling = copy.deepcopy(torch.nn.Sequential(*pooling)).float()
        self.prompts = read_prompts(model)
        self.prompt = self.prompts[None].text
        self.input_tokenizer = InputTokenizer(self.tokenizer, self.max_length)
        self._dimensions = model.truncate_dim
        self.eval()

    @classmethod
    def load(cls, folder: Path, device: torch.device, dtype: torch.dtype, trust_remote_code: bool) -> Self:
        model = load_with(SentenceTransformer, folder, device, dtype, trust_remote_code)
        encoder = cls(model)
        unused = "pooler."  # BERT's next-sentence head, which many encoders are saved without
        missing = missing_weights(encoder.transformer, folder)
        refuse_missing_weights(folder, (key for key in missing if not key.startswith(unused)))
        encoder._check_against(model)
        return encoder

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, readout: Readout | None = None) -> torch.Tensor:
        return self.pool(self.first({"input_ids": ids, "attention_mask": mask}), readout)

    def pool(self, features: dict[str, Any], readout: Readout | None = None) -> torch.Tensor:
        """Pooling and dense layers, always in float32. By default, those for the default prompt."""
        features = {name: _widened(value) for name, value in features.items()}
        features |= (readout or self.prompts[None].readout).features()
        vectors: torch.Tensor = self.pooling(features)["sentence_embedding"]
        return vectors[:, : self._dimensions]

    def probes(self, prompt_name: str | None = None) -> Rows:
        """A small batch of mixed lengths, on which to compare two ways of running the model."""
        prompt = self.prompts[prompt_name]
        tokenizer = self.input_tokenizer.variant(prompt.max_length or self.max_length, prompt.text)
        return [tokens.ids for tokens in tokenizer.encode(PROBES, truncate=True)]

    def agree(self, ours: Vectors, theirs: Vectors) -> bool:
        return aligned(ours, theirs, self.transformer.dtype)

    def _check_against(self, model: SentenceTransformer) -> None:
        """Queries and documents get a run of their own only where the model has a way for them."""
        ways: dict[str | None, Any] = {
            None: model.encode,
            "query": model.encode_query,
            "document": model.encode_document,
        }
        for name, encode in ways.items():
            prompt = self.prompts[name]
            if name and prompt == self.prompts[None]:
                continue
            ours = self.run_padded(self.probes(name), readout=prompt.readout)
            if not self.agree(ours, encode(PROBES, show_progress_bar=False)):
                raise LoadError(
                    f"The model in {self.transformer.name_or_path} cannot be served exactly: its vectors are "
                    "not finite, or it prepares its input in a way of its own."
                )


def _widened(value: object) -> object:
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def aligned(ours: Vectors, theirs: Vectors, dtype: torch.dtype) -> bool:
    """Whether the vectors point the same way, but for rounding in `dtype`."""
    tolerance = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 1e-2}[dtype]
    return ours.shape == theirs.shape and bool(np.vecdot(unit(ours), unit(theirs)).min() > 1 - tolerance)


def unit(vectors: Vectors) -> Vectors:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return np.asarray(vectors / lengths)
