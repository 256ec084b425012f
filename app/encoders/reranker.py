"""The reranker, which scores documents against a query with a cross-encoder."""

from pathlib import Path

from app.config import RerankerConfig
from app.devices import dtype_name
from app.encoders.batcher import EncoderBatcher
from app.encoders.micro_batches import FloatArray
from app.encoders.models.checkpoint import copy_mapped_weights, load_errors, model_files
from app.encoders.models.cross_encoder import PairEncoder
from app.encoders.models.quantized import pack_linear_layers
from app.encoders.models.tokenizer import PairTokenizer, TokenizedPair, count_tokens
from app.messages import ModelInfo, RerankRequest, Scores
from app.sources import fingerprint


class Reranker(EncoderBatcher[RerankRequest, TokenizedPair, Scores]):
    """A loaded cross-encoder, which serves batches of rerank requests."""

    input_noun = "document"

    def __init__(self, name: str, config: RerankerConfig, folder: Path, threads: int) -> None:
        super().__init__(name, config, threads)
        self._config = config
        with load_errors(folder):
            encoder = PairEncoder.load(folder, self._device, self._dtype, config.trust_remote_code)
            copy_mapped_weights(encoder)
            rounding = pack_linear_layers(encoder.transformer, config, self._device)
            max_length = encoder.resolve_max_length(config.max_length)
            self._encoder = encoder
            self._tokenizer = PairTokenizer(encoder.tokenizer, max_length, encoder.prompt)
            self.info = ModelInfo(
                fingerprint=fingerprint(model_files(folder), dtype_name(self._dtype), max_length, *rounding),
                device=self._device.type,
                dtype=dtype_name(self._dtype),
                runtime="packed" if encoder.packed else "padded",
                max_length=max_length,
                warnings=encoder.warnings,
            )

    def _tokenize(self, request: RerankRequest) -> list[TokenizedPair]:
        self._check_count(len(request.documents), self._config.max_inputs, "documents")
        truncate = self._config.truncate if request.truncate is None else request.truncate
        limits = request.max_tokens, request.truncate_left, request.max_document_tokens
        return self._tokenizer.with_truncation(*limits).encode(request.query, request.documents, truncate)

    def _forward(self, inputs: list[TokenizedPair]) -> FloatArray:
        return self._encoder.score(inputs)

    def _postprocess(self, _: RerankRequest, inputs: list[TokenizedPair], outputs: FloatArray) -> Scores:
        return Scores(self.info.fingerprint, outputs[:, 0], outputs[:, 1], *count_tokens(inputs))
