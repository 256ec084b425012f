"""A base model and its adapters behind one call: a request in, events out."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from app.config import GeneratorConfig
from app.engine.adapter_loader import AdapterLoader
from app.engine.input_processor import Model, Question, sampling_defaults
from app.engine.loading import load_base_model
from app.engine.pipeline.executor import StageExecutor
from app.engine.request import EngineRequest
from app.errors import LoadError, RoundhouseError
from app.lora.cache import AdapterCache
from app.messages import (
    AdapterFiles,
    AdapterState,
    Chat,
    Delta,
    GenerateRequest,
    ModelInfo,
    Prompt,
    Started,
    Target,
)
from app.sources import fingerprint
from app.sources.adapter_files import adapter_digest, adapter_fingerprint, tokenizer_files
from app.text.output_processor import Admitted, Event
from app.text.tokenizer import Tokenizer

# A delta costs Ray about as much CPU as a token costs the model, so all streams share one allowance.
DELTAS_PER_SECOND = 30
SHORTEST_INTERVAL_S = 0.05
UNREAD_INTERVAL_S = 2.0  # where nobody reads along, deltas only save work should the replica be lost
CHOICES_AT_ONCE = 8  # of one request, so that it cannot crowd the others out of the batch


class TextGenerator:
    def __init__(
        self,
        name: str,
        config: GeneratorConfig,
        folder: Path,
        adapters: dict[str, Path],
        threads: int,
        draft: Path | None = None,
        executor: StageExecutor | None = None,
    ) -> None:
        """Requests may name any of `adapters`, and any other whose files their target gives."""
        self._name = name
        base = load_base_model(config, folder, threads, draft, executor)
        spec = base.runner.spec
        tokenizer = Tokenizer(folder, spec.vocab_size)
        self._bare = bare = Model(
            fingerprint(tokenizer_files(folder), base.fingerprint),
            config,
            base.context_length,
            tokenizer,
            tokenizer.end_tokens(),
            sampling_defaults(folder),
        )
        self._named = {
            key: AdapterFiles(name, str(path.absolute()), None, adapter_digest(path))
            for key, path in adapters.items()
        }
        self._adapters = AdapterCache(
            AdapterLoader(bare, folder, base.runner), int(config.adapter_cache_gb * 2**30)
        )

        self.info = ModelInfo(
            fingerprint=bare.fingerprint,
            device="+".join(spec.devices),
            dtype=spec.dtype,
            runtime=spec.runtime,
            max_length=base.context_length,
            adapters={key: adapter_fingerprint(bare.fingerprint, f.digest) for key, f in self._named.items()},
            warnings=tuple(base.warnings),
        )
        self._streams = 0
        self._compilers = ThreadPoolExecutor(64)  # slow grammars must not take the threads that tokenise
        self._engine = base.start_engine()

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Started | Delta, None]:
        """Closing or cancelling this frees the request's KV blocks."""
        has_grammar = request.constraint or any(isinstance(p, Chat) and p.tools for p in request.prompts)
        threads = self._compilers if has_grammar else None
        cached: dict[int, int] = {}
        async with self._model(request.target) as model:
            questions = await asyncio.get_running_loop().run_in_executor(threads, model.prepare, request)
            prompt_tokens = sum(len(question.tokens) for question in questions)
            async with aclosing(self._answer(model, questions, request)) as events:
                yield Started(model.fingerprint, prompt_tokens, (await anext(events)).cached_tokens)
                async for event in events:
                    if isinstance(event, Delta):
                        yield replace(event, cached_tokens=cached.pop(event.choice, 0))
                    elif event.choice % request.n == 0 and event.choice not in request.progress:
                        cached[event.choice] = event.cached_tokens

    async def tokenize(self, target: Target, prompt: Prompt) -> list[int]:
        async with self._model(target) as model:
            return await asyncio.to_thread(model.encode, prompt)

    async def detokenize(self, target: Target, ids: list[int]) -> str:
        async with self._model(target) as model:
            return await asyncio.to_thread(model.decode, ids)

    async def preload(self, adapters: list[AdapterFiles]) -> None:
        """One that cannot be loaded shows in `adapter_states`, and stops no other."""
        for files in adapters:
            with suppress(RoundhouseError):
                async with self._adapters.use(files):
                    pass

    def adapter_states(self) -> dict[str, AdapterState]:
        return self._adapters.states()

    def check_health(self) -> None:
        self._engine.check_health()

    def stats(self) -> dict[str, int]:
        cache = self._adapters
        adapters = {
            "adapter_bytes": cache.nbytes,
            "adapter_loads": cache.loads,
            "adapter_evictions": cache.evictions,
        }
        return self._engine.stats() | adapters

    def close(self) -> None:
        self._engine.close()
        self._adapters.close()
        self._compilers.shutdown(cancel_futures=True)

    @asynccontextmanager
    async def _model(self, target: Target) -> AsyncIterator[Model]:
        """The weights that `target` means, and no others. They stay in memory to the end of the block."""
        target = replace(target, adapter=target.adapter or self._named.get(target.model))
        target.check_name(self._name)
        if target.adapter is None:
            target.check(self._bare.fingerprint)
            yield self._bare
            return
        target.check(adapter_fingerprint(self._bare.fingerprint, target.adapter.digest))
        try:
            async with self._adapters.use(target.adapter) as model:
                yield model
        except LoadError as error:
            raise LoadError(f"Adapter '{target.model}': {error.message}") from None

    async def _answer(
        self, model: Model, questions: list[Question], request: GenerateRequest
    ) -> AsyncGenerator[Admitted | Delta, None]:
        """Run every choice. The first goes ahead alone, so that the others find its prompt in the cache."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()
        interval = self._interval if request.stream else lambda: UNREAD_INTERVAL_S
        finished = {choice for choice, progress in request.progress.items() if progress.finished}
        choices = enumerate(question for question in questions for _ in range(request.n))
        waiting = deque((choice, question) for choice, question in choices if choice not in finished)
        running: dict[int, EngineRequest] = {}

        def send(event: Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        def top_up(count: int) -> None:
            while waiting and len(running) < count:
                choice, question = waiting.popleft()
                running[choice] = model.job(question, choice, interval, send)
                self._engine.submit(running[choice])

        streams = request.stream * min(len(waiting), CHOICES_AT_ONCE)
        self._streams += streams
        try:
            top_up(1)
            while running:
                event = await events.get()
                if isinstance(event, RoundhouseError):
                    raise event
                if isinstance(event, Delta):
                    if event.finish_reason:
                        del running[event.choice]
                    top_up(CHOICES_AT_ONCE)
                yield event
        finally:
            self._streams -= streams
            for job in running.values():
                self._engine.cancel(job)

    def _interval(self) -> float:
        return max(SHORTEST_INTERVAL_S, self._streams / DELTAS_PER_SECOND)
