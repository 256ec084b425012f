"""The replica class for each kind of model."""

import asyncio
import contextvars
import os
import threading
from abc import abstractmethod
from collections.abc import AsyncIterator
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
from app.deployments.replica import ConfigT, EngineT, ModelReplica, UnaryStream
from app.deployments.reports import ReplicaReport
from app.errors import ModelIdentityMismatch, RoundhouseError
from app.messages import (
    AdapterFiles,
    ClassifyRequest,
    Delta,
    DetokenizeRequest,
    EmbedRequest,
    GenerateRequest,
    RerankRequest,
    Started,
    TokenizeRequest,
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
    """A replica whose engine streams generations."""

    async def generate(self, request: GenerateRequest) -> AsyncIterator[Started | Delta | RoundhouseError]:
        try:
            async with (
                self.acquire_engine(request.target) as engine,
                aclosing(engine.generate(request)) as events,
            ):
                async for event in events:
                    yield event
        except RoundhouseError as error:
            yield error


class GeneratorReplica(GeneratingReplica[GeneratorConfig, "TextGenerator"]):
    """A replica of a base model and its LoRA adapters."""

    def load(self) -> "TextGenerator":
        folder = self.fetch(self.config.source, self.config.revision)
        draft = self.fetch(self.config.draft_model) if self.config.draft_model else None

        from app.engine.async_engine import TextGenerator

        return TextGenerator(self.name, self.config, folder, {}, self.cores, draft)

    async def warm_up(self, engine: "TextGenerator", adapters: list[AdapterFiles]) -> None:
        await engine.preload(adapters)

    async def close(self, engine: "TextGenerator") -> None:
        await self.in_thread(engine.close)

    def describe(self, engine: "TextGenerator", report: ReplicaReport) -> ReplicaReport:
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

    async def tokenize(self, request: TokenizeRequest) -> UnaryStream[list[int]]:
        target = request.target
        async for item in self.stream_result(lambda engine: engine.tokenize(target, request.prompt), target):
            yield item

    async def detokenize(self, request: DetokenizeRequest) -> UnaryStream[str]:
        target = request.target
        async for item in self.stream_result(
            lambda engine: engine.detokenize(target, request.tokens), target
        ):
            yield item


class RemoteReplica(GeneratingReplica[RemoteConfig, RemoteModel]):
    """A replica that forwards generations to another OpenAI-compatible server."""

    def load(self) -> RemoteModel:
        return RemoteModel(self.name, self.config)

    async def close(self, engine: RemoteModel) -> None:
        await engine.close()


class EncoderReplica(ModelReplica[LocalT, EngineT]):
    """A replica that takes requests in batches, and returns a result or an error for each."""

    request_type: ClassVar[type]
    _batches = _requests = 0

    @abstractmethod
    def run(self, engine: EngineT, requests: list[Any]) -> list[Any]:
        """Compute a result or an error for each request."""

    async def encode(self, requests: list[Any]) -> UnaryStream[list[Any]]:
        if not isinstance(requests[0], self.request_type):
            yield ModelIdentityMismatch(
                f"This replica serves '{self.name}', not '{requests[0].target.model}'."
            )
            return
        self._batches, self._requests = self._batches + 1, self._requests + len(requests)
        targets = [request.target for request in requests]
        async for item in self.stream_result(lambda engine: self._run_batch(engine, requests), *targets):
            yield item

    def describe(self, engine: EngineT, report: ReplicaReport) -> ReplicaReport:
        stats = {"batches": self._batches, "batched_requests": self._requests}
        info = engine.info if report.phase == "ready" else None  # a fallback changes it after the load
        return replace(report, stats=stats, info=info)

    def arguments(self) -> tuple[str, LocalT, Path, int]:
        return self.name, self.config, self.fetch(self.config.source, self.config.revision), self.cores

    async def _run_batch(self, engine: EngineT, requests: list[Any]) -> list[Any]:
        """Run a batch in a thread. That cannot be cancelled, so it checks a flag between forward passes."""
        from app.encoders.micro_batches import cancel_event

        cancelled, context = threading.Event(), contextvars.Context()
        context.run(cancel_event.set, cancelled)
        try:
            return await self.in_thread(context.run, self.run, engine, requests)
        finally:
            cancelled.set()


class EmbedderReplica(EncoderReplica[EmbedderConfig, "Embedder"]):
    """A replica of an embedder."""

    request_type = EmbedRequest

    def load(self) -> "Embedder":
        arguments = self.arguments()
        from app.encoders.embedder import Embedder

        return Embedder(*arguments)

    def run(self, engine: "Embedder", requests: list[Any]) -> list[Any]:
        return engine.embed(requests)


class RerankerReplica(EncoderReplica[RerankerConfig, "Reranker"]):
    """A replica of a reranker."""

    request_type = RerankRequest

    def load(self) -> "Reranker":
        arguments = self.arguments()
        from app.encoders.reranker import Reranker

        return Reranker(*arguments)

    def run(self, engine: "Reranker", requests: list[Any]) -> list[Any]:
        return engine.rerank(requests)


class RouterReplica(EncoderReplica[RouterConfig, "Classifier"]):
    """A replica of a router's classifier."""

    request_type = ClassifyRequest

    def load(self) -> "Classifier":
        arguments = self.arguments()
        from app.encoders.router.classifier import Classifier

        return Classifier(*arguments)

    def run(self, engine: "Classifier", requests: list[Any]) -> list[Any]:
        return engine.classify_many(requests)
