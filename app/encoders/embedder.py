"""The embedder, which turns texts or token ids into vectors."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from app.config import EmbedderConfig
from app.encoders.batcher import EncoderBatcher
from app.encoders.micro_batches import FloatArray, normalize
from app.encoders.models.loaded import EmbedderModel
from app.encoders.models.prompts import EmbeddingPrompt, PoolingParams
from app.encoders.models.tokenizer import TokenizedInput, count_tokens
from app.errors import InvalidRequest
from app.messages import Embeddings, EmbedRequest


@dataclass(frozen=True)
class EmbeddingInput(TokenizedInput):
    """A tokenized text, with how to pool it."""

    pooling: PoolingParams


class Embedder(EncoderBatcher[EmbedderConfig, EmbedderModel, EmbedRequest, EmbeddingInput, Embeddings]):
    """A loaded embedding model, which serves batches of embedding requests."""

    def _load(self, folder: Path, threads: int) -> EmbedderModel:
        from app.encoders.loading import load_embedder

        return load_embedder(self._config, folder, threads)

    def _tokenize(self, request: EmbedRequest) -> list[EmbeddingInput]:
        self._check_count(len(request.inputs), self._config.max_inputs, "input")
        if request.dimensions is not None and not 1 <= request.dimensions <= (self.info.dim or 0):
            raise InvalidRequest(
                f"Model '{self._name}' gives 1 to {self.info.dim} dimensions, not {request.dimensions}.",
                "dimensions",
            )
        truncate = self._config.truncate if request.truncate is None else request.truncate
        prompt = self._select_prompt(request)
        tokenizer = self._model.tokenizers[prompt]
        if request.max_tokens or request.truncate_left:
            tokenizer = tokenizer.with_truncation(request.max_tokens, request.truncate_left)
        inputs = tokenizer.encode(request.inputs, truncate)
        return [EmbeddingInput(item.ids, item.truncated, prompt.pooling) for item in inputs]

    def _select_prompt(self, request: EmbedRequest) -> EmbeddingPrompt:
        name, prompts = request.prompt_name, self._model.prompts
        if name not in prompts:
            names = sorted(filter(None, prompts))
            raise InvalidRequest(
                f"Model '{self._name}' has the prompts {names}, not '{name}'.", "prompt_name"
            )
        if name and prompts[name].text and not isinstance(request.inputs[0], str):
            raise InvalidRequest("Token ids are taken as they are, so no prompt can be added.", "prompt_name")
        return prompts[name]

    def _forward(self, inputs: list[EmbeddingInput]) -> FloatArray:
        vectors: dict[int, FloatArray] = {}
        for pooling in {item.pooling for item in inputs}:  # for most models there is only one
            sequences = {index: item.ids for index, item in enumerate(inputs) if item.pooling == pooling}
            vectors.update(zip(sequences, self._model.run(list(sequences.values()), pooling), strict=True))
        return np.stack([vectors[index] for index in range(len(inputs))])

    def _postprocess(
        self, request: EmbedRequest, inputs: list[EmbeddingInput], outputs: FloatArray
    ) -> Embeddings:
        vectors = outputs[:, : request.dimensions]
        vectors = np.ascontiguousarray(normalize(vectors) if request.normalize else vectors)
        return Embeddings(self.info.fingerprint, vectors, *count_tokens(inputs))
