"""A base model and its adapters behind one call: a request in, events out."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import astuple, replace
from pathlib import Path

from app.chat import tokenizer
from app.chat.model import Model, Question, sampling_defaults
from app.chat.reply import Admitted, Event
from app.config import GeneratorConfig
from app.devices import dtype_name
from app.errors import LoadError, ModelIdentityMismatch, RoundhouseError
from app.generation import adapters as peft_files
from app.generation.engine import Job
from app.generation.loading import load_base
from app.messages import Chat, Delta, GenerateRequest, ModelInfo, Prompt, Started, Target
from app.sources import fingerprint

# A delta costs Ray about as much CPU as a token costs the model, so all streams share one allowance.
DELTAS_PER_SECOND = 30
SHORTEST_INTERVAL_S = 0.05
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
    ) -> None:
        self._config = config
        self._base = base = load_base(config, folder, threads, draft)
        self._tokenizer = tokenizer.Tokenizer(folder, base.decoder.vocab_size)
        text_files = [path for file in tokenizer.FILES if (path := folder / file).is_file()]
        bare = Model(
            fingerprint(text_files, base.fingerprint),
            config,
            base.context_length,
            self._tokenizer,
            self._tokenizer.end_tokens(),
            sampling_defaults(folder),
        )
        self._warnings = list(base.warnings)
        self._models = {name: bare} | {
            key: self._load_adapter(key, path, bare) for key, path in adapters.items()
        }

        kernels = base.decoder.kernels
        self.info = ModelInfo(
            fingerprint=bare.fingerprint,
            device=kernels.device.type,
            dtype=dtype_name(kernels.dtype),
            runtime=kernels.name,
            max_length=base.context_length,
            adapters={key: self._models[key].fingerprint for key in adapters},
            warnings=tuple(self._warnings),
        )
        self._streams = 0
        self._compilers = ThreadPoolExecutor(4)  # slow grammars must not take the threads that tokenise
        self._engine = base.start_engine()

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Started | Delta, None]:
        """Closing or cancelling this frees the request's KV blocks."""
        model = self._model(request.target)
        has_grammar = request.constraint or any(isinstance(p, Chat) and p.tools for p in request.prompts)
        threads = self._compilers if has_grammar else None
        questions = await asyncio.get_running_loop().run_in_executor(threads, model.prepare, request)
        cached: dict[int, int] = {}
        async with aclosing(self._answer(model, questions, request)) as events:
            async for event in events:
                if isinstance(event, Delta):
                    yield replace(event, cached_tokens=cached.pop(event.choice, 0))
                elif event.choice == 0:
                    yield Started(
                        model.fingerprint, sum(len(q.tokens) for q in questions), event.cached_tokens
                    )
                elif event.choice % request.n == 0:
                    cached[event.choice] = event.cached_tokens

    async def tokenize(self, target: Target, prompt: Prompt) -> list[int]:
        return await asyncio.to_thread(self._model(target).encode, prompt)

    async def detokenize(self, target: Target, ids: list[int]) -> str:
        return await asyncio.to_thread(self._model(target).decode, ids)

    def check_health(self) -> None:
        self._engine.check_health()

    def stats(self) -> dict[str, int]:
        return self._engine.stats()

    def close(self) -> None:
        self._engine.close()
        self._compilers.shutdown(cancel_futures=True)

    def _load_adapter(self, name: str, folder: Path, bare: Model) -> Model:
        try:
            adapter = peft_files.load_adapter(folder, self._base.decoder)
            dialect = tokenizer.Dialect.read(folder)
            end_tokens = self._tokenizer.end_tokens(dialect)
        except LoadError as error:
            raise LoadError(f"Adapter '{name}': {error.message}") from error
        if adapter.trained_on and Path(adapter.trained_on).name != Path(self._config.source).name:
            self._warnings.append(f"Adapter '{name}' fits, but was trained on '{adapter.trained_on}'.")
        files = [folder / peft_files.CONFIG, folder / peft_files.WEIGHTS]
        identity = fingerprint(files, bare.fingerprint, *astuple(dialect))
        return replace(bare, fingerprint=identity, end_tokens=end_tokens, lora=adapter.lora, dialect=dialect)

    def _model(self, target: Target) -> Model:
        if target.model not in self._models:
            loaded = ", ".join(self._models)
            raise ModelIdentityMismatch(
                f"This replica has loaded {loaded}, not the requested '{target.model}'."
            )
        model = self._models[target.model]
        target.check(model.fingerprint)
        return model

    async def _answer(
        self, model: Model, questions: list[Question], request: GenerateRequest
    ) -> AsyncGenerator[Admitted | Delta, None]:
        """Run every choice. The first goes ahead alone, so that the others find its prompt in the cache."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()
        interval = self._interval if request.stream else lambda: math.inf
        waiting = deque(enumerate(question for question in questions for _ in range(request.n)))
        running: dict[int, Job] = {}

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
