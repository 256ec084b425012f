"""The embedder, which turns texts or token ids into vectors."""

from app.config import EmbedderConfig
from app.encoders.batcher import EncoderBatcher
from app.encoders.tasks import Task


class Embedder(EncoderBatcher[EmbedderConfig]):
    """A loaded embedding model, which serves batches of requests for it and for its adapters."""

    def _load(self) -> Task:
        from app.encoders.loading import load_task

        task, self._native = load_task(self._config, self._folder, self._threads)
        return task
