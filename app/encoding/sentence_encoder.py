"""A sentence-transformers model, or a plain transformers encoder with the pooling that library gives it."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Transformer

from app.encoding.checkpoints import module_folders, refuse_missing_weights
from app.encoding.encoder import Encoder
from app.encoding.passes import Rows, Vectors
from app.encoding.tokens import InputTokenizer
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
        self.pooling = torch.nn.Sequential(*(rest[:-1] if isinstance(rest[-1], Normalize) else rest))
        self.prompt = model.prompts.get(model.default_prompt_name or "") or ""
        self._prompt_length = first.preprocess(["a"], prompt=self.prompt).get("prompt_length")
        self._dimensions = model.truncate_dim
        self.eval()

    @classmethod
    def load(cls, folder: Path, device: torch.device, dtype: torch.dtype, trust_remote_code: bool) -> Self:
        model = SentenceTransformer(
            str(folder),
            device=str(device),
            local_files_only=True,
            trust_remote_code=trust_remote_code,
            model_kwargs={"dtype": dtype},
        ).to(dtype)
        encoder = cls(model)
        encoder._require_all_weights(module_folders(folder)[0])
        if not encoder.agree(
            encoder.run_padded(encoder.probes()), model.encode(PROBES, show_progress_bar=False)
        ):
            raise LoadError(
                f"The model in {folder} cannot be served exactly: its vectors are not finite, or it prepares "
                "its input in a way of its own."
            )
        return encoder

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.pool(self.first({"input_ids": ids, "attention_mask": mask}))

    def pool(self, features: dict[str, Any]) -> torch.Tensor:
        """Everything after the transformer: pooling and dense layers."""
        if self._prompt_length:
            features["prompt_length"] = self._prompt_length
        vectors: torch.Tensor = self.pooling(features)["sentence_embedding"]
        return vectors[:, : self._dimensions]

    def probes(self) -> Rows:
        """A small batch of mixed lengths, on which to compare two ways of running the model."""
        tokenizer = InputTokenizer(self.tokenizer, self.max_length, self.prompt)
        return [tokens.ids for tokens in tokenizer.encode(PROBES, truncate=True)]

    def agree(self, ours: Vectors, theirs: Vectors) -> bool:
        tolerance = 1e-5 if self.transformer.dtype == torch.float32 else 1e-2
        return ours.shape == theirs.shape and bool(np.vecdot(unit(ours), unit(theirs)).min() > 1 - tolerance)

    def _require_all_weights(self, folder: Path) -> None:
        # sentence-transformers keeps the report to itself. Loading again is cheap, as it only maps the files.
        architecture: Any = type(self.transformer)
        _, report = architecture.from_pretrained(
            folder, config=self.transformer.config, output_loading_info=True
        )
        unused = "pooler."  # BERT's next-sentence head, which many encoders are saved without
        refuse_missing_weights(folder, (key for key in report["missing_keys"] if not key.startswith(unused)))


def unit(vectors: Vectors) -> Vectors:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return np.asarray(vectors / lengths)
