"""The engine's asynchronous front end: it takes requests on an event loop and streams their outputs."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from app.config import GeneratorConfig
from app.engine.adapter_loader import AdapterLoader
from app.engine.core import EngineThread
from app.engine.input_processor import (
    TokenizedPrompt,
    make_engine_request,
    process_inputs,
)
from app.engine.loading import load_base_model
from app.engine.pipeline.executor import StageExecutor
from app.engine.request import EngineRequest
from app.engine.served_model import ServedModel, read_sampling_defaults
from app.errors import LoadError, RoundhouseError
from app.lora.cache import AdapterCache
from app.messages import (
    AdapterFiles,
    AdapterState,
    ChatPrompt,
    Delta,
    DetokenizeRequest,
    GenerateRequest,
    ModelInfo,
    Result,
    Started,
    Target,
    TokenizeRequest,
    UnaryRequest,
)
from app.sources import fingerprint
from app.sources.adapter_files import adapter_fingerprint, tokenizer_files
from app.text.chat_template import ChatTemplateConfig
from app.text.output_processor import OutputEvent
from app.text.tokenizer import Tokenizer

# A delta costs Ray about as much CPU as a token costs the model, so all streams share one rate limit.
DELTAS_PER_SECOND = 30
MIN_STREAM_INTERVAL_S = 0.05
NON_STREAMING_INTERVAL_S = 2.0  # such a request's deltas only save work if the replica is lost
MAX_RUNNING_CHOICES = 8  # of one request, so that it cannot fill the batch


class AsyncEngine:
    """Serves one base model and its LoRA adapters, like vLLM's `AsyncLLM`.

    The engine core runs the model on its own thread. There is no list of adapters: a request's target gives
    its adapter's files, which are loaded on first use.
    """

    def __init__(
        self,
        name: str,
        config: GeneratorConfig,
        folder: Path,
        threads: int,
        draft: Path | None = None,
        executor: StageExecutor | None = None,
    ) -> None:
        self._name = name
        base = load_base_model(config, folder, threads, draft, executor)
        spec = base.runner.spec
        tokenizer = Tokenizer(folder, spec.vocab_size)
        self._base_model = ServedModel(
            fingerprint(tokenizer_files(folder), base.fingerprint, *filter(None, [config.tool_format])),
            config,
            base.context_length,
            tokenizer,
            tokenizer.eos_tokens(),
            read_sampling_defaults(folder),
            chat_template_config=ChatTemplateConfig(tool_format=config.tool_format),
        )
        profile = self._base_model.profile
        loader = AdapterLoader(self._base_model, folder, base.runner)
        self._adapters = AdapterCache(
            loader.load, loader.estimate_bytes, int(config.adapter_cache_gb * 2**30)
        )
        self.info = ModelInfo(
            fingerprint=self._base_model.fingerprint,
            device="+".join(spec.devices),
            dtype=spec.dtype,
            runtime=spec.runtime,
            max_length=base.context_length,
            tool_format=profile.tool_format,
            warnings=tuple(filter(None, [*base.warnings, *tokenizer.warnings, profile.warning])),
        )
        self._num_streams = 0
        self._grammar_threads = ThreadPoolExecutor(64)  # so that slow grammars cannot hold up tokenization
        self._core = base.start_engine()

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Started | Delta, None]:
        """Yield `Started` once the request is scheduled, and then the deltas of all its choices.

        Closing or cancelling the generator aborts the request and frees its KV blocks.
        """
        async with self._use_model(request.target) as model:
            prompts = await self._process_inputs(model, request)
            interval = self._stream_interval if request.stream else lambda: NON_STREAMING_INTERVAL_S
            parent = ParentRequest(self._core, model, request, prompts, interval)
            self._num_streams += parent.num_streams
            try:
                parent.submit(max_running=1)  # alone, so that the other choices hit the prefix cache
                while parent.running:
                    yield await parent.next_output()
            finally:
                self._num_streams -= parent.num_streams
                parent.abort()

    async def call(self, request: UnaryRequest[Result]) -> Result:
        """Answer a `TokenizeRequest` or a `DetokenizeRequest`."""
        async with self._use_model(request.target) as model:
            if isinstance(request, TokenizeRequest):
                return cast(Result, await asyncio.to_thread(model.encode, request.prompt))
            assert isinstance(request, DetokenizeRequest)
            return cast(Result, await asyncio.to_thread(model.decode, request.tokens))

    async def preload(self, adapters: list[AdapterFiles]) -> None:
        """Load adapters before they are requested. A failure is only reported in `adapter_states`."""
        for files in adapters:
            with suppress(RoundhouseError):
                async with self._adapters.use(files):
                    pass

    def adapter_states(self) -> dict[str, AdapterState]:
        """Return the state of each adapter that is loading, loaded or failed, by its digest."""
        return self._adapters.states()

    def check_health(self) -> None:
        """Raise `ReplicaLost` if the engine core has stopped or is stuck."""
        self._core.check_health()

    def stats(self) -> dict[str, int]:
        return self._core.stats() | self._adapters.stats()

    def close(self) -> None:
        """Fail the remaining requests, and stop all threads."""
        self._core.close()
        self._adapters.close()
        self._grammar_threads.shutdown(cancel_futures=True)

    @asynccontextmanager
    async def _use_model(self, target: Target) -> AsyncIterator[ServedModel]:
        """Check the target's name and fingerprint, and keep its adapter in memory during the block."""
        target.check_name(self._name)
        if target.adapter is None:
            target.check(self._base_model.fingerprint)
            yield self._base_model
            return
        target.check(adapter_fingerprint(self._base_model.fingerprint, target.adapter.digest))
        try:
            async with self._adapters.use(target.adapter) as model:
                yield model
        except LoadError as error:
            raise LoadError(f"Adapter '{target.model}': {error.message}") from None

    async def _process_inputs(self, model: ServedModel, request: GenerateRequest) -> list[TokenizedPrompt]:
        has_grammar = request.constraint or any(
            isinstance(p, ChatPrompt) and p.tools for p in request.prompts
        )
        threads = self._grammar_threads if has_grammar else None
        return await asyncio.get_running_loop().run_in_executor(threads, process_inputs, model, request)

    def _stream_interval(self) -> float:
        return max(MIN_STREAM_INTERVAL_S, self._num_streams / DELTAS_PER_SECOND)


class ParentRequest:
    """The choices of one request. It submits each to the engine core, and merges their outputs.

    Choices are numbered prompt by prompt, `n` for each. Those that finished before a failover are skipped.
    """

    def __init__(
        self,
        core: EngineThread,
        model: ServedModel,
        request: GenerateRequest,
        prompts: list[TokenizedPrompt],
        stream_interval: Callable[[], float],
    ) -> None:
        self._core, self._model, self._request, self._prompts = core, model, request, prompts
        self._stream_interval = stream_interval
        finished = {choice for choice, progress in request.progress.items() if progress.finished}
        self._waiting = deque(choice for choice in range(len(prompts) * request.n) if choice not in finished)
        self.running: dict[int, EngineRequest] = {}
        self.num_streams = min(len(self._waiting), MAX_RUNNING_CHOICES) if request.stream else 0
        self._events = asyncio.Queue[OutputEvent]()
        self._loop = asyncio.get_running_loop()
        self._started = False
        self._cached_tokens: dict[int, int] = {}  # by choice, until its first delta reports them

    def submit(self, max_running: int) -> None:
        """Add waiting choices to the engine core, until it has `max_running` of them."""
        while self._waiting and len(self.running) < max_running:
            choice = self._waiting.popleft()
            prompt = self._prompts[choice // self._request.n]
            child = make_engine_request(
                self._model, self._request, prompt, choice, self._stream_interval, self._send
            )
            self.running[choice] = child
            self._core.submit(child)

    async def next_output(self) -> Started | Delta:
        """Wait for the next output of any choice's `OutputProcessor`, or raise its error."""
        while True:
            event = await self._events.get()
            if isinstance(event, RoundhouseError):
                raise event
            if isinstance(event, Delta):
                if event.finish_reason:
                    del self.running[event.choice]
                self.submit(MAX_RUNNING_CHOICES)
                return replace(event, cached_tokens=self._cached_tokens.pop(event.choice, 0))
            if not self._started:
                self._started = True
                num_prompt_tokens = sum(len(prompt.token_ids) for prompt in self._prompts)
                first = self._prompts[0]
                counts = num_prompt_tokens, event.cached_tokens
                return Started(
                    self._model.fingerprint, *counts, first.sampling_params, first.grammars.ignored
                )
            # Usage counts each prompt's cache hit once: for its first choice, and not again after a failover.
            if event.choice % self._request.n == 0 and event.choice not in self._request.progress:
                self._cached_tokens[event.choice] = event.cached_tokens

    def abort(self) -> None:
        """Remove the unfinished choices from the engine core."""
        for child in self.running.values():
            self._core.cancel(child)

    def _send(self, event: OutputEvent) -> None:
        """Pass an event from the engine core's thread to the event loop."""
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)
