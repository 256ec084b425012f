"""The replica class for each kind of model."""

import asyncio
import contextvars
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from app.config import EmbedderConfig, GeneratorConfig, RemoteConfig, RerankerConfig, RouterConfig
from app.controller.reports import ReplicaReport
from app.deployments.replica import ConfigT, ModelReplica, UnaryStream
from app.deployments.resources import gpu_share
from app.deployments.streaming import Outboxes, StreamAddress
from app.errors import RoundhouseError
from app.kernels.memory import return_memory
from app.messages import (
    Accepted,
    AdapterFiles,
    Delta,
    GenerateRequest,
    LoadAdapterRequest,
    ModelInfo,
    Result,
    Started,
    TrialLoadRequest,
    UnaryRequest,
)
from app.models.memory import check_fits
from app.models.preflight import check_before_download
from app.remote.model import RemoteModel
from app.sources import fetch_file
from app.sources.pushed import fetch_pushed

if TYPE_CHECKING:
    from app.encoders.batcher import EncoderBatcher
    from app.engine.async_engine import AsyncEngine

AnyEncoder: TypeAlias = "EncoderBatcher[Any]"
Event = Accepted | Started | Delta
GeneratingT = TypeVar("GeneratingT", "AsyncEngine", RemoteModel)


class GeneratingReplica(ModelReplica[ConfigT, GeneratingT]):
    """A replica whose engine streams generations."""

    @cached_property
    def _outboxes(self) -> Outboxes:
        return Outboxes()

    async def generate(
        self, request: GenerateRequest, address: StreamAddress
    ) -> AsyncIterator[Event | RoundhouseError | None]:
        """Send a generation's events to `address`, or yield them if that cannot be reached.

        The stream is never empty. gRPC can end an empty one before a busy caller has read its headers, and
        then drops them. They are how Serve learns that the call was accepted, so it would fail the call.
        """
        try:
            async with aclosing(self._events(request)) as events:
                if outbox := await self._outboxes.find(address.ingress):
                    await outbox.forward(address.stream_id, events)
                    yield None
                else:
                    async for event in events:
                        yield event
        except RoundhouseError as error:
            yield error

    async def _events(self, request: GenerateRequest) -> AsyncGenerator[Event]:
        with self.serving(request.target):
            async with aclosing(self.engine.generate(request)) as events:
                yield Accepted(self._id, self._deployment)
                async for event in events:
                    yield event


class GeneratorReplica(GeneratingReplica[GeneratorConfig, "AsyncEngine"]):
    """A replica of a base model and its LoRA adapters."""

    def load(self) -> "AsyncEngine":
        check_before_download(self.config.source, self.source_revision)
        check_fits(self.config, self.spec.revisions, {0: gpu_share()})
        folder = self.fetch(self.config.source, self.config.revision)
        draft = self.fetch(self.config.draft_model) if self.config.draft_model else None

        from app.engine.async_engine import AsyncEngine

        return AsyncEngine(self.name, self.fetch_steering(), folder, self.cores, draft)

    @property
    def source_revision(self) -> str | None:
        return self.spec.revisions.get(self.config.source, self.config.revision)

    def fetch_steering(self) -> GeneratorConfig:
        """Return the config with the hub's steering files replaced by their copies at the pinned commits."""
        steering = dict(self.config.steering)
        for name, entry in self.config.steering.items():
            if commit := self.spec.revisions.get(entry.source):
                steering[name] = entry.model_copy(update={"source": str(fetch_file(entry.source, commit))})
        return self.config.model_copy(update={"steering": steering})

    async def warm_up(self, adapters: list[AdapterFiles]) -> None:
        await self.engine.preload(adapters)

    def set_power(self, percent: int) -> None:
        self.engine.set_power(percent)

    def describe(self, report: ReplicaReport) -> ReplicaReport:
        stats, adapters = self.engine.stats(), self.engine.adapter_states()
        return replace(report, stats=stats, adapters=adapters, power_percent=self.engine.power_percent)

    async def check_health(self) -> None:
        await super().check_health()
        try:
            self.engine.check_health()
        except RoundhouseError:
            # Serve would wait for our streams to end. If we die instead, the ingress resumes them elsewhere.
            asyncio.get_running_loop().call_later(1, os._exit, 1)
            raise

    async def call(self, request: UnaryRequest[Result]) -> UnaryStream[Result]:
        async for item in self.stream_result(lambda: self.engine.call(request), request.target):
            yield item


class RemoteReplica(GeneratingReplica[RemoteConfig, RemoteModel]):
    """A replica that forwards generations to another OpenAI-compatible server."""

    def load(self) -> RemoteModel:
        return RemoteModel(self.name, self.config)


class DelegatingRouter:
    """The engine of a router with a `classifier`. It has no weights, as the gateway asks that model."""

    info = ModelInfo("", "cpu", "", "classifier", max_length=0, uses_history=True)


class DelegatingReplica(ModelReplica[RouterConfig, DelegatingRouter]):
    """A replica that only lets such a router be loaded, unloaded and reported like any other model."""

    def load(self) -> DelegatingRouter:
        return DelegatingRouter()


class EncoderReplica(ModelReplica[EmbedderConfig | RerankerConfig | RouterConfig, AnyEncoder]):
    """A replica of an embedder, a reranker or a router's classifier. It takes requests in batches."""

    _batches = _requests = 0

    def load(self) -> AnyEncoder:
        if self.spec.pushed_folder:
            return self._load_pushed(self.spec.pushed_folder)
        check_fits(self.config, self.spec.revisions, {0: gpu_share()})
        config, folder = self.config, self.fetch(self.config.source, self.config.revision)
        if isinstance(config, EmbedderConfig):
            from app.encoders.embedder import Embedder

            return Embedder(self.name, config, folder, self.cores)
        if isinstance(config, RerankerConfig):
            from app.encoders.reranker import Reranker

            return Reranker(self.name, config, folder, self.cores)
        from app.encoders.classifier import Classifier

        return Classifier(self.name, config, folder, self.cores)

    def _load_pushed(self, source: str) -> AnyEncoder:
        from app.encoders.classifier import Classifier

        assert isinstance(self.config, RouterConfig)
        folder = fetch_pushed(source)
        return Classifier(self.name, self.config.for_pushed(str(folder)), folder, self.cores)

    async def warm_up(self, adapters: list[AdapterFiles]) -> None:
        await self.engine.load_adapters(adapters)

    async def call(self, request: TrialLoadRequest | LoadAdapterRequest) -> UnaryStream[ModelInfo | str]:
        def describe(folder: str) -> ModelInfo:
            try:
                return self._load_pushed(folder).info
            finally:
                return_memory()

        async def answer() -> ModelInfo | str:
            if isinstance(request, LoadAdapterRequest):
                return await self.engine.try_adapter(request)
            return await self.in_thread(describe, request.folder)

        async for item in self.stream_result(answer, request.target):
            yield item

    async def encode(self, requests: list[Any]) -> UnaryStream[list[Any]]:
        self._batches, self._requests = self._batches + 1, self._requests + len(requests)
        targets = [request.target for request in requests]
        async for item in self.stream_result(lambda: self._run_batch(requests), *targets):
            yield item

    def describe(self, report: ReplicaReport) -> ReplicaReport:
        stats = {"batches": self._batches, "batched_requests": self._requests}
        adapters = self.engine.adapters
        return replace(report, stats=stats | adapters.stats(), adapters=adapters.states())

    async def _run_batch(self, requests: list[Any]) -> list[Any]:
        """Run a batch in a thread. That cannot be cancelled, so it checks a flag between forward passes."""
        from app.encoders.micro_batches import cancel_event

        adapters = await self.engine.load_adapters([request.target.adapter for request in requests])
        cancelled, context = threading.Event(), contextvars.Context()
        context.run(cancel_event.set, cancelled)
        try:
            return await self.in_thread(context.run, self.engine.encode, requests, adapters)
        finally:
            cancelled.set()
