"""The reranker: a query and documents in, a cross-encoder's score for each document out."""

from pathlib import Path

from app.config import RerankerConfig
from app.devices import dtype_name
from app.encoders.batcher import Batcher
from app.encoders.models.checkpoints import loading, model_files
from app.encoders.passes import Vectors
from app.encoders.reranker.pair_encoder import PairEncoder
from app.encoders.reranker.pairs import Pair, PairTokenizer
from app.errors import RoundhouseError
from app.messages import ModelInfo, RerankRequest, Scores
from app.sources import fingerprint


class Reranker(Batcher[RerankRequest, Pair, Scores]):
    item = "document"

    def __init__(self, name: str, config: RerankerConfig, folder: Path, threads: int) -> None:
        super().__init__(name, config, threads)
        with loading(folder):
            encoder = PairEncoder.load(folder, self._device, self._dtype, config.trust_remote_code)
            encoder.detach_from_files()
            max_length = encoder.length_limit(config.max_length)
            self._encoder = encoder
            self._tokenizer = PairTokenizer(encoder.tokenizer, max_length, encoder.prompt)
            self.info = ModelInfo(
                fingerprint=fingerprint(model_files(folder), dtype_name(self._dtype), max_length),
                device=self._device.type,
                dtype=dtype_name(self._dtype),
                runtime="packed" if encoder.packed else "padded",
                max_length=max_length,
                warnings=encoder.warnings,
            )

    def rerank(self, requests: list[RerankRequest]) -> list[Scores | RoundhouseError]:
        """An outcome for each request, with the scores in the order of its documents."""
        return self._serve(requests)

    def _prepare(self, request: RerankRequest, truncate: bool) -> list[Pair]:
        self._check_count(len(request.documents), "documents")
        return self._tokenizer.encode(request.query, request.documents, truncate)

    def _forward(self, inputs: list[Pair]) -> Vectors:
        return self._encoder.score(inputs)

    def _answer(self, request: RerankRequest, vectors: Vectors, tokens: int, truncated: int) -> Scores:
        return Scores(self.info.fingerprint, vectors[:, 0], tokens, truncated)
