"""The reranker, which scores documents against a query with a cross-encoder."""

from pathlib import Path

from app.config import RerankerConfig
from app.encoders.batcher import EncoderBatcher
from app.encoders.micro_batches import FloatArray
from app.encoders.models.loaded import RerankerModel
from app.encoders.models.tokenizer import TokenizedPair, count_tokens
from app.messages import RerankRequest, Scores


class Reranker(EncoderBatcher[RerankerConfig, RerankerModel, RerankRequest, TokenizedPair, Scores]):
    """A loaded cross-encoder, which serves batches of rerank requests."""

    input_noun = "document"

    def _load(self, folder: Path, threads: int) -> RerankerModel:
        from app.encoders.loading import load_reranker

        return load_reranker(self._config, folder, threads)

    def _tokenize(self, request: RerankRequest) -> list[TokenizedPair]:
        self._check_count(len(request.documents), self._config.max_inputs, "documents")
        truncate = self._config.truncate if request.truncate is None else request.truncate
        limits = request.max_tokens, request.truncate_left, request.max_document_tokens
        return self._model.tokenizer.with_truncation(*limits).encode(
            request.query, request.documents, truncate
        )

    def _forward(self, inputs: list[TokenizedPair]) -> FloatArray:
        return self._model.run(inputs)

    def _postprocess(self, _: RerankRequest, inputs: list[TokenizedPair], outputs: FloatArray) -> Scores:
        return Scores(self.info.fingerprint, outputs[:, 0], outputs[:, 1], *count_tokens(inputs))
