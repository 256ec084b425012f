"""A sentence-transformers cross-encoder, or a plain sequence classifier, as transformers runs it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sentence_transformers import CrossEncoder

from app.encoders.micro_batches import FloatArray, pad
from app.encoders.models.checkpoint import check_no_missing_weights, load_pretrained, missing_weights
from app.encoders.models.sentence_encoder import TEST_TEXTS
from app.encoders.models.sequence_classifier import SequenceClassifier
from app.encoders.models.tokenizer import PairTokenizer, TokenizedInput, copy_backend
from app.errors import LoadError
from app.sources.model_config import check_not_adapter

TEST_QUERY = "When is the train?"


class PairEncoder(SequenceClassifier):
    """An encoder that scores pairs of texts."""

    def __init__(self, model: CrossEncoder) -> None:
        first: Any = model[0]
        super().__init__(first.auto_model, model.tokenizer)
        self.model = model
        self.prompt = model.prompts.get(model.default_prompt_name or "") or ""
        self._takes_type_ids = "token_type_ids" in first.preprocess([("a", "b")])
        self.eval()

    @classmethod
    def load(cls, folder: Path, device: torch.device, dtype: torch.dtype, trust_remote_code: bool) -> Self:
        check_not_adapter(folder, "reranker")
        encoder = cls(load_pretrained(CrossEncoder, folder, device, dtype, trust_remote_code))
        missing = missing_weights(encoder.transformer, folder)
        if any(key.startswith(("classifier.", "score.")) for key in missing):
            raise LoadError(f"The model in {folder} is no cross-encoder: it has no scoring head.")
        check_no_missing_weights(folder, missing)
        encoder.check_padding()
        encoder._check_scores()
        return encoder

    def pair_tokenizer(self, max_length: int) -> PairTokenizer:
        return PairTokenizer(copy_backend(self.tokenizer), max_length, self.prompt, self._takes_type_ids)

    def score(self, inputs: Sequence[TokenizedInput]) -> FloatArray:
        """Return the logits of some texts or pairs, as [inputs, labels]."""
        type_ids, _ = pad([item.type_ids or [0] * len(item) for item in inputs], pad_id=0)
        others = {"token_type_ids": self.to_tensor(type_ids)} if self._takes_type_ids else {}
        return self.run_padded([item.ids for item in inputs], **others)

    def activate(self, logits: FloatArray) -> FloatArray:
        """Apply the activation that the checkpoint names."""
        activation = self.model.activation_fn or torch.nn.Identity()
        return np.asarray(activation(torch.from_numpy(logits)))

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, **others: torch.Tensor) -> torch.Tensor:
        return self.logits(ids, mask, **others).reshape(len(ids), -1)

    def _run(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        scores: torch.Tensor = self.model(inputs)["scores"]
        return scores

    def _check_scores(self) -> None:
        texts = [(TEST_QUERY, text) for text in TEST_TEXTS]
        ours = self.activate(self.score(self.pair_tokenizer(self.max_length).encode(texts, truncate=True)))
        theirs = self.model.predict(texts, batch_size=1, show_progress_bar=False)  # so, without padding
        tolerance = 1e-3 if self.transformer.dtype == torch.float32 else 5e-2
        if ours.size != theirs.size or not np.allclose(ours.ravel(), theirs.ravel(), tolerance, tolerance):
            raise LoadError(
                f"The model in {self.transformer.name_or_path} cannot be served exactly: its scores are not "
                "finite, or it prepares its input in a way of its own, such as a chat template."
            )
