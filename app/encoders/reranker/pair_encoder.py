"""A sentence-transformers cross-encoder, or a plain sequence classifier with one output."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sentence_transformers import CrossEncoder

from app.encoders.models.checkpoints import load_with, missing_weights, refuse_missing_weights
from app.encoders.models.encoder import Encoder
from app.encoders.models.packed import keep_first_tokens, packed_inputs, try_packing
from app.encoders.models.sentence_encoder import PROBES
from app.encoders.passes import Ids, Vectors, pad
from app.encoders.reranker.pairs import Pair, PairTokenizer
from app.errors import LoadError

PROBE_QUERY = "When is the train?"


class PairEncoder(Encoder):
    """Gives each pair's score as [pairs, 1], after the activation that the checkpoint names."""

    def __init__(self, model: CrossEncoder) -> None:
        first: Any = model[0]
        super().__init__(first.auto_model, model.tokenizer)
        self.model = model
        self.prompt = model.prompts.get(model.default_prompt_name or "") or ""
        self.packed = False
        self._activation = model.activation_fn or torch.nn.Identity()
        self._typed = "token_type_ids" in first.preprocess([("a", "b")])
        self.eval()

    @classmethod
    def load(cls, folder: Path, device: torch.device, dtype: torch.dtype, trust_remote_code: bool) -> Self:
        model = load_with(CrossEncoder, folder, device, dtype, trust_remote_code)
        encoder = cls(model)
        missing = missing_weights(encoder.transformer, folder)
        if any(key.startswith(("classifier.", "score.")) for key in missing):
            raise LoadError(f"The model in {folder} is no cross-encoder: it has no scoring head.")
        refuse_missing_weights(folder, missing)
        if model.num_labels != 1:
            raise LoadError(
                f"The model in {folder} gives {model.num_labels} scores a pair; a reranker needs 1."
            )
        encoder._choose_runtime()
        return encoder

    def score(self, pairs: list[Pair]) -> Vectors:
        return self._packed(pairs) if self.packed else self._padded(pairs)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, **types: torch.Tensor) -> torch.Tensor:
        return self._activate(self.model({"input_ids": ids, "attention_mask": mask, **types})["scores"])

    def _choose_runtime(self) -> None:
        """Packed, or else padded, whichever is the first to give the library's scores."""
        tokenizer = PairTokenizer(self.tokenizer, self.max_length, self.prompt)
        probes = tokenizer.encode(PROBE_QUERY, PROBES, truncate=True)
        expected = self.model.predict([(PROBE_QUERY, text) for text in PROBES], show_progress_bar=False)
        tolerance = 1e-3 if self.transformer.dtype == torch.float32 else 5e-2

        def agrees(scores: Vectors) -> bool:
            return scores.size == len(probes) and np.allclose(scores[:, 0], expected, tolerance, tolerance)

        def packs() -> bool:
            base: Any = self.transformer.base_model
            layers = base.transformer if base.config.model_type == "distilbert" else base.encoder
            layers.register_forward_hook(keep_first_tokens, with_kwargs=True)
            return agrees(self._packed(probes))

        self.packed = try_packing(self, packs)
        if not self.packed and not agrees(self._padded(probes)):
            raise LoadError(
                f"The model in {self.transformer.name_or_path} cannot be served exactly: its scores are not "
                "finite, or it prepares its input in a way of its own, such as a chat template."
            )

    def _padded(self, pairs: list[Pair]) -> Vectors:
        types, _ = pad([pair.types for pair in pairs], max(map(len, pairs)), 0)
        return self.run_padded([pair.ids for pair in pairs], **self._type_input(types))

    @torch.inference_mode()
    def _packed(self, pairs: list[Pair]) -> Vectors:
        types = np.concatenate([pair.types for pair in pairs])[None]
        inputs = packed_inputs(self, [pair.ids for pair in pairs]) | self._type_input(types)
        return self._activate(self.transformer(**inputs).logits).cpu().numpy()

    def _type_input(self, types: Ids) -> dict[str, torch.Tensor]:
        return {"token_type_ids": self.tensor(types)} if self._typed else {}

    def _activate(self, logits: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self._activation(logits.float())
        return scores.reshape(len(scores), -1)
