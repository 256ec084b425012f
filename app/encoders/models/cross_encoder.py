"""A sentence-transformers cross-encoder, or a plain sequence classifier with one output."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sentence_transformers import CrossEncoder

from app.encoders.micro_batches import FloatArray, pad
from app.encoders.models.checkpoint import check_no_missing_weights, load_pretrained, missing_weights
from app.encoders.models.packed import packed_inputs, select_cls_tokens, try_packing
from app.encoders.models.sentence_encoder import TEST_TEXTS
from app.encoders.models.sequence_classifier import SequenceClassifier
from app.encoders.models.tokenizer import PairTokenizer, TokenizedPair
from app.errors import LoadError
from app.sources.model_config import check_not_adapter

TEST_QUERY = "When is the train?"


class PairEncoder(SequenceClassifier):
    """An encoder that scores query-document pairs, with the activation that the checkpoint names."""

    def __init__(self, model: CrossEncoder) -> None:
        first: Any = model[0]
        super().__init__(first.auto_model, model.tokenizer)
        self.model = model
        self.prompt = model.prompts.get(model.default_prompt_name or "") or ""
        self.packed = False
        self._activation = model.activation_fn or torch.nn.Identity()
        self._takes_type_ids = "token_type_ids" in first.preprocess([("a", "b")])
        self.eval()

    @classmethod
    def load(cls, folder: Path, device: torch.device, dtype: torch.dtype, trust_remote_code: bool) -> Self:
        check_not_adapter(folder, "reranker")
        model = load_pretrained(CrossEncoder, folder, device, dtype, trust_remote_code)
        encoder = cls(model)
        missing = missing_weights(encoder.transformer, folder)
        if any(key.startswith(("classifier.", "score.")) for key in missing):
            raise LoadError(f"The model in {folder} is no cross-encoder: it has no scoring head.")
        check_no_missing_weights(folder, missing)
        if model.num_labels != 1:
            raise LoadError(
                f"The model in {folder} gives {model.num_labels} scores a pair; a reranker needs 1."
            )
        encoder._choose_runtime()
        return encoder

    def score(self, pairs: list[TokenizedPair]) -> FloatArray:
        """Return [pairs, 2]: each score, and its logit before the activation."""
        return self._score_packed(pairs) if self.packed else self._score_padded(pairs)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, type_ids: torch.Tensor) -> torch.Tensor:
        return self._activate(self.logits(ids, mask, **self._type_id_inputs(type_ids)))

    def _run(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        scores: torch.Tensor = self.model(inputs)["scores"]
        return scores

    def _choose_runtime(self) -> None:
        """Pick packed batches if they give the library's scores, or else padded ones if those do."""
        tokenizer = PairTokenizer(self.tokenizer, self.max_length, self.prompt)
        pairs = tokenizer.encode(TEST_QUERY, TEST_TEXTS, truncate=True)
        texts = [(TEST_QUERY, text) for text in TEST_TEXTS]
        expected = self.model.predict(texts, batch_size=1, show_progress_bar=False)  # so, without padding
        tolerance = 1e-3 if self.transformer.dtype == torch.float32 else 5e-2

        def matches(scores: FloatArray) -> bool:
            return scores.size == 2 * len(pairs) and np.allclose(scores[:, 0], expected, tolerance, tolerance)

        def packed_matches() -> bool:
            base: Any = self.transformer.base_model
            layers = base.transformer if base.config.model_type == "distilbert" else base.encoder
            layers.register_forward_hook(select_cls_tokens, with_kwargs=True)
            return matches(self._score_packed(pairs))

        self.packed = try_packing(self, packed_matches)
        if not self.packed:
            self.check_padding()
        if not self.packed and not matches(self._score_padded(pairs)):
            raise LoadError(
                f"The model in {self.transformer.name_or_path} cannot be served exactly: its scores are not "
                "finite, or it prepares its input in a way of its own, such as a chat template."
            )

    def _score_padded(self, pairs: list[TokenizedPair]) -> FloatArray:
        type_ids, _ = pad([pair.type_ids for pair in pairs], pad_id=0)
        return self.run_padded([pair.ids for pair in pairs], type_ids=self.to_tensor(type_ids))

    @torch.inference_mode()
    def _score_packed(self, pairs: list[TokenizedPair]) -> FloatArray:
        type_ids = self.to_tensor(np.concatenate([pair.type_ids for pair in pairs])[None])
        inputs = packed_inputs(self, [pair.ids for pair in pairs]) | self._type_id_inputs(type_ids)
        return self._activate(self.transformer(**inputs).logits).cpu().numpy()

    def _type_id_inputs(self, type_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"token_type_ids": type_ids} if self._takes_type_ids else {}

    def _activate(self, logits: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self._activation(logits.float())
        return torch.cat([each.reshape(each.shape[0], -1) for each in (scores, logits.float())], dim=1)
