"""The deployment of each kind of model: an engine, and the calls that reach it."""

import contextvars
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from pathlib import Path
from typing import Any

from app.config import EmbedderConfig, GeneratorConfig, RouterConfig
from app.deployments.replica import ACCEPTED, ConfigT, ModelReplica, Reply, Result, as_value
from app.errors import RoundhouseError
from app.messages import (
    Classification,
    ClassifyRequest,
    Delta,
    Embeddings,
    EmbedRequest,
    GenerateRequest,
    ModelInfo,
    Prompt,
    Started,
    Target,
)


class GeneratorReplica(ModelReplica[GeneratorConfig]):
    def load(self, folder: Path, threads: int) -> ModelInfo:
        adapters = {name: self.fetch(source) for name, source in self.config.adapters.items()}
        draft = self.fetch(self.config.draft_model) if self.config.draft_model else None

        from app.chat.generator import TextGenerator

        self._engine = TextGenerator(self.name, self.config, folder, adapters, threads, draft)
        return self._engine.info

    def stats(self) -> dict[str, int]:
        return self._engine.stats()

    async def check_health(self) -> None:
        self._engine.check_health()

    async def generate(self, request: GenerateRequest) -> AsyncIterator[Started | Delta | RoundhouseError]:
        try:
            async with aclosing(self._engine.generate(request)) as events:
                async for event in events:
                    yield event
        except RoundhouseError as error:
            yield error

    async def tokenize(self, target: Target, prompt: Prompt) -> Reply[list[int]]:
        yield ACCEPTED
        yield await as_value(self._engine.tokenize(target, prompt))

    async def detokenize(self, target: Target, tokens: list[int]) -> Reply[str]:
        yield ACCEPTED
        yield await as_value(self._engine.detokenize(target, tokens))


class EncoderReplica(ModelReplica[ConfigT]):
    async def in_passes(self, work: Callable[..., Result], *args: Any) -> Result:
        """Cancelling does not stop a thread, and work that nobody waits for would pile up unseen."""
        from app.encoding.passes import caller_left

        left, context = threading.Event(), contextvars.Context()
        context.run(caller_left.set, left)
        try:
            return await self.in_thread(context.run, work, *args)
        finally:
            left.set()


class EmbedderReplica(EncoderReplica[EmbedderConfig]):
    def load(self, folder: Path, threads: int) -> ModelInfo:
        from app.encoding.embedder import Embedder

        self._engine = Embedder(self.name, self.config, folder, threads)
        return self._engine.info

    async def embed(self, requests: list[EmbedRequest]) -> Reply[list[Embeddings | RoundhouseError]]:
        yield ACCEPTED
        yield await self.in_passes(self._engine.embed, requests)


class RouterReplica(EncoderReplica[RouterConfig]):
    def load(self, folder: Path, threads: int) -> ModelInfo:
        from app.encoding.classifier import Classifier

        self._engine = Classifier(self.name, self.config, folder, threads)
        return self._engine.info

    async def classify(self, request: ClassifyRequest) -> Reply[Classification]:
        yield ACCEPTED
        yield await as_value(self.in_passes(self._engine.classify, request))
