"""The deployment of each kind of model: an engine, and the calls that reach it."""

import asyncio
import contextvars
import os
import threading
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from app.config import (
    BackendConfig,
    EmbedderConfig,
    GeneratorConfig,
    RemoteConfig,
    RerankerConfig,
    RouterConfig,
)
from app.deployments.replica import ConfigT, EngineT, ModelReplica, Reply, Result
from app.deployments.reports import Report
from app.errors import ModelIdentityMismatch, RoundhouseError
from app.messages import (
    AdapterFiles,
    ClassifyRequest,
    Delta,
    EmbedRequest,
    GenerateRequest,
    Prompt,
    RerankRequest,
    Started,
    Target,
)
from app.remote.model import RemoteModel

if TYPE_CHECKING:
    from app.encoders.embedder import Embedder
    from app.encoders.reranker import Reranker
    from app.encoders.router.classifier import Classifier
    from app.engine.async_engine import TextGenerator

LocalT = TypeVar("LocalT", bound=BackendConfig)
GeneratingT = TypeVar("GeneratingT", "TextGenerator", RemoteModel)


class GeneratingReplica(ModelReplica[ConfigT, GeneratingT]):
    async def generate(self, request: GenerateRequest) -> AsyncIterator[Started | Delta | RoundhouseError]:
        try:
            async with self.in_use(request.target) as engine, aclosing(engine.generate(request)) as events:
                async for event in events:
                    yield event
        except RoundhouseError as error:
            yield error


class GeneratorReplica(GeneratingReplica[GeneratorConfig, "TextGenerator"]):
    def load(self) -> "TextGenerator":
        folder = self.fetch(self.config.source, self.config.revision)
        draft = self.fetch(self.config.draft_model) if self.config.draft_model else None

        from app.engine.async_engine import TextGenerator

        return TextGenerator(self.name, self.config, folder, {}, self.cores, draft)

    async def warm_up(self, engine: "TextGenerator", adapters: list[AdapterFiles]) -> None:
        await engine.preload(adapters)

    async def close(self, engine: "TextGenerator") -> None:
        await self.in_thread(engine.close)

    def describe(self, engine: "TextGenerator", report: Report) -> Report:
        return replace(report, stats=engine.stats(), adapters=engine.adapter_states())

    async def check_health(self) -> None:
        await super().check_health()
        try:
            if self.engine and not self.closing:
                self.engine.check_health()
        except RoundhouseError:
            # Serve would wait for our streams to end. If we die instead, the ingress resumes them elsewhere.
            asyncio.get_running_loop().call_later(1, os._exit, 1)
            raise

    async def tokenize(self, target: Target, prompt: Prompt) -> Reply[list[int]]:
        async for item in self.reply(lambda engine: engine.tokenize(target, prompt), target):
            yield item

    async def detokenize(self, target: Target, tokens: list[int]) -> Reply[str]:
        async for item in self.reply(lambda engine: engine.detokenize(target, tokens), target):
            yield item


class RemoteReplica(GeneratingReplica[RemoteConfig, RemoteModel]):
    def load(self) -> RemoteModel:
        return RemoteModel(self.name, self.config)

    async def close(self, engine: RemoteModel) -> None:
        await engine.close()


class EncoderReplica(ModelReplica[LocalT, EngineT]):
    """It takes requests in batches, and gives an outcome for each."""

    request_type: ClassVar[type]
    _batches = _requests = 0

    @abstractmethod
    def work(self, engine: EngineT) -> Callable[[list[Any]], list[Any]]: ...

    async def encode(self, requests: list[Any]) -> Reply[list[Any]]:
        if not isinstance(requests[0], self.request_type):
            yield ModelIdentityMismatch(
                f"This replica serves '{self.name}', not '{requests[0].target.model}'."
            )
            return
        self._batches, self._requests = self._batches + 1, self._requests + len(requests)
        targets = [request.target for request in requests]
        async for item in self.reply(lambda engine: self._in_passes(self.work(engine), requests), *targets):
            yield item

    def describe(self, engine: EngineT, report: Report) -> Report:
        stats = {"batches": self._batches, "batched_requests": self._requests}
        info = engine.info if report.phase == "ready" else None  # a fallback changes it after the load
        return replace(report, stats=stats, info=info)

    def arguments(self) -> tuple[str, LocalT, Path, int]:
        return self.name, self.config, self.fetch(self.config.source, self.config.revision), self.cores

    async def _in_passes(self, work: Callable[..., Result], *args: Any) -> Result:
        """Cancelling does not stop a thread, and work that nobody waits for would pile up unseen."""
        from app.encoders.micro_batches import cancel_event

        left, context = threading.Event(), contextvars.Context()
        context.run(cancel_event.set, left)
        try:
            return await self.in_thread(context.run, work, *args)
        finally:
            left.set()


class EmbedderReplica(EncoderReplica[EmbedderConfig, "Embedder"]):
    request_type = EmbedRequest

    def load(self) -> "Embedder":
        arguments = self.arguments()
        from app.encoders.embedder import Embedder

        return Embedder(*arguments)

    def work(self, engine: "Embedder") -> Callable[[list[Any]], list[Any]]:
        return engine.embed


class RerankerReplica(EncoderReplica[RerankerConfig, "Reranker"]):
    request_type = RerankRequest

    def load(self) -> "Reranker":
        arguments = self.arguments()
        from app.encoders.reranker import Reranker

        return Reranker(*arguments)

    def work(self, engine: "Reranker") -> Callable[[list[Any]], list[Any]]:
        return engine.rerank


class RouterReplica(EncoderReplica[RouterConfig, "Classifier"]):
    request_type = ClassifyRequest

    def load(self) -> "Classifier":
        arguments = self.arguments()
        from app.encoders.router.classifier import Classifier

        return Classifier(*arguments)

    def work(self, engine: "Classifier") -> Callable[[list[Any]], list[Any]]:
        return engine.classify_many
