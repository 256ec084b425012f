"""The reranker, which scores documents against a query, and classifies texts and pairs of texts."""

from app.config import RerankerConfig
from app.encoders.batcher import EncoderBatcher
from app.encoders.tasks import Task


class Reranker(EncoderBatcher[RerankerConfig]):
    """A loaded cross-encoder, which serves batches of requests for it and for its adapters."""

    def _load(self) -> Task:
        from app.encoders.loading import load_task

        task, self._native = load_task(self._config, self._folder, self._threads)
        return task
