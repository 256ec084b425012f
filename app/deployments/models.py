"""The deployment of each kind of model: an engine, and the calls that reach it."""

import contextvars
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from app.config import EmbedderConfig, GeneratorConfig, RouterConfig
from app.deployments.replica import ConfigT, EngineT, ModelReplica, Reply, Result
from app.deployments.reports import Report
from app.errors import RoundhouseError
from app.messages import (
    AdapterFiles,
    Classification,
    ClassifyRequest,
    Delta,
    Embeddings,
    EmbedRequest,
    GenerateRequest,
    Prompt,
    Started,
    Target,
)

if TYPE_CHECKING:
    from app.chat.generator import TextGenerator
    from app.encoding.classifier import Classifier
    from app.encoding.embedder import Embedder


class GeneratorReplica(ModelReplica[GeneratorConfig, "TextGenerator"]):
    def load(self, folder: Path, threads: int) -> "TextGenerator":
        draft = self.fetch(self.config.draft_model) if self.config.draft_model else None

        from app.chat.generator import TextGenerator

        return TextGenerator(self.name, self.config, folder, {}, threads, draft)

    async def warm_up(self, engine: "TextGenerator", adapters: list[AdapterFiles]) -> None:
        await engine.preload(adapters)

    def close(self, engine: "TextGenerator") -> None:
        engine.close()

    def describe(self, engine: "TextGenerator", report: Report) -> Report:
        return replace(report, stats=engine.stats(), adapters=engine.adapter_states())

    async def check_health(self) -> None:
        if self.engine:
            self.engine.check_health()

    async def generate(self, request: GenerateRequest) -> AsyncIterator[Started | Delta | RoundhouseError]:
        try:
            async with self.in_use() as engine, aclosing(engine.generate(request)) as events:
                async for event in events:
                    yield event
        except RoundhouseError as error:
            yield error

    async def tokenize(self, target: Target, prompt: Prompt) -> Reply[list[int]]:
        async for item in self.reply(lambda engine: engine.tokenize(target, prompt)):
            yield item

    async def detokenize(self, target: Target, tokens: list[int]) -> Reply[str]:
        async for item in self.reply(lambda engine: engine.detokenize(target, tokens)):
            yield item


class EncoderReplica(ModelReplica[ConfigT, EngineT]):
    async def in_passes(self, work: Callable[..., Result], *args: Any) -> Result:
        """Cancelling does not stop a thread, and work that nobody waits for would pile up unseen."""
        from app.encoding.passes import caller_left

        left, context = threading.Event(), contextvars.Context()
        context.run(caller_left.set, left)
        try:
            return await self.in_thread(context.run, work, *args)
        finally:
            left.set()


class EmbedderReplica(EncoderReplica[EmbedderConfig, "Embedder"]):
    def load(self, folder: Path, threads: int) -> "Embedder":
        from app.encoding.embedder import Embedder

        return Embedder(self.name, self.config, folder, threads)

    async def embed(self, requests: list[EmbedRequest]) -> Reply[list[Embeddings | RoundhouseError]]:
        async for item in self.reply(lambda engine: self.in_passes(engine.embed, requests)):
            yield item


class RouterReplica(EncoderReplica[RouterConfig, "Classifier"]):
    def load(self, folder: Path, threads: int) -> "Classifier":
        from app.encoding.classifier import Classifier

        return Classifier(self.name, self.config, folder, threads)

    async def classify(self, request: ClassifyRequest) -> Reply[Classification]:
        async for item in self.reply(lambda engine: self.in_passes(engine.classify, request)):
            yield item
