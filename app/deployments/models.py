"""The deployment of each kind of model: an engine, and the calls that reach it."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path

from app.config import EmbedderConfig, GeneratorConfig, RouterConfig
from app.deployments.replica import ACCEPTED, ModelReplica, Reply, as_value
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

        from app.chat.generator import TextGenerator

        self._engine = TextGenerator(self.name, self.config, folder, adapters, threads)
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


class EmbedderReplica(ModelReplica[EmbedderConfig]):
    def load(self, folder: Path, threads: int) -> ModelInfo:
        from app.encoding.embedder import Embedder

        self._engine = Embedder(self.name, self.config, folder, threads)
        return self._engine.info

    async def embed(self, requests: list[EmbedRequest]) -> Reply[list[Embeddings | RoundhouseError]]:
        yield ACCEPTED
        yield await self.in_thread(self._engine.embed, requests)


class RouterReplica(ModelReplica[RouterConfig]):
    def load(self, folder: Path, threads: int) -> ModelInfo:
        from app.encoding.classifier import Classifier

        self._engine = Classifier(self.name, self.config, folder, threads)
        return self._engine.info

    async def classify(self, request: ClassifyRequest) -> Reply[Classification]:
        yield ACCEPTED
        yield await as_value(self.in_thread(self._engine.classify, request))
